//! Lowers a program's ops to kernel calls. Nothing here touches a GPU.
//!
//! Both phases share the row-wise kernels. They differ in the matrix products (bandwidth-bound kernels for
//! decode rows, tensor cores for prompts) and in how far ops are fused.

mod attention;
mod deltanet;
mod dense;
mod draft;
mod feed_forward;
mod kv;
mod mix;
mod moe;
mod ngram;
mod prefetch;
mod tile;
mod vision_encoder;

use std::ops::Range;

use varve_device::{Head, Matrix, Op, Phase, Program, StageSpec};

pub use kv::cell_bytes;
pub use moe::{PrefillExperts, TILE_USES};
pub use prefetch::{MAX_PREFETCH_ROWS, MAX_PREFETCHES};
pub use vision_encoder::{VisionEncoderPass, Weight};

use crate::args::{Activations, Address, CacheTable, History, Mailbox, Output, PageTable, args, word};
use crate::memory::{Bump, Keeping, Resident};
use crate::modules::{Variant, variant};

/// Threads in a block of the row-wise kernels.
const ROW_THREADS: usize = 256;

/// The shared memory of a block on Turing, which has the least.
pub const MAX_SHARED_BYTES: usize = 64 << 10;
/// What is left of it for a kernel's static arrays.
pub const STATIC_SHARED_BYTES: usize = 1024;

/// One kernel launch.
#[derive(Clone, Debug)]
pub struct Call {
    pub variant: Variant,
    pub kernel: &'static str,
    /// What it works on, for profiles.
    pub label: &'static str,
    /// The dense weights that it reads, for profiles.
    pub weight_bytes: usize,
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
    pub args: Vec<u8>,
    pub order: Order,
}

/// What a call of a graph waits for, besides all calls before it that are not on the branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    InLine,
    /// On the branch: it follows the branch's earlier calls too, and the calls after it do not wait for it.
    Aside,
    /// In line, once the branch's last call of this kernel has ended.
    After(&'static str),
}

impl Call {
    pub fn new(
        variant: Variant,
        kernel: &'static str,
        grid: [usize; 3],
        threads: usize,
        args: Vec<u8>,
    ) -> Self {
        let order = Order::InLine;
        Call { variant, kernel, label: "", weight_bytes: 0, grid, threads, shared_bytes: 0, args, order }
    }
}

/// The stage's tables and mapped buffers; their addresses are null when there is no GPU.
#[derive(Clone, Debug, Default)]
pub struct Tables {
    pub pages: PageTable,
    /// Cells that each sparse layer keeps in VRAM, if KV is streamed.
    pub resident_cells: Option<usize>,
    /// Each page's address in host memory.
    pub host_pages: Address,
    pub cache: CacheTable,
    /// For each layer of the program: its first expert's number, and its pool's first slot and slot count.
    pub pools: Vec<[usize; 3]>,
    pub routed: Address,
    /// The most experts that a row uses in one layer.
    pub max_used: usize,
    /// The most experts that are fetched ahead of a layer.
    pub prefetch: usize,
    pub mailbox: Mailbox,
    pub host_outputs: Address,
}

impl Tables {
    /// A layer's entry of `pools`; zeros when there is no GPU.
    fn pool(&self, layer: usize) -> [usize; 3] {
        self.pools.get(layer).copied().unwrap_or_default()
    }
}

/// The step's description in VRAM.
#[derive(Clone, Debug, Default)]
pub struct StepInputs {
    pub rows: Address,
    pub input: Address,
    pub ngram: Address,
    /// Prompts only: the embedding of each row's next token, for the draft head.
    pub next_embeddings: Address,
    /// Prompts only: no sequence is longer than this after the step.
    pub context: usize,
    /// Prompts only: each run's first row.
    pub run_starts: Address,
    /// Prompts only: each run's rows in the step, and the tokens before it.
    pub runs: Vec<(Range<usize>, usize)>,
    /// Decode rows only: the cache's policy, each layer's routing, each row's KV reads, and an admission per layer.
    pub policy: Address,
    pub routing: Address,
    pub kv_counts: Address,
    pub admissions: Address,
}

/// The lowering of one step's rows of one phase.
pub struct Lowering<'a> {
    pub program: &'a Program,
    pub spec: &'a StageSpec,
    pub resident: &'a mut Resident,
    pub tables: &'a Tables,
    pub inputs: StepInputs,
    pub phase: Phase,
    pub rows: usize,
    /// Scratch. What an op takes is reused by the next one.
    pub work: Bump,
    pub residual: Address,
    /// What turns the residual into logits.
    pub output_head: Head,
    /// The calls so far.
    pub calls: Vec<Call>,
    layer: usize,
    stream_weights: Address,
    /// A prompt's block leaves its result here, and the next pass over the residual adds it.
    result: Address,
    result_is_pending: bool,
    /// Whether attention stops once it has stored its keys and values.
    only_caches: bool,
    /// Present if the step fetches experts ahead of their layers.
    prefetching: Option<prefetch::Buffers>,
    /// The bytes of `work` that outlive the ops.
    kept: usize,
}

impl<'a> Lowering<'a> {
    pub fn new(
        stage: (&'a Program, &'a StageSpec, &'a mut Resident, &'a Tables),
        phase: Phase,
        rows: usize,
        mut work: Bump,
    ) -> Self {
        let (program, spec, resident, tables) = stage;
        let residual = work.words(rows * program.residual_width());
        let stream_weights = work.words(rows * program.streams);
        let result = work.words(rows * program.hidden);
        let kept = work.used();
        let (inputs, calls) = (StepInputs::default(), Vec::new());
        Lowering {
            program,
            spec,
            resident,
            tables,
            inputs,
            phase,
            rows,
            work,
            residual,
            output_head: program.head.clone(),
            calls,
            stream_weights,
            result,
            kept,
            layer: spec.layers.start,
            result_is_pending: false,
            only_caches: false,
            prefetching: None,
        }
    }

    /// Scratch that lasts for the whole step. Take it before the first op.
    pub fn keep(&mut self, bytes: usize) -> Address {
        let address = self.work.take(bytes);
        self.kept = self.work.used();
        address
    }

    fn is_prefill(&self) -> bool {
        self.phase == Phase::Prefill
    }

    fn row_kernel(&mut self, kernel: &'static str, grid: [usize; 2], args: Vec<u8>) {
        let Program { hidden, streams, epsilon, .. } = *self.program;
        let variant = variant!("residual.cu", HIDDEN = hidden, STREAMS = streams, EPSILON = epsilon);
        self.calls.push(Call::new(variant, kernel, [grid[0], grid[1], 1], ROW_THREADS, args));
    }

    /// Copies between VRAM and mapped memory, rounding up to 16 bytes.
    pub fn copy(&mut self, label: &'static str, to: Address, from: Address, bytes: usize) {
        let vectors = bytes.div_ceil(16);
        self.row_kernel("copy_vectors", [vectors.div_ceil(ROW_THREADS).max(1), 1], args![to, from, vectors]);
        self.label(label);
    }

    fn label(&mut self, label: &'static str) {
        if let Some(call) = self.calls.last_mut() {
            call.label = label;
        }
    }

    /// Starts the residual from rows of `width` inputs.
    pub fn load_residual(&mut self, width: usize) {
        self.row_kernel(
            "load_residual",
            [self.rows, self.program.streams],
            args![self.inputs.input, self.residual, width],
        );
    }

    /// Lowers a layer. A prompt's routed experts are placed by the host, so `run_experts` lowers those.
    pub fn layer<E>(
        &mut self,
        layer: usize,
        mut run_experts: impl FnMut(&mut Self, &PrefillExperts) -> Result<(), E>,
    ) -> Result<(), E> {
        self.layer = layer;
        let ops = &self.program.layer(layer).ops;
        let mut x = Activations::default();
        for (index, op) in ops.iter().enumerate() {
            match op {
                Op::Ngram(ngram) => self.ngram(ngram),
                Op::Mix(mix) => {
                    self.work.release_to(self.kept);
                    x = self.input_of(ops.get(index + 1));
                    self.mix(mix, x);
                }
                Op::DeltaNet(net) => self.deltanet(net, x),
                Op::Attention(attention) => self.attention(attention, x),
                Op::Moe(moe) if self.is_prefill() => {
                    let experts = self.route_prefill(moe, x);
                    run_experts(self, &experts)?;
                }
                Op::Moe(moe) => self.decode_moe(moe, x),
                Op::FeedForward(block) => self.feed_forward(block, x),
            }
        }
        Ok(())
    }

    /// Room for a block's input, in the forms that it reads.
    fn input_of(&mut self, block: Option<&Op>) -> Activations {
        match block {
            Some(Op::DeltaNet(net)) => self.activations(self.rows, &deltanet::projections(net)),
            Some(Op::Attention(attention)) => self.activations(self.rows, &attention::projections(attention)),
            Some(Op::Moe(moe)) => self.moe_input(moe),
            Some(Op::FeedForward(block)) => self.activations(self.rows, &[&block.gate, &block.up]),
            _ => Activations::default(),
        }
    }

    /// Lowers the head, for decode rows, and returns where the logits go.
    pub fn head(&mut self) -> Address {
        let head = self.output_head.clone();
        self.work.release_to(self.kept);
        let logits = self.work.words(self.rows * head.output.rows);
        let x = self.activations(self.rows, &[&head.output]);
        self.mix(&head.mix, x);
        let output = Output { scale: head.scale, ..Output::stored(logits, head.output.rows) };
        self.multiply("head", x, &[(&head.output, output)]);
        logits
    }

    /// Where a block's result goes.
    fn block_output(&mut self) -> Output {
        if self.is_prefill() {
            self.result_is_pending = true;
            return Output::stored(self.result, self.program.hidden);
        }
        let (stride, streams) = (self.program.residual_width(), self.program.streams);
        Output { values: self.residual, stream_weights: self.stream_weights, stride, streams, scale: 1.0 }
    }

    fn finish_block(&mut self, label: &'static str, matrix: &Matrix, x: Activations) {
        let output = self.block_output();
        self.multiply(label, x, &[(matrix, output)]);
    }

    /// A layer's ring of per-token vectors that ops look up to `reach` tokens back in.
    fn history(&mut self, name: &'static str, width: usize, reach: usize) -> History {
        let length = reach + self.spec.window;
        let keeping = Keeping::Rings { row_bytes: 4 * width, length, reach };
        History { ring: self.resident.state(self.layer, name, self.spec.sequences, keeping), width, length }
    }

    /// A layer's array with `bytes` for each KV page.
    fn paged(&mut self, name: &'static str, bytes: usize) -> Address {
        self.resident.state(self.layer, name, self.spec.pages, Keeping::Pages(bytes))
    }

    /// Writes the end of each prompt to a history, from `column` on in rows of `stride` values.
    fn remember(&mut self, history: History, values: Address, column: usize, stride: usize) {
        let reach = history.length - self.spec.window;
        if self.is_prefill() && reach > 0 {
            let args = args![self.inputs.rows, self.inputs.run_starts, word(values, column), history, stride];
            self.row_kernel("remember", [self.inputs.runs.len(), reach], args);
        }
    }
}
