//! The kernels for processors without a supported instruction set, in plain Rust.

use std::array::from_fn;

use half::{bf16, f16};
use varve_quant::exact::{self, QuantizedGroup};
use varve_quant::{Format, unpack_group};

use super::PANEL_ROWS;
use super::activations::{ActivationGroup, Quantization};
use super::quantized::PanelProduct;
use super::vector::{FloatKernel, Floats};

#[derive(Clone, Copy)]
struct Portable([f32; 8]);

pub(super) fn run<K: FloatKernel>(kernel: K) -> K::Output {
    kernel.run::<Portable>()
}

/// Ignores the layout, which [`multiply`] has no use for.
pub(super) fn quantize(Quantization { x, columns, rows, out, .. }: Quantization) {
    for (place, row) in rows.iter().enumerate() {
        for (index, values) in x[row * columns..][..columns].as_chunks().0.iter().enumerate() {
            let QuantizedGroup { q, dx } = QuantizedGroup::new(values);
            out[index * rows.len() + place] = ActivationGroup { words: bytemuck::cast(q), dx, sums: [0; 2] };
        }
    }
}

/// The specification itself, with each group of weights unpacked once for all activations.
pub(super) fn multiply(format: Format, product: PanelProduct) {
    let PanelProduct { weights, x, sums, .. } = product;
    for (row, weights) in weights.chunks_exact(weights.len() / PANEL_ROWS).enumerate() {
        for (index, x) in x.chunks_exact(sums.len()).enumerate() {
            let group = unpack_group(format, weights, index);
            for (x, sums) in x.iter().zip(sums.iter_mut()) {
                let x = QuantizedGroup { q: bytemuck::cast(x.words), dx: x.dx };
                sums.0[row] = exact::accumulate(format, &group, &x, sums.0[row]);
            }
        }
    }
}

impl Floats for Portable {
    const LANES: usize = 8;

    fn splat(value: f32) -> Self {
        Portable([value; 8])
    }

    fn load_f32(bytes: &[u8]) -> Self {
        Portable(from_fn(|lane| f32::from_le_bytes(bytes.as_chunks().0[lane])))
    }

    fn load_f16(bytes: &[u8]) -> Self {
        Portable(from_fn(|lane| f16::from_le_bytes(bytes.as_chunks().0[lane]).to_f32()))
    }

    fn load_bf16(bytes: &[u8]) -> Self {
        Portable(from_fn(|lane| bf16::from_le_bytes(bytes.as_chunks().0[lane]).to_f32()))
    }

    fn store(self, out: &mut [f32]) {
        out[..8].copy_from_slice(&self.0);
    }

    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Portable(from_fn(|lane| self.0[lane].mul_add(factor.0[lane], addend.0[lane])))
    }

    fn sums(vectors: [Self; 4]) -> [f32; 4] {
        vectors.map(|Portable([a, b, c, d, e, f, g, h])| ((a + e) + (c + g)) + ((b + f) + (d + h)))
    }
}
