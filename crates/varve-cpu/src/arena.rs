//! Memory for activations and for state.

use bytemuck::Pod;
use memmap2::MmapMut;
use varve_device::{DeviceError, StageSpec};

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

/// Allocates the arrays of a stage's state. The planner's estimate comes from the same calls, made on a
/// [`counting`](Self::counting) instance, so the two cannot disagree.
pub(crate) struct StateMemory<'a> {
    pub spec: &'a StageSpec,
    /// The sum over the arrays so far.
    pub bytes: u64,
    is_counting: bool,
}

impl<'a> StateMemory<'a> {
    pub fn reserving(spec: &'a StageSpec) -> Self {
        StateMemory { spec, bytes: 0, is_counting: false }
    }

    /// Only adds up the sizes. The arrays that it returns have no memory, and must not be read or written.
    pub fn counting(spec: &'a StageSpec) -> Self {
        StateMemory { spec, bytes: 0, is_counting: true }
    }

    /// Reserves `parts` parts, each an array of `T` with the given dimensions. `purpose` is for the error.
    pub fn reserve<T: Pod>(
        &mut self,
        purpose: &str,
        parts: usize,
        dimensions: &[usize],
    ) -> Result<LazyZeroed, DeviceError> {
        let part_bytes = dimensions.iter().fold(size_of::<T>(), |bytes, &size| bytes.saturating_mul(size));
        let bytes = part_bytes.saturating_mul(parts);
        self.bytes = self.bytes.saturating_add(bytes as u64);
        let map = MmapMut::map_anon(if self.is_counting { 0 } else { bytes }).map_err(|error| {
            DeviceError::Failed(format!("cannot reserve {} MiB of RAM for {purpose}: {error}", bytes >> 20))
        })?;
        Ok(LazyZeroed { map, part_bytes })
    }
}

/// Zeroed memory that takes up RAM only where it has been written.
pub(crate) struct LazyZeroed {
    map: MmapMut,
    /// Bytes in each of its equal parts.
    part_bytes: usize,
}

impl LazyZeroed {
    /// Divides each part into `count` equal pieces, and returns piece `index` of every part.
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
