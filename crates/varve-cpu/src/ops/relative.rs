//! The queries, keys and values of an attention with relative positions.

use varve_device::{Attention, DeviceError, RelativePositions, SavedArray, Step, Stored};

use super::convolution::Convolution;
use super::{Context, SavedMemory, row};
use crate::arena::StateMemory;
use crate::kernels::math::{clip, unit_rms};

pub(super) struct RelativeState {
    keys: Convolution,
    values: Convolution,
}

/// What attention needs of a step's rows.
pub(super) struct RelativeHeads {
    /// `[row][head][query, gate]`.
    pub queries: Vec<f32>,
    pub keys: Vec<f32>,
    pub values: Vec<f32>,
    /// `[row][head]`.
    pub sinks: Vec<f32>,
    /// `[row][head][state_size]`.
    pub states: Vec<f32>,
}

impl RelativeState {
    pub fn new(op: &RelativePositions, memory: &mut StateMemory) -> Result<Self, DeviceError> {
        Ok(RelativeState {
            keys: Convolution::short(&op.key_convolution, memory)?,
            values: Convolution::short(&op.value_convolution, memory)?,
        })
    }

    /// The arrays that it adds to a copy of `stored`, in order.
    pub fn saved(&mut self, stored: Stored) -> impl Iterator<Item = SavedMemory<'_>> {
        let keys = self.keys.saved(SavedArray::KeyInputs, stored);
        keys.into_iter().chain(self.values.saved(SavedArray::ValueInputs, stored))
    }

    /// `inputs` are those of the query, the key and the value.
    pub fn run(
        &mut self,
        context: &mut Context,
        attention: &Attention,
        op: &RelativePositions,
        step: &Step,
        inputs: [&[f32]; 3],
    ) -> RelativeHeads {
        let Context { ref pool, epsilon, ref mut runner, ref mut arena, .. } = *context;
        let Attention { heads, head_size: size, .. } = *attention;
        let rows = step.rows();
        let mut out = RelativeHeads {
            queries: vec![0.0; rows * heads * 2 * size],
            keys: vec![0.0; rows * attention.key.rows],
            values: vec![0.0; rows * attention.value.rows],
            sinks: vec![0.0; rows * heads],
            states: vec![0.0; rows * op.states.rows],
        };
        let taps_width = attention.kv_heads * op.key_convolution.taps.max(op.value_convolution.taps);
        let [queries, gates, raw, taps] = arena
            .take([heads * size, heads * size, attention.key.rows, taps_width].map(|width| rows * width));

        let matrices = [&attention.query, &op.gate, &op.states, &op.sinks].map(|matrix| matrix.view());
        let targets = [&mut *queries, &mut *gates, &mut out.states, &mut out.sinks];
        runner.multiplier.project(inputs[0], matrices.into_iter().zip(targets));
        let tokens = step.runs.iter().flat_map(|run| run.start..run.start + run.rows);
        let factors: Vec<f32> = tokens.map(|token| op.length_factor(token)).collect();
        pool.for_each_chunk(&mut out.queries, heads * 2 * size, |index, joined| {
            for (head, joined) in joined.chunks_exact_mut(2 * size).enumerate() {
                let (query, gate) = joined.split_at_mut(size);
                query.copy_from_slice(row(queries, index * heads + head, size));
                gate.copy_from_slice(row(gates, index * heads + head, size));
                clip(query, Some(row(&op.query_scale, head, size)), op.limit, factors[index]);
            }
        });
        pool.for_each_chunk(&mut out.states, op.states.rows, |index, states| {
            for (state, scale) in
                states.chunks_exact_mut(op.state_size).zip(op.state_scale.chunks(op.state_size))
            {
                clip(state, Some(scale), op.state_limit, factors[index]);
            }
        });

        let parts = [
            (&attention.key, &op.key_convolution, &mut self.keys, inputs[1], &mut out.keys),
            (&attention.value, &op.value_convolution, &mut self.values, inputs[2], &mut out.values),
        ];
        for (matrix, short, convolution, x, convolved) in parts {
            let taps = &mut taps[..short.dynamic.as_ref().map_or(0, |matrix| rows * matrix.rows)];
            let dynamic = short.dynamic.as_ref().map(|matrix| (matrix.view(), &mut *taps));
            runner.multiplier.project(x, [(matrix.view(), &mut *raw)].into_iter().chain(dynamic));
            convolution.run_short(pool, short, step, raw, taps, convolved);
        }
        pool.for_each_chunk(&mut out.keys, attention.key.rows, |_, keys| {
            keys.chunks_exact_mut(size).for_each(|key| clip(key, None, op.limit, 1.0));
        });
        pool.for_each_chunk(&mut out.values, attention.value.rows, |_, values| {
            values.chunks_exact_mut(size).for_each(|value| unit_rms(value, epsilon));
        });
        out
    }
}
