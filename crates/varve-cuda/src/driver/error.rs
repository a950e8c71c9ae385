//! What can go wrong between this process and a card.

use std::ffi::{CStr, c_char};

use cudarc::driver::sys::{self, CUresult};

/// The result of a driver or compiler call.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure of the CUDA driver or of NVRTC.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The driver's library is not installed.
    #[error("no NVIDIA driver is installed")]
    NoDriver,
    /// The driver lacks calls that this crate makes.
    #[error("the NVIDIA driver supports CUDA {major}.{minor}, and 12.0 is needed: update the driver")]
    OldDriver {
        /// The driver's major CUDA version.
        major: u32,
        /// The driver's minor CUDA version.
        minor: u32,
    },
    /// A card was asked for by a number that no card has.
    #[error("there is no GPU {index}: this machine has {count}")]
    NoSuchCard {
        /// The number asked for.
        index: usize,
        /// How many cards there are.
        count: usize,
    },
    /// A driver call failed.
    #[error("{call} failed: {description}")]
    Call {
        /// The function, and the kernel it concerned if any.
        call: String,
        /// The `CUresult` value.
        code: u32,
        /// The driver's name and text for that value.
        description: String,
    },
    /// No NVRTC library suits the driver and the card.
    #[error(
        "no NVRTC library can compile for {target} ({reasons}): install the CUDA toolkit or the PyPI \
         package nvidia-cuda-nvrtc, and put its library folder on the loader's path"
    )]
    NoCompiler {
        /// The architecture asked for.
        target: String,
        /// Why each library was passed over.
        reasons: String,
    },
    /// NVRTC refused a source.
    #[error("NVRTC could not compile {name}:\n{log}")]
    Compile {
        /// The source's name.
        name: String,
        /// NVRTC's log, or the call that failed.
        log: String,
    },
}

impl Error {
    /// Whether the card, or the host's pinnable memory, is full.
    pub(crate) fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Call { code, .. } if *code == CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32)
    }

    /// Whether the context may be beyond use. After a fault in a kernel or in the card, any call can report it.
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

pub(super) fn check(call: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text: *const c_char = std::ptr::null();
    // SAFETY: a status came from the driver, so it is loaded; it stores null or a static C string.
    let text = unsafe {
        sys::cuGetErrorString(status, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let description = format!("{} ({status:?})", text.to_string_lossy());
    Err(Error::Call { call: call.to_owned(), code: status as u32, description })
}
