//! The sensors of the GPUs in use.

use std::sync::Arc;
use std::time::{Duration, Instant};

use varve_device::{Backend, Sensors};
use varve_plan::Plan;

/// A reading is reused for this long, because the driver takes locks for each one.
const MAX_AGE: Duration = Duration::from_millis(900);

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

pub struct GpuSensors {
    backend: Arc<dyn Backend>,
    readings: Vec<GpuReading>,
    read_at: Option<Instant>,
}

impl GpuSensors {
    pub fn new(backend: Arc<dyn Backend>, plan: &Plan) -> Self {
        let used: Vec<_> = plan.gpus().map(|gpu| gpu.index).collect();
        // Probing starts the driver, which an engine on the CPU must leave alone.
        let all = if used.is_empty() { Vec::new() } else { backend.probe().unwrap_or_default() };
        let readings = all.into_iter().filter(|gpu| used.contains(&gpu.index)).map(|gpu| GpuReading {
            index: gpu.index,
            name: gpu.name,
            total_bytes: gpu.memory_bytes,
            sensors: Sensors::default(),
        });
        GpuSensors { readings: readings.collect(), backend, read_at: None }
    }

    pub fn read(&mut self) -> Vec<GpuReading> {
        if self.read_at.is_none_or(|time| time.elapsed() >= MAX_AGE) {
            for reading in &mut self.readings {
                reading.sensors = self.backend.sensors(reading.index);
            }
            self.read_at = Some(Instant::now());
        }
        self.readings.clone()
    }
}
