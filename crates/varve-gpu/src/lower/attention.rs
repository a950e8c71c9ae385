//! Attention, and the indexer that makes it sparse.
//!
//! `prepare_attention` applies the norms and the rope and stores the keys and values. With an indexer, `score_blocks`
//! and `select_blocks` then choose what each row sees. `attend` does the softmax, in decode over several splits of
//! the tokens as in flash-decoding, and a merge kernel joins the splits and applies the output gate.

use varve_device::{Attention, Indexer, Matrix, PAGE_TOKENS};

use super::call::Call;
use super::lowering::{ChunkRun, FloatRows, Lowering};
use super::relative;
use super::state::{KvCells, StreamedKv, cell_bytes};
use crate::kernels::activations::Activations;
use crate::kernels::attention::{
    ATTEND, AttentionArgs, MERGE_DECODE, MERGE_PREFILL, PREPARE_ATTENTION, Streaming,
};
use crate::kernels::attention_tiled::{ATTEND_TILED, KV_BUFFERS, TILED_WARPS};
use crate::kernels::common::PageTable;
use crate::kernels::indexer::{SCORE_BLOCKS, SELECT_BLOCKS};
use crate::kernels::kv_stream::{FETCH_BLOCKS, GATHER_PAGES, PLACE_BLOCKS};
use crate::kernels::{Constants, Kernel, constants};

/// Warps that share a decode row's tokens: 32 tokens each at the usual budget of 2,048.
const DECODE_SPLITS: usize = 72;
/// Prefill rows that one thread block scores.
const SCORE_ROWS: usize = 64;
/// Indexer scores that prefill keeps at a time, few enough to stay in a large L2 cache.
const PREFILL_SCORES: usize = 4 << 20;
/// Query heads of one KV head that a warp attends with at once.
const HEADS_PER_WARP: usize = 16;

/// In the order in which the kernels expect their products.
fn projections(attention: &Attention) -> Vec<&Matrix> {
    if let Some(op) = &attention.relative {
        return relative::projections(attention, op).into_iter().map(|(matrix, _)| matrix).collect();
    }
    let indexer = attention.indexer.iter().flat_map(|indexer| [&indexer.query, &indexer.key]);
    [&attention.query, &attention.key, &attention.value].into_iter().chain(indexer).collect()
}

/// `place_blocks` has a thread for each block that a row sees.
fn place_threads(attention: &Attention) -> usize {
    let blocks = attention.indexer.as_ref().map_or(1, |indexer| indexer.budget_blocks + 1);
    blocks.next_multiple_of(32).min(1024)
}

/// Rows whose indexer scores are computed together.
#[derive(Clone, Copy)]
struct ScoreBatch {
    first_row: usize,
    rows: usize,
    /// The most blocks that one of them scores.
    blocks: usize,
}

#[derive(Default)]
struct ScorePlan {
    batches: Vec<ScoreBatch>,
    /// The most scores that a batch can have, in any step of this size.
    max_scores: usize,
}

/// What all kernels of one attention layer share.
struct Prepared {
    constants: Constants,
    /// For all rows of the step.
    args: AttentionArgs,
    score_batches: Vec<ScoreBatch>,
    is_streamed: bool,
}

impl Prepared {
    fn call(
        &self,
        kernel: Kernel<AttentionArgs>,
        grid: [usize; 3],
        threads: usize,
        args: AttentionArgs,
    ) -> Call {
        Call::new(kernel, self.constants.clone(), grid, threads, args)
    }
}

impl Lowering<'_> {
    pub fn attention_input(&mut self, attention: &Attention) -> Activations {
        self.activations_for(self.rows, &projections(attention))
    }

    /// Lowers attention only as far as storing the rows' keys and values.
    pub fn store_kv(&mut self, attention: &Attention, x: Activations) {
        let layer = self.prepare_attention(attention, x);
        self.remember_window(&layer);
    }

    pub fn attention(&mut self, attention: &Attention, x: Activations) {
        let layer = self.prepare_attention(attention, x);
        let all_rows = layer.args;
        // Prefill would thrash the cache of a streamed layer. It gathers one sequence at a time into scratch instead,
        // where the cells lie in order and need no block table.
        let gathers = layer.is_streamed && self.is_prefill();
        let mut seen = all_rows;
        if gathers {
            seen.cells =
                self.scratch.take(self.inputs.context.next_multiple_of(PAGE_TOKENS) * cell_bytes(attention));
            seen.pages = PageTable::default();
        }

        for &ScoreBatch { first_row, rows, blocks } in &layer.score_batches {
            let of_batch = |args| AttentionArgs { score_stride: blocks, first_row, batch_rows: rows, ..args };
            let row_tiles = if self.is_prefill() { rows.div_ceil(SCORE_ROWS) } else { rows };
            let grid = [blocks.div_ceil(128).min(512), row_tiles, 1];
            self.calls.push(layer.call(SCORE_BLOCKS, grid, 128, of_batch(all_rows)));
            self.calls.push(layer.call(SELECT_BLOCKS, [rows, 1, 1], 512, of_batch(seen)));
        }
        if layer.is_streamed && !self.is_prefill() {
            self.calls.push(layer.call(PLACE_BLOCKS, [1, 1, 1], place_threads(attention), all_rows));
            self.calls.push(layer.call(FETCH_BLOCKS, [512, 1, 1], 128, all_rows));
        }

        if self.is_prefill() && attention.indexer.is_none() {
            self.attend_in_tiles(attention, &layer);
        } else {
            self.attend_by_row(attention, &layer, seen);
        }

        let (merge, threads) = if self.is_prefill() { (MERGE_PREFILL, 256) } else { (MERGE_DECODE, 64) };
        let grid = [(attention.heads * attention.head_size).div_ceil(threads), self.rows, 1];
        self.calls.push(layer.call(merge, grid, threads, all_rows));
        self.remember_window(&layer);
        self.finish_block("attention out", &attention.output, all_rows.output);
    }

    /// In prefill, moves the last cells of each run to the ring buffer of a sliding window.
    fn remember_window(&mut self, layer: &Prepared) {
        if let Some(KvCells::Window(ring)) = self.layer_state().kv {
            self.remember(ring, FloatRows { address: layer.args.cells, stride: ring.history.width });
        }
    }

    /// Dense prefill, in which the rows of a run share each tile of keys and values.
    fn attend_in_tiles(&mut self, attention: &Attention, layer: &Prepared) {
        let key_bytes = KV_BUFFERS * (2 * attention.head_size + 16);
        let tile_keys: usize = if self.limits.has_shared(32 * key_bytes) { 32 } else { 16 };
        let tile_queries = HEADS_PER_WARP * TILED_WARPS;
        let group = attention.heads / attention.kv_heads;
        for ChunkRun { rows, start } in &self.inputs.runs {
            let tokens = start + rows.len() - attention.first_visible(*start);
            let tile_macs = 2 * tile_queries * attention.head_size * tokens;
            let launch_rows = self.limits.watchdog.map_or(rows.len(), |watchdog| {
                (watchdog.max_blocks(tile_macs) / attention.kv_heads).max(1) * tile_queries / group
            });
            for first_row in rows.clone().step_by(launch_rows.max(1)) {
                let batch_rows = launch_rows.clamp(1, rows.end - first_row);
                let args = AttentionArgs { first_row, batch_rows, ..layer.args };
                let grid = [(batch_rows * group).div_ceil(tile_queries), attention.kv_heads, 1];
                let mut call = layer.call(ATTEND_TILED, grid, TILED_WARPS * self.limits.warp_lanes, args);
                call.variant.constants.extend(constants!(TILE_KEYS = tile_keys));
                self.calls.push(Call { shared_bytes: tile_keys * key_bytes, ..call });
            }
        }
    }

    /// `seen` has the cells that the rows attend to, which prefill has yet to gather if the layer is streamed.
    fn attend_by_row(&mut self, attention: &Attention, layer: &Prepared, seen: AttentionArgs) {
        let gathers = layer.is_streamed && self.is_prefill();
        let head_groups =
            attention.kv_heads * (attention.heads / attention.kv_heads).div_ceil(HEADS_PER_WARP);
        // `ATTEND_WARPS` in the kernel.
        let warps = if attention.indexer.is_some() { 1 } else { 4 };
        let runs =
            if gathers { self.inputs.runs.clone() } else { vec![ChunkRun { rows: 0..self.rows, start: 0 }] };
        for ChunkRun { rows, start } in runs {
            let args = AttentionArgs { first_row: rows.start, batch_rows: rows.len(), ..seen };
            if gathers {
                let grid = [(start + rows.len()).div_ceil(PAGE_TOKENS), 1, 1];
                self.calls.push(layer.call(
                    GATHER_PAGES,
                    grid,
                    128,
                    AttentionArgs { pages: layer.args.pages, ..args },
                ));
            }
            let grid = [self.attention_splits(), head_groups, rows.len()];
            self.calls.push(layer.call(ATTEND, grid, warps * self.limits.warp_lanes, args));
        }
    }

    fn attention_splits(&self) -> usize {
        if self.is_prefill() { 1 } else { DECODE_SPLITS }
    }

    /// Takes the layer's scratch, and lowers the projections and `prepare_attention`.
    fn prepare_attention(&mut self, attention: &Attention, x: Activations) -> Prepared {
        let Attention { heads, kv_heads, head_size, .. } = *attention;
        let rows = self.rows;
        let indexer = attention.indexer.as_ref();
        let index_heads = indexer.map_or(0, |indexer| indexer.heads);
        let index_head_size = indexer.map_or(0, |indexer| indexer.head_size);
        let state = self.layer_state();
        let kv = state.kv.expect("a layer has the state of its ops");

        let constants = self.attention_constants(attention, kv);
        let projected = match &attention.relative {
            Some(op) => self.relative_heads(attention, op, x, constants.clone()),
            None => self.project("attention in", x, &projections(attention)),
        };
        let mut args = AttentionArgs {
            rows: self.inputs.rows,
            projected: projected.address,
            output: self.activations_for(rows, &[&attention.output]),
            queries: self.scratch.take(2 * rows * (heads * head_size + index_heads * index_head_size)),
            partials: self.scratch.words(rows * heads * self.attention_splits() * (head_size + 4)),
            query_norm: self.weights.optional(attention.query_norm.as_ref()),
            key_norm: self.weights.optional(attention.key_norm.as_ref()),
            index_query_norm: self.weights.optional(indexer.map(|indexer| &indexer.query_norm)),
            index_key_norm: self.weights.optional(indexer.map(|indexer| &indexer.key_norm)),
            sinks: self.weights.optional(attention.sinks.as_ref()),
            relative_table: self.weights.optional(attention.relative.as_ref().map(|op| &op.table)),
            frequencies: self.weights.array(&attention.rope.frequencies),
            rope_parts: self.weights.array(&attention.rope.parts),
            pages: self.tables.pages,
            score_scale: attention.score_scale,
            batch_rows: rows,
            is_decode: usize::from(!self.is_prefill()),
            ..AttentionArgs::default()
        };
        match kv {
            KvCells::Resident(pages) => args.cells = pages.address,
            KvCells::Window(ring) => {
                args.window = ring.history;
                args.pages = PageTable::default();
                args.cells = if self.is_prefill() {
                    self.scratch.words(rows * ring.history.width)
                } else {
                    ring.history.ring
                };
            }
            KvCells::Streamed(streamed) => {
                args.cells = streamed.cells;
                args.streaming = self.streaming(streamed, indexer.map_or(0, |indexer| indexer.budget_blocks));
            }
        }
        let mut plan = ScorePlan::default();
        if let (Some(indexer), Some(state)) = (indexer, state.indexer) {
            plan = self.plan_scores(indexer);
            args.block_keys = state.block_keys.address;
            args.raw_keys = state.raw_keys.history;
            args.scores = self.scratch.words(plan.max_scores);
            args.selected = self.scratch.words(rows * indexer.budget_blocks);
        }
        let is_streamed = matches!(kv, KvCells::Streamed(_));
        let layer = Prepared { constants, args, score_batches: plan.batches, is_streamed };

        // A warp for each query, key, value and indexer head, and one for the indexer's key.
        let warps = heads + 2 * kv_heads + index_heads + 1;
        self.calls.push(layer.call(PREPARE_ATTENTION, [warps.div_ceil(4), rows, 1], 128, args));
        if let Some(state) = state.indexer {
            // The indexer's key is the last of the projections.
            self.remember(state.raw_keys, projected.skip_columns(projected.stride - index_head_size));
        }
        layer
    }

    fn streaming(&mut self, kv: StreamedKv, budget_blocks: usize) -> Streaming {
        // A row sees its chosen blocks and its own unfinished one.
        let seen_blocks = if self.is_prefill() { 0 } else { self.rows * (budget_blocks + 1) };
        Streaming {
            host_pages: self.tables.host_pages,
            slot_of: kv.slot_of.address,
            clock: kv.clock,
            placed: self.scratch.words(seen_blocks),
            fetches: self.scratch.words(2 * seen_blocks),
            counts: self.inputs.kv_counts,
            host_offset: kv.host_offset,
            slots: kv.slots,
        }
    }

    fn attention_constants(&self, attention: &Attention, kv: KvCells) -> Constants {
        let indexer = attention.indexer.as_ref();
        let [key_bits, value_bits] = attention.kv_format.bits();
        constants!(
            HEADS = attention.heads,
            KV_HEADS = attention.kv_heads,
            HEAD = attention.head_size,
            GATED = attention.has_gate(),
            EPSILON = self.program.epsilon,
            ROPE_PAIRS = attention.rope.frequencies.len(),
            ROPE_ADJACENT = attention.rope.adjacent,
            ROPE_MAGNITUDE = attention.rope.magnitude,
            INDEX_HEADS = indexer.map_or(0, |indexer| indexer.heads),
            INDEX_HEAD = indexer.map_or(32, |indexer| indexer.head_size),
            BLOCK_TOKENS = indexer.map_or(1, |indexer| indexer.block_tokens),
            BUDGET_BLOCKS = indexer.map_or(1, |indexer| indexer.budget_blocks),
            DECODE_SPLITS = DECODE_SPLITS,
            KEY_BITS = key_bits,
            VALUE_BITS = value_bits,
            SLIDING_WINDOW = attention.sliding_window.unwrap_or(0),
            HAS_SINKS = attention.sinks.is_some() || attention.relative.is_some(),
            RELATIVE_STATE = attention.relative.as_ref().map_or(0, |op| op.state_size),
            RELATIVE_EXTENT = attention.relative.as_ref().map_or(0, |op| op.extent()),
            STREAMED = matches!(kv, KvCells::Streamed(_)),
            PLACE_THREADS = place_threads(attention),
        )
    }

    /// Rows that have no more blocks behind them than the budget see them all, and are not scored.
    fn plan_scores(&self, indexer: &Indexer) -> ScorePlan {
        // A decode graph must serve a sequence of any length.
        let context = if self.is_prefill() { self.inputs.context } else { self.spec.max_context };
        let max_blocks = context / indexer.block_tokens;
        if max_blocks <= indexer.budget_blocks {
            return ScorePlan::default();
        }
        if !self.is_prefill() {
            let batch = ScoreBatch { first_row: 0, rows: self.rows, blocks: max_blocks };
            return ScorePlan { batches: vec![batch], max_scores: self.rows * max_blocks };
        }
        let max_scores = (self.rows * max_blocks).min(PREFILL_SCORES.max(4 * SCORE_ROWS * max_blocks));
        let first_sparse_token = (indexer.budget_blocks + 1) * indexer.block_tokens - 1;
        let mut batches = Vec::new();
        for ChunkRun { rows, start } in &self.inputs.runs {
            let blocks = (start + rows.len()) / indexer.block_tokens;
            let batch_rows = max_scores / blocks.max(1);
            let first_sparse_row = rows.start + first_sparse_token.saturating_sub(*start);
            for first_row in (first_sparse_row..rows.end).step_by(batch_rows) {
                batches.push(ScoreBatch { first_row, rows: batch_rows.min(rows.end - first_row), blocks });
            }
        }
        ScorePlan { batches, max_scores }
    }
}
