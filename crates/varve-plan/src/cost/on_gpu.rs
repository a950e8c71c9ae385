//! The time of one step on one GPU.

use varve_device::Capabilities;

use super::on_cpu::CpuCost;
use super::stage::{Chunk, DecodeStep, StageCost, StepTime};
use super::work::{LayerWork, Workload};
use crate::needs::MemoryNeeds;
use crate::placement::ExpertPlacement;
use crate::routing::{
    FIXED_SKEW, distinct_experts_share, hit_rate, over_misses, prefetch_yield, skew, unrelated_rows,
};
use crate::{Gpu, GpuRates};

/// Starting a step and waiting for it.
const STEP_SECONDS: f64 = 100e-6;
/// What a kernel of a graph takes besides its bytes: its launch, its ramp and its tail.
const KERNEL_SECONDS: f64 = 2.4e-6;
/// More on GPUs before sm_90, where a kernel cannot start beside the end of the one before.
const SERIAL_LAUNCH_SECONDS: f64 = 0.5e-6;
/// Forking a branch in a CUDA graph and joining it again.
const BRANCH_SECONDS: f64 = 3e-6;
/// Ending one graph segment and launching the next, in a layer that may read the file.
const SEGMENT_SECONDS: f64 = 4e-6;
/// A read from the file, besides its bytes.
const READ_SECONDS: f64 = 100e-6;
/// A prompt's launches and its wait for the routing, in one layer.
const PREFILL_LAYER_SECONDS: f64 = 300e-6;
/// Multiply-adds of decode rows in a clock of an SM: half of what `dp4a` could do.
const ROW_MACS_PER_CLOCK: f64 = 128.0;
/// Scalar operations around each multiply-add of a tensor core: unpacking, and scaling every group's sum.
const SCALAR_OPS_PER_MAC: f64 = 0.28;
/// Scalar operations for each value of the recurrent state, in a row.
const SCALAR_OPS_PER_STATE: f64 = 8.0;
/// What an expert costs besides its rows, in rows: its unpacking, and the padding of its last tile.
const EXPERT_EXTRA_ROWS: f64 = 34.0;
/// Of the cells that a row attends to, those that streamed KV has to fetch.
const KV_MISS_RATE: f64 = 0.1;
/// The missed experts that the CPU takes of a prefill chunk have this share of the mean number of rows.
const CPU_ROWS_SHARE: f64 = 0.6;

/// A prompt's residual is copied on the host too, on its way between two GPUs.
const HOST_COPY_BYTES_PER_S: f64 = 5e9;

/// What one SM does in one clock.
struct SmRates {
    /// Multiply-adds of int8.
    tensor: f64,
    /// Scalar operations.
    scalar: f64,
}

/// A stage on a GPU, with its experts placed.
pub struct GpuStageCost<'a, N> {
    pub gpu: &'a Gpu,
    pub capabilities: Capabilities,
    pub placement: &'a ExpertPlacement<N>,
    pub cpu: CpuCost<'a>,
    pub workload: &'a Workload,
    pub work: LayerWork,
    pub launches: f64,
    /// How many stages it exchanges residuals with: 0, 1 or 2.
    pub neighbours: f64,
    pub prefill_rows: f64,
    /// The tokens in the pool of KV pages.
    pub kv_tokens: f64,
    pub resident_cells: Option<usize>,
    pub pcie_frac: Option<f32>,
    /// The most experts that are fetched ahead of a layer.
    pub prefetch: usize,
}

impl<N: MemoryNeeds> GpuStageCost<'_, N> {
    fn clocks_per_s(&self) -> f64 {
        f64::from(self.gpu.rates.sm_count) * self.gpu.rates.clock_hz
    }

    fn sm_rates(&self) -> SmRates {
        match self.gpu.rates.capability {
            // Without tensor cores, `tensor` is the rate of the dot products.
            GpuRates::AMD | 61 => SmRates { tensor: 512.0, scalar: 128.0 },
            60 => SmRates { tensor: 32.0, scalar: 64.0 },
            ..75 => SmRates { tensor: 256.0, scalar: 64.0 },
            75..80 => SmRates { tensor: 1024.0, scalar: 64.0 },
            80 => SmRates { tensor: 2048.0, scalar: 64.0 },
            90..120 => SmRates { tensor: 2048.0, scalar: 128.0 },
            _ => SmRates { tensor: 1024.0, scalar: 128.0 },
        }
    }

    fn pcie_seconds(&self, bytes: f64) -> f64 {
        bytes / self.gpu.rates.pcie_bytes_per_s
    }

    fn launch_seconds(&self) -> f64 {
        KERNEL_SECONDS + if self.gpu.rates.capability < 90 { SERIAL_LAUNCH_SECONDS } else { 0.0 }
    }

    /// The time between two layers' experts, in which PCIe would be idle.
    fn dense_layer_seconds(&self) -> f64 {
        let seconds = self.launches * self.launch_seconds()
            + self.work.dense.bytes / self.gpu.rates.vram_bytes_per_s
            + self.work.dense.count / (ROW_MACS_PER_CLOCK * self.clocks_per_s());
        seconds / self.work.layers
    }

    /// Sets the number of experts to prefetch to the given one. Otherwise it is more than cross PCIe in a layer's idle
    /// time, since copying stops by itself, or none if that is faster for one client.
    pub fn prefetching(self, given: Option<usize>) -> Self {
        // A wrong guess must not exceed a share of PCIe that the user set.
        let may_choose = self.pcie_frac.is_none_or(|share| share >= 1.0);
        if given.is_some() || !may_choose || !self.gains_by_prefetch() {
            return GpuStageCost { prefetch: given.unwrap_or(0), ..self };
        }
        let step = DecodeStep { clients: 1.0, window: 1.0, context: 0.0 };
        let without = self.misses(step).seconds;
        let prefetch =
            ((1.5 * self.in_idle_time()).ceil() as usize + 1).min(self.capabilities.max_prefetches);
        let with = GpuStageCost { prefetch, ..self };
        if with.misses(step).seconds < without { with } else { GpuStageCost { prefetch: 0, ..with } }
    }

    /// The experts that cross PCIe between two layers' experts.
    fn in_idle_time(&self) -> f64 {
        self.dense_layer_seconds() / self.pcie_seconds(self.work.expert().bytes)
    }

    /// Whether there are misses, and slots besides those that two layers use.
    fn gains_by_prefetch(&self) -> bool {
        let work = &self.work;
        self.placement.can_prefetch(work.expert_layers as usize)
            && self.cached(self.kv_tokens) < 1.0
            && self.placement.all_slots() as f64 > 2.0 * work.uses / work.expert_layers
    }

    /// The share of the stage's experts that `bytes` of them are.
    fn share(&self, bytes: u64) -> f64 {
        if self.placement.needs.experts() == 0 {
            1.0
        } else {
            bytes as f64 / self.placement.needs.all_bytes() as f64
        }
    }

    /// The share of the experts that the cache holds while `tokens` tokens of KV are in use.
    fn cached(&self, tokens: f64) -> f64 {
        let shared = self.placement.shared_slots as f64 * (1.0 - tokens / self.kv_tokens).max(0.0);
        self.share(self.placement.needs.bytes_of(self.placement.slots + shared as usize))
    }

    /// The share that is only in the file, while the cache holds the share `cached`.
    fn in_file(&self, cached: f64) -> f64 {
        if self.placement.holds_all() {
            return 0.0;
        }
        let at_rest = self.share(self.placement.file_bytes);
        let lost = self.cached(0.0) - cached;
        if at_rest > 0.0 {
            at_rest + lost
        } else {
            (1.0 - self.share(self.placement.ram_bytes) - cached).max(0.0)
        }
    }

    /// The share of a layer's experts that a row uses.
    fn used(&self) -> f64 {
        self.work.uses / self.work.experts.max(1.0)
    }

    pub fn hit_rate(&self) -> f64 {
        hit_rate(self.cached(0.0), skew(1.0))
    }

    /// Reading the experts that `rows` rows use of those that only the file has.
    fn file_seconds(&self, cached: f64, skew: f64, rows: f64) -> f64 {
        let work = &self.work;
        let read = distinct_experts_share(1.0 - self.in_file(cached), skew, rows, self.used());
        // A layer's reads are under way together.
        READ_SECONDS * (read * work.experts).min(work.expert_layers)
            + read * work.routed.bytes / self.cpu.file_bytes_per_s
    }

    pub fn decode(&self, step: DecodeStep) -> StepTime {
        let DecodeStep { clients, window, context } = step;
        let rows = step.rows();
        let unrelated = clients * unrelated_rows(window);
        let work = &self.work;
        let rates = &self.gpu.rates;
        let expert = self.work.expert();
        let cells = context.min(self.workload.max_cells);
        let bytes = work.dense.bytes
            + work.head.bytes
            + distinct_experts_share(0.0, FIXED_SKEW, unrelated, self.used()) * work.routed.bytes
            + clients * 2.0 * 4.0 * work.state_values
            + rows * cells * work.cell_bytes;
        let macs = work.dense.count + work.head.count + work.uses * expert.count + cells * work.cell_macs;
        let is_streamed = self.resident_cells.is_some_and(|resident| clients * context > resident as f64);
        let fetched = if is_streamed { KV_MISS_RATE * cells * work.cell_bytes } else { 0.0 };
        let has_segments =
            !self.placement.holds_all() && self.placement.ram_bytes < self.placement.needs.all_bytes();
        let own = STEP_SECONDS
            + self.launches * self.launch_seconds()
            + bytes / rates.vram_bytes_per_s
            + if has_segments { work.expert_layers * SEGMENT_SECONDS } else { 0.0 }
            + rows * macs / (ROW_MACS_PER_CLOCK * self.clocks_per_s())
            + self.pcie_seconds(rows * (fetched + self.neighbours * self.workload.residual_bytes));
        let misses = self.misses(step);
        let reading = self.file_seconds(self.cached(clients * context), skew(clients), unrelated);
        StepTime { seconds: own + misses.seconds + reading, ..misses }
    }

    /// PCIe and the CPU share each layer's misses as whole experts, and the layer waits for the slower.
    fn misses(&self, step: DecodeStep) -> StepTime {
        let rows = step.clients * unrelated_rows(step.window);
        let cached = self.cached(step.clients * step.context);
        let work = &self.work;
        let expert = self.work.expert();
        let missed = distinct_experts_share(cached, skew(step.clients), rows, self.used()) * work.experts;
        if missed == 0.0 {
            return StepTime::default();
        }
        let pcie = self.pcie_seconds(expert.bytes);
        let cpu = self.cpu.experts(expert, 1.0, 1.0);
        let pinned = self.placement.pinned_share();
        let share = self.pcie_frac.map_or(cpu / (cpu + pcie), f64::from).min(pinned);
        let on_pcie = |misses: f64| (misses * share).round();
        let on_cpu = |misses: f64| self.cpu.experts(expert, misses - on_pcie(misses), 1.0);
        let uses = (rows * work.uses / work.expert_layers).round() as usize;
        let chance = (missed / (rows * work.uses)).min(1.0);
        let mean = |cost: &dyn Fn(f64) -> f64| work.expert_layers * over_misses(uses, chance, cost);
        let wait = |misses: f64| on_cpu(misses).max(pcie * on_pcie(misses));
        if self.prefetch == 0
            || step.rows() > self.capabilities.max_prefetch_rows as f64
            || !self.gains_by_prefetch()
        {
            return StepTime { seconds: mean(&wait), cpu_seconds: mean(&on_cpu) };
        }
        let ahead = |misses: f64| misses.min(self.prefetch as f64).min(self.in_idle_time());
        let left = |cost: &dyn Fn(f64) -> f64, misses: f64| {
            cost(misses) * (1.0 - pinned * prefetch_yield(chance) * ahead(misses) / misses.max(1.0))
        };
        let guessing =
            BRANCH_SECONDS + work.router_bytes / work.expert_layers / self.gpu.rates.vram_bytes_per_s;
        StepTime {
            seconds: mean(&|misses| guessing + left(&wait, misses)),
            cpu_seconds: mean(&|misses| left(&on_cpu, misses)),
        }
    }

    /// The share of the experts that stay cached while `rows` rows have borrowed their scratch, after `context` tokens.
    fn cached_beside(&self, rows: f64, context: f64) -> f64 {
        if self.placement.holds_all() {
            return 1.0;
        }
        let prefill_scratch = self.placement.needs.prefill_scratch();
        let lent =
            prefill_scratch.ring + (prefill_scratch.activations as f64 * rows / self.prefill_rows) as u64;
        let in_arena = self.placement.needs.bytes_of(self.placement.slots);
        self.cached(context)
            - self.share(in_arena.saturating_sub(self.placement.arena_bytes.saturating_sub(lent)))
    }

    pub fn prefill(&self, Chunk { rows, context }: Chunk) -> f64 {
        let work = &self.work;
        let expert = self.work.expert();
        let SmRates { tensor, scalar } = self.sm_rates();
        let used = distinct_experts_share(0.0, FIXED_SKEW, rows, self.used());
        let on_tensor_cores =
            |macs: f64| macs * (1.0 / tensor + SCALAR_OPS_PER_MAC / scalar) / self.clocks_per_s();
        let dense = work.layers * PREFILL_LAYER_SECONDS
            + on_tensor_cores(
                rows * (work.dense.count + context.min(self.workload.max_cells) * work.cell_macs),
            )
            + rows * work.state_values * SCALAR_OPS_PER_STATE / (scalar * self.clocks_per_s())
            + (work.dense.bytes + work.head.bytes + rows * work.activation_bytes)
                / self.gpu.rates.vram_bytes_per_s;
        let routed =
            on_tensor_cores((rows * work.uses + EXPERT_EXTRA_ROWS * used * work.experts) * expert.count)
                + used * work.routed.bytes / self.gpu.rates.vram_bytes_per_s;

        let cached = self.cached_beside(rows, context);
        let missed = distinct_experts_share(cached, FIXED_SKEW, rows, self.used()) * work.experts;
        let rows_each = (1.0 - hit_rate(cached, FIXED_SKEW)) * rows * work.uses / missed.max(1.0);
        let fetching = missed * self.shared_miss((CPU_ROWS_SHARE * rows_each).max(1.0));
        // Missed experts stream in while the GPU computes. The norm is a soft maximum, since the overlap is not perfect.
        let overlapped = |times: &[f64]| times.iter().map(|time| time.powi(4)).sum::<f64>().powf(0.25);
        let seconds = if rows > self.capabilities.short_prefill_rows as f64 {
            overlapped(&[
                dense + routed,
                fetching,
                self.in_file(cached) * work.routed.bytes / self.cpu.file_bytes_per_s,
            ])
        } else {
            overlapped(&[dense + routed, fetching, dense + self.file_seconds(cached, FIXED_SKEW, rows)])
        };
        let gathered = if self.resident_cells.is_some() { context * work.cell_bytes } else { 0.0 };
        let handed = self.neighbours * rows * self.workload.residual_bytes;
        seconds + self.pcie_seconds(gathered + handed) + handed / HOST_COPY_BYTES_PER_S
    }

    /// The mean time of a missed expert with `rows` rows, when PCIe and the CPU share many of them.
    fn shared_miss(&self, rows: f64) -> f64 {
        let pcie = self.pcie_seconds(self.work.expert().bytes);
        let cpu = self.cpu.experts(self.work.expert(), 1.0, rows);
        if self.pcie_frac == Some(1.0) { pcie } else { pcie * cpu / (pcie + cpu) }
    }

    /// The answer after a prompt misses the experts whose slots a chunk of `rows` rows took. Where RAM is short, as many
    /// have lost their room there, and those that the answer uses are read again.
    pub fn refill(&self, rows: f64) -> f64 {
        let (before, after) = (self.cached(0.0), self.cached_beside(rows, 0.0));
        if before <= after {
            return 0.0;
        }
        let reading = |cached| self.file_seconds(cached, FIXED_SKEW, super::ANSWER_TOKENS);
        (before - after) * self.work.experts * self.shared_miss(1.0) + reading(after) - reading(before)
    }
}

impl<N: MemoryNeeds> StageCost for GpuStageCost<'_, N> {
    fn gpu(&self) -> Option<usize> {
        Some(self.gpu.index)
    }

    fn decode(&self, step: DecodeStep) -> StepTime {
        GpuStageCost::decode(self, step)
    }

    fn prefill(&self, chunk: Chunk) -> f64 {
        GpuStageCost::prefill(self, chunk)
    }

    fn refill(&self, rows: f64) -> f64 {
        GpuStageCost::refill(self, rows)
    }
}
