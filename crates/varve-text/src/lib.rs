//! Tokenizer, chat template and streamed text.
//!
//! A [`Chat`] becomes a prompt through the model's own [`ChatTemplate`], the [`Tokenizer`] turns that into
//! ids, and a [`Utf8Stream`] turns the bytes of the answer's tokens back into text as they arrive.

mod alphabet;
mod error;
mod json;
mod merges;
mod split;
mod stream;
mod template;
mod tokenizer;

pub use error::{Error, Result};
pub use stream::Utf8Stream;
pub use template::{Chat, ChatTemplate};
pub use tokenizer::{TokenKind, Tokenizer};
