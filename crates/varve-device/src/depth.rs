//! Attention over depth, by which a block chooses what to read from the sums of earlier groups of layers.
//!
//! Stream 0 of the residual is the sum of the present group. The other streams keep those of earlier groups, and of the
//! last pass through layers that run more than once. The notation is that of the ops.

use crate::{Matrix, ShortConvolution, Vector};

/// One input of a block: `rms(h, norm)`, where `h` is `mix` with any `message` blended in.
#[derive(Clone, Debug)]
pub struct DepthInput {
    /// `None` reads stream 0 as it is.
    pub mix: Option<StreamMix>,
    /// From the last pass through this layer.
    pub message: Option<Message>,
    /// `[hidden]`.
    pub norm: Vector,
}

/// With `n[c] = rms(R[c], 1)`: the mean of the `n[c]`, weighted by the softmax of `query · n[c] / √hidden`.
#[derive(Clone, Debug)]
pub struct StreamMix {
    /// The streams that take part; at least one.
    pub streams: Vec<usize>,
    /// `[hidden]`.
    pub query: Vector,
}

/// Blends `m`, which is `mix`, into `h`. With `z = down · [rms(h, 1) | rms(m, 1)]`, the result is
/// `(1 − tanh(forget · z)) ⊙ h + tanh(gain · z) ⊙ m`.
#[derive(Clone, Debug)]
pub struct Message {
    /// Reads the streams of the last pass.
    pub mix: StreamMix,
    /// From the two joined vectors to a low rank.
    pub down: Matrix,
    /// From the low rank to the hidden size.
    pub gain: Matrix,
    /// From the low rank to the hidden size.
    pub forget: Matrix,
}

/// `R[0] += convolution(y)`.
#[derive(Clone, Debug)]
pub struct ConvolvedAdd {
    /// Over the block's results for the last tokens. It has no dynamic taps.
    pub convolution: ShortConvolution,
    /// If set, a new group of layers starts: `R[0]` first moves to this stream, and starts again from 0.
    pub save_to: Option<usize>,
}
