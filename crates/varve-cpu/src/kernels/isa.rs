//! The choice of an instruction set at run time.

use std::fmt;
use std::sync::LazyLock;

use super::activations::Quantization;
#[cfg(target_arch = "aarch64")]
use super::neon;
use super::packed_float::PackedProduct;
use super::portable;
use super::quantized::{Decoder, PanelProduct};
use super::vector::{FloatKernel, Floats};
#[cfg(target_arch = "x86_64")]
use super::{avx2, avx512};

/// An instruction set that this processor supports. Matrix products give the same bits on all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Level {
    Portable,
    #[cfg(target_arch = "aarch64")]
    Neon,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    AvxVnni,
    /// Codebooks are searched with byte permutations; with `gathers`, the large ones are read from memory.
    #[cfg(target_arch = "x86_64")]
    Avx512 {
        gathers: bool,
    },
}

impl Isa {
    /// Every instruction set that the processor supports, the fastest last.
    pub fn supported() -> Vec<Isa> {
        let portable = std::iter::once(Level::Portable);
        #[cfg(target_arch = "x86_64")]
        let portable = {
            let gathers = avx512::has_fast_gathers();
            let wide = [!gathers, gathers].map(|gathers| Level::Avx512 { gathers });
            portable
                .chain(avx2::is_supported().then_some(Level::Avx2))
                .chain(avx2::has_vnni().then_some(Level::AvxVnni))
                .chain(wide.into_iter().filter(|_| avx512::is_supported()))
        };
        #[cfg(target_arch = "aarch64")]
        let portable = portable.chain(neon::is_supported().then_some(Level::Neon));
        portable.map(Isa).collect()
    }

    /// The fastest instruction set.
    pub fn best() -> Isa {
        static BEST: LazyLock<Isa> = LazyLock::new(|| Isa::supported().pop().unwrap_or(Isa(Level::Portable)));
        *BEST
    }

    /// Whether the kernels take a band of several panels at once when there are few rows of activations.
    pub(crate) fn takes_bands(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 | Level::AvxVnni => true,
            #[cfg(target_arch = "aarch64")]
            Level::Neon => true,
            _ => false,
        }
    }

    /// The kernel for packed floats. AVX2 and NEON have one, because they have too few registers for the plain kernel's tiles.
    pub(crate) fn packed_kernel(self) -> Option<fn(PackedProduct)> {
        match self.0 {
            // SAFETY: an `Isa` is made only for instruction sets that were detected.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 | Level::AvxVnni => Some(|product| unsafe { avx2::multiply_packed(product) }),
            // SAFETY: as above.
            #[cfg(target_arch = "aarch64")]
            Level::Neon => Some(|product| unsafe { neon::multiply_packed(product) }),
            _ => None,
        }
    }

    pub(crate) fn run<K: FloatKernel>(self, kernel: K) -> K::Output {
        match self.0 {
            Level::Portable => portable::run(kernel),
            // SAFETY: an `Isa` is made only for instruction sets that were detected.
            #[cfg(target_arch = "aarch64")]
            Level::Neon => unsafe { neon::run(kernel) },
            // SAFETY: an `Isa` is made only for instruction sets that were detected.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 | Level::AvxVnni => unsafe { avx2::run(kernel) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 { .. } => unsafe { avx512::run(kernel) },
        }
    }

    pub(crate) fn quantize(self, quantization: Quantization) {
        match self.0 {
            Level::Portable => portable::quantize(quantization),
            // SAFETY: an `Isa` is made only for instruction sets that were detected.
            #[cfg(target_arch = "aarch64")]
            Level::Neon => unsafe { neon::quantize(quantization) },
            // SAFETY: an `Isa` is made only for instruction sets that were detected.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 | Level::AvxVnni => unsafe { avx2::quantize(quantization) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 { .. } => unsafe { avx512::quantize(quantization) },
        }
    }

    pub(super) fn multiply<D: Decoder>(self, product: PanelProduct) {
        match self.0 {
            Level::Portable => portable::multiply(D::FORMAT, product),
            // SAFETY: an `Isa` is made only for instruction sets that were detected.
            #[cfg(target_arch = "aarch64")]
            Level::Neon => unsafe { neon::multiply::<D>(product) },
            // SAFETY: an `Isa` is made only for instruction sets that were detected.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { avx2::multiply::<D>(product) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::AvxVnni => unsafe { avx2::multiply_with_vnni::<D>(product) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 { gathers } => unsafe {
                if const { D::CODEBOOK_ENTRIES >= avx512::LARGE_CODEBOOK } && gathers {
                    avx512::multiply::<D, true>(product)
                } else {
                    avx512::multiply::<D, false>(product)
                }
            },
        }
    }

    /// Runs plain code compiled for this instruction set. The closure must be `#[inline(always)]`.
    pub(crate) fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        struct Plain<F>(F);
        impl<R, F: FnOnce() -> R> FloatKernel for Plain<F> {
            type Output = R;

            #[inline(always)]
            fn run<V: Floats>(self) -> R {
                self.0()
            }
        }
        self.run(Plain(work))
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self.0 {
            Level::Portable => "portable",
            #[cfg(target_arch = "aarch64")]
            Level::Neon => "NEON",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Level::AvxVnni => "AVX-VNNI",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 { gathers: false } => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 { gathers: true } => "AVX-512 gather",
        })
    }
}
