//! What a file or its makers recommend for generating: sampling settings and stop tokens.

use std::ops::RangeInclusive;

use varve_gguf::Metadata;

use crate::Result;
use crate::source::invalid;

const STOP_KEYS: [&str; 3] =
    ["tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];
/// A fill-in-the-middle completion ends with padding, or where the next file or repository would start.
const FIM_STOP_KEYS: [&str; 3] =
    ["tokenizer.ggml.fim_pad_token_id", "tokenizer.ggml.fim_rep_token_id", "tokenizer.ggml.fim_sep_token_id"];
/// These end an answer although the metadata names only one of them.
const STOP_NAMES: [&str; 3] = ["<|endoftext|>", "<|im_end|>", "<|end_of_text|>"];
/// Further spellings that llama.cpp counts as the end of generation. Some of them could be ordinary text in another
/// vocabulary, so they count only where the file marks them as special.
const SPECIAL_STOP_NAMES: [&str; 16] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<EOT>",
    "_<EOT>",
    "<|fim_pad|>",
    "<fim-pad>",
    "<fim_pad>",
    "<PAD>",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<fim-repo>",
    "<REPO>",
    "<reponame>",
    "<|file_sep|>",
];
/// These end a turn in the Harmony format, where `<|end|>` ends only one of the turn's messages.
const HARMONY_STOP_NAMES: [&str; 2] = ["<|return|>", "<|call|>"];
/// The values of `tokenizer.ggml.token_type` for control and user-defined tokens.
const SPECIAL_TYPES: [i32; 2] = [3, 4];

/// The `general.sampling.*` keys; `None` where the file has none.
pub type SamplingDefaults = PartialSampling;

/// The sampling settings that a file, a maker or a user states; `None` leaves one as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PartialSampling {
    /// Divides the logits.
    pub temperature: Option<f32>,
    /// The most tokens to choose from; 0 for all.
    pub top_k: Option<usize>,
    /// The cumulative probability at which nucleus sampling cuts off.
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

    /// The maker's settings for a chat without thinking. A GGUF holds only one set of defaults, and in Qwen's files
    /// that is the set for thinking.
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
    for key in FIM_STOP_KEYS {
        // As in llama.cpp, one of these that lies outside the vocabulary means that the model has no such token.
        tokens.extend(metadata.optional::<u32>(key)?.filter(|&token| (token as usize) < vocabulary));
    }
    let names: Vec<&str> = metadata.optional("tokenizer.ggml.tokens")?.unwrap_or_default();
    let types: Vec<i32> = metadata.optional("tokenizer.ggml.token_type")?.unwrap_or_default();
    let is_harmony = HARMONY_STOP_NAMES.iter().all(|name| names.contains(name));
    let special_names: &[&str] = if is_harmony { &HARMONY_STOP_NAMES } else { &SPECIAL_STOP_NAMES };
    for (token, name) in names.iter().enumerate().take(vocabulary) {
        let is_special = types.get(token).is_some_and(|kind| SPECIAL_TYPES.contains(kind));
        if STOP_NAMES.contains(name) || (is_special && special_names.contains(name)) {
            tokens.push(token as u32);
        }
    }
    // Converters guess `eot_token_id` from the names.
    tokens.retain(|&token| !is_harmony || names.get(token as usize) != Some(&"<|end|>"));
    tokens.sort_unstable();
    tokens.dedup();
    Ok(tokens)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_a_harmony_message_ends_no_turn() {
        let mut metadata = Metadata::default();
        metadata.set("tokenizer.ggml.tokens", vec!["<|end|>", "<|return|>", "<|call|>"]);
        metadata.set("tokenizer.ggml.token_type", vec![3; 3]);
        metadata.set("tokenizer.ggml.eot_token_id", 0_u32);
        assert_eq!(stop_tokens(&metadata, 3).unwrap(), [1, 2]);
    }

    #[test]
    fn the_end_tokens_of_fill_in_the_middle_stop_by_key_or_by_name() {
        let mut metadata = Metadata::default();
        let names = vec!["<|fim_middle|>", "<|file_sep|>", "<reponame>", "<PAD>", "<own_pad>"];
        metadata.set("tokenizer.ggml.tokens", names);
        metadata.set("tokenizer.ggml.token_type", vec![3, 3, 4, 1, 3]);
        metadata.set("tokenizer.ggml.fim_pad_token_id", 4_u32);
        metadata.set("tokenizer.ggml.fim_rep_token_id", u32::MAX);
        assert_eq!(stop_tokens(&metadata, 5).unwrap(), [1, 2, 4]);
    }
}
