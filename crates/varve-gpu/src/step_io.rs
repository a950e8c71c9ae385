//! What the host and a graph tell each other about a step, in mapped memory.

use bytemuck::{Pod, Zeroable};
use varve_device::{Counters, KvReads, StepOutput};

use crate::args::Row;
use crate::cache::Admission;
use crate::candidates::{Picked, Request};
use crate::gpu::{Gpu, Part};
use crate::memory::Mapped;
use crate::placement::Route;
use crate::stage::Stage;

/// The twin of `Policy` in `route.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Policy {
    pub step: u32,
    pub pcie_share: f32,
    pub admit_reachable: u32,
    pub admit_unreachable: u32,
}

/// Offsets in the mapped buffer that describes a step. The graph's first kernel copies all before `picked` to
/// VRAM; its last one copies all before `policy` back.
#[derive(Clone, Copy, Debug)]
pub struct StepIo {
    pub routing: usize,
    pub admissions: usize,
    pub policy: usize,
    pub requests: usize,
    pub rows: usize,
    pub ngram: usize,
    pub input: usize,
    pub picked: usize,
    pub residual: usize,
    pub bytes: usize,
}

impl StepIo {
    /// Where each row's KV reads are counted.
    pub const COUNTS: usize = 0;

    pub fn new(stage: &Stage, rows: usize) -> Self {
        // One more for the draft head.
        let layers = stage.spec.layers.len() + 1;
        let mut end = Self::COUNTS + (rows * size_of::<[u32; 3]>()).next_multiple_of(16);
        let mut take = |length: usize| {
            let start = end;
            end += length.next_multiple_of(16);
            start
        };
        StepIo {
            routing: take(2 * layers * rows * stage.experts_used()),
            admissions: take(layers * size_of::<Admission>()),
            policy: take(size_of::<Policy>()),
            requests: take(rows * size_of::<Request>()),
            rows: take(rows * size_of::<Row>()),
            ngram: take(4 * rows * stage.ngram_width()),
            input: take(4 * rows * stage.input_width()),
            picked: take(rows * size_of::<Picked>()),
            residual: take(if stage.has_head() { 0 } else { 4 * rows * stage.program.residual_width() }),
            bytes: end,
        }
    }

    /// Reads a finished step's routing and counters.
    pub fn count(&self, gpu: &Gpu, mapped: &mut Mapped, part: &Part, output: &mut StepOutput) {
        let (stage, rows) = (&gpu.stage, part.rows.len());
        let of_row = |&[block_reads, vram_hits, ram_bytes]: &[u32; 3]| {
            let [block_reads, vram_hits, ram_bytes] = [block_reads, vram_hits, ram_bytes].map(u64::from);
            Counters { kv: KvReads { block_reads, vram_hits, ram_bytes }, ..Counters::default() }
        };
        let mut counters: Vec<_> = mapped.slice(Self::COUNTS, rows).iter().map(of_row).collect();
        for (layer, moe) in stage.moes().filter(|(layer, _)| stage.spec.layers.contains(layer)) {
            let (index, experts) =
                (layer - stage.spec.layers.start, &gpu.cache.experts[stage.tables.pools[layer][0]..]);
            let uses = mapped.slice::<u16>(
                self.routing + 2 * index * rows * stage.tables.max_used,
                rows * moe.experts_used,
            );
            for (at, &record) in uses.iter().enumerate() {
                let (route, expert) = (Route::ALL[usize::from(record >> 14)], record & 0x3fff);
                route.count(&experts[usize::from(expert)], &mut counters[at / moe.experts_used].experts);
                output.routing[index].push(expert);
            }
        }
        let mut counters = counters.into_iter();
        for run in part.runs {
            let mut sum = Counters::default();
            counters.by_ref().take(run.rows).for_each(|row| sum += row);
            output.counters.push(sum);
        }
    }
}
