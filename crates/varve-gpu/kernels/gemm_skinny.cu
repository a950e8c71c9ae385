// The GEMM for quantized weights and few tokens: a short prefill chunk, or the experts that few rows use. It
// gives the same bits as gemm_quantized.cu.
//
// Constants, besides those of gemm.cuh, whose tile must have 16 tokens:
//   FORMAT, EXACT: as in gemm_quantized.cu.
//   ROW_ALIGNMENT: every 256 columns of a weight row, or of a split of it, start at a multiple of this many
//       bytes. It is at most 16.
#include "gemm.cuh"
#include "skinny.cuh"

using Product = SkinnyProduct<FORMAT, EXACT, ROW_ALIGNMENT, ROW_WARPS, 1, THREADS>;

// A lane holds a segment in registers, so the wider formats need more of those.
constexpr int RESIDENT_BLOCKS = !HAS_MMA ? 2 : Product::SEGMENT_WORDS > 36 ? 3 : 4;

// `GemmBlock` describes the grid. Dynamic shared memory holds a `Product::Shared`.
KERNEL(gemm_skinny, THREADS, RESIDENT_BLOCKS, GemmArgs) {
    await_predecessor(args.stamp);
    const GemmBlock block(args);
    const u32 bytes = row_bytes(FORMAT, args.columns);
    const u32 first_byte = row_bytes(FORMAT, block.first_column);
    const auto row_offset = [&](u32 row) {
        return block.weight_row(args, block.warp_row() + row) * bytes + first_byte;
    };
    const auto input_of = [&](u32 token) { return block.input(args, token); };
    Sums sums = {};
    const u32 groups = (block.end_column - block.first_column) / 32;
    Product::run(
        sums[0], block.weights, row_offset, args.x, input_of, block.tokens, block.first_column / 32, groups,
        [] {}, [](u32) {});
    block.store(args, sums);
}
