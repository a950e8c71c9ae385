//! What the catalogue's models would do on this PC, by the planner's estimate.

use anyhow::Result;
use varve_engine::{GpuSelection, Hardware, Model, Options, Plan};
use varve_hub::Entry;

use crate::console::roughly;
use crate::home;
use crate::system_info::{GIB, SystemInfo};

/// RAM for the system and for varve's own buffers, beside a model on the CPU.
const SPARE_RAM_BYTES: u64 = 4 << 30;

/// Plans for the PC as if nothing else ran on it, so that an open browser or a running server changes no verdict.
pub struct FitEstimator(Hardware);

/// Where a model would run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    Gpu,
    GpuAndRam,
    /// So many GiB of experts are left to the file.
    GpuAndDisk(f64),
    Cpu,
    /// On the CPU it needs this many GiB of RAM.
    ShortOfRam(f64),
}

/// What is expected of one model.
pub struct FitEstimate {
    pub fit: Placement,
    plan: Plan,
}

impl FitEstimator {
    pub fn of(system: &SystemInfo) -> Result<Self> {
        let mut options = Options::default();
        options.machine.rates_file = home::rates_file();
        let mut hardware = varve_engine::survey(&options).or_else(|error| {
            tracing::warn!("the estimates leave the GPUs out: {error}");
            options.plan.gpus = GpuSelection::None;
            varve_engine::survey(&options)
        })?;
        hardware.ram_bytes = system.ram_bytes;
        for gpu in &mut hardware.gpus {
            let total =
                system.gpus().iter().find(|info| info.index == gpu.index).map(|info| info.total_bytes);
            gpu.free_bytes = total.map_or(gpu.free_bytes, |total| total - gpu.context_bytes);
        }
        Ok(FitEstimator(hardware))
    }

    /// Plans the model as a server with `options`, or on the CPU if the GPUs are too small. Returns `None` if the
    /// catalogue does not know its tensors.
    pub fn estimate(&self, entry: &Entry, options: &Options) -> Option<FitEstimate> {
        self.estimate_model(Model::load(&entry.outline().filter(|_| !entry.is_extra)?).ok()?, options)
    }

    /// As [`Self::estimate`], for a model that is at hand.
    pub fn estimate_model(&self, model: Model, options: &Options) -> Option<FitEstimate> {
        let mut options = options.clone();
        options.plan.concurrent = true;
        let plan = varve_engine::plan(model.clone(), &self.0, &options).or_else(|_| {
            options.plan.gpus = GpuSelection::None;
            varve_engine::plan(model, &self.0, &options)
        });
        plan.ok().map(|plan| FitEstimate { fit: self.fit(&plan), plan })
    }

    fn fit(&self, plan: &Plan) -> Placement {
        let on_file = plan.gpus().map(|gpu| gpu.file_bytes).sum::<u64>();
        let needed = plan.cpu_weight_bytes + SPARE_RAM_BYTES;
        match plan.gpus().count() {
            _ if needed.min(2 * plan.cpu_weight_bytes) > self.0.ram_bytes => {
                Placement::ShortOfRam(needed as f64 / GIB)
            }
            0 => Placement::Cpu,
            _ if on_file > 0 => Placement::GpuAndDisk(on_file as f64 / GIB),
            _ if plan.cpu_layers() > 0 || plan.gpus().any(|gpu| gpu.ram_bytes > 0) => Placement::GpuAndRam,
            _ => Placement::Gpu,
        }
    }
}

impl FitEstimate {
    pub fn is_on_cpu(&self) -> bool {
        self.plan.gpus().count() == 0
    }

    pub fn verdict(&self) -> String {
        match self.fit {
            Placement::Gpu => "fits in VRAM".into(),
            Placement::GpuAndRam => "fits VRAM and RAM".into(),
            Placement::GpuAndDisk(gib) => format!("{:.0} GiB from the SSD", gib.ceil()),
            Placement::Cpu => "runs on the CPU".into(),
            Placement::ShortOfRam(gib) => format!("needs {:.0} GiB of RAM", gib.ceil()),
        }
    }

    /// The decode speed and the prefill speed, rounded, in tok/s.
    pub fn speeds(&self) -> [String; 2] {
        [self.plan.predicted.decode_tok_s, self.plan.predicted.prompt_tok_s].map(roughly)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_moves_from_vram_to_ram_to_the_disk_as_the_pc_shrinks() {
        let entry = varve_hub::catalogue().iter().find(|entry| entry.name == "iq2_xs").unwrap();
        let verdict = |(gpu, vram_gib, ram_gib): (&str, u64, u64)| {
            let mut hardware = Hardware::typical(6, ram_gib << 30);
            hardware.gpus.push(varve_engine::Gpu { free_bytes: vram_gib << 30, ..gpu.parse().unwrap() });
            FitEstimator(hardware).estimate(entry, &Options::default()).unwrap().verdict()
        };
        let pcs = [
            ("h100", 79, 16),
            ("rtx3060", 11, 64),
            ("rtx3060", 11, 16),
            ("rtx2060", 3, 64),
            ("rtx2060", 3, 16),
        ];
        let [vram, ram, disk, cpu, short] = pcs.map(verdict);
        assert_eq!([vram, ram, cpu], ["fits in VRAM", "fits VRAM and RAM", "runs on the CPU"]);
        assert!(disk.ends_with("from the SSD") && short.starts_with("needs 4"), "{disk}; {short}");
    }
}
