// Dense matrix-vector products for decode: several matrices times the same few tokens, in one launch.
//
// Constants:
//   COLUMNS: the width of the input.
//   FORMATS: `X(F)` for each weight format F that occurs.
//   IS_AFFINE: whether any of the matrices has a scale or a bias.
//   THREADS: the block size.
//   QUANTIZED_ROWS, FLOAT_ROWS: the weight rows of one thread block, for each kind of format.
//   HAS_TOKEN_TILES: whether a step may have more than TOKENS tokens.
//   TOKENS: the tokens that one thread block multiplies.
//   SEGMENT_WARPS: 0 to multiply quantized weights with `dp4a`, which is best for a few tokens. Otherwise
//       they are multiplied on tensor cores by this many warps; QUANTIZED_ROWS is then 32, and TOKENS 16.
//
// Neither of the last two changes the result. A quantized row is always summed in segments of 256 columns,
// each as varve-quant's exact.rs sums a row, and the segments are then added in order.
#include "octets.cuh"
#include "skinny.cuh"
#include "tile.cuh"

SHARED_WITH_HOST constexpr int MAX_PARTS = 6;

// One matrix of a launch.
struct SHARED_WITH_HOST MatrixPart {
    const u8* weights;
    Affine affine;
    Output output;
    u32 format;  // a `Format`
    u32 rows;
    u32 first_tile;  // the tiles of rows that the parts before it have
};

struct SHARED_WITH_HOST ProjectArgs {
    u64* stamp;
    MatrixPart parts[MAX_PARTS];
    Activations x;
    u32 part_count;
    u32 tokens;
};

// What one thread block computes: some rows of a matrix, for up to TOKENS tokens.
struct Share {
    const MatrixPart& part;
    u32 row_tile;
    u32 first_token;
    u32 tokens;

    DEVICE void put(u32 token, u32 row, float value) const {
        if (token >= tokens || row >= part.rows) return;
        part.output.put(first_token + token, row, part.rows,
                        IS_AFFINE ? part.affine.apply(row, value) : value);
    }
};

// The partial sums of the kernels that do not use tensor cores.
constexpr int MAX_PARTIALS = larger(SEGMENT_WARPS > 0 ? 0 : THREADS, THREADS / 32 * FLOAT_ROWS);
using Partials = float[TOKENS][MAX_PARTIALS];

// Adds up the TERMS partial sums of each row and token, and writes the results.
template <int ROWS, int TERMS> DEVICE void finish(const Share& share, const Partials& partials) {
    __syncthreads();
    for (u32 item = threadIdx.x; item < TOKENS * ROWS; item += THREADS) {
        const u32 token = item / ROWS;
        const u32 row = item % ROWS;
        float sum = 0.0f;
#pragma unroll
        for (int term = 0; term < TERMS; ++term) sum += partials[token][term * ROWS + row];
        share.put(token, share.row_tile * ROWS + row, sum);
    }
}

template <Format F>
DEVICE void project_with_dp4a(const ProjectArgs& args, const Share& share, Partials& partials) {
    using Rows = Tile<F, COLUMNS, QUANTIZED_ROWS, 8, THREADS>;
    const u32 first_row = share.row_tile * QUANTIZED_ROWS;
    const Rows tile(first_row, share.part.rows - first_row);
    const SharedQuants<COLUMNS, TOKENS, 8, 16> x = {Rows::free_shared()};
    tile.fetch(share.part.weights, false);
    await_predecessor(args.stamp);

    // `x` is padded to whole batches of TOKENS. The padding holds garbage, and its results are dropped.
    x.template fetch<THREADS>(args.x, [&](u32 token) { return share.first_token + token; });
    Rows::await_fetch();
    float sums[TOKENS] = {};
    tile.for_each_group([&](int i, const Group& group) {
#pragma unroll
        for (int t = 0; t < TOKENS; ++t) {
            const GroupScale scale = x.scale(t, Rows::segment(), i);
            const GroupSums product = multiply_group<F>(group, x.quants(t, Rows::segment(), i), scale);
            sums[t] = add_product<F>(product, group.d * scale.dx, group.dmin * scale.dx, sums[t]);
        }
    });
#pragma unroll
    for (int t = 0; t < TOKENS; ++t) partials[t][threadIdx.x] = sums[t];
    finish<QUANTIZED_ROWS, Rows::SEGMENTS>(share, partials);
}

template <Format F> DEVICE void project_on_tensor_cores(const ProjectArgs& args, const Share& share) {
    constexpr int ROW_BYTES = row_bytes(F, COLUMNS);
    constexpr int ALIGN = alignment_of(ROW_BYTES | row_bytes(F, 256));
    constexpr int WARPS = larger(SEGMENT_WARPS, 1);
    using Product = SkinnyProduct<F, true, ALIGN, 1, WARPS, THREADS>;
    const u32 first_row = share.row_tile * 32;
    const u8* matrix = share.part.weights + u64(first_row) * ROW_BYTES;
    const auto row_offset = [&](u32 row) { return min(row, share.part.rows - 1 - first_row) * ROW_BYTES; };
    const auto await_input = [&] {
        // Only the first segments fit in shared memory, so the others wait in L2.
        for (u32 at = WARPS * Product::SEGMENT_BYTES + warp_id() * 128; at < ROW_BYTES; at += THREADS * 4)
            prefetch_l2(matrix + row_offset(lane_id()) + at);
        await_predecessor(args.stamp);
    };

    // After each step, a warp leaves its segment's sums where its codes were, as [token][SUM_PITCH].
    constexpr int SUM_PITCH = 36;
    const auto sums_of = [](u32 warp) {
        return reinterpret_cast<float*>(Product::shared().warps[warp].codes);
    };
    typename Product::Sums sums = {};
    // A thread adds up the row `lane_id()` for these tokens.
    constexpr int OWN_TOKENS = ceil_div(TOKENS, THREADS / 32);
    const auto own_token = [](int i) { return i * (THREADS / 32) + warp_id(); };
    float totals[OWN_TOKENS] = {};
    const auto add_segments = [&](u32 segments) {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < TOKENS; ++i) {
            float& sum = sums[i / 8][i / 4 % 2][i % 4];
            const u32 token = i / 8 * 8 + lane_id() % 4 * 2 + i % 2;
            const u32 row = i / 2 % 4 * 8 + lane_id() / 4;
            if (warp_id() < segments) sums_of(warp_id())[token * SUM_PITCH + row] = sum;
            sum = 0.0f;
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < OWN_TOKENS * WARPS; ++i) {
            const u32 token = own_token(i / WARPS);
            if (token < TOKENS && i % WARPS < segments)
                totals[i / WARPS] += sums_of(i % WARPS)[token * SUM_PITCH + lane_id()];
        }
    };
    const auto input_of = [&](u32 token) { return share.first_token + token; };
    Product::run(sums, matrix, row_offset, args.x, input_of, share.tokens, 0, COLUMNS / 32, await_input,
                 add_segments);
#pragma unroll
    for (int i = 0; i < OWN_TOKENS; ++i) share.put(own_token(i), first_row + lane_id(), totals[i]);
}

// The threads divide the columns among them, and load their weights into registers before the input is ready.
template <Format F>
DEVICE void project_float(const ProjectArgs& args, const Share& share, Partials& partials) {
    const MatrixPart& part = share.part;
    constexpr u32 OCTETS = COLUMNS / 8;
    constexpr u32 STEPS = ceil_div(OCTETS, THREADS);
    constexpr u32 BATCH = TOKENS < 2 ? 1 : 2;
    constexpr u32 SUMS = BATCH * FLOAT_ROWS;
    const u32 first_row = share.row_tile * FLOAT_ROWS;
    Octet<F> weights[STEPS][FLOAT_ROWS];
#pragma unroll
    for (u32 i = 0; i < STEPS * FLOAT_ROWS; ++i) {
        const u8* row =
            part.weights + u64(min(first_row + i % FLOAT_ROWS, part.rows - 1)) * row_bytes(F, COLUMNS);
        weights[i / FLOAT_ROWS][i % FLOAT_ROWS].load(row,
                                                     min(i / FLOAT_ROWS * THREADS + threadIdx.x, OCTETS - 1));
    }
    await_predecessor(args.stamp);

#pragma unroll 1
    for (u32 done = 0; done < (TOKENS <= 2 ? TOKENS : share.tokens); done += BATCH) {
        float sums[SUMS] = {};
#pragma unroll
        for (u32 step = 0, octet = threadIdx.x; step < STEPS; ++step, octet += THREADS) {
            if (OCTETS % THREADS != 0 && octet >= OCTETS) break;
#pragma unroll
            for (u32 row = 0; row < FLOAT_ROWS; ++row) weights[step][row].keep_packed();
#pragma unroll
            for (u32 t = 0; t < BATCH; ++t) {
                const EightFloats x = EightFloats::at(
                    args.x.values + (share.first_token + done + t) * args.x.stride + 8 * octet);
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
    finish<FLOAT_ROWS, THREADS / 32>(share, partials);
}

template <Format F>
DEVICE void project_part(const ProjectArgs& args, const Share& share, Partials& partials) {
    if constexpr (is_float(F)) project_float<F>(args, share, partials);
    else if constexpr (SEGMENT_WARPS > 0) project_on_tensor_cores<F>(args, share);
    else project_with_dp4a<F>(args, share, partials);
}

constexpr int RESIDENT_THREADS = SEGMENT_WARPS > 0 ? 480 : TOKENS == 1 ? 1280 : 800;

// Grid: (tiles of TOKENS tokens, tiles of rows of each part, one part after the other), flattened. Blocks
// that read the same weights are neighbours, so that the weights come from VRAM once.
KERNEL(project, THREADS, larger(RESIDENT_THREADS / THREADS, 1), ProjectArgs) {
    __shared__ Partials partials;
    const u32 token_tiles = HAS_TOKEN_TILES ? ceil_div(args.tokens, TOKENS) : 1;
    const u32 row_tile = blockIdx.x / token_tiles;
    const u32 first_token = blockIdx.x % token_tiles * TOKENS;
    u32 index = 0;
    while (index + 1 < args.part_count && row_tile >= args.parts[index + 1].first_tile) ++index;
    const MatrixPart& part = args.parts[index];
    const Share share = {part, row_tile - part.first_tile, first_token,
                         min(args.tokens - first_token, u32(TOKENS))};
#define X(F) \
    if (part.format == F) return project_part<F>(args, share, partials);
    FORMATS
}
