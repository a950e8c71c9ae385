//! Compiled code on a GPU, and its kernels.

use std::ffi::CString;
use std::sync::Arc;

use cudarc::driver::sys;

use super::{Context, Result, Vendor, cuda};

/// A loaded binary. Clones share it.
#[derive(Debug, Clone)]
pub struct Module(Arc<Loaded>);

#[derive(Debug)]
struct Loaded {
    context: Arc<Context>,
    raw: sys::CUmodule,
}

// SAFETY: the driver lets any thread use a module.
unsafe impl Send for Loaded {}
// SAFETY: as above.
unsafe impl Sync for Loaded {}

impl Module {
    /// Loads a binary made by [`Compiler`](super::Compiler).
    pub fn load(context: &Arc<Context>, binary: &[u8]) -> Result<Self> {
        context.bind()?;
        // The driver wants ELF headers aligned, and PTX ended by a zero.
        let mut aligned = vec![0u64; binary.len() / 8 + 8];
        bytemuck::cast_slice_mut(&mut aligned)[..binary.len()].copy_from_slice(binary);
        let mut raw = std::ptr::null_mut();
        // SAFETY: a context is bound, and the binary outlives the call.
        unsafe { call!(context.vendor(), cuModuleLoadData(&mut raw, aligned.as_ptr().cast()))? };
        Ok(Self(Arc::new(Loaded { context: context.clone(), raw })))
    }

    /// Finds a kernel, and allows it all the dynamic shared memory that its static use leaves.
    pub fn function(&self, name: &str) -> Result<Function> {
        self.find(name).map_err(|error| error.for_kernel(name))
    }

    fn find(&self, name: &str) -> Result<Function> {
        let context = &self.0.context;
        context.bind()?;
        let symbol = CString::new(name).unwrap_or_default();
        let mut raw = std::ptr::null_mut();
        // SAFETY: the module is loaded in the bound context, and the output is writable.
        unsafe {
            call!(context.vendor(), cuModuleGetFunction(&mut raw, self.0.raw, symbol.as_ptr()))?;
            // On AMD's GPUs a kernel has all of it without asking.
            if context.vendor() == Vendor::Nvidia {
                cuda::allow_shared_memory(raw, context.info())?;
            }
        }
        Ok(Function { module: self.clone(), raw, name: name.into() })
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and every `Function` of it is gone.
        self.context.release(|| unsafe { call!(self.context.vendor(), cuModuleUnload(self.raw)) });
    }
}

/// An entry point. It keeps its module loaded.
#[derive(Debug, Clone)]
pub struct Function {
    pub(super) module: Module,
    pub(super) raw: sys::CUfunction,
    name: Arc<str>,
}

// SAFETY: the driver lets any thread launch a function.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Function {
    /// The name it was found by.
    pub fn name(&self) -> &str {
        &self.name
    }
}
