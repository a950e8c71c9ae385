//! The causal convolution of DeltaNet and of the n-gram op, followed by SiLU.

use varve_device::{DeviceError, Step};

use super::history::History;
use super::row;
use crate::Pool;
use crate::arena::StateMemory;
use crate::kernels::math::{add_product, apply_silu};

/// One filter for each channel, and each sequence's last inputs.
pub(super) struct Convolution {
    /// `[tap][channel]`, newest tap first.
    weights: Vec<f32>,
    channels: usize,
    dilation: usize,
    pub history: History,
}

impl Convolution {
    /// `weights` is `[channel][tap]`, oldest tap first.
    pub fn new(
        weights: &[f32],
        taps: usize,
        dilation: usize,
        memory: &mut StateMemory,
    ) -> Result<Self, DeviceError> {
        let channels = weights.len() / taps;
        Ok(Convolution {
            weights: (0..taps).rev().flat_map(|tap| weights[tap..].iter().step_by(taps).copied()).collect(),
            channels,
            dilation,
            history: History::new(channels, (taps - 1) * dilation, memory)?,
        })
    }

    /// `out = silu(convolution(input))`.
    pub fn run(&mut self, pool: &Pool, step: &Step, input: &[f32], out: &mut [f32]) {
        let channels = self.channels;
        for (run, rows) in step.spans() {
            let values = rows.start * channels..rows.end * channels;
            let input = &input[values.clone()];
            let history = &mut self.history;
            pool.for_each_chunk(&mut out[values], channels, |index, out| {
                out.fill(0.0);
                for (tap, weights) in self.weights.chunks_exact(channels).enumerate() {
                    let Some(token) = (run.start + index).checked_sub(tap * self.dilation) else { break };
                    let past = match token.checked_sub(run.start) {
                        Some(index) => row(input, index, channels),
                        None => history.at(run.slot, token),
                    };
                    add_product(out, weights, past);
                }
                apply_silu(out, 1.0);
            });
            for index in run.rows.saturating_sub(history.length)..run.rows {
                history.at_mut(run.slot, run.start + index).copy_from_slice(row(input, index, channels));
            }
        }
    }
}
