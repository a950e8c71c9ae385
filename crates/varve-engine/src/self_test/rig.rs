//! Runs random rows through some layers of a program, on a GPU or on the CPU.

use std::ops::Range;
use std::sync::Arc;

use varve_cpu::{CpuDevice, Pool};
use varve_device::{
    Backend, Device, DeviceError, ExpertCacheSpec, ExpertHost, LogitsRequest, LogitsResult, LogitsSelection,
    NgramTable, PAGE_TOKENS, Phase, Program, Run, StageSetup, StageShape, StageSpec, Step,
};
use varve_gpu::GpuBackend;
use varve_memory::{HostExperts, HostThreads, IoPool, RamShare, Ranking};
use varve_quant::random_values;

use crate::{Error, Result};

const PAGES: usize = 2;
pub const WINDOW: usize = 10;

/// For each token, what the layers have added to its residual, or its logits if they end with the head.
pub type Rows = Vec<Vec<f32>>;

/// A sequence, by the rows of its steps.
#[derive(Clone, Copy)]
pub struct Feed {
    pub name: &'static str,
    pub phase: Phase,
    pub steps: &'static [usize],
}

/// An expert cache that is too small, and the routes of its misses.
#[derive(Clone, Copy)]
pub struct Misses {
    pub slots: usize,
    pub pcie_frac: f32,
    pub prefetch: usize,
}

pub struct Rig {
    program: Arc<Program>,
    spec: StageSpec,
    /// A pool of one has no threads of its own, so it leaves the cores of a running engine alone.
    workers: Arc<Pool>,
}

impl Rig {
    /// `layers` must not include the first, which takes embeddings.
    pub fn new(program: Arc<Program>, layers: Range<usize>) -> Result<Self> {
        let tokens = PAGES * PAGE_TOKENS;
        let spec = StageSpec {
            layers,
            sequences: 1,
            max_context: tokens,
            pages: PAGES,
            prefill_rows: tokens,
            window: WINDOW,
        };
        Ok(Rig { program, spec, workers: Arc::new(Pool::new(1).map_err(Error::system("start a thread"))?) })
    }

    pub fn cpu(&self) -> Result<Box<dyn Device>> {
        Ok(Box::new(CpuDevice::new(Arc::clone(&self.program), self.spec.clone(), Arc::clone(&self.workers))?))
    }

    /// Without `misses`, VRAM holds every expert.
    pub fn gpu(&self, backend: &GpuBackend, gpu: usize, misses: Option<Misses>) -> Result<Box<dyn Device>> {
        let stage = StageShape::new(&self.program, &self.spec);
        let footprint = backend.footprint(stage)?;
        let Misses { slots, pcie_frac, prefetch } =
            misses.unwrap_or(Misses { slots: footprint.experts(), pcie_frac: 0.0, prefetch: 0 });
        let expert_cache = ExpertCacheSpec {
            slots,
            arena_bytes: footprint.cache_bytes(slots) + footprint.prefill_scratch.with_streaming(),
            pcie_frac: Some(pcie_frac),
            prefetch,
            ..ExpertCacheSpec::default()
        };
        let readers = IoPool::new("varve-self-test", 1).map_err(Error::system("start a thread"))?;
        let load_experts = || -> std::result::Result<Arc<dyn ExpertHost>, DeviceError> {
            let threads = HostThreads { workers: Arc::clone(&self.workers), readers: readers.clone() };
            let share = RamShare { gpu_only: 0, bytes: u64::MAX };
            let ranking = Ranking::new(&self.program);
            match HostExperts::load(&self.program, &self.spec.layers, share, ranking, threads, &|_, _| ()) {
                Ok(experts) => Ok(Arc::new(experts)),
                Err(error) => {
                    Err(DeviceError::Failed(format!("cannot load the self-test's experts: {error}")))
                }
            }
        };
        let setup = StageSetup {
            device: gpu,
            threads: 1,
            expert_cache,
            load_experts: &load_experts,
            progress: &|_, _, _| (),
        };
        Ok(backend.open(stage, setup)?)
    }

    /// Runs a new sequence. Its inputs depend only on `feed`.
    pub fn run(&self, device: &mut dyn Device, feed: Feed) -> Result<Rows> {
        let width = self.program.residual_width();
        let ngram_width = self.program.ngram_table.as_ref().map_or(0, NgramTable::width);
        let mut results = Rows::new();
        let mut start = 0;
        for &rows in feed.steps {
            let pages = (0..PAGES as u32).rev().collect();
            let step = Step {
                runs: vec![Run { slot: 0, phase: feed.phase, start, rows, drafts: 0, pages }],
                positions: (start..start + rows).map(|index| [index as u32; 3]).collect(),
                input: random_values(rows * width, 2 * start as u64 + 1, 1.5),
                ngram: random_values(rows * ngram_width, 2 * start as u64 + 2, 1.0),
                logits_requests: (0..rows)
                    .map(|row| LogitsRequest { row, selection: LogitsSelection::Logits })
                    .collect(),
                ..Step::default()
            };
            let output = device.run(&step)?;
            let added: Vec<f32> =
                output.residual.iter().zip(&step.input).map(|(after, before)| after - before).collect();
            results.extend(added.chunks(width).map(<[f32]>::to_vec));
            results.extend(output.logits_results.into_iter().filter_map(|result| match result {
                LogitsResult::Logits(logits) => Some(logits),
                _ => None,
            }));
            start += rows;
        }
        Ok(results)
    }
}
