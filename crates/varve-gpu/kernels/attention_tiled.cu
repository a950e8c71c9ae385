// Dense attention for prefill, as in FlashAttention-2.
//
// The query heads that share a KV head, of several consecutive rows, are the rows of a block's tile. All its
// warps read the same keys and values from shared memory, TILE_KEYS tokens at a time. Those tiles start at
// multiples of TILE_KEYS in the sequence, so a row's result does not depend on where its chunk starts.
//
// Constants, besides those of attention.cuh:
//   TILE_KEYS: 32, or 16 where shared memory is short.
#include "attention.cuh"
#include "softmax.cuh"

SHARED_WITH_HOST constexpr int TILED_WARPS = 8;
// Tiles of keys and of values alternate in a ring. Two are on their way while the third is multiplied.
SHARED_WITH_HOST constexpr int KV_BUFFERS = 3;

constexpr int THREADS = 32 * TILED_WARPS;
constexpr int TILE_QUERIES = 16 * TILED_WARPS;
// The padding puts the eight rows of an `ldmatrix` in different banks.
constexpr int KV_PITCH = 2 * HEAD + 16;

// Starts to copy the keys or the values of a tile to shared memory, as halves. `entry_of` gives the entry of
// each of the tile's tokens.
template <typename Part, typename EntryOf> DEVICE void fetch_tile(u8* tile, EntryOf entry_of) {
    constexpr u32 OCTETS = HEAD / 8;
#pragma unroll
    for (u32 first = 0; first < TILE_KEYS * OCTETS; first += THREADS) {
        const u32 token = (first + threadIdx.x) / OCTETS;
        const u32 octet = (first + threadIdx.x) % OCTETS;
        if (TILE_KEYS * OCTETS % THREADS != 0 && token >= TILE_KEYS) break;
        Part::fetch(tile + token * KV_PITCH + 16 * octet, entry_of(token), 8 * octet);
    }
}

// Attends with the rows of one run, and writes `partials` as a single split.
//
// Grid: (tiles of TILE_QUERIES pairs of a row and a head, KV_HEADS). Dynamic shared memory holds KV_BUFFERS
// tiles.
KERNEL(attend_tiled, THREADS, 1, AttentionArgs) {
    await_predecessor(args.stamp);
    const u32 lane = lane_id();
    const u32 kv_head = blockIdx.y;
    const Row first_row = args.rows[args.first_row];
    const u32 queries = args.batch_rows * GROUP;
    // Later rows have more tokens to attend to, so their blocks go first.
    const u32 first_query = (gridDim.x - 1 - blockIdx.x) * TILE_QUERIES;
    const u32 end_token = first_row.index + min(first_query + TILE_QUERIES - 1, queries - 1) / GROUP + 1;
    const u32 first_token = first_visible(first_row.index + first_query / GROUP);
    const u32 first_tile = first_token / TILE_KEYS * TILE_KEYS;
    // The lane holds parts of this query and of the eighth after it.
    const u32 own_query = first_query + 16 * warp_id() + lane / 4;

    const auto buffer = [&](u32 turn) {
        return dynamic_shared() + turn % KV_BUFFERS * (TILE_KEYS * KV_PITCH);
    };
    // A tile lies within one page, so its cells are consecutive.
    const auto entries_at = [&](u32 token) {
        const u32 cell = args.pages.cell(first_row.slot, token < end_token ? token : 0);
        return args.cells + u64(cell) * CELL_BYTES + kv_head * ENTRY_BYTES;
    };
    // The entries of the tile that starts at the token `first`, which has `entries`. A token that has not
    // been written, or that has left the ring buffer, repeats the nearest one that is there.
    const auto tile_at = [&](u32 first, const u8* entries) {
        return [&, first, entries](u32 token) -> const u8* {
            const u32 written = min(token, end_token - first - 1);
            if (SLIDING_WINDOW == 0) return entries + written * CELL_BYTES;
            return window_cell(args, first_row, args.first_row, max(first + written, first_token)) +
                   kv_head * ENTRY_BYTES;
        };
    };
    fetch_tile<Key>(buffer(0), tile_at(first_tile, entries_at(0)));
    copy_async_commit();
    fetch_tile<Value>(buffer(1), tile_at(first_tile, entries_at(0)));
    copy_async_commit();

    u32 query_words[HEAD / 16][4];
    u32 last_visible[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
        const u32 query = min(own_query + 8 * h, queries - 1);
        const u32 head = kv_head * GROUP + query % GROUP;
        const u32* words = reinterpret_cast<const u32*>(
            args.queries + u64(args.first_row + query / GROUP) * QUERIES + head * HEAD);
        last_visible[h] = first_row.index + query / GROUP;
#pragma unroll
        for (int i = 0; i < HEAD / 8; ++i) query_words[i / 2][i % 2 * 2 + h] = words[4 * i + lane % 4];
    }

    Softmax softmax;
    float sums[HEAD / 8][4] = {};
    const u8* next_entries = entries_at(TILE_KEYS);
    for (u32 first = first_tile, turn = 0; first < end_token;
         first += TILE_KEYS, turn = (turn + 2) % KV_BUFFERS) {
        const bool has_next = first + TILE_KEYS < end_token;
        copy_async_wait<1>();
        __syncthreads();
        if (has_next) fetch_tile<Key>(buffer(turn + 2), tile_at(first + TILE_KEYS, next_entries));
        copy_async_commit();

        float scores[TILE_KEYS / 8][4] = {};
        const u8* keys = buffer(turn) + (lane % 8 + lane / 16 * 8) * KV_PITCH + lane / 8 % 2 * 16;
#pragma unroll
        for (int step = 0; step < HEAD / 16; ++step) {
#pragma unroll
            for (int pair = 0; pair < TILE_KEYS / 16; ++pair) {
                u32 words[4];
                load_matrices(words, keys + 16 * pair * KV_PITCH + 32 * step);
                mma_f16(scores[2 * pair], query_words[step], {words[0], words[1]});
                mma_f16(scores[2 * pair + 1], query_words[step], {words[2], words[3]});
            }
        }
#pragma unroll
        for (int i = 0; i < TILE_KEYS / 2; ++i) {
            const u32 token = first + 8 * (i / 4) + 2 * (lane % 4) + i % 2;
            float& score = scores[i / 4][i % 4];
            const u32 last = last_visible[i / 2 % 2];
            const u32 query = min(own_query + 8 * (i / 2 % 2), queries - 1);
            score = token <= last && token >= first_visible(last)
                        ? biased_score(args, score, args.first_row + query / GROUP,
                                       kv_head * GROUP + query % GROUP, last - token)
                        : minus_infinity();
        }
        float rescale[2];
        softmax.absorb(scores, rescale);
        // After the first tiles the largest score seldom changes, and a factor of 1 changes no bit.
        if (__any_sync(FULL_WARP, rescale[0] != 1.0f || rescale[1] != 1.0f)) {
#pragma unroll
            for (int i = 0; i < HEAD / 2; ++i) sums[i / 4][i % 4] *= rescale[i / 2 % 2];
        }

        copy_async_wait<1>();
        __syncthreads();
        if (has_next) fetch_tile<Value>(buffer(turn), tile_at(first + TILE_KEYS, next_entries));
        copy_async_commit();
        next_entries = entries_at(first + 2 * TILE_KEYS);

        const u8* values = buffer(turn + 1) + lane % 16 * KV_PITCH + lane / 16 * 16;
#pragma unroll
        for (int pair = 0; pair < TILE_KEYS / 16; ++pair) {
            u32 weights[4];
            pack_weights(weights, scores[2 * pair], scores[2 * pair + 1]);
#pragma unroll
            for (int step = 0; step < HEAD / 16; ++step) {
                u32 words[4];
                load_matrices_transposed(words, values + 16 * pair * KV_PITCH + 32 * step);
                mma_f16(sums[2 * step], weights, {words[0], words[1]});
                mma_f16(sums[2 * step + 1], weights, {words[2], words[3]});
            }
        }
    }

#pragma unroll
    for (int h = 0; h < 2; ++h) {
        const float total = lanes_sum<4>(softmax.total[h]);
        const u32 query = own_query + 8 * h;
        if (query >= queries) continue;
        const u32 head = kv_head * GROUP + query % GROUP;
        float* partial = args.partials + (u64(args.first_row + query / GROUP) * HEADS + head) * PARTIAL;
        if (lane % 4 == 0) {
            partial[HEAD] = softmax.largest[h];
            partial[HEAD + 1] = total;
        }
#pragma unroll
        for (int i = 0; i < HEAD / 8; ++i)
            reinterpret_cast<float2*>(partial)[4 * i + lane % 4] =
                make_float2(sums[i][2 * h], sums[i][2 * h + 1]);
    }
}
