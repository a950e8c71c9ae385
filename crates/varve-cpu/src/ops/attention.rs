//! Grouped-query attention over all tokens, a sliding window of them, or the blocks that an indexer chooses.

use std::ops::Range;

use varve_device::{
    Attention, DeviceError, Matrix, PAGE_TOKENS, Run, SavedArray, Step, Stored, Vector, mix_groups,
};

use super::indexer::{IndexerState, first_sparse_token};
use super::paged_cache::{PagedCache, ScoreScratch};
use super::relative::{RelativeHeads, RelativeState};
use super::sliding_window::WindowCells;
use super::{Context, SavedMemory, row, row_mut};
use crate::Isa;
use crate::arena::StateMemory;
use crate::disjoint::Disjoint;
use crate::kernels::attention::WeightedValues;
use crate::kernels::math::{add_gated, rms_norm, scale_and_bias, softmax};

/// The most queries that share one pass over the keys and values.
const TASK_QUERIES: usize = 4;

pub(crate) struct AttentionState {
    keys: PagedCache,
    values: PagedCache,
    indexer: Option<IndexerState>,
    window: Option<WindowCells>,
    relative: Option<RelativeState>,
}

/// A row of the step.
struct StepRow<'a> {
    run: &'a Run,
    /// Its index in its sequence.
    token: usize,
    /// If the row attends only to selected blocks, its index among the step's rows that do.
    sparse: Option<usize>,
}

/// What decides which tokens the step's rows see, and with what bias.
struct Seen<'a> {
    step_rows: &'a [StepRow<'a>],
    /// The blocks of each sparse row.
    chosen: &'a [u32],
    relative: Option<&'a RelativeHeads>,
}

/// Queries of one KV head that attend to the same tokens, apart from the causal mask and the sliding window.
struct Task {
    kv_head: usize,
    /// Query `q` is head `q % group` of the KV head's group, in row `q / group`.
    queries: Range<usize>,
}

impl AttentionState {
    pub fn new(op: &Attention, memory: &mut StateMemory) -> Result<Self, DeviceError> {
        let [key_bits, value_bits] = op.kv_format.bits();
        let window = op.sliding_window.map(|tokens| WindowCells::new(tokens, memory.spec));
        let pages = window.map_or([memory.spec.pages, PAGE_TOKENS], WindowCells::pages);
        let keys = PagedCache::new(op.kv_heads, op.head_size, key_bits, pages, memory)?;
        let values = PagedCache::new(op.kv_heads, op.head_size, value_bits, pages, memory)?;
        let indexer = op.indexer.as_ref().map(|indexer| IndexerState::new(indexer, memory)).transpose()?;
        let relative = op.relative.as_ref().map(|op| RelativeState::new(op, memory)).transpose()?;
        Ok(AttentionState { keys, values, indexer, window, relative })
    }

    /// The arrays that it adds to a copy of `stored`, in order.
    pub fn saved(&mut self, stored: Stored) -> Vec<SavedMemory<'_>> {
        let mut arrays = Vec::from_iter(self.relative.iter_mut().flat_map(|state| state.saved(stored)));
        match stored {
            Stored::State { slot, tokens } => {
                if let Some(indexer) = &mut self.indexer {
                    let rows = indexer.raw_keys.stored(slot, tokens).collect();
                    arrays.push((SavedArray::IndexerRawKeysAndPositions, rows));
                }
                if let Some(WindowCells { reach, .. }) = self.window {
                    let keys = self.keys.ring_entries(slot, tokens, reach);
                    let values = self.values.ring_entries(slot, tokens, reach);
                    arrays.push((SavedArray::WindowByHead, keys.chain(values).collect()));
                }
            }
            Stored::Page(_) if self.window.is_some() => {}
            Stored::Page(page) => {
                arrays.push((
                    SavedArray::KvByHead,
                    self.keys.page(page).chain(self.values.page(page)).collect(),
                ));
                if let Some(indexer) = &mut self.indexer {
                    arrays.push((SavedArray::IndexerBlockKeys, indexer.keys.page(page).collect()));
                }
            }
        }
        arrays
    }

    /// `inputs` are those of the query, the key and the value. They differ only with relative positions.
    pub fn run(
        &mut self,
        context: &mut Context,
        op: &Attention,
        step: &Step,
        inputs: [&[f32]; 3],
        y: &mut [f32],
    ) {
        let relative = op.relative.as_ref().zip(self.relative.as_mut());
        let relative = relative.map(|(relative, state)| state.run(context, op, relative, step, inputs));
        let Context {
            ref pool,
            epsilon,
            ref mut runner,
            ref mut arena,
            ref mut angles,
            ref mut score_scratch,
            ..
        } = *context;
        let rows = step.rows();
        let size = op.head_size;
        let width = self.keys.width;
        let group = op.heads / op.kv_heads;
        let (index_width, index_key_width) =
            op.indexer.as_ref().map_or((0, 0), |op| (op.query.rows, op.key.rows));
        let query_stride = if op.has_gate() { 2 * size } else { size };
        let widths = [
            op.heads * query_stride,
            op.key.rows,
            op.value.rows,
            index_width,
            index_key_width,
            op.heads * width,
            op.heads * size,
        ];
        let [projected, keys, values, index_queries, index_keys, heads, joined] =
            arena.take(widths.map(|width| rows * width));

        if let Some(heads) = &relative {
            projected.copy_from_slice(&heads.queries);
            keys.copy_from_slice(&heads.keys);
            values.copy_from_slice(&heads.values);
        } else {
            let indexer = op.indexer.iter().flat_map(|indexer| [&indexer.query, &indexer.key]);
            let matrices = [&op.query, &op.key, &op.value].into_iter().chain(indexer).map(Matrix::view);
            let targets = [&mut *projected, &mut *keys, &mut *values, &mut *index_queries, &mut *index_keys];
            runner.multiplier.project(inputs[0], matrices.zip(targets));
        }

        angles.prepare(pool, &op.rope, step);
        let norm_and_rope = |head: &mut [f32], norm: Option<&Vector>, index: usize| {
            if let Some(weight) = norm {
                rms_norm(head, head.len(), weight, epsilon);
            }
            angles.rotate(&op.rope, index, head);
        };
        let prepare = |head: &mut [f32], norm: Option<&Vector>, index: usize| {
            norm_and_rope(head, norm, index);
            let [key_bits, _] = op.kv_format.bits();
            if key_bits == 4 {
                mix_groups(head);
            }
        };
        pool.for_each_chunk(keys, op.key.rows, |index, keys| {
            keys.chunks_exact_mut(size).for_each(|key| prepare(key, op.key_norm.as_ref(), index));
        });
        let step_rows = step_rows(op, step);
        let window = self.window;
        // One thread stores the keys and one the values. More could race, since runs may share a page.
        pool.for_each_chunk(&mut [(&mut self.keys, &*keys), (&mut self.values, &*values)], 1, |_, pair| {
            let (cache, vectors) = &mut pair[0];
            for (at, vector) in vectors.chunks_exact(size).enumerate() {
                let index = at / op.kv_heads;
                let cell = match window {
                    Some(window) => window.of_row(index),
                    None => cache.cell(&step_rows[index].run.pages, step_rows[index].token),
                };
                cache.store(at % op.kv_heads, cell, vector);
            }
        });

        let mut chosen = Vec::new();
        if let Some((indexer, state)) = op.indexer.as_ref().zip(self.indexer.as_mut()) {
            state.append(indexer, &op.rope, epsilon, step, index_keys);
            let sparse: Vec<usize> = (0..rows).filter(|&index| step_rows[index].sparse.is_some()).collect();
            chosen.resize(sparse.len() * indexer.budget_blocks, 0);
            let parts = Disjoint::new(&mut chosen);
            pool.run_with(score_scratch, sparse.len(), |task, scratch| {
                let index = sparse[task];
                let size = indexer.head_size;
                let mut queries = vec![0.0; indexer.heads * state.keys.width];
                for (head, query) in queries.chunks_exact_mut(state.keys.width).enumerate() {
                    query[..size].copy_from_slice(row(index_queries, index * indexer.heads + head, size));
                    norm_and_rope(&mut query[..size], Some(&indexer.query_norm), index);
                }
                // SAFETY: each task takes its own row of choices.
                let chosen = unsafe { parts.part(task * indexer.budget_blocks, indexer.budget_blocks) };
                state.choose(
                    indexer,
                    step_rows[index].run,
                    step_rows[index].token,
                    &queries,
                    scratch,
                    chosen,
                );
            });
        }

        // `heads` is `[KV head][row][head of its group][width]`: first the queries, then what they attend to.
        let tasks = tasks(op, step);
        let seen = Seen { step_rows: &step_rows, chosen: &chosen, relative: relative.as_ref() };
        let parts = Disjoint::new(heads);
        let projection = |index: usize, head: usize| row(projected, index * op.heads + head, query_stride);
        pool.run_with(score_scratch, tasks.len(), |task, scratch| {
            let Task { kv_head, queries } = &tasks[task];
            // SAFETY: no two tasks have the same query of the same KV head.
            let vectors = unsafe {
                parts.part((kv_head * rows * group + queries.start) * width, queries.len() * width)
            };
            for (query, vector) in queries.clone().zip(vectors.chunks_exact_mut(width)) {
                let (vector, padding) = vector.split_at_mut(size);
                vector.copy_from_slice(&projection(query / group, kv_head * group + query % group)[..size]);
                prepare(vector, op.query_norm.as_ref(), query / group);
                padding.fill(0.0);
            }
            self.attend(op, &tasks[task], &seen, vectors, scratch);
        });

        for (from, to) in window.iter().flat_map(|window| window.copies(step)) {
            self.keys.copy(op.kv_heads, from, to);
            self.values.copy(op.kv_heads, from, to);
        }

        pool.for_each_chunk(joined, op.heads * size, |index, joined| {
            for (head, out) in joined.chunks_exact_mut(size).enumerate() {
                let attended =
                    &row(heads, (head / group * rows + index) * group + head % group, width)[..size];
                if op.has_gate() {
                    out.fill(0.0);
                    add_gated(out, 1.0, &projection(index, head)[size..], attended);
                } else {
                    out.copy_from_slice(attended);
                }
            }
        });
        runner.multiplier.project(joined, [(op.output.view(), y)]);
    }

    /// Replaces the task's queries in `vectors` by their weighted means of the values.
    fn attend(
        &self,
        op: &Attention,
        task: &Task,
        seen: &Seen,
        vectors: &mut [f32],
        scratch: &mut ScoreScratch,
    ) {
        let Seen { step_rows, chosen, relative } = *seen;
        let group = op.heads / op.kv_heads;
        let row_of = |query: usize| &step_rows[query / group];
        let StepRow { run, token, sparse } = *row_of(task.queries.end - 1);
        let first_token = op.first_visible(row_of(task.queries.start).token);
        let mut tail = first_token..token + 1;
        scratch.cells.clear();
        if let Some((indexer, sparse)) = op.indexer.as_ref().zip(sparse) {
            for first in row(chosen, sparse, indexer.budget_blocks)
                .iter()
                .map(|&block| block as usize * indexer.block_tokens)
            {
                self.keys.locate(&run.pages, first..first + indexer.block_tokens, &mut scratch.cells);
            }
            tail.start = tail.end - tail.end % indexer.block_tokens;
        }
        match self.window {
            Some(window) => {
                let first_row = (task.queries.end - 1) / group - (token - run.start);
                window.locate(run, first_row, tail, &mut scratch.cells);
            }
            None => self.keys.locate(&run.pages, tail, &mut scratch.cells),
        }

        self.keys.rotate(vectors);
        let stride = self.keys.score(task.kv_head, vectors, scratch);
        for (number, query) in task.queries.clone().enumerate() {
            let visible = scratch.cells.len() - (token - row_of(query).token);
            let (past, future) = row_mut(&mut scratch.scores, number, stride).split_at_mut(visible);
            let (outside, inside) = past.split_at_mut(op.first_visible(row_of(query).token) - first_token);
            let head = task.kv_head * group + query % group;
            if let Some((relative, heads)) = op.relative.as_ref().zip(relative) {
                let own = query / group * op.heads + head;
                scale_and_bias(
                    inside,
                    op.score_scale,
                    row(&heads.states, own, relative.state_size),
                    &relative.table,
                );
                softmax(inside, 1.0, Some(heads.sinks[own]));
            } else {
                softmax(inside, op.score_scale, op.sinks.as_ref().map(|sinks| sinks[head]));
            }
            outside.fill(0.0);
            future.fill(0.0);
        }
        let values = self.values.cells(task.kv_head, &scratch.cells);
        Isa::best().run(WeightedValues { values, weights: &scratch.scores, out: vectors });
        self.values.rotate(vectors);
    }
}

/// The number of tokens at the start of a sequence that attend to their whole past.
fn dense_tokens(op: &Attention) -> usize {
    op.indexer.as_ref().map_or(usize::MAX, first_sparse_token)
}

fn step_rows<'a>(op: &Attention, step: &'a Step) -> Vec<StepRow<'a>> {
    let mut sparse_rows = 0..;
    let tokens =
        step.runs.iter().flat_map(|run| (run.start..run.start + run.rows).map(move |token| (run, token)));
    tokens
        .map(|(run, token)| StepRow {
            run,
            token,
            sparse: if token < dense_tokens(op) { None } else { sparse_rows.next() },
        })
        .collect()
}

/// A run's dense rows can share tasks; each sparse row has its own.
fn tasks(op: &Attention, step: &Step) -> Vec<Task> {
    let group = op.heads / op.kv_heads;
    let mut tasks = Vec::new();
    for kv_head in 0..op.kv_heads {
        for (run, rows) in step.spans() {
            let dense_end = rows.start + dense_tokens(op).saturating_sub(run.start).min(run.rows);
            for rows in
                std::iter::once(rows.start..dense_end).chain((dense_end..rows.end).map(|row| row..row + 1))
            {
                let end = rows.end * group;
                let task = |first: usize| Task { kv_head, queries: first..end.min(first + TASK_QUERIES) };
                tasks.extend((rows.start * group..end).step_by(TASK_QUERIES).map(task));
            }
        }
    }
    tasks
}
