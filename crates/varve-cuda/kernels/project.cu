// Several dense matrices times the same few rows, in one launch.
//
// COLUMNS: the input's width. ROW_LANES: lanes that share a quantised row. WARPS: per block.
// STAGE_BYTES: shared memory per warp. FORMATS: `X(F)` for each format F that occurs.
#include "octets.cuh"
#include "rows.cuh"

constexpr int MAX_PARTS = 6;

struct Part {
    const u8* weights;
    Output output;
    u32 format;
    u32 rows;
    u32 first_block;
};

struct ProjectArgs {
    u64* stamp;
    Part parts[MAX_PARTS];
    Activations x;
    u32 part_count;
    u32 tokens;
};

template <Format F, int TOKENS>
DEVICE void project_quantized(const ProjectArgs& args, const Part& part, u32* book) {
    constexpr u32 ROW_BYTES = row_bytes(F, COLUMNS), GROUPS = COLUMNS / 32, WARP_ROWS = 32 / ROW_LANES;
    const u32 block_row = (blockIdx.x - part.first_block) * WARPS * WARP_ROWS;
    const u32 first = warp_id() * WARP_ROWS, last = min(first + WARP_ROWS, part.rows - block_row);
    // Offsets count from a row whose address is aligned, since a whole matrix may pass 4 GiB.
    const u32 base_row = block_row / 128 * 128, skipped = block_row - base_row;
    const StagedRows staged = {(skipped + first) * ROW_BYTES,
                               first < last ? (skipped + last) * ROW_BYTES : 0};
    u8* stage = dynamic_shared() + warp_id() * STAGE_BYTES;
    start_staging<F>(staged, stage, part.weights + u64(base_row) * ROW_BYTES, book);
    await_predecessor(args.stamp);
    finish_staging<F>();
    if (first >= last) return;

    const u32 own = first + lane_id() / ROW_LANES, lane = lane_id() % ROW_LANES;
    const u8* row = staged.first_row(stage) + (min(own, last - 1) - first) * ROW_BYTES;
    for (u32 token = 0; token < args.tokens; token += TOKENS) {
        float sums[TOKENS] = {};
#pragma unroll(TOKENS == 1 ? 6 : 1)
        for (u32 step = 0; step < ceil_div(GROUPS, ROW_LANES); ++step) {
            const u32 index = step * ROW_LANES + lane;
            if (GROUPS % ROW_LANES != 0 && index >= GROUPS) break;
            const Group group = unpack_group<F>(row, index, book);
#pragma unroll
            for (int t = 0; t < TOKENS; ++t) {
                if (t > 0 && token + t >= args.tokens) break;
                sums[t] = add_product<F>(multiply_group<F>(group, args.x, token + t, index), sums[t]);
            }
        }
        float kept = 0.0f;
#pragma unroll
        for (int t = 0; t < TOKENS; ++t) {
            if (t > 0 && token + t >= args.tokens) break;
            const float sum = lanes_sum<ROW_LANES>(sums[t]);
            if (lane == u32(t)) kept = sum;
        }
        if (lane < TOKENS && token + lane < args.tokens && own < last) {
            part.output.put(token + lane, block_row + own, part.rows, kept);
        }
    }
}

template <Format F, int TOKENS> DEVICE void project_float(const ProjectArgs& args, const Part& part) {
    constexpr u32 ROW_BYTES = row_bytes(F, COLUMNS), OCTETS = COLUMNS / 8;
    const u32 own = (blockIdx.x - part.first_block) * WARPS + warp_id(), lane = lane_id();
    const u8* row = part.weights + u64(own) * ROW_BYTES;
    if (own < part.rows) {
        for (u32 at = lane * 128; at < ROW_BYTES; at += 32 * 128) prefetch_l2(row + at);
    }
    await_predecessor(args.stamp);
    if (own >= part.rows) return;

    constexpr u32 BATCH = F == F32 ? 3 : 5;  // loads in flight per lane
    for (u32 token = 0; token < args.tokens; token += TOKENS) {
        float sums[TOKENS] = {};
        for (u32 first = lane; first < OCTETS; first += 32 * BATCH) {
            Octet<F> weights[BATCH];
#pragma unroll
            for (u32 i = 0; i < BATCH; ++i) weights[i].load(row, min(first + 32 * i, OCTETS - 1));
#pragma unroll
            for (int t = 0; t < TOKENS; ++t) {
                if (t > 0 && token + t >= args.tokens) break;
                const float* x = args.x.values + (token + t) * args.x.stride;
#pragma unroll
                for (u32 i = 0; i < BATCH; ++i) {
                    if (OCTETS % (32 * BATCH) != 0 && first + 32 * i >= OCTETS) break;
                    sums[t] = add_products(weights[i], EightFloats::at(x + 8 * (first + 32 * i)), sums[t]);
                }
            }
        }
        float kept = 0.0f;
#pragma unroll
        for (int t = 0; t < TOKENS; ++t) {
            if (t > 0 && token + t >= args.tokens) break;
            const float sum = warp_sum(sums[t]);
            if (lane == u32(t)) kept = sum;
        }
        if (lane < TOKENS && token + lane < args.tokens) part.output.put(token + lane, own, part.rows, kept);
    }
}

template <Format F, int TOKENS>
DEVICE void project_part(const ProjectArgs& args, const Part& part, u32* book) {
    if constexpr (is_float(F)) project_float<F, TOKENS>(args, part);
    else project_quantized<F, TOKENS>(args, part, book);
}

template <int TOKENS> DEVICE void project(const ProjectArgs& args) {
    u32 index = 0;
    while (index + 1 < args.part_count && blockIdx.x >= args.parts[index + 1].first_block) ++index;
    const Part& part = args.parts[index];
    u32* book = reinterpret_cast<u32*>(dynamic_shared() + WARPS * STAGE_BYTES);
#define X(F) \
    if (part.format == F) return project_part<F, TOKENS>(args, part, book);
    FORMATS
}

// The two give equal results; the first needs fewer registers.
KERNEL(project_one, WARPS * 32, 40 / WARPS, ProjectArgs) { project<1>(args); }
KERNEL(project_many, WARPS * 32, 32 / WARPS, ProjectArgs) { project<8>(args); }
