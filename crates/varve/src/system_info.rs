//! The PC's memory and GPUs.

use anyhow::{Context, Result};
use varve_gpu::driver::{self, GpuInfo};

pub const GIB: f64 = (1u64 << 30) as f64;

pub struct SystemInfo {
    pub ram_bytes: u64,
    pub available_ram_bytes: u64,
    pub gpus: driver::Result<Vec<GpuInfo>>,
}

impl SystemInfo {
    pub fn probe() -> Result<Self> {
        let ram_bytes = varve_os::installed_ram_bytes().context("cannot ask the system for its memory")?;
        let available_ram_bytes = varve_os::available_ram_bytes().unwrap_or(ram_bytes);
        Ok(SystemInfo { ram_bytes, available_ram_bytes, gpus: driver::gpus() })
    }

    pub fn gpus(&self) -> &[GpuInfo] {
        self.gpus.as_deref().unwrap_or_default()
    }
}

impl std::fmt::Display for SystemInfo {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let cores = varve_cpu::physical_cores();
        let ram = self.ram_bytes as f64 / GIB;
        write!(f, "{}, {cores} cores; {ram:.0} GiB of RAM", varve_cpu::cpu_model())?;
        match &self.gpus {
            Err(error) => write!(f, "; {error}"),
            Ok(gpus) if gpus.is_empty() => write!(f, "; no GPU"),
            Ok(gpus) => gpus
                .iter()
                .try_for_each(|gpu| write!(f, "; {}, {:.0} GiB", gpu.name, gpu.total_bytes as f64 / GIB)),
        }
    }
}
