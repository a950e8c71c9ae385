// What the attention kernels share.
//
// HEADS, KV_HEADS, HEAD, GATED, EPSILON; ROPE_PAIRS, ROPE_ADJACENT, ROPE_MAGNITUDE;
// INDEX_HEADS (0 without an indexer), INDEX_HEAD, BLOCK_TOKENS, BUDGET_BLOCKS; STREAMED.
#pragma once
#include "activations.cuh"
#include "kv_formats.cuh"

constexpr int QUERY_STRIDE = GATED ? 2 * HEAD : HEAD;
// A row of the projection: queries (each with its gate), keys, values, the indexer's queries and its raw key.
constexpr int KEYS = HEADS * QUERY_STRIDE, VALUES = KEYS + KV_HEADS * HEAD,
              INDEX_QUERIES = VALUES + KV_HEADS * HEAD;
constexpr int INDEX_KEY = INDEX_QUERIES + INDEX_HEADS * INDEX_HEAD,
              PROJECTED = INDEX_KEY + (INDEX_HEADS ? INDEX_HEAD : 0);
// A prepared row, in halves: the queries, then the indexer's.
constexpr int QUERIES = HEADS * HEAD + INDEX_HEADS * INDEX_HEAD;

constexpr int CELL_BYTES = KV_HEADS * ENTRY_BYTES;

// A streamed layer has all its cells in host memory, and copies of some blocks in slots in VRAM.
struct SHARED_WITH_HOST Streaming {
    u8* const* host_pages;
    u32* slot_of;  // per block of the pool: its slot plus one, or 0
    u32* clock;    // see kv_stream.cu
    u32* placed;   // [row][BUDGET_BLOCKS + 1]: the first cell of each block that a decode row sees
    uint2* fetches;
    u32* counts;  // [row]: blocks read, those that were in VRAM, bytes from the host
    u32 host_offset;
    u32 slots;

    DEVICE u8* on_host(u32 cell) const {
        return host_pages[cell / PAGE_TOKENS] + host_offset + cell % PAGE_TOKENS * CELL_BYTES;
    }
};

struct SHARED_WITH_HOST AttentionArgs {
    u64* stamp;
    const Row* rows;
    const float* projected;
    u16* queries;
    u8* cells;        // [cell][KV head]; if streamed, the slots or a copy of one sequence
    u16* block_keys;  // [cell / BLOCK_TOKENS][INDEX_HEAD]
    float* scores;    // [row][score_stride]
    u32* selected;    // [row][BUDGET_BLOCKS]: each block's first cell
    // [row][head][split][HEAD + 4]: the weighted values, the largest score, the weights' sum
    float* partials;
    const float* query_norm;
    const float* key_norm;
    const float* index_query_norm;
    const float* index_key_norm;
    const float* frequencies;
    const u8* rope_parts;
    PageTable pages;
    Streaming streaming;
    History raw_keys;
    Activations output;
    float score_scale;
    u32 score_stride;
    u32 first_row;  // for kernels that take a batch of the rows
    u32 batch_rows;
    u32 is_decode;
};

DEVICE u32 complete_blocks(const Row& row) { return (row.index + 1) / BLOCK_TOKENS; }

// Whether the row sees only chosen blocks, rather than every token.
DEVICE bool is_sparse(const Row& row) { return INDEX_HEADS > 0 && complete_blocks(row) > BUDGET_BLOCKS; }

// How many tokens a row sees: those of the chosen blocks, then those after its last complete block.
DEVICE u32 visible_tokens(const Row& row) {
    return is_sparse(row) ? BUDGET_BLOCKS * BLOCK_TOKENS + (row.index + 1) % BLOCK_TOKENS : row.index + 1;
}

// The cell of one of those, for row `index` of the step.
DEVICE u32 visible_cell(const AttentionArgs& args, const Row& row, u32 index, u32 token) {
    if (is_sparse(row) && token < BUDGET_BLOCKS * BLOCK_TOKENS)
        return args.selected[u64(index) * BUDGET_BLOCKS + token / BLOCK_TOKENS] + token % BLOCK_TOKENS;
    return args.pages.cell(row.slot, row.index + 1 - visible_tokens(row) + token);
}

// Two tensor-core steps over 32 values, of which each lane holds eight consecutive ones. That is not the
// instruction's order, but both operands share it.
DEVICE void add_dot32(float (&sums)[4], uint4 upper_rows, uint4 lower_rows, uint4 columns) {
    mma_f16(sums, {upper_rows.x, lower_rows.x, upper_rows.y, lower_rows.y}, {columns.x, columns.y});
    mma_f16(sums, {upper_rows.z, lower_rows.z, upper_rows.w, lower_rows.w}, {columns.z, columns.w});
}
