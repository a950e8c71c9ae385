// Dense matrix-vector products for decode: several matrices times the same few tokens, in one launch.
//
// Constants:
//   COLUMNS: the width of the input.
//   FORMATS: `X(F)` for each weight format F that occurs.
//   IS_AFFINE: whether any of the matrices has a scale or a bias.
//   THREADS: the block size.
//   QUANTIZED_ROWS: the quantized weight rows of one thread block.
//   HAS_TOKEN_TILES: whether a step may have more than TOKENS tokens.
//   TOKENS: the tokens that one thread block multiplies.
//   ON_TENSOR_CORES: whether quantized weights are multiplied there, or with `dp4a`, which is best for a few
//       tokens. If so, QUANTIZED_ROWS is 32, and TOKENS 16 or 32.
//   FLOAT_TOKENS: the tokens that a block of float weights multiplies, which divide TOKENS.
//   SEGMENT_WARPS: the warps that share a quantized row on tensor cores.
//
// Neither the tokens of a block nor ON_TENSOR_CORES change the result. A quantized row is always summed in
// segments of 256 columns. Every SEGMENT_WARPS-th segment is then added in order, and at last those sums.
#include "float_product.cuh"
#include "iq4_terms.cuh"
#include "segment.cuh"
#include "tile.cuh"

// The float weight rows of one thread block.
SHARED_WITH_HOST constexpr int FLOAT_ROWS = 8;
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

constexpr int GROUPS = COLUMNS / 32;

template <Format F> DEVICE void project_with_dp4a(const ProjectArgs& args, const Share& share) {
    using Rows = Tile<F, COLUMNS, QUANTIZED_ROWS, SEGMENT_GROUPS, THREADS>;
    using Scales = GroupScales<F, false>;
    const u32 first_row = share.row_tile * QUANTIZED_ROWS;
    const Rows tile(first_row, share.part.rows - first_row);
    const SharedQuants<COLUMNS, TOKENS, SEGMENT_GROUPS, 16> x = {Rows::free_shared()};
    tile.fetch(share.part.weights, false);
    await_predecessor(args.stamp);

    // `x` is padded to whole batches of TOKENS. The padding holds garbage, and its results are dropped.
    x.template fetch<THREADS>(args.x, [&](u32 token) { return share.first_token + token; });
    Rows::await_fetch();
    constexpr bool HAS_TERMS = F == IQ4_XS && TOKENS <= 2;
    if constexpr (HAS_TERMS) {
        for (u32 at = threadIdx.x; at < TOKENS * GROUPS; at += THREADS)
            Iq4Terms::reorder(x.quants(at / GROUPS, at % GROUPS / SEGMENT_GROUPS, at % SEGMENT_GROUPS));
        __syncthreads();
    }
    float sums[TOKENS] = {};
    tile.for_each_group([&](int i, const Group& group) {
        float factors[FACTORS];
        const auto put = [&](int plane, float value) { factors[plane] = value; };
        Scales::of_weights(group, put);
#pragma unroll
        for (int t = 0; t < TOKENS; ++t) {
            i32 parts[2] = {};
            const uint4* quants = x.quants(t, Rows::segment(), i);
            if constexpr (HAS_TERMS)
                parts[0] = Iq4Terms(tile.own_bytes(), i, Rows::book()).multiply(quants, Scales::START);
            else multiply_parts<F>(parts, group, quants, Scales::START);
            Scales::of_token(x.scale(t, Rows::segment(), i), put);
            sums[t] = Scales::add_product(parts, [&](int plane) { return factors[plane]; }, sums[t]);
        }
    });

    // They lie after the activations, as [token][segment][row].
    float* partials = reinterpret_cast<float*>(x.scales() + TOKENS * GROUPS);
#pragma unroll
    for (int t = 0; t < TOKENS; ++t) partials[t * THREADS + threadIdx.x] = sums[t];
    __syncthreads();
    for (u32 item = threadIdx.x; item < TOKENS * QUANTIZED_ROWS; item += THREADS) {
        const u32 token = item / QUANTIZED_ROWS;
        const u32 row = item % QUANTIZED_ROWS;
        float total = 0.0f;
#pragma unroll
        for (int first = 0; first < SEGMENT_WARPS; ++first) {
            float sum = 0.0f;
#pragma unroll
            for (int segment = first; segment < Rows::SEGMENTS; segment += SEGMENT_WARPS)
                sum += partials[token * THREADS + segment * QUANTIZED_ROWS + row];
            total += sum;
        }
        share.put(token, first_row + row, total);
    }
}

// The block's tokens in eights.
constexpr int HALVES = ceil_div(TOKENS, 8);
constexpr int PAIRS = ceil_div(HALVES, 2);

// A lane's share of one group of the block's tokens, as the tensor cores take it.
struct TokenGroup {
    Operand quants[PAIRS];
    GroupScale scales[HALVES][2];

    DEVICE void load(const Activations& x, u32 first_token, u32 group) {
        const u8* first =
            reinterpret_cast<const u8*>(x.quants_by_group) + 16 * (2 * group * x.rows + first_token);
#pragma unroll
        for (int pair = 0; pair < PAIRS; ++pair) quants[pair].load_tokens(first + 256 * pair, 16 * x.rows);
        const GroupScale* own = x.scales_by_group + (group * x.rows + first_token + lane_id() % 4 * 2);
#pragma unroll
        for (int i = 0; i < 2 * HALVES; ++i) scales[i / 2][i % 2] = own[i / 2 * 8 + i % 2];
    }
};

// Each warp takes every SEGMENT_WARPS-th segment of the block's 32 rows, and waits for no other until the
// end.
template <Format F> DEVICE void project_on_tensor_cores(const ProjectArgs& args, const Share& share) {
    constexpr int ROW_BYTES = row_bytes(F, COLUMNS);
    using Segments = WarpSegments<F, false, alignment_of(ROW_BYTES | row_bytes(F, 256)), SEGMENT_WARPS>;
    using Scales = typename Segments::Scales;
    constexpr u32 STEP_GROUPS = SEGMENT_WARPS * SEGMENT_GROUPS;
    // The tokens come straight from L2, this many groups before they are needed.
    constexpr u32 AHEAD = 2;
    // At the end a warp leaves its sums in its shared memory, as [token][SUM_PITCH].
    constexpr int SUM_PITCH = 36;
    union Warp {
        typename Segments::WarpShared weights;
        float sums[TOKENS][SUM_PITCH];
    };
    Warp* warps = reinterpret_cast<Warp*>(dynamic_shared());
    u32* book = reinterpret_cast<u32*>(warps + SEGMENT_WARPS);

    const u32 warp = uniform_warp_id();
    const u32 start = warp < SEGMENT_WARPS ? warp * SEGMENT_GROUPS : GROUPS;
    Warp& own = warps[warp % SEGMENT_WARPS];
    const u32 first_row = share.row_tile * 32;
    const u8* matrix = share.part.weights + u64(first_row) * ROW_BYTES;
    const auto row_offset = [&](u32 row) { return min(row, share.part.rows - 1 - first_row) * ROW_BYTES; };
    const typename Segments::WeightLoader loader(matrix, row_offset);
    stage_codebook<F, THREADS>(book);
    loader.fetch(own.weights, start, GROUPS);
    // Only the first segments fit in shared memory, so the others wait in L2.
    for (u32 at = SEGMENT_WARPS * Segments::SEGMENT_BYTES + warp * 128; at < ROW_BYTES; at += THREADS * 4)
        prefetch_l2(matrix + row_offset(lane_id()) + at);
    await_predecessor(args.stamp);

    TokenGroup coming[AHEAD];
#pragma unroll
    for (u32 i = 0; i < AHEAD; ++i)
        coming[i].load(args.x, share.first_token, min(start + i, u32(GROUPS - 1)));
    copy_async_commit();
    copy_async_wait<0>();
    __syncthreads();
    float totals[HALVES * 8] = {};
#pragma unroll 1
    for (u32 first = start; first < GROUPS; first += STEP_GROUPS) {
        float sums[HALVES][2][4] = {};
        const auto multiply = [&](u32 group, const Operand(&rows)[2], Four(&factors)[FACTORS]) {
            TokenGroup& tokens = coming[group % AHEAD];
#pragma unroll
            for (int half = 0; half < HALVES; ++half) {
#pragma unroll
                for (int i = 0; i < 2; ++i) {
                    Scales::of_token(tokens.scales[half][i], [&](int plane, float value) {
                        factors[plane].values[half % 2 * 2 + i] = value;
                    });
                }
                Scales::add_tile(sums[half], rows, tokens.quants[half / 2], half % 2, factors);
            }
            const u32 next =
                (group + AHEAD) / SEGMENT_GROUPS * STEP_GROUPS + (group + AHEAD) % SEGMENT_GROUPS;
            tokens.load(args.x, share.first_token, min(first + next, u32(GROUPS - 1)));
        };
        Segments::for_each_group(loader, own.weights, book, first, GROUPS, multiply);
#pragma unroll
        for (int i = 0; i < HALVES * 8; ++i) totals[i] += sums[i / 8][i / 4 % 2][i % 4];
        copy_async_commit();
        copy_async_wait<0>();
        __syncwarp();
    }

#pragma unroll
    for (int i = 0; i < HALVES * 8; ++i) {
        const u32 token = i / 8 * 8 + lane_id() % 4 * 2 + i % 2;
        if (warp < SEGMENT_WARPS) own.sums[token][i / 2 % 4 * 8 + lane_id() / 4] = totals[i];
    }
    __syncthreads();
#pragma unroll 2
    for (u32 token = warp; token < share.tokens; token += THREADS / 32) {
        float total = 0.0f;
#pragma unroll
        for (int i = 0; i < SEGMENT_WARPS; ++i) total += warps[i].sums[token][lane_id()];
        share.put(token, first_row + lane_id(), total);
    }
}

// Here a tile of rows is also cut by its tokens, so that a small matrix has more blocks, with less to do in
// turn.
template <Format F> DEVICE void project_float(const ProjectArgs& args, const Share& share) {
    constexpr u32 CUTS = TOKENS / FLOAT_TOKENS;
    const u32 first_row = share.row_tile / CUTS * FLOAT_ROWS;
    const u32 first = share.row_tile % CUTS * FLOAT_TOKENS;
    if (CUTS > 1 && first >= share.tokens) return await_predecessor(args.stamp);
    const auto row_at = [&](u32 row) {
        return share.part.weights + u64(min(first_row + row, share.part.rows - 1)) * row_bytes(F, COLUMNS);
    };
    const auto token_at = [&](u32 token) {
        return args.x.values + (share.first_token + first + token) * args.x.stride;
    };
    const auto put = [&](u32 token, u32 row, float sum) { share.put(first + token, first_row + row, sum); };
    const u32 tokens = TOKENS == 1 ? 1 : min(share.tokens - first, u32(FLOAT_TOKENS));
    FloatRows<F, FLOAT_ROWS / 8, FLOAT_TOKENS, COLUMNS, THREADS / 32>::template multiply<false>(
        row_at, 0, token_at, tokens, nullptr, args.stamp, put);
}

template <Format F> DEVICE void project_part(const ProjectArgs& args, const Share& share) {
    if constexpr (is_float(F)) project_float<F>(args, share);
    else if constexpr (ON_TENSOR_CORES) project_on_tensor_cores<F>(args, share);
    else project_with_dp4a<F>(args, share);
}

constexpr int RESIDENT_THREADS = ON_TENSOR_CORES ? (HAS_MMA && TOKENS == 16 ? 480
                                                    : HAS_MMA               ? 320
                                                                            : 256)
                                 : TOKENS == 1   ? 1280
                                                 : 800;

// Grid: (tiles of TOKENS tokens, tiles of rows of each part, one part after the other), flattened. Blocks
// that read the same weights are neighbours, so that the weights come from VRAM once.
KERNEL(project, THREADS, larger(RESIDENT_THREADS / THREADS, 1), ProjectArgs) {
    const u32 token_tiles = HAS_TOKEN_TILES ? ceil_div(args.tokens, TOKENS) : 1;
    const u32 row_tile = blockIdx.x / token_tiles;
    const u32 first_token = blockIdx.x % token_tiles * TOKENS;
    u32 index = 0;
    while (index + 1 < args.part_count && row_tile >= args.parts[index + 1].first_tile) ++index;
    const MatrixPart& part = args.parts[index];
    const Share share = {part, row_tile - part.first_tile, first_token,
                         min(args.tokens - first_token, u32(TOKENS))};
#define X(F) \
    if (part.format == F) return project_part<F>(args, share);
    FORMATS
}
