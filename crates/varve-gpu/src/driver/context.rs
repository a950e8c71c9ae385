//! Finds the GPUs and opens their primary contexts.

use std::ffi::CStr;
use std::fmt;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute::*, CUresult};

use super::wddm::{self, Luid, VideoMemory};
use super::{Error, Nvml, Result};

/// What a block may have without opting in. A GPU that has no more, as Pascal, may report 0 for the option.
const USUAL_SHARED_BYTES: u32 = 48 << 10;

/// A GPU's compute capability.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Capability(
    /// Ten times the major version plus the minor one, as in `sm_86`.
    pub u32,
);

impl Capability {
    /// The P100's, which is the least that the kernels run on.
    pub const OLDEST: Capability = Capability(60);
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 / 10, self.0 % 10)
    }
}

/// What a GPU says about itself before a context exists.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GpuInfo {
    /// Its number in PCI bus order, as nvidia-smi shows it when no GPU is hidden.
    pub index: usize,
    /// The product name.
    pub name: String,
    /// The compute capability.
    pub capability: Capability,
    /// Streaming multiprocessors.
    pub sm_count: u32,
    /// Their highest clock.
    pub clock_khz: u32,
    /// VRAM, used or not.
    pub total_bytes: u64,
    /// The most shared memory that one block can opt in to, static and dynamic together.
    pub max_shared_bytes: u32,
    /// PCI domain, bus and device.
    pub pci_address: [u32; 3],
    /// Whether the system resets the GPU when a submission takes too long.
    pub has_watchdog: bool,
    /// `None` unless Windows manages the GPU's memory.
    luid: Option<Luid>,
    device: sys::CUdevice,
}

impl GpuInfo {
    pub(super) fn video_memory(&self) -> Option<VideoMemory> {
        wddm::video_memory(self.luid?)
    }
}

/// The newest CUDA version that the driver supports, as (major, minor); `None` without a driver.
pub fn driver_version() -> Option<(u32, u32)> {
    query_version().ok()
}

/// The driver's release, as exactly as it is known.
pub(crate) fn describe_driver() -> String {
    let (major, minor) = driver_version().unwrap_or_default();
    let release = Nvml::open().and_then(|nvml| nvml.driver_release());
    format!("CUDA {major}.{minor}{}", release.map_or(String::new(), |release| format!(", release {release}")))
}

fn query_version() -> Result<(u32, u32)> {
    let mut version = 0;
    // SAFETY: this call needs no `cuInit`, and `version` is writable.
    unsafe { call!(cuDriverGetVersion(&mut version))? };
    Ok((version as u32 / 1000, version as u32 % 1000 / 10))
}

/// The GPUs in PCI bus order; empty when there is no driver or no GPU. A driver that does not start is an error.
pub fn gpus() -> Result<Vec<GpuInfo>> {
    // SAFETY: the call has no precondition, and may be repeated.
    match unsafe { call!(cuInit(0)) } {
        Ok(()) => {}
        Err(Error::NoDriver) => return Ok(Vec::new()),
        Err(error) if error.has_status(CUresult::CUDA_ERROR_NO_DEVICE) => return Ok(Vec::new()),
        Err(error) if error.has_status(CUresult::CUDA_ERROR_STUB_LIBRARY) => {
            let cause = "a CUDA toolkit's stub library is loaded in its place, so take the toolkit's `stubs` folder \
                         off the library path";
            return Err(Error::UnusableDriver(cause.into()));
        }
        Err(error @ Error::Call { .. }) => return Err(Error::UnusableDriver(error.to_string())),
        Err(error) => return Err(error),
    }
    // Every function that this crate calls exists from 12.0 on.
    let (major, minor) = query_version()?;
    if major < 12 {
        return Err(Error::OldDriver { major, minor });
    }
    let mut count = 0;
    // SAFETY: the driver is initialized and `count` is writable.
    unsafe { call!(cuDeviceGetCount(&mut count))? };
    let mut gpus = (0..count).map(describe).collect::<Result<Vec<_>>>()?;
    gpus.sort_by_key(|gpu| gpu.pci_address);
    for (index, gpu) in gpus.iter_mut().enumerate() {
        gpu.index = index;
    }
    Ok(gpus)
}

fn describe(ordinal: i32) -> Result<GpuInfo> {
    let mut device = 0;
    let mut name = [0u8; 256];
    let mut total_bytes = 0;
    // SAFETY: the driver is initialized; the outputs are writable and the name's length is given.
    unsafe {
        call!(cuDeviceGet(&mut device, ordinal))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
        call!(cuDeviceTotalMem_v2(&mut total_bytes, device))?;
    }
    let attribute = |which| -> Result<u32> {
        let mut value = 0;
        // SAFETY: `device` came from the driver and `value` is writable.
        unsafe { call!(cuDeviceGetAttribute(&mut value, which, device))? };
        Ok(value as u32)
    };
    let mut luid = Luid::default();
    // Elsewhere the call fails, which compute-sanitizer reports as an error of the program.
    let may_have_luid = wddm::is_present();
    // SAFETY: `device` came from the driver, and the outputs are writable for the 8 and 4 bytes that they take.
    let has_luid =
        may_have_luid && unsafe { call!(cuDeviceGetLuid(luid.as_mut_ptr().cast(), &mut 0, device)) }.is_ok();
    Ok(GpuInfo {
        index: ordinal as usize,
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        capability: Capability(
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ),
        sm_count: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        clock_khz: attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?,
        total_bytes: total_bytes as u64,
        max_shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
            .max(USUAL_SHARED_BYTES),
        pci_address: [
            attribute(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
            attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
            attribute(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?,
        ],
        has_watchdog: attribute(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)? != 0,
        luid: has_luid.then_some(luid),
        device,
    })
}

/// A reference to a GPU's primary context. Opening one GPU twice shares the context.
#[derive(Debug)]
pub struct Context {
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
        super::api::api()?;
        let gpus = gpus()?;
        let info = gpus.get(index).ok_or(Error::NoSuchGpu { index, count: gpus.len() })?.clone();
        let mut raw = std::ptr::null_mut();
        // SAFETY: the device came from the driver and `raw` is writable.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut raw, info.device))? };
        Ok(Arc::new(Self { raw, info }))
    }

    /// Makes this the calling thread's context.
    pub(super) fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained for as long as `self` lives.
        unsafe { call!(cuCtxSetCurrent(self.raw)) }
    }

    /// Free and total bytes of VRAM by the driver's count, which on Windows leaves out some of what others hold.
    pub fn memory(&self) -> Result<(u64, u64)> {
        self.bind()?;
        let mut free = 0;
        let mut total = 0;
        // SAFETY: a context is bound and the outputs are writable.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total))? };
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
        // SAFETY: balances the retain in `open`; every handle made in the context held an `Arc` to it.
        self.release(|| unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.info.device)) });
    }
}
