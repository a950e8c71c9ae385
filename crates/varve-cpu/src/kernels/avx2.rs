//! Vectors of 8 lanes: AVX2 with FMA and F16C, and optionally AVX-VNNI.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::activations::{self, Quantization};
use super::codebook_formats::Codebook;
use super::packed_float::{self, PackedProduct};
use super::quantized::{Decoder, PanelProduct, multiply_band_or_panel};
use super::vector::{
    FloatKernel, Floats, Words, bit_operators, gather_entries, shuffle_indices, with_intrinsics,
};

/// The cores that have `VNNI` but not AVX-512 (Alder Lake and its successors) also gather quickly.
#[derive(Clone, Copy)]
struct Avx2<const VNNI: bool>(__m256i);

pub(super) fn is_supported() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

pub(super) fn has_vnni() -> bool {
    is_supported() && is_x86_feature_detected!("avxvnni")
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn run<K: FloatKernel>(kernel: K) -> K::Output {
    kernel.run::<Avx2<false>>()
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn multiply<D: Decoder>(product: PanelProduct) {
    multiply_band_or_panel::<Avx2<false>, D>(product);
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn multiply_packed(product: PackedProduct) {
    packed_float::multiply_packed::<Avx2<false>>(product);
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn quantize(quantization: Quantization) {
    activations::quantize::<Avx2<false>>(quantization);
}

#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
pub(super) fn multiply_with_vnni<D: Decoder>(product: PanelProduct) {
    multiply_band_or_panel::<Avx2<true>, D>(product);
}

bit_operators!([const VNNI: bool] Avx2<VNNI>: _mm256_and_si256, _mm256_or_si256, _mm256_xor_si256, _mm256_sllv_epi32, _mm256_srlv_epi32);

impl<const VNNI: bool> Avx2<VNNI> {
    with_intrinsics! {
        fn from_floats(floats: __m256) -> Self {
            Self(_mm256_castps_si256(floats))
        }

        fn floats(self) -> __m256 {
            _mm256_castsi256_ps(self.0)
        }

        fn transpose([a, b, c, d]: [__m256i; 4]) -> [Self; 4] {
            let ab_low = _mm256_unpacklo_epi32(a, b);
            let ab_high = _mm256_unpackhi_epi32(a, b);
            let cd_low = _mm256_unpacklo_epi32(c, d);
            let cd_high = _mm256_unpackhi_epi32(c, d);
            [
                Self(_mm256_unpacklo_epi64(ab_low, cd_low)),
                Self(_mm256_unpackhi_epi64(ab_low, cd_low)),
                Self(_mm256_unpacklo_epi64(ab_high, cd_high)),
                Self(_mm256_unpackhi_epi64(ab_high, cd_high)),
            ]
        }
    }
}

impl<const VNNI: bool> Floats for Avx2<VNNI> {
    const LANES: usize = 8;

    with_intrinsics! {
        fn splat(value: f32) -> Self {
            Self::from_floats(_mm256_set1_ps(value))
        }

        fn load_f32(bytes: &[u8]) -> Self {
            Self(_mm256_loadu_si256(bytes[..32].as_ptr().cast()))
        }

        fn load_f16(bytes: &[u8]) -> Self {
            Self::from_floats(_mm256_cvtph_ps(_mm_loadu_si128(bytes[..16].as_ptr().cast())))
        }

        fn load_bf16(bytes: &[u8]) -> Self {
            Self(_mm256_cvtepu16_epi32(_mm_loadu_si128(bytes[..16].as_ptr().cast()))) << 16
        }

        fn store(self, out: &mut [f32]) {
            _mm256_storeu_ps(out[..8].as_mut_ptr(), self.floats());
        }

        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self::from_floats(_mm256_fmadd_ps(self.floats(), factor.floats(), addend.floats()))
        }

        fn sums([a, b, c, d]: [Self; 4]) -> [f32; 4] {
            let a = a.floats();
            let b = b.floats();
            let c = c.floats();
            let d = d.floats();
            let ac = _mm256_add_ps(_mm256_permute2f128_ps::<0x20>(a, c), _mm256_permute2f128_ps::<0x31>(a, c));
            let bd = _mm256_add_ps(_mm256_permute2f128_ps::<0x20>(b, d), _mm256_permute2f128_ps::<0x31>(b, d));
            let twos = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ac, bd), _mm256_shuffle_ps::<0xEE>(ac, bd));
            cast(_mm_hadd_ps(_mm256_castps256_ps128(twos), _mm256_extractf128_ps::<1>(twos)))
        }
    }
}

impl<const VNNI: bool> Words for Avx2<VNNI> {
    const HAS_VNNI: bool = VNNI;

    #[inline(always)]
    unsafe fn load_rows(start: *const u8, stride: usize) -> [Self; 4] {
        let mut rows = [Self::splat_word(0).0; 4];
        for (row, pair) in rows.iter_mut().enumerate() {
            // SAFETY: the caller vouches for 16 bytes in each of 8 rows; AVX2 is there as in the other methods.
            *pair = unsafe {
                _mm256_loadu2_m128i(start.add((row + 4) * stride).cast(), start.add(row * stride).cast())
            };
        }
        Self::transpose(rows)
    }

    #[inline(always)]
    fn look_up<const N: usize>(book: &Codebook<N>, low: Self, high: Self) -> [Self; 2] {
        gather_entries(book, low, high)
    }

    with_intrinsics! {
        fn splat_word(word: u32) -> Self {
            Self(_mm256_set1_epi32(word as i32))
        }

        fn add(self, other: Self) -> Self {
            Self(_mm256_add_epi32(self.0, other.0))
        }

        fn max(self, other: Self) -> Self {
            Self(_mm256_max_epi32(self.0, other.0))
        }

        fn mul(self, other: Self) -> Self {
            Self::from_floats(_mm256_mul_ps(self.floats(), other.floats()))
        }

        fn div(self, other: Self) -> Self {
            Self::from_floats(_mm256_div_ps(self.floats(), other.floats()))
        }

        fn to_integer(self) -> Self {
            Self(_mm256_cvtps_epi32(self.floats()))
        }

        fn to_float(self) -> Self {
            Self::from_floats(_mm256_cvtepi32_ps(self.0))
        }

        fn half_to_float(self) -> Self {
            let low = self.bits(0, 16).0;
            let halves = _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low));
            Self::from_floats(_mm256_cvtph_ps(halves))
        }

        fn shuffle(self, order: [u8; 4]) -> Self {
            Self(_mm256_shuffle_epi8(self.0, shuffle_indices::<Self>(order, 0).0))
        }

        fn shuffle_with(self, other: Self, order: [u8; 4]) -> Self {
            // An index with its top bit set gives zero.
            let first = shuffle_indices::<Self>(order, 128);
            let second = first ^ Self::splat_word(0x8080_8080);
            Self(_mm256_shuffle_epi8(self.0, first.0)) | Self(_mm256_shuffle_epi8(other.0, second.0))
        }

        fn translate(self, table: &[u8; 16]) -> Self {
            Self(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*table)), self.byte_bits(0, 4).0))
        }

        fn set_where(self, bit: u8, flags: Self, tested: u32) -> Self {
            let tested = Self::splat_word(tested);
            self | (Self(_mm256_cmpeq_epi8((flags & tested).0, tested.0)) & Self(_mm256_set1_epi8(bit as i8)))
        }

        fn gather<const N: usize>(self, table: &[u32; N]) -> Self {
            Self(_mm256_i32gather_epi32::<4>(table.as_ptr().cast(), (self & Self::splat_word(N as u32 - 1)).0))
        }

        fn dot(codes: &[Self], x: &[u32], start: i32, largest: u8) -> Self {
            if VNNI {
                // Two accumulators halve the chain of dependent instructions.
                let mut sums = [_mm256_set1_epi32(start), _mm256_setzero_si256()];
                for i in 0..codes.len() {
                    sums[i / 4] = _mm256_dpbusd_avx_epi32(sums[i / 4], codes[i].0, Self::splat_word(x[i]).0);
                }
                return Self(sums[0]).add(Self(sums[1]));
            }
            // Products come in pairs, summed with saturation in 16 bits. Codes too large for that lose their
            // bias and pass their signs to the activations; small ones can add several pairs before widening.
            let is_wide = largest > 128;
            let batch = if is_wide { 1 } else { i16::MAX as usize / (2 * 127 * usize::from(largest)) };
            let mut sum = _mm256_set1_epi32(if is_wide { 0 } else { start });
            let mut pairs = _mm256_setzero_si256();
            for (i, is_last) in (0..codes.len()).map(|i| (i, i + 1 == codes.len())) {
                let mut codes = codes[i].0;
                let mut x = Self::splat_word(x[i]).0;
                if is_wide {
                    let signed = _mm256_xor_si256(codes, _mm256_set1_epi8(i8::MIN));
                    codes = _mm256_abs_epi8(signed);
                    x = _mm256_sign_epi8(x, signed);
                }
                pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(codes, x));
                if (i + 1) % batch == 0 || is_last {
                    sum = _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                    pairs = _mm256_setzero_si256();
                }
            }
            Self(sum)
        }
    }
}
