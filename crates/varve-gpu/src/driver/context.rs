//! An open GPU.

use std::sync::Arc;

use cudarc::driver::sys;

use super::Vendor::{Amd, Nvidia};
use super::{Error, GpuInfo, Result, Vendor, gpus};

/// A reference to a GPU's primary context. Opening one GPU twice shares the context.
#[derive(Debug)]
pub struct Context {
    /// Null with HIP, which knows a GPU by its number alone.
    raw: sys::CUcontext,
    info: GpuInfo,
}

// SAFETY: the driver lets any thread use a context, and locks it internally.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Opens the GPU that [`gpus`] lists at `index`.
    pub fn open(index: usize) -> Result<Arc<Self>> {
        let gpus = gpus()?;
        let info = gpus.get(index).ok_or(Error::NoSuchGpu { index, count: gpus.len() })?.clone();
        let mut raw = std::ptr::null_mut();
        if info.vendor() == Nvidia {
            // SAFETY: the device came from the driver and `raw` is writable.
            unsafe { call!(Nvidia, cuDevicePrimaryCtxRetain(&mut raw, info.device))? };
        }
        Ok(Arc::new(Self { raw, info }))
    }

    /// Makes this the calling thread's context.
    pub(super) fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained for as long as `self` lives.
        unsafe {
            match self.vendor() {
                Nvidia => call!(Nvidia, cuCtxSetCurrent(self.raw)),
                Amd => call!(Amd, hipSetDevice(self.info.device)),
            }
        }
    }

    pub(super) fn vendor(&self) -> Vendor {
        self.info.vendor()
    }

    /// Free and total bytes of VRAM by the driver's count, which on Windows leaves out some of what others hold.
    pub fn memory(&self) -> Result<(u64, u64)> {
        self.bind()?;
        let mut free = 0;
        let mut total = 0;
        // SAFETY: a context is bound and the outputs are writable.
        unsafe { call!(self.vendor(), cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok((free as u64, total as u64))
    }

    /// The GPU's description.
    pub fn info(&self) -> &GpuInfo {
        &self.info
    }

    /// Runs a destructor with this context bound. A failure repeats an error that was already reported.
    pub(super) fn release(&self, destroy: impl FnOnce() -> Result<()>) {
        if let Err(error) = self.bind().and_then(|()| destroy()) {
            tracing::debug!("{error}");
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.vendor() == Nvidia {
            // SAFETY: balances the retain in `open`; every handle made in the context held an `Arc` to it.
            self.release(|| unsafe { call!(Nvidia, cuDevicePrimaryCtxRelease_v2(self.info.device)) });
        }
    }
}
