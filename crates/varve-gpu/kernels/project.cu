// Dense matrix-vector products for decode: several matrices times the same few tokens, in one launch.
//
// Constants:
//   COLUMNS: the width of the input.
//   FORMATS: `X(F)` for each weight format F that occurs.
//   THREADS: the block size.
//   QUANTIZED_ROWS, FLOAT_ROWS: the weight rows of one thread block, for each kind of format.
//   TOKENS: the tokens that are multiplied at once. It does not change the result.
//   REPEATS: whether a step may have more tokens than TOKENS.
#include "octets.cuh"
#include "tile.cuh"

SHARED_WITH_HOST constexpr int MAX_PARTS = 6;

// One matrix of a launch.
struct SHARED_WITH_HOST MatrixPart {
    const u8* weights;
    Output output;
    u32 format;  // a `Format`
    u32 rows;
    u32 first_block;  // the first thread block that works on this matrix
};

struct SHARED_WITH_HOST ProjectArgs {
    u64* stamp;
    MatrixPart parts[MAX_PARTS];
    Activations x;
    u32 part_count;
    u32 tokens;
};

// The block's partial sums, which `finish` adds up.
constexpr int MAX_PARTIALS = larger(THREADS, THREADS / 32 * FLOAT_ROWS);
using Partials = float[TOKENS][MAX_PARTIALS];

// Adds up the TERMS partial sums of each row and token, and writes the results.
template <int ROWS, int TERMS> DEVICE void finish(const ProjectArgs& args, const MatrixPart& part,
                                                  const Partials& partials, u32 first_token) {
    __syncthreads();
    const u32 first_row = (blockIdx.x - part.first_block) * ROWS;
    for (u32 item = threadIdx.x; item < TOKENS * ROWS; item += THREADS) {
        const u32 token = item / ROWS;
        const u32 row = item % ROWS;
        float sum = 0.0f;
#pragma unroll
        for (int term = 0; term < TERMS; ++term) sum += partials[token][term * ROWS + row];
        if (first_token + token < args.tokens && first_row + row < part.rows)
            part.output.put(first_token + token, first_row + row, part.rows, sum);
    }
    if (first_token + TOKENS < args.tokens) __syncthreads();
}

// Without REPEATS this is a constant, so the loops over the tokens compile to a single pass.
DEVICE u32 token_count(const ProjectArgs& args) { return REPEATS ? args.tokens : TOKENS; }

template <Format F>
DEVICE void project_quantized(const ProjectArgs& args, const MatrixPart& part, Partials& partials) {
    using Rows = Tile<F, COLUMNS, QUANTIZED_ROWS, 8, THREADS>;
    const u32 first_row = (blockIdx.x - part.first_block) * QUANTIZED_ROWS;
    const Rows tile(first_row, part.rows - first_row);
    const SharedQuants<COLUMNS, TOKENS, 8, 16> x = {Rows::free_shared()};
    tile.fetch(part.weights, false);
    await_predecessor(args.stamp);

    for (u32 token = 0; token < token_count(args); token += TOKENS) {
        // `x` is padded to whole batches of TOKENS. The padding holds garbage, and its results are dropped.
        x.template fetch<THREADS>(args.x, token);
        Rows::await_fetch();
        float sums[TOKENS] = {};
        tile.for_each_group([&](int i, const Group& group) {
#pragma unroll
            for (int t = 0; t < TOKENS; ++t) {
                const u32 segment = Rows::segment();
                sums[t] = add_product<F>(
                    multiply_group<F>(group, x.quants(t, segment, i), x.scale(t, segment, i)), sums[t]);
            }
        });
#pragma unroll
        for (int t = 0; t < TOKENS; ++t) partials[t][threadIdx.x] = sums[t];
        finish<QUANTIZED_ROWS, Rows::SEGMENTS>(args, part, partials, token);
    }
}

// The threads divide the columns among them, and load their weights into registers before the input is ready.
template <Format F>
DEVICE void project_float(const ProjectArgs& args, const MatrixPart& part, Partials& partials) {
    constexpr u32 OCTETS = COLUMNS / 8;
    constexpr u32 STEPS = ceil_div(OCTETS, THREADS);
    constexpr u32 BATCH = TOKENS < 2 ? 1 : 2;
    constexpr u32 SUMS = BATCH * FLOAT_ROWS;
    const u32 first_row = (blockIdx.x - part.first_block) * FLOAT_ROWS;
    Octet<F> weights[STEPS][FLOAT_ROWS];
#pragma unroll
    for (u32 i = 0; i < STEPS * FLOAT_ROWS; ++i) {
        const u8* row =
            part.weights + u64(min(first_row + i % FLOAT_ROWS, part.rows - 1)) * row_bytes(F, COLUMNS);
        weights[i / FLOAT_ROWS][i % FLOAT_ROWS].load(row,
                                                     min(i / FLOAT_ROWS * THREADS + threadIdx.x, OCTETS - 1));
    }
    await_predecessor(args.stamp);

    for (u32 token = 0; token < token_count(args); token += TOKENS) {
#pragma unroll 1
        for (u32 done = 0; done < TOKENS; done += BATCH) {
            float sums[SUMS] = {};
#pragma unroll
            for (u32 step = 0, octet = threadIdx.x; step < STEPS; ++step, octet += THREADS) {
                if (OCTETS % THREADS != 0 && octet >= OCTETS) break;
#pragma unroll
                for (u32 row = 0; row < FLOAT_ROWS; ++row) weights[step][row].keep_packed();
#pragma unroll
                for (u32 t = 0; t < BATCH; ++t) {
                    const EightFloats x =
                        EightFloats::at(args.x.values + (token + done + t) * args.x.stride + 8 * octet);
#pragma unroll
                    for (u32 row = 0; row < FLOAT_ROWS; ++row)
                        sums[t * FLOAT_ROWS + row] =
                            add_products(weights[step][row], x, sums[t * FLOAT_ROWS + row]);
                }
            }
            const float sum = warp_sums(sums);
            const u32 own = lane_id() * SUMS / 32;
            if (lane_id() % (32 / SUMS) == 0)
                partials[done + own / FLOAT_ROWS][warp_id() * FLOAT_ROWS + own % FLOAT_ROWS] = sum;
        }
        finish<FLOAT_ROWS, THREADS / 32>(args, part, partials, token);
    }
}

template <Format F>
DEVICE void project_part(const ProjectArgs& args, const MatrixPart& part, Partials& partials) {
    if constexpr (is_float(F)) project_float<F>(args, part, partials);
    else project_quantized<F>(args, part, partials);
}

// Grid: the thread blocks of each part, one part after the other.
KERNEL(project, THREADS, (TOKENS == 1 ? 1280 : 800) / THREADS, ProjectArgs) {
    __shared__ Partials partials;
    u32 index = 0;
    while (index + 1 < args.part_count && blockIdx.x >= args.parts[index + 1].first_block) ++index;
    const MatrixPart& part = args.parts[index];
#define X(F) \
    if (part.format == F) return project_part<F>(args, part, partials);
    FORMATS
}
