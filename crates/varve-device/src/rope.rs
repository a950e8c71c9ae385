//! Rotary position embedding.

use crate::Vector;

/// Turns the first `2 * frequencies.len()` values of a head; the others stay as they are.
///
/// Pair `i` is `(a, b)` and becomes `(a cos θ − b sin θ, b cos θ + a sin θ)` times `magnitude`, with
/// `θ = position[parts[i]] as f32 * frequencies[i]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians per position for each pair, with any context scaling applied.
    pub frequencies: Vector,
    /// For each pair, which part of a position (time, row, column) rotates it, as in M-RoPE.
    pub parts: Vec<u8>,
    /// Factor on cosine and sine: 1 without YaRN.
    pub magnitude: f32,
    /// Whether pair `i` is `(x[2i], x[2i+1])`, rather than `(x[i], x[i + pairs])`.
    pub adjacent: bool,
}
