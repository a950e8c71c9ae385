// Quantised rows times a few activation rows. Each warp first copies its rows to shared memory: the whole
// matrix is then in flight at once, in full lines, however badly its blocks are aligned.
#pragma once
#include "activations.cuh"
#include "formats.cuh"

// Bytes `begin..end` of a matrix, widened to whole lines at the front and whole vectors at the back.
struct StagedRows {
    u32 begin;
    u32 end;

    // Room for that, and for the unpackers' reads past a block.
    static constexpr DEVICE int room(int bytes) { return (bytes + 128 + 16 + 15) / 16 * 16; }

    DEVICE u32 start() const { return begin & ~127u; }
    DEVICE const u8* first_row(const u8* stage) const { return stage + begin % 128; }

    DEVICE void fetch(u8* stage, const u8* matrix) const {
        for (u32 at = start() + lane_id() * 16; at < end; at += 512)
            copy_async16(stage + (at - start()), matrix + at);
    }

    DEVICE void write_to(u8* matrix, const u8* stage) const {
        for (u32 at = start() + lane_id() * 16; at < end; at += 512) {
            *reinterpret_cast<uint4*>(matrix + at) = *reinterpret_cast<const uint4*>(stage + (at - start()));
        }
    }
};

// Starts the copies of a block's codebook and of a warp's rows. Every warp of the block calls this.
template <Format F>
DEVICE void start_staging(const StagedRows& rows, u8* stage, const u8* matrix, u32* book) {
    stage_codebook<F>(book);
    copy_async_commit();
    rows.fetch(stage, matrix);
    copy_async_commit();
}

// Warps wait for each other's share of the codebook, but only for their own rows.
template <Format F> DEVICE void finish_staging() {
    if (codebook_words(F) > 0) {
        copy_async_wait<1>();
        __syncthreads();
    }
    copy_async_wait<0>();
    __syncwarp();
}

// A group's share of a dot product: `codes * code_factor + minima * minima_factor`.
struct GroupProduct {
    float codes, code_factor, minima, minima_factor;
};

template <Format F>
DEVICE GroupProduct multiply_group(const Group& group, const Activations& x, u32 row, u32 index) {
    const u32 at = row * (x.stride / 32) + index;
    const uint4 first = reinterpret_cast<const uint4*>(x.quants)[2 * at];
    const uint4 second = reinterpret_cast<const uint4*>(x.quants)[2 * at + 1];
    const GroupScale scale = x.scales[at];
    const auto dot = [](const u32* codes, uint4 quants, i32 sum) {
        sum = __dp4a(i32(codes[1]), i32(quants.y), __dp4a(i32(codes[0]), i32(quants.x), sum));
        return __dp4a(i32(codes[3]), i32(quants.w), __dp4a(i32(codes[2]), i32(quants.z), sum));
    };
    const i32 low = dot(group.codes, first, 0);
    const i32 codes = has_split_scales(F)
                          ? low * group.scales[0] + dot(group.codes + 4, second, 0) * group.scales[1]
                          : dot(group.codes + 4, second, low) * group.scales[0];
    const i32 minima = group.mins[0] * scale.sums[0] + group.mins[1] * scale.sums[1];
    return {float(codes), group.d * scale.dx, float(minima), group.dmin * scale.dx};
}

template <Format F> DEVICE float add_product(const GroupProduct& product, float sum) {
    sum = fmaf(product.codes, product.code_factor, sum);
    return has_minima(F) ? fmaf(product.minima, product.minima_factor, sum) : sum;
}
