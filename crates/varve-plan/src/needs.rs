//! What a stage needs on a GPU: exactly, or as an estimate that is quick enough to search with.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use varve_device::{Backend, DeviceError, Footprint, PrefillScratch, Program, StageShape, StageSpec};

use crate::cost::repeated_within;

/// A stage's demands on memory.
pub trait MemoryNeeds {
    /// All that it allocates in VRAM besides the cache's arena.
    fn fixed(&self) -> u64;
    /// What its longest prefill chunk borrows from the arena.
    fn prefill_scratch(&self) -> PrefillScratch;
    /// RAM for streamed KV and for a vision encoder.
    fn fixed_ram(&self) -> u64;
    /// The part of that for streamed KV, which must be pinned.
    fn host_kv_bytes(&self) -> u64;
    fn experts(&self) -> usize;
    /// The bytes of the first `count` experts that the cache takes.
    fn bytes_of(&self, count: usize) -> u64;

    /// How many experts after the `first` fit in the memory of KV pages and sequence slots.
    fn shared_slots(&self, first: usize) -> usize;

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

/// A binary search for the first number below `end` at which `holds` becomes true. Returns `end` if there is none.
pub fn first_where(end: usize, mut holds: impl FnMut(usize) -> bool) -> usize {
    let mut open = 0..end;
    while !open.is_empty() {
        let middle = open.start.midpoint(open.end);
        open = if holds(middle) { open.start..middle } else { middle + 1..open.end };
    }
    open.start
}

impl MemoryNeeds for Footprint {
    fn fixed(&self) -> u64 {
        self.fixed_bytes()
    }

    fn prefill_scratch(&self) -> PrefillScratch {
        self.prefill_scratch
    }

    fn fixed_ram(&self) -> u64 {
        self.host_kv_bytes + self.host_vision_encoder_bytes
    }

    fn host_kv_bytes(&self) -> u64 {
        self.host_kv_bytes
    }

    fn experts(&self) -> usize {
        Footprint::experts(self)
    }

    fn bytes_of(&self, count: usize) -> u64 {
        self.expert_bytes(count)
    }

    fn shared_slots(&self, first: usize) -> usize {
        Footprint::shared_slots(self, first).count()
    }
}

/// An upper estimate of the needs, which takes all experts to have the mean size.
pub struct Estimate {
    fixed: u64,
    prefill_scratch: PrefillScratch,
    fixed_ram: u64,
    host_kv_bytes: u64,
    experts: usize,
    all_bytes: u64,
    shared_slots: usize,
}

impl MemoryNeeds for Estimate {
    fn fixed(&self) -> u64 {
        self.fixed
    }

    fn prefill_scratch(&self) -> PrefillScratch {
        self.prefill_scratch
    }

    fn fixed_ram(&self) -> u64 {
        self.fixed_ram
    }

    fn host_kv_bytes(&self) -> u64 {
        self.host_kv_bytes
    }

    fn experts(&self) -> usize {
        self.experts
    }

    fn bytes_of(&self, count: usize) -> u64 {
        (self.all_bytes * count as u64).checked_div(self.experts as u64).unwrap_or(0)
    }

    fn shared_slots(&self, first: usize) -> usize {
        self.shared_slots.min(self.experts - first)
    }
}

/// What the layers before some layer add up to.
#[derive(Clone, Copy, Default)]
struct Totals {
    vram: u64,
    /// The part of `vram` for dense weights.
    weight_bytes: u64,
    host_kv_bytes: u64,
    fixed_ram: u64,
    experts: usize,
    expert_bytes: u64,
    shared_slots: usize,
}

/// Asks the back end about each layer once, and then estimates any range of layers by a subtraction.
pub struct Estimator {
    backend: Arc<dyn Backend>,
    program: Arc<Program>,
    /// The whole model as one stage.
    spec: StageSpec,
    resident_cells: Option<usize>,
    /// Prefix sums: entry `i` has the totals of the first `i` layers.
    before: Vec<Totals>,
    /// See [`Program::repeats`].
    repeats: Vec<[usize; 2]>,
    /// The most that any stage needs besides its layers.
    overhead: u64,
    launches: usize,
    /// By the rows of a prefill chunk.
    prefill_scratch: RefCell<HashMap<usize, PrefillScratch>>,
}

impl Estimator {
    /// `spec` gives the limits on sequences; its layers and prefill rows do not matter.
    pub fn new(
        backend: &Arc<dyn Backend>,
        program: &Arc<Program>,
        spec: &StageSpec,
        resident_cells: Option<usize>,
    ) -> Result<Self, DeviceError> {
        let spec = StageSpec { layers: 0..program.layers.len(), prefill_rows: 1, ..spec.clone() };
        let footprint_of = |layers| {
            let spec = &StageSpec { layers, ..spec.clone() };
            backend.footprint(StageShape { program, spec, resident_cells })
        };
        let whole = footprint_of(spec.layers.clone())?;
        let mut overhead = whole.overhead_bytes;
        let mut totals = Totals::default();
        let mut before = vec![totals];
        for layer in spec.layers.clone() {
            let own = footprint_of(layer..layer + 1)?;
            overhead = overhead.max(own.overhead_bytes);
            totals.vram += own.weight_bytes + own.state_bytes + own.driver_graph_bytes;
            totals.weight_bytes += own.weight_bytes;
            totals.fixed_ram += own.fixed_ram();
            totals.host_kv_bytes += own.host_kv_bytes;
            totals.experts += own.experts();
            totals.expert_bytes += own.all_bytes();
            let in_array =
                |bytes: &u64| (bytes * whole.experts() as u64).checked_div(whole.all_bytes()).unwrap_or(0);
            totals.shared_slots += own.on_demand_arrays.iter().map(in_array).sum::<u64>() as usize;
            before.push(totals);
        }
        Ok(Estimator {
            backend: Arc::clone(backend),
            program: Arc::clone(program),
            spec,
            resident_cells,
            before,
            repeats: program.repeats(),
            overhead: overhead + whole.driver_base_bytes,
            launches: whole.launches,
            prefill_scratch: RefCell::default(),
        })
    }

    pub fn estimate(&self, layers: &Range<usize>, prefill_rows: usize) -> Estimate {
        let first = self.before[layers.start];
        let mut end = self.before[layers.end];
        for layer in repeated_within(&self.repeats, layers) {
            let [before, after] = [self.before[layer], self.before[layer + 1]];
            end.vram -= after.weight_bytes - before.weight_bytes;
            end.experts -= after.experts - before.experts;
            end.expert_bytes -= after.expert_bytes - before.expert_bytes;
        }
        let mut prefill_scratch =
            *self.prefill_scratch.borrow_mut().entry(prefill_rows).or_insert_with(|| {
                let spec = &StageSpec { prefill_rows, ..self.spec.clone() };
                self.backend.prefill_scratch(StageShape {
                    program: &self.program,
                    spec,
                    resident_cells: self.resident_cells,
                })
            });
        // Only the first stage encodes images.
        if layers.start > 0 {
            prefill_scratch.image = 0;
        }
        Estimate {
            fixed: end.vram - first.vram + self.overhead,
            prefill_scratch,
            fixed_ram: end.fixed_ram - first.fixed_ram,
            host_kv_bytes: end.host_kv_bytes - first.host_kv_bytes,
            experts: end.experts - first.experts,
            all_bytes: end.expert_bytes - first.expert_bytes,
            shared_slots: end.shared_slots - first.shared_slots,
        }
    }

    /// Kernels that a decode row goes through in the mean layer.
    pub fn launches_per_layer(&self) -> f64 {
        self.launches as f64 / self.spec.layers.len() as f64
    }
}
