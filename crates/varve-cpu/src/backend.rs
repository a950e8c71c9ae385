//! The CPU as a [`Backend`].

use std::sync::{Arc, Mutex, PoisonError};

use varve_device::{
    Attention, Backend, Capabilities, Device, DeviceError, DeviceInfo, Footprint, PrefillScratch, StageSetup,
    StageShape,
};

use crate::arena::StateMemory;
use crate::device::StageState;
use crate::kernels::attention::{HEAD_ALIGNMENT, row_bytes};
use crate::{CpuDevice, Pool, cpu_model, physical_cores};

/// Owns the worker pool. Its threads are pinned to cores, so all stages and engines of a process must share it.
#[derive(Default)]
pub struct CpuBackend {
    pool: Mutex<Option<Arc<Pool>>>,
}

impl CpuBackend {
    /// The pool, which is started on first use. Asking for another number of threads starts a new one.
    pub fn pool(&self, threads: usize) -> Result<Arc<Pool>, DeviceError> {
        let mut current = self.pool.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pool) = current.as_ref().filter(|pool| pool.threads() == threads) {
            return Ok(Arc::clone(pool));
        }
        let pool = Pool::new(threads)
            .map_err(|error| DeviceError::Failed(format!("cannot start the CPU workers: {error}")))?;
        Ok(Arc::clone(current.insert(Arc::new(pool))))
    }
}

impl Backend for CpuBackend {
    fn probe(&self) -> Result<Vec<DeviceInfo>, DeviceError> {
        let memory_bytes = varve_os::available_ram_bytes().unwrap_or(u64::MAX);
        Ok(vec![DeviceInfo { index: 0, name: cpu_model(), compute_units: physical_cores(), memory_bytes }])
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn kv_cell_bytes(&self, attention: &Attention) -> usize {
        let width = attention.head_size.next_multiple_of(HEAD_ALIGNMENT);
        let head_bytes: usize =
            attention.kv_format.bits().into_iter().map(|bits| row_bytes(width, bits)).sum();
        attention.kv_heads * head_bytes
    }

    /// Weights are read through the file's mapping, so only the state counts.
    fn footprint(&self, stage: StageShape) -> Result<Footprint, DeviceError> {
        let mut memory = StateMemory::counting(stage.spec);
        StageState::new(stage.program, &mut memory)?;
        Ok(Footprint { state_bytes: memory.bytes, ..Footprint::default() })
    }

    fn prefill_scratch(&self, _stage: StageShape) -> PrefillScratch {
        PrefillScratch::default()
    }

    fn open(&self, stage: StageShape, setup: StageSetup) -> Result<Box<dyn Device>, DeviceError> {
        let pool = self.pool(setup.threads)?;
        Ok(Box::new(CpuDevice::new(Arc::clone(stage.program), stage.spec.clone(), pool)?))
    }
}
