//! Rope frequencies from the metadata, with context scaling applied.

use std::f64::consts::TAU;

use varve_device::{Rope, Vector};

use crate::source::Source;
use crate::{Error, Result};

/// Positions are 32-bit on every device.
pub const MAX_CONTEXT: usize = 1 << 30;
const DIVISORS: &str = "rope_freqs";

/// What an architecture fixes about its rope, or assumes where a file is silent.
#[derive(Clone, Copy)]
pub struct Convention {
    /// Whether neighbours are rotated together (GPT-J), rather than one value from each half of a head (GPT-NeoX).
    pub adjacent: bool,
    /// The default of `rope.scaling.type`.
    pub scaling: &'static str,
    /// The default of `rope.scaling.yarn_truncate`.
    pub truncates: bool,
}

impl Convention {
    /// As in llama.cpp, a factor without a type is linear.
    pub const HALVES: Self = Convention { adjacent: false, scaling: "linear", truncates: true };
    pub const ADJACENT: Self = Convention { adjacent: true, ..Self::HALVES };
}

/// A rope as it was trained, and the constants with which YaRN would scale it.
#[derive(Clone, Debug)]
pub struct Unscaled {
    base: f64,
    /// Divides each pair's frequency. The converter stores Llama 3's scaling in this way.
    divisors: Option<Vector>,
    /// Multiplies the rotated values, on top of YaRN's own factor.
    attention_factor: f64,
    /// YaRN's `beta_fast`: a pair that makes more full rotations than this over the original context is not scaled.
    fast_turns: f64,
    /// YaRN's `beta_slow`: a pair that makes fewer is scaled by the whole factor.
    slow_turns: f64,
    /// Whether the ramp between those two starts and ends at whole pairs.
    truncates: bool,
    pub context: usize,
}

impl Unscaled {
    fn read(source: &Source, pairs: usize, convention: Convention) -> Result<Self> {
        let base = f64::from(source.factor_or("rope.freq_base", 10_000.0)?);
        source.require(base > 1.0, "rope.freq_base", "above 1")?;
        let context = source.within("context_length", 1..=MAX_CONTEXT)?;
        let top = source.weights("");
        let divisors = top.optional(DIVISORS, [pairs])?;
        if divisors.iter().flat_map(|divisors| divisors.iter()).any(|&divisor| divisor <= 0.0) {
            return Err(Error::Unsupported(format!(
                "tensor `{DIVISORS}.weight` has a value that is not above 0"
            )));
        }
        Ok(Unscaled {
            base,
            divisors,
            attention_factor: f64::from(source.factor_or("rope.scaling.attn_factor", 1.0)?),
            fast_turns: f64::from(source.factor_or("rope.scaling.yarn_beta_fast", 32.0)?),
            slow_turns: f64::from(source.factor_or("rope.scaling.yarn_beta_slow", 1.0)?),
            truncates: source.optional("rope.scaling.yarn_truncate")?.unwrap_or(convention.truncates),
            context: source.size_or("rope.scaling.original_context_length", context)?,
        })
    }

    fn frequencies(&self, pairs: usize) -> impl Iterator<Item = f64> {
        (0..pairs).map(move |pair| {
            let divisor = self.divisors.as_ref().and_then(|divisors| divisors.get(pair).copied());
            self.base.powf(-(pair as f64) / pairs as f64) / f64::from(divisor.unwrap_or(1.0))
        })
    }
}

/// Returns `rope` with YaRN scaling by `factor`.
pub fn with_yarn(rope: &Rope, unscaled: &Unscaled, factor: f64) -> Rope {
    let pairs = rope.frequencies.len();
    let pair_turning =
        |turns: f64| pairs as f64 * (unscaled.context as f64 / (TAU * turns)).ln() / unscaled.base.ln();
    let mut low = pair_turning(unscaled.fast_turns).max(0.0);
    let mut high = pair_turning(unscaled.slow_turns).min(2.0 * pairs as f64 - 1.0);
    if unscaled.truncates {
        low = low.floor();
        high = high.ceil();
    }
    let frequencies = unscaled.frequencies(pairs).enumerate().map(|(pair, frequency)| {
        let ramp = ((pair as f64 - low) / (high - low).max(1e-3)).clamp(0.0, 1.0);
        (frequency * (1.0 - ramp + ramp / factor)) as f32
    });
    let magnitude = unscaled.attention_factor * (1.0 + 0.1 * factor.ln());
    Rope { frequencies: frequencies.collect(), magnitude: magnitude as f32, ..rope.clone() }
}

/// A rope that rotates nothing, and the number of positions that the model is good for.
pub fn none(source: &Source) -> Result<(Rope, usize)> {
    let unscaled = Unscaled::read(source, 0, Convention::HALVES)?;
    let context = unscaled.context;
    source.keep_rope(unscaled);
    Ok((Rope { frequencies: [].into(), parts: [].into(), magnitude: 1.0, adjacent: false }, context))
}

/// The rope for heads of `head_size`, and the number of positions that it is good for.
pub fn read(source: &Source, head_size: usize, convention: Convention) -> Result<(Rope, usize)> {
    let dimensions = source.size_or("rope.dimension_count", head_size)?;
    let fits = dimensions.is_multiple_of(2) && dimensions <= head_size;
    source.require(fits, "rope.dimension_count", format!("even and at most the head size, {head_size}"))?;
    let pairs = dimensions / 2;
    let unscaled = Unscaled::read(source, pairs, convention)?;
    let mut rope = Rope {
        frequencies: unscaled.frequencies(pairs).map(|frequency| frequency as f32).collect(),
        parts: parts(source, pairs)?,
        magnitude: unscaled.attention_factor as f32,
        adjacent: convention.adjacent,
    };
    let mut context = source.within("context_length", 1..=MAX_CONTEXT)?;

    let scaling = source.optional("rope.scaling.type")?.unwrap_or(convention.scaling);
    source.require(
        matches!(scaling, "none" | "linear" | "yarn"),
        "rope.scaling.type",
        "none, linear or yarn",
    )?;
    if scaling != "none" {
        let has_factor = source.optional::<f32>("rope.scaling.factor")?.is_some();
        // Early converters wrote the second key.
        let key = if has_factor { "rope.scaling.factor" } else { "rope.scale_linear" };
        let factor = f64::from(source.factor_or(key, 1.0)?);
        source.require(factor >= 1.0, key, "at least 1")?;
        if scaling == "yarn" {
            rope = with_yarn(&rope, &unscaled, factor);
            context = context.max((unscaled.context as f64 * factor) as usize).min(MAX_CONTEXT);
        } else {
            rope.frequencies =
                unscaled.frequencies(pairs).map(|frequency| (frequency / factor) as f32).collect();
        }
    }
    source.keep_rope(unscaled);
    Ok((rope, context))
}

/// Interleaved M-RoPE: returns which part of the position (0 time, 1 row, 2 column) rotates each pair. The pairs cycle
/// through the three, and a pair beyond its part's section uses time.
fn parts(source: &Source, pairs: usize) -> Result<Vec<u8>> {
    let sections: Vec<usize> = source.optional("rope.dimension_sections")?.unwrap_or_default();
    let has_room = |pair: usize| sections.get(pair % 3).is_some_and(|&section| pair / 3 < section);
    Ok((0..pairs).map(|pair| if has_room(pair) { (pair % 3) as u8 } else { 0 }).collect())
}
