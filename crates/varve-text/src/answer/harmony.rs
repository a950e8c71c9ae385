//! Harmony, the format of gpt-oss. An answer is a series of messages, and a header says what each one is:
//!
//! ```text
//! <|start|>assistant<|channel|>analysis<|message|>REASONING<|end|>
//! <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
//! <|start|>assistant<|channel|>final<|message|>REPLY<|return|>
//! ```
//!
//! The prompt ends with the first `<|start|>assistant`, and `<|call|>` and `<|return|>` are stop tokens. Only the special
//! tokens count, so a message may spell any of them.

use serde_json::Value;

use super::json_calls::JsonCalls;
use super::tags::{Match, literal};
use super::{AnswerDelta, AnswerParser, End, Markers, State};

/// Starts a message, and is followed by the [`ROLE`].
pub const START: &str = "<|start|>";
/// The model's role.
pub const ROLE: &str = "assistant";
/// Comes before the name of the message's channel.
pub const CHANNEL: &str = "<|channel|>";
/// The channel of calls, and of remarks to the user before a call.
pub const CALL_CHANNEL: &str = "commentary";
/// The channel of the reply.
pub const REPLY_CHANNEL: &str = "final";
/// Comes before the name of the content's type.
pub const CONSTRAIN: &str = "<|constrain|>";
/// Ends the header.
pub const MESSAGE: &str = "<|message|>";
pub(super) const END: &str = "<|end|>";
const REASONING_CHANNEL: &str = "analysis";
const RECIPIENT: &str = "to=";

/// The opener leaves out the dot before a tool's name, because one token often holds the dot and a part of the name.
pub(super) const MARKERS: Markers = Markers {
    reasoning_start: "<|channel|>analysis<|message|>",
    reasoning_end: END,
    call_start: "to=functions",
    call_end: "",
    result_start: "",
    result_end: "",
};

/// What follows the role in the header of a reply.
pub(crate) fn reply_header() -> String {
    format!("{CHANNEL}{REPLY_CHANNEL}{MESSAGE}")
}

/// A header as far as it has come.
#[derive(Default)]
pub(super) struct Header {
    /// Its words. Each special token has become a space.
    words: String,
}

impl Header {
    /// Takes the `pending` text. Returns false if that is plain text, which a model has written in place of a header.
    pub fn read(&mut self, pending: &mut String, end: Option<End>) -> bool {
        if self.words.is_empty() {
            match literal(pending.trim_start(), RECIPIENT) {
                Match::Whole(_) => {}
                Match::Partial if end.is_none() => return true,
                Match::Partial | Match::None => return false,
            }
        }
        self.words.push_str(pending);
        pending.clear();
        true
    }

    pub fn is_call(&self) -> bool {
        self.words.contains(MARKERS.call_start)
    }

    fn word_after(&self, start: &str) -> Option<&str> {
        self.words.split_whitespace().find_map(|word| word.strip_prefix(start))
    }
}

impl AnswerParser {
    /// As [`push_marker`](Self::push_marker), for the token with this `spelling`.
    pub(super) fn push_harmony_marker(&mut self, spelling: &[u8]) -> Option<Vec<AnswerDelta>> {
        let marker = [START, CHANNEL, CONSTRAIN, MESSAGE, END]
            .into_iter()
            .find(|known| known.as_bytes() == spelling)?;
        let mut deltas = Vec::new();
        self.text_offsets.clear();
        if !matches!(self.state, State::Header(_)) {
            if matches!(marker, CONSTRAIN | MESSAGE) {
                return Some(deltas);
            }
            deltas = self.finish();
            if self.is_broken() || self.has_invented_result() {
                return Some(deltas);
            }
            self.enter(State::Header(Header::default()));
        }
        if let State::Header(header) = &mut self.state {
            self.pending.clear();
            match marker {
                END => *header = Header::default(),
                MESSAGE => {
                    let header = std::mem::take(header);
                    self.begin_message(&header);
                    deltas = self.push("");
                }
                _ => header.words.push(' '),
            }
        }
        Some(deltas)
    }

    fn begin_message(&mut self, header: &Header) {
        let recipient = header.word_after(RECIPIENT);
        let tool = header.word_after(MARKERS.call_start).and_then(|rest| rest.strip_prefix('.'));
        match tool.filter(|name| !name.is_empty() && !self.options.tools.is_empty()) {
            // The arguments are read as those of a call in JSON, which may lack its closing brace.
            Some(name) => {
                self.pending = format!(r#"{{"name": {}, "arguments": "#, Value::from(name));
                self.state = State::Calling(Box::new(JsonCalls::default()));
            }
            None if recipient == Some(ROLE) && self.has_called => self.state = State::InventedResult,
            // Nobody will run a tool that the client has not offered, such as the browser that gpt-oss was trained with.
            None if recipient.is_some() || header.word_after(REASONING_CHANNEL).is_some() => {
                self.reasoning_messages += 1;
                self.enter(State::Thinking);
            }
            None => self.enter(State::Replying),
        }
    }
}
