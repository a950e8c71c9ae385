//! A stage apart from its GPU: its program, the layout of its memory, and the sizes that follow.

use std::sync::Arc;

use varve_device::{KvReads, Layer, MAX_DECODE_ROWS, Moe, PAGE_TOKENS, Program, StageShape, StageSpec};

use super::bump::UNALLOCATED;
use super::state::{StageState, cell_bytes};
use super::tables::Tables;
use super::target::TargetLimits;
use super::weights::Weights;

/// How a decode step waits for the experts that the CPU computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MissPath {
    /// It need not, since VRAM always holds every expert.
    None,
    /// A kernel waits, and the step is one graph. RAM holds every expert, so the wait is short.
    InGraph,
    /// A miss may come from the file. The step is cut into graph segments before each such kernel, and the host launches
    /// the next segment once the layer's weights are in RAM.
    BetweenSegments,
    /// The host waits, and no kernel does, because a running kernel may not see the host's writes. Each layer is cut
    /// after its routing, and again after the GPU's own experts, during which the CPU computes its share.
    OnHost,
}

/// How decode prefetches experts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Prefetching {
    /// The most experts for a layer; 0 turns it off.
    pub experts: usize,
    /// The thread blocks that copy them.
    pub blocks: usize,
}

/// The input of every lowering. Its addresses are stand-ins until the stage is loaded.
#[derive(Clone, Debug)]
pub struct StageLayout {
    /// Shared, because small weights are known by their address in it.
    pub program: Arc<Program>,
    pub spec: StageSpec,
    /// As in [`StageShape`].
    pub resident_cells: Option<usize>,
    pub limits: TargetLimits,
    pub miss_path: MissPath,
    pub prefetch: Prefetching,
    pub weights: Weights,
    pub state: StageState,
    pub tables: Tables,
}

impl StageLayout {
    pub fn new(shape: StageShape, limits: TargetLimits) -> Self {
        StageLayout {
            program: Arc::clone(shape.program),
            spec: shape.spec.clone(),
            resident_cells: shape.resident_cells,
            limits,
            miss_path: MissPath::InGraph,
            prefetch: Prefetching::default(),
            weights: Weights::new(),
            state: StageState::new(shape, UNALLOCATED),
            tables: Tables::new(shape, UNALLOCATED),
        }
    }

    pub fn shape(&self) -> StageShape<'_> {
        StageShape { program: &self.program, spec: &self.spec, resident_cells: self.resident_cells }
    }

    /// Its layers, without the draft head's.
    pub fn layers(&self) -> &[Layer] {
        &self.program.layers[self.spec.layers.clone()]
    }

    pub fn has_head(&self) -> bool {
        self.spec.layers.end == self.program.layers.len()
    }

    /// Values in a row of its input: an embedding for the first stage, and the residual for any other.
    pub fn input_width(&self) -> usize {
        if self.spec.layers.start == 0 { self.program.hidden } else { self.program.residual_width() }
    }

    /// Values in a row's n-gram input; 0 if none of the stage's layers reads it.
    pub fn ngram_width(&self) -> usize {
        self.layers().iter().find_map(|layer| layer.ngram.as_ref()).map_or(0, |ngram| ngram.key.columns)
    }

    /// The most decode rows in a step.
    pub fn decode_rows(&self) -> usize {
        (self.spec.sequences * self.spec.window).min(MAX_DECODE_ROWS)
    }

    /// The pinned RAM of streamed KV, once every page is in use.
    pub fn host_kv_bytes(&self) -> usize {
        self.spec.pages * self.state.host_page_bytes
    }

    /// What a prefill chunk reads of a sequence of `tokens` tokens in the streamed layers: all of it, from RAM.
    pub fn prefill_kv_reads(&self, tokens: usize) -> KvReads {
        let mut reads = KvReads::default();
        let cells = if self.resident_cells.is_some() { tokens.next_multiple_of(PAGE_TOKENS) } else { 0 };
        for attention in self.layers().iter().filter_map(Layer::attention) {
            if let Some(indexer) = &attention.indexer {
                reads.block_reads += (cells / indexer.block_tokens) as u64;
                reads.ram_bytes += (cells * cell_bytes(attention)) as u64;
            }
        }
        reads
    }

    /// The MoE of each of its layers that has one, the draft head's included.
    pub fn moes(&self) -> impl Iterator<Item = &Moe> {
        self.program.with_draft_layer(&self.spec.layers).filter_map(|layer| self.program.layer(layer).moe())
    }

    /// The most experts that a row uses in one layer.
    pub fn experts_used(&self) -> usize {
        self.moes().map(|moe| moe.experts_used).max().unwrap_or(0)
    }
}
