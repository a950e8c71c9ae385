//! Gated DeltaNet: linear attention with a square state for each value head.

use varve_device::{DeltaNet, DeviceError, Gate, Matrix, SavedArray, Step, Stored};

use super::convolution::Convolution;
use super::{Context, SavedMemory, row, row_mut};
use crate::Pool;
use crate::arena::{LazyZeroed, StateMemory};
use crate::disjoint::Disjoint;
use crate::kernels::math::{add_gated, l2_normalize, rms_norm, sigmoid, vectorized};

/// Added to the squared length of a query or a key before it is normalized.
const L2_NORM_EPSILON: f32 = 1e-6;

pub(crate) struct DeltaNetState {
    convolution: Convolution,
    /// For each slot and value head, the state in strips of value columns, each `[key][column]`.
    states: LazyZeroed,
    /// For each slot, value head and draft of the last run: key, value, decay and beta.
    logs: LazyZeroed,
    max_drafts: usize,
}

/// One token as one value head sees it.
struct Token<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    /// Factor on the state.
    decay: f32,
    /// Factor on the update.
    beta: f32,
}

impl DeltaNetState {
    pub fn new(op: &DeltaNet, memory: &mut StateMemory) -> Result<Self, DeviceError> {
        let shape = [op.value_heads, op.head_size, op.head_size];
        Ok(DeltaNetState {
            convolution: Convolution::new(&op.conv, op.conv_taps, 1, memory)?,
            states: memory.reserve::<f32>("DeltaNet state", memory.spec.sequences, &shape)?,
            logs: memory.reserve::<f32>(
                "drafts",
                memory.spec.sequences,
                &[op.value_heads, memory.spec.window - 1, 2 * op.head_size + 2],
            )?,
            max_drafts: memory.spec.window - 1,
        })
    }

    /// The arrays that it adds to a copy of `stored`, in order.
    pub fn saved(&mut self, stored: Stored) -> Vec<SavedMemory<'_>> {
        let Stored::State { slot, tokens } = stored else { return Vec::new() };
        vec![
            (SavedArray::ConvolutionInputs, self.convolution.history.stored(slot, tokens).collect()),
            (SavedArray::DeltaNetStrips, vec![self.states.part_mut(slot)]),
        ]
    }

    /// Applies the first `accepted` drafts of a slot's last run.
    pub fn accept(&mut self, pool: &Pool, op: &DeltaNet, slot: usize, accepted: usize) {
        let size = op.head_size;
        let logs = self.logs.part::<f32>(slot);
        pool.for_each_chunk(self.states.part_mut(slot), size * size, |head, state| {
            let mut unused = vec![0.0; size];
            for draft in 0..accepted {
                let logged = row(logs, head * self.max_drafts + draft, 2 * size + 2);
                let key = row(logged, 0, size);
                let value = row(logged, 1, size);
                let factors = &logged[2 * size..];
                advance(
                    state,
                    &Token { query: key, key, value, decay: factors[0], beta: factors[1] },
                    &mut unused,
                );
            }
        });
    }

    pub fn run(&mut self, context: &mut Context, op: &DeltaNet, step: &Step, x: &[f32], y: &mut [f32]) {
        let Context { ref pool, epsilon, ref mut runner, ref mut arena, .. } = *context;
        let heads = op.value_heads;
        let size = op.head_size;
        let channels = op.qkv.rows;
        let widths = [channels, channels, heads * size, heads, heads, heads * size];
        let [projected, qkv, gates, alphas, betas, outputs] =
            arena.take(widths.map(|width| step.rows() * width));
        let targets = [&mut *projected, &mut *gates, &mut *alphas, &mut *betas];
        runner
            .multiplier
            .project(x, [&op.qkv, &op.gate, &op.alpha, &op.beta].map(Matrix::view).into_iter().zip(targets));

        self.convolution.run(pool, step, projected, qkv);
        pool.for_each_chunk(qkv, channels, |_, qkv| {
            for (head, vector) in qkv.chunks_exact_mut(size).take(2 * op.key_heads).enumerate() {
                l2_normalize(
                    vector,
                    if head < op.key_heads { 1.0 / (size as f32).sqrt() } else { 1.0 },
                    L2_NORM_EPSILON,
                );
            }
        });

        let parts = Disjoint::new(outputs);
        for (run, rows) in step.spans() {
            let logs = Disjoint::new(self.logs.part_mut::<f32>(run.slot));
            let log_width = self.max_drafts * (2 * size + 2);
            pool.for_each_chunk(self.states.part_mut(run.slot), size * size, |head, state| {
                if run.start == 0 {
                    state.fill(0.0);
                }
                // SAFETY: this task alone has this head.
                let log = unsafe { logs.part(head * log_width, log_width) };
                let mut read = vec![0.0; size];
                let mut drafted_state = None;
                for index in rows.clone() {
                    let qkv = row(qkv, index, channels);
                    let at = index * heads + head;
                    let token = Token {
                        query: row(qkv, op.key_head(head), size),
                        key: row(qkv, op.key_heads + op.key_head(head), size),
                        value: row(qkv, 2 * op.key_heads + head, size),
                        decay: (op.decay[head] * softplus(alphas[at] + op.alpha_bias[head])).exp(),
                        beta: sigmoid(betas[at]),
                    };
                    if let Some(draft) = index.checked_sub(rows.end - run.drafts) {
                        let logged = [token.key, token.value, &[token.decay, token.beta]].concat();
                        row_mut(log, draft, logged.len()).copy_from_slice(&logged);
                        advance(drafted_state.get_or_insert_with(|| state.to_vec()), &token, &mut read);
                    } else {
                        advance(state, &token, &mut read);
                    }
                    rms_norm(&mut read, size, &op.norm, epsilon);
                    let gate = row(gates, at, size);
                    if op.gate_activation == Gate::Silu {
                        read.iter_mut().zip(gate).for_each(|(read, gate)| *read *= gate);
                    }
                    // SAFETY: this task alone has this head, and the runs are handled one after the other.
                    let out = unsafe { parts.part(at * size, size) };
                    out.fill(0.0);
                    add_gated(out, 1.0, gate, &read);
                }
            });
        }
        runner.multiplier.project(outputs, [(op.output.view(), y)]);
    }
}

fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

vectorized! {
    /// Updates a head's state with a token, and reads it with the token's query.
    fn advance(state: &mut [f32], token: &Token, read: &mut [f32]) {
        let mut column = 0;
        while column < read.len() {
            column += match read.len() - column {
                64.. => advance_strip::<64>(state, token, column, read),
                8.. => advance_strip::<8>(state, token, column, read),
                _ => advance_strip::<1>(state, token, column, read),
            };
        }
    }
}

/// The state's columns do not affect each other, so a strip of them is finished while it is in the cache.
#[inline(always)]
fn advance_strip<const WIDTH: usize>(
    state: &mut [f32],
    token: &Token,
    first: usize,
    read: &mut [f32],
) -> usize {
    let strip = state[first * read.len()..][..WIDTH * read.len()].as_chunks_mut::<WIDTH>().0;
    let mut update = [0.0f32; WIDTH];
    for (state, key) in strip.iter().zip(token.key) {
        for (recalled, state) in update.iter_mut().zip(state) {
            *recalled = key.mul_add(*state, *recalled);
        }
    }
    for (update, value) in update.iter_mut().zip(&token.value[first..first + WIDTH]) {
        *update = token.beta * (value - token.decay * *update);
    }
    let mut sums = [0.0f32; WIDTH];
    for ((state, key), query) in strip.iter_mut().zip(token.key).zip(token.query) {
        for ((state, update), sum) in state.iter_mut().zip(&update).zip(&mut sums) {
            *state = key.mul_add(*update, token.decay * *state);
            *sum = query.mul_add(*state, *sum);
        }
    }
    read[first..first + WIDTH].copy_from_slice(&sums);
    WIDTH
}

#[cfg(test)]
mod tests {
    use varve_quant::random_values;

    use super::*;

    #[test]
    fn strips_of_every_width_follow_the_recurrence() {
        const SIZE: usize = 64 + 8 + 3;
        let mut state = vec![0.0; SIZE * SIZE];
        let mut plain = vec![[0.0f32; SIZE]; SIZE];
        for seed in 0..5 {
            let vectors = random_values(3 * SIZE, seed, 0.1);
            let [query, key, value] = [0, 1, 2].map(|part| row(&vectors, part, SIZE));
            let mut read = [0.0; SIZE];
            advance(&mut state, &Token { query, key, value, decay: 0.9, beta: 0.6 }, &mut read);

            let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
            for ((column, value), read) in plain.iter_mut().zip(value).zip(read) {
                *column = column.map(|state| 0.9 * state);
                let update = 0.6 * (value - dot(column, key));
                column.iter_mut().zip(key).for_each(|(state, key)| *state += key * update);
                assert!((read - dot(column, query)).abs() < 1e-6);
            }
        }
    }
}
