//! A call written as `<function=NAME>` with `<parameter=KEY>` elements, turned into JSON as it streams.

use std::mem;

use serde_json::Value;

use super::{AnswerDelta, CLOSE_CALL, CallParser, End, Match, ParseStatus, tag_at, unfinished_tag};
use crate::Tool;
use crate::schema::Conversions;

const OPEN_FUNCTION: &str = "<function=";
const CLOSE_FUNCTION: &str = "</function>";
const OPEN_PARAMETER: &str = "<parameter=";
const CLOSE_PARAMETER: &str = "</parameter>";
const MAX_NAME_BYTES: usize = 1024;

#[derive(Default)]
pub struct XmlCall {
    /// The schema of the tool's arguments, once its name has come.
    schema: Option<Value>,
    parameters: usize,
    value: Option<Argument>,
    is_closed: bool,
}

struct Argument {
    conversions: Conversions,
    /// Whether the newline that frames the start has been looked for.
    has_begun: bool,
    /// The text so far while its type is open; `None` once it streams as a string.
    held: Option<String>,
}

impl CallParser for XmlCall {
    fn read(
        &mut self,
        text: &mut String,
        end: Option<End>,
        tools: &[Tool],
        out: &mut Vec<AnswerDelta>,
    ) -> ParseStatus {
        if self.schema.is_none() {
            match named_tag(text.trim_start(), OPEN_FUNCTION) {
                Named::Whole { name, rest } => {
                    let tool = tools.iter().find(|tool| tool.name == name);
                    self.schema = Some(tool.map(|tool| tool.parameters.clone()).unwrap_or_default());
                    out.push(AnswerDelta::Call(name.to_owned()));
                    *text = rest.to_owned();
                }
                Named::Partial if end != Some(End::StopToken) => return ParseStatus::NeedsMore,
                _ => return ParseStatus::NoCall,
            }
        }
        while !self.is_closed {
            let goes_on = match &mut self.value {
                Some(value) => {
                    let is_whole = value.read(text, end, out);
                    if is_whole {
                        self.value = None;
                    }
                    is_whole
                }
                None => self.read_element(text, end, out),
            };
            if !goes_on {
                return ParseStatus::NeedsMore;
            }
        }
        match tag_at(text.trim_start(), CLOSE_CALL) {
            Match::Whole(rest) => *text = rest.to_owned(),
            Match::Partial if end.is_none() => return ParseStatus::NeedsMore,
            Match::Partial => text.clear(),
            Match::None => {}
        }
        ParseStatus::Done
    }
}

impl XmlCall {
    /// Reads the start of a parameter or the end of the call, past anything else. Returns whether it found one.
    fn read_element(&mut self, text: &mut String, end: Option<End>, out: &mut Vec<AnswerDelta>) -> bool {
        for (at, _) in text.match_indices('<') {
            let here = &text[at..];
            if let Some(rest) =
                here.strip_prefix(CLOSE_FUNCTION).or(here.starts_with(CLOSE_CALL).then_some(here))
            {
                *text = rest.to_owned();
                return self.close(out);
            }
            if let Named::Whole { name, rest } = named_tag(here, OPEN_PARAMETER) {
                let lead = if self.parameters == 0 { "{" } else { "," };
                out.push(AnswerDelta::Arguments(format!("{lead}{}:", Value::from(name))));
                let conversions = Conversions::of(self.schema.as_ref().unwrap_or(&Value::Null), name);
                self.value = Some(Argument { conversions, has_begun: false, held: Some(String::new()) });
                self.parameters += 1;
                *text = rest.to_owned();
                return true;
            }
        }
        // What can become no tag is dropped, or every later token would have it scanned again.
        let may_become_tag = |here: &str| {
            [CLOSE_FUNCTION, CLOSE_CALL].iter().any(|tag| tag.starts_with(here))
                || matches!(named_tag(here, OPEN_PARAMETER), Named::Partial)
        };
        let open = text.match_indices('<').map(|(at, _)| at).find(|&at| may_become_tag(&text[at..]));
        text.drain(..open.filter(|_| end != Some(End::StopToken)).unwrap_or(text.len()));
        end == Some(End::StopToken) && self.close(out)
    }

    fn close(&mut self, out: &mut Vec<AnswerDelta>) -> bool {
        let ending = if self.parameters == 0 { "{}" } else { "}" };
        out.extend([AnswerDelta::Arguments(ending.to_owned()), AnswerDelta::CallEnd]);
        self.is_closed = true;
        true
    }
}

impl Argument {
    /// Returns whether the value is whole.
    fn read(&mut self, text: &mut String, end: Option<End>, out: &mut Vec<AnswerDelta>) -> bool {
        if !text.is_empty() && !mem::replace(&mut self.has_begun, true) && text.starts_with('\n') {
            text.remove(0);
        }
        let (length, is_whole) = value_length(text, end);
        // The newline before the closing tag frames the value, so the last one always waits.
        let taken = text[..length].strip_suffix('\n').map_or(length, str::len);
        let mut json = self.add(&text[..taken]);
        text.drain(..if is_whole { length } else { taken });
        if is_whole {
            json += &self.held.take().map_or("\"".to_owned(), |held| self.conversions.apply(&held));
        }
        out.extend((!json.is_empty()).then_some(AnswerDelta::Arguments(json)));
        is_whole
    }

    /// Adds text to the value, and returns the JSON that later text can no longer change.
    fn add(&mut self, text: &str) -> String {
        let Some(held) = &mut self.held else { return unquoted(text) };
        held.push_str(text);
        if held.is_empty() || self.conversions.may_apply(held) {
            return String::new();
        }
        format!("\"{}", unquoted(&self.held.take().unwrap_or_default()))
    }
}

fn unquoted(text: &str) -> String {
    let json = Value::from(text).to_string();
    json[1..json.len() - 1].to_owned()
}

/// How much of `text` is surely part of the value, and whether the value ends there.
///
/// A value may hold text that looks like a closing tag. The real one is told by what follows it: another
/// parameter, or the end of the call.
fn value_length(text: &str, end: Option<End>) -> (usize, bool) {
    let is_last = end == Some(End::StopToken);
    let endings: [&[&str]; 4] = [
        &[CLOSE_PARAMETER, OPEN_PARAMETER],
        &[CLOSE_PARAMETER, CLOSE_FUNCTION, CLOSE_CALL],
        &[CLOSE_PARAMETER, CLOSE_CALL],
        &[CLOSE_FUNCTION, CLOSE_CALL],
    ];
    for (at, _) in text.match_indices("</") {
        let matches = endings.map(|tags| sequence_at(&text[at..], tags));
        if matches.iter().any(|found| matches!(found, Match::Whole(_))) {
            return (at, true);
        }
        if matches.iter().any(|found| matches!(found, Match::Partial)) {
            return (at, is_last);
        }
    }
    (text.len() - if is_last { 0 } else { unfinished_tag(text, &["</"]) }, is_last)
}

/// Matches `tags` in a row, with white space between them.
fn sequence_at<'a>(text: &'a str, tags: &[&str]) -> Match<'a> {
    tags.iter().fold(Match::Whole(text), |found, tag| match found {
        Match::Whole(rest) => tag_at(rest.trim_start(), tag),
        other => other,
    })
}

enum Named<'a> {
    Whole { name: &'a str, rest: &'a str },
    Partial,
    None,
}

/// Matches a tag such as `<function=NAME>`.
fn named_tag<'a>(text: &'a str, start: &str) -> Named<'a> {
    let after = match tag_at(text, start) {
        Match::Whole(after) => after,
        Match::Partial => return Named::Partial,
        Match::None => return Named::None,
    };
    match after.find(['>', '\n']) {
        Some(at @ 1..=MAX_NAME_BYTES) if after[at..].starts_with('>') => {
            Named::Whole { name: after[..at].trim(), rest: &after[at + 1..] }
        }
        None if after.len() <= MAX_NAME_BYTES => Named::Partial,
        _ => Named::None,
    }
}
