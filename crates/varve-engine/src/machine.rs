//! What a process holds on the machine for its engines, and keeps while none of them is loaded.

mod room;

use std::sync::{Arc, Mutex};

use varve_cpu::CpuBackend;
use varve_device::Backend;
use varve_gpu::GpuBackend;
use varve_gpu::driver::Context;
use varve_memory::{EXPERT_READERS, IoPool, MAX_ROW_READERS};
use varve_plan::{Backends, GpuSelection, Hardware, Plan};

use crate::prefix_cache::{CacheHandle, SharedCache, SharedFolder};
use crate::survey::Rates;
use crate::threads::lock;
use crate::{CacheSalt, CacheStatus, Engine, Error, MachineOptions, Options, Result, survey};
pub(crate) use room::Grant;
use room::Grants;

/// The rows of a step and those of the next prefill chunk are read at the same time, and neither may wait.
const ROW_READER_THREADS: usize = 2 * MAX_ROW_READERS;
const MAX_AUTOMATIC_CACHE_RAM_BYTES: u64 = 8 << 30;
const DEFAULT_CACHE_FOLDER_MIB: u64 = 32 << 10;

/// The one owner of the PC's resources: the back ends with the CPU's worker pool, the I/O threads, and the prefix
/// cache with its RAM budget and its folder. It also tells an engine how much VRAM and RAM it may take.
///
/// Any number of engines can be [started on it](Engine::start_on), one start at a time, and it outlives them. A server
/// keeps one while its models are unloaded, so that no other process takes the folder in the meantime.
pub struct Machine {
    pub(crate) cpu: CpuBackend,
    pub(crate) gpu: Arc<dyn Backend>,
    /// Read token embeddings and n-gram rows from the model's file.
    pub(crate) row_readers: IoPool,
    /// Read experts from it.
    pub(crate) expert_readers: IoPool,
    pub(crate) prefix_cache: Arc<SharedCache>,
    pub(crate) cache_folder: Option<SharedFolder>,
    pub(crate) default_owner: Option<CacheSalt>,
    pub(crate) options: MachineOptions,
    /// Whether the user has given the prefix cache's size, so that the planner sets it aside.
    is_cache_size_given: bool,
    grants: Grants,
    /// The contexts of a suspended engine, until the next start. Closing and opening one takes up to a second.
    kept_contexts: Mutex<Vec<Arc<Context>>>,
}

/// The conversations of a model whose engine was [suspended](Machine::suspend). They stay in the prefix cache's RAM
/// until this is dropped, or until the next engine of that model on the same machine takes them over.
#[must_use = "dropping it frees the conversations"]
pub struct Suspended {
    _cache: CacheHandle,
}

impl Machine {
    /// Starts the I/O threads, and locks the folder that the options name for the prefix cache, if any.
    pub fn open(options: &Options) -> Result<Self> {
        let is_cache_size_given = options.plan.conversation_cache_mib.is_some();
        let options = &options.machine;
        let folder_bytes = mib_to_bytes(options.conversation_dir_mib.unwrap_or(DEFAULT_CACHE_FOLDER_MIB));
        let cache_folder = options
            .conversation_dir
            .as_deref()
            .map(|path| SharedFolder::open(path, folder_bytes))
            .transpose()?;
        let start = |name, threads| IoPool::new(name, threads).map_err(Error::system("start a thread"));
        Ok(Machine {
            cpu: CpuBackend::default(),
            gpu: Arc::new(GpuBackend::new(options.kernel_options())),
            row_readers: start("varve-rows", ROW_READER_THREADS)?,
            expert_readers: start("varve-experts", EXPERT_READERS)?,
            prefix_cache: SharedCache::new(cache_folder.as_ref().map_or(0, SharedFolder::last_id)),
            cache_folder,
            default_owner: None,
            options: options.clone(),
            is_cache_size_given,
            grants: Grants::default(),
            kept_contexts: Mutex::default(),
        })
    }

    /// Sets the salt for the saved conversations that record none, which are those in version 1 of the format.
    #[must_use]
    pub fn with_default_owner(self, default_owner: CacheSalt) -> Self {
        Machine { default_owner: Some(default_owner), ..self }
    }

    /// Stops an engine to make room for another one, which should be started next. Unlike dropping the engine, this
    /// keeps its conversations in RAM, as far as the prefix cache's budget goes.
    pub fn suspend(&self, engine: Engine) -> Suspended {
        let cache = engine.cache.clone();
        cache.lock().outlives_engine = true;
        lock(&self.kept_contexts).extend(engine.vram.contexts());
        drop(engine);
        Suspended { _cache: cache }
    }

    /// The prefix cache, summed over all running and suspended engines.
    pub fn cache_status(&self) -> CacheStatus {
        self.prefix_cache.status()
    }

    pub(crate) fn backends(&self) -> Backends<'_> {
        Backends { cpu: &self.cpu, gpu: &self.gpu }
    }

    /// Opens the selected GPUs, and surveys the VRAM and RAM that are free for an engine. The contexts are in the order
    /// of the hardware's GPUs.
    pub(crate) fn open_gpus(&self, selection: &GpuSelection) -> Result<(Hardware, Vec<Arc<Context>>)> {
        let _kept_until_opened = std::mem::take(&mut *lock(&self.kept_contexts));
        let (mut hardware, contexts) = self.survey(selection)?;
        self.grants.all().iter().for_each(|plan| room::set_aside(&mut hardware, plan));
        Ok((hardware, contexts))
    }

    /// The hardware with the memory that the system reports as free.
    fn survey(&self, selection: &GpuSelection) -> Result<(Hardware, Vec<Arc<Context>>)> {
        let contexts = survey::open_gpus(selection)?;
        // Without a GPU no choice depends on the CPU's rates, and a running engine would spoil a measurement.
        let may_measure = !contexts.is_empty() && self.grants.all().is_empty();
        let rates = if may_measure { Rates::MeasureIfDue } else { Rates::Stored };
        let mut hardware = survey::describe(&contexts, self.options.rates_file.as_deref(), rates)?;
        if self.is_cache_size_given {
            // The planner subtracts the whole size, of which this part is taken already.
            hardware.ram_bytes = hardware.ram_bytes.saturating_add(self.cache_status().ram_bytes);
        }
        Ok((hardware, contexts))
    }

    /// The RAM that the prefix cache may take once the model of `plan` is loaded, unless the user has given a size.
    pub(crate) fn prefix_cache_ram_bytes(&self, plan: &Plan, given_mib: Option<u64>) -> u64 {
        if let Some(mib) = given_mib {
            return mib_to_bytes(mib);
        }
        let taken_bytes = self.cache_status().ram_bytes;
        let available = varve_os::available_ram_bytes().map(|bytes| bytes.saturating_add(taken_bytes));
        let others_bytes: u64 = self.grants.all().iter().map(|plan| room::untouched_ram_bytes(plan)).sum();
        automatic_ram(available, plan.cpu_state_bytes + others_bytes)
    }
}

fn mib_to_bytes(mib: u64) -> u64 {
    mib.saturating_mul(1 << 20)
}

/// A quarter of what is `available` with the model loaded, less the KV that is yet to be written.
fn automatic_ram(available: Option<u64>, kv_bytes: u64) -> u64 {
    available.map_or(1 << 30, |bytes| bytes.saturating_sub(kv_bytes) / 4).min(MAX_AUTOMATIC_CACHE_RAM_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_automatic_size_leaves_room_for_kv() {
        let sizes = [0, 8, 13].map(|kv_gib: u64| automatic_ram(Some(12 << 30), kv_gib << 30));
        assert_eq!(sizes, [3 << 30, 1 << 30, 0]);
    }
}
