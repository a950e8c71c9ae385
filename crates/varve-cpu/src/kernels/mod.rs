//! The inner loops, each written once over a vector type and compiled for every instruction set.

pub(crate) mod activations;
pub(crate) mod attention;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod codebook_formats;
pub(crate) mod float;
mod isa;
mod linear_formats;
pub(crate) mod math;
mod portable;
pub(crate) mod quantized;
#[cfg(test)]
mod tests;
mod vector;

pub use isa::Isa;

/// Weight rows that a product kernel takes at a time: a panel.
pub(crate) const PANEL_ROWS: usize = 16;

/// A panel's results for one row of activations.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(crate) struct PanelSums(pub [f32; PANEL_ROWS]);
