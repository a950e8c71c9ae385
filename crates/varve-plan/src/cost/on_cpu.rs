//! The time of work on the CPU.

use super::stage::{Chunk, DecodeStep, StageCost, StepTime};
use super::work::{LayerWork, Weights, Workload};
use crate::Hardware;
use crate::routing::{FIXED_SKEW, distinct_experts_share};

/// Handing a job to the workers, and waiting for the last of them.
const JOB_SECONDS: f64 = 8e-6;
/// Jobs in an expert, and in a whole layer.
const EXPERT_JOBS: f64 = 2.0;
const LAYER_JOBS: f64 = 12.0;
/// What each of several cores reaches of the rate of one.
const CORE_EFFICIENCY: f64 = 0.9;
/// Assumed for a disk that has not been measured: an NVMe drive, in reads of an expert's size.
const DISK_BYTES_PER_S: f64 = 2e9;
/// Copies out of the page cache.
const PAGE_CACHE_BYTES_PER_S: f64 = 15e9;

/// The workers, with the RAM and the file behind them.
#[derive(Clone, Copy)]
pub struct CpuCost<'a> {
    hardware: &'a Hardware,
    cores: f64,
    /// From the model's file, part of which may be in the page cache.
    pub file_bytes_per_s: f64,
}

impl<'a> CpuCost<'a> {
    pub fn new(hardware: &'a Hardware, threads: usize) -> Self {
        CpuCost {
            hardware,
            cores: CORE_EFFICIENCY * threads.min(hardware.cores).max(1) as f64,
            file_bytes_per_s: hardware.disk_bytes_per_s.unwrap_or(DISK_BYTES_PER_S),
        }
    }

    /// For reads through a page cache that has `spare_bytes` for the `file_bytes` which are read.
    pub fn with_page_cache(self, file_bytes: u64, spare_bytes: u64) -> Self {
        let cached = (spare_bytes as f64 / file_bytes.max(1) as f64).min(1.0);
        let seconds_per_byte = cached / PAGE_CACHE_BYTES_PER_S + (1.0 - cached) / self.file_bytes_per_s;
        CpuCost { file_bytes_per_s: 1.0 / seconds_per_byte, ..self }
    }

    /// `times` such weights, each with `rows` rows. They are unpacked once for all their rows.
    fn multiply(&self, weights: Weights, times: f64, rows: f64) -> f64 {
        let rates = &self.hardware.cpu;
        let computing =
            (weights.core_seconds + (rows - 1.0) * weights.count / rates.core_macs_per_s) / self.cores;
        times * computing.max(weights.bytes / rates.ram_bytes_per_s)
    }

    /// `count` experts of one layer, each with `rows` rows.
    pub fn experts(&self, expert: Weights, count: f64, rows: f64) -> f64 {
        if count == 0.0 { 0.0 } else { EXPERT_JOBS * JOB_SECONDS + self.multiply(expert, count, rows) }
    }

    /// Whole layers, with `absent` of their experts on the disk alone, and logits for `sampled` rows.
    pub fn layers(
        &self,
        workload: &Workload,
        work: &LayerWork,
        absent: f64,
        chunk: Chunk,
        sampled: f64,
    ) -> StepTime {
        let Chunk { rows, context } = chunk;
        let used = work.uses / work.experts.max(1.0);
        let experts = distinct_experts_share(0.0, FIXED_SKEW, rows, used) * work.experts;
        // Attention and the recurrent state are in floats, of which a core multiplies a quarter as many.
        let floats = rows * (context.min(workload.max_cells) * work.cell_macs + 4.0 * work.state_values);
        let seconds = work.layers * LAYER_JOBS * JOB_SECONDS
            + self.multiply(work.dense, 1.0, rows)
            + self.multiply(work.head, 1.0, sampled)
            + self.multiply(work.expert(), experts, (rows * work.uses / experts.max(1.0)).max(1.0))
            + 4.0 * floats / (self.hardware.cpu.core_macs_per_s * self.cores)
            + distinct_experts_share(1.0 - absent, FIXED_SKEW, rows, used) * work.routed.bytes
                / self.file_bytes_per_s;
        StepTime { seconds, cpu_seconds: seconds }
    }
}

/// The layers on the CPU.
pub struct CpuStageCost<'a> {
    pub cpu: CpuCost<'a>,
    pub workload: &'a Workload,
    pub work: LayerWork,
    /// The share of the experts that RAM has no room for.
    pub absent: f64,
}

impl StageCost for CpuStageCost<'_> {
    fn gpu(&self) -> Option<usize> {
        None
    }

    fn decode(&self, step: DecodeStep) -> StepTime {
        let rows = step.rows();
        self.cpu.layers(self.workload, &self.work, self.absent, Chunk { rows, context: step.context }, rows)
    }

    fn prefill(&self, chunk: Chunk) -> f64 {
        self.cpu.layers(self.workload, &self.work, self.absent, chunk, 1.0).seconds
    }

    fn refill(&self, _: f64) -> f64 {
        0.0
    }
}
