// The input of the draft head, and the residuals that it is made from.
//
// HIDDEN, STREAMS, EPSILON.
#include "activations.cuh"

constexpr int THREADS = 256;

struct SHARED_WITH_HOST KeepArgs {
    u64* stamp;
    const Row* rows;
    const float* residual;
    History kept;
    u32 window;  // 0 in a pass of the draft head
};

// The model keeps the last window of each run. The draft head keeps the rows marked as drafts, each for the
// token after it. Grid: (rows, streams).
KERNEL(keep_residuals, THREADS, 1, KeepArgs) {
    await_predecessor(args.stamp);
    const Row& row = args.rows[blockIdx.x];
    if (row.offset + (args.window ? args.window : row.drafts) < row.run_rows) return;
    const float* from = args.residual + (u64(blockIdx.x) * STREAMS + blockIdx.y) * HIDDEN;
    float* to = args.kept.at(row.slot, row.index + (args.window == 0)) + blockIdx.y * HIDDEN;
    for (int column = threadIdx.x; column < HIDDEN; column += THREADS) to[column] = from[column];
}

struct SHARED_WITH_HOST JoinArgs {
    u64* stamp;
    const Row* rows;
    const float* embeddings;
    const float* residual;  // null to take the kept ones
    const float* embedding_norm;
    const float* residual_norm;
    History kept;
    Activations x;  // a row for each stream of each row: the normed embedding, then the normed stream
};

// Grid: (rows, streams, the two halves).
KERNEL(join_draft_inputs, THREADS, 1, JoinArgs) {
    await_predecessor(args.stamp);
    const Row& row = args.rows[blockIdx.x];
    const float* residual = args.residual ? args.residual + u64(blockIdx.x) * STREAMS * HIDDEN
                                          : args.kept.at(row.slot, row.index);
    const float* from =
        blockIdx.z ? residual + blockIdx.y * HIDDEN : args.embeddings + u64(blockIdx.x) * HIDDEN;
    const float* norm = blockIdx.z ? args.residual_norm + blockIdx.y * HIDDEN : args.embedding_norm;
    float squares = 0.0f;
    for (int column = threadIdx.x; column < HIDDEN; column += THREADS)
        squares = fmaf(from[column], from[column], squares);
    const float factor = rsqrtf(block_sum(squares) * (1.0f / HIDDEN) + EPSILON);
    for (int column = threadIdx.x; column < HIDDEN; column += THREADS)
        args.x.store(blockIdx.x * STREAMS + blockIdx.y, blockIdx.z * HIDDEN + column,
                     from[column] * factor * norm[column]);
}
