// Dense float weights times activations on tensor cores, both as halves, summed in f32.
//
// FORMAT.
#include "gemm.cuh"
#include "octets.cuh"

constexpr int STEP_OCTETS = STEP_BYTES / 16, OWN_ROWS = TILE * STEP_OCTETS / THREADS;

DEVICE uint4 as_halves(const Octet<FORMAT>& w) {
    if (FORMAT == F16) return make_uint4(w.words[0], w.words[1], w.words[2], w.words[3]);
    return make_uint4(pack_halves(w[0], w[1]), pack_halves(w[2], w[3]), pack_halves(w[4], w[5]),
                      pack_halves(w[6], w[7]));
}

// The next step's operands travel while this one is multiplied: weights to registers, activations to the
// other half of their buffer.
KERNEL(gemm, THREADS, 2, GemmArgs) {
    await_predecessor(args.stamp);
    u8* weights = dynamic_shared();
    const GemmBlock block(args);
    const u32 octets = block.end_column / 8, bytes = row_bytes(FORMAT, args.columns);
    const u32 own_octet = threadIdx.x % STEP_OCTETS, own = threadIdx.x / STEP_OCTETS;
    const auto activations = [&](u32 first) {
        return weights + (1 + first / STEP_OCTETS % 2) * TILE * PITCH;
    };
    Octet<FORMAT> next[OWN_ROWS];
    const auto fetch = [&](u32 first) {
        const u32 octet = min(first + own_octet, octets - 1);
#pragma unroll
        for (int i = 0, row = own; i < OWN_ROWS; ++i, row += TILE / OWN_ROWS) {
            next[i].load(block.weights + u64(min(block.first_row + row, args.rows - 1)) * bytes, octet);
            const u16* from = args.x.halves + u64(block.input(args, row)) * args.x.stride + 8 * octet;
            copy_async16(activations(first) + row * PITCH + 16 * own_octet, from);
        }
        copy_async_commit();
    };
    fetch(block.first_column / 8);

    float sums[TOKEN_PAIRS][2][ROW_TILES][4] = {};
    for (u32 first = block.first_column / 8; first < octets; first += STEP_OCTETS) {
        __syncthreads();
#pragma unroll
        for (int i = 0, row = own; i < OWN_ROWS; ++i, row += TILE / OWN_ROWS) {
            *reinterpret_cast<uint4*>(weights + row * PITCH + 16 * own_octet) =
                first + own_octet < octets ? as_halves(next[i]) : make_uint4(0, 0, 0, 0);
        }
        copy_async_wait<0>();
        __syncthreads();
        if (first + STEP_OCTETS < octets) fetch(first + STEP_OCTETS);
        if (block.first_row + block.warp_row(0) >= args.rows) continue;
#pragma unroll
        for (int chunk = 0; chunk < STEP_BYTES / 32; ++chunk) {
            u32 a[ROW_TILES][4], b[4];
#pragma unroll
            for (int tile = 0; tile < ROW_TILES; ++tile) block.load_rows(a[tile], weights, tile, chunk);
#pragma unroll
            for (int pair = 0; pair < TOKEN_PAIRS; ++pair) {
                block.load_tokens(b, activations(first), pair, chunk);
#pragma unroll
                for (int i = 0; i < 2 * ROW_TILES; ++i)
                    mma_f16(sums[pair][i / 2][i % 2], a[i % 2], {b[i / 2 * 2], b[i / 2 * 2 + 1]});
            }
        }
    }
    block.store(args, sums);
}
