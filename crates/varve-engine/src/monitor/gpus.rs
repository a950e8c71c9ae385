//! The sensors of the GPUs in use.

use std::time::{Duration, Instant};

use varve_gpu::driver::{self, GpuInfo};
use varve_gpu::{Nvml, Sensors};
use varve_plan::Plan;

/// A reading serves all who look within this time, because the driver takes locks for it.
const SHELF_LIFE: Duration = Duration::from_millis(900);

/// A GPU at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuReading {
    /// Its number in the plan.
    pub index: usize,
    /// Its product name.
    pub name: String,
    /// All its VRAM.
    pub total_bytes: u64,
    /// All `None` without NVML.
    pub sensors: Sensors,
}

pub struct Gpus {
    gpus: Vec<GpuInfo>,
    /// Opened by the first reading, so that only a watched engine loads it.
    nvml: Option<Nvml>,
    last: Option<(Instant, Vec<GpuReading>)>,
}

impl Gpus {
    pub fn new(plan: &Plan) -> Self {
        let used: Vec<_> = plan.gpus().map(|gpu| gpu.index).collect();
        // Listing the GPUs starts the driver, which an engine on the CPU must leave alone.
        let mut gpus = if used.is_empty() { Vec::new() } else { driver::gpus().unwrap_or_default() };
        gpus.retain(|gpu| used.contains(&gpu.index));
        Gpus { gpus, nvml: None, last: None }
    }

    pub fn read(&mut self) -> Vec<GpuReading> {
        match &self.last {
            Some((when, readings)) if when.elapsed() < SHELF_LIFE => return readings.clone(),
            None if !self.gpus.is_empty() => self.nvml = Nvml::open(),
            _ => {}
        }
        let read = |gpu: &GpuInfo| GpuReading {
            index: gpu.index,
            name: gpu.name.clone(),
            total_bytes: gpu.total_bytes,
            sensors: self.nvml.as_ref().map(|nvml| nvml.sensors(gpu.pci_address)).unwrap_or_default(),
        };
        let readings: Vec<_> = self.gpus.iter().map(read).collect();
        self.last = Some((Instant::now(), readings.clone()));
        readings
    }
}
