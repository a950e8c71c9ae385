//! Memory for activations and for state.

use bytemuck::Pod;
use memmap2::MmapMut;
use varve_device::DeviceError;

/// Floats in a cache line.
const LINE: usize = 16;

/// Temporary buffers, cut from one allocation that only grows.
#[derive(Default)]
pub(crate) struct Arena(Vec<f32>);

impl Arena {
    /// Buffers of the given lengths, each starting on a cache line. They hold whatever was left there.
    pub fn take<const N: usize>(&mut self, lengths: [usize; N]) -> [&mut [f32]; N] {
        let needed = lengths.iter().map(|length| length.next_multiple_of(LINE)).sum::<usize>() + LINE;
        if self.0.len() < needed {
            self.0 = vec![0.0; needed];
        }
        let skipped = self.0.as_ptr().addr().wrapping_neg() / size_of::<f32>() % LINE;
        let mut rest = &mut self.0[skipped..];
        lengths.map(|length| {
            let (buffer, later) = std::mem::take(&mut rest).split_at_mut(length.next_multiple_of(LINE));
            rest = later;
            &mut buffer[..length]
        })
    }
}

/// Zeroed memory that takes up RAM only where it has been written.
pub(crate) struct Lazy {
    map: MmapMut,
    /// Bytes in each of its equal parts.
    part_bytes: usize,
}

impl Lazy {
    /// Reserves `parts` parts, each an array of `T` with the given dimensions. `purpose` is for the error.
    pub fn new<T: Pod>(purpose: &str, parts: usize, dimensions: &[usize]) -> Result<Lazy, DeviceError> {
        let part_bytes = dimensions.iter().fold(size_of::<T>(), |bytes, &size| bytes.saturating_mul(size));
        let bytes = part_bytes.saturating_mul(parts);
        let map = MmapMut::map_anon(bytes).map_err(|error| {
            DeviceError::Failed(format!("cannot reserve {} MiB of RAM for {purpose}: {error}", bytes >> 20))
        })?;
        Ok(Lazy { map, part_bytes })
    }

    /// The bytes of one of the `count` equal pieces of each part.
    pub fn piece_of_each(&mut self, index: usize, count: usize) -> impl Iterator<Item = &mut [u8]> {
        let bytes = self.part_bytes / count;
        self.map.chunks_exact_mut(self.part_bytes).map(move |part| &mut part[index * bytes..][..bytes])
    }

    pub fn part<T: Pod>(&self, index: usize) -> &[T] {
        bytemuck::cast_slice(&self.map[index * self.part_bytes..][..self.part_bytes])
    }

    pub fn part_mut<T: Pod>(&mut self, index: usize) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.map[index * self.part_bytes..][..self.part_bytes])
    }
}
