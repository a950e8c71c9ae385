//! A stage as it is loaded on its GPU, on which prompts, decode rows and images all work.

use std::sync::Arc;

use varve_device::mailbox::{Mailbox, MissServer};
use varve_device::{DeviceError, ExpertHost, LogitsRequest, Run, Stored};

use crate::args::{self, Row};
use crate::bounce::read_failed;
use crate::cache::ExpertCache;
use crate::copier::Copier;
use crate::driver::{Buffer, CompilerChain, Context, Stream};
use crate::memory::{Contents, Mapped, Resident};
use crate::modules::Kernels;
use crate::placement::Sharing;
use crate::queue::Queue;
use crate::rates::Rates;
use crate::stage::Stage;
use crate::{Footprint, GpuSpec, MAX_PREFETCHES, Result, copies};

/// What the two phases share.
pub struct Gpu {
    pub stage: Stage,
    pub queue: Queue,
    /// Absent if every expert is always in VRAM.
    pub server: Option<MissServer>,
    pub cache: ExpertCache,
    pub sharing: Sharing,
    pub mailbox: Mailbox,
    pub copier: Copier,
    _mailbox_memory: Mapped,
    _resident: Buffer,
}

impl Gpu {
    /// Compiles the kernels, uploads the weights and fills the cache.
    pub fn new(
        context: &Arc<Context>,
        compilers: &CompilerChain,
        footprint: &Footprint,
        spec: GpuSpec,
        host: Arc<dyn ExpertHost>,
        progress: &(dyn Fn(&'static str, u64, u64) + Sync),
    ) -> Result<Self> {
        let compiled = |done: usize, total: usize| progress("compiling kernels", done as u64, total as u64);
        let queue = Queue::new(context, Kernels::load(context, compilers, footprint, &compiled)?)?;
        let mut stage = footprint.stage.clone();
        let resident = Buffer::new(context, stage.resident.bytes())?;
        stage.resident.base = resident.address();
        upload_weights(&queue.stream, &mut stage.resident, &|done, total| {
            progress("loading dense weights", done, total)
        })?;

        let layout = stage.mailbox_layout();
        let memory = Mapped::new(context, layout.bytes)?;
        let [header, misses, inputs, outputs] =
            [0, layout.misses, layout.inputs, layout.outputs].map(|at| memory.address(at));
        (stage.tables.mailbox, stage.tables.host_outputs) =
            (args::Mailbox { header, misses, inputs }, outputs);
        // SAFETY: the buffer is zeroed and page-aligned, and `Gpu` drops it after the server has stopped.
        let mailbox = unsafe { Mailbox::new(memory.as_ptr(), layout) };

        let mut cache = ExpertCache::new(&queue.stream, &mut stage, host, spec)?;
        let rates = Rates::measure(&queue.stream, &cache, stage.program.hidden, cache.arena_start())?;
        tracing::debug!(
            "a missed expert takes {:.0} µs over PCIe and {:.0} µs on the CPU",
            rates.pcie * 1e6,
            rates.cpu * 1e6
        );
        cache.fill(&queue.stream, &|done, total| progress("filling the expert cache", done, total))?;
        let can_miss = !footprint.holds_all(spec.expert_slots, spec.arena_bytes);
        // The plan cannot know whether the system lets any RAM be pinned.
        let has_pinned_experts = can_miss && cache.experts.iter().any(|expert| expert.host_address != 0);
        stage.tables.prefetch = if has_pinned_experts { spec.prefetch.min(MAX_PREFETCHES) } else { 0 };
        let server = can_miss.then(|| MissServer::start(mailbox, Arc::clone(&cache.host))).transpose();
        let server = server.map_err(|error| {
            DeviceError::Failed(format!("cannot start the thread for expert misses: {error}"))
        })?;

        let [state, page] = [Stored::State { slot: 0, tokens: 0 }, Stored::Page(0)]
            .map(|stored| copies::stored_bytes(&stage.resident, stored, 0));
        let residuals = 4 * stage.spec.prefill_rows * stage.program.residual_width();
        Ok(Gpu {
            copier: Copier::new(context, state.max(page).max(residuals))?,
            sharing: Sharing { rates, fixed: spec.pcie_frac },
            stage,
            queue,
            server,
            cache,
            mailbox,
            _mailbox_memory: memory,
            _resident: resident,
        })
    }

    pub fn check_mailbox(&self) -> Result<()> {
        if let Some(error) = self.server.as_ref().and_then(MissServer::take_failure) {
            return Err(read_failed(error));
        }
        if self.mailbox.has_expired() {
            return Err(DeviceError::Lost(
                "the GPU waited a minute for the CPU's experts and gave up".into(),
            ));
        }
        Ok(())
    }
}

/// The rows of one phase in a step.
pub struct Part<'a> {
    pub first_row: usize,
    pub runs: &'a [Run],
    pub rows: &'a [Row],
    pub input: &'a [f32],
    pub ngram: &'a [f32],
    pub next_embeddings: &'a [f32],
    pub logits_requests: &'a [LogitsRequest],
}

/// Matrices are read rather than mapped, so that they do not stay in the process's memory.
fn upload_weights(stream: &Stream, resident: &mut Resident, progress: &dyn Fn(u64, u64)) -> Result<()> {
    let mut piece = vec![0; 4 << 20];
    let total = resident.uploads.last().map_or(0, |(offset, _)| *offset);
    for (offset, contents) in resident.uploads.drain(..) {
        let address = resident.base + offset;
        match contents {
            Contents::Bytes(bytes) => stream.upload(address, &bytes)?,
            Contents::Matrix(matrix) => {
                for at in (0..matrix.bytes.len()).step_by(piece.len()) {
                    let piece = &mut piece[..(matrix.bytes.len() - at).min(4 << 20)];
                    let failed = |error| {
                        DeviceError::Failed(format!("cannot read weights from the model file: {error}"))
                    };
                    matrix.bytes.read_at(at, piece).map_err(failed)?;
                    stream.upload(address + at as u64, piece)?;
                }
            }
        }
        progress(offset, total);
    }
    Ok(())
}
