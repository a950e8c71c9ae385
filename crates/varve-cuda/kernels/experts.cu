// Experts on a few rows each, in the arithmetic of varve-quant's exact.rs.
//
// A job's weights may lie in host memory. The warps then pull them over the link as they would from VRAM, and
// write what they staged into the job's cache slot: a miss needs no copy kernel and overlaps the hits.
//
// HIDDEN, WIDTH, SHARED_WIDTH; GATE_FORMAT, UP_FORMAT, DOWN_FORMAT, SHARED_FORMAT; UP_OFFSET, DOWN_OFFSET;
// GATE_LANES, DOWN_LANES, SHARED_LANES: lanes that share a row.
#include "mailbox.cuh"
#include "rows.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr int BATCH = 4;  // uses that share one unpacking

// A block's rows of one matrix.
template <Format F, int ROWS, int COLUMNS, int LANES> struct Tile {
    static constexpr u32 ROW_BYTES = row_bytes(F, COLUMNS), WARP_ROWS = 32 / LANES, GROUPS = COLUMNS / 32;
    static constexpr int STAGE_BYTES = is_float(F) ? 0 : StagedRows::room(WARP_ROWS * ROW_BYTES);
    static constexpr int SHARED_BYTES = WARPS * STAGE_BYTES + 4 * codebook_words(F);
    const u8* matrix;
    u32 first, last;

    DEVICE Tile(const u8* matrix, u32 index)
        : matrix(matrix), first((index * WARPS + warp_id()) * WARP_ROWS) {
        last = min(first + WARP_ROWS, u32(ROWS));
        if constexpr (!is_float(F)) start_staging<F>(staged(), stage(), matrix, book());
    }

    DEVICE StagedRows staged() const { return {first * ROW_BYTES, first < last ? last * ROW_BYTES : 0}; }
    DEVICE static u8* stage() { return dynamic_shared() + warp_id() * STAGE_BYTES; }
    DEVICE static u32* book() { return reinterpret_cast<u32*>(dynamic_shared() + WARPS * STAGE_BYTES); }

    DEVICE void arrive(u8* fill) const {
        if constexpr (is_float(F)) {
            for (u32 at = staged().begin / 2 + lane_id(); fill && at < staged().end / 2; at += 32) {
                reinterpret_cast<u16*>(fill)[at] = reinterpret_cast<const u16*>(matrix)[at];
            }
        } else {
            finish_staging<F>();
            if (fill) staged().write_to(fill, stage());
        }
    }

    // The sum passes from lane to lane, which keeps the order of the specification.
    template <int USES> DEVICE void multiply_quantized(const Activations& x, const u32 (&inputs)[BATCH],
                                                       u32 uses, float* out, u32 stride) const {
        const u32 own = first + lane_id() / LANES, lane = lane_id() % LANES;
        const u8* row = staged().first_row(stage()) + (min(own, last - 1) - first) * ROW_BYTES;
        float sums[USES] = {};
#pragma unroll(USES == 1 ? 5 : 1)
        for (u32 step = 0; step < ceil_div(GROUPS, LANES); ++step) {
            const u32 index = min(step * LANES + lane, GROUPS - 1);
            const Group group = unpack_group<F>(row, index, book());
#pragma unroll
            for (u32 use = 0; use < USES; ++use) {
                if (use > 0 && use >= uses) break;
                const GroupProduct product = multiply_group<F>(group, x, inputs[use], index);
#pragma unroll
                for (u32 turn = 0; turn < LANES; ++turn) {
                    if (GROUPS % LANES != 0 && step * LANES + turn >= GROUPS) break;
                    const float sum = add_product<F>(product, sums[use]);
                    sums[use] = LANES == 1 ? sum : __shfl_sync(FULL_WARP, sum, turn, LANES);
                }
            }
        }
#pragma unroll
        for (u32 use = 0; use < USES; ++use) {
            if (lane == 0 && own < last && use < uses) out[use * stride + own] = sums[use];
        }
    }

    DEVICE void multiply_float(const float* x, float* out) const {
        for (u32 row = first; row < last; ++row) {
            const u8* weights = matrix + row * ROW_BYTES;
            float sum = 0.0f;
#pragma unroll 8
            for (u32 at = lane_id(); at < COLUMNS; at += 32) {
                const u32 bits = F == F32 ? reinterpret_cast<const u32*>(weights)[at]
                                          : reinterpret_cast<const u16*>(weights)[at];
                sum =
                    fmaf(F == F16 ? half_to_float(u16(bits)) : __uint_as_float(F == BF16 ? bits << 16 : bits),
                         x[at], sum);
            }
            sum = warp_sum(sum);
            if (lane_id() == 0) out[row] = sum;
        }
    }

    // Up to BATCH uses: use i reads row `inputs[i]` of x and writes row i of `out`.
    DEVICE void multiply(const Activations& x, const u32 (&inputs)[BATCH], u32 uses, float* out,
                         u32 stride) const {
        if (first >= last) return;
        if constexpr (is_float(F)) {
#pragma unroll
            for (u32 use = 0; use < BATCH; ++use) {
                if (use < uses) multiply_float(x.values + u64(inputs[use]) * x.stride, out + use * stride);
            }
        } else if (uses == 1) {
            multiply_quantized<1>(x, inputs, uses, out, stride);
        } else {
            multiply_quantized<BATCH>(x, inputs, uses, out, stride);
        }
    }
};

struct ExpertArgs {
    u64* stamp;
    const ExpertJob* jobs;
    const u32* inputs;
    Routed* routed;  // null for a prompt, whose grid has no idle jobs
    MailboxHeader* mailbox;
    float* products;  // [output row][gate, up][WIDTH]
    float* outputs;
    const u8* shared_down;  // null if there is none, or if it is done elsewhere
    const float* shared_products;
    float* shared_outputs;
    Activations x;
    u32 shared_stride;
    u32 rows;
};

template <Format F>
DEVICE void gate_or_up(const ExpertArgs& args, const ExpertJob& job, u32 offset, u32 column) {
    const Tile<F, WIDTH, HIDDEN, GATE_LANES> tile(job.weights + offset, blockIdx.x / 2);
    for (u32 done = 0; done < job.uses; done += BATCH) {
        u32 inputs[BATCH];
#pragma unroll
        for (u32 use = 0; use < BATCH; ++use)
            inputs[use] = args.inputs[job.first + min(done + use, job.uses - 1)];
        if (done == 0) tile.arrive(job.fill ? job.fill + offset : nullptr);
        float* out = args.products + u64(job.first + done) * 2 * WIDTH + column;
        tile.multiply(args.x, inputs, min(job.uses - done, u32(BATCH)), out, 2 * WIDTH);
    }
}

// Grid: (2 * tiles, jobs).
KERNEL(experts_gate_up, THREADS, 4, ExpertArgs) {
    await_predecessor(args.stamp);
    const ExpertJob job = args.jobs[blockIdx.y];
    if (args.routed && blockIdx.y >= args.routed->jobs) return;
    if (blockIdx.x % 2 == 0) gate_or_up<GATE_FORMAT>(args, job, 0, 0);
    else gate_or_up<UP_FORMAT>(args, job, UP_OFFSET, WIDTH);
}

// Each block makes the hidden values for itself, which is cheaper than another launch.
template <Format F, int COLUMNS, int LANES, typename AwaitProducts>
DEVICE void down(const u8* matrix, u8* fill, const float* products, u32 stride, u32 uses, float* out,
                 AwaitProducts await_products) {
    using DownTile = Tile<F, HIDDEN, COLUMNS, LANES>;
    constexpr u32 GROUPS = ceil_div(COLUMNS, 32), PADDED = 32 * GROUPS;
    if (blockIdx.x * (THREADS / LANES) >= HIDDEN) return;
    const DownTile tile(matrix, blockIdx.x);
    u8* room = dynamic_shared() + DownTile::SHARED_BYTES;
    Activations hidden = {nullptr, nullptr, nullptr, nullptr, PADDED};
    if (is_float(F)) hidden.values = reinterpret_cast<float*>(room);
    else
        hidden.quants = reinterpret_cast<i8*>(room),
        hidden.scales = reinterpret_cast<GroupScale*>(room + BATCH * PADDED);
    await_products();

    for (u32 done = 0; done < uses; done += BATCH) {
        const u32 batch = min(uses - done, u32(BATCH));
        if (done > 0) __syncthreads();
        for (u32 use = 0; use < batch; ++use) {
            constexpr u32 STEPS = ceil_div(PADDED, THREADS);
            const float* gate = products + u64(done + use) * stride;
            float values[STEPS];
#pragma unroll
            for (u32 step = 0, at = threadIdx.x; step < STEPS; ++step, at += THREADS) {
                values[step] = at < COLUMNS ? silu(gate[at]) * gate[COLUMNS + at] : 0.0f;
            }
#pragma unroll
            for (u32 step = 0, at = threadIdx.x; step < STEPS; ++step, at += THREADS) {
                if (at < PADDED) hidden.store(use, at, values[step]);
            }
        }
        __syncthreads();
        if (done == 0) tile.arrive(fill);
        tile.multiply(hidden, {0, 1, 2, 3}, batch, out + u64(done) * HIDDEN, HIDDEN);
    }
}

// Grid: (tiles + 1, 1 + jobs). The first row is the shared expert, and its last block waits for the CPU.
KERNEL(experts_down, THREADS, 4, ExpertArgs) {
    if (blockIdx.y == 0) {
        if (blockIdx.x + 1 == gridDim.x) {
            await_predecessor(args.stamp);
            if (threadIdx.x == 0 && args.routed) await_response(args.routed, args.mailbox);
        } else if (args.shared_down) {
            down<SHARED_FORMAT, SHARED_WIDTH, SHARED_LANES>(args.shared_down, nullptr, args.shared_products,
                                                            args.shared_stride, args.rows,
                                                            args.shared_outputs, [] {});
        }
        return;
    }
    const ExpertJob job = args.jobs[blockIdx.y - 1];
    if (args.routed && blockIdx.y > args.routed->jobs) return;
    down<DOWN_FORMAT, WIDTH, DOWN_LANES>(
        job.weights + DOWN_OFFSET, job.fill ? job.fill + DOWN_OFFSET : nullptr,
        args.products + u64(job.first) * 2 * WIDTH, 2 * WIDTH, job.uses,
        args.outputs + u64(job.first) * HIDDEN, [&] { await_predecessor(args.stamp); });
}
