//! Tells the start of a call from talk about calls, by the tags that follow it.

use super::tags::{Element, Match, Tag, literal};
use super::{AnswerOptions, CallStyle, Markers};
use crate::Tool;

/// Tags and white space that go on for longer start no call.
const MAX_BYTES: usize = 1024;

/// The start of a call, whose body follows after `length` bytes.
pub struct Opening {
    /// The tool of a call in XML. One in JSON names its tool in the body.
    pub function: Option<String>,
    pub length: usize,
}

/// The call that `text` starts with, if any. With `follows_call`, the wrapper of the call before may still be open.
pub fn read(text: &str, options: &AnswerOptions, follows_call: bool, is_last: bool) -> Match<Opening> {
    if text.len() > MAX_BYTES {
        let found = read(&text[..text.floor_char_boundary(MAX_BYTES)], options, follows_call, false);
        return if matches!(found, Match::Partial) { Match::None } else { found };
    }
    match literal(text, options.style.opener()) {
        Match::Whole(rest) if options.style == CallStyle::JsonList => {
            return Match::Whole(Opening { function: None, length: text.len() - rest.len() });
        }
        Match::Partial => return Match::Partial,
        Match::None if options.has_grammar => return Match::None,
        _ => {}
    }
    let mut has_wrapper = false;
    let mut function: Option<Opening> = None;
    let mut rest = text;
    loop {
        let length = text.len() - rest.trim_start().len();
        rest = &text[length..];
        let tag = match Tag::read(rest, is_last) {
            Match::Whole(tag) => tag,
            Match::Partial if is_last && has_wrapper => return function.map_or(Match::Partial, Match::Whole),
            Match::Partial => return Match::Partial,
            Match::None if !rest.starts_with(['{', '[']) => {
                let may_be_name = has_wrapper && function.is_none();
                return if may_be_name {
                    read_bare_name(text, length, options, is_last)
                } else {
                    Match::None
                };
            }
            Match::None => {
                let json = has_wrapper.then_some(Opening { function: None, length });
                let opening =
                    if function.is_some() { function.filter(|_| rest.starts_with('{')) } else { json };
                return opening.map_or(Match::None, Match::Whole);
            }
        };
        rest = &rest[tag.length..];
        if let Some(function) = function {
            return Match::Whole(function);
        }
        // Inside a wrapper, a tool's own name may stand in place of `function=NAME`.
        let name = match tag.element {
            _ if tag.is_closing => return Match::None,
            Element::Other if has_wrapper => known_name(tag.word, &options.tools),
            Element::Other | Element::Parameter => return Match::None,
            _ if tag.name.is_empty() => None,
            // The client answers a call of an unknown tool with an error, from which the model can recover.
            _ if has_wrapper || follows_call => known_name(tag.name, &options.tools).or(Some(tag.name)),
            _ => match known_name(tag.name, &options.tools) {
                None => return Match::None,
                name => name,
            },
        };
        has_wrapper |= tag.element == Element::Call;
        function =
            name.map(|name| Opening { function: Some(name.to_owned()), length: text.len() - rest.len() });
    }
}

/// A tool's name at `start` whose tag is missing or lacks its `<`. It counts if the tags of a call go on after it.
fn read_bare_name(text: &str, start: usize, options: &AnswerOptions, is_last: bool) -> Match<Opening> {
    let undecided = if is_last { Match::None } else { Match::Partial };
    let Some(length) = text[start..].find(['<', ' ', '\n']).map(|at| start + at) else { return undecided };
    let word = text[start..length].trim_end_matches('>');
    let Some(name) = known_name(word.strip_prefix("function=").unwrap_or(word), &options.tools) else {
        return Match::None;
    };
    match Tag::read(text[length..].trim_start(), is_last) {
        Match::Whole(tag)
            if tag.opens(Element::Parameter) || (tag.is_closing && tag.element == Element::Function) =>
        {
            Match::Whole(Opening { function: Some(name.to_owned()), length })
        }
        Match::Partial => undecided,
        _ => Match::None,
    }
}

/// Whether `text`, which is an unfinished opening, has come past its wrapper.
pub fn is_begun(text: &str) -> bool {
    text.strip_prefix(Markers::TAGS.call_start).is_some_and(|rest| !rest.trim().is_empty())
}

/// The tool of this name, or else the only one whose name differs from it in case alone.
fn known_name<'a>(name: &str, tools: &'a [Tool]) -> Option<&'a str> {
    let alike: Vec<_> = tools
        .iter()
        .map(|tool| tool.name.as_str())
        .filter(|known| known.eq_ignore_ascii_case(name))
        .collect();
    alike.iter().copied().find(|&known| known == name || alike.len() == 1)
}
