//! What a row costs in some layers, in bytes and operations, whatever runs it.

use std::ops::Range;

use varve_device::{Backend, Body, ExpertLayout, Matrix, Program};

use crate::CpuRates;

/// Passes of a prompt's row over its residual, and over the outputs of its experts, in one layer.
const RESIDUAL_PASSES: f64 = 10.0;
const EXPERT_OUTPUT_PASSES: f64 = 2.0;

/// The size of some matrices.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weights {
    pub bytes: f64,
    pub count: f64,
    /// What one core takes to multiply them with one row.
    pub core_seconds: f64,
}

impl Weights {
    fn of(matrix: &Matrix, rows: usize, cpu: &CpuRates) -> Self {
        let count = (rows * matrix.columns) as f64;
        let bytes = (rows * matrix.row_bytes()) as f64;
        Weights { bytes, count, core_seconds: cpu.core_seconds(matrix.format, count) }
    }

    fn add(&mut self, other: Weights, times: f64) {
        self.bytes += times * other.bytes;
        self.count += times * other.count;
        self.core_seconds += times * other.core_seconds;
    }
}

/// Sums over some layers.
#[derive(Clone, Copy, Debug, Default)]
pub struct LayerWork {
    pub layers: f64,
    /// Read by every row.
    pub dense: Weights,
    /// Read only by rows that are sampled from.
    pub head: Weights,
    /// Written and read in VRAM between the kernels of a prompt.
    pub activation_bytes: f64,
    /// Recurrent state of one sequence.
    pub state_values: f64,
    /// For each cell that a row attends to.
    pub cell_bytes: f64,
    pub cell_macs: f64,
    pub expert_layers: f64,
    pub router_bytes: f64,
    pub experts: f64,
    /// Experts that a row uses.
    pub uses: f64,
    /// Of all experts together.
    pub routed: Weights,
}

impl LayerWork {
    fn add(&mut self, other: &LayerWork, times: f64) {
        self.dense.add(other.dense, times);
        self.head.add(other.head, times);
        self.routed.add(other.routed, times);
        self.layers += times * other.layers;
        self.activation_bytes += times * other.activation_bytes;
        self.state_values += times * other.state_values;
        self.cell_bytes += times * other.cell_bytes;
        self.cell_macs += times * other.cell_macs;
        self.expert_layers += times * other.expert_layers;
        self.router_bytes += times * other.router_bytes;
        self.experts += times * other.experts;
        self.uses += times * other.uses;
    }

    /// The mean expert.
    pub fn expert(&self) -> Weights {
        let mut mean = Weights::default();
        mean.add(self.routed, 1.0 / self.experts.max(1.0));
        mean
    }

    /// Counts the body of one block, and returns its dense matrices.
    fn count<'a>(
        &mut self,
        body: &'a Body,
        hidden: usize,
        backend: &dyn Backend,
        cpu: &CpuRates,
    ) -> Vec<&'a Matrix> {
        match body {
            Body::DeltaNet(net) => {
                self.state_values += (net.value_heads * net.head_size * net.head_size) as f64;
                vec![&net.qkv, &net.gate, &net.alpha, &net.beta, &net.output]
            }
            Body::Attention(attention) => {
                let cell_bytes = backend.kv_cell_bytes(attention) as f64;
                let cell_macs = (2 * attention.heads * attention.head_size) as f64;
                match attention.sliding_window {
                    // A full window costs every row the same, as a dense matrix does.
                    Some(window) => {
                        let cell = Weights {
                            bytes: cell_bytes,
                            count: cell_macs,
                            core_seconds: cell_macs / cpu.core_macs_per_s,
                        };
                        self.dense.add(cell, window as f64);
                    }
                    None => {
                        self.cell_bytes += cell_bytes;
                        self.cell_macs += cell_macs;
                    }
                }
                attention.matrices().collect()
            }
            Body::FeedForward(block) => vec![&block.gate, &block.up, &block.down],
            Body::Moe(moe) => {
                let experts = moe.experts() as f64;
                let uses = moe.experts_used as f64;
                let mut expert = Weights::default();
                for part in [&moe.gate, &moe.up, &moe.down] {
                    expert.add(Weights::of(&part.stack, part.rows, cpu), 1.0);
                }
                self.routed.add(Weights { bytes: ExpertLayout::of(moe).bytes as f64, ..expert }, experts);
                self.expert_layers = 1.0;
                self.experts = experts;
                self.uses = uses;
                self.router_bytes = moe.router.bytes.len() as f64;
                self.activation_bytes += EXPERT_OUTPUT_PASSES * uses * 4.0 * hidden as f64;
                let shared = moe.shared.iter().flat_map(|shared| [&shared.gate, &shared.up, &shared.down]);
                shared.chain([&moe.router]).collect()
            }
        }
    }
}

/// The work of any range of a model's layers. A draft head is left out, since predictions assume no drafts.
pub struct Workload {
    /// Prefix sums: entry `i` is the work of the first `i` layers.
    before: Vec<LayerWork>,
    /// See [`Program::repeats`].
    repeats: Vec<[usize; 2]>,
    /// The most cells that a row attends to.
    pub max_cells: f64,
    pub residual_bytes: f64,
}

impl Workload {
    pub fn new(program: &Program, backend: &dyn Backend, cpu: &CpuRates) -> Self {
        let residual_bytes = 4.0 * program.residual_width() as f64;
        let mut before = vec![LayerWork::default()];
        for (index, layer) in program.layers.iter().enumerate() {
            let mut work = LayerWork {
                layers: 1.0,
                activation_bytes: RESIDUAL_PASSES * residual_bytes,
                ..LayerWork::default()
            };
            let mut matrices: Vec<_> =
                layer.ngram.iter().flat_map(|ngram| [&ngram.key, &ngram.value]).collect();
            for block in &layer.blocks {
                matrices.extend(block.pre_norm.matrices());
                matrices.extend(block.post_step.inject());
                matrices.extend(work.count(&block.body, program.hidden, backend, cpu));
            }
            for matrix in matrices {
                work.dense.add(Weights::of(matrix, matrix.rows, cpu), 1.0);
                // Its output is written and then read.
                work.activation_bytes += 2.0 * 4.0 * matrix.rows as f64;
            }
            if index + 1 == program.layers.len() {
                for matrix in program.head.norm.matrices().into_iter().chain([&program.head.output]) {
                    work.head.add(Weights::of(matrix, matrix.rows, cpu), 1.0);
                }
            }
            work.add(&before[index], 1.0);
            before.push(work);
        }
        Workload {
            before,
            repeats: program.repeats(),
            max_cells: attended_cells(program).map_or(f64::INFINITY, |cells| cells as f64),
            residual_bytes,
        }
    }

    pub fn of(&self, layers: &Range<usize>) -> LayerWork {
        let mut work = self.before[layers.end];
        work.add(&self.before[layers.start], -1.0);
        work
    }

    /// The weights of these layers, each counted once however often it is used.
    pub fn weight_bytes(&self, layers: &Range<usize>) -> u64 {
        let bytes = |work: LayerWork| (work.dense.bytes + work.head.bytes + work.routed.bytes) as u64;
        let repeated =
            repeated_within(&self.repeats, layers).map(|layer| bytes(self.of(&(layer..layer + 1))));
        bytes(self.of(layers)).saturating_sub(repeated.sum())
    }
}

/// Those of the `layers` whose weights a later one of them uses again. `repeats` is from [`Program::repeats`].
pub fn repeated_within(repeats: &[[usize; 2]], layers: &Range<usize>) -> impl Iterator<Item = usize> {
    repeats.iter().filter(|pair| pair.iter().all(|layer| layers.contains(layer))).map(|&[earlier, _]| earlier)
}

/// The cells that a row attends to, if attention is sparse.
pub fn attended_cells(program: &Program) -> Option<usize> {
    let mut indexers = program.layers.iter().filter_map(|layer| layer.attention()?.indexer.as_ref());
    indexers.next().map(|indexer| indexer.budget_blocks * indexer.block_tokens)
}
