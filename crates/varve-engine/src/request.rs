//! What can be asked of the engine.

use varve_device::VisionEncoder;

use crate::error::require;
use crate::{CacheSalt, Constraint, Error, PlacedImage, Result, Sampling};

/// A prompt to continue.
#[derive(Debug)]
pub struct Request {
    /// At least one token. What the prefix cache holds of its start is not prefilled again.
    pub prompt: Vec<u32>,
    /// The images in the prompt, in order; [`place_images`](crate::place_images) makes room for them.
    pub images: Vec<PlacedImage>,
    /// How each token is chosen.
    pub sampling: Sampling,
    /// The most tokens to generate; the end of the context is a limit too.
    pub max_tokens: usize,
    /// Tokens that end the answer. They are not sent.
    pub stop_tokens: Vec<u32>,
    /// Fed back in place of the first sampled tokens, which are still sampled and sent. For measurements.
    pub forced: Vec<u32>,
    /// For the first tokens of the answer, the drafts that replace the draft head's. Unlike with a [`Script`], the
    /// engine still decides how many passes the head makes and how many drafts are verified. For measurements.
    pub forced_drafts: Vec<u32>,
    /// Limits the tokens that may be chosen.
    pub constraint: Option<Box<dyn Constraint>>,
    /// Sends each token's log-probability, and those of this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// Lengths of the prompt at which a later one is likely to depart from it, such as message borders.
    pub checkpoints: Vec<usize>,
    /// Whether the prefix cache is used and added to.
    pub cache: bool,
    /// Which partition of that cache.
    pub cache_salt: CacheSalt,
    /// Takes the choice of drafts away from the engine. For tests and measurements.
    pub script: Option<Script>,
}

/// Drafts that are verified whatever they cost.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Script {
    /// Rows in each step, the last token included. The draft head makes its passes for them.
    pub window: usize,
    /// The drafts for each token of the answer; if empty, those of the draft head.
    pub answer: Vec<u32>,
}

impl Request {
    /// A greedy request with no stop tokens.
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Self {
        Request {
            prompt,
            images: Vec::new(),
            sampling: Sampling::GREEDY,
            max_tokens,
            stop_tokens: Vec::new(),
            forced: Vec::new(),
            forced_drafts: Vec::new(),
            constraint: None,
            logprobs: None,
            checkpoints: Vec::new(),
            cache: true,
            cache_salt: CacheSalt::default(),
            script: None,
        }
    }
}

/// A request for the logits after each token of a text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScoreRequest {
    /// At least one token.
    pub tokens: Vec<u32>,
    /// The images among them, in order.
    pub images: Vec<PlacedImage>,
    /// How they are fed.
    pub feed: Feed,
    /// The logits after earlier tokens are not computed.
    pub first_row: usize,
    /// Also sends the draft head's logits for the same rows but the last, each given the token after it.
    pub with_drafts: bool,
}

impl ScoreRequest {
    /// A request for every row of a plain text.
    pub fn new(tokens: Vec<u32>, feed: Feed) -> Self {
        ScoreRequest { tokens, images: Vec::new(), feed, first_row: 0, with_drafts: false }
    }
}

/// The phase in which known tokens go through the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feed {
    /// As a prompt, in chunks.
    Prefill,
    /// As decode rows, this many in a step.
    Decode(usize),
}

/// What a request must stay within.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits<'a> {
    pub vocabulary: usize,
    pub context: usize,
    pub window: usize,
    pub has_draft_head: bool,
    pub vision_encoder: Option<&'a VisionEncoder>,
}

impl Limits<'_> {
    pub fn check_request(&self, request: &Request) -> Result<()> {
        self.check_prompt(&request.prompt)?;
        let biased = request.sampling.logit_bias.iter().map(|&(token, _)| token);
        self.check_tokens(biased.chain(request.forced.iter().chain(&request.forced_drafts).copied()))?;
        require(self.has_draft_head || request.forced_drafts.is_empty(), || {
            "forced drafts replace those of a draft head, and none is running".to_owned()
        })?;
        if let Some(Script { window, answer }) = &request.script {
            self.check_tokens(answer.iter().copied())?;
            require((1..=self.window).contains(window), || {
                format!("a window has 1 to {} rows, not {window}; --spec sets the most", self.window)
            })?;
        }
        request.sampling.check()
    }

    pub fn check_prompt(&self, tokens: &[u32]) -> Result<()> {
        require(!tokens.is_empty(), || "the prompt has no tokens".to_owned())?;
        if tokens.len() > self.context {
            return Err(Error::PromptTooLong { tokens: tokens.len(), limit: self.context });
        }
        self.check_tokens(tokens.iter().copied())
    }

    fn check_tokens(&self, tokens: impl IntoIterator<Item = u32>) -> Result<()> {
        tokens.into_iter().try_for_each(|token| {
            require((token as usize) < self.vocabulary, || {
                format!("token {token} is outside the vocabulary of {}", self.vocabulary)
            })
        })
    }
}
