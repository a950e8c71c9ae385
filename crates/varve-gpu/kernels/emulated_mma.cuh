// The matrix instructions of intrinsics.cuh, made of shuffles, for GPUs that lack them. The layouts are the
// same. The header that includes this one defines `dp4a`, `dot_halves` and `shared_row_of_lane` first.
#pragma once

// Calls `add(sum, word of a, word of b)` for each of a lane's four sums, along four words of k.
template <typename Sums, typename Add>
DEVICE Sums multiply_by_shuffles(Sums c, u32 a0, u32 a1, u32 b, Add add) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int word = 0; word < 4; word++) {
        const u32 upper = __shfl_sync(FULL_WARP, a0, word, 4);
        const u32 lower = __shfl_sync(FULL_WARP, a1, word, 4);
        const u32 left = __shfl_sync(FULL_WARP, b, lane % 4 * 8 + word);
        const u32 right = __shfl_sync(FULL_WARP, b, lane % 4 * 8 + 4 + word);
        c.x = add(c.x, upper, left);
        c.y = add(c.y, upper, right);
        c.z = add(c.z, lower, left);
        c.w = add(c.w, lower, right);
    }
    return c;
}

// Attention has hundreds of these products. Inlined, their shuffles would take minutes to compile.
__device__ __noinline__ float4 multiply_halves_by_shuffles(float4 c, u32 a0, u32 a1, u32 b) {
    return multiply_by_shuffles(c, a0, a1, b, [](float sum, u32 p, u32 q) { return dot_halves(p, q, sum); });
}

// c += a * b over 8 halves.
DEVICE void accumulate_f16_k8(float (&c)[4], u32 a0, u32 a1, u32 b) {
    const float4 sums = multiply_halves_by_shuffles(make_float4(c[0], c[1], c[2], c[3]), a0, a1, b);
    c[0] = sums.x;
    c[1] = sums.y;
    c[2] = sums.z;
    c[3] = sums.w;
}

// d += a * b over 16 int8.
DEVICE void accumulate_s8_k16(i32 (&d)[4], u32 a0, u32 a1, u32 b) {
    const int4 sums = multiply_by_shuffles(make_int4(d[0], d[1], d[2], d[3]), a0, a1, b,
                                           [](i32 sum, u32 p, u32 q) { return dp4a(i32(p), i32(q), sum); });
    d[0] = sums.x;
    d[1] = sums.y;
    d[2] = sums.z;
    d[3] = sums.w;
}

DEVICE void gather_matrices(u32 (&r)[4], const void* shared_row) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int m = 0; m < 4; m++)
        r[m] = reinterpret_cast<const u32*>(shared_row_of_lane(shared_row, 8 * m + lane / 4))[lane % 4];
}

DEVICE void gather_matrices_transposed(u32 (&r)[4], const void* shared_row) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int m = 0; m < 4; m++) {
        const u16* even = reinterpret_cast<const u16*>(shared_row_of_lane(shared_row, 8 * m + lane % 4 * 2));
        const u16* odd =
            reinterpret_cast<const u16*>(shared_row_of_lane(shared_row, 8 * m + lane % 4 * 2 + 1));
        r[m] = even[lane / 4] | u32(odd[lane / 4]) << 16;
    }
}
