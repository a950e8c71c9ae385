//! Tells an answer's reasoning, text and tool calls apart as it streams.
//!
//! The result never depends on where the text is cut into pieces: each parser holds back exactly what later
//! text could still change.
//!
//! A call counts only if the model meant it and finished it. `markup` decides whether one starts, and `xml_calls` and
//! `json_calls` read it. One whose meaning is unclear is left unfinished, and ends the answer.

mod free_text;
pub mod harmony;
pub mod inkling;
mod json_calls;
mod markers;
mod markup;
mod opening;
mod quoting;
mod stops;
mod tags;
#[cfg(test)]
mod tests;
mod xml_calls;
pub mod xml_grammar;
mod xml_value;

use std::mem;
use std::sync::Arc;

use crate::{TokenKind, Tokenizer, Tool};
use free_text::FreeText;
use harmony::Header;
use json_calls::JsonCalls;
pub use markers::{CallStyle, Markers};
use markup::Markup;
use opening::Opening;
use quoting::Quoting;
pub use stops::StopStrings;
use tags::{Match, literal};
use xml_calls::XmlCall;

pub(crate) const THINK_START: &str = Markers::TAGS.reasoning_start;
pub(crate) const THINK_END: &str = Markers::TAGS.reasoning_end;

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
    /// The call is whole. One that was cut off, or whose meaning is unclear, lacks this.
    CallEnd,
}

/// What an answer may hold. The default is text alone.
#[derive(Clone, Debug, Default)]
pub struct AnswerOptions {
    /// Whether the prompt has opened the reasoning.
    pub starts_thinking: bool,
    /// Whether the answer may open it.
    pub may_think: bool,
    /// Whether the prompt holds the start of the reply.
    pub continues_reply: bool,
    /// Whether a grammar constrains the whole reply. A call then does not end the reasoning, and an opening tag that a
    /// limit cuts off is dropped.
    pub is_forced: bool,
    /// Whether calls come only at the start of the reply, so that a tag later on is text.
    pub calls_only_first: bool,
    /// Whether a grammar takes over at each [`CallStyle::opener`]. Nothing else starts a call then, and its tags are
    /// taken as they are.
    pub has_grammar: bool,
    /// How calls are written.
    pub style: CallStyle,
    /// With none, nothing is a call.
    pub tools: Vec<Tool>,
}

enum State {
    /// The reply has nothing but white space yet, and `<think>` may follow.
    Start,
    /// Between two messages, in a format that has those.
    Header(Header),
    Thinking,
    /// The pending text starts with a `</think>` that may be quoted. It is if another one follows, for which this many
    /// bytes have been searched.
    Doubting(usize),
    /// The pending text starts with a call inside the reasoning.
    Drafting(Box<Draft>),
    Replying,
    Calling(Box<dyn CallParser>),
    /// A call was left unfinished, and nothing after it counts.
    Broken,
    /// The model began to make up the result of its call, and nothing that it builds on that counts.
    InventedResult,
}

/// Calls inside the reasoning. They count only if the answer ends with them, so they are held back until then.
struct Draft {
    /// Reads them as a reply.
    parser: AnswerParser,
    deltas: Vec<AnswerDelta>,
    /// The offset in the pending text after a `</think>`.
    reasoning_end: Option<usize>,
}

/// Why no more text will come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    StopToken,
    Cut,
}

/// Reads what follows an [`Opening`].
trait CallParser: Send {
    /// Takes what it can from the front of `text`.
    fn read(&mut self, text: &mut String, end: Option<End>, out: &mut Vec<AnswerDelta>) -> ParseStatus;

    /// Whether the text that has been taken ends inside an argument.
    fn is_in_value(&self) -> bool;
}

enum ParseStatus {
    NeedsMore,
    Done,
    /// The opening tag turned out to be plain text. Nothing has been taken from the text.
    NoCall,
    /// The call is unfinished, or its meaning is unclear.
    Broken,
}

/// Turns the text of an answer into [`AnswerDelta`]s.
pub struct AnswerParser {
    options: Arc<AnswerOptions>,
    state: State,
    /// Text that is not settled yet.
    pending: String,
    /// Has seen the prose since the last tag.
    quoting: Quoting,
    /// White space that is dropped if a tag follows it.
    space: String,
    /// Whether white space is dropped because a tag came before it.
    follows_tag: bool,
    /// The text that opened the latest call, until prose follows that.
    opening: Option<String>,
    has_replied: bool,
    has_called: bool,
    /// How many of the answer's messages have been reasoning.
    reasoning_messages: usize,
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
            _ if options.style.has_messages() && options.continues_reply => State::Replying,
            _ if options.style.has_messages() => State::Header(Header::default()),
            (_, true) => State::Start,
            _ => State::Replying,
        };
        Self::in_state(state, Arc::new(options))
    }

    fn in_state(state: State, options: Arc<AnswerOptions>) -> Self {
        AnswerParser {
            follows_tag: options.starts_thinking,
            options,
            state,
            pending: String::new(),
            quoting: Quoting::default(),
            space: String::new(),
            opening: None,
            has_replied: false,
            has_called: false,
            reasoning_messages: 0,
            free_text: None,
            length: 0,
            text_offsets: Vec::new(),
        }
    }

    /// Takes more text, and gives the pieces that later text cannot change.
    pub fn push(&mut self, text: &str) -> Vec<AnswerDelta> {
        self.parse(text, None)
    }

    /// If `token` frames a message, takes it and gives the pieces that it settles. Any other token is text for
    /// [`push`](Self::push), as is one inside a string of a call's arguments.
    pub fn push_marker(&mut self, tokenizer: &Tokenizer, token: u32) -> Option<Vec<AnswerDelta>> {
        match self.options.style {
            _ if tokenizer.kind(token) == TokenKind::Normal || self.is_in_argument() => None,
            CallStyle::Harmony => self.push_harmony_marker(tokenizer.bytes(token)),
            CallStyle::Inkling => self.push_inkling_marker(tokenizer.bytes(token)),
            CallStyle::Xml | CallStyle::Json | CallStyle::JsonList => None,
        }
    }

    /// Gives the rest of an answer that the model ended. A call that lacks only closing tags is closed.
    pub fn finish(&mut self) -> Vec<AnswerDelta> {
        self.parse("", Some(End::StopToken))
    }

    /// Gives the rest of an answer that a limit ended. An open call stays open, so that nobody runs half of it.
    pub fn cut(&mut self) -> Vec<AnswerDelta> {
        self.parse("", Some(End::Cut))
    }

    /// Gives the reply text that is held back because a tag might follow it. Returns `None` inside reasoning or a call.
    pub fn release_text(&mut self) -> Option<Vec<AnswerDelta>> {
        if !matches!(self.state, State::Start | State::Replying) {
            return None;
        }
        self.text_offsets.clear();
        let mut deltas = Vec::new();
        self.take_prose(self.pending.len(), &mut deltas);
        self.release_space(&mut deltas);
        Some(deltas)
    }

    /// For each [`AnswerDelta::Text`] that was last returned, its byte offset in all the text that has been pushed.
    pub fn text_offsets(&self) -> &[usize] {
        &self.text_offsets
    }

    /// Whether the text so far ends inside the reasoning, or may.
    pub fn is_thinking(&self) -> bool {
        matches!(self.state, State::Thinking | State::Doubting(_) | State::Drafting(_))
    }

    /// Whether an answer that ended here would surely be reasoning alone.
    pub fn is_only_thinking(&self) -> bool {
        matches!(self.state, State::Thinking)
    }

    /// Whether the text so far ends inside a call that is not quoted, or right after its opener.
    pub fn is_in_call(&self) -> bool {
        match &self.state {
            State::Calling(_) | State::Drafting(_) => true,
            State::Header(header) => header.is_call(),
            _ => self.pending.starts_with(self.options.style.opener()),
        }
    }

    /// Whether the text so far ends inside an argument of a call in the reply.
    pub fn is_in_argument(&self) -> bool {
        matches!(&self.state, State::Calling(call) if call.is_in_value()) && !self.pending.starts_with("</")
    }

    /// Whether a call was left unfinished. That ends the answer: further text is passed over.
    pub fn is_broken(&self) -> bool {
        matches!(self.state, State::Broken)
    }

    /// Whether the model went on from its calls to a result of its own. That ends the answer too, and the calls count.
    pub fn has_invented_result(&self) -> bool {
        matches!(self.state, State::InventedResult)
    }

    /// Text that would end the reasoning, with the end of any code fence that is open in it.
    pub fn reasoning_end(&self) -> String {
        match self.options.style {
            // A model that has gone back to reasoning once would do so again, so the second time it is led on to its reply.
            CallStyle::Harmony if self.reasoning_messages > 1 => {
                [harmony::END, harmony::START, harmony::ROLE, &harmony::reply_header()].concat()
            }
            CallStyle::Inkling if self.reasoning_messages > 1 => {
                [inkling::END, inkling::START, inkling::REPLY].concat()
            }
            style if style.has_messages() => style.markers().reasoning_end.to_owned(),
            _ => self.quoting.fresh_line() + THINK_END,
        }
    }

    fn parse(&mut self, text: &str, end: Option<End>) -> Vec<AnswerDelta> {
        let mut deltas = Vec::new();
        self.advance(text, end, &mut deltas);
        deltas.into_iter().filter_map(|delta| self.unwrap_free_text(delta)).collect()
    }

    fn advance(&mut self, text: &str, end: Option<End>, out: &mut Vec<AnswerDelta>) {
        self.pending.push_str(text);
        self.length += text.len();
        self.text_offsets.clear();
        while self.step(end, out) {}
    }

    /// Returns whether there may be more to read.
    fn step(&mut self, end: Option<End>, out: &mut Vec<AnswerDelta>) -> bool {
        match &mut self.state {
            State::Start => match literal(self.pending.trim_start(), THINK_START) {
                Match::Whole(rest) => {
                    self.pending = rest.to_owned();
                    self.enter(State::Thinking);
                }
                Match::Partial if end.is_none() => return false,
                _ => self.state = State::Replying,
            },
            State::Header(header) => {
                let is_header = match self.options.style {
                    CallStyle::Inkling => inkling::may_be_name(&self.pending, end),
                    _ => header.read(&mut self.pending, end),
                };
                if is_header {
                    return false;
                }
                self.state = State::Replying;
            }
            State::Thinking | State::Replying => return self.read_prose(end, out),
            State::Doubting(searched) => {
                let searched = mem::replace(searched, self.pending.len());
                match end {
                    _ if think_end_after(&self.pending[1..], searched).is_some() => self.keep_thinking(out),
                    Some(End::Cut) => self.keep_thinking(out),
                    Some(End::StopToken) => self.read_think_end(out),
                    None => return false,
                }
            }
            State::Drafting(draft) => match draft.counts(&self.pending, end) {
                Some(true) => {
                    out.append(&mut draft.deltas);
                    self.pending.clear();
                    self.enter(State::Replying);
                }
                Some(false) => self.keep_thinking(out),
                None => return false,
            },
            State::Calling(call) => match call.read(&mut self.pending, end, out) {
                ParseStatus::NeedsMore => return false,
                ParseStatus::Done => {
                    self.has_called = true;
                    self.enter(State::Replying);
                }
                ParseStatus::Broken => self.state = State::Broken,
                // A special token has announced the call, so this is no text that only looked like one.
                ParseStatus::NoCall if self.options.style.has_messages() => self.state = State::Broken,
                ParseStatus::NoCall => {
                    self.pending.insert_str(0, &self.opening.take().unwrap_or_default());
                    self.state = State::Replying;
                    self.take_prose(1, out);
                }
            },
            State::Broken | State::InventedResult => {
                self.pending.clear();
                return false;
            }
        }
        true
    }

    /// Starts the prose after a tag.
    fn enter(&mut self, state: State) {
        self.state = state;
        self.quoting = Quoting::default();
        self.space.clear();
        self.follows_tag = true;
    }

    /// Takes the tag that was held back as a part of the reasoning.
    fn keep_thinking(&mut self, out: &mut Vec<AnswerDelta>) {
        self.state = State::Thinking;
        self.take_prose(1, out);
    }

    fn read_prose(&mut self, end: Option<End>, out: &mut Vec<AnswerDelta>) -> bool {
        let tag = self.pending.find('<').filter(|_| !self.options.style.has_messages());
        self.take_prose(tag.unwrap_or(self.pending.len()), out);
        if self.pending.is_empty() {
            if !self.is_thinking() && (end.is_some() || !self.may_call()) {
                self.release_space(out);
            }
            return false;
        }
        match self.markup(end) {
            Match::Partial => return false,
            Match::None => self.take_prose(1, out),
            Match::Whole(Markup::ThinkEnd) => self.read_think_end(out),
            Match::Whole(Markup::DoubtfulThinkEnd) => self.state = State::Doubting(0),
            Match::Whole(Markup::UnfinishedCall) => self.state = State::Broken,
            Match::Whole(Markup::InventedResult) => self.state = State::InventedResult,
            Match::Whole(Markup::Call(_)) if self.is_thinking() => {
                let parser = Self::in_state(State::Replying, Arc::clone(&self.options));
                self.state =
                    State::Drafting(Box::new(Draft { parser, deltas: Vec::new(), reasoning_end: None }));
            }
            Match::Whole(Markup::Call(Opening { function, length })) => {
                self.opening = Some(self.pending.drain(..length).collect());
                out.extend(function.clone().map(AnswerDelta::Call));
                self.state = State::Calling(match function {
                    Some(function) => Box::new(XmlCall::new(function, &self.options)),
                    None => Box::new(JsonCalls::default()),
                });
            }
        }
        true
    }

    /// Ends the reasoning at the tag, or drops a second tag from the reply.
    fn read_think_end(&mut self, out: &mut Vec<AnswerDelta>) {
        if self.is_thinking() {
            self.enter(if self.options.is_forced { State::Replying } else { State::Start });
        } else {
            self.release_space(out);
            self.follows_tag |= self.quoting.follows_space();
        }
        self.pending.drain(..THINK_END.len());
    }

    /// Emits this many pending bytes as reasoning or reply text, without the white space around tags.
    fn take_prose(&mut self, length: usize, out: &mut Vec<AnswerDelta>) {
        let taken: String = self.pending.drain(..length).collect();
        self.quoting.push(&taken);
        let prose = if self.follows_tag { taken.trim_start() } else { &taken };
        let words = prose.trim_end();
        if !words.is_empty() {
            let text = mem::take(&mut self.space) + words;
            if self.is_thinking() {
                out.push(AnswerDelta::Reasoning(text));
            } else {
                self.push_text(text, prose.len() - words.len(), out);
                self.has_replied = true;
            }
            self.follows_tag = false;
            self.opening = None;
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

impl Draft {
    /// Reads on in `text`, which starts with the first call. Returns whether the calls count, once that is clear.
    fn counts(&mut self, text: &str, end: Option<End>) -> Option<bool> {
        let read = self.parser.length;
        self.parser.advance(&text[read..], end, &mut self.deltas);
        self.reasoning_end = self.reasoning_end.or_else(|| think_end_after(text, read));
        let has_reply = self.reasoning_end.is_some_and(|at| !text[at..].trim_start().is_empty());
        if has_reply
            || self.parser.has_replied
            || self.parser.is_broken()
            || self.parser.has_invented_result()
        {
            return Some(false);
        }
        end.map(|end| end == End::StopToken && self.deltas.last() == Some(&AnswerDelta::CallEnd))
    }
}

/// The offset after the first `</think>` in `text` that follows no backtick. Its first `searched` bytes hold none.
fn think_end_after(text: &str, searched: usize) -> Option<usize> {
    let start = text.floor_char_boundary(searched.saturating_sub(THINK_END.len()));
    let mut places = text[start..].match_indices(THINK_END).map(|(at, _)| start + at);
    places.find(|&at| !text[..at].ends_with('`')).map(|at| at + THINK_END.len())
}
