//! Tokenizer, chat template and streamed text.
//!
//! A [`Chat`] becomes a prompt through the model's own [`ChatTemplate`], the [`Tokenizer`] turns that into
//! ids, and a [`Utf8Stream`] turns the bytes of the answer's tokens back into text as they arrive.
//!
//! For untrusted input, a [`ChatFormat`] adapts any [`Conversation`] to the template and escapes the special tokens in
//! its messages. An [`AnswerParser`] splits the streamed answer into reasoning, text and tool calls.

mod answer;
mod byte_alphabet;
mod conversation;
mod error;
mod loose_json;
mod merges;
mod pre_tokenizer;
mod prompt;
pub mod schema;
mod template;
mod tojson;
mod tokenizer;
mod utf8_stream;

pub use answer::{
    AnswerDelta, AnswerOptions, AnswerParser, CallStyle, Markers, StopStrings, harmony, inkling, xml_grammar,
};
pub use conversation::{Attachment, Conversation, Effort, Message, Role, Tool, ToolCall};
pub use error::{Error, Result};
pub use prompt::{ChatFormat, Prompt, estimate_beyond};
pub use template::{Chat, ChatTemplate};
pub use tokenizer::{TokenKind, Tokenizer};
pub use utf8_stream::Utf8Stream;
