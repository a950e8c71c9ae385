//! Host memory that kernels read and write in place.

use std::sync::Arc;
use std::{ptr, slice};

use bytemuck::Pod;

use super::{Context, HostBuffer, Result};

/// Kernels move whole vectors, so they may touch a few bytes past what was asked for.
const GRANULE_BYTES: usize = 256;

/// Pinned memory with an address on the GPU.
///
/// The safe methods copy in and out, so that no Rust reference exists to bytes which a kernel may change. A copy that
/// races with a kernel gives wrong values, so the owner waits for its stream first.
pub struct Mapped(HostBuffer);

impl Mapped {
    /// The memory starts as zeros.
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        Ok(Mapped(HostBuffer::new(context, bytes.max(1).next_multiple_of(GRANULE_BYTES))?))
    }

    /// Where the GPU sees byte `offset`.
    pub fn address(&self, offset: usize) -> u64 {
        self.0.address() + offset as u64
    }

    /// Where the CPU sees byte `offset`, which at least `bytes` follow.
    pub fn pointer(&self, offset: usize, bytes: usize) -> *mut u8 {
        assert!(
            offset.checked_add(bytes).is_some_and(|end| end <= self.0.len()),
            "a range outside the buffer"
        );
        self.0.as_ptr().wrapping_add(offset)
    }

    pub fn write<T: Pod>(&mut self, offset: usize, values: &[T]) {
        let bytes = size_of_val(values);
        // SAFETY: the range lies in the buffer, and `&mut self` rules out a slice of it, so `values` lies elsewhere.
        unsafe { ptr::copy_nonoverlapping(values.as_ptr().cast(), self.pointer(offset, bytes), bytes) };
    }

    pub fn read_into<T: Pod>(&self, offset: usize, values: &mut [T]) {
        let bytes = size_of_val(values);
        // SAFETY: the range lies in the buffer, `values` lies elsewhere as above, and any bytes are a valid `T`.
        unsafe { ptr::copy_nonoverlapping(self.pointer(offset, bytes), values.as_mut_ptr().cast(), bytes) };
    }

    pub fn read<T: Pod>(&self, offset: usize, count: usize) -> Vec<T> {
        let mut values = bytemuck::zeroed_vec(count);
        self.read_into(offset, &mut values);
        values
    }

    /// The first `count` values in place, for data that is too large to copy once more.
    ///
    /// # Safety
    /// No kernel or transfer may read or write the buffer while the slice lives.
    pub unsafe fn as_slice<T: Pod>(&mut self, count: usize) -> &mut [T] {
        let bytes = count * size_of::<T>();
        // SAFETY: the range lies in the buffer, which is initialized. `&mut self` keeps the host's other code away, and
        // the caller keeps the GPU away.
        bytemuck::cast_slice_mut(unsafe { slice::from_raw_parts_mut(self.pointer(0, bytes), bytes) })
    }
}
