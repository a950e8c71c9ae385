//! The calls that only HIP has, or that CUDA makes in another way.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_uint};
use std::ptr::null_mut;
use std::sync::{PoisonError, RwLock};

use cudarc::driver::sys;

use super::Vendor::Amd;
use super::wddm::Luid;
use super::{Architecture, Error, Gfx, GpuInfo, Launch, Result};

/// `hipHostMallocCoherent`. Without it, the GPU may cache host memory until a kernel ends.
pub(super) const HOST_MALLOC_COHERENT: c_uint = 0x4000_0000;

/// The values of `hipMemcpyKind`, by whether the source and whether the destination is on the GPU.
pub(super) const COPY_KINDS: [[c_uint; 2]; 2] = [[0, 1], [2, 3]];

/// The most bytes that a kernel's arguments can have.
const MAX_ARGUMENT_BYTES: usize = 4096;

/// `hipDeviceProp_tR0600`, whose layout is fixed from HIP 6.0 on. The fields that varve does not read are left unnamed.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Zeroable)]
pub(super) struct DeviceProperties {
    pub name: [u8; 256],
    _uuid: [u32; 4],
    pub luid: Luid,
    _node_mask: u32,
    pub total_global_mem: usize,
    pub shared_mem_per_block: usize,
    _launch_limits: [u32; 11],
    pub clock_rate: u32,
    _alignments: [u32; 9],
    pub multi_processor_count: u32,
    _timeout: u32,
    pub integrated: u32,
    _textures: [u32; 46],
    pub pci_bus_id: u32,
    pub pci_device_id: u32,
    pub pci_domain_id: u32,
    _features: [u32; 141],
    pub gcn_arch_name: [u8; 256],
    _rest: [u32; 14],
}

pub(super) fn describe(device: i32) -> Result<GpuInfo> {
    let mut properties: DeviceProperties = bytemuck::Zeroable::zeroed();
    // SAFETY: the runtime is initialized, and the structure is writable and has HIP's layout.
    unsafe { call!(Amd, hipGetDevicePropertiesR0600(&mut properties, device))? };
    let text =
        |bytes: &[u8]| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned();
    let gfx: Gfx =
        text(&properties.gcn_arch_name).parse().map_err(|cause| Error::UnusableDriver(Amd, cause))?;
    let luid = Some(properties.luid).filter(|&luid| luid != Luid::default());
    Ok(GpuInfo {
        index: device as usize,
        name: text(&properties.name),
        architecture: Architecture::Amd(gfx),
        sm_count: properties.multi_processor_count,
        clock_khz: properties.clock_rate,
        total_bytes: properties.total_global_mem as u64,
        max_shared_bytes: properties.shared_mem_per_block as u32,
        pci_address: [properties.pci_domain_id, properties.pci_bus_id, properties.pci_device_id],
        // Windows has one for every GPU, whatever HIP reports.
        has_watchdog: cfg!(windows) || luid.is_some(),
        is_integrated: properties.integrated != 0 || gfx.is_of_a_processor(),
        luid,
        device,
    })
}

/// # Safety
/// `kernel` and `stream` must be alive on the bound GPU.
pub(super) unsafe fn launch(
    kernel: sys::CUfunction,
    stream: sys::CUstream,
    launch: Launch,
    args: &[u8],
) -> Result<()> {
    // HIP reads as many bytes as the kernel declares, however many it is given.
    let mut padded = [0u64; MAX_ARGUMENT_BYTES / 8];
    bytemuck::cast_slice_mut(&mut padded)[..args.len()].copy_from_slice(args);
    let parameters = &mut [padded.as_mut_ptr().cast()];
    let Launch { grid: [x, y, z], threads, shared_bytes, overlap: _ } = launch;
    // SAFETY: the runtime copies the one argument before it returns, also in a capture.
    unsafe {
        call!(
            Amd,
            hipModuleLaunchKernel(
                kernel,
                x,
                y,
                z,
                threads,
                1,
                1,
                shared_bytes,
                stream,
                parameters.as_mut_ptr(),
                null_mut()
            )
        )
    }
}

/// All mapped host memory: by its address on the GPU, its length and its address on the host.
static MAPPINGS: RwLock<BTreeMap<u64, (usize, u64)>> = RwLock::new(BTreeMap::new());

/// Lets [`copy`] know some mapped host memory for as long as it lives.
#[derive(Debug)]
pub(super) struct Mapping(u64);

impl Mapping {
    pub fn new(address: u64, len: usize, on_host: u64) -> Self {
        MAPPINGS.write().unwrap_or_else(PoisonError::into_inner).insert(address, (len, on_host));
        Mapping(address)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        MAPPINGS.write().unwrap_or_else(PoisonError::into_inner).remove(&self.0);
    }
}

fn on_host(address: u64) -> Option<u64> {
    let mappings = MAPPINGS.read().unwrap_or_else(PoisonError::into_inner);
    let (&start, &(len, on_host)) = mappings.range(..=address).next_back()?;
    (address - start < len as u64).then(|| on_host + (address - start))
}

/// Under Windows, a copy to the GPU's address of host memory does not arrive. So such memory is named by its address on
/// the host, with the direction that goes with it.
///
/// # Safety
/// `stream` must be alive, and no Rust reference may cover the destination.
pub(super) unsafe fn copy(to: u64, from: u64, len: usize, stream: sys::CUstream) -> Result<()> {
    let [host_to, host_from] = [to, from].map(on_host);
    let kind = COPY_KINDS[usize::from(host_from.is_none())][usize::from(host_to.is_none())];
    // SAFETY: the caller vouches for the stream and the destination, and a host address stands for the same bytes.
    unsafe { call!(Amd, hipMemcpyAsync(host_to.unwrap_or(to), host_from.unwrap_or(from), len, kind, stream)) }
}
