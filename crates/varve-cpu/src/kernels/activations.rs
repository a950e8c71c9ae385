//! Activations in 8 bits, arranged for one format's decoder.

use std::array::from_fn;

use varve_quant::GROUP_VALUES;
use varve_quant::exact::QuantizedGroup;

use super::Isa;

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
    /// For each half, or for the whole in the first: `-bias · Σ q`, or without a bias the bits of `Σ q` as a float.
    pub sums: [i32; 2],
}

/// The order of a strided layout, which is its own inverse.
#[inline(always)]
fn arrange(q: [i8; GROUP_VALUES], layout: Layout) -> [i8; GROUP_VALUES] {
    if layout.strided { from_fn(|i| q[i / 16 * 16 + i % 4 * 4 + i % 16 / 4]) } else { q }
}

impl ActivationGroup {
    #[inline(always)]
    fn new(x: &[f32; GROUP_VALUES], layout: Layout) -> Self {
        let QuantizedGroup { q, dx } = QuantizedGroup::new(x);
        let mut sums = [0; 2];
        for (sum, half) in sums.iter_mut().zip(q.as_chunks::<16>().0) {
            *sum = half.iter().map(|&q| i32::from(q)).sum();
        }
        if !layout.halves {
            sums = [sums[0] + sums[1], 0];
        }
        for sum in &mut sums {
            *sum = if layout.bias == 0 {
                (*sum as f32).to_bits() as i32
            } else {
                -i32::from(layout.bias) * *sum
            };
        }
        ActivationGroup { words: bytemuck::cast(arrange(q, layout)), dx, sums }
    }

    /// The group as the specification has it.
    pub fn plain(&self, layout: Layout) -> QuantizedGroup {
        QuantizedGroup { q: arrange(bytemuck::cast(self.words), layout), dx: self.dx }
    }
}

/// Quantises the chosen `rows` of `x`, which has `columns` values a row, into `out` as `[group][row]`: the
/// order in which a kernel reads them.
pub(crate) fn quantize(
    isa: Isa,
    layout: Layout,
    x: &[f32],
    columns: usize,
    rows: &[usize],
    out: &mut Vec<ActivationGroup>,
) {
    out.resize(columns / GROUP_VALUES * rows.len(), ActivationGroup::default());
    isa.vectorize(
        #[inline(always)]
        || {
            for (place, row) in rows.iter().enumerate() {
                for (group, values) in x[row * columns..][..columns].as_chunks().0.iter().enumerate() {
                    out[group * rows.len() + place] = ActivationGroup::new(values, layout);
                }
            }
        },
    );
}
