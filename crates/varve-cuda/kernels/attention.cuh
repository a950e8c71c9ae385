// What the attention kernels share.
//
// HEADS, KV_HEADS, HEAD, GATED, EPSILON; ROPE_PAIRS, ROPE_ADJACENT, ROPE_MAGNITUDE;
// INDEX_HEADS (0 without an indexer), INDEX_HEAD, BLOCK_TOKENS, BUDGET_BLOCKS.
#pragma once
#include "activations.cuh"

constexpr int QUERY_STRIDE = GATED ? 2 * HEAD : HEAD;
// A row of the projection: queries (each with its gate), keys, values, the indexer's queries and its raw key.
constexpr int KEYS = HEADS * QUERY_STRIDE, VALUES = KEYS + KV_HEADS * HEAD,
              INDEX_QUERIES = VALUES + KV_HEADS * HEAD;
constexpr int INDEX_KEY = INDEX_QUERIES + INDEX_HEADS * INDEX_HEAD,
              PROJECTED = INDEX_KEY + (INDEX_HEADS ? INDEX_HEAD : 0);
// A prepared row, in halves: the queries, then the indexer's.
constexpr int QUERIES = HEADS * HEAD + INDEX_HEADS * INDEX_HEAD;

struct AttentionArgs {
    u64* stamp;
    const Row* rows;
    const float* projected;
    u16* queries;
    u16* cells;       // [cell][kv head][key, value][HEAD]
    u16* block_keys;  // [cell / BLOCK_TOKENS][INDEX_HEAD]
    float* scores;    // [row][score_stride]
    u32* selected;    // [row][BUDGET_BLOCKS]: each block's first cell
    float*
        partials;  // [row][head][split][HEAD + 4]: the weighted values, the largest score, the weights' sum
    const float* query_norm;
    const float* key_norm;
    const float* index_query_norm;
    const float* index_key_norm;
    const float* frequencies;
    const u8* rope_parts;
    PageTable pages;
    History raw_keys;
    Activations output;
    float score_scale;
    u32 score_stride;
    u32 first_row;  // scores are kept for a batch of rows at a time, from this one on
    u32 batch_rows;
    u32 generated;
};

DEVICE u32 complete_blocks(const Row& row) { return (row.index + 1) / BLOCK_TOKENS; }

// Whether the row sees only chosen blocks, rather than every token.
DEVICE bool is_sparse(const Row& row) { return INDEX_HEADS > 0 && complete_blocks(row) > BUDGET_BLOCKS; }

DEVICE u16* key_of(const AttentionArgs& args, u32 cell, u32 kv_head) {
    return args.cells + (u64(cell) * KV_HEADS + kv_head) * 2 * HEAD;
}

DEVICE uint4 eight_halves(const u16* p) { return *reinterpret_cast<const uint4*>(p); }

// Two tensor-core steps over 32 values, of which each lane holds eight consecutive ones. That is not the
// instruction's order, but both operands share it.
DEVICE void add_dot32(float (&sums)[4], uint4 upper_rows, uint4 lower_rows, uint4 columns) {
    mma_f16(sums, {upper_rows.x, lower_rows.x, upper_rows.y, lower_rows.y}, {columns.x, columns.y});
    mma_f16(sums, {upper_rows.z, lower_rows.z, upper_rows.w, lower_rows.w}, {columns.z, columns.w});
}
