//! What a stage needs on a GPU: exactly, or as an estimate that is quick enough to search with.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use varve_device::{DeviceError, ExpertLayout, Program, StageSpec};
use varve_gpu::{Footprint, PrefillScratch};

/// A stage's demands on memory.
pub trait Needs {
    /// All that it allocates in VRAM besides the cache's arena.
    fn fixed(&self) -> u64;
    /// What its longest prompt chunk borrows from the arena.
    fn prefill_scratch(&self) -> PrefillScratch;
    /// RAM for streamed KV and for a vision encoder.
    fn fixed_ram(&self) -> u64;
    fn experts(&self) -> usize;
    /// The bytes of the first `count` experts that the cache takes.
    fn bytes_of(&self, count: usize) -> u64;

    fn all_bytes(&self) -> u64 {
        self.bytes_of(self.experts())
    }

    /// The bytes of a cache with `slots` slots.
    fn cache_bytes(&self, slots: usize) -> u64 {
        Footprint::arena_bytes(self.bytes_of(slots))
    }

    /// The most slots that fit in `bytes`.
    fn slots_in(&self, bytes: u64) -> usize {
        first_where(self.experts(), |slots| self.cache_bytes(slots + 1) > bytes)
    }
}

/// The least number below `end` for which `holds` does, or else `end`. It must hold for all greater ones too.
pub fn first_where(end: usize, holds: impl Fn(usize) -> bool) -> usize {
    let mut open = 0..end;
    while !open.is_empty() {
        let middle = open.start.midpoint(open.end);
        open = if holds(middle) { open.start..middle } else { middle + 1..open.end };
    }
    open.start
}

impl Needs for Footprint {
    fn fixed(&self) -> u64 {
        self.fixed_bytes() + self.driver_bytes()
    }

    fn prefill_scratch(&self) -> PrefillScratch {
        Footprint::prefill_scratch(self)
    }

    fn fixed_ram(&self) -> u64 {
        self.host_kv_bytes() + self.host_vision_encoder_bytes()
    }

    fn experts(&self) -> usize {
        Footprint::experts(self)
    }

    fn bytes_of(&self, count: usize) -> u64 {
        self.expert_bytes(count)
    }
}

/// A little above the exact needs, with all experts of the mean size.
pub struct Estimate {
    fixed: u64,
    prefill_scratch: PrefillScratch,
    fixed_ram: u64,
    experts: usize,
    all_bytes: u64,
}

impl Needs for Estimate {
    fn fixed(&self) -> u64 {
        self.fixed
    }

    fn prefill_scratch(&self) -> PrefillScratch {
        self.prefill_scratch
    }

    fn fixed_ram(&self) -> u64 {
        self.fixed_ram
    }

    fn experts(&self) -> usize {
        self.experts
    }

    fn bytes_of(&self, count: usize) -> u64 {
        (self.all_bytes * count as u64).checked_div(self.experts as u64).unwrap_or(0)
    }
}

/// What the layers before some layer add up to.
#[derive(Clone, Copy, Default)]
struct Totals {
    vram: u64,
    fixed_ram: u64,
    experts: usize,
    expert_bytes: u64,
}

/// Lowers each layer once, and then estimates any range of layers by a subtraction.
pub struct Ledger {
    whole: Footprint,
    before: Vec<Totals>,
    /// The most scratch and tables that any stage has.
    overhead: u64,
    prefill_scratches: RefCell<HashMap<usize, PrefillScratch>>,
}

impl Ledger {
    /// `spec` gives the room for sequences; its layers and prefill rows do not matter.
    pub fn new(
        program: &Arc<Program>,
        spec: &StageSpec,
        resident_cells: Option<usize>,
    ) -> Result<Self, DeviceError> {
        let lower = |layers| {
            Footprint::streaming(
                program,
                &StageSpec { layers, prefill_rows: 1, ..spec.clone() },
                resident_cells,
            )
        };
        let overhead_of = |stage: &Footprint| stage.fixed_bytes() - stage.resident_bytes();
        let whole = lower(0..program.layers.len())?;
        let (mut before, mut overhead) = (vec![Totals::default()], overhead_of(&whole));
        for layer in 0..program.layers.len() {
            let (own, mut totals) = (lower(layer..layer + 1)?, before[layer]);
            overhead = overhead.max(overhead_of(&own));
            totals.vram += own.resident_bytes() + own.driver_bytes() - Footprint::DRIVER_BASE_BYTES;
            totals.fixed_ram += own.fixed_ram();
            let layers = program.with_draft_layer(&(layer..layer + 1));
            for moe in layers.filter_map(|layer| program.layer(layer).moe()) {
                totals.experts += moe.experts();
                totals.expert_bytes += (moe.experts() * ExpertLayout::of(moe).bytes) as u64;
            }
            before.push(totals);
        }
        Ok(Ledger {
            whole,
            before,
            overhead: overhead + Footprint::DRIVER_BASE_BYTES,
            prefill_scratches: RefCell::default(),
        })
    }

    pub fn estimate(&self, layers: &Range<usize>, prefill_rows: usize) -> Estimate {
        let (first, end) = (self.before[layers.start], self.before[layers.end]);
        let prefill_scratch = *self
            .prefill_scratches
            .borrow_mut()
            .entry(prefill_rows)
            .or_insert_with(|| self.whole.prefill_scratch_for(prefill_rows));
        Estimate {
            fixed: end.vram - first.vram + self.overhead,
            prefill_scratch: if layers.start == 0 {
                prefill_scratch
            } else {
                PrefillScratch { image: 0, ..prefill_scratch }
            },
            fixed_ram: end.fixed_ram - first.fixed_ram,
            experts: end.experts - first.experts,
            all_bytes: end.expert_bytes - first.expert_bytes,
        }
    }

    /// Kernels that a decode row goes through in the mean layer.
    pub fn launches_per_layer(&self) -> f64 {
        self.whole.launches() as f64 / (self.before.len() - 1) as f64
    }
}
