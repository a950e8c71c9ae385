// Turns the products of an attention with relative positions into the input of `prepare_attention`.
// varve-device's relative.rs has the formulas.
//
// attention.cuh lists the constants.
#include "attention.cuh"
#include "short_convolution.cuh"

SHARED_WITH_HOST constexpr int RELATIVE_WARPS = 4;

// Offsets in a row of `RelativeArgs::products`, which starts with the queries.
constexpr int RAW_GATES = HEADS * HEAD;
constexpr int RAW_KEYS = 2 * HEADS * HEAD;
constexpr int RAW_VALUES = RAW_KEYS + KV_HEADS * HEAD;
constexpr int RAW_STATES = RAW_VALUES + KV_HEADS * HEAD;
constexpr int RAW_SINKS = RAW_STATES + HEADS * RELATIVE_STATE;

struct SHARED_WITH_HOST RelativeArgs {
    u64* stamp;
    const Row* rows;
    const float* products;    // [row][stride]
    const float* key_taps;    // [row][stride]: the dynamic taps of each KV head, or null
    const float* value_taps;  // the same for the values
    float* projected;         // [row][PROJECTED]
    const float* query_scale;
    const float* state_scale;
    ShortConvolution keys;
    ShortConvolution values;
    u32 stride;
    float limit;
    float state_limit;
    float length_floor;
    float length_slope;
};

// A warp stores the SIZE values `value_at(i)`, times `factor_for` the sum of their squares.
template <int SIZE, typename ValueAt, typename FactorFor>
DEVICE void store_scaled(float* to, ValueAt value_at, FactorFor factor_for) {
    float values[ceil_div(SIZE, 32)];
    float squares = 0.0f;
#pragma unroll
    for (int i = 0, at = lane_id(); i < ceil_div(SIZE, 32); ++i, at += 32) {
        values[i] = at < SIZE ? value_at(at) : 0.0f;
        squares = fmaf(values[i], values[i], squares);
    }
    const float factor = factor_for(warp_sum(squares));
#pragma unroll
    for (int i = 0, at = lane_id(); i < ceil_div(SIZE, 32); ++i, at += 32) {
        if (at < SIZE) to[at] = values[i] * factor;
    }
}

// Each warp takes one head, in this order: queries with their gates, states and sinks, then keys, then
// values. Grid: (all those heads / RELATIVE_WARPS, rows).
KERNEL(shape_heads, 32 * RELATIVE_WARPS, 1, RelativeArgs) {
    const Row row = args.rows[blockIdx.y];
    await_predecessor(args.stamp);
    const float* products = args.products + u64(blockIdx.y) * args.stride;
    float* projected = args.projected + u64(blockIdx.y) * PROJECTED;
    const auto clip_to = [](float limit, float factor) {
        return [=](float squares) { return factor * fminf(1.0f, __fdividef(limit, sqrtf(squares) + 1e-6f)); };
    };

    int head = blockIdx.x * RELATIVE_WARPS + warp_id();
    if (head < HEADS) {
        const float factor =
            fmaf(args.length_slope, logf(fmaxf(float(row.index + 1) / args.length_floor, 1.0f)), 1.0f);
        const int query = head * HEAD;
        const int state = head * RELATIVE_STATE;
        store_scaled<HEAD>(
            projected + 2 * query,
            [&](int at) { return products[query + at] * args.query_scale[query + at]; },
            clip_to(args.limit, factor));
        store_scaled<RELATIVE_STATE>(
            projected + RELATIVE_STATES + state,
            [&](int at) { return products[RAW_STATES + state + at] * args.state_scale[state + at]; },
            clip_to(args.state_limit, factor));
        for (int at = lane_id(); at < HEAD; at += 32)
            projected[2 * query + HEAD + at] = products[RAW_GATES + query + at];
        if (lane_id() == 0) projected[ROW_SINKS + head] = products[RAW_SINKS + head];
        return;
    }
    head -= HEADS;
    const bool is_key = head < KV_HEADS;
    if (head >= 2 * KV_HEADS) return;
    head %= KV_HEADS;
    const ShortConvolution& convolution = is_key ? args.keys : args.values;
    const float* taps = is_key ? args.key_taps : args.value_taps;
    if (taps) taps += u64(blockIdx.y) * args.stride + head * convolution.taps;
    const auto convolved = [&](int at) {
        return convolution.apply(row, products + (is_key ? RAW_KEYS : RAW_VALUES), args.stride,
                                 head * HEAD + at, taps);
    };
    if (is_key)
        return store_scaled<HEAD>(projected + KEYS + head * HEAD, convolved, clip_to(args.limit, 1.0f));
    store_scaled<HEAD>(projected + VALUES + head * HEAD, convolved,
                       [](float squares) { return rsqrtf(squares * (1.0f / HEAD) + EPSILON); });
}
