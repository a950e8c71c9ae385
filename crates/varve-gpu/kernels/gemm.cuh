// What the GEMM kernels share. These tensor-core products serve prefill and the vision encoder. A thread
// block multiplies TILE_ROWS weight rows by up to TILE_TOKENS tokens. The tile's shape changes no result.
//
// Constants:
//   TILE_ROWS: a multiple of 32, which is what one warp takes.
//   TOKEN_WARPS: the warps that share those 32 rows.
//   TOKEN_PAIRS: how many times 16 tokens each of them takes.
//   TILES_PER_SM: the thread blocks whose registers should fit an SM that has tensor cores.
//   IS_AFFINE: whether the matrix has a scale or a bias. Its columns must then be one split.
//   BLENDED_STREAMS: 0 for a plain product. For the up projection of a hyper-connection it is the number of
//       streams. The products are then gates, and the epilogue stores the sum of sigmoid(gate) * normed
//       stream.
#pragma once
#include "activations.cuh"
#include "operand.cuh"

constexpr int ROW_WARPS = TILE_ROWS / 32;
constexpr int THREADS = TILE_ROWS * TOKEN_WARPS;
// Without tensor cores, a thread needs more registers.
constexpr int BLOCKS_PER_SM = HAS_MMA ? TILES_PER_SM : (TILES_PER_SM + 1) / 2;
constexpr int TILE_TOKENS = 16 * TOKEN_WARPS * TOKEN_PAIRS;
// The warps take turns with the tokens, 16 at a time, so they share a partly filled tile evenly. A warp's
// rows are two tensor-core tiles of 16, and each 16 tokens are a pair of tiles of 8.
constexpr int ROW_TILES = 2;
constexpr int PAIR_STRIDE = 16 * TOKEN_WARPS;
using Sums = float[TOKEN_PAIRS][2][ROW_TILES][4];

// A thread holds the sums of 4 * TOKEN_PAIRS tokens i and four weight rows j. The rows lie eight apart, and
// this is the distance of token i from the thread's first token.
constexpr DEVICE int token_of_sum(int i) { return i / 4 * PAIR_STRIDE + i / 2 % 2 * 8 + i % 2; }
DEVICE float sum_at(const Sums& sums, int i, int j) {
    return sums[i / 4][i / 2 % 2][j / 2][2 * (j % 2) + i % 2];
}

struct SHARED_WITH_HOST GemmArgs {
    u64* stamp;
    const ExpertJob* jobs;  // null for a dense matrix
    const u32* inputs;      // for each output row, the row of `x` to read; null for the same row
    const u8* weights;      // the matrix, or with jobs its offset in each job's weights
    float* out;             // [split][token][out_stride]
    Affine affine;          // of the matrix, or with jobs of all experts
    Activations x;
    u32 out_stride;
    u32 rows;  // of the weight matrix, like `columns`
    u32 columns;
    u32 tokens;
    const u16* normed;  // with BLENDED_STREAMS: the normed streams in f16, as [token][rows]
};

// The part of the product that this thread block computes.
//
// Grid: (tiles of weight rows, jobs or tiles of tokens, splits of the columns).
// Each split writes its own output.
struct GemmBlock {
    const u8* weights;
    u32 warp;
    u32 first_row;
    u32 first_token;
    u32 tokens;
    u32 first_column;
    u32 end_column;

    DEVICE GemmBlock(const GemmArgs& args) : warp(uniform_warp_id()), first_row(blockIdx.x * TILE_ROWS) {
        first_column = args.columns / gridDim.z * blockIdx.z;
        end_column = first_column + args.columns / gridDim.z;
        if (args.jobs) {
            const ExpertJob job = args.jobs[blockIdx.y];
            weights = job.weights + u64(args.weights);
            first_token = job.first;
            tokens = job.uses;
        } else {
            weights = args.weights;
            first_token = blockIdx.y * TILE_TOKENS;
            tokens = min(args.tokens - first_token, u32(TILE_TOKENS));
        }
        for (u32 at = threadIdx.x; BLENDED_STREAMS > 0 && at < 4 * tokens; at += THREADS)
            prefetch_l2(args.normed + u64(first_token + at / 4) * args.rows + weight_row(args, 8 * (at % 4)));
    }

    // Returns the weight row that a row of the tile holds. Rows past the end repeat the last one. When
    // blending, a warp holds eight columns of four streams, and a thread holds all four gates of one column.
    DEVICE u32 weight_row(const GemmArgs& args, u32 row) const {
        if constexpr (BLENDED_STREAMS == 0) {
            return min(first_row + row, args.rows - 1);
        } else {
            const u32 stream = min(first_stream(args) + row % 32 / 8, u32(BLENDED_STREAMS - 1));
            return stream * width(args) + blockIdx.x * (TILE_ROWS / 4) % width(args) + row / 32 * 8 + row % 8;
        }
    }

    DEVICE static u32 width(const GemmArgs& args) { return args.rows / larger(BLENDED_STREAMS, 1); }
    DEVICE static u32 first_stream(const GemmArgs& args) {
        return BLENDED_STREAMS <= 4 ? 0 : blockIdx.x * (TILE_ROWS / 4) / width(args) * 4;
    }

    // The activation row of a token; those past the end repeat the last one.
    DEVICE u32 input(const GemmArgs& args, u32 token) const {
        const u32 index = first_token + min(token, tokens - 1);
        return args.inputs ? args.inputs[index] : index;
    }

    DEVICE u32 warp_row() const { return warp % ROW_WARPS * 32; }
    DEVICE u32 warp_token() const { return warp / ROW_WARPS * 16; }

    // Where the lane loads its operands, in a tile of rows or of tokens in shared memory.
    DEVICE u32 rows_offset(u32 pitch) const { return warp_row() * pitch + Operand::offset_in_rows(pitch); }
    DEVICE u32 tokens_offset(u32 pitch) const {
        return warp_token() * pitch + Operand::offset_in_tokens(pitch);
    }

    // Stores the gated sum of four streams. With more than four, each four get their own HIDDEN columns of
    // the output.
    DEVICE void store_blend(const GemmArgs& args, const Sums& sums) const {
        const u32 own_token = warp_token() + 2 * (lane_id() % 4);
        const u16* normed = args.normed + u64(first_token) * args.rows;
        float* out = args.out + u64(first_token) * args.out_stride + blockIdx.x * (TILE_ROWS / 4) +
                     warp_row() / 4 + lane_id() / 4;
        // The loads of a batch of tokens overlap.
        constexpr int BATCH = TOKEN_PAIRS > 1 ? 8 : 4;
#pragma unroll
        for (int first = 0; first < TOKEN_PAIRS * 4; first += BATCH) {
            u16 values[BATCH][4];
#pragma unroll
            for (int i = 0; i < 4 * BATCH; ++i) {
                const u32 token = min(own_token + token_of_sum(first + i / 4), tokens - 1);
                values[i / 4][i % 4] =
                    normed[token * args.rows + weight_row(args, warp_row() + lane_id() / 4 + 8 * (i % 4))];
            }
#pragma unroll
            for (int i = first; i < first + BATCH; ++i) {
                float blend = 0.0f;
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    if (first_stream(args) + j < BLENDED_STREAMS)
                        blend = fmaf(sigmoid(sum_at(sums, i, j)), half_to_float(values[i - first][j]), blend);
                }
                const u32 token = own_token + token_of_sum(i);
                if (token < tokens) out[token * args.out_stride] = blend;
            }
        }
    }

    DEVICE void store(const GemmArgs& args, const Sums& sums) const {
        if (BLENDED_STREAMS > 0) return store_blend(args, sums);
        const u32 row = first_row + warp_row() + lane_id() / 4;
        const u32 own_token = warp_token() + 2 * (lane_id() % 4);
        float* own =
            args.out + u64(blockIdx.z * args.tokens + first_token + own_token) * args.out_stride + row;
        const int rows_left = args.rows - row;
        float scale = 1.0f;
        float biases[2 * ROW_TILES] = {};
        if constexpr (IS_AFFINE) {
            const Affine affine = args.affine.of(args.jobs ? args.jobs[blockIdx.y].expert : 0, args.rows);
            scale = affine.scale();
#pragma unroll
            for (int j = 0; j < 2 * ROW_TILES; ++j) biases[j] = affine.bias(min(row + 8 * j, args.rows - 1));
        }
#pragma unroll
        for (int i = 0; i < TOKEN_PAIRS * 4; ++i) {
            const int token = token_of_sum(i);
            if (own_token + token >= tokens) return;
            float* to = own + token * args.out_stride;
#pragma unroll
            for (int j = 0; j < 2 * ROW_TILES; ++j) {
                const float sum = sum_at(sums, i, j);
                if (8 * j < rows_left) to[8 * j] = IS_AFFINE ? fmaf(sum, scale, biases[j]) : sum;
            }
        }
    }
};
