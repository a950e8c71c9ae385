// The kernels of the vision encoder (ViT), apart from its GEMMs. Buffers hold one row for each patch.
//
// A cell is 2 x 2 patches, which are later merged into one token. The patches are ordered cell by cell.
//
// Constants:
//   WIDTH, HEADS: the encoder's width and its number of attention heads.
//   EPSILON: the epsilon of the LayerNorms.
//   PATCH_SIDE: the side of a patch, in pixels.
//   POSITION_SIDE: the side of the square table of learned position embeddings.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int HEAD = WIDTH / HEADS;
// A head is padded with zeros to whole steps of a tensor-core product.
constexpr int HEAD_STEPS = ceil_div(HEAD, 16);
constexpr int PADDED = 16 * HEAD_STEPS;

// A patch's row and column, in an image that is `columns` cells wide.
struct PatchPosition {
    u32 row;
    u32 column;

    DEVICE PatchPosition(u32 patch, u32 columns)
        : row(2 * (patch / 4 / columns) + patch / 2 % 2), column(2 * (patch / 4 % columns) + patch % 2) {}
};

// For bilinear interpolation along one axis: the two entries of the position table that a patch lies between,
// and the weight of the second.
struct Neighbours {
    u32 low;
    u32 high;
    float share;

    DEVICE Neighbours(u32 place, u32 cells) {
        const float at = __fdiv_rn(float(place * (POSITION_SIDE - 1)), float(2 * cells - 1));
        low = u32(at);
        high = min(low + 1, u32(POSITION_SIDE - 1));
        share = at - float(low);
    }
};

DEVICE float blend(float low, float high, float share) { return fmaf(share, high - low, low); }

struct SHARED_WITH_HOST CutArgs {
    u64* stamp;
    const u8* rgb;           // the image, as [y][x][channel]
    const float* positions;  // [POSITION_SIDE][POSITION_SIDE][WIDTH]
    u16* pixels;             // [patch][channel][y][x] in f16
    float* residual;         // [patch][WIDTH]
    float scale[3];          // with `offset`, normalizes each channel's bytes
    float offset[3];
    u32 rows;  // with `columns`, the image's size in cells
    u32 columns;
};

// Gathers and normalizes a patch's pixels, and sets its residual to its interpolated position embedding.
// Grid: patches.
KERNEL(cut_patches, THREADS, 1, CutArgs) {
    constexpr u32 AREA = PATCH_SIDE * PATCH_SIDE;
    await_predecessor(args.stamp);
    const PatchPosition place(blockIdx.x, args.columns);
    for (u32 at = threadIdx.x; at < 3 * AREA; at += THREADS) {
        const u32 channel = at / AREA;
        const u32 y = place.row * PATCH_SIDE + at % AREA / PATCH_SIDE;
        const u32 x = place.column * PATCH_SIDE + at % PATCH_SIDE;
        const float byte = args.rgb[3 * (u64(y) * 2 * PATCH_SIDE * args.columns + x) + channel];
        args.pixels[u64(blockIdx.x) * 3 * AREA + at] =
            float_to_half(fmaf(byte, args.scale[channel], args.offset[channel]));
    }
    const Neighbours y(place.row, args.rows);
    const Neighbours x(place.column, args.columns);
    for (u32 at = threadIdx.x; at < WIDTH; at += THREADS) {
        const auto along = [&](u32 row) {
            const float* entries = args.positions + u64(row) * POSITION_SIDE * WIDTH + at;
            return blend(entries[x.low * WIDTH], entries[x.high * WIDTH], x.share);
        };
        args.residual[u64(blockIdx.x) * WIDTH + at] = blend(along(y.low), along(y.high), y.share);
    }
}

struct SHARED_WITH_HOST NormArgs {
    u64* stamp;
    float* residual;
    const float* products;  // the linear layer's result, without its bias
    const float* bias;
    const float* norm_weight;
    const float* norm_bias;
    u16* normed;  // in f16
};

// Adds a linear layer's result and bias to the residual, and writes the LayerNorm of that. Grid: patches.
KERNEL(add_and_norm, THREADS, 1, NormArgs) {
    constexpr int STEPS = ceil_div(WIDTH, THREADS);
    await_predecessor(args.stamp);
    const u64 first = u64(blockIdx.x) * WIDTH;
    float values[STEPS];
    float sum = 0.0f;
    float squares = 0.0f;
#pragma unroll
    for (int step = 0, at = threadIdx.x; step < STEPS; ++step, at += THREADS) {
        values[step] = 0.0f;
        if (at >= WIDTH) continue;
        values[step] = args.residual[first + at] + (args.products[first + at] + args.bias[at]);
        args.residual[first + at] = values[step];
        sum += values[step];
    }
    const float mean = block_sum(sum) * (1.0f / WIDTH);
#pragma unroll
    for (int step = 0, at = threadIdx.x; step < STEPS; ++step, at += THREADS) {
        if (at < WIDTH) {
            values[step] -= mean;
            squares = fmaf(values[step], values[step], squares);
        }
    }
    const float factor = rsqrtf(block_sum(squares) * (1.0f / WIDTH) + EPSILON);
#pragma unroll
    for (int step = 0, at = threadIdx.x; step < STEPS; ++step, at += THREADS) {
        if (at >= WIDTH) continue;
        args.normed[first + at] =
            float_to_half(fmaf(values[step] * factor, args.norm_weight[at], args.norm_bias[at]));
    }
}

struct SHARED_WITH_HOST BiasArgs {
    u64* stamp;
    float* products;  // [row][width]
    const float* bias;
    u16* activated;  // [row][width] in f16
    u32 width;       // must be even
};

// Adds the bias, applies `activation`, and writes `activated`. Grid: rows.
template <typename Activation> DEVICE void activate_row(const BiasArgs& args, Activation activation) {
    await_predecessor(args.stamp);
    const u64 first = u64(blockIdx.x) * args.width;
    for (u32 at = 2 * threadIdx.x; at < args.width; at += 2 * THREADS) {
        const float2 pair = *reinterpret_cast<const float2*>(args.products + first + at);
        *reinterpret_cast<u32*>(args.activated + first + at) =
            pack_halves(activation(pair.x + args.bias[at]), activation(pair.y + args.bias[at + 1]));
    }
}

// GELU in its tanh approximation. Grid: rows.
KERNEL(gelu_tanh, THREADS, 1, BiasArgs) {
    activate_row(args, [](float x) { return x * sigmoid(x * fmaf(0.07135482f * x, x, 1.595769f)); });
}

// GELU in its exact form. The tail of the normal distribution is formula 26.2.17 of Abramowitz and Stegun,
// which is accurate to 1e-7. Grid: rows.
KERNEL(gelu, THREADS, 1, BiasArgs) {
    activate_row(args, [](float x) {
        const float t = 1.0f / fmaf(0.2316419f, fabsf(x), 1.0f);
        const float series =
            fmaf(fmaf(fmaf(fmaf(1.3302744f, t, -1.821256f), t, 1.7814779f), t, -0.35656378f), t, 0.31938154f);
        const float tail = 0.3989423f * __expf(-0.5f * x * x) * t * series;
        return x * (x < 0.0f ? tail : 1.0f - tail);
    });
}

// Adds the bias to `products` in place. Grid: rows.
KERNEL(add_bias, THREADS, 1, BiasArgs) {
    await_predecessor(args.stamp);
    for (u32 at = threadIdx.x; at < args.width; at += THREADS)
        args.products[u64(blockIdx.x) * args.width + at] += args.bias[at];
}

struct SHARED_WITH_HOST HeadsArgs {
    u64* stamp;
    const float* products;  // [patch][3 * WIDTH]: the QKV projection, without its bias
    const float* bias;
    const float* frequencies;  // [HEAD / 4]: RoPE's radians per patch
    u16* heads;                // [queries, keys, values][head][patch][PADDED]
    u32 columns;               // the image's width in cells
};

// Adds the bias, applies 2D RoPE to the queries and keys, scales the queries, and gives each head its own
// array. Grid: patches.
KERNEL(split_heads, THREADS, 1, HeadsArgs) {
    constexpr int PAIRS = HEAD / 2;
    __shared__ float sines[PAIRS];
    __shared__ float cosines[PAIRS];
    await_predecessor(args.stamp);
    const PatchPosition place(blockIdx.x, args.columns);
    if (const u32 pair = threadIdx.x; pair < PAIRS) {
        const u32 patches = pair < PAIRS / 2 ? place.row : place.column;
        sincosf(float(patches) * args.frequencies[pair % (PAIRS / 2)], &sines[pair], &cosines[pair]);
    }
    __syncthreads();
    const float* products = args.products + u64(blockIdx.x) * 3 * WIDTH;
    for (u32 index = threadIdx.x; index < 3 * HEADS * PADDED; index += THREADS) {
        const u32 head = index / PADDED;
        const u32 at = index % PADDED;
        const auto value_at = [&](u32 i) { return products[head * HEAD + i] + args.bias[head * HEAD + i]; };
        float value = at < HEAD ? value_at(at) : 0.0f;
        if (at < HEAD && head < 2 * HEADS) {
            const float partner = at < PAIRS ? -value_at(at + PAIRS) : value_at(at - PAIRS);
            value = fmaf(value, cosines[at % PAIRS], partner * sines[at % PAIRS]);
        }
        if (head < HEADS) value *= rsqrtf(float(HEAD));
        args.heads[(u64(head) * gridDim.x + blockIdx.x) * PADDED + at] = float_to_half(value);
    }
}

struct SHARED_WITH_HOST AttendArgs {
    u64* stamp;
    const u16* heads;  // as `split_heads` has left them
    u16* out;          // [patch][WIDTH] in f16
    u32 patches;
};

// A warp has 16 queries. A tile's rows are padded so that the eight of a matrix load fall in different banks.
constexpr int QUERIES = THREADS / 2;
constexpr int KEYS = 64;
constexpr int PITCH = 2 * PADDED + 16;
constexpr int TILE_BYTES = KEYS * PITCH;

// Flash attention without a mask. The next tile of keys and values is copied to shared memory while this one
// is multiplied. Grid: (patches / QUERIES, HEADS).
KERNEL(attend_patches, THREADS, 2, AttendArgs) {
    await_predecessor(args.stamp);
    const u32 lane = lane_id();
    const u32 within = lane % 4;
    const u32 last = args.patches - 1;
    const u32 own_query = blockIdx.x * QUERIES + 16 * warp_id() + lane / 4;
    // Patches past the end repeat the last one.
    const auto head_of = [&](u32 part, u32 patch) {
        return args.heads + (u64(part * HEADS + blockIdx.y) * args.patches + min(patch, last)) * PADDED;
    };
    const auto tiles_of = [&](u32 first) { return dynamic_shared() + first / KEYS % 2 * 2 * TILE_BYTES; };
    const auto fetch = [&](u32 first) {
        for (u32 index = threadIdx.x; index < 2 * KEYS * PADDED / 8; index += THREADS) {
            const u32 row = index / (PADDED / 8);
            const u32 octet = index % (PADDED / 8);
            copy_async16(tiles_of(first) + row * PITCH + 16 * octet,
                         head_of(1 + row / KEYS, first + row % KEYS) + 8 * octet);
        }
        copy_async_commit();
    };
    fetch(0);

    u32 queries[HEAD_STEPS][4];
#pragma unroll
    for (int i = 0; i < 4 * HEAD_STEPS; ++i) {
        const u32* words = reinterpret_cast<const u32*>(head_of(0, own_query + 8 * (i % 2)));
        queries[i / 4][i % 4] = words[4 * (i / 2) + within];
    }

    float largest[2] = {minus_infinity(), minus_infinity()};
    float total[2] = {};
    float sums[2 * HEAD_STEPS][4] = {};
    for (u32 first = 0; first <= last; first += KEYS) {
        copy_async_wait<0>();
        __syncthreads();
        if (first + KEYS <= last) fetch(first + KEYS);
        const u8* keys = tiles_of(first) + (lane % 8 + 8 * (lane / 16)) * PITCH + 16 * (lane / 8 % 2);
        const u8* values = tiles_of(first) + TILE_BYTES + lane % 16 * PITCH + 16 * (lane / 16);

        float scores[KEYS / 8][4] = {};
        u32 b[4];
#pragma unroll
        for (int i = 0; i < HEAD_STEPS * KEYS / 16; ++i) {
            const int step = i / (KEYS / 16);
            const int group = i % (KEYS / 16);
            load_matrices(b, keys + 16 * group * PITCH + 32 * step);
            mma_f16(scores[2 * group], queries[step], {b[0], b[1]});
            mma_f16(scores[2 * group + 1], queries[step], {b[2], b[3]});
        }
        if (first + KEYS > args.patches) {
#pragma unroll
            for (int i = 0; i < KEYS / 2; ++i) {
                if (first + 8 * (i / 4) + 2 * within + i % 2 > last) scores[i / 4][i % 4] = minus_infinity();
            }
        }
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            float top = largest[h];
#pragma unroll
            for (int i = 0; i < KEYS / 4; ++i) top = fmaxf(top, scores[i / 2][2 * h + i % 2]);
            top = fmaxf(top, __shfl_xor_sync(FULL_WARP, top, 1));
            top = fmaxf(top, __shfl_xor_sync(FULL_WARP, top, 2));
            const float rescale = __expf(largest[h] - top);
            largest[h] = top;
            total[h] *= rescale;
#pragma unroll
            for (int i = 0; i < 4 * HEAD_STEPS; ++i) sums[i / 2][2 * h + i % 2] *= rescale;
#pragma unroll
            for (int i = 0; i < KEYS / 4; ++i) {
                float& score = scores[i / 2][2 * h + i % 2];
                score = __expf(score - top);
                total[h] += score;
            }
        }
#pragma unroll
        for (int group = 0; group < KEYS / 16; ++group) {
            const float* low = scores[2 * group];
            const float* high = scores[2 * group + 1];
            const u32 weights[4] = {pack_halves(low[0], low[1]), pack_halves(low[2], low[3]),
                                    pack_halves(high[0], high[1]), pack_halves(high[2], high[3])};
#pragma unroll
            for (int step = 0; step < HEAD_STEPS; ++step) {
                load_matrices_transposed(b, values + 16 * group * PITCH + 32 * step);
                mma_f16(sums[2 * step], weights, {b[0], b[1]});
                mma_f16(sums[2 * step + 1], weights, {b[2], b[3]});
            }
        }
    }

#pragma unroll
    for (int h = 0; h < 2; ++h) {
        const float factor = 1.0f / lanes_sum<4>(total[h]);
        u16* out = args.out + u64(own_query + 8 * h) * WIDTH + blockIdx.y * HEAD;
#pragma unroll
        for (int i = 0; i < 2 * HEAD_STEPS; ++i) {
            if (own_query + 8 * h > last || 8 * i + 2 * within >= HEAD) continue;
            *reinterpret_cast<u32*>(out + 8 * i + 2 * within) =
                pack_halves(sums[i][2 * h] * factor, sums[i][2 * h + 1] * factor);
        }
    }
}
