//! What can go wrong between this process and a GPU.

use std::ffi::{CStr, c_char};

use cudarc::driver::sys::CUresult;

use super::api::{Status, api};
use super::{Target, Vendor};

/// The result of a driver or compiler call.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure of a driver or of a run-time compiler.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The driver's library is not installed.
    #[error("no NVIDIA driver is installed, nor AMD's HIP runtime")]
    NoDriver,
    /// The driver's library is installed, but it does not load or start.
    #[error("the {0} driver cannot be used: {1}; repair the driver, or run on the CPU with --gpu none")]
    UnusableDriver(Vendor, String),
    /// The driver lacks calls that this crate makes.
    #[error("the NVIDIA driver supports CUDA {major}.{minor}, and 12.0 is needed: update the driver")]
    OldDriver {
        /// The driver's major CUDA version.
        major: u32,
        /// The driver's minor CUDA version.
        minor: u32,
    },
    /// A GPU was asked for by a number that no GPU has.
    #[error("there is no GPU {index}: this machine has {count}")]
    NoSuchGpu {
        /// The number asked for.
        index: usize,
        /// How many GPUs there are.
        count: usize,
    },
    /// A driver call failed.
    #[error("{call} failed: {description}")]
    Call {
        /// The function, and the kernel it concerned if any.
        call: String,
        /// The `CUresult` or `hipError_t` value.
        code: u32,
        /// The driver's name and text for that value.
        description: String,
    },
    /// No compiler suits the driver and the GPU.
    #[error(
        "no {} library can compile for {target} ({reasons}): {}",
        target.vendor().compiler(),
        target.vendor().compiler_advice()
    )]
    NoCompiler {
        /// The architecture asked for.
        target: Target,
        /// Why each library was passed over.
        reasons: String,
    },
    /// A thread for the compiler could not be started.
    #[error("cannot start a thread to compile the kernels: {0}")]
    Thread(String),
    /// The compiler refused a source.
    #[error("could not compile {name}:\n{log}")]
    Compile {
        /// The source's name.
        name: String,
        /// The compiler's log, or the call that failed.
        log: String,
    },
}

impl Error {
    /// Whether a driver call failed with this status.
    pub(super) fn has_status(&self, status: CUresult) -> bool {
        matches!(self, Self::Call { code, .. } if *code == status as Status)
    }

    /// Whether the GPU, or the host's pinnable memory, is full.
    pub(crate) fn is_out_of_memory(&self) -> bool {
        self.has_status(CUresult::CUDA_ERROR_OUT_OF_MEMORY)
    }

    /// Whether another compiler might succeed: this one refused a source, or the driver refused its output.
    pub(super) fn blames_compiler(&self) -> bool {
        let refusals = [
            CUresult::CUDA_ERROR_INVALID_IMAGE,
            CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU,
            CUresult::CUDA_ERROR_INVALID_PTX,
            CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND,
            CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
            CUresult::CUDA_ERROR_JIT_COMPILATION_DISABLED,
        ];
        matches!(self, Self::Compile { .. }) || refusals.into_iter().any(|status| self.has_status(status))
    }

    /// Whether the context may be beyond use. After a fault in a kernel or in the GPU, any call can report it.
    pub(crate) fn is_permanent(&self) -> bool {
        matches!(self, Self::Call { .. }) && !self.is_out_of_memory()
    }

    /// Adds the name of the kernel that a failed call concerned.
    pub(super) fn for_kernel(mut self, name: &str) -> Self {
        if let Self::Call { call, .. } = &mut self {
            *call = format!("{call}({name})");
        }
        self
    }
}

pub(super) fn check(vendor: Vendor, (call, status): (&str, Status)) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS as Status {
        return Ok(());
    }
    let api = api(vendor)?;
    let text = describe(api.cuGetErrorString.function, status).unwrap_or_else(|| "unknown error".into());
    let description = match describe(api.cuGetErrorName.function, status) {
        Some(name) => format!("{text} ({name}, status {status})"),
        None => format!("{text} (status {status})"),
    };
    Err(Error::Call { call: call.to_owned(), code: status, description })
}

/// `cuGetErrorName` or `cuGetErrorString`.
type Describe = unsafe extern "system" fn(Status, *mut *const c_char) -> Status;

fn describe(function: Option<Describe>, status: Status) -> Option<String> {
    let mut text = std::ptr::null();
    // SAFETY: the function takes any number, and stores null or a static C string.
    unsafe {
        function?(status, &mut text);
        (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
    }
}
