//! Refuses a file that asks for a computation which varve does not do, since running it would give wrong text.
//!
//! Unknown keys and tensors are ignored, unless they belong to a part of the model that runs.

use varve_gguf::Value;

use crate::source::{Source, invalid};
use crate::{Error, Result};

/// The value with which a key changes nothing.
#[derive(Clone, Copy)]
enum Neutral {
    /// One of these numbers, or an array of them with one for each layer.
    Numbers(&'static [f32]),
    Flag(bool),
    Words(&'static [&'static str]),
}

/// llama.cpp writes 0 for a factor that is not set.
const NO_FACTOR: Neutral = Neutral::Numbers(&[0.0, 1.0]);
const ZERO: Neutral = Neutral::Numbers(&[0.0]);

/// Keys of llama.cpp and Ollama that change the maths, without the architecture's prefix. An architecture that
/// honours one reads it, which takes it off this list.
const KEYS: &[(&str, Neutral)] = &[
    ("embedding_scale", NO_FACTOR),
    ("residual_scale", NO_FACTOR),
    ("logit_scale", NO_FACTOR),
    ("final_logit_softcapping", ZERO),
    ("final_logit_sigmoid_capping", ZERO),
    ("use_parallel_residual", Neutral::Flag(false)),
    ("num_loops", NO_FACTOR),
    ("loop.count", NO_FACTOR),
    ("attn_logit_softcapping", ZERO),
    ("attention.causal", Neutral::Flag(true)),
    ("attention.clamp_kqv", ZERO),
    ("attention.qk_clip", ZERO),
    ("attention.max_alibi_bias", ZERO),
    ("attention.sliding_window", ZERO),
    ("attention.shared_kv_layers", ZERO),
    ("attention.output_scale", NO_FACTOR),
    ("attention.value_scale", NO_FACTOR),
    ("attention.temperature_scale", ZERO),
    ("rope.mrope_interleaved", Neutral::Flag(true)),
    ("rope.section_order", Neutral::Words(&["tyxz"])),
    ("rope.scaling.alpha", ZERO),
    ("rope.scaling.yarn_log_multiplier", ZERO),
    ("rope.scaling.yarn_ext_factor", Neutral::Numbers(&[-1.0, 1.0])),
    ("rope.scaling.yarn_attn_factor", Neutral::Numbers(&[1.0])),
    ("hidden_activation", Neutral::Words(&["silu", "swish", "swiglu"])),
    ("swiglu_clamp", ZERO),
    ("swiglu_clamp_exp", ZERO),
    ("swiglu_clamp_shexp", ZERO),
    ("router_logit_softcapping", ZERO),
    // 1 is softmax.
    ("expert_gating_func", NO_FACTOR),
    ("expert_weights_norm", Neutral::Flag(true)),
    ("norm_top_k_prob", Neutral::Flag(true)),
    ("expert_weights_scale", NO_FACTOR),
    ("expert_group_count", NO_FACTOR),
    // The vision encoder's activation.
    ("use_gelu", Neutral::Flag(true)),
    ("use_silu", Neutral::Flag(false)),
];

/// A key with one of these words in its name says that the weights were rotated before they were quantized, so that
/// the activations must be rotated too.
const ROTATIONS: [&str; 4] = ["hadamard", "rotation", "quarot", "spinquant"];

/// The name prefixes of a language model's tensors outside its layers.
pub const GLOBAL_TENSORS: [&str; 5] = ["token_embd", "output", "rope_", "position_embd", "per_layer_"];

impl Neutral {
    fn holds_for(self, source: &Source, key: &str) -> bool {
        let metadata = source.metadata();
        match self {
            Neutral::Flag(flag) => metadata.get::<bool>(key).is_ok_and(|value| value == flag),
            Neutral::Words(words) => metadata.get::<&str>(key).is_ok_and(|value| words.contains(&value)),
            Neutral::Numbers(numbers) => {
                let values =
                    metadata.get::<Vec<f32>>(key).or_else(|_| metadata.get(key).map(|one| vec![one]));
                values.is_ok_and(|values| values.iter().all(|value| numbers.contains(value)))
            }
        }
    }

    fn describe(self) -> String {
        match self {
            Neutral::Flag(flag) => flag.to_string(),
            Neutral::Words(words) => words.join(" or "),
            Neutral::Numbers(numbers) => numbers.iter().map(f32::to_string).collect::<Vec<_>>().join(" or "),
        }
    }
}

/// Checks the keys that the architecture has not read.
pub fn check_keys(source: &Source) -> Result<()> {
    let metadata = source.metadata();
    let is_rotation = |key: &str| ROTATIONS.iter().any(|word| key.to_lowercase().contains(word));
    if let Some((key, _)) =
        metadata.iter().find(|&(key, value)| is_rotation(key) && *value != Value::from(false))
    {
        return Err(Error::Unsupported(format!(
            "metadata key `{key}` says that the weights are rotated, which varve does not support"
        )));
    }
    for &(key, neutral) in KEYS {
        let full_key = source.full_key(key);
        if metadata.value(&full_key).is_some()
            && !source.has_read(key)
            && !neutral.holds_for(source, &full_key)
        {
            let rule =
                format!("{}; varve does not support other values for this architecture", neutral.describe());
            return Err(invalid(metadata, &full_key, rule));
        }
    }
    Ok(())
}

/// Refuses an unused tensor for which `belongs_to_running_part` holds, such as the bias of a norm. Returns the
/// other unused ones.
pub fn check_tensors<'a>(
    source: &Source<'a>,
    belongs_to_running_part: impl Fn(&str) -> bool,
) -> Result<Vec<&'a str>> {
    let unused = source.unused_tensors();
    match unused.iter().find(|name| belongs_to_running_part(name)) {
        Some(name) => Err(Error::Unsupported(format!(
            "tensor `{name}` is not supported in a `{}` file, and the answers would be wrong without it",
            source.architecture()
        ))),
        None => Ok(unused),
    }
}

/// The `N` of a tensor named `blk.N.…`.
pub fn block_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}

pub fn warn_of_unused(tensors: &[&str]) {
    if let Some(first) = tensors.first() {
        tracing::warn!("the model has {} tensors that are not used, such as `{first}`", tensors.len());
    }
}
