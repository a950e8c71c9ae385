// Builds the input of the draft (MTP) head from a token's embedding and the residual of the token before it.
//
// Constants:
//   HIDDEN, STREAMS: the width of one residual stream, and the number of streams.
//   EPSILON: the epsilon of the RMSNorms.
#include "activations.cuh"

constexpr int THREADS = 256;

struct SHARED_WITH_HOST KeepArgs {
    u64* stamp;
    const Row* rows;
    const float* residual;  // [row][STREAMS][HIDDEN]
    History kept;
    u32 window;  // how many of each run's last rows to keep; 0 in a pass of the draft head
};

// Saves residuals in `kept`, for a later pass of the draft head.
//
// A pass of the model saves the last `window` rows of each run. A pass of the draft head saves the rows that
// are marked as drafts, each at the index of the token after it. Grid: (rows, STREAMS).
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
    const float* embeddings;  // [row][HIDDEN]
    const float* residual;    // [row][STREAMS][HIDDEN], or null to read `kept`
    const float* embedding_norm;
    const float* residual_norm;
    History kept;
    Activations x;  // [row * STREAMS][2 * HIDDEN]: the normed embedding, then the normed stream
};

// Applies an RMSNorm to the embedding and to each stream, and concatenates the two.
// Grid: (rows, STREAMS, 2), where z is 0 for the embedding and 1 for the stream.
KERNEL(join_draft_inputs, THREADS, 1, JoinArgs) {
    await_predecessor(args.stamp);
    const Row& row = args.rows[blockIdx.x];
    const float* residual = args.residual ? args.residual + u64(blockIdx.x) * STREAMS * HIDDEN
                                          : args.kept.at(row.slot, row.index);
    const float* from =
        blockIdx.z ? residual + blockIdx.y * HIDDEN : args.embeddings + u64(blockIdx.x) * HIDDEN;
    const float* norm = blockIdx.z ? args.residual_norm + blockIdx.y * HIDDEN : args.embedding_norm;
    // All loads are under way at once.
    constexpr int STEPS = ceil_div(HIDDEN, THREADS);
    float values[STEPS];
    float weights[STEPS];
    float squares = 0.0f;
#pragma unroll
    for (int step = 0, column = threadIdx.x; step < STEPS; ++step, column += THREADS) {
        values[step] = column < HIDDEN ? from[column] : 0.0f;
        weights[step] = column < HIDDEN ? norm[column] : 0.0f;
        squares = fmaf(values[step], values[step], squares);
    }
    const float factor = rsqrtf(block_sum(squares) * (1.0f / HIDDEN) + EPSILON);
#pragma unroll
    for (int step = 0, column = threadIdx.x; step < STEPS; ++step, column += THREADS) {
        if (column < HIDDEN)
            args.x.store(blockIdx.x * STREAMS + blockIdx.y, blockIdx.z * HIDDEN + column,
                         values[step] * factor * weights[step]);
    }
}
