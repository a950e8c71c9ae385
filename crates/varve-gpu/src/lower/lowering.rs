//! The state of one lowering, and the parts of it that every op uses.
//!
//! Lowering turns a model's ops into a list of kernel [`Call`]s with fixed addresses, and launches nothing. The
//! residual may consist of several *streams*, as with hyper-connections, which have nothing to do with CUDA's.

use std::ops::Range;

use varve_device::{Block, Body, Head, Matrix, Phase, Program, StageSpec};

use super::bump::Bump;
use super::call::Call;
use super::stage::{MissPath, Prefetching, StageLayout};
use super::state::{LayerState, Ring, StageState};
use super::tables::Tables;
use super::target::TargetLimits;
use super::weights::Weights;
use crate::kernels::activations::{Activations, Output};
use crate::kernels::residual::{
    CAP_LOGITS, COPY_VECTORS, CapArgs, CopyArgs, LOAD_RESIDUAL, LoadArgs, REMEMBER, RememberArgs,
};
use crate::kernels::{Address, Argument, Kernel, constants, word};

/// Threads in a block of the row-wise kernels.
pub const ROW_THREADS: usize = 256;

/// One sequence's rows in a prefill chunk.
#[derive(Clone, Debug)]
pub struct ChunkRun {
    /// Its rows in the chunk.
    pub rows: Range<usize>,
    /// The tokens of the sequence before them.
    pub start: usize,
}

/// Where the description of the step lies in VRAM.
#[derive(Clone, Debug, Default)]
pub struct StepInputs {
    /// A `Row` for each row.
    pub rows: Address,
    /// Embeddings, or the residual from the stage before.
    pub input: Address,
    /// Each row's n-gram embeddings.
    pub ngram: Address,
    /// Prefill only: the embedding of each row's next token, for the draft head.
    pub next_embeddings: Address,
    /// Prefill only: no sequence is longer than this after the step.
    pub context: usize,
    /// Prefill only: each run's first row, as u32.
    pub run_starts: Address,
    /// Prefill only.
    pub runs: Vec<ChunkRun>,
    /// Decode only: the fields of [`StepIo`](super::step_io::StepIo) with these names.
    pub policy: Address,
    pub routing: Address,
    pub kv_counts: Address,
    pub admissions: Address,
    pub link_timing: Address,
}

/// The scratch through which decode prefetches experts. Every layer uses it in turn.
#[derive(Clone, Copy, Debug)]
pub struct PrefetchBuffers {
    /// The next layer's router logits for this layer's input.
    pub logits: Address,
    /// The `Prefetches` of `expert_cache.cuh`.
    pub list: Address,
}

/// Rows of f32 in scratch.
#[derive(Clone, Copy, Debug, Default)]
pub struct FloatRows {
    pub address: Address,
    /// Values from one row to the next.
    pub stride: usize,
}

impl FloatRows {
    /// The same rows, from `column` on.
    pub fn skip_columns(self, column: usize) -> Self {
        FloatRows { address: word(self.address, column), ..self }
    }

    /// As the place where a matrix product is stored.
    pub fn output(self) -> Output {
        Output::stored(self.address, self.stride)
    }
}

/// Collects the calls for some rows of one phase.
pub struct Lowering<'a> {
    pub program: &'a Program,
    pub spec: &'a StageSpec,
    pub limits: TargetLimits,
    pub weights: &'a mut Weights,
    pub state: &'a StageState,
    pub tables: &'a Tables,
    pub inputs: StepInputs,
    pub phase: Phase,
    pub rows: usize,
    /// A bump allocator for activations. What one block takes from it is reused by the next.
    pub scratch: Bump,
    pub residual: Address,
    /// What turns the residual into logits: the model's head, or the draft head's.
    pub output_head: Head,
    /// The calls so far.
    pub calls: Vec<Call>,
    /// The numbers of calls after which a decode graph is cut.
    pub segment_ends: Vec<usize>,
    pub miss_path: MissPath,
    /// The layer at hand. The draft head's is numbered after the model's.
    pub layer: usize,
    /// For each row and stream, the factor on the result of the block at hand.
    pub stream_weights: Address,
    /// In prefill a block leaves its result here, and the next pass over the residual adds it.
    pub result: Address,
    /// Whether `result` has yet to be added to the residual.
    pub is_result_pending: bool,
    /// Whether the block at hand leaves its result there in decode too, for the convolution of its post-step.
    convolves_result: bool,
    /// The inputs of the key and the value, if the attention at hand has them apart from its query's.
    pub key_value_inputs: Option<[Activations; 2]>,
    /// Present if the step prefetches experts.
    pub prefetch_buffers: Option<PrefetchBuffers>,
    /// The most experts that it then prefetches for a layer.
    pub prefetch: Prefetching,
    /// The most experts that a row uses in one layer.
    pub experts_used: usize,
    /// The bytes of `scratch` that last for the whole step.
    kept_bytes: usize,
}

impl<'a> Lowering<'a> {
    /// Starts on `rows` rows, with scratch from the address `scratch` on.
    pub fn new(stage: &'a mut StageLayout, phase: Phase, rows: usize, scratch: Address) -> Self {
        let experts_used = stage.experts_used();
        let program = &*stage.program;
        let mut scratch = Bump::new(scratch);
        Lowering {
            program,
            spec: &stage.spec,
            limits: stage.limits,
            weights: &mut stage.weights,
            state: &stage.state,
            tables: &stage.tables,
            inputs: StepInputs::default(),
            phase,
            rows,
            residual: scratch.words(rows * program.residual_width()),
            stream_weights: scratch.words(rows * program.streams),
            result: scratch.words(rows * program.hidden),
            kept_bytes: scratch.used(),
            scratch,
            output_head: program.head.clone(),
            calls: Vec::new(),
            segment_ends: Vec::new(),
            miss_path: stage.miss_path,
            layer: stage.spec.layers.start,
            is_result_pending: false,
            convolves_result: false,
            key_value_inputs: None,
            prefetch_buffers: None,
            prefetch: stage.prefetch,
            experts_used,
        }
    }

    /// Allocates scratch that lasts for the whole step. It must be called before the first op.
    pub fn keep(&mut self, bytes: usize) -> Address {
        let address = self.scratch.take(bytes);
        self.kept_bytes = self.scratch.used();
        address
    }

    /// Frees the scratch of the block before.
    pub fn release_scratch(&mut self) {
        self.scratch.release_to(self.kept_bytes);
    }

    pub fn is_prefill(&self) -> bool {
        self.phase == Phase::Prefill
    }

    /// The state of the layer at hand.
    pub fn layer_state(&self) -> LayerState {
        self.state.layers[&self.program.layer(self.layer).state]
    }

    /// Adds a call of a kernel in `residual.cu`, `depth.cu` or `draft.cu`, which take the same constants.
    pub fn row_kernel<A: Argument>(&mut self, kernel: Kernel<A>, grid: [usize; 3], args: A) -> &mut Call {
        let Program { hidden, streams, epsilon, .. } = *self.program;
        let constants = constants!(HIDDEN = hidden, STREAMS = streams, EPSILON = epsilon);
        self.calls.push_mut(Call::new(kernel, constants, grid, ROW_THREADS, args))
    }

    /// Copies between VRAM and mapped memory, rounding up to 16 bytes.
    pub fn copy(&mut self, label: &'static str, to: Address, from: Address, bytes: usize) {
        let vectors = bytes.div_ceil(16);
        let grid = [vectors.div_ceil(ROW_THREADS).max(1), 1, 1];
        self.row_kernel(COPY_VECTORS, grid, CopyArgs { to, from, vectors }).label = label;
    }

    /// Starts the residual from the step's input, whose rows have `width` values.
    pub fn load_residual(&mut self, width: usize) {
        let args = LoadArgs { input: self.inputs.input, residual: self.residual, width };
        self.row_kernel(LOAD_RESIDUAL, [self.rows, self.program.streams, 1], args);
    }

    /// Moves on to a layer, and lowers what comes before its blocks.
    pub fn begin_layer(&mut self, layer: usize) {
        self.layer = layer;
        if let Some(ngram) = &self.program.layer(layer).ngram {
            self.ngram(ngram);
        }
    }

    /// Lowers a whole layer of a decode step.
    pub fn decode_layer(&mut self, layer: usize) {
        self.begin_layer(layer);
        for (index, block) in self.program.layer(layer).blocks.iter().enumerate() {
            self.release_scratch();
            let x = self.block_input(block);
            self.body(&block.body, x);
            self.end_block(index);
        }
    }

    /// Lowers a block's pre-norm, which leaves the input in the forms that the body reads.
    pub fn block_input(&mut self, block: &Block) -> Activations {
        let x = match &block.body {
            Body::DeltaNet(net) => self.deltanet_input(net),
            Body::Attention(attention) => self.attention_input(attention),
            Body::Moe(moe) => self.moe_input(moe),
            Body::FeedForward(mlp) => self.activations_for(self.rows, &[&mlp.gate, &mlp.up]),
        };
        self.pre_norm(&block.pre_norm, Some(&block.post_step), x);
        self.convolves_result = block.post_step.convolved().is_some();
        if let Some((Body::Attention(attention), inputs)) =
            Some(&block.body).zip(block.pre_norm.key_value_inputs())
        {
            self.key_value_inputs = Some(inputs.each_ref().map(|input| {
                let x = self.attention_input(attention);
                self.depth_input(input, x);
                x
            }));
        }
        x
    }

    /// Lowers the post-step of the layer's block `index`, unless that is fused with another kernel.
    pub fn end_block(&mut self, index: usize) {
        if let Some(op) = self.program.layer(self.layer).blocks[index].post_step.convolved() {
            let ring = self.layer_state().block_results[index].expect("a layer has the state of its ops");
            self.add_convolved(op, ring);
        }
    }

    /// Lowers a block's body, whose last kernel is fused with the post-step. A MoE is lowered for decode, since in
    /// prefill the host places the experts.
    pub fn body(&mut self, body: &Body, x: Activations) {
        match body {
            Body::DeltaNet(net) => self.deltanet(net, x),
            Body::Attention(attention) => self.attention(attention, x),
            Body::Moe(moe) => self.decode_moe(moe, x),
            Body::FeedForward(mlp) => self.feed_forward(mlp, x),
        }
    }

    /// Lowers the head with the kernels of decode, and returns where the logits go.
    pub fn head(&mut self) -> Address {
        let head = self.output_head.clone();
        self.release_scratch();
        let logits = self.scratch.words(self.rows * head.output.rows);
        let x = self.activations_for(self.rows, &[&head.output]);
        self.pre_norm(&head.norm, None, x);
        let output = Output { scale: head.scale, ..Output::stored(logits, head.output.rows) };
        self.multiply("head", x, &[(&head.output, output)]);
        if let Some(cap) = head.soft_cap {
            let count = self.rows * head.output.rows;
            self.row_kernel(
                CAP_LOGITS,
                [count.div_ceil(ROW_THREADS), 1, 1],
                CapArgs { values: logits, count, cap },
            );
        }
        logits
    }

    /// Where a block's last kernel puts its result. In decode it adds that to the residual itself.
    pub fn block_output(&mut self) -> Output {
        if self.is_prefill() || self.convolves_result {
            self.is_result_pending = !self.convolves_result;
            return Output::stored(self.result, self.program.hidden);
        }
        Output {
            values: self.residual,
            stream_weights: self.stream_weights,
            stride: self.program.residual_width(),
            streams: self.program.streams,
            scale: 1.0,
        }
    }

    /// Lowers the output projection that ends a block.
    pub fn finish_block(&mut self, label: &'static str, matrix: &Matrix, x: Activations) {
        let output = self.block_output();
        self.multiply(label, x, &[(matrix, output)]);
    }

    /// In prefill, writes the last rows of each run to the ring buffer in which its sequence keeps them for the next
    /// step, such as a convolution's inputs. The kernels of decode do that themselves.
    pub fn remember(&mut self, ring: Ring, values: FloatRows) {
        if self.is_prefill() && ring.reach > 0 {
            let args = RememberArgs {
                rows: self.inputs.rows,
                run_starts: self.inputs.run_starts,
                values: values.address,
                history: ring.history,
                stride: values.stride,
            };
            let grid = [self.inputs.runs.len(), ring.reach, ring.history.width.div_ceil(ROW_THREADS)];
            self.row_kernel(REMEMBER, grid, args);
        }
    }
}
