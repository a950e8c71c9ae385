//! What the kernels ask of an instruction set.
//!
//! The types that implement these traits are private to their modules, which lend them to a kernel only
//! inside a function compiled for their instructions. Everything between that function and an intrinsic
//! must be `#[inline(always)]`, closures included, or the intrinsic becomes a call.

use std::ops::{BitAnd, BitOr, BitXor, Shl, Shr};

use super::codebook_formats::Codebook;

/// Lanes in the longest vector.
pub(crate) const MAX_LANES: usize = 16;

/// A vector of `f32`.
pub(crate) trait Floats: Copy {
    /// Values in the vector: 8 or 16.
    const LANES: usize;

    fn splat(value: f32) -> Self;
    /// The first `LANES` of `values`.
    #[inline(always)]
    fn load(values: &[f32]) -> Self {
        Self::load_f32(bytemuck::cast_slice(values))
    }
    /// From the start of little-endian `bytes`, as are the next two.
    fn load_f32(bytes: &[u8]) -> Self;
    fn load_f16(bytes: &[u8]) -> Self;
    fn load_bf16(bytes: &[u8]) -> Self;
    /// To the first `LANES` of `out`.
    fn store(self, out: &mut [f32]);
    /// `self · factor + addend`, rounded once.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The sum of each vector's lanes, by adding its upper half to its lower half until one lane is left.
    fn sums(vectors: [Self; 4]) -> [f32; 4];
}

/// A vector of 32-bit words, each from another row of a matrix. A word is also read as four bytes, or as
/// an `f32` by the methods of [`Floats`]. Shifts are below 32, act on whole words and bring in zeros.
pub(crate) trait Words:
    Floats
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
    + Shl<usize, Output = Self>
    + Shr<usize, Output = Self>
{
    /// Whether [`dot`](Self::dot) has an instruction of its own. Without one, it takes the bias off large codes,
    /// and [`look_up`](Self::look_up) is slow.
    const HAS_VNNI: bool;

    fn splat_word(word: u32) -> Self;
    /// The four words at `start + lane · stride`, for each lane.
    ///
    /// # Safety
    /// 16 bytes must be readable at each of those addresses.
    unsafe fn load_rows(start: *const u8, stride: usize) -> [Self; 4];

    /// Wrapping sum of words.
    fn add(self, other: Self) -> Self;
    /// Maximum of signed words.
    fn max(self, other: Self) -> Self;
    /// Product of floats.
    fn mul(self, other: Self) -> Self;
    /// Quotient of floats.
    fn div(self, other: Self) -> Self;
    /// Floats that are whole numbers, as signed words.
    fn to_integer(self) -> Self;
    /// Signed words as floats.
    fn to_float(self) -> Self;
    /// The `f16` in the low half of each word, as a float.
    fn half_to_float(self) -> Self;

    /// Byte `i` of each word becomes its byte `order[i]`.
    fn shuffle(self, order: [u8; 4]) -> Self;
    /// Like [`shuffle`](Self::shuffle), with 4 to 7 naming the bytes of `other`.
    fn shuffle_with(self, other: Self, order: [u8; 4]) -> Self;
    /// Replaces each byte by the entry for its low nibble.
    fn translate(self, table: &[u8; 16]) -> Self;
    /// Sets `bit`, which is clear, in each byte whose counterpart in `flags` has the one bit that `tested` has.
    fn set_where(self, bit: u8, flags: Self, tested: u32) -> Self;
    /// `table[word % N]`; `N` is a power of two.
    fn gather<const N: usize>(self, table: &[u32; N]) -> Self;

    /// `Σ (code - bias) · x` over 16 or 32 unsigned codes of at most `largest`, given `start = -bias · Σ x`.
    /// The bias must be 128 where `largest` exceeds 127.
    fn dot(codes: &[Self], x: &[u32], start: i32, largest: u8) -> Self;

    /// The 16-bit entries for four indices, two to a word. An index has its low 8 bits in a byte of `low` and
    /// the others in that byte of `high`, whose further bits are ignored.
    fn look_up<const N: usize>(book: &Codebook<N>, low: Self, high: Self) -> [Self; 2];

    /// `width` bits of each word, from bit `first` on.
    #[inline(always)]
    fn bits(self, first: usize, width: usize) -> Self {
        (self >> first) & Self::splat_word((1 << width) - 1)
    }

    /// `width` bits of each byte, from bit `first` on.
    #[inline(always)]
    fn byte_bits(self, first: usize, width: usize) -> Self {
        (self >> first) & Self::splat_word(((1 << width) - 1) * EACH_BYTE)
    }

    /// Moves four fields of `width` bits, which start at bit `first`, to the low bits of the four bytes. The bits above
    /// them are left dirty.
    #[inline(always)]
    fn spread(self, first: usize, width: usize) -> Self {
        let fields = self >> first;
        let pairs = fields.blend(0xFFFF, fields << (16 - 2 * width));
        pairs.blend(0x00FF_00FF, pairs << (8 - width))
    }

    /// For each half of a word, a word with its four nibbles in the low bits of the bytes. The high bits are dirty.
    #[inline(always)]
    fn nibbles_of_halves(self) -> [Self; 2] {
        [self.shuffle_with(self >> 4, [0, 4, 1, 5]), self.shuffle_with(self >> 4, [2, 6, 3, 7])]
    }

    /// The bits of `self` where `mask` is set, and those of `other` elsewhere.
    #[inline(always)]
    fn blend(self, mask: u32, other: Self) -> Self {
        (self & Self::splat_word(mask)) | (other & Self::splat_word(!mask))
    }
}

/// Times a byte, a word of four such bytes.
pub(crate) const EACH_BYTE: u32 = 0x0101_0101;

/// The indices of [`Words::look_up`] in 16 bits each: the first and the third in one word, and the others in another.
#[inline(always)]
pub(crate) fn index_pairs<V: Words, const N: usize>(low: V, high: V) -> [V; 2] {
    let high = high & V::splat_word((N as u32 - 1) / 256 * EACH_BYTE);
    [low.blend(0x00FF_00FF, high << 8), (low >> 8).blend(0x00FF_00FF, high)]
}

/// [`Words::look_up`] by gathering from memory.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
pub(crate) fn gather_entries<V: Words, const N: usize>(book: &Codebook<N>, low: V, high: V) -> [V; 2] {
    let [even, odd] = index_pairs::<V, N>(low, high);
    [
        even.gather(&book.entries).blend(0xFFFF, odd.gather(&book.entries)),
        (even >> 16).gather(&book.entries).blend(0xFFFF, (odd >> 16).gather(&book.entries)),
    ]
}

/// The indices with which a byte shuffle applies `order` to each word. Bytes of the second source count from
/// `second`. This has no loop, so that a constant `order` reliably folds to a constant.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
pub(crate) fn shuffle_indices<V: Words>(order: [u8; 4], second: u32) -> V {
    const WORD_STARTS: [[u8; 4]; 16] = {
        let mut starts = [[0; 4]; 16];
        let mut word = 0;
        while word < 16 {
            starts[word] = [4 * word as u8; 4];
            word += 1;
        }
        starts
    };
    let order = u32::from_le_bytes(order);
    let offsets = (order & (3 * EACH_BYTE)) | ((order >> 2 & EACH_BYTE) * second);
    V::load_f32(WORD_STARTS.as_flattened()) | V::splat_word(offsets)
}

/// A shift's count in each word. The remainder spares a count that is not constant the check for larger ones.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(crate) fn shift_counts<V: Words>(bits: usize) -> V {
    V::splat_word(bits as u32 % 32)
}

/// Work that needs only float vectors.
pub(crate) trait FloatKernel {
    type Output;

    /// Must be `#[inline(always)]`.
    fn run<V: Floats>(self) -> Self::Output;
}

/// Defines methods whose bodies use the intrinsics of the module's instruction set.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! with_intrinsics {
    ($(fn $name:ident $(<const $n:ident: usize>)? ($($arguments:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name $(<const $n: usize>)? ($($arguments)*) $(-> $result)? {
            // SAFETY: the vector type is named only by functions that require its instruction set. Bodies
            // touch memory only through slices cut to the size of the access, or with masked indices.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) use with_intrinsics;

/// Implements the bit operators of a vector type by the named intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! bit_operators {
    ([$($generics:tt)*] $vector:ty: $and:ident, $or:ident, $xor:ident, $left:ident, $right:ident) => {
        impl<$($generics)*> std::ops::BitAnd for $vector {
            type Output = Self;
            with_intrinsics! { fn bitand(self, other: Self) -> Self { Self($and(self.0, other.0)) } }
        }
        impl<$($generics)*> std::ops::BitOr for $vector {
            type Output = Self;
            with_intrinsics! { fn bitor(self, other: Self) -> Self { Self($or(self.0, other.0)) } }
        }
        impl<$($generics)*> std::ops::BitXor for $vector {
            type Output = Self;
            with_intrinsics! { fn bitxor(self, other: Self) -> Self { Self($xor(self.0, other.0)) } }
        }
        impl<$($generics)*> std::ops::Shl<usize> for $vector {
            type Output = Self;
            with_intrinsics! { fn shl(self, bits: usize) -> Self { Self($left(self.0, super::vector::shift_counts::<Self>(bits).0)) } }
        }
        impl<$($generics)*> std::ops::Shr<usize> for $vector {
            type Output = Self;
            with_intrinsics! { fn shr(self, bits: usize) -> Self { Self($right(self.0, super::vector::shift_counts::<Self>(bits).0)) } }
        }
    };
}
#[cfg(target_arch = "x86_64")]
pub(crate) use bit_operators;
