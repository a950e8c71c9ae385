//! What a process holds on the machine for its engines, and keeps while none of them is loaded.

use std::sync::Arc;

use varve_cpu::CpuBackend;
use varve_device::Backend;
use varve_gpu::{GpuBackend, KernelOptions};
use varve_plan::Backends;

use crate::cache::LockedFolder;
use crate::options::Options;
use crate::{CacheSalt, Error, Result};

/// The one owner of what engines must share: the back ends, with the CPU's worker pool, and the prefix cache's folder.
///
/// It outlives the engines that are [started on it](crate::Engine::start_on). A server keeps one while its model is
/// unloaded, so that no other process takes the folder in the meantime.
pub struct Machine {
    pub(crate) cpu: CpuBackend,
    pub(crate) gpu: Arc<dyn Backend>,
    pub(crate) cache_folder: Option<Arc<LockedFolder>>,
    pub(crate) default_owner: CacheSalt,
}

impl Default for Machine {
    /// One that keeps nothing on disk.
    fn default() -> Self {
        Machine {
            cpu: CpuBackend::default(),
            gpu: Arc::new(GpuBackend::default()),
            cache_folder: None,
            default_owner: CacheSalt::default(),
        }
    }
}

impl Machine {
    /// Locks the folder that the options name for the prefix cache, if any.
    pub fn open(options: &Options) -> Result<Self> {
        let lock = |path: &_| LockedFolder::open(path).map_err(Error::conversation_folder(path));
        let kernels = KernelOptions {
            cache: options.machine.kernel_cache.clone(),
            generation: options.machine.kernel_generation,
        };
        Ok(Machine {
            gpu: Arc::new(GpuBackend::new(kernels)),
            cache_folder: options.machine.conversation_dir.as_deref().map(lock).transpose()?,
            ..Machine::default()
        })
    }

    /// Names the salt that gets the conversations in the folder which record none, as those of version 1 do.
    #[must_use]
    pub fn with_default_owner(self, default_owner: CacheSalt) -> Self {
        Machine { default_owner, ..self }
    }

    pub(crate) fn backends(&self) -> Backends<'_> {
        Backends { cpu: &self.cpu, gpu: &self.gpu }
    }
}
