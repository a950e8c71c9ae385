//! The settings that decide how a token is chosen.

use std::ops::RangeInclusive;

use varve_model::{Model, PartialSampling, SamplingDefaults};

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
        within("temperature", self.temperature, PartialSampling::TEMPERATURES)?;
        within("top-p", self.top_p, PartialSampling::SHARES)?;
        within("min-p", self.min_p, PartialSampling::SHARES)?;
        within("the repeat penalty", self.repeat_penalty, PartialSampling::REPEAT_PENALTIES)?;
        within("the presence penalty", self.presence_penalty, PartialSampling::PENALTIES)?;
        within("the frequency penalty", self.frequency_penalty, PartialSampling::PENALTIES)?;
        self.logit_bias
            .iter()
            .try_for_each(|&(_, bias)| within("a logit bias", bias, f32::NEG_INFINITY..=1e6))
    }

    /// What the model's makers recommend. `is_plain_chat` is an answer in a chat without thinking first.
    pub fn recommended(model: &Model, is_plain_chat: bool) -> Self {
        let file = Sampling::from(model.sampling);
        if is_plain_chat { file.with(model.plain_chat_sampling()) } else { file }
    }

    /// These settings, with those that `stated` has in their place.
    pub fn with(self, stated: PartialSampling) -> Self {
        Sampling {
            temperature: stated.temperature.unwrap_or(self.temperature),
            top_k: stated.top_k.unwrap_or(self.top_k),
            top_p: stated.top_p.unwrap_or(self.top_p),
            min_p: stated.min_p.unwrap_or(self.min_p),
            repeat_penalty: stated.repeat_penalty.unwrap_or(self.repeat_penalty),
            repeat_window: stated.repeat_window.unwrap_or(self.repeat_window),
            presence_penalty: stated.presence_penalty.unwrap_or(self.presence_penalty),
            frequency_penalty: stated.frequency_penalty.unwrap_or(self.frequency_penalty),
            ..self
        }
    }
}

/// What the model's file recommends; where it is silent, temperature 0.8, top-k 40 and top-p 0.95.
impl From<SamplingDefaults> for Sampling {
    fn from(file: SamplingDefaults) -> Self {
        Sampling { temperature: 0.8, top_k: 40, top_p: 0.95, ..Sampling::GREEDY }.with(file)
    }
}

#[cfg(test)]
mod tests {
    use varve_model::testing::Blueprint;

    use super::*;

    #[test]
    fn a_plain_chat_with_qwen_overrides_the_file_which_overrides_the_fallback() {
        let recommended = |blueprint: Blueprint| {
            let mut file = blueprint.file();
            file.metadata.set("general.sampling.temp", 1.0_f32);
            file.metadata.set("general.sampling.min_p", 0.1_f32);
            [false, true].map(|is_plain_chat| Sampling::recommended(&file.load().unwrap(), is_plain_chat))
        };
        let file = Sampling { temperature: 1.0, min_p: 0.1, top_k: 40, top_p: 0.95, ..Sampling::GREEDY };
        let plain =
            Sampling { temperature: 0.7, top_k: 20, top_p: 0.8, presence_penalty: 1.5, ..file.clone() };
        assert_eq!(recommended(Blueprint::qwen4exp()), [file.clone(), plain]);
        assert_eq!(recommended(Blueprint::granitemoe()), [file.clone(), file]);
    }
}
