//! The indexer of sparse attention: a key for each block of tokens, and each row's choice of blocks.

use varve_device::{DeviceError, Indexer, PAGE_TOKENS, Rope, Run, Step};

use super::history::History;
use super::paged_cache::{PagedCache, ScoreScratch};
use super::rope::rotate_at;
use super::{choose_best, row};
use crate::arena::StateMemory;
use crate::kernels::math::{add_scaled, rms_norm};

pub(super) struct IndexerState {
    /// One entry for each complete block.
    pub keys: PagedCache,
    /// Each token's raw key, then the bits of its position.
    pub raw_keys: History,
}

impl IndexerState {
    pub fn new(op: &Indexer, memory: &mut StateMemory) -> Result<Self, DeviceError> {
        Ok(IndexerState {
            keys: PagedCache::new(
                1,
                op.head_size,
                16,
                [memory.spec.pages, PAGE_TOKENS / op.block_tokens],
                memory,
            )?,
            raw_keys: History::new(op.head_size + 3, op.block_tokens, memory)?,
        })
    }

    /// Takes in each row's raw key, and stores the key of every block that is completed.
    pub fn append(&mut self, op: &Indexer, rope: &Rope, epsilon: f32, step: &Step, raw_keys: &[f32]) {
        let size = op.head_size;
        for (run, rows) in step.spans() {
            for (token, index) in (run.start..).zip(rows) {
                let (key, position) = self.raw_keys.at_mut(run.slot, token).split_at_mut(size);
                key.copy_from_slice(row(raw_keys, index, size));
                position.copy_from_slice(&step.positions[index].map(f32::from_bits));
                if (token + 1) % op.block_tokens != 0 {
                    continue;
                }
                let first = token + 1 - op.block_tokens;
                let mut mean = vec![0.0; size];
                for earlier in first..=token {
                    add_scaled(
                        &mut mean,
                        1.0 / op.block_tokens as f32,
                        &self.raw_keys.at(run.slot, earlier)[..size],
                    );
                }
                rms_norm(&mut mean, size, &op.key_norm, epsilon);
                let position = &self.raw_keys.at(run.slot, first)[size..];
                rotate_at(rope, std::array::from_fn(|part| position[part].to_bits()), &mut mean);
                self.keys.store(0, self.keys.cell(&run.pages, token / op.block_tokens), &mean);
            }
        }
    }

    /// Fills `chosen` with the best of the blocks that are complete at `token`, in rising order. `queries` are
    /// the token's, after the norm and RoPE, and padded.
    pub fn choose(
        &self,
        op: &Indexer,
        run: &Run,
        token: usize,
        queries: &[f32],
        scratch: &mut ScoreScratch,
        chosen: &mut [u32],
    ) {
        let blocks = (token + 1) / op.block_tokens;
        scratch.cells.clear();
        self.keys.locate(&run.pages, 0..blocks, &mut scratch.cells);
        let stride = self.keys.score(0, queries, scratch);

        let (totals, others) = scratch.scores.split_at_mut(stride);
        totals.iter_mut().for_each(|score| *score = score.max(0.0));
        for scores in others.chunks_exact(stride) {
            totals.iter_mut().zip(scores).for_each(|(total, score)| *total += score.max(0.0));
        }
        choose_best(&totals[..blocks], chosen.len(), &mut scratch.order);
        chosen.iter_mut().zip(&scratch.order).for_each(|(chosen, &block)| *chosen = block as u32);
        chosen.sort_unstable();
    }
}

/// The first token with more complete blocks than it may see; every token before it sees its whole past.
pub(super) fn first_sparse_token(op: &Indexer) -> usize {
    op.budget_blocks.saturating_add(1).saturating_mul(op.block_tokens) - 1
}
