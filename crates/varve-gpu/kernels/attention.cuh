// The arguments and layouts that attention.cu, indexer.cu and kv_stream.cu share.
//
// With an indexer, attention is sparse: the tokens are divided into blocks of BLOCK_TOKENS, and a row attends
// to the BUDGET_BLOCKS blocks that the indexer scores highest, plus the tokens after its last complete block.
//
// Constants, besides those of kv_formats.cuh:
//   HEADS, KV_HEADS, HEAD: the numbers of query and KV heads, and the size of a head.
//   GATED: whether the query projection also gives a sigmoid gate for the output.
//   EPSILON: the epsilon of the RMSNorms.
//   ROPE_PAIRS, ROPE_MAGNITUDE: the number of rotated pairs in a head, and YaRN's factor.
//   ROPE_ADJACENT: whether pair i is (2i, 2i + 1), rather than NeoX's (i, i + ROPE_PAIRS).
//   INDEX_HEADS, INDEX_HEAD: the indexer's query heads (0 without an indexer), and their size.
//   BLOCK_TOKENS, BUDGET_BLOCKS: see above.
//   SLIDING_WINDOW: the latest tokens that a row attends to, or 0 for all; see `window_cell`.
//   HAS_SINKS: whether each head's softmax has a sink.
//   RELATIVE_STATE, RELATIVE_EXTENT: with relative positions, the size of a head's state and the distances
//       that have a bias; otherwise 0.
//   STREAMED: whether the layer's KV cache is in host memory; see `Streaming`.
#pragma once
#include "activations.cuh"
#include "kv_formats.cuh"

// The query heads that share a KV head.
constexpr int GROUP = HEADS / KV_HEADS;
// The floats of one entry of `AttentionArgs::partials`.
constexpr int PARTIAL = HEAD + 4;
constexpr int QUERY_STRIDE = GATED ? 2 * HEAD : HEAD;
// Offsets in a row of the input projection. It holds the queries (each followed by its gate), the keys, the
// values, the indexer's queries and the indexer's raw key. With relative positions it ends in each head's
// state, and each head's sink. PROJECTED is its width.
constexpr int KEYS = HEADS * QUERY_STRIDE;
constexpr int VALUES = KEYS + KV_HEADS * HEAD;
constexpr int INDEX_QUERIES = VALUES + KV_HEADS * HEAD;
constexpr int INDEX_KEY = INDEX_QUERIES + INDEX_HEADS * INDEX_HEAD;
constexpr int RELATIVE_STATES = INDEX_KEY + (INDEX_HEADS ? INDEX_HEAD : 0);
constexpr int ROW_SINKS = RELATIVE_STATES + HEADS * RELATIVE_STATE;
constexpr int PROJECTED = ROW_SINKS + (RELATIVE_STATE ? ceil_div(HEADS, 4) * 4 : 0);
// The width of a row of `AttentionArgs::queries`.
constexpr int QUERIES = HEADS * HEAD + INDEX_HEADS * INDEX_HEAD;

constexpr int CELL_BYTES = KV_HEADS * ENTRY_BYTES;

// A streamed layer keeps its whole KV cache in host memory, and caches some blocks of it in slots in VRAM.
struct SHARED_WITH_HOST Streaming {
    u8* const* host_pages;  // for each page, its address in host memory
    u32* slot_of;           // for each block of the KV cache: its slot plus one, or 0
    u32* clock;             // a `Clock`; see kv_stream.cu
    u32* placed;            // [row][BUDGET_BLOCKS + 1]: the first cell of each block that a decode row sees
    uint2* fetches;         // the (block, slot) pairs that `fetch_blocks` is to copy
    u32* counts;            // [row][3]: blocks read, blocks found in VRAM, bytes read from the host
    u32 host_offset;        // of this layer's cells in a host page, in bytes
    u32 slots;              // how many blocks fit in VRAM

    DEVICE u8* on_host(u32 cell) const {
        return host_pages[cell / PAGE_TOKENS] + host_offset + cell % PAGE_TOKENS * CELL_BYTES;
    }
};

struct SHARED_WITH_HOST AttentionArgs {
    u64* stamp;
    const Row* rows;
    const float* projected;  // [row][PROJECTED]
    u16* queries;            // [row][QUERIES] in f16: the prepared queries, then the indexer's
    u8* cells;               // the KV cache as [cell][KV head]; if streamed, the slots or a gathered sequence
    u16* block_keys;         // [cell / BLOCK_TOKENS][INDEX_HEAD] in f16: the indexer's key of each block
    float* scores;           // [row of the batch][score_stride]: the indexer's score of each block
    u32* selected;           // [row][BUDGET_BLOCKS]: the first cell of each selected block
    // [row][head][split][HEAD + 4]: a split's weighted sum of values, its largest score, and its softmax sum.
    float* partials;
    const float* query_norm;  // RMSNorm weights, like the next three; null for no norm
    const float* key_norm;
    const float* index_query_norm;
    const float* index_key_norm;
    const float* sinks;           // [head]: a score whose value is zero
    const float* relative_table;  // [distance][RELATIVE_STATE]
    const float* frequencies;     // for each RoPE pair, radians per position
    const u8* rope_parts;         // for each RoPE pair, the index into `Row::position` that rotates it
    PageTable pages;
    Streaming streaming;
    History raw_keys;    // the indexer's keys of the latest tokens, which a block's key is the mean of
    History window;      // the cells of the latest tokens, with a sliding window
    Activations output;  // the input of the output projection
    float score_scale;   // multiplies q . k before the softmax
    u32 score_stride;
    u32 first_row;  // with `batch_rows`, the rows of the step that this launch covers
    u32 batch_rows;
    u32 is_decode;
};

DEVICE u32 complete_blocks(const Row& row) { return (row.index + 1) / BLOCK_TOKENS; }

// Whether the row attends only to selected blocks, rather than to every token.
DEVICE bool is_sparse(const Row& row) { return INDEX_HEADS > 0 && complete_blocks(row) > BUDGET_BLOCKS; }

// The first token that token `index` attends to.
DEVICE u32 first_visible(u32 index) {
    return SLIDING_WINDOW > 0 && index >= SLIDING_WINDOW ? index + 1 - SLIDING_WINDOW : 0;
}

// Returns the cell of a token of the sequence of `row`, which is row `index` of the step.
//
// A layer with a sliding window has no pages, but a ring buffer of cells for each sequence. A prefill chunk
// may be longer than that. So its cells are written to `cells`, one for each row of the step, and the kernel
// `remember` then copies the last ones to the ring.
DEVICE u8* window_cell(const AttentionArgs& args, const Row& row, u32 index, u32 token) {
    if (args.is_decode || token < row.index - row.offset)
        return reinterpret_cast<u8*>(args.window.at(row.slot, token));
    return args.cells + u64(index + token - row.index) * CELL_BYTES;
}

// How many tokens a row attends to: those of the selected blocks, then those after its last complete block.
DEVICE u32 visible_tokens(const Row& row) {
    if (SLIDING_WINDOW > 0) return row.index + 1 - first_visible(row.index);
    return is_sparse(row) ? BUDGET_BLOCKS * BLOCK_TOKENS + (row.index + 1) % BLOCK_TOKENS : row.index + 1;
}

// Returns the cell of the `token`th of those tokens. `index` is the row's index in the step.
DEVICE u32 visible_cell(const AttentionArgs& args, const Row& row, u32 index, u32 token) {
    if (is_sparse(row) && token < BUDGET_BLOCKS * BLOCK_TOKENS)
        return args.selected[u64(index) * BUDGET_BLOCKS + token / BLOCK_TOKENS] + token % BLOCK_TOKENS;
    return args.pages.cell(row.slot, row.index + 1 - visible_tokens(row) + token);
}

// Returns the score of a head of the step's row `index` for the token `distance` places before that row.
DEVICE float biased_score(const AttentionArgs& args, float product, u32 index, u32 head, u32 distance) {
    float score = product * args.score_scale;
    if constexpr (RELATIVE_STATE > 0) {
        if (distance >= RELATIVE_EXTENT) return score;
        const float4* state = reinterpret_cast<const float4*>(args.projected + u64(index) * PROJECTED +
                                                              RELATIVE_STATES + head * RELATIVE_STATE);
        const float4* weights =
            reinterpret_cast<const float4*>(args.relative_table + distance * RELATIVE_STATE);
#pragma unroll
        for (int i = 0; i < RELATIVE_STATE / 4; ++i) {
            const float4 a = state[i];
            const float4 b = weights[i];
            score = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, score))));
        }
    }
    return score;
}

// Adds the dot products over 32 values, in two tensor-core steps. Each lane holds eight consecutive values.
// That is not the order that the instruction defines, but both operands use it, so the
// dot products are right.
DEVICE void add_dot32(float (&sums)[4], uint4 upper_rows, uint4 lower_rows, uint4 columns) {
    mma_f16(sums, {upper_rows.x, lower_rows.x, upper_rows.y, lower_rows.y}, {columns.x, columns.y});
    mma_f16(sums, {upper_rows.z, lower_rows.z, upper_rows.w, lower_rows.w}, {columns.z, columns.w});
}
