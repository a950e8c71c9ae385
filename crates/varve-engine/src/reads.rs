//! Computes the bytes that decode steps read from their devices' memory, from the program and each step's routing.
//!
//! It counts what a step needs once, however many rows share it, and so does not see a kernel that reads twice.

use std::ops::{AddAssign, Range};
use std::sync::Arc;

use serde::Serialize;
use varve_device::{Attention, Body, Counters, ExpertLayout, Layer, Matrix, Moe, Phase, Program, Run, Step};
use varve_plan::{Backends, Plan};

/// The indexer's block keys are f16.
const BLOCK_KEY_VALUE_BYTES: usize = 2;

/// What some decode steps have read on one stage. It is computed, not measured, and leaves out the draft head's passes,
/// activations, norms, convolutions and all writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Reads {
    /// The dense matrices, with the output matrix.
    pub dense_bytes: u64,
    /// Each step's distinct experts. On a GPU they are scaled by the share of the uses that it computed.
    pub expert_bytes: u64,
    /// The keys and values that rows attended to, and the indexer's block keys.
    pub kv_bytes: u64,
    /// Each sequence's DeltaNet state.
    pub state_bytes: u64,
}

impl Reads {
    /// The sum of the four.
    pub fn total_bytes(&self) -> u64 {
        self.dense_bytes + self.expert_bytes + self.kv_bytes + self.state_bytes
    }
}

impl AddAssign for Reads {
    fn add_assign(&mut self, other: Self) {
        self.dense_bytes += other.dense_bytes;
        self.expert_bytes += other.expert_bytes;
        self.kv_bytes += other.kv_bytes;
        self.state_bytes += other.state_bytes;
    }
}

/// The reads of the steps that had only decode rows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DecodeReads {
    /// The number of those steps.
    pub steps: u64,
    /// Their sum, for each stage. It is empty if there were none.
    pub stages: Vec<Reads>,
}

impl DecodeReads {
    fn add(&mut self, stage: usize, reads: Reads) {
        self.stages.resize(self.stages.len().max(stage + 1), Reads::default());
        self.stages[stage] += reads;
    }
}

impl AddAssign<&DecodeReads> for DecodeReads {
    fn add_assign(&mut self, other: &DecodeReads) {
        self.steps += other.steps;
        other.stages.iter().enumerate().for_each(|(stage, &reads)| self.add(stage, reads));
    }
}

/// What is the same for every step of a stage.
struct StageSizes {
    layers: Range<usize>,
    is_gpu: bool,
    dense_bytes: usize,
    /// For each layer, the keys and values of one token.
    cell_bytes: Vec<usize>,
}

pub struct ReadCounter {
    program: Arc<Program>,
    stages: Vec<StageSizes>,
    counted: DecodeReads,
}

impl ReadCounter {
    pub fn new(program: &Arc<Program>, plan: &Plan, backends: Backends) -> Self {
        let mut stages = Vec::new();
        for stage in &plan.stages {
            let backend = if stage.gpu.is_some() { &**backends.gpu } else { backends.cpu };
            let layers = &program.layers[stage.spec.layers.clone()];
            let mut matrices: Vec<_> = layers.iter().flat_map(dense_matrices).collect();
            if stage.spec.layers.end == program.layers.len() {
                matrices.extend(program.head.norm.matrices());
                matrices.push(&program.head.output);
            }
            let cell_bytes = |layer: &Layer| layer.attention().map_or(0, |op| backend.kv_cell_bytes(op));
            stages.push(StageSizes {
                layers: stage.spec.layers.clone(),
                is_gpu: stage.gpu.is_some(),
                dense_bytes: matrices.iter().map(|matrix| matrix.bytes.len()).sum(),
                cell_bytes: layers.iter().map(cell_bytes).collect(),
            });
        }
        ReadCounter { program: Arc::clone(program), stages, counted: DecodeReads::default() }
    }

    /// Counts a step that has passed all stages. `routing` is by layer, and `counters` by stage and run.
    pub fn record(&mut self, step: &Step, routing: &[Vec<u16>], counters: &[Vec<Counters>]) {
        if step.runs.is_empty() || step.runs.iter().any(|run| run.phase != Phase::Decode) {
            return;
        }
        self.counted.steps += 1;
        for (index, (stage, counters)) in self.stages.iter().zip(counters).enumerate() {
            let mut reads = Reads { dense_bytes: stage.dense_bytes as u64, ..Reads::default() };
            for (number, &cell_bytes) in stage.layers.clone().zip(&stage.cell_bytes) {
                let layer = &self.program.layers[number];
                if let Some((moe, experts)) = layer.moe().zip(routing.get(number)) {
                    reads.expert_bytes += (distinct(moe, experts) * ExpertLayout::of(moe).bytes) as u64;
                }
                if let Some(attention) = layer.attention() {
                    let runs = step.runs.iter();
                    reads.kv_bytes +=
                        runs.map(|run| kv_bytes(attention, cell_bytes, run) as u64).sum::<u64>();
                }
                if let Some(net) = layer.delta_net() {
                    let values = net.value_heads * net.head_size * net.head_size;
                    reads.state_bytes += (step.runs.len() * values * size_of::<f32>()) as u64;
                }
            }
            if stage.is_gpu {
                // The routing does not say which of the experts were left to the CPU.
                let uses: u64 = counters.iter().map(|run| run.experts.total()).sum();
                let on_gpu: u64 = counters.iter().map(|run| run.experts.vram + run.experts.pcie).sum();
                reads.expert_bytes = reads.expert_bytes * on_gpu / uses.max(1);
            }
            self.counted.add(index, reads);
        }
    }

    /// What has been counted since the last call.
    pub fn take(&mut self) -> DecodeReads {
        std::mem::take(&mut self.counted)
    }
}

fn distinct(moe: &Moe, experts: &[u16]) -> usize {
    let mut is_seen = vec![false; moe.experts()];
    experts.iter().filter(|&&expert| !std::mem::replace(&mut is_seen[usize::from(expert)], true)).count()
}

/// The host does not learn which blocks sparse attention selects, so the rows of a run are taken to select different
/// ones for as long as the context has enough.
fn kv_bytes(attention: &Attention, cell_bytes: usize, run: &Run) -> usize {
    let context = run.start + run.rows;
    let Some(indexer) = &attention.indexer else {
        return (context - attention.first_visible(run.start)) * cell_bytes;
    };
    let blocks = context / indexer.block_tokens;
    let selected = blocks.min(run.rows * indexer.budget_blocks);
    let cells = selected * indexer.block_tokens + context % indexer.block_tokens;
    cells * cell_bytes + blocks * indexer.head_size * BLOCK_KEY_VALUE_BYTES
}

pub fn dense_matrices(layer: &Layer) -> Vec<&Matrix> {
    let mut matrices: Vec<_> = layer.ngram.iter().flat_map(|ngram| [&ngram.key, &ngram.value]).collect();
    for block in &layer.blocks {
        matrices.extend(block.pre_norm.matrices());
        matrices.extend(block.post_step.inject());
        match &block.body {
            Body::DeltaNet(net) => matrices.extend([&net.qkv, &net.gate, &net.alpha, &net.beta, &net.output]),
            Body::Attention(op) => matrices.extend(op.matrices()),
            Body::FeedForward(mlp) => matrices.extend([&mlp.gate, &mlp.up, &mlp.down]),
            Body::Moe(moe) => {
                matrices.push(&moe.router);
                matrices
                    .extend(moe.shared.iter().flat_map(|mlp| [&mlp.weight, &mlp.gate, &mlp.up, &mlp.down]));
            }
        }
    }
    matrices
}
