//! Activations in 8 bits, arranged for one format's decoder.

use varve_quant::GROUP_VALUES;

use super::prefetch;
use super::vector::{EACH_BYTE, MAX_LANES, Words};

/// How a decoder wants its activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    /// Whether word `k` of each 16 values holds values `k`, `k + 4`, `k + 8` and `k + 12`, as shifting a
    /// word of 2-bit codes yields them, rather than four neighbours.
    pub strided: bool,
    /// What the decoder adds to every code to make it unsigned; 0 in formats with minima.
    pub bias: u8,
    /// Whether each 16 values have their own sub-scale, and so need their own sum.
    pub halves: bool,
}

/// 32 activations.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct ActivationGroup {
    /// Four `i8` each.
    pub words: [u32; 8],
    pub dx: f32,
    /// The sums that correct for [`Layout::bias`]: one for each half, or only the first if the layout has no halves.
    /// Each is `-bias · Σ q`. Without a bias it is the bits of `Σ q` as a float, for the format's minima.
    pub sums: [i32; 2],
}

/// Some rows of activations to be quantized as [`varve_quant::exact::QuantizedGroup`] specifies.
pub(crate) struct Quantization<'a> {
    pub layout: Layout,
    pub x: &'a [f32],
    /// Values in a row of `x`.
    pub columns: usize,
    /// The chosen rows.
    pub rows: &'a [usize],
    /// `[group][chosen row]`: the order in which a kernel reads them.
    pub out: &'a mut [ActivationGroup],
}

/// Each lane takes one group of a row, so that nothing is reduced across lanes.
#[inline(always)]
pub(super) fn quantize<V: Words>(Quantization { layout, x, columns, rows, out }: Quantization) {
    let mut padded = [[0.0; GROUP_VALUES]; MAX_LANES];
    for (place, row) in rows.iter().enumerate() {
        for (index, mut groups) in x[row * columns..][..columns].as_chunks().0.chunks(V::LANES).enumerate() {
            let count = groups.len();
            if let Some(next) = rows.get(place + 1) {
                let start = next * columns + index * V::LANES * GROUP_VALUES;
                prefetch(x.as_ptr().wrapping_add(start).cast(), size_of_val(groups));
            }
            if count < V::LANES {
                padded[..count].copy_from_slice(groups);
                groups = &padded;
            }
            let mut lanes = [[0.0; MAX_LANES]; 11];
            for (field, lanes) in quantize_lanes::<V>(groups, layout).into_iter().zip(&mut lanes) {
                field.store(lanes);
            }
            for lane in 0..count {
                let [words @ .., dx, first, second] = lanes.each_ref().map(|field| field[lane].to_bits());
                let group =
                    ActivationGroup { words, dx: f32::from_bits(dx), sums: [first as i32, second as i32] };
                out[(index * V::LANES + lane) * rows.len() + place] = group;
            }
        }
    }
}

/// The fields of an [`ActivationGroup`], in order, for the first `V::LANES` groups.
#[inline(always)]
fn quantize_lanes<V: Words>(groups: &[[f32; GROUP_VALUES]], layout: Layout) -> [V; 11] {
    let groups = &groups[..V::LANES];
    let zero = V::splat(0.0);
    let mut x = [[zero; 4]; 8];
    let mut amax = zero;
    for (k, four) in x.iter_mut().enumerate() {
        // SAFETY: there is a group for each lane, and these are values `4k .. 4k + 4` of each.
        *four = unsafe { V::load_rows(groups.as_ptr().cast::<u8>().add(16 * k), 4 * GROUP_VALUES) };
        for value in four {
            amax = amax.max(value.bits(0, 31));
        }
    }
    let inverse = V::splat(127.0).div(amax);
    // A mask of the lanes where `amax` and `inverse` are both finite. Adding one to the exponent of an infinity or a
    // NaN carries into the sign bit.
    let is_usable =
        (amax.max(inverse.bits(0, 31)).add(V::splat_word(1 << 23)) >> 31).add(V::splat_word(u32::MAX));
    // Adding 1.5 · 2²³ rounds to the nearest integer, ties to even, and leaves the code in the low byte.
    for value in x.as_flattened_mut() {
        *value = value.mul(inverse).mul_add(V::splat(1.0), V::splat((3 << 22) as f32));
    }

    let mut fields = [zero; 11];
    for k in 0..8 {
        let half = k / 4 * 4;
        let i = k % 4;
        let [a, b, c, d] =
            if layout.strided { [x[half][i], x[half + 1][i], x[half + 2][i], x[half + 3][i]] } else { x[k] };
        fields[k] = a.blend(0xFF, b << 8).blend(0xFFFF, c.blend(0xFF, d << 8) << 16) & is_usable;
    }
    fields[8] = amax.div(V::splat(127.0));
    let mut sums = [sum_of_bytes(&fields[..4]), sum_of_bytes(&fields[4..8])];
    if !layout.halves {
        sums = [sums[0].add(sums[1]), zero];
    }
    for (field, sum) in fields[9..].iter_mut().zip(sums) {
        *field = match layout.bias {
            0 => sum.to_float(),
            bias => sum.to_float().mul(V::splat(-f32::from(bias))).to_integer(),
        };
    }
    fields
}

/// The sum of 16 signed bytes.
#[inline(always)]
fn sum_of_bytes<V: Words>(words: &[V]) -> V {
    let bias = V::splat_word(128 * EACH_BYTE);
    V::dot(
        &[words[0] ^ bias, words[1] ^ bias, words[2] ^ bias, words[3] ^ bias],
        &[EACH_BYTE; 4],
        -128 * 16,
        255,
    )
}
