//! Memory that a GPU can address: its own, pinned host memory, and registered host memory.
//!
//! The driver does not promise that freeing waits for queued work, so each owner waits for its streams first.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys;

use super::budget::PinnedBytes;
use super::hip::{HOST_MALLOC_COHERENT, Mapping};
use super::{Context, Result, Vendor};

/// An uninitialized allocation in VRAM, aligned to 256 bytes.
#[derive(Debug)]
pub struct Buffer {
    context: Arc<Context>,
    address: u64,
    len: usize,
}

impl Buffer {
    /// Allocates `len` bytes, which may be none.
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        context.bind()?;
        let mut address = 0;
        // SAFETY: a context is bound and `address` is writable.
        unsafe { call!(context.vendor(), cuMemAlloc_v2(&mut address, len.max(1)))? };
        Ok(Self { context: context.clone(), address, len })
    }

    /// The first byte's address on the GPU.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and its owner has waited for the work that uses it.
        self.context.release(|| unsafe { call!(self.context.vendor(), cuMemFree_v2(self.address)) });
    }
}

/// Zeroed, pinned host memory that every GPU can address and the CPU reads at full speed.
#[derive(Debug)]
pub struct HostBuffer {
    context: Arc<Context>,
    pointer: *mut c_void,
    address: u64,
    len: usize,
    mapping: Option<Mapping>,
    _pinned: PinnedBytes,
}

// SAFETY: the memory belongs to no thread and is handed out only as a raw pointer.
unsafe impl Send for HostBuffer {}
// SAFETY: as above.
unsafe impl Sync for HostBuffer {}

impl HostBuffer {
    /// Allocates `len` bytes, which may be none.
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        context.bind()?;
        let coherent = if context.vendor() == Vendor::Amd { HOST_MALLOC_COHERENT } else { 0 };
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP | coherent;
        let mut pointer = std::ptr::null_mut();
        // SAFETY: a context is bound and `pointer` is writable.
        let _pinned = PinnedBytes::count(len, unsafe {
            call!(context.vendor(), cuMemHostAlloc(&mut pointer, len.max(1), flags))
        })?;
        // SAFETY: the call has succeeded, so `pointer` has `len` writable bytes.
        unsafe { pointer.cast::<u8>().write_bytes(0, len) };
        let mut buffer = Self { context: context.clone(), pointer, address: 0, len, mapping: None, _pinned };
        // SAFETY: the memory was allocated as mapped.
        unsafe { call!(context.vendor(), cuMemHostGetDevicePointer_v2(&mut buffer.address, pointer, 0))? };
        buffer.mapping = note_mapping(context, buffer.address, len, pointer);
        Ok(buffer)
    }

    /// The first byte as the CPU sees it.
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.pointer.cast()
    }

    /// The first byte as the GPU sees it.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size in bytes.
    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        // This comes first, since another thread may get the address as soon as it is free.
        self.mapping = None;
        // SAFETY: the allocation is ours, and its owner has waited for the work that uses it.
        self.context.release(|| unsafe { call!(self.context.vendor(), cuMemFreeHost(self.pointer)) });
    }
}

/// Keeps the caller's host memory pinned and addressable by every GPU.
#[derive(Debug)]
pub struct Registration {
    context: Arc<Context>,
    pointer: *mut c_void,
    address: u64,
    mapping: Option<Mapping>,
    _pinned: PinnedBytes,
}

// SAFETY: the pointer only identifies the range to the driver, from any thread.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Registration {
    /// Registers `len` bytes at `pointer`. A range that overlaps a registered one is refused.
    ///
    /// # Safety
    /// The range must be mapped writable until the registration is dropped, and the GPU must not write
    /// to bytes that a Rust reference covers.
    pub unsafe fn new(context: &Arc<Context>, pointer: *mut u8, len: usize) -> Result<Self> {
        context.bind()?;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        let pointer = pointer.cast();
        // SAFETY: a context is bound and the caller vouches for the range.
        let _pinned = PinnedBytes::count(len, unsafe {
            call!(context.vendor(), cuMemHostRegister_v2(pointer, len, flags))
        })?;
        let mut registration = Self { context: context.clone(), pointer, address: 0, mapping: None, _pinned };
        // SAFETY: the range was registered as mapped.
        unsafe {
            call!(context.vendor(), cuMemHostGetDevicePointer_v2(&mut registration.address, pointer, 0))?
        };
        registration.mapping = note_mapping(context, registration.address, len, pointer);
        Ok(registration)
    }

    /// The first byte as the GPU sees it.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.mapping = None;
        // SAFETY: the range is registered, and its owner has waited for the work that uses it.
        self.context.release(|| unsafe { call!(self.context.vendor(), cuMemHostUnregister(self.pointer)) });
    }
}

fn note_mapping(context: &Context, address: u64, len: usize, pointer: *mut c_void) -> Option<Mapping> {
    (context.vendor() == Vendor::Amd).then(|| Mapping::new(address, len, pointer.expose_provenance() as u64))
}
