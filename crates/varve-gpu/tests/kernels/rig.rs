//! Runs a few ops as a stage of their own, and compares what comes out with the reference.

use std::ops::Range;
use std::sync::Arc;

use varve_cpu::{CpuDevice, Pool};
use varve_device::{
    Backend as _, Block, Body, Device, ExpertCacheSpec, ExpertHost, ExpertSetId, Footprint, Layer,
    LogitsRequest, Ngram, NgramTable, PAGE_TOKENS, Phase, Program, Run, StageSetup, StageShape, StageSpec,
    StateId, Step,
};
use varve_gpu::{GpuBackend, GpuDevice, KernelOptions};
use varve_memory::{HostExperts, HostThreads, IoPool, RamShare, Ranking};
use varve_model::testing::Blueprint;
use varve_quant::{Format, random_values};

use crate::reference::{Reference, Rows, dot, widen};

/// The largest relative error of one rounding to f16: of an operand of the tensor cores, or of a KV cell.
pub const F16: f64 = 1.0 / 2048.0;
/// The rms error of rounding 32 activations to int8, relative to their own rms: even over a step of
/// `amax / 127`, where `amax` is seldom above 4 times the rms.
pub const INT8: f64 = 4.0 / 127.0 / 3.464;

/// The formats that a matrix may have; FP8 is for the n-gram table alone.
pub fn weight_formats() -> impl Iterator<Item = Format> {
    Format::ALL.into_iter().filter(|&format| format != Format::F8E4m3)
}

/// The blueprint with f32 weights throughout, so that no int8 rounding blurs a comparison.
pub fn in_floats(blueprint: Blueprint) -> Blueprint {
    let (dense_format, mixing_format) = (Format::F32, Format::F32);
    let (gate_up_formats, down_formats) = (vec![Format::F32], vec![Format::F32]);
    Blueprint { dense_format, mixing_format, gate_up_formats, down_formats, ..blueprint }
}

/// One layer whose experts are in `format`. All its rows are whole blocks of any format.
pub fn experts_in(format: Format) -> Blueprint {
    Blueprint {
        hidden: 256,
        layers: 1,
        heads: 8,
        experts: 3,
        experts_used: 2,
        expert_width: 256,
        gate_up_formats: vec![format],
        down_formats: vec![format],
        ..in_floats(Blueprint::granitemoe())
    }
}

pub fn footprint(stage: StageShape) -> Footprint {
    GpuBackend::default().footprint(stage).unwrap()
}

/// A stage on the first GPU, with up to `ram_bytes` of its experts in RAM.
pub fn gpu(stage: StageShape, expert_cache: ExpertCacheSpec, ram_bytes: u64) -> GpuDevice {
    let load_experts = || {
        let threads = HostThreads {
            workers: Arc::new(Pool::new(1).unwrap()),
            readers: IoPool::new("test", 2).unwrap(),
        };
        let share = RamShare { gpu_only: 0, bytes: ram_bytes };
        let ranking = Ranking::new(stage.program);
        let experts =
            HostExperts::load(stage.program, &stage.spec.layers, share, ranking, threads, &|_, _| ());
        Ok(Arc::new(experts.unwrap()) as Arc<dyn ExpertHost>)
    };
    let setup = StageSetup {
        device: 0,
        threads: 1,
        expert_cache,
        load_experts: &load_experts,
        progress: &|_, _, _| (),
    };
    let cache = Some(concat!(env!("CARGO_TARGET_TMPDIR"), "/home/kernels").into());
    let backend = GpuBackend::new(KernelOptions { cache, ..KernelOptions::default() });
    backend.open_gpu(stage, setup).unwrap_or_else(|error| panic!("{error}"))
}

/// It shares the misses with the CPU.
pub fn gpu_with_half_the_experts(stage: StageShape) -> GpuDevice {
    let footprint = footprint(stage);
    let slots = footprint.experts().div_ceil(2);
    let arena_bytes = footprint.cache_bytes(slots) + footprint.prefill_scratch.with_streaming();
    let cache = ExpertCacheSpec {
        slots,
        shared_slots: 0,
        arena_bytes,
        pcie_frac: Some(0.5),
        prefetch: 1,
        pin_limit: None,
    };
    gpu(stage, cache, u64::MAX)
}

#[derive(Clone, Copy, Debug)]
pub enum Backend {
    Cpu,
    Gpu,
}

/// A program of three layers, of which only the second has ops, and one sequence of inputs to that layer.
pub struct Rig {
    program: Arc<Program>,
    positions: Vec<[u32; 3]>,
    input: Vec<f32>,
    ngram: Vec<f32>,
    /// The most rows in a decode step.
    pub window: usize,
}

impl Rig {
    pub fn new(model: &Program, ngram: Option<Ngram>, mut block: Option<Block>, tokens: usize) -> Self {
        if let Some(Block { body: Body::Moe(moe), .. }) = &mut block {
            moe.set = ExpertSetId(1);
        }
        let empty = |index| Layer { state: StateId(index), ngram: None, blocks: Vec::new() };
        let layers = vec![empty(0), Layer { ngram, blocks: Vec::from_iter(block), ..empty(1) }, empty(2)];
        let ngram_width = model.ngram_table.as_ref().map_or(0, NgramTable::width);
        // Whole numbers up to 127, scaled by a power of two, lose nothing as int8 or as f16.
        let on_grid = |(at, value): (usize, f32)| {
            let level = if at % 32 == at / 32 % 32 { 127.0 } else { value.round().clamp(-127.0, 127.0) };
            level / f32::from(32u8 << (at / 32 % 3))
        };
        Rig {
            program: Arc::new(Program { layers, ..model.clone() }),
            positions: (0..tokens as u32).map(|token| [token, token / 3, 2 * token % 11]).collect(),
            input: random_values(tokens * model.residual_width(), 1, 1.5),
            ngram: random_values(tokens * ngram_width, 2, 48.0)
                .into_iter()
                .enumerate()
                .map(on_grid)
                .collect(),
            window: 10,
        }
    }

    fn rows(&self, values: &[f32]) -> Rows {
        values.chunks((values.len() / self.positions.len()).max(1)).map(widen).collect()
    }

    /// The reference, after the ops.
    pub fn reference(&self) -> Reference<'_> {
        let mut reference = Reference {
            program: &self.program,
            positions: &self.positions,
            ngram: self.rows(&self.ngram),
            residual: self.rows(&self.input),
            close_calls: Vec::new(),
        };
        reference.layer(&self.program.layers[1]);
        reference
    }

    pub fn device(&self, backend: Backend, layers: Range<usize>) -> Box<dyn Device> {
        let pages = self.pages().len();
        let spec = StageSpec {
            layers,
            sequences: 2,
            max_context: pages * PAGE_TOKENS,
            pages: pages + 1,
            prefill_rows: 160,
            window: self.window,
        };
        if let Backend::Cpu = backend {
            let pool = Arc::new(Pool::new(1).unwrap());
            return Box::new(CpuDevice::new(Arc::clone(&self.program), spec, pool).unwrap());
        }
        let stage = StageShape::new(&self.program, &spec);
        Box::new(gpu_with_half_the_experts(stage))
    }

    /// The sequence's block table, whose first pages are scattered.
    fn pages(&self) -> Vec<u32> {
        [3, 0, 4, 1].into_iter().chain(5..=self.positions.len().div_ceil(PAGE_TOKENS) as u32).collect()
    }

    /// The sequence in steps of uneven sizes, on scattered pages, with the logits that `logits_request` asks for.
    pub fn steps(&self, phase: Phase, logits_request: impl Fn(usize) -> Option<LogitsRequest>) -> Vec<Step> {
        let tokens = self.positions.len();
        let sizes = if phase == Phase::Prefill { [tokens * 7 / 8, 1, tokens] } else { [1, 7, 2] };
        self.steps_of(phase, 0..tokens, &sizes, logits_request)
    }

    /// Some of the tokens, in steps whose sizes go round `sizes`.
    fn steps_of(
        &self,
        phase: Phase,
        range: Range<usize>,
        sizes: &[usize],
        logits_request: impl Fn(usize) -> Option<LogitsRequest>,
    ) -> Vec<Step> {
        let tokens = self.positions.len();
        let mut steps = Vec::new();
        let mut start = range.start;
        while start < range.end {
            let rows = sizes[steps.len() % sizes.len()].min(range.end - start);
            let share = |all: &[f32]| all[all.len() / tokens * start..][..all.len() / tokens * rows].to_vec();
            steps.push(Step {
                runs: vec![Run { slot: 1, phase, start, rows, drafts: 0, pages: self.pages().into() }],
                positions: self.positions[start..start + rows].to_vec(),
                input: share(&self.input),
                ngram: share(&self.ngram),
                logits_requests: (0..rows).filter_map(&logits_request).collect(),
                ..Step::default()
            });
            start += rows;
        }
        steps
    }

    /// Checks what the ops add to each row, in both phases. One wrong value in a row of 256 is an error of 0.09.
    pub fn check(&self, backend: Backend, what: &str, tolerance: f64) {
        let by_phase = [Phase::Prefill, Phase::Decode].map(|phase| (phase, self.steps(phase, |_| None)));
        self.check_steps(backend, what, tolerance, &by_phase);
    }

    /// The same for a long sequence, of which only the last `decode_rows` tokens are decoded.
    pub fn check_long(&self, backend: Backend, what: &str, tolerance: f64, decode_rows: usize) {
        let tokens = self.positions.len();
        let mut steps = self.steps_of(Phase::Prefill, 0..tokens - decode_rows, &[160], |_| None);
        steps.extend(self.steps_of(Phase::Decode, tokens - decode_rows..tokens, &[decode_rows], |_| None));
        self.check_steps(backend, what, tolerance, &[(Phase::Decode, steps)]);
    }

    /// Each list of steps covers the whole sequence, and ends in the given phase.
    fn check_steps(&self, backend: Backend, what: &str, tolerance: f64, passes: &[(Phase, Vec<Step>)]) {
        let reference = self.reference();
        let inputs = self.rows(&self.input);
        assert!(reference.close_calls.len() <= inputs.len() / 5, "{what}: too many rows hang on a rounding");
        let mut device = self.device(backend, 1..2);
        for (phase, steps) in passes {
            let residual = residual_after(&mut *device, steps);
            assert_eq!(residual.len(), self.input.len());
            for (token, row) in self.rows(&residual).iter().enumerate() {
                let [got, expected] = [row, &reference.residual[token]].map(|row| minus(row, &inputs[token]));
                let error = relative_error(&got, &expected);
                assert!(
                    error <= tolerance || reference.close_calls.contains(&token),
                    "{what}, {phase:?} row {token}: off by {error:.2e}, more than {tolerance:.2e}"
                );
            }
        }
    }

    /// Checks that wide and narrow steps, for which a GPU has different kernels, give the same bits.
    pub fn check_widths(&self, backend: Backend, what: &str) {
        let mut device = self.device(backend, 1..2);
        for (phase, wide, narrow) in [
            (Phase::Prefill, self.positions.len(), [45, 5, 50, 1, 59]),
            (Phase::Decode, self.window, [1, 2, 7, 12, 4]),
        ] {
            let mut bits_with = |sizes: &[usize]| -> Vec<u32> {
                let steps = self.steps_of(phase, 0..wide, sizes, |_| None);
                residual_after(&mut *device, &steps).into_iter().map(f32::to_bits).collect()
            };
            assert!(
                bits_with(&[wide]) == bits_with(&narrow),
                "{what}: the width of {phase:?} changes the result"
            );
        }
    }
}

fn residual_after(device: &mut dyn Device, steps: &[Step]) -> Vec<f32> {
    steps.iter().flat_map(|step| device.run(step).unwrap().residual).collect()
}

fn minus(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a - b).collect()
}

/// The length of the difference over the length of what is expected.
pub fn relative_error(got: &[f64], expected: &[f64]) -> f64 {
    let difference = minus(got, expected);
    (dot(&difference, &difference) / dot(expected, expected)).sqrt()
}
