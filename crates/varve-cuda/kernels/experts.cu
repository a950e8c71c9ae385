// Experts on a few rows each, in the arithmetic of varve-quant's exact.rs.
//
// A job's weights may lie in host memory. The blocks then pull them over the link as they would from VRAM,
// and write what they staged into the job's cache slot: a miss needs no copy kernel and overlaps the hits.
//
// HIDDEN, WIDTH, SHARED_WIDTH; GATE_FORMAT, UP_FORMAT, DOWN_FORMAT, SHARED_FORMAT; UP_OFFSET, DOWN_OFFSET;
// GATE_THREADS, DOWN_THREADS; GATE_ROWS, DOWN_ROWS, SHARED_ROWS: rows of a block.
#include "mailbox.cuh"
#include "tile.cuh"

// Groups that a thread takes of a row of down, which is short.
constexpr DEVICE int down_segment(Format f) { return larger(block_values(f) / 32, 4); }

// A block's rows of one matrix.
template <Format F, int ALL_ROWS, int COLUMNS, int ROWS, int SEGMENT_GROUPS> struct ExpertRows {
    using Staged = Tile<F, COLUMNS, ROWS, SEGMENT_GROUPS>;
    const u8* matrix;
    u32 first, rows;
    Staged tile;

    DEVICE ExpertRows(const u8* matrix, u32 index, bool over_link)
        : matrix(matrix), first(index * ROWS), rows(min(ALL_ROWS - first, u32(ROWS))), tile(first, rows) {
        if constexpr (!is_float(F)) tile.fetch(matrix, over_link);
    }

    DEVICE static u8* spare_room() { return is_float(F) ? dynamic_shared() : Staged::spare_room(); }

    DEVICE void write_to(u8* fill) const {
        if constexpr (is_float(F)) {
            for (u32 at = first * Staged::ROW_BYTES / 16 + threadIdx.x;
                 at < (first + rows) * Staged::ROW_BYTES / 16; at += blockDim.x) {
                reinterpret_cast<uint4*>(fill)[at] = reinterpret_cast<const uint4*>(matrix)[at];
            }
        } else {
            tile.write_to(fill);
        }
    }

    // The segments' integer sums are parallel. Then the float sum passes through them in order.
    DEVICE void multiply_quantized(const Activations& x, float* out) const {
        __shared__ float passed[ROWS];
        GroupProduct products[SEGMENT_GROUPS] = {};
        tile.for_each_group(
            [&](int i, u32 index, const Group& group) { products[i] = multiply_group<F>(group, x, index); });
#pragma unroll 1
        for (u32 turn = 0; turn < Staged::SEGMENTS; ++turn) {
            if (turn == Staged::segment()) {
                float sum = turn == 0 ? 0.0f : passed[Staged::row()];
#pragma unroll
                for (int i = 0; i < SEGMENT_GROUPS; ++i) {
                    if (Staged::has_group(i)) sum = add_product<F>(products[i], sum);
                }
                passed[Staged::row()] = sum;
                if (turn + 1 == Staged::SEGMENTS && Staged::row() < rows) out[first + Staged::row()] = sum;
            }
            __syncthreads();
        }
    }

    DEVICE void multiply_float(const float* x, float* out) const {
        for (u32 row = first + warp_id(); row < first + rows; row += blockDim.x / 32) {
            const u8* weights = matrix + row * Staged::ROW_BYTES;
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
        __syncthreads();
    }

    // Use i takes the one row of `input(i)` and writes row i of `out`.
    template <typename Input>
    DEVICE void multiply(u32 uses, Input input, float* out, u32 stride, u8* fill) const {
#pragma unroll 1
        for (u32 use = 0; use < uses; ++use) {
            const Activations x = input(use);
            Staged::await_fetch();
            if constexpr (is_float(F)) multiply_float(x.values, out + use * stride);
            else multiply_quantized(x, out + use * stride);
        }
        if (fill) write_to(fill);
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

DEVICE bool is_over_link(const ExpertArgs& args, u32 job) {
    return args.routed && job < args.routed->link_jobs;
}

template <Format F>
DEVICE void gate_or_up(const ExpertArgs& args, const ExpertJob& job, bool over_link, u32 offset, u32 column) {
    const ExpertRows<F, WIDTH, HIDDEN, GATE_ROWS, 8> rows(job.weights + offset, blockIdx.x / 2, over_link);
    const auto input = [&](u32 use) {
        const u32 row = args.rows == 1 ? 0 : args.inputs[job.first + use];
        if constexpr (is_float(F)) return Activations{args.x.values + u64(row) * args.x.stride};
        else return stage_quants<HIDDEN, GATE_THREADS>(rows.spare_room(), args.x, row);
    };
    float* out = args.products + u64(job.first) * 2 * WIDTH + column;
    rows.multiply(job.uses, input, out, 2 * WIDTH, job.fill ? job.fill + offset : nullptr);
}

// A segment's products wait in registers, twice as many with minima.
constexpr DEVICE int blocks_per_sm(int threads, Format f) { return (has_minima(f) ? 960 : 1280) / threads; }

// Grid: (2 * tiles, jobs).
KERNEL(experts_gate_up, GATE_THREADS, blocks_per_sm(GATE_THREADS, GATE_FORMAT), ExpertArgs) {
    await_predecessor(args.stamp);
    const ExpertJob job = args.jobs[blockIdx.y];
    const bool over_link = is_over_link(args, blockIdx.y), is_up = blockIdx.x % 2;
    if (args.routed && blockIdx.y >= args.routed->jobs) return;
    if (GATE_FORMAT != UP_FORMAT && is_up) gate_or_up<UP_FORMAT>(args, job, over_link, UP_OFFSET, WIDTH);
    else gate_or_up<GATE_FORMAT>(args, job, over_link, is_up * UP_OFFSET, is_up * WIDTH);
}

// Each block makes a use's hidden values for itself, which is cheaper than another launch.
template <Format F, int COLUMNS> DEVICE Activations hidden_values(u8* room, const float* products) {
    constexpr u32 PADDED = 32 * ceil_div(COLUMNS, 32), STEPS = ceil_div(PADDED, DOWN_THREADS);
    Activations hidden = {nullptr, nullptr, nullptr, nullptr, PADDED};
    if (is_float(F)) hidden.values = reinterpret_cast<float*>(room);
    else
        hidden.quants = reinterpret_cast<i8*>(room),
        hidden.scales = reinterpret_cast<GroupScale*>(room + PADDED);
    float gates[STEPS], ups[STEPS];
#pragma unroll
    for (u32 step = 0, at = threadIdx.x; step < STEPS; ++step, at += DOWN_THREADS) {
        gates[step] = at < COLUMNS ? products[at] : 0.0f,
        ups[step] = at < COLUMNS ? products[COLUMNS + at] : 0.0f;
    }
#pragma unroll
    for (u32 step = 0, at = threadIdx.x; step < STEPS; ++step, at += DOWN_THREADS) {
        if (PADDED % DOWN_THREADS == 0 || at < PADDED) hidden.store(0, at, silu(gates[step]) * ups[step]);
    }
    return hidden;
}

// The shared expert's input is older than the predecessor, so it does not wait.
DEVICE void shared_down(const ExpertArgs& args, u32 row) {
    if (!args.shared_down || blockIdx.x * SHARED_ROWS >= HIDDEN) return;
    const ExpertRows<SHARED_FORMAT, HIDDEN, SHARED_WIDTH, SHARED_ROWS, down_segment(SHARED_FORMAT)> rows(
        args.shared_down, blockIdx.x, false);
    const auto input = [&](u32) {
        return hidden_values<SHARED_FORMAT, SHARED_WIDTH>(rows.spare_room(),
                                                          args.shared_products + row * args.shared_stride);
    };
    rows.multiply(1, input, args.shared_outputs + row * HIDDEN, 0, nullptr);
}

// Grid: (tiles + 1, rows + jobs): the shared expert for each generated row, then the jobs. The first row's
// last block waits for the CPU.
KERNEL(experts_down, DOWN_THREADS, 1280 / DOWN_THREADS, ExpertArgs) {
    const u32 shared_jobs = args.routed ? args.rows : 0, index = blockIdx.y - shared_jobs;
    if (blockIdx.y == 0 && blockIdx.x + 1 == gridDim.x) {
        await_predecessor(args.stamp);
        if (threadIdx.x == 0 && args.routed) await_response(args.routed, args.mailbox);
        return;
    }
    if (blockIdx.y < shared_jobs) return shared_down(args, blockIdx.y);
    const ExpertJob job = args.jobs[index];
    if ((args.routed && index >= args.routed->jobs) || blockIdx.x * DOWN_ROWS >= HIDDEN) return;
    const ExpertRows<DOWN_FORMAT, HIDDEN, WIDTH, DOWN_ROWS, down_segment(DOWN_FORMAT)> rows(
        job.weights + DOWN_OFFSET, blockIdx.x, is_over_link(args, index));
    await_predecessor(args.stamp);
    const auto input = [&](u32 use) {
        return hidden_values<DOWN_FORMAT, WIDTH>(rows.spare_room(),
                                                 args.products + u64(job.first + use) * 2 * WIDTH);
    };
    rows.multiply(job.uses, input, args.outputs + u64(job.first) * HIDDEN, HIDDEN,
                  job.fill ? job.fill + DOWN_OFFSET : nullptr);
}
