//! Tokenizer, chat template and streamed text.
//!
//! A [`Chat`] becomes a prompt through the model's own [`ChatTemplate`], the [`Tokenizer`] turns that into
//! ids, and a [`Utf8Stream`] turns the bytes of the answer's tokens back into text as they arrive.
//!
//! For text from strangers, a [`ChatFormat`] makes any [`Conversation`] fit the template and keeps its
//! messages from spelling control tokens, and an [`AnswerParser`] tells reasoning, text and tool calls apart.

mod alphabet;
mod answer;
mod conversation;
mod error;
mod json;
mod merges;
mod prompt;
pub mod schema;
mod split;
mod stream;
mod template;
mod tokenizer;

pub use answer::{AnswerParser, AnswerShape, CLOSE_THOUGHT, CallStyle, Piece, StopStrings};
pub use conversation::{Attachment, Conversation, Effort, Message, Role, Tool, ToolCall};
pub use error::{Error, Result};
pub use prompt::{ChatFormat, Prompt, estimate_beyond};
pub use stream::Utf8Stream;
pub use template::{Chat, ChatTemplate};
pub use tokenizer::{TokenKind, Tokenizer};
