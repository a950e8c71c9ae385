//! Reads the tags of a call, in the spellings that models give them.

const MAX_WORD_BYTES: usize = 64;
/// More than the longest name of a tool, with the punctuation around it.
const MAX_ATTRIBUTE_BYTES: usize = 320;
/// A word that is this many edits from an element's own still stands for it.
const MAX_TYPOS: usize = 2;

/// What is at the start of a text that may go on.
pub enum Match<T> {
    Whole(T),
    /// The text ends before that is clear.
    Partial,
    None,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Element {
    /// `<tool_call>`, around one function or several.
    Call,
    Function,
    Parameter,
    Other,
}

impl Element {
    pub fn of(word: &str) -> Self {
        let word = word.to_ascii_lowercase();
        let is_near = |own: &str| {
            word.len().abs_diff(own.len()) <= MAX_TYPOS && strsim::osa_distance(&word, own) <= MAX_TYPOS
        };
        match word.as_str() {
            "function_call" | "function_calls" | "tool_use" => Element::Call,
            "func" | "invoke" => Element::Function,
            "param" | "arg" | "argument" => Element::Parameter,
            _ if is_near("tool_call") => Element::Call,
            _ if is_near("function") => Element::Function,
            _ if is_near("parameter") => Element::Parameter,
            _ => Element::Other,
        }
    }
}

pub struct Tag<'a> {
    pub element: Element,
    /// The element's name as it is written.
    pub word: &'a str,
    /// The function or parameter that it names, or nothing.
    pub name: &'a str,
    pub is_closing: bool,
    /// Whether it gives its name as `<word=NAME`, which no XML document does.
    pub is_native: bool,
    /// In bytes. A tag that lacks its `>` ends before a line break or the next tag.
    pub length: usize,
}

impl<'a> Tag<'a> {
    /// The tag that `text` starts with. If `is_last`, no more text will come.
    pub fn read(text: &'a str, is_last: bool) -> Match<Self> {
        let Some(inner) = text.strip_prefix('<') else {
            return if text.is_empty() { Match::Partial } else { Match::None };
        };
        let is_closing = inner.starts_with('/');
        let inner = if is_closing { inner[1..].strip_prefix(' ').unwrap_or(&inner[1..]) } else { inner };
        let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
        let (word, rest) = inner.split_at(inner.bytes().take(MAX_WORD_BYTES).take_while(is_in_word).count());
        if word.is_empty() {
            return if rest.is_empty() { Match::Partial } else { Match::None };
        }
        let element = Element::of(word);
        let is_named = element != Element::Other
            && (rest.starts_with(['=', ':']) || (!is_closing && rest.starts_with(' ')));
        let is_in_attribute = |byte: &u8| !b"<>\n".contains(byte) && (is_named || b" /".contains(byte));
        let length = rest.bytes().take(MAX_ATTRIBUTE_BYTES).take_while(is_in_attribute).count();
        let bracket = match rest.as_bytes().get(length) {
            Some(b'>') => 1,
            Some(b'<' | b'\n') if is_closing || element != Element::Other => 0,
            None if is_closing && is_last => 0,
            None => return Match::Partial,
            Some(_) => return Match::None,
        };
        let attribute = rest[..length].trim_start();
        let name = attribute.strip_prefix("name=").unwrap_or(attribute).trim_start_matches(['=', ':']);
        Match::Whole(Tag {
            element,
            word,
            name: name.trim_end_matches([' ', '/', '\r']).trim_start().trim_matches(['"', '\'']),
            is_closing,
            is_native: rest.starts_with('='),
            length: text.len() - rest.len() + length + bracket,
        })
    }

    /// Whether it starts a function or a parameter, and says which.
    pub fn opens(&self, element: Element) -> bool {
        self.element == element && !self.is_closing && !self.name.is_empty()
    }

    /// Whether it starts a call, or a function within one.
    pub fn opens_call(&self) -> bool {
        self.opens(Element::Function) || (self.element == Element::Call && !self.is_closing)
    }

    pub fn closes_call(&self) -> bool {
        self.is_closing && matches!(self.element, Element::Function | Element::Call)
    }
}

/// As [`literal`], for several tags of which none starts with another.
pub fn any_literal<'a>(text: &'a str, tags: &[&str]) -> Match<&'a str> {
    tags.iter()
        .map(|tag| literal(text, tag))
        .find(|found| !matches!(found, Match::None))
        .unwrap_or(Match::None)
}

/// Matches a tag that has one spelling, and gives the text after it.
pub fn literal<'a>(text: &'a str, tag: &str) -> Match<&'a str> {
    match text.strip_prefix(tag) {
        Some(rest) => Match::Whole(rest),
        None if tag.starts_with(text) => Match::Partial,
        None => Match::None,
    }
}
