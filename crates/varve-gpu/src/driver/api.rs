//! Loads a vendor's library, and declares the functions that this crate calls.
//!
//! HIP has a twin of nearly every CUDA function, with the same parameters, handles of the same size, and the same
//! numbers for flags and statuses. The rest of the crate therefore names only the CUDA function. `real_hip.rs` checks
//! each pair against HIP's headers.
//!
//! cudarc supplies the types and constants, but not the functions. Its loader prefers `libcuda.so`, which is often
//! a CUDA toolkit's stub, and its functions return an enum, for which a status from a newer driver is undefined
//! behaviour.

use std::error::Error as _;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::sync::LazyLock;

use cudarc::driver::sys::*;
use libloading::Library;

use super::hip::DeviceProperties;
use super::{Error, Result, Vendor, rocm_search};

/// A `CUresult` or a `hipError_t`. Each driver release adds values, so it is a plain number.
pub(super) type Status = u32;

const CUDA_DRIVER: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// A function of one vendor's library.
#[derive(Clone, Copy)]
pub(super) struct Symbol<F> {
    pub name: &'static str,
    /// `None` if the library lacks it.
    pub function: Option<F>,
}

/// `name | twin (parameters)`. A function without a twin belongs to the vendor that its name shows.
macro_rules! functions {
    ($($(#[$attribute:meta])* $name:ident $(| $twin:ident)? ($($parameter:ty),*);)*) => {
        /// The library's functions, with the signatures of `cuda.h`.
        #[allow(non_snake_case)]
        pub(super) struct Api {
            $($(#[$attribute])* pub $name: Symbol<unsafe extern "system" fn($($parameter),*) -> Status>,)*
            _library: Library,
        }

        impl Api {
            fn resolve(library: Library, vendor: Vendor) -> Self {
                Self {
                    $($(#[$attribute])* $name: {
                        let names = [stringify!($name) $(, stringify!($twin))?];
                        let name = names[if vendor == Vendor::Amd { names.len() - 1 } else { 0 }];
                        // SAFETY: the field's type is the function's signature, and the library stays loaded beside it.
                        Symbol { name, function: unsafe { library.get(name) }.ok().map(|f| *f) }
                    },)*
                    _library: library,
                }
            }

            #[cfg(test)]
            pub fn has(&self, name: &str) -> bool {
                [$((self.$name.name, self.$name.function.is_some())),*].contains(&(name, true))
            }
        }

        /// Each function's names, and the types of its parameters.
        #[cfg(test)]
        pub(super) const SIGNATURES: &[(&[&str], &[&str])] =
            &[$((&[stringify!($name) $(, stringify!($twin))?], &[$(stringify!($parameter)),*])),*];
    };
}

functions! {
    cuInit | hipInit(c_uint);
    cuDriverGetVersion | hipRuntimeGetVersion(*mut c_int);
    cuGetErrorName | hipDrvGetErrorName(Status, *mut *const c_char);
    cuGetErrorString | hipDrvGetErrorString(Status, *mut *const c_char);

    cuDeviceGetCount | hipGetDeviceCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDeviceGetLuid(*mut c_char, *mut c_uint, CUdevice);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxSetCurrent(CUcontext);
    hipGetDevicePropertiesR0600(*mut DeviceProperties, c_int);
    hipSetDevice(c_int);

    cuMemGetInfo_v2 | hipMemGetInfo(*mut usize, *mut usize);
    cuMemAlloc_v2 | hipMalloc(*mut CUdeviceptr, usize);
    cuMemFree_v2 | hipFree(CUdeviceptr);
    cuMemHostAlloc | hipHostMalloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost | hipHostFree(*mut c_void);
    cuMemHostGetDevicePointer_v2 | hipHostGetDevicePointer(*mut CUdeviceptr, *mut c_void, c_uint);
    cuMemHostRegister_v2 | hipHostRegister(*mut c_void, usize, c_uint);
    cuMemHostUnregister | hipHostUnregister(*mut c_void);
    cuMemcpyDtoHAsync_v2 | hipMemcpyDtoHAsync(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyHtoDAsync_v2 | hipMemcpyHtoDAsync(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemsetD32Async | hipMemsetD32Async(CUdeviceptr, c_int, usize, CUstream);
    cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream);
    hipMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, c_uint, CUstream);

    cuModuleLoadData | hipModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleUnload | hipModuleUnload(CUmodule);
    cuModuleGetFunction | hipModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuFuncGetAttribute(*mut c_int, CUfunction_attribute, CUfunction);
    cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
    cuLaunchKernelEx(*const CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void);
    hipModuleLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void
    );

    cuStreamCreate | hipStreamCreateWithFlags(*mut CUstream, c_uint);
    cuStreamDestroy_v2 | hipStreamDestroy(CUstream);
    cuStreamSynchronize | hipStreamSynchronize(CUstream);
    cuStreamWaitEvent | hipStreamWaitEvent(CUstream, CUevent, c_uint);
    cuStreamQuery | hipStreamQuery(CUstream);

    cuEventCreate | hipEventCreateWithFlags(*mut CUevent, c_uint);
    cuEventDestroy_v2 | hipEventDestroy(CUevent);
    cuEventQuery | hipEventQuery(CUevent);
    cuEventRecord | hipEventRecord(CUevent, CUstream);
    cuEventSynchronize | hipEventSynchronize(CUevent);
    #[cfg(test)]
    cuEventElapsedTime | hipEventElapsedTime(*mut f32, CUevent, CUevent);

    cuStreamBeginCapture_v2 | hipStreamBeginCapture(CUstream, CUstreamCaptureMode);
    cuStreamEndCapture | hipStreamEndCapture(CUstream, *mut CUgraph);
    cuGraphDestroy | hipGraphDestroy(CUgraph);
    cuGraphExecDestroy | hipGraphExecDestroy(CUgraphExec);
    cuGraphInstantiateWithFlags | hipGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    cuGraphLaunch | hipGraphLaunch(CUgraphExec, CUstream);
    cuGraphUpload | hipGraphUpload(CUgraphExec, CUstream);
}

/// A vendor's library, which is loaded on first use and never unloaded.
pub(super) fn api(vendor: Vendor) -> Result<&'static Api> {
    static CUDA: LazyLock<Result<Api>> = LazyLock::new(|| load(Vendor::Nvidia, &[CUDA_DRIVER]));
    static HIP: LazyLock<Result<Api>> = LazyLock::new(|| load(Vendor::Amd, &rocm_search::runtimes()));
    match vendor {
        Vendor::Nvidia => &CUDA,
        Vendor::Amd => &HIP,
    }
    .as_ref()
    .map_err(Error::clone)
}

/// The first of `libraries` that loads.
fn load(vendor: Vendor, libraries: &[impl AsRef<Path>]) -> Result<Api> {
    let mut failure = None;
    for path in libraries.iter().map(AsRef::as_ref) {
        let name = path.to_string_lossy();
        // SAFETY: the initializers of the driver's libraries have no precondition.
        match if path.is_absolute() { unsafe { Library::new(path) } } else { open_driver_library(&name) } {
            Ok(library) => return Ok(Api::resolve(library, vendor)),
            Err(error) => failure = failure.or_else(|| load_failure(&name, &error)),
        }
    }
    Err(failure.map_or(Error::NoDriver, |cause| Error::UnusableDriver(vendor, cause)))
}

/// Opens a library of the system or its drivers. Windows would otherwise prefer a copy in the program's folder,
/// and accept one in the working directory.
pub(super) fn open_driver_library(name: &str) -> std::result::Result<Library, libloading::Error> {
    // SAFETY: the initializers of the driver's libraries have no precondition.
    unsafe {
        #[cfg(windows)]
        {
            use libloading::os::windows;
            windows::Library::load_with_flags(name, windows::LOAD_LIBRARY_SEARCH_SYSTEM32).map(Library::from)
        }
        #[cfg(not(windows))]
        Library::new(name)
    }
}

/// Why the library `name` did not load, or `None` if it is simply not installed.
pub(super) fn load_failure(name: &str, error: &libloading::Error) -> Option<String> {
    // The loader reports only text. On Linux, that names a missing dependency in place of the library itself.
    let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
    let is_absent = if cfg!(windows) {
        // This is ERROR_MOD_NOT_FOUND.
        cause.contains("os error 126")
    } else {
        cause.contains(&format!("{name}: ")) && cause.contains("No such file")
    };
    (!is_absent).then_some(cause)
}
