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
//   IS_AFFINE: whether any of those matrices has a scale or a bias.
//   GLU_LIMIT: the `limit` of `glu`.
//   UP_OFFSET, DOWN_OFFSET: where those matrices start in an expert's weights, in bytes.
//   GATE_THREADS, DOWN_THREADS: the block sizes of the two kernels.
//   GATE_ROWS, DOWN_ROWS, SHARED_ROWS: the weight rows of one thread block.
//   DOWN_GROUPS, SHARED_GROUPS: the groups in a segment of a row; see tile.cuh.
//   BATCH_USES: the most uses that share one dequantization of the weights: 1 or 2. It does not change the
//       result.
//   IS_GLU_APART: whether a kernel between the two applies the routed experts' GLU and writes `hidden`.
#include "mailbox.cuh"
#include "q2_terms.cuh"
#include "tile.cuh"

// The rows of one expert matrix that this thread block multiplies. The constructor starts to fetch them.
template <Format F, int ALL_ROWS, int COLUMNS, int ROWS, int SEGMENT_GROUPS, int THREADS> struct ExpertRows {
    using Staged = Tile<F, COLUMNS, ROWS, SEGMENT_GROUPS, THREADS, ALL_ROWS % ROWS == 0>;
    template <int USES> using Quants = SharedQuants<COLUMNS, USES, SEGMENT_GROUPS, 0>;
    static constexpr Format FORMAT = F;
    static constexpr int VALUES = COLUMNS;
    static constexpr u32 TILE_BYTES = ROWS * Staged::ROW_BYTES;
    const u8* matrix;
    Affine affine;
    u32 first;
    u32 rows;
    Staged tile;

    DEVICE ExpertRows(const u8* matrix, Affine affine, u32 index, bool over_pcie)
        : matrix(matrix),
          affine(affine),
          first(index * ROWS),
          rows(min(ALL_ROWS - first, u32(ROWS))),
          tile(first, rows) {
        if constexpr (!is_float(F)) tile.fetch(matrix, over_pcie);
    }

    DEVICE static u8* free_shared() { return is_float(F) ? dynamic_shared() : Staged::free_shared(); }

    DEVICE float finish(u32 row, float sum) const { return IS_AFFINE ? affine.apply(row, sum) : sum; }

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

    // The integer sums of group i of the thread's segment with one input.
    template <int USES>
    DEVICE GroupSums product(const Quants<USES>& x, int use, int i, const Group& group) const {
        const uint4* quants = x.quants(use, Staged::segment(), i);
        const GroupScale scale = x.scale(use, Staged::segment(), i);
        if constexpr (F == Q2_0) return Q2Terms(tile.own_bytes(), i).multiply(quants, scale);
        else return multiply_group<F>(group, quants, scale);
    }

    // A thread that has a whole row adds up its groups as they come.
    template <int USES> DEVICE void sum_whole_row(const Quants<USES>& x, float (&sums)[USES]) const {
        tile.for_each_group([&](int i, const Group& group) {
#pragma unroll
            for (int use = 0; use < USES; ++use) {
                const float dx = x.scale(use, 0, i).dx;
                sums[use] =
                    add_product<F>(product(x, use, i, group), group.d * dx, group.dmin * dx, sums[use]);
            }
        });
        __syncthreads();
    }

    // The segments compute their integer sums in parallel. The float sum is then passed from segment to
    // segment, which keeps the order of summation that exact.rs defines. The last one gets the totals.
    template <int USES> DEVICE void sum_segments(const Quants<USES>& x, float (&sums)[USES]) const {
        float* passed = reinterpret_cast<float*>(x.scales() + USES * Staged::GROUPS) + Staged::row();
        const u32 segment = Staged::segment();
        GroupSums products[SEGMENT_GROUPS][USES] = {};
        float d[SEGMENT_GROUPS] = {};
        float dmin[SEGMENT_GROUPS] = {};
        tile.for_each_group([&](int i, const Group& group) {
#pragma unroll
            for (int use = 0; use < USES; ++use) products[i][use] = product(x, use, i, group);
            // A single use has the registers to apply its `dx` here, outside the serial part.
            const float dx = USES == 1 ? x.scale(0, segment, i).dx : 1.0f;
            d[i] = group.d * dx;
            dmin[i] = group.dmin * dx;
        });
#pragma unroll
        for (u32 turn = 0; turn < Staged::SEGMENTS; ++turn) {
            if (turn == segment) {
#pragma unroll
                for (int use = 0; use < USES; ++use) {
                    if (turn > 0) sums[use] = passed[use * ROWS];
                }
#pragma unroll
                for (int at = 0; at < SEGMENT_GROUPS * USES; ++at) {
                    const int i = at / USES;
                    const int use = at % USES;
                    if (!Staged::has_group(i)) continue;
                    const float dx = USES == 1 ? 1.0f : x.scale(use, segment, i).dx;
                    sums[use] = add_product<F>(products[i][use], d[i] * dx, dmin[i] * dx, sums[use]);
                }
#pragma unroll
                for (int use = 0; use < USES; ++use) passed[use * ROWS] = sums[use];
            }
            __syncthreads();
        }
    }

    template <int USES> DEVICE void multiply_quantized(float* out, u32 stride) const {
        const Quants<USES> x = {free_shared()};
        if constexpr (F == Q2_0) {
            constexpr u32 HALVES = 2 * Staged::GROUPS;
#pragma unroll 1
            for (u32 at = threadIdx.x; at < USES * HALVES; at += THREADS) {
                uint4& half = x.quants(at / HALVES, 0, 0)[at % HALVES];
                half = Q2Terms::reordered(half);
            }
            __syncthreads();
        }
        float sums[USES] = {};
        if constexpr (Staged::SEGMENTS == 1) sum_whole_row(x, sums);
        else sum_segments(x, sums);
        if (Staged::segment() + 1 != Staged::SEGMENTS || Staged::row() >= rows) return;
#pragma unroll
        for (int use = 0; use < USES; ++use)
            out[use * stride + first + Staged::row()] = finish(first + Staged::row(), sums[use]);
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
            if (lane_id() == 0) out[row] = finish(row, sum);
        }
        __syncthreads();
    }

    // `input.stage` puts USES inputs from `first_use` on in the free shared memory as quants. For float
    // weights USES is 1, and it returns the input as floats.
    template <int USES, typename Input>
    DEVICE void multiply_batch(u32 first_use, const Input& input, float* out, u32 stride) const {
        const float* values = input.template stage<ExpertRows, USES>(first_use);
        Staged::await_fetch();
        if constexpr (is_float(F)) multiply_float(values, out + first_use * stride);
        else multiply_quantized<USES>(out + first_use * stride, stride);
    }

    // Multiplies the rows by each of `uses` inputs, and writes result i to row i of `out`. Afterwards the
    // weights are copied to `fill`, unless that is null.
    template <typename Input>
    DEVICE void multiply(u32 uses, const Input& input, float* out, u32 stride, u8* fill) const {
        constexpr int BATCH = is_float(F) ? 1 : BATCH_USES;
#pragma unroll 1
        for (u32 use = 0; use < uses; use += BATCH) {
            if (BATCH == 1 || uses - use == 1) multiply_batch<1>(use, input, out, stride);
            else multiply_batch<BATCH>(use, input, out, stride);
        }
        if (fill) write_to(fill);
    }
};

struct SHARED_WITH_HOST ExpertArgs {
    u64* stamp;
    const ExpertJob* jobs;
    const u32* inputs;             // for each output row, the row of `x` that it is computed from
    Routed* routed;                // null in prefill, where the grid has exactly the jobs that exist
    float* products;               // [output row][gate, up][WIDTH]
    float* outputs;                // [output row][HIDDEN]
    const u8* shared_down;         // null without a shared expert, and in prefill
    const float* shared_products;  // [row][shared_stride]: the shared expert's gate, then its up
    float* shared_outputs;         // [row][HIDDEN]
    Affine gate_affine;
    Affine up_affine;
    Affine down_affine;
    Affine shared_affine;  // of `shared_down`
    Activations x;
    Activations hidden;  // with IS_GLU_APART: for each output row, the input of its down projection
    u32 shared_stride;
    u32 rows;
};

// How many jobs exist, as in `Routed`.
struct JobCounts {
    u32 jobs;
    u32 pcie_jobs;
    u32 prefetched_bytes;

    DEVICE static JobCounts of(const ExpertArgs& args) {
        if (!args.routed) return {~0u, 0, 0};
        return {args.routed->jobs, args.routed->pcie_jobs, args.routed->prefetched_bytes};
    }
};

// Where a thread block finds its tile of one of a job's matrices, and where it stores a copy.
struct TileSource {
    const u8* matrix;
    u8* fill;
    bool over_pcie;

    // The matrix starts at `offset` in the weights of job `index`, and the tile ends `tile_end` bytes into
    // it.
    DEVICE TileSource(const ExpertJob& job, u32 index, JobCounts counts, u32 offset, u32 tile_end) {
        const bool is_prefetched = index == 0 && offset + tile_end <= counts.prefetched_bytes;
        matrix = (is_prefetched ? job.fill : job.weights) + offset;
        fill = job.fill && !is_prefetched ? job.fill + offset : nullptr;
        over_pcie = index < counts.pcie_jobs && !is_prefetched;
    }
};

// The inputs of a job's gate and up products, which are rows of `x`.
struct RowInput {
    const Activations& x;
    const u32* rows;  // for each use
    u32 first_row;    // that of the first use, already loaded

    template <typename Rows, int USES> DEVICE const float* stage(u32 first_use) const {
        const u32 own_rows[2] = {first_use == 0 ? first_row : rows[first_use],
                                 USES > 1 ? rows[first_use + 1] : 0};
        const auto input_of = [&](u32 i) { return USES == 1 || i == 0 ? own_rows[0] : own_rows[1]; };
        if constexpr (!is_float(Rows::FORMAT)) {
            // NVRTC 12.0 cannot parse a temporary here when the branch is discarded.
            typename Rows::template Quants<USES> quants{Rows::free_shared()};
            quants.template fetch<GATE_THREADS>(x, input_of);
        }
        return x.values + u64(input_of(0)) * x.stride;
    }
};

template <Format F> DEVICE void gate_or_up(const ExpertArgs& args, const ExpertJob& job, JobCounts counts,
                                           u32 offset, u32 column) {
    using Rows = ExpertRows<F, WIDTH, HIDDEN, GATE_ROWS, 8, GATE_THREADS>;
    // This load is issued before those of the weights, so that it does not queue behind them.
    const RowInput input = {args.x, args.inputs + job.first, args.rows == 1 ? 0 : args.inputs[job.first]};
    const TileSource source(job, blockIdx.y, counts, offset, (blockIdx.x / 2 + 1) * Rows::TILE_BYTES);
    const Affine affine = (column == 0 ? args.gate_affine : args.up_affine).of(job.expert, WIDTH);
    const Rows rows(source.matrix, affine, blockIdx.x / 2, source.over_pcie);
    float* out = args.products + u64(job.first) * 2 * WIDTH + column;
    rows.multiply(job.uses, input, out, 2 * WIDTH, source.fill);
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

// The inputs of a job's down projection with IS_GLU_APART, which are rows of `hidden`.
struct StoredInput {
    const Activations& hidden;
    u32 first_row;

    template <typename Rows, int USES> DEVICE const float* stage(u32 first_use) const {
        typename Rows::template Quants<USES> quants{Rows::free_shared()};
        quants.template fetch<DOWN_THREADS>(hidden, [&](u32 i) { return first_row + first_use + i; });
        return nullptr;
    }
};

// The inputs of a down projection: glu(gate, up). Every block computes them anew, which in a small step is
// cheaper than another launch.
struct HiddenInput {
    const float* products;  // for each use, its gates and then its ups
    u32 stride;

    template <typename Rows, int USES> DEVICE const float* stage(u32 first_use) const {
        constexpr u32 COLUMNS = Rows::VALUES;
        constexpr u32 PADDED = 32 * ceil_div(COLUMNS, 32);
        constexpr u32 STEPS = ceil_div(PADDED, DOWN_THREADS);
        using Quants = typename Rows::template Quants<USES>;
        u8* memory = Rows::free_shared();
        float gates[USES][STEPS];
        float ups[USES][STEPS];
#pragma unroll
        for (u32 i = 0; i < USES * STEPS; ++i) {
            const float* own = products + (first_use + i / STEPS) * stride;
            const u32 at = i % STEPS * DOWN_THREADS + threadIdx.x;
            gates[i / STEPS][i % STEPS] = at < COLUMNS ? own[at] : 0.0f;
            ups[i / STEPS][i % STEPS] = at < COLUMNS ? own[COLUMNS + at] : 0.0f;
        }
#pragma unroll
        for (u32 use = 0; use < USES; ++use) {
            Activations hidden = {};
            if constexpr (is_float(Rows::FORMAT)) {
                hidden.values = reinterpret_cast<float*>(memory);
            } else {
                hidden.quants = reinterpret_cast<i8*>(memory + use * Quants::ROW_BYTES);
                hidden.scales = Quants{memory}.scales() + use * Quants::GROUPS;
            }
#pragma unroll
            for (u32 step = 0; step < STEPS; ++step)
                gates[use][step] = glu(gates[use][step], ups[use][step], GLU_LIMIT);
#pragma unroll
            for (u32 step = 0, at = threadIdx.x; step < STEPS; ++step, at += DOWN_THREADS) {
                if (PADDED % DOWN_THREADS == 0 || at < PADDED) hidden.store(0, at, gates[use][step]);
            }
        }
        return reinterpret_cast<const float*>(memory);
    }
};

// Takes up to BATCH_USES rows from `first_row` on. The shared expert's input was written before the previous
// kernel started, so this does not wait for that one.
DEVICE void shared_down(const ExpertArgs& args, u32 first_row, u32 tile) {
    using Rows = ExpertRows<SHARED_FORMAT, HIDDEN, SHARED_WIDTH, SHARED_ROWS, SHARED_GROUPS, DOWN_THREADS>;
    const HiddenInput input = {args.shared_products + first_row * args.shared_stride, args.shared_stride};
    const u32 uses = BATCH_USES == 1 ? 1 : min(args.rows - first_row, u32(BATCH_USES));
    Rows(args.shared_down, args.shared_affine, tile, false)
        .multiply(uses, input, args.shared_outputs + first_row * HIDDEN, HIDDEN, nullptr);
}

DEVICE void routed_down(const ExpertArgs& args, u32 index, u32 tile) {
    using Rows = ExpertRows<DOWN_FORMAT, HIDDEN, WIDTH, DOWN_ROWS, DOWN_GROUPS, DOWN_THREADS>;
    const JobCounts counts = JobCounts::of(args);
    const ExpertJob job = args.jobs[index];
    if (index >= counts.jobs) return;
    const TileSource source(job, index, counts, DOWN_OFFSET, (tile + 1) * Rows::TILE_BYTES);
    const Rows rows(source.matrix, args.down_affine.of(job.expert, HIDDEN), tile, source.over_pcie);
    await_predecessor(args.stamp);
#if IS_GLU_APART
    const StoredInput input = {args.hidden, job.first};
#else
    const HiddenInput input = {args.products + u64(job.first) * 2 * WIDTH, 2 * WIDTH};
#endif
    rows.multiply(job.uses, input, args.outputs + u64(job.first) * HIDDEN, HIDDEN, source.fill);
}

// Applies the GLU, unless that is done apart, and the down projection of each job. In decode it does both for
// the shared expert too.
//
// The grid is one-dimensional. Block 0 only waits for the kernel before, which no other block does if
// there are no jobs. Then come the shared expert's tiles for each BATCH_USES rows, and then the tiles of each
// job.
KERNEL(experts_down, DOWN_THREADS, 1024 / DOWN_THREADS, ExpertArgs) {
    constexpr u32 SHARED_TILES = ceil_div(HIDDEN, SHARED_ROWS);
    constexpr u32 TILES = ceil_div(HIDDEN, DOWN_ROWS);
    const u32 block = blockIdx.x - 1;
    const u32 shared_blocks = args.shared_down ? ceil_div(args.rows, BATCH_USES) * SHARED_TILES : 0;
    if (blockIdx.x == 0) {
        await_predecessor(args.stamp);
    } else if (block < shared_blocks) {
        shared_down(args, block / SHARED_TILES * BATCH_USES, block % SHARED_TILES);
    } else {
        routed_down(args, (block - shared_blocks) / TILES, (block - shared_blocks) % TILES);
    }
}
