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
mod look_ups;
pub(crate) mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
pub(crate) mod packed_float;
mod portable;
pub(crate) mod quantized;
mod vector;

pub use isa::Isa;

/// Weight rows that a product kernel takes at a time: a panel.
pub(crate) const PANEL_ROWS: usize = 16;

const LINE_BYTES: usize = 64;

/// A panel's results for one row of activations.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(crate) struct PanelSums(pub [f32; PANEL_ROWS]);

/// Prefetches `bytes` bytes from `address` on into L2. The address need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..bytes.div_ceil(LINE_BYTES) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 processor has this instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.wrapping_add(LINE_BYTES * line).cast()) };
    }
    #[cfg(target_arch = "aarch64")]
    for line in 0..bytes.div_ceil(LINE_BYTES) {
        let address = address.wrapping_add(LINE_BYTES * line);
        // SAFETY: every AArch64 processor has this instruction, and it never faults.
        unsafe {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
        };
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = (address, bytes);
}
