//! What a file or its makers recommend for generating: sampling settings and stop tokens.

use std::ops::RangeInclusive;

use varve_gguf::Metadata;

use crate::Result;
use crate::source::invalid;

const STOP_KEYS: [&str; 3] =
    ["tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];
/// These end an answer although the metadata names only one of them.
const STOP_NAMES: [&str; 3] = ["<|endoftext|>", "<|im_end|>", "<|end_of_text|>"];

/// The `general.sampling.*` keys; `None` where the file has none.
pub type SamplingDefaults = PartialSampling;

/// The sampling settings that a file, a maker or a user states; `None` leaves one as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PartialSampling {
    /// Divides the logits.
    pub temperature: Option<f32>,
    /// The most tokens to choose from; 0 for all.
    pub top_k: Option<usize>,
    /// The probability that the tokens to choose from add up to.
    pub top_p: Option<f32>,
    /// The least probability of a token, relative to the best.
    pub min_p: Option<f32>,
    /// Divides the logits of recent tokens.
    pub repeat_penalty: Option<f32>,
    /// How many tokens count as recent.
    pub repeat_window: Option<usize>,
    /// Subtracted from the logit of each token that the answer has.
    pub presence_penalty: Option<f32>,
    /// Subtracted once for each time that the answer has the token.
    pub frequency_penalty: Option<f32>,
}

impl PartialSampling {
    /// The range of the temperature.
    pub const TEMPERATURES: RangeInclusive<f32> = 0.0..=100.0;
    /// The range of top-p and min-p.
    pub const SHARES: RangeInclusive<f32> = 0.0..=1.0;
    /// The range of the repeat penalty.
    pub const REPEAT_PENALTIES: RangeInclusive<f32> = 0.01..=100.0;
    /// The range of the presence and frequency penalties.
    pub const PENALTIES: RangeInclusive<f32> = -100.0..=100.0;

    /// A file can state one set of defaults, and Qwen's are for thinking.
    pub(crate) fn for_plain_chat(architecture: &str) -> Self {
        if !architecture.starts_with("qwen") {
            return Self::default();
        }
        PartialSampling {
            temperature: Some(0.7),
            top_k: Some(20),
            top_p: Some(0.8),
            presence_penalty: Some(1.5),
            ..Self::default()
        }
    }

    pub(crate) fn read(metadata: &Metadata) -> Result<Self> {
        let number = |name: &str, range: RangeInclusive<f32>| -> Result<Option<f32>> {
            let key = format!("general.sampling.{name}");
            match metadata.optional(&key)? {
                Some(value) if !range.contains(&value) => {
                    Err(invalid(metadata, &key, format!("from {} to {}", range.start(), range.end())))
                }
                value => Ok(value),
            }
        };
        // A negative count means no limit.
        let count = |name: &str, unlimited: usize| -> Result<Option<usize>> {
            let value = metadata.optional::<i64>(&format!("general.sampling.{name}"))?;
            Ok(value.map(|value| usize::try_from(value).unwrap_or(unlimited)))
        };
        Ok(PartialSampling {
            temperature: number("temp", Self::TEMPERATURES)?,
            top_k: count("top_k", 0)?,
            top_p: number("top_p", Self::SHARES)?,
            min_p: number("min_p", Self::SHARES)?,
            repeat_penalty: number("penalty_repeat", Self::REPEAT_PENALTIES)?,
            repeat_window: count("penalty_last_n", usize::MAX)?,
            ..Self::default()
        })
    }
}

/// The id of the token with this text, if the file has a vocabulary.
pub(crate) fn token_named(metadata: &Metadata, name: &str) -> Result<Option<u32>> {
    let tokens: Vec<&str> = metadata.optional("tokenizer.ggml.tokens")?.unwrap_or_default();
    Ok(tokens.iter().position(|&token| token == name).map(|id| id as u32))
}

pub(crate) fn stop_tokens(metadata: &Metadata, vocabulary: usize) -> Result<Vec<u32>> {
    let mut tokens = Vec::new();
    for key in STOP_KEYS {
        match metadata.optional::<u32>(key)? {
            Some(token) if token as usize >= vocabulary => {
                return Err(invalid(metadata, key, format!("below the vocabulary size, {vocabulary}")));
            }
            token => tokens.extend(token),
        }
    }
    for name in STOP_NAMES {
        tokens.extend(token_named(metadata, name)?);
    }
    tokens.sort_unstable();
    tokens.dedup();
    Ok(tokens)
}
