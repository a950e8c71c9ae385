//! Turns a kernel's argument struct into the bytes of a launch.

use std::marker::PhantomData;

use super::activations::{Activations, Output};

/// An address as the GPU sees it.
pub type Address = u64;

/// The null pointer, by which a kernel is told that an optional array is absent.
pub const NULL: Address = 0;

/// The address of 32-bit word `index` of an array.
pub fn word(array: Address, index: usize) -> Address {
    array + 4 * index as u64
}

/// A kernel's entry point, which takes one struct `A`.
#[derive(Clone, Copy, Debug)]
pub struct Kernel<A> {
    pub file: &'static str,
    pub name: &'static str,
    args: PhantomData<A>,
}

impl<A> Kernel<A> {
    pub(super) const fn new(file: &'static str, name: &'static str) -> Self {
        Kernel { file, name, args: PhantomData }
    }
}

/// A number for which a kernel has only 32 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0} does not fit the 32 bits that the kernel has for it")]
pub struct TooLarge(pub usize);

impl TooLarge {
    pub fn check(number: usize) -> Result<u32, TooLarge> {
        number.try_into().map_err(|_| TooLarge(number))
    }
}

/// An argument struct, or a field of one.
pub trait Argument {
    /// Its size in the kernel.
    const BYTES: usize;

    /// Writes it to the start of `bytes`, as the kernel lays it out.
    fn write(&self, bytes: &mut [u8]) -> Result<(), TooLarge>;

    fn to_bytes(&self) -> Result<Vec<u8>, TooLarge> {
        let mut bytes = vec![0; Self::BYTES];
        self.write(&mut bytes)?;
        Ok(bytes)
    }
}

impl Argument for Address {
    const BYTES: usize = 8;

    fn write(&self, bytes: &mut [u8]) -> Result<(), TooLarge> {
        bytes[..Self::BYTES].copy_from_slice(&self.to_ne_bytes());
        Ok(())
    }
}

/// A `u32` in the kernel.
impl Argument for usize {
    const BYTES: usize = 4;

    fn write(&self, bytes: &mut [u8]) -> Result<(), TooLarge> {
        bytes[..Self::BYTES].copy_from_slice(&TooLarge::check(*self)?.to_ne_bytes());
        Ok(())
    }
}

impl Argument for f32 {
    const BYTES: usize = 4;

    fn write(&self, bytes: &mut [u8]) -> Result<(), TooLarge> {
        bytes[..Self::BYTES].copy_from_slice(&self.to_ne_bytes());
        Ok(())
    }
}

impl<T: Argument, const N: usize> Argument for [T; N] {
    const BYTES: usize = N * T::BYTES;

    fn write(&self, bytes: &mut [u8]) -> Result<(), TooLarge> {
        self.iter().zip(bytes.chunks_mut(T::BYTES)).try_for_each(|(item, bytes)| item.write(bytes))
    }
}

impl Activations {
    /// The same activations without their first `rows` rows. They must not have the forms by group.
    pub fn skip(self, rows: usize) -> Self {
        let values = (rows * self.stride) as u64;
        let advance = |address: Address, bytes: u64| if address == NULL { NULL } else { address + bytes };
        Activations {
            values: advance(self.values, 4 * values),
            halves: advance(self.halves, 2 * values),
            quants: advance(self.quants, values),
            // 8 bytes for each group of 32 values.
            scales: advance(self.scales, values / 4),
            ..self
        }
    }
}

impl Output {
    /// Stores the products in rows of `stride` values.
    pub fn stored(values: Address, stride: usize) -> Self {
        Output { values, stream_weights: NULL, stride, streams: 0, scale: 1.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::residual::CopyArgs;

    #[test]
    fn fields_follow_the_stamp_and_a_number_is_never_cut_short() {
        let args = CopyArgs { to: 1, from: 2, vectors: 3 };
        assert_eq!(args.to_bytes().unwrap(), [0_u64, 1, 2, 3].map(u64::to_le_bytes).as_flattened());
        assert_eq!(CopyArgs { vectors: 1 << 32, ..args }.to_bytes(), Err(TooLarge(1 << 32)));
    }
}
