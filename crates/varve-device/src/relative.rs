//! Attention that learns of positions from a bias by distance, and from short convolutions, in place of a rope.

use crate::{Matrix, Vector};

/// What Inkling 2 adds to an [`Attention`](crate::Attention). Everything that belongs to a query head is computed from
/// the query's input.
///
/// With `t` being [`Self::length_factor`] and `clip(v, limit) = v · min(1, limit / (|v| + 10⁻⁶))`, each head has
/// - the query `t · clip(query_scale ⊙ q, limit)`,
/// - the key `clip(key_convolution(k), limit)` and the value `rms(value_convolution(v), 1)`,
/// - the state `r = t · clip(state_scale ⊙ states · x, state_limit)`, which adds `r · table[d]` to the score of the
///   token `d` places back.
#[derive(Clone, Debug)]
pub struct RelativePositions {
    /// `[heads][head_size]`.
    pub query_scale: Vector,
    /// The greatest length of a query or a key.
    pub limit: f32,
    /// Its dynamic taps are computed from the key's input.
    pub key_convolution: ShortConvolution,
    /// Its dynamic taps are computed from the value's input.
    pub value_convolution: ShortConvolution,
    /// Gives `state_size` values for each head.
    pub states: Matrix,
    /// Values in a head's state.
    pub state_size: usize,
    /// `[heads][state_size]`.
    pub state_scale: Vector,
    /// The greatest length of a state.
    pub state_limit: f32,
    /// `[distance][state_size]`. Tokens that lie further back get no bias.
    pub table: Vector,
    /// The number of tokens from which [`Self::length_factor`] grows.
    pub length_floor: usize,
    /// How fast it grows; 0 keeps it at 1.
    pub length_slope: f32,
    /// Gives each head's sink: one more score in its softmax, whose value is zero.
    pub sinks: Matrix,
    /// Each head's output is multiplied by `σ(gate · x)`.
    pub gate: Matrix,
}

impl RelativePositions {
    /// The distances that have a bias.
    pub fn extent(&self) -> usize {
        self.table.len() / self.state_size
    }

    /// Sharpens the softmax of a token that has many before it.
    pub fn length_factor(&self, token: usize) -> f32 {
        1.0 + self.length_slope * ((token + 1) as f32 / self.length_floor as f32).max(1.0).ln()
    }

    /// All its matrices.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        let dynamic = self.key_convolution.dynamic.iter().chain(&self.value_convolution.dynamic);
        [&self.gate, &self.states, &self.sinks].into_iter().chain(dynamic)
    }
}

/// A causal convolution with a filter for each channel, which is added to its input `u`:
/// `(u + convolution(u)) ·` [`scale`](Self::scale).
#[derive(Clone, Debug)]
pub struct ShortConvolution {
    /// `[channel][tap]`, oldest tap first.
    pub weights: Vector,
    /// The tokens that it spans.
    pub taps: usize,
    /// Gives a token's own `[head][tap]`, newest tap first, which are added to the taps of all that head's channels.
    pub dynamic: Option<Matrix>,
}

impl ShortConvolution {
    /// Values in its input.
    pub fn channels(&self) -> usize {
        self.weights.len() / self.taps
    }

    /// One over the root of the number of terms.
    pub fn scale(&self) -> f32 {
        let filters = 1 + usize::from(self.dynamic.is_some());
        1.0 / ((filters * self.taps + 1) as f32).sqrt()
    }
}
