// Attention over the paged KV cache, for decode, and for prefill if it is sparse. attention_tiled.cu has
// dense prefill.
//
// `prepare_attention` stores the keys and values, `attend` computes the softmax over splits of the tokens as
// in flash-decoding, and a merge kernel joins the splits.
//
// In sparse attention each row attends to different tokens, so rows cannot share a tile. Instead, the query
// heads that share a KV head are the rows of the tensor-core tile, and keys and values go straight from
// global memory into its operands.
//
// Constants, besides those of attention.cuh:
//   DECODE_SPLITS: the thread blocks that share a decode row's tokens. A prefill row has one.
#include "attention.cuh"
#include "softmax.cuh"

constexpr int PREPARE_WARPS = 4;
// The tiles of 16 that the query heads of one KV head fill.
constexpr int HEAD_TILES = ceil_div(GROUP, 16);
// Dense attention over a long context needs more warps than there are splits to keep VRAM busy.
constexpr int ATTEND_WARPS = INDEX_HEADS > 0 ? 1 : 4;

// A warp applies the RMSNorm and RoPE to one head. It reads value i as `value_at(i)`, and writes to `head`.
template <int SIZE, typename ValueAt> DEVICE void prepare_head(const AttentionArgs& args, ValueAt value_at,
                                                               const float* norm, const u32* position,
                                                               float* head) {
    float values[SIZE / 32];
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < SIZE / 32; ++i) {
        values[i] = value_at(32 * i + lane_id());
        squares = fmaf(values[i], values[i], squares);
    }
    const float factor = rsqrtf(warp_sum(squares) * (1.0f / SIZE) + EPSILON);
#pragma unroll
    for (int i = 0, at = lane_id(); i < SIZE / 32; ++i, at += 32)
        head[at] = norm ? values[i] * factor * norm[at] : values[i];
    __syncwarp();
    for (int pair = lane_id(); pair < ROPE_PAIRS; pair += 32) {
        float sine;
        float cosine;
        sincosf(float(position[args.rope_parts[pair]]) * args.frequencies[pair], &sine, &cosine);
        float& a = head[ROPE_ADJACENT ? 2 * pair : pair];
        float& b = head[ROPE_ADJACENT ? 2 * pair + 1 : pair + ROPE_PAIRS];
        const float rotated = (a * cosine - b * sine) * ROPE_MAGNITUDE;
        b = (b * cosine + a * sine) * ROPE_MAGNITUDE;
        a = rotated;
    }
    __syncwarp();
}

template <int SIZE> DEVICE void store_halves(u16* to, const float* head) {
    for (int at = lane_id(); at < SIZE / 2; at += 32)
        reinterpret_cast<u32*>(to)[at] = pack_halves(head[2 * at], head[2 * at + 1]);
}

// Writes a head's key or value to the KV cache; `Part` is `Key` or `Value`. A streamed layer writes to host
// memory, and also to the block's slot if the block is in VRAM.
template <typename Part>
DEVICE void store_entry(const AttentionArgs& args, u32 cell, u32 kv_head, const float* head) {
    if (SLIDING_WINDOW > 0) {
        const Row& row = args.rows[blockIdx.y];
        return Part::store(window_cell(args, row, blockIdx.y, row.index) + kv_head * ENTRY_BYTES, head);
    }
    if (STREAMED) {
        Part::store(args.streaming.on_host(cell) + kv_head * ENTRY_BYTES, head);
        const u32 slot = args.streaming.slot_of[cell / BLOCK_TOKENS];
        if (slot == 0) return;
        cell = (slot - 1) * BLOCK_TOKENS + cell % BLOCK_TOKENS;
    }
    Part::store(args.cells + u64(cell) * CELL_BYTES + kv_head * ENTRY_BYTES, head);
}

// Applies the norms and RoPE to the projection, writes the queries, and stores the keys and values.
//
// Each warp takes one head, in this order: queries, keys, values, the indexer's queries, the indexer's key.
// Grid: (all those heads / PREPARE_WARPS, rows).
KERNEL(prepare_attention, 32 * PREPARE_WARPS, 1, AttentionArgs) {
    __shared__ float heads[PREPARE_WARPS][larger(HEAD, INDEX_HEAD)];
    const Row& row = args.rows[blockIdx.y];
    const u32 cell = args.pages.cell(row.slot, row.index);
    await_predecessor(args.stamp);
    const float* projected = args.projected + u64(blockIdx.y) * PROJECTED;
    u16* queries = args.queries + u64(blockIdx.y) * QUERIES;
    const auto from = [&](int first) { return [=](int at) { return projected[first + at]; }; };
    float* head = heads[warp_id()];

    int unit = blockIdx.x * PREPARE_WARPS + warp_id();
    if (unit < HEADS) {
        prepare_head<HEAD>(args, from(unit * QUERY_STRIDE), args.query_norm, row.position, head);
        mix_groups(head);
        for (int at = lane_id(); at < HEAD; at += 32)
            queries[unit * HEAD + at] = u16(pack_halves(Key::rotate(head[at]), 0.0f));
        return;
    }
    unit -= HEADS;
    if (unit < KV_HEADS) {
        prepare_head<HEAD>(args, from(KEYS + unit * HEAD), args.key_norm, row.position, head);
        mix_groups(head);
        return store_entry<Key>(args, cell, unit, head);
    }
    unit -= KV_HEADS;
    if (unit < KV_HEADS) return store_entry<Value>(args, cell, unit, projected + VALUES + unit * HEAD);
    unit -= KV_HEADS;
    if (INDEX_HEADS == 0 || unit > INDEX_HEADS) return;
    if (unit < INDEX_HEADS) {
        prepare_head<INDEX_HEAD>(args, from(INDEX_QUERIES + unit * INDEX_HEAD), args.index_query_norm,
                                 row.position, head);
        return store_halves<INDEX_HEAD>(queries + HEADS * HEAD + unit * INDEX_HEAD, head);
    }
    // The row that completes a block computes the block's key from the mean of its tokens' raw keys.
    const float* raw = projected + INDEX_KEY;
    for (int at = lane_id(); args.is_decode && at < INDEX_HEAD; at += 32)
        args.raw_keys.at(row.slot, row.index)[at] = raw[at];
    if ((row.index + 1) % BLOCK_TOKENS != 0) return;
    const auto mean = [&](int at) {
        float sum = 0.0f;
        for (int back = BLOCK_TOKENS - 1; back >= 0; --back)
            sum += args.raw_keys.earlier(row, raw + at, PROJECTED, at, back);
        return sum * (1.0f / BLOCK_TOKENS);
    };
    prepare_head<INDEX_HEAD>(args, mean, args.index_key_norm, row.block_position, head);
    store_halves<INDEX_HEAD>(args.block_keys + u64(cell / BLOCK_TOKENS) * INDEX_HEAD, head);
}

// How many tokens a row attends to, and how many each split takes. Both depend only on the row's index and on
// whether it is prefill or decode, so the result does not depend on the rest of the batch.
struct Visible {
    u32 tokens;
    u32 per_split;

    DEVICE Visible(const Row& row, u32 splits) {
        tokens = visible_tokens(row);
        per_split = (tokens + 16 * splits - 1) / (16 * splits) * 16;
    }
};

// Returns the address of a KV head of the `token`th token that row `index` attends to.
DEVICE const u8* visible_entry(const AttentionArgs& args, const Row& row, u32 index, u32 token, u32 kv_head) {
    if (SLIDING_WINDOW > 0)
        return window_cell(args, row, index, first_visible(row.index) + token) + kv_head * ENTRY_BYTES;
    if (!STREAMED || !args.is_decode)
        return args.cells + u64(visible_cell(args, row, index, token)) * CELL_BYTES + kv_head * ENTRY_BYTES;
    const u32 cell =
        args.streaming.placed[index * (BUDGET_BLOCKS + 1) + token / BLOCK_TOKENS] + token % BLOCK_TOKENS;
    return (cell & ON_HOST ? args.streaming.on_host(cell - ON_HOST) : args.cells + u64(cell) * CELL_BYTES) +
           kv_head * ENTRY_BYTES;
}

using ValueSums = float[ceil_div(HEAD, 64)][8][4];

// Adds the softmax and the sums of the block's other warps to those of its last warp, in order.
DEVICE void join_warps(Softmax& softmax, ValueSums& sums) {
    constexpr int SUMS = sizeof(ValueSums) / sizeof(float);
    __shared__ float largest[ATTEND_WARPS][2][32];
    __shared__ float passed[SUMS + 2][32];
    const u32 lane = lane_id();
    for (int h = 0; h < 2; ++h) largest[warp_id()][h][lane] = softmax.largest[h];
    __syncthreads();
    float rescale[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
        float top = softmax.largest[h];
        for (int warp = 0; warp < ATTEND_WARPS; ++warp) top = fmaxf(top, largest[warp][h][lane]);
        rescale[h] = __expf(softmax.largest[h] - top);
        softmax.largest[h] = top;
    }
#pragma unroll 1
    for (int turn = 0; turn < ATTEND_WARPS; ++turn) {
        const auto pass_on = [&](float& own, int index, int h) {
            own = fmaf(own, rescale[h], turn > 0 ? passed[index][lane] : 0.0f);
            passed[index][lane] = own;
        };
        if (turn == uniform_warp_id()) {
#pragma unroll
            for (int i = 0; i < SUMS; ++i) {
                // The second half of the tile has no heads unless more than eight share a KV head.
                if (GROUP > 8 || i % 4 < 2) pass_on(sums[i / 32][i / 4 % 8][i % 4], i, i % 4 / 2);
            }
#pragma unroll
            for (int h = 0; h < 2; ++h) pass_on(softmax.total[h], SUMS + h, h);
        }
        __syncthreads();
    }
}

// Attends to one split of a row's tokens with up to 16 query heads of one KV head, and writes `partials`.
//
// The warps of a block take turns with the tokens, 16 at a time. Grid: (splits, KV_HEADS * HEAD_TILES, rows).
KERNEL(attend, 32 * ATTEND_WARPS, 8 / ATTEND_WARPS, AttentionArgs) {
    constexpr int KEY_CHUNKS = HEAD / 32;
    constexpr int VALUE_CHUNKS = ceil_div(HEAD, 64);
    // A warp that is alone also takes the 16 tokens after its present ones.
    constexpr u32 PREFETCHED_TOKENS = ATTEND_WARPS == 1 ? 32 : 16;
    __shared__ uint4 queries[KEY_CHUNKS][2][32];
    const u32 lane = lane_id();
    // `quad` and `within` are g and t in the tensor-core layout that intrinsics.cuh describes.
    const u32 quad = lane / 4;
    const u32 within = lane % 4;
    const u32 kv_head = blockIdx.y / HEAD_TILES;
    const u32 first_head = blockIdx.y % HEAD_TILES * 16 + quad;
    const u32 index = args.first_row + blockIdx.z;
    const Row row = args.rows[index];
    const Visible visible(row, gridDim.x);
    const u32 begin = blockIdx.x * visible.per_split;
    const u32 end = min(begin + visible.per_split, visible.tokens);
    await_predecessor(args.stamp);
    if (begin >= end) return;
    const auto entry_of = [&](u32 token) {
        return visible_entry(args, row, index, min(token, end - 1), kv_head);
    };
    const u32 warp = ATTEND_WARPS == 1 ? 0 : uniform_warp_id();
    const u8* next_entry = entry_of(begin + 16 * warp + lane % PREFETCHED_TOKENS);
#pragma unroll
    for (int i = 0; i < 2 * KEY_CHUNKS; ++i) {
        if (i % ATTEND_WARPS != warp) continue;
        const u32 head = kv_head * GROUP + min(first_head + 8 * (i % 2), u32(GROUP - 1));
        queries[i / 2][i % 2][lane] =
            eight_halves(args.queries + u64(index) * QUERIES + head * HEAD + 32 * (i / 2) + 8 * within);
    }
    if (args.is_decode) {
        for (int at = 0; at < ENTRY_BYTES; at += 128) prefetch_l2(next_entry + at);
    }
    if (ATTEND_WARPS > 1) __syncthreads();

    Softmax softmax;
    ValueSums sums = {};
    for (u32 first = begin + 16 * warp; first < end; first += 16 * ATTEND_WARPS) {
        const i64 entry = next_entry - args.cells;
        next_entry = entry_of(first + 16 * ATTEND_WARPS + lane % PREFETCHED_TOKENS);
        // Two lanes share each token of the warp's next turn.
        for (int at = lane / 16 * 128; ATTEND_WARPS > 1 && at < ENTRY_BYTES; at += 256)
            prefetch_l2(next_entry + at);
        const auto entry_at = [&](u32 token) { return args.cells + __shfl_sync(FULL_WARP, entry, token); };
        const u8* keys[2] = {entry_at(quad), entry_at(quad + 8)};
        const u8* values[4] = {entry_at(2 * within), entry_at(2 * within + 1), entry_at(2 * within + 8),
                               entry_at(2 * within + 9)};

        float scores[2][4] = {};
        float rescale[2];
#pragma unroll
        for (int i = 0; i < 2 * KEY_CHUNKS; ++i) {
            add_dot32(scores[i % 2], queries[i / 2][0][lane], queries[i / 2][1][lane],
                      Key::load(keys[i % 2], 32 * (i / 2) + 8 * within));
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            float& score = scores[i / 4][i % 4];
            const u32 token = first + 8 * (i / 4) + 2 * within + i % 2;
            const u32 head = kv_head * GROUP + min(first_head + 8 * (i / 2 % 2), u32(GROUP - 1));
            score = token < end ? biased_score(args, score, index, head, visible.tokens - 1 - token)
                                : minus_infinity();
        }
        softmax.absorb(scores, rescale);
        u32 weights[4];
        pack_weights(weights, scores[0], scores[1]);

        // A lane loads eight values of each of four tokens. Product i takes the ith of each token's eight.
#pragma unroll
        for (int chunk = 0; chunk < VALUE_CHUNKS; ++chunk) {
            u32 words[4][4];
#pragma unroll
            for (int token = 0; token < 4; ++token) {
                const uint4 eight = Value::load(values[token], min(64 * chunk + 8 * quad, u32(HEAD - 8)));
                words[token][0] = eight.x;
                words[token][1] = eight.y;
                words[token][2] = eight.z;
                words[token][3] = eight.w;
            }
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const u32 halves = i % 2 ? 0x7632 : 0x5410;
#pragma unroll
                for (int j = 0; j < 4; ++j) sums[chunk][i][j] *= rescale[j / 2];
                mma_f16(sums[chunk][i], weights,
                        {prmt(words[0][i / 2], words[1][i / 2], halves),
                         prmt(words[2][i / 2], words[3][i / 2], halves)});
            }
        }
    }

    if constexpr (ATTEND_WARPS > 1) {
        join_warps(softmax, sums);
        if (warp + 1 < ATTEND_WARPS) return;
    }

#pragma unroll
    for (int h = 0; h < 2; ++h) {
        const float total = lanes_sum<4>(softmax.total[h]);
        if (first_head + 8 * h >= GROUP) continue;
        const u32 head = kv_head * GROUP + first_head + 8 * h;
        float* partial = args.partials + ((u64(index) * HEADS + head) * gridDim.x + blockIdx.x) * PARTIAL;
        if (within == 0) {
            partial[HEAD] = softmax.largest[h];
            partial[HEAD + 1] = total;
        }
#pragma unroll
        for (int i = 0; i < 4 * VALUE_CHUNKS; ++i) {
            const int chunk = i / 4;
            const int j = 2 * h + i / 2 % 2;
            const int at = 4 * (i % 2);
            const int column = 64 * chunk + 16 * within + 4 * (i % 4);
            const float4 four = make_float4(sums[chunk][at][j], sums[chunk][at + 1][j],
                                            sums[chunk][at + 2][j], sums[chunk][at + 3][j]);
            if (column < HEAD) *reinterpret_cast<float4*>(partial + column) = four;
        }
    }
}

// Joins the splits of `attend`, adds the sink to their softmax, applies the output gate, and writes `output`.
// A thread takes one output value.
// Grid: (HEADS * HEAD / threads, rows).
template <int SPLITS> DEVICE void merge_splits(const AttentionArgs& args) {
    constexpr int OWN = ceil_div(SPLITS, 32);
    const u32 column = blockIdx.x * blockDim.x + threadIdx.x;
    const u32 head = column / HEAD;
    const Visible visible(args.rows[blockIdx.y], SPLITS);
    const int splits = (visible.tokens + visible.per_split - 1) / visible.per_split;
    await_predecessor(args.stamp);
    if (head >= HEADS) return;
    const float* partials = args.partials + (u64(blockIdx.y) * HEADS + head) * SPLITS * PARTIAL;
    float values[SPLITS];
    float weights[OWN];
    float totals[OWN];
    float largest = minus_infinity();
    float total = 0.0f;
    float sum = 0.0f;
    // An unused split repeats the last used one with weight zero. NVRTC 12 takes minutes to compile a branch
    // for each split.
#pragma unroll
    for (int split = 0; split < SPLITS; ++split)
        values[split] = partials[min(split, splits - 1) * PARTIAL + column % HEAD];
    const float gate =
        GATED ? sigmoid(
                    args.projected[u64(blockIdx.y) * PROJECTED + head * QUERY_STRIDE + HEAD + column % HEAD])
              : 1.0f;
#pragma unroll
    for (int i = 0, split = lane_id(); i < OWN; ++i, split += 32) {
        weights[i] = split < splits ? partials[split * PARTIAL + HEAD] : minus_infinity();
        totals[i] = split < splits ? partials[split * PARTIAL + HEAD + 1] : 0.0f;
        largest = fmaxf(largest, weights[i]);
    }
    largest = warp_max(largest);
    if constexpr (HAS_SINKS) {
        const float sink = RELATIVE_STATE > 0 ? args.projected[u64(blockIdx.y) * PROJECTED + ROW_SINKS + head]
                                              : args.sinks[head];
        largest = fmaxf(largest, sink);
        if (lane_id() == 0) total = __expf(sink - largest);
    }
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
        weights[i] = __expf(weights[i] - largest);
        total = fmaf(weights[i], totals[i], total);
    }
#pragma unroll
    for (int split = 0; split < SPLITS; ++split)
        sum = fmaf(__shfl_sync(FULL_WARP, weights[split / 32], split % 32), values[split], sum);
    args.output.store(blockIdx.y, column, Value::rotate(__fdividef(sum, warp_sum(total))) * gate);
}

KERNEL(merge_decode, 64, 1, AttentionArgs) { merge_splits<DECODE_SPLITS>(args); }
KERNEL(merge_prefill, 256, 1, AttentionArgs) { merge_splits<1>(args); }
