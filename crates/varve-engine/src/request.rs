//! What can be asked of the engine.

use crate::error::require;
use crate::{Error, Result, Sampling};

/// A prompt to continue.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// At least one token. If it extends all that an earlier request read and wrote, only the rest is read.
    pub prompt: Vec<u32>,
    /// How each token is chosen.
    pub sampling: Sampling,
    /// The most tokens to generate; the end of the context is a limit too.
    pub max_tokens: usize,
    /// Tokens that end the answer. They are not sent.
    pub stop_tokens: Vec<u32>,
    /// Fed back in place of the first sampled tokens, which are still sampled and sent. For measurements.
    pub forced: Vec<u32>,
}

impl Request {
    /// A greedy request with no stop tokens.
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Self {
        Request {
            prompt,
            sampling: Sampling::GREEDY,
            max_tokens,
            stop_tokens: Vec::new(),
            forced: Vec::new(),
        }
    }
}

/// A request for the logits after each token of a text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogitsRequest {
    /// At least one token.
    pub tokens: Vec<u32>,
    /// How they are fed.
    pub feed: Feed,
    /// The logits after earlier tokens are not computed.
    pub first_row: usize,
}

/// The role in which known tokens go through the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feed {
    /// As a prompt, in chunks.
    Prompt,
    /// As generated rows, this many in a step.
    Generated(usize),
}

/// What a request must stay within.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub vocabulary: usize,
    pub context: usize,
    pub window: usize,
}

impl Limits {
    pub fn check_prompt(&self, tokens: &[u32]) -> Result<()> {
        require(!tokens.is_empty(), || "the prompt has no tokens".to_owned())?;
        if tokens.len() > self.context {
            return Err(Error::PromptTooLong { tokens: tokens.len(), limit: self.context });
        }
        self.check_tokens(tokens.iter().copied())
    }

    pub fn check_tokens(&self, tokens: impl IntoIterator<Item = u32>) -> Result<()> {
        tokens.into_iter().try_for_each(|token| {
            require((token as usize) < self.vocabulary, || {
                format!("token {token} is outside the vocabulary of {}", self.vocabulary)
            })
        })
    }
}
