//! Adding a token's n-gram value to the residual.

use varve_device::{DeviceError, Ngram, SavedArray, Step, Stored};

use super::convolution::Convolution;
use super::{Context, SavedMemory, row};
use crate::arena::StateMemory;
use crate::kernels::math::{add_scaled, rms_norm, sigmoid};

/// The smallest score whose root is taken.
const SCORE_FLOOR: f32 = 1e-6;

pub(crate) struct NgramState {
    convolution: Convolution,
}

impl NgramState {
    pub fn new(op: &Ngram, memory: &mut StateMemory) -> Result<Self, DeviceError> {
        Ok(NgramState { convolution: Convolution::new(&op.conv, op.conv_taps, op.conv_dilation, memory)? })
    }

    /// The arrays that it adds to a copy of `stored`, in order.
    pub fn saved(&mut self, stored: Stored) -> Vec<SavedMemory<'_>> {
        Vec::from_iter(self.convolution.saved(SavedArray::NgramInputs, stored))
    }

    pub fn run(&mut self, context: &mut Context, op: &Ngram, step: &Step, residual: &mut [f32]) {
        let Context { ref pool, hidden, streams, epsilon, ref mut runner, ref mut arena, .. } = *context;
        let [keys, values, gated] = arena.take([residual.len(), step.rows() * hidden, residual.len()]);
        let embeddings = &step.ngram[..step.rows() * op.key.columns];
        runner.multiplier.project(embeddings, [(op.key.view(), &mut *keys), (op.value.view(), &mut *values)]);

        // From here on, a chunk is one stream of one row.
        let normalize = |x: &mut [f32], weight: &[f32], chunk: usize| {
            rms_norm(x, hidden, row(weight, chunk % streams, hidden), epsilon);
        };
        pool.for_each_chunk(keys, hidden, |chunk, key| normalize(key, &op.key_norm, chunk));
        pool.for_each_chunk(gated, hidden, |chunk, out| {
            out.copy_from_slice(row(residual, chunk, hidden));
            normalize(out, &op.query_norm, chunk);
            let score: f32 = row(keys, chunk, hidden).iter().zip(&*out).map(|(key, query)| key * query).sum();
            let gate = sigmoid(signed_root(score / (hidden as f32).sqrt()));
            out.fill(0.0);
            add_scaled(out, gate, row(values, chunk / streams, hidden));
        });
        let add_to = |residual: &mut [f32], term: &[f32]| {
            pool.for_each_chunk(residual, hidden, |chunk, stream| {
                add_scaled(stream, 1.0, row(term, chunk, hidden))
            });
        };
        add_to(residual, gated);

        let convolved = keys;
        pool.for_each_chunk(gated, hidden, |chunk, gated| normalize(gated, &op.conv_norm, chunk));
        self.convolution.run(pool, step, gated, convolved);
        add_to(residual, convolved);
    }
}

fn signed_root(score: f32) -> f32 {
    if score == 0.0 { 0.0 } else { score.signum() * score.abs().max(SCORE_FLOOR).sqrt() }
}
