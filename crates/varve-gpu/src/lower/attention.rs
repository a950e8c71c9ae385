//! Attention and its indexer.

use varve_device::{Attention, Indexer, Matrix, PAGE_TOKENS};

use super::{Call, Lowering, cell_bytes};
use crate::args::{Activations, History, PageTable, args};
use crate::modules::{Variant, variant};

/// Warps that share a decode row's tokens: 32 tokens each at the usual budget of 2,048.
const DECODE_SPLITS: usize = 72;
/// Rows of a prompt that one block scores.
const SCORE_ROWS: usize = 64;
/// Indexer scores that a prompt keeps at a time, few enough to stay in a large L2 cache.
const PREFILL_SCORES: usize = 4 << 20;

/// In the order in which the kernels expect their products.
pub fn projections(attention: &Attention) -> Vec<&Matrix> {
    let indexer = attention.indexer.iter().flat_map(|indexer| [&indexer.query, &indexer.key]);
    [&attention.query, &attention.key, &attention.value].into_iter().chain(indexer).collect()
}

/// A thread for each block that a row sees.
fn place_threads(attention: &Attention) -> usize {
    attention
        .indexer
        .as_ref()
        .map_or(32, |indexer| (indexer.budget_blocks + 1).next_multiple_of(32).min(1024))
}

/// Some of the rows, and the most blocks that one of them scores.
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
            DECODE_SPLITS = DECODE_SPLITS,
            KEY_BITS = attention.kv_format.bits()[0],
            VALUE_BITS = attention.kv_format.bits()[1],
            STREAMED = indexer.is_some() && self.tables.resident_cells.is_some(),
            PLACE_THREADS = place_threads(attention),
        )
    }

    /// The batches to score, and the most scores that one of them can have in any step of this size.
    fn score_batches(&self, indexer: &Indexer) -> (Vec<ScoreBatch>, usize) {
        let max_blocks = if self.is_prefill() { self.inputs.context } else { self.spec.max_context }
            / indexer.block_tokens;
        if max_blocks <= indexer.budget_blocks {
            return (Vec::new(), 0);
        }
        if !self.is_prefill() {
            return (
                vec![ScoreBatch { first_row: 0, rows: self.rows, blocks: max_blocks }],
                self.rows * max_blocks,
            );
        }
        let room = (self.rows * max_blocks).min(PREFILL_SCORES.max(4 * SCORE_ROWS * max_blocks));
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
        let (rows, generated, indexer) = (self.rows, !self.is_prefill(), attention.indexer.as_ref());
        let (index_heads, index_head) = indexer.map_or((0, 0), |indexer| (indexer.heads, indexer.head_size));
        let splits = if generated { DECODE_SPLITS } else { 1 };

        let (projected, stride) = self.project("attention in", x, &projections(attention));
        let output = self.activations(rows, &[&attention.output]);
        let queries = self.work.take(2 * rows * (heads * head_size + index_heads * index_head));
        let partials = self.work.words(rows * heads * splits * (head_size + 4));
        let (cells, streaming) = self.cells(attention);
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

        let (step_rows, pages, scale) = (self.inputs.rows, self.tables.pages, attention.score_scale);
        let [attend, index, stream] = ["attention.cu", "indexer.cu", "kv_stream.cu"]
            .map(|file| self.attention_variant(file, attention));
        let call = |variant: &Variant,
                    kernel,
                    grid,
                    threads,
                    batch: ScoreBatch,
                    (cells, pages): (u64, PageTable)| {
            let buffers = [step_rows, projected, queries, cells, block_keys, scores, selected, partials];
            let (streaming, numbers) =
                (streaming.unwrap_or_default(), [batch.blocks, batch.first_row, batch.rows]);
            let args =
                args![buffers, norms, rope, pages, streaming, raw_keys, output, scale, numbers, generated];
            Call::new(variant.clone(), kernel, grid, threads, args)
        };
        let (all, paged) = (ScoreBatch { first_row: 0, rows, blocks: 0 }, (cells, pages));

        let units = heads + 2 * kv_heads + index_heads + 1;
        self.calls.push(call(&attend, "prepare_attention", [units.div_ceil(4), rows, 1], 128, all, paged));
        if indexer.is_some() {
            self.remember(raw_keys, projected, stride - index_head, stride);
        }
        if self.only_caches {
            return;
        }
        // The prompts of a streamed layer take turns with one copy of a sequence, whose cells are in order.
        let gathers = streaming.is_some() && !generated;
        let copy_bytes = self.inputs.context.next_multiple_of(PAGE_TOKENS) * cell_bytes(attention);
        let seen = if gathers { (self.work.take(copy_bytes), PageTable::default()) } else { paged };
        for batch in batches {
            let tiles = batch.rows.div_ceil(if generated { 1 } else { SCORE_ROWS });
            let grid = [batch.blocks.div_ceil(128).min(512), tiles, 1];
            self.calls.push(call(&index, "score_blocks", grid, 128, batch, paged));
            self.calls.push(call(&index, "select_blocks", [batch.rows, 1, 1], 512, batch, seen));
        }
        if streaming.is_some() && generated {
            self.calls.push(call(&stream, "place_blocks", [1, 1, 1], place_threads(attention), all, paged));
            self.calls.push(call(&stream, "fetch_blocks", [512, 1, 1], 128, all, paged));
        }
        for (rows, start) in if gathers { self.inputs.runs.clone() } else { vec![(0..rows, 0)] } {
            let batch = ScoreBatch { first_row: rows.start, rows: rows.len(), blocks: 0 };
            if gathers {
                let grid = [(start + rows.len()).div_ceil(PAGE_TOKENS), 1, 1];
                self.calls.push(call(&stream, "gather_pages", grid, 128, batch, (seen.0, pages)));
            }
            let grid = [splits, kv_heads * (heads / kv_heads).div_ceil(16), rows.len()];
            self.calls.push(call(&attend, "attend", grid, 32, batch, seen));
        }
        let (merge, threads) = if generated { ("merge_decode", 64) } else { ("merge_prefill", 256) };
        self.calls.push(call(
            &attend,
            merge,
            [(heads * head_size).div_ceil(threads), rows, 1],
            threads,
            all,
            paged,
        ));
        self.finish_block("attention out", &attention.output, output);
    }
}
