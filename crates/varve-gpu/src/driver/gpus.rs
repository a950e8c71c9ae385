//! Finds the GPUs of both vendors.

use std::sync::Once;

use cudarc::driver::sys::{self, CUresult};

use super::wddm::{self, Luid, VideoMemory};
use super::{Architecture, Error, Nvml, Result, Vendor, cuda, hip};

/// What a GPU says about itself before a context exists.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GpuInfo {
    /// Its number. NVIDIA's GPUs come first, as nvidia-smi numbers them when none is hidden, and then AMD's.
    pub index: usize,
    /// The product name.
    pub name: String,
    /// Its vendor and generation.
    pub architecture: Architecture,
    /// Streaming multiprocessors, or AMD's workgroup processors.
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
    /// Whether its memory is the PC's RAM.
    pub is_integrated: bool,
    /// `None` unless Windows manages the GPU's memory.
    pub(super) luid: Option<Luid>,
    pub(super) device: sys::CUdevice,
}

impl GpuInfo {
    /// Who made it.
    pub fn vendor(&self) -> Vendor {
        self.architecture.vendor()
    }

    pub(super) fn video_memory(&self) -> Option<VideoMemory> {
        wddm::video_memory(self.luid?)
    }
}

/// The newest CUDA version that the driver supports, or the version of HIP, as (major, minor). `None` without one.
pub fn driver_version(vendor: Vendor) -> Option<(u32, u32)> {
    query_version(vendor).ok().map(|[major, minor, _]| (major, minor))
}

/// The driver's release, as exactly as it is known.
pub(crate) fn describe_driver(vendor: Vendor) -> String {
    let [major, minor, patch] = query_version(vendor).unwrap_or_default();
    let release = match vendor {
        Vendor::Nvidia => Nvml::open().and_then(|nvml| nvml.driver_release()),
        Vendor::Amd => Some(patch.to_string()),
    };
    let release = release.map_or(String::new(), |release| format!(", release {release}"));
    format!("{} {major}.{minor}{release}", vendor.runtime())
}

fn query_version(vendor: Vendor) -> Result<[u32; 3]> {
    let mut version = 0;
    // SAFETY: this call needs no `cuInit`, and `version` is writable.
    unsafe { call!(vendor, cuDriverGetVersion(&mut version))? };
    let version = version as u32;
    Ok(match vendor {
        Vendor::Nvidia => [version / 1000, version % 1000 / 10, 0],
        Vendor::Amd => [version / 10_000_000, version / 100_000 % 100, version % 100_000],
    })
}

/// All GPUs, by their numbers; empty when there is no driver or no GPU.
///
/// It is an error if NVIDIA's driver does not start and there is no other GPU. HIP also comes with the driver of many a
/// processor's graphics, and with other programs, so its failure is only a warning.
pub fn gpus() -> Result<Vec<GpuInfo>> {
    static WARNED: Once = Once::new();
    let warn = |error: Error| {
        WARNED.call_once(|| tracing::warn!("{error}"));
        Vec::new()
    };
    let radeons = gpus_of(Vendor::Amd).unwrap_or_else(warn);
    let mut gpus = match gpus_of(Vendor::Nvidia) {
        Err(error) if radeons.iter().all(|gpu| gpu.is_integrated) => return Err(error),
        found => found.unwrap_or_else(warn),
    };
    gpus.extend(radeons);
    for (index, gpu) in gpus.iter_mut().enumerate() {
        gpu.index = index;
    }
    Ok(gpus)
}

/// One vendor's GPUs in PCI bus order, not yet numbered. A driver that does not start is an error.
pub fn gpus_of(vendor: Vendor) -> Result<Vec<GpuInfo>> {
    // SAFETY: the call has no precondition, and may be repeated.
    match unsafe { call!(vendor, cuInit(0)) } {
        Ok(()) => {}
        Err(Error::NoDriver) => return Ok(Vec::new()),
        Err(error) if error.has_status(CUresult::CUDA_ERROR_NO_DEVICE) => return Ok(Vec::new()),
        Err(error) if error.has_status(CUresult::CUDA_ERROR_STUB_LIBRARY) => {
            let cause = "a CUDA toolkit's stub library is loaded in its place, so take the toolkit's `stubs` folder \
                         off the library path";
            return Err(Error::UnusableDriver(vendor, cause.into()));
        }
        Err(error @ Error::Call { .. }) => return Err(Error::UnusableDriver(vendor, error.to_string())),
        Err(error) => return Err(error),
    }
    // Every function that this crate calls exists from CUDA 12.0 on. HIP's library has its version in its name.
    let [major, minor, _] = query_version(vendor)?;
    if vendor == Vendor::Nvidia && major < 12 {
        return Err(Error::OldDriver { major, minor });
    }
    let mut count = 0;
    // SAFETY: the driver is initialized and `count` is writable.
    match unsafe { call!(vendor, cuDeviceGetCount(&mut count)) } {
        // Some releases of HIP say so only now.
        Err(error) if error.has_status(CUresult::CUDA_ERROR_NO_DEVICE) => return Ok(Vec::new()),
        counted => counted?,
    }
    let describe = match vendor {
        Vendor::Nvidia => cuda::describe,
        Vendor::Amd => hip::describe,
    };
    let mut gpus = (0..count).map(describe).collect::<Result<Vec<_>>>()?;
    gpus.sort_by_key(|gpu| gpu.pci_address);
    Ok(gpus)
}
