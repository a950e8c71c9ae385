//! Attention and its indexer.

use varve_device::{Attention, Indexer, Matrix, PAGE_TOKENS};

use super::{Call, Lowering};
use crate::args::{Activations, History, args};
use crate::modules::{Variant, variant};

/// Warps that share a generated row's tokens: 32 tokens each at the usual budget of 2,048.
const GENERATED_SPLITS: usize = 72;
/// Rows of a prompt that one block scores.
const SCORE_ROWS: usize = 64;
/// Indexer scores that a prompt keeps at a time, few enough to stay in a large L2 cache.
const PROMPT_SCORES: usize = 4 << 20;

/// In the order in which the kernels expect their products.
pub fn projections(attention: &Attention) -> Vec<&Matrix> {
    let indexer = attention.indexer.iter().flat_map(|indexer| [&indexer.query, &indexer.key]);
    [&attention.query, &attention.key, &attention.value].into_iter().chain(indexer).collect()
}

/// Rows whose blocks are scored together.
#[derive(Clone, Copy, Default)]
struct ScoreBatch {
    first_row: usize,
    rows: usize,
    blocks: usize,
}

impl Lowering<'_> {
    fn attention_variant(&self, file: &'static str, attention: &Attention) -> Variant {
        let indexer = attention.indexer.as_ref();
        variant!(
            file,
            HEADS = attention.heads,
            KV_HEADS = attention.kv_heads,
            HEAD = attention.head_size,
            GATED = attention.gated,
            EPSILON = self.program.epsilon,
            ROPE_PAIRS = attention.rope.frequencies.len(),
            ROPE_ADJACENT = attention.rope.adjacent,
            ROPE_MAGNITUDE = attention.rope.magnitude,
            INDEX_HEADS = indexer.map_or(0, |indexer| indexer.heads),
            INDEX_HEAD = indexer.map_or(32, |indexer| indexer.head_size),
            BLOCK_TOKENS = indexer.map_or(1, |indexer| indexer.block_tokens),
            BUDGET_BLOCKS = indexer.map_or(1, |indexer| indexer.budget_blocks),
            GENERATED_SPLITS = GENERATED_SPLITS,
        )
    }

    /// The batches to score, and the most scores that one of them can have in any step of this size.
    fn score_batches(&self, indexer: &Indexer) -> (Vec<ScoreBatch>, usize) {
        let most_blocks = self.spec.max_context / indexer.block_tokens;
        if most_blocks <= indexer.budget_blocks {
            return (Vec::new(), 0);
        }
        if !self.is_prompt() {
            return (
                vec![ScoreBatch { first_row: 0, rows: self.rows, blocks: most_blocks }],
                self.rows * most_blocks,
            );
        }
        let room = (self.rows * most_blocks).min(PROMPT_SCORES.max(4 * SCORE_ROWS * most_blocks));
        let mut batches = Vec::new();
        for (rows, start) in &self.inputs.runs {
            let blocks = (start + rows.len()) / indexer.block_tokens;
            let first_sparse =
                ((indexer.budget_blocks + 1) * indexer.block_tokens - 1).saturating_sub(*start);
            let step = room / blocks.max(1);
            for first_row in (rows.start + first_sparse..rows.end).step_by(step) {
                batches.push(ScoreBatch { first_row, rows: step.min(rows.end - first_row), blocks });
            }
        }
        (batches, room)
    }

    pub(super) fn attention(&mut self, attention: &Attention, x: Activations) {
        let Attention { heads, kv_heads, head_size, .. } = *attention;
        let (rows, generated, indexer) = (self.rows, !self.is_prompt(), attention.indexer.as_ref());
        let (index_heads, index_head) = indexer.map_or((0, 0), |indexer| (indexer.heads, indexer.head_size));
        let splits = if generated { GENERATED_SPLITS } else { 1 };

        let (projected, stride) = self.project("attention in", x, &projections(attention));
        let output = self.activations(rows, &[&attention.output]);
        let queries = self.work.take(2 * rows * (heads * head_size + index_heads * index_head));
        let partials = self.work.words(rows * heads * splits * (head_size + 4));
        let cells = self.paged("cells", 2 * PAGE_TOKENS * kv_heads * 2 * head_size);
        let (mut block_keys, mut scores, mut selected) = (0, 0, 0);
        let (mut raw_keys, mut batches) = (History::default(), Vec::new());
        if let Some(indexer) = indexer {
            block_keys = self.paged("block keys", 2 * PAGE_TOKENS / indexer.block_tokens * index_head);
            // The draft head goes over a prompt's last row again.
            let reach = indexer.block_tokens - usize::from(!self.is_in_draft_head());
            raw_keys = self.history("raw keys", index_head, reach);
            let room;
            (batches, room) = self.score_batches(indexer);
            scores = self.work.words(room);
            selected = self.work.words(rows * indexer.budget_blocks);
        }
        let norms = [
            attention.query_norm.as_ref(),
            attention.key_norm.as_ref(),
            indexer.map(|indexer| &indexer.query_norm),
            indexer.map(|indexer| &indexer.key_norm),
        ]
        .map(|norm| self.resident.optional(norm));
        let rope =
            [self.resident.array(&attention.rope.frequencies), self.resident.array(&attention.rope.parts)];

        let buffers = [self.inputs.rows, projected, queries, cells, block_keys, scores, selected, partials];
        let (pages, scale) = (self.tables.pages, attention.score_scale);
        let variants = ["attention.cu", "indexer.cu"].map(|file| self.attention_variant(file, attention));
        let call = |variant: &Variant, kernel, grid, threads, batch: ScoreBatch| {
            let ScoreBatch { first_row, rows, blocks } = batch;
            let args = args![
                buffers, norms, rope, pages, raw_keys, output, scale, blocks, first_row, rows, generated
            ];
            Call::new(variant.clone(), kernel, grid, threads, args)
        };
        let all_rows =
            |kernel, grid, threads| call(&variants[0], kernel, grid, threads, ScoreBatch::default());

        let units = heads + 2 * kv_heads + index_heads + 1;
        self.calls.push(all_rows("prepare_attention", [units.div_ceil(4), rows, 1], 128));
        if indexer.is_some() {
            self.remember(raw_keys, projected, stride - index_head, stride);
        }
        if self.only_caches {
            return;
        }
        for batch in batches {
            let tiles = batch.rows.div_ceil(if generated { 1 } else { SCORE_ROWS });
            let grid = [batch.blocks.div_ceil(128).min(512), tiles, 1];
            self.calls.push(call(&variants[1], "score_blocks", grid, 128, batch));
            self.calls.push(call(&variants[1], "select_blocks", [batch.rows, 1, 1], 512, batch));
        }
        self.calls.push(all_rows("attend", [splits, kv_heads * (heads / kv_heads).div_ceil(16), rows], 32));
        let (merge, threads) = if generated { ("merge_generated", 64) } else { ("merge_prompt", 256) };
        self.calls.push(all_rows(merge, [(heads * head_size).div_ceil(threads), rows, 1], threads));
        self.finish_block("attention out", &attention.output, output);
    }
}
