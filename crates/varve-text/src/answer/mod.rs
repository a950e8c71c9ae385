//! Tells an answer's reasoning, text and tool calls apart as it streams.
//!
//! The result never depends on where the text is cut into pieces: each parser holds back exactly what later
//! text could still change.

mod free_text;
mod json_calls;
mod stops;
#[cfg(test)]
mod tests;
mod xml_calls;

use std::mem;

use serde_json::{Value, json};

use crate::{Tool, ToolCall};
use free_text::FreeText;
use json_calls::JsonCalls;
pub use stops::StopStrings;
use xml_calls::XmlCall;

pub(crate) const THINK_START: &str = "<think>";
/// Ends a model's reasoning.
pub const THINK_END: &str = "</think>";
const OPEN_CALL: &str = "<tool_call>";
const CLOSE_CALL: &str = "</tool_call>";

/// How a model writes tool calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CallStyle {
    /// `<function=NAME>` and `<parameter=KEY>` elements inside `<tool_call>`.
    Xml,
    /// `{"name": …, "arguments": …}` inside `<tool_call>`.
    #[default]
    Json,
    /// A list of such objects after the control token `<|tool_call|>`.
    JsonList,
}

impl CallStyle {
    /// The tag that starts every tool call.
    pub fn opener(self) -> &'static str {
        self.openers()[0]
    }

    fn openers(self) -> &'static [&'static str] {
        match self {
            CallStyle::JsonList => &["<|tool_call|>", OPEN_CALL],
            CallStyle::Xml | CallStyle::Json => &[OPEN_CALL],
        }
    }

    /// What follows the opener for each group of `calls`, where the template does not write them.
    pub(crate) fn bodies(self, calls: &[ToolCall]) -> Vec<Value> {
        let objects = calls.iter().map(|call| json!({"name": call.name, "arguments": call.arguments}));
        if self == CallStyle::JsonList { vec![objects.collect()] } else { objects.collect() }
    }
}

/// An increment of a streamed answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AnswerDelta {
    /// More reasoning.
    Reasoning(String),
    /// More of the reply.
    Text(String),
    /// A call of this tool begins.
    Call(String),
    /// More of its arguments: a JSON object, or the bare text of a free-text tool.
    Arguments(String),
    /// The call is whole. One that a limit cut off lacks this.
    CallEnd,
}

/// What an answer may hold. The default is text alone.
#[derive(Clone, Debug, Default)]
pub struct AnswerOptions {
    /// Whether the prompt has opened the reasoning.
    pub starts_thinking: bool,
    /// Whether the answer may open it.
    pub may_think: bool,
    /// Whether a grammar constrains the whole reply. A call then does not end the reasoning, and an opening tag that a
    /// limit cuts off is dropped.
    pub is_forced: bool,
    /// Whether calls come only at the start of the reply, so that a tag later on is text.
    pub calls_only_first: bool,
    /// Whether only [`CallStyle::opener`] starts a call, as when a grammar takes over from there.
    pub only_own_opener: bool,
    /// How calls are written.
    pub style: CallStyle,
    /// With none, nothing is a call.
    pub tools: Vec<Tool>,
}

enum State {
    /// Nothing but white space has come, and `<think>` may follow.
    Start,
    Thinking,
    Replying,
    Calling(Box<dyn CallParser>),
}

/// Why no more text will come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    StopToken,
    Cut,
}

/// Reads what follows an opener.
trait CallParser: Send {
    /// Takes what it can from the front of `text`.
    fn read(
        &mut self,
        text: &mut String,
        end: Option<End>,
        tools: &[Tool],
        out: &mut Vec<AnswerDelta>,
    ) -> ParseStatus;
}

enum ParseStatus {
    NeedsMore,
    Done,
    /// The opening tag turned out to be plain text. Nothing has been taken from the text.
    NoCall,
}

/// Turns the text of an answer into [`AnswerDelta`]s.
pub struct AnswerParser {
    options: AnswerOptions,
    state: State,
    /// Text that is not settled yet.
    pending: String,
    /// White space that is dropped if a tag follows it.
    space: String,
    /// Whether white space is dropped because a tag came before it.
    follows_tag: bool,
    /// The opener of the latest call, and whether it came inside the reasoning.
    opened: (&'static str, bool),
    /// Whether a call ended the reasoning, so that the tag which closes that may still come.
    is_reasoning_open: bool,
    has_replied: bool,
    free_text: Option<FreeText>,
    /// The number of bytes that have been pushed.
    length: usize,
    /// The offset of each text delta that the latest `push`, `finish` or `cut` returned.
    text_offsets: Vec<usize>,
}

impl AnswerParser {
    /// A parser at the start of an answer.
    pub fn new(options: AnswerOptions) -> Self {
        let state = match (options.starts_thinking, options.may_think) {
            (true, _) => State::Thinking,
            (_, true) => State::Start,
            _ => State::Replying,
        };
        AnswerParser {
            follows_tag: options.starts_thinking,
            options,
            state,
            pending: String::new(),
            space: String::new(),
            opened: ("", false),
            is_reasoning_open: false,
            has_replied: false,
            free_text: None,
            length: 0,
            text_offsets: Vec::new(),
        }
    }

    /// Takes more text, and gives the pieces that later text cannot change.
    pub fn push(&mut self, text: &str) -> Vec<AnswerDelta> {
        self.pending.push_str(text);
        self.length += text.len();
        self.parse(None)
    }

    /// Gives the rest of an answer that the model ended. An open call is closed.
    pub fn finish(&mut self) -> Vec<AnswerDelta> {
        self.parse(Some(End::StopToken))
    }

    /// Gives the rest of an answer that a limit ended. An open call stays open, so that nobody runs half of it.
    pub fn cut(&mut self) -> Vec<AnswerDelta> {
        self.parse(Some(End::Cut))
    }

    /// Gives the reply text that is held back because a tag might follow it. Returns `None` inside reasoning or a call.
    pub fn release_text(&mut self) -> Option<Vec<AnswerDelta>> {
        if !matches!(self.state, State::Start | State::Replying) {
            return None;
        }
        self.text_offsets.clear();
        let mut deltas = Vec::new();
        let prose = mem::take(&mut self.pending);
        self.emit_prose(&prose, &mut deltas);
        self.release_space(&mut deltas);
        Some(deltas)
    }

    /// For each [`AnswerDelta::Text`] that was last returned, its byte offset in all the text that has been pushed.
    pub fn text_offsets(&self) -> &[usize] {
        &self.text_offsets
    }

    /// Whether the text so far ends inside the reasoning.
    pub fn is_thinking(&self) -> bool {
        matches!(self.state, State::Thinking)
    }

    fn parse(&mut self, end: Option<End>) -> Vec<AnswerDelta> {
        self.text_offsets.clear();
        let mut deltas = Vec::new();
        while self.step(end, &mut deltas) {}
        deltas.into_iter().filter_map(|delta| self.unwrap_free_text(delta)).collect()
    }

    /// Returns whether the state changed.
    fn step(&mut self, end: Option<End>, out: &mut Vec<AnswerDelta>) -> bool {
        match &mut self.state {
            State::Start => match tag_at(self.pending.trim_start(), THINK_START) {
                Match::Whole(rest) => {
                    self.pending = rest.to_owned();
                    self.state = State::Thinking;
                    self.follows_tag = true;
                }
                Match::Partial if end.is_none() => return false,
                _ => self.state = State::Replying,
            },
            State::Thinking | State::Replying => return self.read_prose(end, out),
            State::Calling(call) => match call.read(&mut self.pending, end, &self.options.tools, out) {
                ParseStatus::NeedsMore => return false,
                ParseStatus::Done => {
                    self.state = State::Replying;
                    self.follows_tag = true;
                }
                ParseStatus::NoCall => {
                    let (opener, was_thinking) = self.opened;
                    self.state = if was_thinking { State::Thinking } else { State::Replying };
                    self.emit_prose(opener, out);
                }
            },
        }
        true
    }

    fn read_prose(&mut self, end: Option<End>, out: &mut Vec<AnswerDelta>) -> bool {
        let is_thinking = self.is_thinking();
        let openers = self.options.style.openers();
        let openers = if self.options.only_own_opener { &openers[..1] } else { openers };
        let mut tags = Vec::new();
        tags.extend((is_thinking || self.is_reasoning_open).then_some(THINK_END));
        if self.options.calls_only_first && !is_thinking && !self.has_replied {
            let start = self.pending.trim_start();
            self.has_replied = openers.iter().all(|opener| matches!(tag_at(start, opener), Match::None));
        }
        let is_too_early = is_thinking && self.options.is_forced;
        let is_too_late = self.options.calls_only_first && self.has_replied;
        if !self.options.tools.is_empty() && !is_too_early && !is_too_late {
            tags.extend(openers);
        }

        let first = tags.iter().filter_map(|&tag| Some((self.pending.find(tag)?, tag))).min();
        let is_tag_cut = end == Some(End::Cut) && self.options.is_forced && !is_thinking;
        let open_end = if end.is_some() && !is_tag_cut { 0 } else { unfinished_tag(&self.pending, &tags) };
        let settled = first.map_or(self.pending.len() - open_end, |(at, _)| at);
        let prose: String = self.pending.drain(..settled).collect();
        self.emit_prose(&prose, out);
        let Some((_, tag)) = first else {
            if !is_thinking && (end.is_some() || tags.is_empty()) {
                self.release_space(out);
            }
            return false;
        };
        self.pending.drain(..tag.len());
        if tag == THINK_END {
            self.space.clear();
            self.state = State::Replying;
            self.follows_tag = true;
            self.is_reasoning_open = false;
        } else {
            self.opened = (tag, is_thinking);
            self.is_reasoning_open |= is_thinking;
            self.state = State::Calling(match self.options.style {
                CallStyle::Xml => Box::new(XmlCall::default()),
                CallStyle::Json | CallStyle::JsonList => Box::new(JsonCalls::default()),
            });
        }
        true
    }

    /// Emits reasoning or reply text, without the white space around tags.
    fn emit_prose(&mut self, mut prose: &str, out: &mut Vec<AnswerDelta>) {
        if self.follows_tag {
            self.space.clear();
            prose = prose.trim_start();
        }
        let words = prose.trim_end();
        if !words.is_empty() {
            let text = mem::take(&mut self.space) + words;
            if self.is_thinking() {
                out.push(AnswerDelta::Reasoning(text));
            } else {
                self.push_text(text, prose.len() - words.len(), out);
            }
            self.follows_tag = false;
        }
        self.space.push_str(&prose[words.len()..]);
    }

    fn release_space(&mut self, out: &mut Vec<AnswerDelta>) {
        let space = mem::take(&mut self.space);
        if !space.is_empty() {
            self.push_text(space, 0, out);
        }
    }

    /// `gap` is the number of bytes between the end of `text` and the start of the pending text.
    fn push_text(&mut self, text: String, gap: usize, out: &mut Vec<AnswerDelta>) {
        self.text_offsets.push(self.length - self.pending.len() - gap - text.len());
        out.push(AnswerDelta::Text(text));
    }

    fn unwrap_free_text(&mut self, delta: AnswerDelta) -> Option<AnswerDelta> {
        match (&delta, &mut self.free_text) {
            (AnswerDelta::Call(name), _) => {
                let is_free_text =
                    self.options.tools.iter().any(|tool| tool.name == *name && tool.is_free_text);
                self.free_text = is_free_text.then(FreeText::default);
            }
            (AnswerDelta::Arguments(json), Some(free_text)) => {
                return Some(free_text.push(json))
                    .filter(|text| !text.is_empty())
                    .map(AnswerDelta::Arguments);
            }
            _ => {}
        }
        Some(delta)
    }
}

enum Match<'a> {
    /// With the text after the tag.
    Whole(&'a str),
    /// The text ends before the tag does.
    Partial,
    None,
}

fn tag_at<'a>(text: &'a str, tag: &str) -> Match<'a> {
    match text.strip_prefix(tag) {
        Some(rest) => Match::Whole(rest),
        None if tag.starts_with(text) => Match::Partial,
        None => Match::None,
    }
}

/// The length of the longest end of `text` that is the start of one of `tags`.
fn unfinished_tag(text: &str, tags: &[impl AsRef<str>]) -> usize {
    let overlap = |tag: &str| {
        (1..tag.len().min(text.len() + 1))
            .rfind(|&length| text.as_bytes().ends_with(&tag.as_bytes()[..length]))
    };
    tags.iter().filter_map(|tag| overlap(tag.as_ref())).max().unwrap_or(0)
}
