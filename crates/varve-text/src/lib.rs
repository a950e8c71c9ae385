//! Tokenizer, chat template and streamed text.
//!
//! A [`Chat`] becomes a prompt through the model's own [`ChatTemplate`], the [`Tokenizer`] turns that into
//! ids, and a [`Utf8Stream`] turns the bytes of the answer's tokens back into text as they arrive.
//!
//! For text from strangers, a [`ChatFormat`] makes any [`Conversation`] fit the template and keeps its
//! messages from spelling control tokens, and an [`AnswerParser`] tells reasoning, text and tool calls apart.

mod answer;
mod byte_alphabet;
mod conversation;
mod error;
mod merges;
mod pre_tokenizer;
mod prompt;
pub mod schema;
mod template;
mod tojson;
mod tokenizer;
mod utf8_stream;

pub use answer::{AnswerDelta, AnswerOptions, AnswerParser, CallStyle, StopStrings, THINK_END};
pub use conversation::{Attachment, Conversation, Effort, Message, Role, Tool, ToolCall};
pub use error::{Error, Result};
pub use prompt::{ChatFormat, Prompt, estimate_beyond};
pub use template::{Chat, ChatTemplate};
pub use tokenizer::{TokenKind, Tokenizer};
pub use utf8_stream::Utf8Stream;
