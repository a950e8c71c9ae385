// Warp-wide operations. Each is one rendezvous, however many shuffles it takes on a GPU.
#include <cstdlib>
#include <cstring>
#include <utility>

#include "block.h"

namespace sim {
namespace {

template <typename Request> Request& of(void* const* requests, u32 lane) {
    return *static_cast<Request*>(requests[lane]);
}

template <typename Visit> void for_each_lane(u32 lanes, Visit visit) {
    for (; lanes; lanes &= lanes - 1) visit(__builtin_ctz(lanes));
}

void require_full_warp(u32 lanes, const char* operation) {
    if (lanes != ~0u) fault("%s needs all 32 lanes, and only %#010x are running", operation, lanes);
}

// Whether `CUDA_SIM_WRONG` names this instruction, which then puts results in the wrong places.
bool is_wrong(const char* instruction) {
    static const char* wrong = getenv("CUDA_SIM_WRONG");
    return wrong && strcmp(wrong, instruction) == 0;
}

struct Exchange {
    u64 value;
    u32 source;
    u64 result;
};

// In a butterfly every lane adds the same pairs, so one lane's tree gives the result of all.
template <typename T, T (*merge)(T, T)> void butterfly(void* const* requests, u32 lanes) {
    require_full_warp(lanes, "a warp reduction");
    T values[32];
    for (u32 lane = 0; lane < 32; lane++) values[lane] = of<T>(requests, lane);
    for (u32 distance = 16; distance > 0; distance /= 2)
        for (u32 lane = 0; lane < distance; lane++)
            values[lane] = merge(values[lane], values[lane + distance]);
    for (u32 lane = 0; lane < 32; lane++) of<T>(requests, lane) = values[0];
}

template <typename T, T (*merge)(T, T)> T reduce(T value) {
    meet(~0u, butterfly<T, merge>, &value);
    return value;
}

template <typename T> T add(T a, T b) { return a + b; }
u32 larger_word(u32 a, u32 b) { return a > b ? a : b; }

template <typename Sum> struct Product {
    Sum* c;
    const u32 *a, *b;
};

// The operands of a product as rows of 8 words along k: 16 of a, then 8 of b.
template <typename Sum> void gather(void* const* requests, u32 lanes, u32 (&words)[24][8]) {
    require_full_warp(lanes, "mma");
    for (u32 lane = 0; lane < 32; lane++) {
        const auto& product = of<Product<Sum>>(requests, lane);
        for (u32 i = 0; i < 4; i++) words[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = product.a[i];
        for (u32 i = 0; i < 2; i++) words[16 + lane / 4][lane % 4 + i * 4] = product.b[i];
    }
}

// Calls finish(a lane's element of c, the dot product that belongs to it). Float holds int8 sums exactly.
template <typename Sum, typename Element, typename Widen, typename Finish>
void multiply(void* const* requests, u32 lanes, Widen widen, Finish finish) {
    using Columns = float __attribute__((vector_size(32)));
    constexpr u32 DEPTH = 32 / sizeof(Element);
    u32 words[24][8];
    gather<Sum>(requests, lanes, words);
    float values[24 * DEPTH];
    for (u32 i = 0; i < 24 * DEPTH; i++) values[i] = widen(reinterpret_cast<const Element*>(words)[i]);
    Columns b[DEPTH];
    for (u32 k = 0; k < DEPTH; k++)
        for (u32 column = 0; column < 8; column++) b[k][column] = values[(16 + column) * DEPTH + k];
    Columns sums[16] = {};
    for (u32 first = 0; first < 16; first += 8)
        for (u32 k = 0; k < DEPTH; k++)
            for (u32 row = first; row < first + 8; row++) sums[row] += values[row * DEPTH + k] * b[k];
    for (u32 lane = 0; lane < 32; lane++)
        for (u32 i = 0; i < 4; i++)
            finish(of<Product<Sum>>(requests, lane).c[i], sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
}

// AMD's product of 16 by 16 by 16 in a wave of 32. RDNA 3's layout is that of AMD's Matrix Instruction
// Calculator.
template <typename Sum, typename Element, bool IS_RDNA_3>
void multiply_wave(void* const* requests, u32 lanes) {
    require_full_warp(lanes, "wmma");
    constexpr u32 OWN = IS_RDNA_3 ? 16 : 8;
    Sum a[16][16], b[16][16];
    const auto widen = [](const u32* words, u32 k) {
        const Element element = reinterpret_cast<const Element*>(words)[k];
        return sizeof(Element) == 2 ? Sum(widen_half(element)) : Sum(element);
    };
    for (u32 lane = 0; lane < 32; lane++) {
        const auto &own = of<Product<Sum>>(requests, lane), &twin = of<Product<Sum>>(requests, lane % 16);
        if (IS_RDNA_3 &&
            (memcmp(own.a, twin.a, 16 * sizeof(Element)) || memcmp(own.b, twin.b, 16 * sizeof(Element))))
            fault("wmma: lanes %u and %u give different operands", lane % 16, lane);
        for (u32 i = 0, k = IS_RDNA_3 ? 0 : lane / 16 * 8; i < OWN; i++, k++) {
            a[lane % 16][k] = widen(own.a, i);
            b[k][lane % 16] = widen(own.b, i);
        }
    }
    Sum d[16][16] = {};
    for (u32 row = 0; row < 16; row++)
        for (u32 k = 0; k < 16; k++)
            for (u32 column = 0; column < 16; column++) d[row][column] += a[row][k] * b[k][column];
    // The wrong instruction has the other generation's layout.
    const bool interleaves = IS_RDNA_3 != is_wrong("wmma");
    for (u32 lane = 0; lane < 32; lane++)
        for (u32 i = 0; i < 8; i++)
            of<Product<Sum>>(requests, lane).c[i] =
                d[interleaves ? 2 * i + lane / 16 : 8 * (lane / 16) + i][lane % 16];
}

struct Matrices {
    u32* r;
    const u16* row;
};

template <bool TRANSPOSED> void distribute(void* const* requests, u32 lanes) {
    require_full_warp(lanes, "load_matrices");
    u16 rows[32][8];
    for (u32 lane = 0; lane < 32; lane++) {
        const u16* row = of<Matrices>(requests, lane).row;
        if (size_t(row) % 16) fault("misaligned load_matrices row %p of lane %u", row, lane);
        memcpy(rows[lane], row, 16);
    }
    for (u32 lane = 0; lane < 32; lane++)
        for (u32 m = 0; m < 4; m++) {
            const auto element = [&](u32 i) {
                return TRANSPOSED ? rows[8 * m + i][lane / 4] : rows[8 * m + lane / 4][i];
            };
            of<Matrices>(requests, lane).r[m] = element(lane % 4 * 2) | u32(element(lane % 4 * 2 + 1)) << 16;
        }
}

}  // namespace

u64 shuffle(u32 mask, u64 value, u32 source_lane) {
    Exchange own{value, source_lane % 32, 0};
    const auto combine = [](void* const* requests, u32 lanes) {
        for_each_lane(lanes, [&](u32 lane) {
            auto& exchange = of<Exchange>(requests, lane);
            // Reading a lane that takes no part is undefined, so it gives poison.
            exchange.result =
                lanes >> exchange.source & 1 ? of<Exchange>(requests, exchange.source).value : ~0ull;
        });
    };
    meet(mask, combine, &own);
    return own.result;
}

u32 ballot(u32 mask, bool flag) {
    u32 own = flag;
    const auto combine = [](void* const* requests, u32 lanes) {
        u32 votes = 0;
        for_each_lane(lanes, [&](u32 lane) { votes |= of<u32>(requests, lane) << lane; });
        for_each_lane(lanes, [&](u32 lane) { of<u32>(requests, lane) = votes; });
    };
    meet(mask, combine, &own);
    return own;
}

u32 match_any(u32 mask, u64 value) {
    Exchange own{value, 0, 0};
    const auto combine = [](void* const* requests, u32 lanes) {
        for_each_lane(lanes, [&](u32 lane) {
            auto& exchange = of<Exchange>(requests, lane);
            for_each_lane(lanes, [&](u32 other) {
                exchange.result |= u32(of<Exchange>(requests, other).value == exchange.value) << other;
            });
        });
    };
    meet(mask, combine, &own);
    return own.result;
}

float warp_sum(float value) { return reduce<float, add>(value); }
int warp_sum(int value) { return reduce<u32, add>(value); }
float warp_max(float value) { return reduce<float, larger>(value); }
u32 warp_max(u32 value) { return reduce<u32, larger_word>(value); }

void mma_s8(int* d, const u32* a, const u32* b) {
    Product<int> own{d, a, b};
    const auto combine = [](void* const* requests, u32 lanes) {
        multiply<int, signed char>(
            requests, lanes, [](signed char x) { return float(x); }, [](int& d, float sum) { d = int(sum); });
    };
    meet(~0u, combine, &own);
    if (is_wrong("mma_s8")) std::swap(d[0], d[2]);
}

void mma_f16(float* c, const u32* a, const u32* b) {
    Product<float> own{c, a, b};
    const auto combine = [](void* const* requests, u32 lanes) {
        multiply<float, u16>(
            requests, lanes, [](u16 x) { return widen_half(x); }, [](float& c, float sum) { c += sum; });
    };
    meet(~0u, combine, &own);
}

void wmma(int* d, const u32* a, const u32* b, bool is_rdna_3) {
    Product<int> own{d, a, b};
    meet(~0u, is_rdna_3 ? multiply_wave<int, signed char, true> : multiply_wave<int, signed char, false>,
         &own);
}

void wmma(float* d, const u32* a, const u32* b, bool is_rdna_3) {
    Product<float> own{d, a, b};
    meet(~0u, is_rdna_3 ? multiply_wave<float, u16, true> : multiply_wave<float, u16, false>, &own);
}

void mma_bf16(float* c, const u32* a, const u32* b) {
    Product<float> own{c, a, b};
    const auto combine = [](void* const* requests, u32 lanes) {
        multiply<float, u16>(
            requests, lanes, [](u16 x) { return bits_as<float>(u32(x) << 16); },
            [](float& c, float sum) { c += sum; });
    };
    meet(~0u, combine, &own);
}

void load_matrices(u32* r, const void* row) {
    Matrices own{r, static_cast<const u16*>(row)};
    meet(~0u, distribute<false>, &own);
}

void load_matrices_transposed(u32* r, const void* row) {
    Matrices own{r, static_cast<const u16*>(row)};
    meet(~0u, distribute<true>, &own);
    if (is_wrong("load_matrices_transposed")) std::swap(r[0], r[2]);
}

}  // namespace sim
