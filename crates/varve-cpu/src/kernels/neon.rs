//! Vectors of 8 lanes in two NEON registers, with the dot product `sdot` of Armv8.2.
//!
//! One register would be too short: the order of a float product's sums is specified for 8 or 16 lanes. The 32
//! registers thus hold 16 vectors, as many as AVX2 has, so the kernels take the same paths as there.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::ops::{BitAnd, BitOr, BitXor, Shl, Shr};

use bytemuck::{cast, pod_read_unaligned};

use super::activations::{self, Quantization};
use super::codebook_formats::Codebook;
use super::packed_float::{self, PackedProduct};
use super::quantized::{Decoder, PanelProduct, multiply_band_or_panel};
use super::vector::{
    EACH_BYTE, FloatKernel, Floats, Words, gather_entries, shuffle_indices, with_intrinsics,
};

#[derive(Clone, Copy)]
struct Neon([uint32x4_t; 2]);

pub(super) fn is_supported() -> bool {
    is_aarch64_feature_detected!("dotprod")
}

#[target_feature(enable = "dotprod")]
pub(super) fn run<K: FloatKernel>(kernel: K) -> K::Output {
    kernel.run::<Neon>()
}

#[target_feature(enable = "dotprod")]
pub(super) fn multiply<D: Decoder>(product: PanelProduct) {
    multiply_band_or_panel::<Neon, D>(product);
}

#[target_feature(enable = "dotprod")]
pub(super) fn multiply_packed(product: PackedProduct) {
    packed_float::multiply_packed::<Neon>(product);
}

#[target_feature(enable = "dotprod")]
pub(super) fn quantize(quantization: Quantization) {
    activations::quantize::<Neon>(quantization);
}

/// Evaluates an expression on both registers of some vectors. In it, each name is a register of the type that the
/// intrinsic wants.
macro_rules! on_halves {
    (|$($name:ident = $vector:ident),*| $result:expr) => {
        Neon([
            { $(let $name = cast($vector.0[0]);)* cast($result) },
            { $(let $name = cast($vector.0[1]);)* cast($result) },
        ])
    };
}

/// Adds to each word of `sum` the dot product of its four signed bytes in `a` and `b`. Stable Rust has no intrinsic for it.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sum: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: the function requires the instruction, which touches only these registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sum, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

impl BitAnd for Neon {
    type Output = Self;
    with_intrinsics! { fn bitand(self, other: Self) -> Self { on_halves!(|a = self, b = other| vandq_u32(a, b)) } }
}

impl BitOr for Neon {
    type Output = Self;
    with_intrinsics! { fn bitor(self, other: Self) -> Self { on_halves!(|a = self, b = other| vorrq_u32(a, b)) } }
}

impl BitXor for Neon {
    type Output = Self;
    with_intrinsics! { fn bitxor(self, other: Self) -> Self { on_halves!(|a = self, b = other| veorq_u32(a, b)) } }
}

impl Shl<usize> for Neon {
    type Output = Self;
    with_intrinsics! { fn shl(self, bits: usize) -> Self { on_halves!(|a = self| vshlq_u32(a, vdupq_n_s32(bits as i32))) } }
}

/// A shift to the right is one to the left by a negative count.
impl Shr<usize> for Neon {
    type Output = Self;
    with_intrinsics! { fn shr(self, bits: usize) -> Self { on_halves!(|a = self| vshlq_u32(a, vdupq_n_s32(-(bits as i32)))) } }
}

impl Neon {
    with_intrinsics! {
        fn from_halves(halves: uint16x8_t) -> Self {
            let halves = cast(halves);
            Self([cast(vcvt_f32_f16(vreinterpret_f16_u16(vget_low_u16(halves)))), cast(vcvt_f32_f16(vreinterpret_f16_u16(vget_high_u16(halves))))])
        }

        fn transpose([a, b, c, d]: [uint32x4_t; 4]) -> [uint32x4_t; 4] {
            let ac_low = vzip1q_u32(a, c);
            let ac_high = vzip2q_u32(a, c);
            let bd_low = vzip1q_u32(b, d);
            let bd_high = vzip2q_u32(b, d);
            [vzip1q_u32(ac_low, bd_low), vzip2q_u32(ac_low, bd_low), vzip1q_u32(ac_high, bd_high), vzip2q_u32(ac_high, bd_high)]
        }

        fn sum_of_halves(self) -> float32x4_t {
            vaddq_f32(cast(self.0[0]), cast(self.0[1]))
        }
    }
}

impl Floats for Neon {
    const LANES: usize = 8;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self::splat_word(value.to_bits())
    }

    #[inline(always)]
    fn load_f32(bytes: &[u8]) -> Self {
        Self(pod_read_unaligned(&bytes[..32]))
    }

    #[inline(always)]
    fn load_f16(bytes: &[u8]) -> Self {
        Self::from_halves(pod_read_unaligned(&bytes[..16]))
    }

    #[inline(always)]
    fn store(self, out: &mut [f32]) {
        out[..8].copy_from_slice(&cast::<_, [f32; 8]>(self.0));
    }

    with_intrinsics! {
        fn load_bf16(bytes: &[u8]) -> Self {
            let values = pod_read_unaligned(&bytes[..16]);
            Self([vshll_n_u16::<16>(vget_low_u16(values)), vshll_high_n_u16::<16>(values)])
        }

        fn mul_add(self, factor: Self, addend: Self) -> Self {
            on_halves!(|a = self, b = factor, c = addend| vfmaq_f32(c, a, b))
        }

        fn sums([a, b, c, d]: [Self; 4]) -> [f32; 4] {
            let fours = [a.sum_of_halves(), b.sum_of_halves(), c.sum_of_halves(), d.sum_of_halves()];
            let [first, second, third, fourth]: [float32x4_t; 4] = cast(Self::transpose(cast(fours)));
            cast(vaddq_f32(vaddq_f32(first, third), vaddq_f32(second, fourth)))
        }
    }
}

impl Words for Neon {
    /// NEON has no gather, so codebooks are searched in two passes, as on AVX2. `dot` is one instruction all the same.
    const HAS_VNNI: bool = false;

    #[inline(always)]
    unsafe fn load_rows(start: *const u8, stride: usize) -> [Self; 4] {
        let mut rows = [[Self::splat_word(0).0[0]; 4]; 2];
        for (index, row) in rows.as_flattened_mut().iter_mut().enumerate() {
            // SAFETY: the caller vouches for 16 bytes in each of 8 rows.
            *row = unsafe { start.add(index * stride).cast::<uint32x4_t>().read_unaligned() };
        }
        let [a, b, c, d] = Self::transpose(rows[0]);
        let [e, f, g, h] = Self::transpose(rows[1]);
        [Self([a, e]), Self([b, f]), Self([c, g]), Self([d, h])]
    }

    #[inline(always)]
    fn look_up<const N: usize>(book: &Codebook<N>, low: Self, high: Self) -> [Self; 2] {
        gather_entries(book, low, high)
    }

    #[inline(always)]
    fn gather<const N: usize>(self, table: &[u32; N]) -> Self {
        let mut words: [u32; 8] = cast(self.0);
        for word in &mut words {
            *word = table[*word as usize % N];
        }
        Self(cast(words))
    }

    with_intrinsics! {
        fn splat_word(word: u32) -> Self {
            Self([vdupq_n_u32(word); 2])
        }

        fn add(self, other: Self) -> Self {
            on_halves!(|a = self, b = other| vaddq_u32(a, b))
        }

        fn max(self, other: Self) -> Self {
            on_halves!(|a = self, b = other| vmaxq_s32(a, b))
        }

        fn mul(self, other: Self) -> Self {
            on_halves!(|a = self, b = other| vmulq_f32(a, b))
        }

        fn div(self, other: Self) -> Self {
            on_halves!(|a = self, b = other| vdivq_f32(a, b))
        }

        fn to_integer(self) -> Self {
            on_halves!(|a = self| vcvtnq_s32_f32(a))
        }

        fn to_float(self) -> Self {
            on_halves!(|a = self| vcvtq_f32_s32(a))
        }

        fn half_to_float(self) -> Self {
            Self::from_halves(vuzp1q_u16(cast(self.0[0]), cast(self.0[1])))
        }

        fn shuffle(self, order: [u8; 4]) -> Self {
            let indices = cast(shuffle_indices::<Self>(order, 0).0[0]);
            on_halves!(|a = self| vqtbl1q_u8(a, indices))
        }

        fn shuffle_with(self, other: Self, order: [u8; 4]) -> Self {
            let indices = cast(shuffle_indices::<Self>(order, 16).0[0]);
            on_halves!(|a = self, b = other| vqtbl2q_u8(uint8x16x2_t(a, b), indices))
        }

        fn translate(self, table: &[u8; 16]) -> Self {
            let nibbles = self.byte_bits(0, 4);
            on_halves!(|a = nibbles| vqtbl1q_u8(cast(*table), a))
        }

        fn set_where(self, bit: u8, flags: Self, tested: u32) -> Self {
            let is_set = on_halves!(|a = flags| vtstq_u8(a, cast(vdupq_n_u32(tested))));
            self | (is_set & Self::splat_word(u32::from(bit) * EACH_BYTE))
        }

        fn dot(codes: &[Self], x: &[u32], start: i32, largest: u8) -> Self {
            // `sdot` takes signed codes. Those that may not fit lose their bias of 128 first.
            let is_wide = largest > 127;
            let mut sum = Self::splat_word(if is_wide { 0 } else { start as u32 });
            for i in 0..codes.len() {
                let signed = codes[i] ^ Self::splat_word(if is_wide { 128 * EACH_BYTE } else { 0 });
                sum = on_halves!(|total = sum, a = signed| sdot(total, a, vdupq_n_u32(x[i])));
            }
            sum
        }
    }
}
