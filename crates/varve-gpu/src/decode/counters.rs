//! Reads what a decode graph has reported about its step: the routing, and where experts and KV blocks came from.

use std::time::Duration;

use varve_device::mailbox::CpuWork;
use varve_device::{Counters, ExpertUses, KvReads, StepOutput};

use crate::driver::Mapped;
use crate::expert_cache::ExpertRoute;
use crate::kernels::mailbox::LinkTiming;
use crate::lower::{MissPath, StepIo};
use crate::stage::{LoadedStage, PhaseRows};

/// A use is reported as a u16 with its expert in this many low bits, and its route above them.
const EXPERT_BITS: u32 = 14;

/// Appends each layer's routing and each run's counters to `output`. Returns the uses of experts by all runs.
pub fn collect(
    stage: &LoadedStage,
    buffer: &Mapped,
    io: &StepIo,
    decode: &PhaseRows,
    output: &mut StepOutput,
) -> ExpertUses {
    let rows = decode.rows.len();
    let kv_counters = |[block_reads, vram_hits, ram_bytes]: [u32; 3]| Counters {
        kv: KvReads {
            block_reads: block_reads.into(),
            vram_hits: vram_hits.into(),
            ram_bytes: ram_bytes.into(),
        },
        ..Counters::default()
    };
    let mut row_counters: Vec<_> = buffer.read(io.kv_counts, rows).into_iter().map(kv_counters).collect();

    let layers = stage.layout.layers();
    let layer_stride = rows * stage.layout.experts_used();
    let reported: Vec<u16> = buffer.read(io.routing, layers.len() * layer_stride);
    for (index, layer) in layers.iter().enumerate() {
        let Some(moe) = layer.moe() else { continue };
        let experts = &stage.cache.experts[stage.layout.tables.set(moe.set).first_expert..];
        let uses_by_row = reported[index * layer_stride..].chunks(moe.experts_used);
        for (uses, counters) in uses_by_row.zip(&mut row_counters) {
            for &record in uses {
                let expert = record & ((1 << EXPERT_BITS) - 1);
                let route = ExpertRoute::ALL[usize::from(record >> EXPERT_BITS)];
                route.count(&experts[usize::from(expert)], &mut counters.experts);
                output.routing[index].push(expert);
            }
        }
    }

    let mut row_counters = row_counters.into_iter();
    let mut total = Counters::default();
    for run in decode.runs {
        let mut sum = Counters::default();
        for row in row_counters.by_ref().take(run.rows) {
            sum += row;
        }
        output.counters.push(sum);
        total += sum;
    }
    total.experts
}

/// Enters the traffic and the waits that a step's kernels have measured. Experts whose own layer could not be timed count
/// at the rate of those that were.
pub fn record_tiers(stage: &LoadedStage, timing: LinkTiming, cpu_work: CpuWork) {
    let duration = |seconds: f64| Duration::try_from_secs_f64(seconds).unwrap_or_default();
    let untimed_seconds = f64::from(timing.untimed_experts) * stage.miss_policy.rates.pcie;
    let pcie_wait = duration(f64::from(timing.seconds) + untimed_seconds);
    let cpu_wait = match stage.layout.miss_path {
        // No kernel waits there, so it is the time that the CPU has taken beyond PCIe's.
        MissPath::OnHost => cpu_work.time.saturating_sub(pcie_wait),
        _ => duration(timing.cpu_wait_seconds.into()),
    };
    stage.cache.host.meter().record(|sum| {
        sum.to_vram_bytes += timing.bytes.round() as u64;
        sum.pcie_wait += pcie_wait;
        sum.cpu_wait += cpu_wait;
    });
}
