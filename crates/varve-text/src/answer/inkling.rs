//! The format of Inkling. As in [Harmony](super::harmony), an answer is a series of messages:
//!
//! ```text
//! <|message_model|><|content_thinking|>REASONING<|end_message|>
//! <|message_model|>NAME<|content_invoke_tool_json|>{"name":"NAME","args":ARGUMENTS}<|end_message|>
//! <|message_model|><|content_text|>REPLY<|end_message|>
//! ```
//!
//! The prompt ends with the first [`START`], and a stop token follows the last message.

use super::harmony::Header;
use super::json_calls::JsonCalls;
use super::{AnswerDelta, AnswerParser, End, Markers, State};

/// Starts a message of the model's.
pub const START: &str = "<|message_model|>";
/// Starts the content of a reply.
pub const REPLY: &str = "<|content_text|>";
/// Ends every message.
pub const END: &str = "<|end_message|>";
const REASONING: &str = "<|content_thinking|>";
const CALL: &str = "<|content_invoke_tool_json|>";

pub(super) const MARKERS: Markers = Markers {
    reasoning_start: REASONING,
    reasoning_end: END,
    call_start: CALL,
    call_end: END,
    result_start: "",
    result_end: "",
};

/// Whether the `pending` text of a header may be a tool's name. Otherwise a model has written plain text in its place.
pub(super) fn may_be_name(pending: &str, end: Option<End>) -> bool {
    pending.is_empty() || end != Some(End::StopToken) && !pending.contains(char::is_whitespace)
}

impl AnswerParser {
    /// As [`push_marker`](Self::push_marker), for the token with this `spelling`.
    pub(super) fn push_inkling_marker(&mut self, spelling: &[u8]) -> Option<Vec<AnswerDelta>> {
        let marker =
            [START, REASONING, REPLY, CALL, END].into_iter().find(|known| known.as_bytes() == spelling)?;
        self.text_offsets.clear();
        let deltas = if matches!(self.state, State::Header(_)) { Vec::new() } else { self.finish() };
        if self.is_broken() {
            return Some(deltas);
        }
        // A call repeats the name that its header has.
        self.pending.clear();
        match marker {
            REPLY => self.enter(State::Replying),
            CALL if !self.options.tools.is_empty() => {
                self.enter(State::Calling(Box::new(JsonCalls::default())))
            }
            // Nobody will run a tool that the client has not offered.
            REASONING | CALL => {
                self.reasoning_messages += 1;
                self.enter(State::Thinking);
            }
            _ => self.enter(State::Header(Header::default())),
        }
        Some(deltas)
    }
}
