//! The settings that decide how a token is chosen.

use std::ops::RangeInclusive;

use varve_model::{Model, SamplingDefaults};

use crate::Result;
use crate::error::require;

/// How a token is chosen. Penalties and bias apply first, then temperature, top-k, top-p and min-p.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the logits; 0 always takes the best token.
    pub temperature: f32,
    /// Keeps this many of the best tokens; 0 keeps all. From 1 to 64 the logits never leave the device.
    pub top_k: usize,
    /// Keeps the fewest best tokens whose probabilities add up to this.
    pub top_p: f32,
    /// Keeps the tokens whose probability is at least this share of the best one's.
    pub min_p: f32,
    /// Divides the positive logits of recent tokens, and multiplies the negative ones.
    pub repeat_penalty: f32,
    /// How many tokens are recent, counting the prompt's.
    pub repeat_window: usize,
    /// Subtracted from the logit of each token that the answer already has.
    pub presence_penalty: f32,
    /// Subtracted once for each time that the answer has the token.
    pub frequency_penalty: f32,
    /// Added to these tokens' logits; minus infinity bans one.
    pub logit_bias: Vec<(u32, f32)>,
    /// With the position, decides the noise; `None` takes a fresh one.
    pub seed: Option<u64>,
}

impl Sampling {
    /// Always the best token. Every other setting is neutral.
    pub const GREEDY: Sampling = Sampling {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        repeat_penalty: 1.0,
        repeat_window: 64,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        logit_bias: Vec::new(),
        seed: None,
    };

    /// Refuses a setting that is out of its range.
    pub fn check(&self) -> Result<()> {
        let within = |name: &str, value: f32, range: RangeInclusive<f32>| {
            require(range.contains(&value), || {
                format!("{name} is {value}, but must be from {} to {}", range.start(), range.end())
            })
        };
        within("temperature", self.temperature, 0.0..=100.0)?;
        within("top-p", self.top_p, 0.0..=1.0)?;
        within("min-p", self.min_p, 0.0..=1.0)?;
        within("the repeat penalty", self.repeat_penalty, 0.01..=100.0)?;
        within("the presence penalty", self.presence_penalty, -100.0..=100.0)?;
        within("the frequency penalty", self.frequency_penalty, -100.0..=100.0)?;
        self.logit_bias
            .iter()
            .try_for_each(|&(_, bias)| within("a logit bias", bias, f32::NEG_INFINITY..=1e6))
    }

    /// What the model's makers recommend. `is_plain_chat` is an answer in a chat without thinking first.
    pub fn recommended(model: &Model, is_plain_chat: bool) -> Self {
        let file = Sampling::from(model.sampling);
        // A file can state one set of defaults, and Qwen's are for thinking.
        if is_plain_chat && model.architecture.starts_with("qwen") {
            return Sampling { temperature: 0.7, top_p: 0.8, top_k: 20, presence_penalty: 1.5, ..file };
        }
        file
    }
}

/// What the model's file recommends; where it is silent, temperature 0.8, top-k 40 and top-p 0.95.
impl From<SamplingDefaults> for Sampling {
    fn from(file: SamplingDefaults) -> Self {
        let neutral = Sampling::GREEDY;
        Sampling {
            temperature: file.temperature.unwrap_or(0.8),
            top_k: file.top_k.unwrap_or(40),
            top_p: file.top_p.unwrap_or(0.95),
            min_p: file.min_p.unwrap_or(neutral.min_p),
            repeat_penalty: file.repeat_penalty.unwrap_or(neutral.repeat_penalty),
            repeat_window: file.repeat_window.unwrap_or(neutral.repeat_window),
            ..neutral
        }
    }
}
