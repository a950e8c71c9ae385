// The expert FFNs as matrix-vector products, for experts that have few rows. The arithmetic is that of
// varve-quant's exact.rs, so the CPU and the GPU give the same bits.
//
// A job's weights may lie in host memory. The thread blocks then read them over PCIe as they would from VRAM,
// and copy what they staged into the job's cache slot. So a miss needs no copy kernel, and overlaps the hits.
//
// Constants:
//   HIDDEN, WIDTH, SHARED_WIDTH: the model's width, and the FFN widths of a routed and of the shared expert.
//   GATE_FORMAT, UP_FORMAT, DOWN_FORMAT: the formats of a routed expert's matrices.
//   SHARED_FORMAT: the format of the shared expert's down matrix.
//   UP_OFFSET, DOWN_OFFSET: where those matrices start in an expert's weights, in bytes.
//   GATE_THREADS, DOWN_THREADS: the block sizes of the two kernels.
//   GATE_ROWS, DOWN_ROWS, SHARED_ROWS: the weight rows of one thread block.
//   DOWN_GROUPS, SHARED_GROUPS: the groups in a segment of a row; see tile.cuh.
#include "mailbox.cuh"
#include "tile.cuh"

// The rows of one expert matrix that this thread block multiplies. The constructor starts to fetch them.
template <Format F, int ALL_ROWS, int COLUMNS, int ROWS, int SEGMENT_GROUPS, int THREADS> struct ExpertRows {
    using Staged = Tile<F, COLUMNS, ROWS, SEGMENT_GROUPS, THREADS, ALL_ROWS % ROWS == 0>;
    using Quants = SharedQuants<COLUMNS, 1, SEGMENT_GROUPS, 0>;
    const u8* matrix;
    u32 first;
    u32 rows;
    Staged tile;

    DEVICE ExpertRows(const u8* matrix, u32 index, bool over_pcie)
        : matrix(matrix), first(index * ROWS), rows(min(ALL_ROWS - first, u32(ROWS))), tile(first, rows) {
        if constexpr (!is_float(F)) tile.fetch(matrix, over_pcie);
    }

    DEVICE static u8* free_shared() { return is_float(F) ? dynamic_shared() : Staged::free_shared(); }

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

    // The segments compute their integer sums in parallel. The float sum is then passed from segment to
    // segment, which keeps the order of summation that exact.rs defines.
    DEVICE void multiply_quantized(float* out) const {
        __shared__ float passed[ROWS];
        const Quants x = {free_shared()};
        const u32 segment = Staged::segment();
        GroupProduct products[SEGMENT_GROUPS] = {};
        float sum = 0.0f;
        tile.for_each_group([&](int i, const Group& group) {
            products[i] = multiply_group<F>(group, x.quants(0, segment, i), x.scale(0, segment, i));
        });
#pragma unroll
        for (u32 turn = 0; turn < Staged::SEGMENTS; ++turn) {
            if (turn == segment) {
                if (turn > 0) sum = passed[Staged::row()];
#pragma unroll
                for (int i = 0; i < SEGMENT_GROUPS; ++i) {
                    if (Staged::has_group(i)) sum = add_product<F>(products[i], sum);
                }
                passed[Staged::row()] = sum;
            }
            __syncthreads();
        }
        if (segment + 1 == Staged::SEGMENTS && Staged::row() < rows) out[first + Staged::row()] = sum;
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

    // Multiplies the rows by each of `uses` inputs, and writes result i to row i of `out`. `input(i)` puts
    // input i in the free shared memory as quants, or returns it as floats. Afterwards the weights are copied
    // to `fill`, unless that is null.
    template <typename Input>
    DEVICE void multiply(u32 uses, Input input, float* out, u32 stride, u8* fill) const {
#pragma unroll 1
        for (u32 use = 0; use < uses; ++use) {
            const float* values = input(use);
            Staged::await_fetch();
            if constexpr (is_float(F)) multiply_float(values, out + use * stride);
            else multiply_quantized(out + use * stride);
        }
        if (fill) write_to(fill);
    }
};

struct SHARED_WITH_HOST ExpertArgs {
    u64* stamp;
    const ExpertJob* jobs;
    const u32* inputs;  // for each output row, the row of `x` that it is computed from
    Routed* routed;     // null in prefill, where the grid has exactly the jobs that exist
    MailboxHeader* mailbox;
    float* products;               // [output row][gate, up][WIDTH]
    float* outputs;                // [output row][HIDDEN]
    const u8* shared_down;         // null without a shared expert, and in prefill
    const float* shared_products;  // [row][shared_stride]: the shared expert's gate, then its up
    float* shared_outputs;         // [row][HIDDEN]
    Activations x;
    u32 shared_stride;
    u32 rows;
};

// How many jobs exist. The first `pcie_jobs` of them read their weights from host memory.
struct JobCounts {
    u32 jobs;
    u32 pcie_jobs;

    DEVICE static JobCounts of(const ExpertArgs& args) {
        return args.routed ? JobCounts{args.routed->jobs, args.routed->pcie_jobs} : JobCounts{~0u, 0};
    }
};

template <Format F> DEVICE void gate_or_up(const ExpertArgs& args, const ExpertJob& job, JobCounts counts,
                                           u32 offset, u32 column) {
    using Rows = ExpertRows<F, WIDTH, HIDDEN, GATE_ROWS, 8, GATE_THREADS>;
    // This load is issued before those of the weights, so that it does not queue behind them.
    const u32 first_input = args.rows == 1 ? 0 : args.inputs[job.first];
    const Rows rows(job.weights + offset, blockIdx.x / 2, blockIdx.y < counts.pcie_jobs);
    const auto input = [&](u32 use) {
        const u32 row = use == 0 ? first_input : args.inputs[job.first + use];
        if constexpr (!is_float(F)) {
            // NVRTC 12.0 cannot parse a temporary here when the branch is discarded.
            typename Rows::Quants quants{rows.free_shared()};
            quants.template fetch<GATE_THREADS>(args.x, row);
        }
        return args.x.values + u64(row) * args.x.stride;
    };
    float* out = args.products + u64(job.first) * 2 * WIDTH + column;
    rows.multiply(job.uses, input, out, 2 * WIDTH, job.fill ? job.fill + offset : nullptr);
}

// The occupancy to compile for. A segment's products stay in registers, and formats
// with minima have twice as many.
constexpr DEVICE int blocks_per_sm(int threads, Format f) { return (has_minima(f) ? 960 : 1280) / threads; }

// Computes the gate and up products of each job.
// Grid: (2 * WIDTH / GATE_ROWS, jobs). Even blocks take a tile of the gate matrix, and
// odd blocks of the up matrix.
KERNEL(experts_gate_up, GATE_THREADS, blocks_per_sm(GATE_THREADS, GATE_FORMAT), ExpertArgs) {
    await_predecessor(args.stamp);
    const JobCounts counts = JobCounts::of(args);
    const ExpertJob job = args.jobs[blockIdx.y];
    const bool is_up = blockIdx.x % 2;
    // `|` does not short-circuit, so the two loads from L2 overlap.
    if ((blockIdx.y >= counts.jobs) | (job.uses == 0)) return;
    if (GATE_FORMAT != UP_FORMAT && is_up) gate_or_up<UP_FORMAT>(args, job, counts, UP_OFFSET, WIDTH);
    else gate_or_up<GATE_FORMAT>(args, job, counts, is_up * UP_OFFSET, is_up * WIDTH);
}

// Computes silu(gate) * up into shared memory. Every block repeats this, which is
// cheaper than another launch.
template <Format F, typename Rows, int COLUMNS> DEVICE const float* hidden_values(const float* products) {
    constexpr u32 PADDED = 32 * ceil_div(COLUMNS, 32);
    constexpr u32 STEPS = ceil_div(PADDED, DOWN_THREADS);
    u8* memory = Rows::free_shared();
    Activations hidden = {nullptr, nullptr, nullptr, nullptr, PADDED};
    if constexpr (is_float(F)) hidden.values = reinterpret_cast<float*>(memory);
    else {
        hidden.quants = reinterpret_cast<i8*>(memory);
        hidden.scales = typename Rows::Quants{memory}.scales();
    }
    float gates[STEPS];
    float ups[STEPS];
#pragma unroll
    for (u32 step = 0, at = threadIdx.x; step < STEPS; ++step, at += DOWN_THREADS) {
        gates[step] = at < COLUMNS ? products[at] : 0.0f;
        ups[step] = at < COLUMNS ? products[COLUMNS + at] : 0.0f;
    }
#pragma unroll
    for (u32 step = 0; step < STEPS; ++step) gates[step] = silu(gates[step]) * ups[step];
#pragma unroll
    for (u32 step = 0, at = threadIdx.x; step < STEPS; ++step, at += DOWN_THREADS) {
        if (PADDED % DOWN_THREADS == 0 || at < PADDED) hidden.store(0, at, gates[step]);
    }
    return hidden.values;
}

// The shared expert's input was written before the previous kernel started, so this
// does not wait for that one.
DEVICE void shared_down(const ExpertArgs& args, u32 row, u32 tile) {
    using Rows = ExpertRows<SHARED_FORMAT, HIDDEN, SHARED_WIDTH, SHARED_ROWS, SHARED_GROUPS, DOWN_THREADS>;
    const auto input = [&](u32) {
        return hidden_values<SHARED_FORMAT, Rows, SHARED_WIDTH>(args.shared_products +
                                                                row * args.shared_stride);
    };
    Rows(args.shared_down, tile, false).multiply(1, input, args.shared_outputs + row * HIDDEN, 0, nullptr);
}

DEVICE void routed_down(const ExpertArgs& args, u32 index, u32 tile) {
    using Rows = ExpertRows<DOWN_FORMAT, HIDDEN, WIDTH, DOWN_ROWS, DOWN_GROUPS, DOWN_THREADS>;
    const JobCounts counts = JobCounts::of(args);
    const ExpertJob job = args.jobs[index];
    if (index >= counts.jobs) return;
    const Rows rows(job.weights + DOWN_OFFSET, tile, index < counts.pcie_jobs);
    await_predecessor(args.stamp);
    const auto input = [&](u32 use) {
        return hidden_values<DOWN_FORMAT, Rows, WIDTH>(args.products + u64(job.first + use) * 2 * WIDTH);
    };
    rows.multiply(job.uses, input, args.outputs + u64(job.first) * HIDDEN, HIDDEN,
                  job.fill ? job.fill + DOWN_OFFSET : nullptr);
}

// Applies SwiGLU and the down projection of each job and, in decode, of the shared expert.
//
// The grid is one-dimensional. Block 0 waits until the CPU has computed its experts. Then come the shared
// expert's tiles for each row, and then the tiles of each job.
KERNEL(experts_down, DOWN_THREADS, 3, ExpertArgs) {
    constexpr u32 SHARED_TILES = ceil_div(HIDDEN, SHARED_ROWS);
    constexpr u32 TILES = ceil_div(HIDDEN, DOWN_ROWS);
    const u32 block = blockIdx.x - 1;
    const u32 shared_blocks = args.shared_down ? args.rows * SHARED_TILES : 0;
    if (blockIdx.x == 0) {
        await_predecessor(args.stamp);
        if (threadIdx.x == 0 && args.routed) await_response(args.routed, args.mailbox);
    } else if (block < shared_blocks) {
        shared_down(args, block / SHARED_TILES, block % SHARED_TILES);
    } else {
        routed_down(args, (block - shared_blocks) / TILES, (block - shared_blocks) % TILES);
    }
}
