//! A stage as it is loaded on its GPU. Decode, prefill and the vision encoder all work on it.

use std::sync::Arc;

use varve_device::mailbox::{CpuWork, Mailbox, MailboxLayout, MissServer};
use varve_device::{DeviceError, ExpertCacheSpec, ExpertHost, LogitsRequest, Progress, Run};

use crate::Result;
use crate::driver::{Buffer, CompilerChain, Context, Copier, Mapped, Stream};
use crate::expert_cache::{BorrowedScratch, ExpertCache, MAX_CPU_USES, MissPolicy, MissRates, read_failed};
use crate::kernels::common::Row;
use crate::kernels::{LoadedKernels, mailbox};
use crate::kv::SavedState;
use crate::lower::{Contents, LoweredStage, MissPath, Prefetching, StageLayout, StageState, Tables, Weights};
use crate::mailbox_probe::can_kernels_wait;
use crate::queue::Queue;

/// Dense weights are read from the file and uploaded this much at a time.
const UPLOAD_BYTES: usize = 4 << 20;

/// Fields are dropped in order: the miss server stops before the memory that it works on is freed.
pub struct LoadedStage {
    pub layout: StageLayout,
    pub queue: Queue,
    /// Computes decode's misses on the CPU. Absent if every expert is always in VRAM.
    pub miss_server: Option<MissServer>,
    pub cache: ExpertCache,
    pub miss_policy: MissPolicy,
    pub mailbox: Mailbox,
    pub saved: SavedState,
    pub copier: Copier,
    _mailbox_memory: Mapped,
    _tables: Buffer,
    _state_and_weights: Buffer,
}

/// The rows of a step that belong to one phase.
pub struct PhaseRows<'a> {
    /// The number in the step of the first of them.
    pub first_row: usize,
    pub runs: &'a [Run],
    pub rows: &'a [Row],
    pub input: &'a [f32],
    pub ngram: &'a [f32],
    pub next_embeddings: &'a [f32],
    pub logits_requests: &'a [LogitsRequest],
}

impl LoadedStage {
    /// Compiles the kernels, uploads the weights and fills the expert cache. A layout that asks for
    /// [`MissPath::OnHost`] gets it without a probe.
    pub fn new(
        context: &Arc<Context>,
        compilers: &CompilerChain,
        lowered: LoweredStage,
        cache_spec: ExpertCacheSpec,
        host: Arc<dyn ExpertHost>,
        progress: Progress,
    ) -> Result<Self> {
        let LoweredStage { mut layout, kernels, footprint, .. } = lowered;
        let compiled = |done: usize, total: usize| progress("compiling kernels", done as u64, total as u64);
        let queue = Queue::new(context, LoadedKernels::load(context, compilers, &kernels, &compiled)?)?;
        let stream = &queue.stream;

        let state_and_weights = Buffer::new(context, layout.state.bytes + layout.weights.buffer_bytes())?;
        layout.state = StageState::new(layout.shape(), state_and_weights.address());
        layout.weights.base = state_and_weights.address() + layout.state.bytes as u64;
        upload_weights(stream, &mut layout.weights, &|done, total| {
            progress("loading dense weights", done, total)
        })?;

        let tables = Buffer::new(context, layout.tables.bytes)?;
        stream.fill(tables.address(), 0, tables.len() / 4)?;
        layout.tables = Tables::new(layout.shape(), tables.address());

        let mailbox_layout = mailbox_layout(&layout);
        let mailbox_memory = Mapped::new(context, mailbox_layout.bytes)?;
        layout.tables.mailbox = mailbox::Mailbox {
            header: mailbox_memory.address(0),
            misses: mailbox_memory.address(mailbox_layout.misses),
            inputs: mailbox_memory.address(mailbox_layout.inputs),
        };
        layout.tables.host_outputs = mailbox_memory.address(mailbox_layout.outputs);
        // SAFETY: the buffer is zeroed and page-aligned, nothing else on the host uses it, and it is dropped after the
        // miss server has stopped.
        let mailbox =
            unsafe { Mailbox::new(mailbox_memory.pointer(0, mailbox_layout.bytes), mailbox_layout) };

        let mut cache = ExpertCache::new(&queue, &mut layout, &footprint, host, cache_spec)?;
        let rates = MissRates::measure(
            stream,
            &*cache.host,
            &cache.experts,
            layout.program.hidden,
            cache.arena_start(),
        )?;
        tracing::debug!(
            "a missed expert takes {:.0} µs over PCIe and {:.0} µs on the CPU",
            rates.pcie * 1e6,
            rates.cpu * 1e6
        );
        cache.fill(stream, &|done, total| progress("filling the expert cache", done, total))?;

        let can_miss = !footprint.holds_all(cache_spec.slots, cache_spec.arena_bytes);
        if can_miss {
            cache.start_background(stream)?;
        }
        layout.miss_path = if !can_miss {
            MissPath::None
        } else if layout.miss_path == MissPath::OnHost || !can_kernels_wait(&queue, &layout.program)? {
            MissPath::OnHost
        } else if cache.host.holds_all() {
            MissPath::InGraph
        } else {
            MissPath::BetweenSegments
        };
        // The plan cannot know whether the system lets any RAM be pinned.
        let prefetch = if can_miss && cache.has_pinned_experts() { cache_spec.prefetch } else { 0 };
        let mean_bytes =
            footprint.expert_bytes(footprint.experts()) as f64 / footprint.experts().max(1) as f64;
        layout.prefetch = Prefetching::new(prefetch, mean_bytes / rates.pcie);
        let no_thread =
            |error| DeviceError::Failed(format!("cannot start the thread for expert misses: {error}"));
        let start_server = || MissServer::start(mailbox, cache.host.clone()).map_err(no_thread);
        let miss_server = can_miss.then(start_server).transpose()?;

        let saved = SavedState::new(&layout);
        let residual_bytes = 4 * layout.spec.prefill_rows * layout.program.residual_width();
        Ok(LoadedStage {
            copier: Copier::new(context, saved.longest_copy().max(residual_bytes))?,
            miss_policy: MissPolicy::new(rates, cache_spec.pcie_frac),
            layout,
            queue,
            miss_server,
            cache,
            mailbox,
            saved,
            _mailbox_memory: mailbox_memory,
            _tables: tables,
            _state_and_weights: state_and_weights,
        })
    }

    /// Whether some expert can be absent from VRAM.
    pub fn can_miss(&self) -> bool {
        self.miss_server.is_some()
    }

    /// Takes `bytes` from the end of the expert cache, until the next decode step.
    pub fn borrow_scratch(&mut self, bytes: usize) -> Result<BorrowedScratch> {
        self.cache.borrow_scratch(&self.queue, bytes)
    }

    /// What the CPU has computed in the last decode step. It fails if the CPU could not compute a miss, or the GPU has
    /// stopped waiting for one.
    pub fn take_cpu_work(&self) -> Result<CpuWork> {
        let work = self.miss_server.as_ref().map(MissServer::take_work).transpose().map_err(read_failed)?;
        if self.mailbox.has_expired() {
            return Err(DeviceError::Lost(
                "the GPU waited a minute for the CPU's experts and gave up".into(),
            ));
        }
        Ok(work.unwrap_or_default())
    }
}

/// The mailbox serves decode steps, and prefill chunks with an input row for each miss.
fn mailbox_layout(stage: &StageLayout) -> MailboxLayout {
    let prefill_misses = (stage.spec.prefill_rows * stage.experts_used()).min(MAX_CPU_USES);
    let decode_misses = stage.decode_rows() * stage.experts_used();
    MailboxLayout::new(
        stage.program.hidden,
        prefill_misses.max(stage.decode_rows()),
        prefill_misses.max(decode_misses),
    )
}

/// Matrices are read rather than mapped, so that they do not stay in the process's memory.
fn upload_weights(stream: &Stream, weights: &mut Weights, progress: &dyn Fn(u64, u64)) -> Result<()> {
    let read_failed =
        |error| DeviceError::Failed(format!("cannot read weights from the model file: {error}"));
    let mut buffer = vec![0; UPLOAD_BYTES];
    let total = weights.uploads.last().map_or(0, |(offset, _)| *offset);
    for (offset, contents) in weights.uploads.drain(..) {
        let address = weights.base + offset;
        match contents {
            Contents::Bytes(bytes) => stream.upload(address, &bytes)?,
            Contents::Matrix(matrix) => {
                for start in (0..matrix.bytes.len()).step_by(UPLOAD_BYTES) {
                    let chunk = &mut buffer[..(matrix.bytes.len() - start).min(UPLOAD_BYTES)];
                    matrix.bytes.read_at(start, chunk).map_err(read_failed)?;
                    stream.upload(address + start as u64, chunk)?;
                }
            }
        }
        progress(offset, total);
    }
    Ok(())
}
