//! Causal convolutions: those of DeltaNet and of the n-gram op, which end in SiLU, and the short ones.

use varve_device::{DeviceError, SavedArray, ShortConvolution, Step, Stored};

use super::history::History;
use super::{SavedMemory, row};
use crate::Pool;
use crate::arena::StateMemory;
use crate::kernels::math::{add_product, add_scaled, apply_silu};

/// One filter for each channel, and each sequence's last inputs.
pub(crate) struct Convolution {
    /// `[tap][channel]`, newest tap first.
    weights: Vec<f32>,
    channels: usize,
    dilation: usize,
    pub(super) history: History,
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

    pub fn short(op: &ShortConvolution, memory: &mut StateMemory) -> Result<Self, DeviceError> {
        Self::new(&op.weights, op.taps, 1, memory)
    }

    /// Its part of a copy of `stored`, which is called `array`.
    pub fn saved(&mut self, array: SavedArray, stored: Stored) -> Option<SavedMemory<'_>> {
        let Stored::State { slot, tokens } = stored else { return None };
        Some((array, self.history.stored(slot, tokens).collect()))
    }

    /// `out = silu(convolution(input))`.
    pub fn run(&mut self, pool: &Pool, step: &Step, input: &[f32], out: &mut [f32]) {
        self.convolve(pool, step, input, out, |_, _, _, _| {}, |out| apply_silu(out, 1.0));
    }

    /// `dynamic` has each row's own taps, if `op` has such.
    pub fn run_short(
        &mut self,
        pool: &Pool,
        op: &ShortConvolution,
        step: &Step,
        input: &[f32],
        dynamic: &[f32],
        out: &mut [f32],
    ) {
        let add_own_terms = |index: usize, tap: usize, past: &[f32], out: &mut [f32]| {
            if tap == 0 {
                add_scaled(out, 1.0, past);
            }
            let Some(matrix) = &op.dynamic else { return };
            let head_size = out.len() / (matrix.rows / op.taps);
            let heads = out.chunks_exact_mut(head_size).zip(past.chunks_exact(head_size));
            for ((out, past), taps) in heads.zip(row(dynamic, index, matrix.rows).chunks_exact(op.taps)) {
                add_scaled(out, taps[tap], past);
            }
        };
        let scale = op.scale();
        self.convolve(pool, step, input, out, add_own_terms, |out| {
            out.iter_mut().for_each(|out| *out *= scale)
        });
    }

    /// `after_tap` gets the row of the step, the tap from the newest on, that tap's input, and the sum so far.
    fn convolve(
        &mut self,
        pool: &Pool,
        step: &Step,
        input: &[f32],
        out: &mut [f32],
        after_tap: impl Fn(usize, usize, &[f32], &mut [f32]) + Sync,
        finish: impl Fn(&mut [f32]) + Sync,
    ) {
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
                    after_tap(rows.start + index, tap, past, out);
                }
                finish(out);
            });
            for index in run.rows.saturating_sub(history.length)..run.rows {
                history.at_mut(run.slot, run.start + index).copy_from_slice(row(input, index, channels));
            }
        }
    }
}
