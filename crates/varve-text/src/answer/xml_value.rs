//! Finds the end of a parameter's value.
//!
//! Values are not escaped, so a file that the model writes may hold any tag, and the model's own tags may be missing,
//! doubled or misspelt. A closing tag therefore ends the value only if no opening tag inside the value matches it, and
//! if what follows it is another parameter or the end of the call.

use super::End;
use super::tags::{Element, Match, Tag, any_literal, literal};
use super::xml_calls::Signature;
use super::xml_grammar::{NEXT_TAGS, OWN_ELEMENTS, VALUE_END};

const CLOSE_PARAMETER_LINE: &str = "\n</parameter>";
const OPEN_FUNCTION: &str = "<function=";
/// How far the text after a closing tag is searched for what the tag meant.
const MAX_LOOKAHEAD: usize = 4096;

pub struct XmlValue {
    name: String,
    /// The text so far, with the line breaks that frame it.
    raw: String,
    /// The offset in `raw` at which its last line starts.
    line_start: usize,
    /// The elements within the value that are still open.
    nested: Vec<Nested>,
    /// The words of those that were opened in the middle of this line, and so count only until its end.
    nested_in_line: Vec<String>,
    /// Whether a line of the value starts with a call's own markup.
    has_markup_line: bool,
    has_stray_closer: bool,
    /// Whether it holds one of [`OWN_ELEMENTS`]. Only a grammar asks.
    has_own_elements: bool,
}

struct Nested {
    word: String,
    is_function: bool,
    /// Whether it may have been meant as the call's next parameter.
    is_suspect: bool,
}

pub enum ValueEnd {
    Clear,
    /// The value may hold markup, or another argument.
    Unclear,
}

/// What a `<` in the value is.
enum Verdict {
    Undecided,
    Text,
    /// The value's opening tag once more, of this length.
    Doubled(usize),
    /// The value ends before it, with a closing tag of its own or without.
    End {
        is_closed: bool,
    },
}

/// The tags in a row that start with a closing one.
#[derive(Default)]
struct ClosingRun {
    closes_parameter: bool,
    /// The tags among them that close a function or a call.
    call_closers: usize,
    /// Those that close no element of a call.
    other_closers: usize,
    /// Whether a later one closes a parameter.
    has_later_closer: bool,
    /// Whether that is written as the template does, and is followed by what the template would write.
    has_tidy_closer: bool,
}

/// What comes after a [`ClosingRun`].
enum Follower<'a> {
    Parameter {
        is_native: bool,
        is_expected: bool,
    },
    Call,
    /// With any white space before it.
    Prose(&'a str),
    /// The text ends.
    Nothing,
}

impl XmlValue {
    pub fn new(name: &str) -> Self {
        XmlValue {
            name: name.to_owned(),
            raw: String::new(),
            line_start: 0,
            nested: Vec::new(),
            nested_in_line: Vec::new(),
            has_markup_line: false,
            has_stray_closer: false,
            has_own_elements: false,
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The value so far, without the line break at each end, and without the indentation of its closing tag.
    pub fn text(&self) -> &str {
        let is_at_frame =
            self.line_start > 0 && self.line().bytes().all(|byte| byte == b' ' || byte == b'\t');
        let end = if is_at_frame { self.line_start - 1 } else { self.raw.len() };
        if self.raw.starts_with("\r\n") || self.raw == "\r" {
            let text = &self.raw[end.min(2)..end];
            return text.strip_suffix('\r').unwrap_or(text);
        }
        &self.raw[usize::from(self.is_framed()).min(end)..end]
    }

    /// Whether a line of the value closes a parameter that the value has not opened.
    pub fn has_stray_closer(&self) -> bool {
        self.has_stray_closer
    }

    /// Takes the value's text from the front of `text`, and leaves the tag that ends it.
    pub fn read(&mut self, text: &mut String, call: &Signature, end: Option<End>) -> Option<ValueEnd> {
        let mut done = 0;
        let value_end = loop {
            let at = text[done..].find('<').map_or(text.len(), |at| done + at);
            self.add(&text[done..at]);
            done = at;
            if at == text.len() {
                break None;
            }
            match self.judge(&text[at..], call, end) {
                Verdict::Undecided => break None,
                Verdict::Text => {
                    self.add("<");
                    done += 1;
                }
                Verdict::Doubled(length) => {
                    *self = XmlValue::new(&self.name);
                    done += length;
                }
                Verdict::End { is_closed } if self.is_unclear(is_closed, call) => {
                    break Some(ValueEnd::Unclear);
                }
                Verdict::End { .. } => break Some(ValueEnd::Clear),
            }
        };
        text.drain(..done);
        value_end
    }

    fn add(&mut self, text: &str) {
        if let Some(at) = text.rfind('\n') {
            self.line_start = self.raw.len() + at + 1;
            self.nested_in_line.clear();
        }
        self.raw += text;
    }

    fn line(&self) -> &str {
        &self.raw[self.line_start..]
    }

    fn is_framed(&self) -> bool {
        self.raw.starts_with('\n') || self.raw.starts_with("\r\n")
    }

    /// Whether a tag here is not where the model's own would be.
    fn is_mid_line(&self) -> bool {
        self.is_framed() && !self.line().trim_start().is_empty()
    }

    fn quotes_call(&self) -> bool {
        self.nested.iter().any(|nested| nested.is_function)
    }

    fn is_unclear(&self, is_closed: bool, call: &Signature) -> bool {
        // A closing tag counted as text, because the next line was no tag. It may be a parameter's, badly garbled.
        let is_garbled_parameter = |after_closer: &str| {
            let line = after_closer.trim_start().lines().next().unwrap_or_default();
            let mut words = line.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
            line.contains(['=', '>'])
                && !line.starts_with("<parameter=")
                && !line.starts_with("</")
                && words.any(|word| call.expects(word))
        };
        let last_line = self.text().lines().next_back().unwrap_or_default();
        let word = last_line.trim_matches(['<', '/', '\\', '>', ' ']);
        let ends_in_garbled_closer =
            last_line.contains(['<', '>']) && (word.is_empty() || Element::of(word) == Element::Parameter);
        let has_doubled_bracket = self.raw.starts_with(">\n");
        !call.has_grammar
            && (has_doubled_bracket
                || (ends_in_garbled_closer && !is_closed)
                || self.nested.iter().any(|nested| nested.is_suspect)
                || (self.has_markup_line && !is_closed)
                || self.raw.split(CLOSE_PARAMETER_LINE).skip(1).any(is_garbled_parameter))
    }

    fn judge(&mut self, text: &str, call: &Signature, end: Option<End>) -> Verdict {
        if call.has_grammar {
            return self.judge_under_grammar(text);
        }
        let tag = match Tag::read(text, end.is_some()) {
            Match::Whole(tag) => tag,
            Match::Partial => return Verdict::Undecided,
            Match::None => return Verdict::Text,
        };
        let verdict = match tag.is_closing {
            true => self.judge_closing(&tag, text, call, end),
            false => self.judge_opening(&tag, &text[tag.length..], call, end),
        };
        let is_markup = tag.is_native || (tag.is_closing && tag.word == "parameter");
        self.has_markup_line |= is_markup && self.line().is_empty() && matches!(verdict, Verdict::Text);
        verdict
    }

    fn judge_under_grammar(&mut self, text: &str) -> Verdict {
        match any_literal(text, &OWN_ELEMENTS) {
            Match::Whole(_) => self.has_own_elements = true,
            Match::Partial => return Verdict::Undecided,
            Match::None => {}
        }
        let ending = match literal(text, VALUE_END) {
            _ if self.line().contains('<') => Match::None,
            // The grammar indents no tag of the call, so this one belongs to a document in the value.
            _ if !self.line().is_empty() && self.line().trim_matches([' ', '\t']).is_empty() => Match::None,
            Match::Whole(after) if self.has_own_elements => any_literal(after, &NEXT_TAGS),
            ending => ending,
        };
        match ending {
            Match::Whole(_) => Verdict::End { is_closed: true },
            Match::Partial => Verdict::Undecided,
            Match::None => Verdict::Text,
        }
    }

    fn judge_opening(&mut self, tag: &Tag, after: &str, call: &Signature, end: Option<End>) -> Verdict {
        if tag.element == Element::Other {
            return Verdict::Text;
        }
        if after.is_empty() {
            return Verdict::Undecided;
        }
        let is_block = self.line().trim_start().is_empty() || after.starts_with('\n');
        let is_parameter = tag.opens(Element::Parameter) && !self.quotes_call();
        if is_parameter && tag.name == self.name && matches!(self.raw.as_str(), "" | "\n") {
            return Verdict::Doubled(tag.length);
        }
        if is_parameter && tag.is_native && call.expects(tag.name) && (is_block || !self.is_framed()) {
            return Verdict::End { is_closed: false };
        }
        // The value's closing tag may lack its slash.
        if tag.word == "parameter" && tag.name.is_empty() && !self.is_mid_line() && self.nested.is_empty() {
            match Tag::read(after.trim_start(), end.is_some()) {
                Match::Partial if end.is_none() => return Verdict::Undecided,
                Match::Whole(next) if next.closes_call() || (next.is_native && call.expects(next.name)) => {
                    return Verdict::End { is_closed: true };
                }
                _ => {}
            }
        }
        if is_block {
            let is_suspect =
                is_parameter && self.line().is_empty() && (tag.is_native || call.expects(tag.name));
            self.nested.push(Nested {
                word: tag.word.to_owned(),
                is_function: tag.opens(Element::Function),
                is_suspect,
            });
        } else {
            self.nested_in_line.push(tag.word.to_owned());
        }
        Verdict::Text
    }

    fn judge_closing(&mut self, tag: &Tag, text: &str, call: &Signature, end: Option<End>) -> Verdict {
        if let Some(index) = self.nested_in_line.iter().rposition(|word| word == tag.word) {
            self.nested_in_line.truncate(index);
            return Verdict::Text;
        }
        let Some(index) = self.nested.iter().rposition(|nested| nested.word == tag.word) else {
            let verdict = self.judge_unmatched(tag, text, call, end);
            self.has_stray_closer |=
                tag.word == "parameter" && self.line().is_empty() && matches!(verdict, Verdict::Text);
            return verdict;
        };
        // Part of a file may open a parameter and not close it. The tag is then the model's own, if the call goes on
        // as the template has it.
        if tag.element == Element::Parameter && self.line().is_empty() && !self.quotes_call() {
            let is_own =
                |next: &Tag| next.is_native && (call.expects(next.name) || !self.nested[index].is_suspect);
            match Tag::read(text[tag.length..].trim_start(), end.is_some()) {
                Match::Partial if end.is_none() => return Verdict::Undecided,
                Match::Whole(next) if next.closes_call() || is_own(&next) => {
                    return Verdict::End { is_closed: true };
                }
                _ => {}
            }
        }
        self.nested.truncate(index);
        Verdict::Text
    }

    /// Judges a closing tag that no tag of a call's kind within the value has opened.
    fn judge_unmatched(&self, tag: &Tag, text: &str, call: &Signature, end: Option<End>) -> Verdict {
        let is_window_full = text.len() > MAX_LOOKAHEAD;
        let text = &text[..text.floor_char_boundary(MAX_LOOKAHEAD)];
        let end = if is_window_full { Some(End::Cut) } else { end };
        let is_own = tag.word == self.name && !self.raw.trim_start().is_empty();
        let (mut run, follower) = ClosingRun::read(text, call, end.is_some() && !is_window_full);
        run.closes_parameter |= is_own;
        let is_firm = run.closes_parameter || run.call_closers > 0;
        let closes_call = run.call_closers + usize::from(run.closes_parameter) >= 2;
        let is_last_of_text = match tag.word {
            _ if is_own => false,
            "parameter" => run.has_tidy_closer && !self.line().is_empty(),
            _ if call.is_closed_by(tag) => run.has_tidy_closer,
            _ => run.has_later_closer,
        };
        let ends = match follower {
            _ if is_last_of_text => false,
            Follower::Parameter { is_native, is_expected } if is_firm => is_native || is_expected,
            Follower::Parameter { is_native, is_expected } => is_native && is_expected,
            Follower::Call => is_firm,
            Follower::Nothing if end.is_none() => return Verdict::Undecided,
            Follower::Nothing if end == Some(End::Cut) && !closes_call && !is_window_full => {
                return Verdict::Undecided;
            }
            Follower::Nothing if end == Some(End::Cut) || self.is_mid_line() => closes_call,
            Follower::Nothing => is_firm,
            Follower::Prose(prose) if !closes_call || (self.is_mid_line() && !prose.starts_with('\n')) => {
                false
            }
            // The call has ended and the reply goes on, unless a closing tag further on shows that the value does.
            Follower::Prose(prose) => match (prose.find(CLOSE_PARAMETER_LINE), prose.find(OPEN_FUNCTION)) {
                (Some(closer), opener) => opener.is_some_and(|opener| opener < closer),
                (None, None) if end.is_none() => return Verdict::Undecided,
                (None, _) => true,
            },
        };
        // Any other word is an invented closing tag only if the value is no document that it could belong to.
        let is_document =
            || self.line().starts_with([' ', '\t']) || run.other_closers > 1 || self.raw.contains("</");
        let is_content = || {
            tag.element == Element::Other
                && (self.raw.contains(&format!("<{}", tag.word))
                    || (!is_own && !call.is_closed_by(tag) && is_document()))
        };
        if ends && !is_content() { Verdict::End { is_closed: run.closes_parameter } } else { Verdict::Text }
    }
}

impl ClosingRun {
    /// Reads the run that `text` starts with. Invented tags within it are passed over.
    fn read<'a>(text: &'a str, call: &Signature, is_last: bool) -> (Self, Follower<'a>) {
        let mut run = ClosingRun::default();
        let mut rest = text;
        let mut follows_closer_line = false;
        loop {
            let tag = match Tag::read(rest.trim_start(), is_last) {
                Match::Whole(tag) => tag,
                Match::Partial => return (run, Follower::Nothing),
                Match::None => return (run, Follower::Prose(rest)),
            };
            run.has_tidy_closer |= follows_closer_line && (tag.is_native || tag.element == Element::Function);
            if let Some(name) = call.parameter_of(&tag) {
                return (
                    run,
                    Follower::Parameter { is_native: tag.is_native, is_expected: call.expects(name) },
                );
            }
            if tag.opens_call() {
                let is_native = tag.is_native || tag.element == Element::Call || tag.word == "invoke";
                return (run, if is_native { Follower::Call } else { Follower::Prose(rest) });
            }
            let closes_parameter = tag.is_closing && tag.element == Element::Parameter;
            run.closes_parameter |= closes_parameter;
            run.has_later_closer |= closes_parameter && rest.len() < text.len();
            run.call_closers += usize::from(call.is_closed_by(&tag));
            run.other_closers += usize::from(tag.is_closing && !closes_parameter && !call.is_closed_by(&tag));
            let (passed, after) = rest.split_at(rest.len() - rest.trim_start().len() + tag.length);
            follows_closer_line = passed.ends_with(CLOSE_PARAMETER_LINE);
            rest = after;
        }
    }
}
