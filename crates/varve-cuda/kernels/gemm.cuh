// What the tensor-core products of a prompt share: a block multiplies 128 weight rows by up to 128 tokens.
#pragma once
#include "activations.cuh"

constexpr int THREADS = 256, TILE = 128;
// A step's 128 bytes of each row, padded so that the eight rows of a matrix load fall in different banks.
constexpr int STEP_BYTES = 128, PITCH = STEP_BYTES + 16;
// A warp has 32 weight rows and every other 16 tokens, so the warps share a part-filled tile evenly.
constexpr int ROW_TILES = 2, TOKEN_PAIRS = 4;

struct GemmArgs {
    u64* stamp;
    const ExpertJob* jobs;  // null for a dense matrix
    const u32* inputs;
    const u8* weights;  // with jobs, an offset into each job's
    float* out;
    Activations x;
    u32 out_stride;
    u32 rows;
    u32 columns;
    u32 tokens;
};

// Grid: (tiles of weight rows, jobs or tiles of tokens, splits). Each split of the columns has its own
// output.
struct GemmBlock {
    const u8* weights;
    u32 warp, first_row, first_token, tokens, first_column, end_column;

    DEVICE GemmBlock(const GemmArgs& args) : warp(uniform_warp_id()), first_row(blockIdx.x * TILE) {
        first_column = args.columns / gridDim.z * blockIdx.z,
        end_column = first_column + args.columns / gridDim.z;
        if (args.jobs) {
            const ExpertJob job = args.jobs[blockIdx.y];
            weights = job.weights + u64(args.weights), first_token = job.first, tokens = job.uses;
        } else {
            weights = args.weights, first_token = blockIdx.y * TILE,
            tokens = min(args.tokens - first_token, u32(TILE));
        }
    }

    // The activation row of a token; those past the end repeat the last one.
    DEVICE u32 input(const GemmArgs& args, u32 token) const {
        const u32 index = first_token + min(token, tokens - 1);
        return args.inputs ? args.inputs[index] : index;
    }

    DEVICE u32 warp_row(int tile) const { return warp % 4 * 32 + 16 * tile; }
    DEVICE u32 warp_token(int pair) const { return (2 * pair + warp / 4) * 16; }

    // The A operand: 32 bytes of 16 rows.
    DEVICE void load_rows(u32 (&a)[4], const u8* rows, int tile, int chunk) const {
        load_matrices(a,
                      rows + (warp_row(tile) + lane_id() % 16) * PITCH + 32 * chunk + 16 * (lane_id() / 16));
    }

    // Two B operands: 32 bytes of 8 tokens each.
    DEVICE void load_tokens(u32 (&b)[4], const u8* tokens, int pair, int chunk) const {
        load_matrices(b, tokens + (warp_token(pair) + lane_id() % 8 + 8 * (lane_id() / 16)) * PITCH +
                             32 * chunk + 16 * (lane_id() / 8 % 2));
    }

    DEVICE void store(const GemmArgs& args, const float (&sums)[TOKEN_PAIRS][2][ROW_TILES][4]) const {
        const u32 row = first_row + warp_row(0) + lane_id() / 4,
                  own_token = warp_token(0) + 2 * (lane_id() % 4);
        float* own =
            args.out + u64(blockIdx.z * args.tokens + first_token + own_token) * args.out_stride + row;
        const int rows_left = args.rows - row;
#pragma unroll
        for (int i = 0; i < TOKEN_PAIRS * 4; ++i) {
            const int pair = i / 4, half = i / 2 % 2, token = 32 * pair + 8 * half + i % 2;
            if (own_token + token >= tokens) return;
            float* to = own + token * args.out_stride;
#pragma unroll
            for (int j = 0; j < 2 * ROW_TILES; ++j) {
                if (8 * j < rows_left) to[8 * j] = sums[pair][half][j / 2][2 * (j % 2) + i % 2];
            }
        }
    }
};
