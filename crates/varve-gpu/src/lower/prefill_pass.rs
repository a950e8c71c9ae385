//! Lowers a prefill chunk, one MoE block at a time, since the host places each block's experts from its routing.

use varve_device::{ALLOCATION_ALIGNMENT, Body, ExpertLayout, Phase, Run};

use super::bump::UNALLOCATED;
use super::call::Call;
use super::lowering::{ChunkRun, Lowering, StepInputs};
use super::moe_prefill::{JobBatch, RoutedLayer};
use super::stage::StageLayout;
use crate::kernels::common::Row;
use crate::kernels::mailbox::{SEND_INPUTS, SendArgs};
use crate::kernels::{Address, constants};

/// A chunk of up to this many rows leaves enough experts unused that it pays to wait for a layer's routing before any of
/// its experts is read from the file.
pub const SHORT_PREFILL_ROWS: usize = 1024;

/// All that the scratch of a chunk depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChunkShape {
    pub rows: usize,
    /// No sequence is longer than this after the chunk.
    pub context: usize,
}

/// Lowers on demand, so that the GPU starts on the first layer before the last has been lowered.
pub struct PrefillPass<'a> {
    lowering: Lowering<'a>,
    /// The layer and the block within it that come next.
    next_layer: usize,
    next_block: usize,
    /// The MoE block at which lowering has stopped.
    open: Option<RoutedLayer<'a>>,
}

impl<'a> PrefillPass<'a> {
    /// Takes the scratch for the chunk's inputs, which the caller uploads.
    pub fn begin(stage: &'a mut StageLayout, shape: ChunkShape, runs: &[Run], scratch: Address) -> Self {
        let mut end = 0;
        let place = |run: &Run| {
            end += run.rows;
            ChunkRun { rows: end - run.rows..end, start: run.start }
        };
        Self::begin_with(stage, shape, runs.iter().map(place).collect(), scratch)
    }

    fn begin_with(
        stage: &'a mut StageLayout,
        shape: ChunkShape,
        runs: Vec<ChunkRun>,
        scratch: Address,
    ) -> Self {
        let ChunkShape { rows, context } = shape;
        let input_width = stage.input_width();
        let ngram_width = stage.ngram_width();
        let draft_width = stage.program.draft_of(&stage.spec.layers).map_or(0, |_| stage.program.hidden);
        let mut lowering = Lowering::new(stage, Phase::Prefill, rows, scratch);
        lowering.inputs = StepInputs {
            rows: lowering.keep(rows * size_of::<Row>()),
            run_starts: lowering.keep(4 * lowering.spec.sequences),
            ngram: lowering.keep(4 * rows * ngram_width),
            next_embeddings: lowering.keep(4 * rows * draft_width),
            // The input is read only once, so the first block may overwrite it.
            input: lowering.scratch.words(rows * input_width),
            context,
            runs,
            ..StepInputs::default()
        };
        lowering.load_residual(input_width);
        PrefillPass { next_layer: lowering.spec.layers.start, next_block: 0, open: None, lowering }
    }

    /// The calls of the longest chunk of this shape, with expert jobs of both sizes, and its scratch.
    pub fn worst_case(stage: &'a mut StageLayout, shape: ChunkShape) -> (Vec<Call>, usize) {
        let rows = shape.rows.min(shape.context);
        let runs = vec![ChunkRun { rows: 0..rows, start: shape.context - rows }];
        let mut pass = Self::begin_with(stage, shape, runs, UNALLOCATED);
        while let Some(routed) = pass.lower_to_next_routing() {
            pass.shared_expert(&routed);
            pass.send_inputs_to_cpu(&routed, UNALLOCATED, 1);
            pass.jobs(&routed, &JobBatch { large: 0..1, small: 1..2, outputs: 0..1 });
        }
        (pass.lowering.calls, pass.lowering.scratch.peak())
    }

    /// Lowers up to the point at which the next MoE block has picked its experts, and returns that block. The caller
    /// adds its [shared expert](Self::shared_expert) and its [jobs](Self::jobs) before calling this again. Returns
    /// `None` once it has lowered the end of the chunk.
    pub fn lower_to_next_routing(&mut self) -> Option<RoutedLayer<'a>> {
        let lowering = &mut self.lowering;
        if let Some(routed) = self.open.take() {
            lowering.combine(routed.moe, &routed.buffers);
            lowering.end_block(self.next_block - 1);
        }
        while self.next_layer < lowering.spec.layers.end {
            if self.next_block == 0 {
                lowering.begin_layer(self.next_layer);
            }
            for block in &lowering.program.layers[self.next_layer].blocks[self.next_block..] {
                self.next_block += 1;
                lowering.release_scratch();
                let x = lowering.block_input(block);
                if let Body::Moe(moe) = &block.body {
                    self.open = Some(lowering.route_prefill(moe, x));
                    return self.open;
                }
                lowering.body(&block.body, x);
                lowering.end_block(self.next_block - 1);
            }
            self.next_layer += 1;
            self.next_block = 0;
        }
        lowering.add_pending_result();
        lowering.feed_draft_head();
        None
    }

    /// Lowers the block's shared expert, which keeps the GPU busy while the host places the routed ones.
    pub fn shared_expert(&mut self, routed: &RoutedLayer) {
        self.lowering.shared_expert(routed);
    }

    /// Lowers some jobs of the host's placement.
    pub fn jobs(&mut self, routed: &RoutedLayer, batch: &JobBatch) {
        self.lowering.prefill_jobs(routed, batch);
    }

    /// Lowers a copy of the inputs of the CPU's `misses` to the mailbox. `rows` has the row of each.
    pub fn send_inputs_to_cpu(&mut self, routed: &RoutedLayer, rows: Address, misses: usize) {
        let lowering = &mut self.lowering;
        let x = routed.buffers.x;
        let args = SendArgs { x: x.values, rows, inputs: lowering.tables.mailbox.inputs, x_stride: x.stride };
        let constants = constants!(HIDDEN = lowering.program.hidden);
        lowering.calls.push(Call::new(SEND_INPUTS, constants, [misses, 1, 1], 128, args));
    }

    /// Lowers a copy between VRAM and mapped memory.
    pub fn copy(&mut self, label: &'static str, to: Address, from: Address, bytes: usize) {
        self.lowering.copy(label, to, from, bytes);
    }

    /// The calls that have been lowered since this was last called.
    pub fn take_calls(&mut self) -> Vec<Call> {
        std::mem::take(&mut self.lowering.calls)
    }

    pub fn inputs(&self) -> &StepInputs {
        &self.lowering.inputs
    }

    /// Where the chunk's residual lies.
    pub fn residual(&self) -> Address {
        self.lowering.residual
    }
}

/// The size of the ring in VRAM through which a chunk's uncached experts stream. A batch of experts is copied, and then
/// multiplied, as one.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExpertRing {
    pub batches: usize,
    pub batch_bytes: usize,
}

impl ExpertRing {
    pub const MAX_BATCHES: usize = 5;

    /// The ring holds what PCIe brings while a layer's dense part runs.
    pub fn new(stage: &StageLayout, rows: usize) -> Self {
        let batches = if rows > SHORT_PREFILL_ROWS { Self::MAX_BATCHES } else { Self::MAX_BATCHES - 1 };
        let wanted_bytes = (rows * (24 << 10)).clamp(32 << 20, 128 << 20);
        let batch_sizes = stage.moes().map(|moe| {
            let expert_bytes = ExpertLayout::of(moe).bytes;
            expert_bytes * (wanted_bytes / expert_bytes).clamp(1, moe.experts().div_ceil(4))
        });
        ExpertRing {
            batches,
            batch_bytes: batch_sizes.max().unwrap_or(0).next_multiple_of(ALLOCATION_ALIGNMENT),
        }
    }

    pub fn bytes(&self) -> usize {
        self.batches * self.batch_bytes + ALLOCATION_ALIGNMENT
    }
}
