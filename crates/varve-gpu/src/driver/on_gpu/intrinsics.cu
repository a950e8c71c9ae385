// One kernel per family of intrinsics. Thread t reads words 8t.. of `in` and writes words 32t.. of `out`.
#include "common.cuh"

struct Words {
    const u32* in;
    u32* out;
};

struct Writer {
    u32* next;
    DEVICE void put(u32 word) { *next++ = word; }
    DEVICE void put(i32 word) { *next++ = word; }
    DEVICE void put(float value) { *next++ = __float_as_uint(value); }
    template <typename T> DEVICE void put(const T (&words)[4]) {
        for (int i = 0; i < 4; i++) put(words[i]);
    }
};

#define TEST_KERNEL(name)                                            \
    DEVICE void name##_body(const u32* in, Writer out);              \
    KERNEL(name, 128, 1, Words) {                                    \
        const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;    \
        name##_body(args.in + 8 * thread, {args.out + 32 * thread}); \
    }                                                                \
    DEVICE void name##_body(const u32* in, Writer out)

TEST_KERNEL(halves) {
    out.put(half_to_float(in[0]));
    const float2 pair = unpack_halves(in[0]);
    out.put(pair.x);
    out.put(pair.y);
    out.put(u32(float_to_half(__uint_as_float(in[1]))));
    out.put(pack_halves(__uint_as_float(in[1]), __uint_as_float(in[2])));
}

TEST_KERNEL(bytes) {
    const u32 a = in[0], b = in[1], c = in[2];
    out.put(prmt(a, b, c));
    out.put(__byte_perm(a, b, c & 0x7777));
    out.put(dp4a(i32(a), i32(b), i32(c)));
    out.put(__funnelshift_l(a, b, c));
    out.put(__funnelshift_r(a, b, c));
    out.put(__popc(a));
    out.put(__ffs(a << c % 32));
    out.put(__clz(a >> c % 32));
    out.put(__float2int_rn(__uint_as_float(a)));
}

TEST_KERNEL(reductions) {
    out.put(warp_sum(__uint_as_float(in[0])));
    out.put(warp_max(__uint_as_float(in[0])));
    out.put(warp_sum(i32(in[1])));
    out.put(warp_max(in[1]));
}

TEST_KERNEL(shuffles) {
    out.put(__shfl_sync(FULL_WARP, in[0], in[1] % 32));
    out.put(__shfl_sync(FULL_WARP, in[0], in[1] % 32, 8));
    out.put(__shfl_xor_sync(FULL_WARP, in[0], 5));
    out.put(__shfl_up_sync(FULL_WARP, in[0], 3, 16));
    out.put(__shfl_down_sync(FULL_WARP, in[0], 3, 16));
    out.put(u32(__shfl_xor_sync(FULL_WARP, u64(in[0]) << 32, 1) >> 32));
    out.put(__ballot_sync(FULL_WARP, in[0] & 1));
    // The halves of a warp part ways.
    if (threadIdx.x % 32 < 16) out.put(__shfl_xor_sync(0x0000ffff, in[0], 1));
    else out.put(__ballot_sync(0xffff0000, in[0] & 1));
}

TEST_KERNEL(int8_products) {
    i32 d[4] = {1, 2, 3, 4};
    const u32 a[4] = {in[0], in[1], in[2], in[3]}, b[2] = {in[4], in[5]};
    mma_s8_k32(d, a, b, 7);
    out.put(d);
    mma_s8_k16(d, in[0], in[1], in[4], 7);
    out.put(d);
}

TEST_KERNEL(half_products) {
    float c[4] = {1, 2, 3, 4};
    const u32 a[4] = {in[0], in[1], in[2], in[3]}, b[2] = {in[4], in[5]};
    mma_f16(c, a, b);
    out.put(c);
}

// Stages words 0-3 in dynamic and words 4-7 in static shared memory, as two groups of copies.
TEST_KERNEL(shared_memory) {
    __shared__ uint4 second[128];
    uint4* first = reinterpret_cast<uint4*>(dynamic_shared());
    prefetch_l2(in);
    copy_async16(first + threadIdx.x, in);
    copy_async_commit();
    copy_async16(second + threadIdx.x, in + 4);
    copy_async_commit();
    copy_async_wait<1>();
    __syncthreads();
    u32 r[4];
    load_matrices(r, first + threadIdx.x);
    out.put(r);
    copy_async_wait<0>();
    __syncthreads();
    load_matrices_transposed(r, second + threadIdx.x);
    out.put(r);
    const uint4 streamed = load_streaming16(in);
    const u32 words[4] = {streamed.x, streamed.y, streamed.z, streamed.w};
    out.put(words);
}

// The last warp and a half leave before the barriers.
TEST_KERNEL(barriers) {
    __shared__ u32 sum, largest;
    if (threadIdx.x >= 80) return;
    if (threadIdx.x == 0) sum = largest = 0;
    __syncthreads();
    atomicAdd(&sum, in[0]);
    atomicMax(&largest, in[0]);
    const bool any = __syncthreads_or(threadIdx.x == 70 && blockIdx.x % 2);
    out.put(sum);
    out.put(largest);
    out.put(u32(any));
}
