//! The calls that only CUDA has, or that HIP makes in another way.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUdevice_attribute::*, CUfunction_attribute::*};

use super::Vendor::Nvidia;
use super::wddm::{self, Luid};
use super::{Architecture, Capability, GpuInfo, Launch, Result};

/// What a block may have without opting in. A GPU that has no more, as Pascal, may report 0 for the option.
const USUAL_SHARED_BYTES: u32 = 48 << 10;

pub(super) fn describe(ordinal: i32) -> Result<GpuInfo> {
    let mut device = 0;
    let mut name = [0u8; 256];
    let mut total_bytes = 0;
    // SAFETY: the driver is initialized; the outputs are writable and the name's length is given.
    unsafe {
        call!(Nvidia, cuDeviceGet(&mut device, ordinal))?;
        call!(Nvidia, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
        call!(Nvidia, cuDeviceTotalMem_v2(&mut total_bytes, device))?;
    }
    let attribute = |which| -> Result<u32> {
        let mut value = 0;
        // SAFETY: `device` came from the driver and `value` is writable.
        unsafe { call!(Nvidia, cuDeviceGetAttribute(&mut value, which, device))? };
        Ok(value as u32)
    };
    let mut luid = Luid::default();
    // Elsewhere the call fails, which compute-sanitizer reports as an error of the program.
    let may_have_luid = wddm::is_present();
    // SAFETY: `device` came from the driver, and the outputs are writable for the 8 and 4 bytes that they take.
    let has_luid = may_have_luid
        && unsafe { call!(Nvidia, cuDeviceGetLuid(luid.as_mut_ptr().cast(), &mut 0, device)) }.is_ok();
    Ok(GpuInfo {
        index: ordinal as usize,
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        architecture: Architecture::Nvidia(Capability(
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        )),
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
        is_integrated: attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
        luid: has_luid.then_some(luid),
        device,
    })
}

/// Allows a kernel all the dynamic shared memory that its static use leaves.
///
/// # Safety
/// `kernel` must be loaded in the bound context.
pub(super) unsafe fn allow_shared_memory(kernel: sys::CUfunction, gpu: &GpuInfo) -> Result<()> {
    let mut static_bytes = 0;
    // SAFETY: the caller vouches for the kernel, and the output is writable.
    unsafe {
        call!(Nvidia, cuFuncGetAttribute(&mut static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel))?;
        let dynamic_bytes = gpu.max_shared_bytes as i32 - static_bytes;
        call!(
            Nvidia,
            cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_bytes)
        )
    }
}

/// # Safety
/// `kernel` and `stream` must be alive in the bound context.
pub(super) unsafe fn launch(
    kernel: sys::CUfunction,
    stream: sys::CUstream,
    launch: Launch,
    args: &[u8],
) -> Result<()> {
    // SAFETY: the attribute is plain data, and zero is its "ignore" id.
    let mut attribute: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
    attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute.value.programmaticStreamSerializationAllowed = 1;
    let config = sys::CUlaunchConfig {
        gridDimX: launch.grid[0],
        gridDimY: launch.grid[1],
        gridDimZ: launch.grid[2],
        blockDimX: launch.threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: launch.shared_bytes,
        hStream: stream,
        attrs: &mut attribute,
        numAttrs: u32::from(launch.overlap),
    };
    // Passed as a sized buffer, so that the driver never reads past `args`.
    const BUFFER_POINTER: usize = 1;
    const BUFFER_SIZE: usize = 2;
    let mut len = args.len();
    let mut extra: [*mut c_void; 5] = [
        std::ptr::without_provenance_mut(BUFFER_POINTER),
        args.as_ptr().cast_mut().cast(),
        std::ptr::without_provenance_mut(BUFFER_SIZE),
        (&raw mut len).cast(),
        null_mut(),
    ];
    // SAFETY: the driver copies the configuration and the argument before it returns.
    unsafe { call!(Nvidia, cuLaunchKernelEx(&config, kernel, null_mut(), extra.as_mut_ptr())) }
}
