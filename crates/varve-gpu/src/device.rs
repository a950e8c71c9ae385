//! The [`Device`] of one stage on one GPU. It describes a step's rows to the kernels, and hands them to their phase.

use std::sync::Arc;

use varve_device::{
    Device, DraftVocabulary, ExpertCacheSpec, ExpertHost, Image, KernelTime, Layer, LayerLayout,
    LogitsResult, OpenDrafts, Phase, Progress, Residency, Step, StepOutput, Stored, TierActivity,
};

use crate::Result;
use crate::audit::{Occupancy, audit};
use crate::decode::DecodeRunner;
use crate::driver::{CompilerChain, Context};
use crate::kernels::NULL;
use crate::kernels::common::Row;
use crate::kv::{HostPages, Section, Sequences, forget_cached_blocks};
use crate::lower::{LoweredStage, PassKind, apply_drafts};
use crate::prefill::PrefillRunner;
use crate::stage::{LoadedStage, PhaseRows};
use crate::vision::VisionRunner;

/// A [`Device`] on a GPU. [`GpuBackend`](crate::GpuBackend) opens it.
pub struct GpuDevice {
    decode: DecodeRunner,
    prefill: PrefillRunner,
    /// Present if the stage has a vision encoder.
    vision: Option<VisionRunner>,
    stage: LoadedStage,
    sequences: Sequences,
    drafts: OpenDrafts,
    host_pages: HostPages,
}

impl GpuDevice {
    pub(crate) fn new(
        context: &Arc<Context>,
        compilers: &CompilerChain,
        lowered: LoweredStage,
        cache: ExpertCacheSpec,
        host: Arc<dyn ExpertHost>,
        progress: Progress,
    ) -> Result<Self> {
        let decode_scratch_bytes = lowered.decode_scratch_bytes;
        let mut stage = LoadedStage::new(context, compilers, lowered, cache, host, progress)?;
        let decode = DecodeRunner::new(&mut stage, decode_scratch_bytes)?;
        let prefill = PrefillRunner::new(&stage)?;
        let layout = &stage.layout;
        let host_pages = HostPages::new(&stage.queue.stream, layout)?;
        // The encoder is pinned after the experts, which make better use of a limited amount of pinned memory.
        let loaded = |done, total| progress("loading the vision encoder", done, total);
        let encoder = layout.program.vision_encoder_of(&layout.spec.layers);
        let pin_limit = cache.pin_limit.map(|limit| limit.saturating_sub(stage.cache.pinned_bytes()));
        let vision =
            encoder.map(|encoder| VisionRunner::new(context, encoder, pin_limit, &loaded)).transpose()?;
        Ok(GpuDevice {
            decode,
            prefill,
            vision,
            sequences: Sequences::new(layout),
            drafts: OpenDrafts::new(layout.spec.sequences),
            host_pages,
            stage,
        })
    }

    /// Reads the GPU's slot tables back, and fails if they contradict each other.
    pub fn audit(&mut self) -> Result<Occupancy> {
        audit(&mut self.stage)
    }

    /// Brings a slot's recurrent state to its first `tokens` tokens. A decode step does that by itself, so this is for
    /// prefill and for saving.
    fn apply_accepted_drafts(&mut self, slot: usize, tokens: usize) -> Result<()> {
        match self.drafts.settle(slot, tokens) {
            0 => Ok(()),
            accepted => self.stage.queue.submit(apply_drafts(&self.stage.layout, slot, accepted)),
        }
    }

    fn sections(&self, stored: Stored) -> Vec<Section> {
        let host_page = match stored {
            Stored::Page(page) => self.host_pages.address(page),
            Stored::State { .. } => NULL,
        };
        self.stage.saved.sections(stored, host_page)
    }

    /// The bytes behind [`Section::BlockPosition`].
    fn block_position(&mut self, stored: Stored) -> &mut [u8] {
        match stored {
            Stored::State { slot, tokens } => {
                bytemuck::bytes_of_mut(self.sequences.block_position(slot, tokens))
            }
            Stored::Page(_) => unreachable!("a page has no block position"),
        }
    }

    /// Brings the block tables up to date, and describes each row to the kernels.
    fn describe_rows(&mut self, step: &Step, kind: PassKind) -> Result<Vec<Row>> {
        let mut rows = Vec::with_capacity(step.rows());
        for (run, span) in step.spans() {
            self.stage.cache.state.claim(run);
            if run.phase == Phase::Prefill {
                self.apply_accepted_drafts(run.slot, run.start)?;
            }
            let (drafts, accepted) = if kind == PassKind::Model {
                (run.drafts, self.drafts.begin(run))
            } else {
                // For the draft head, a run's last row counts as a draft if its logits are wanted.
                let wants_last_row = step.logits_requests.iter().any(|request| request.row + 1 == span.end);
                (usize::from(wants_last_row), 0)
            };
            let LoadedStage { queue, layout, .. } = &self.stage;
            self.sequences.update_block_table(&queue.stream, layout, run)?;
            for (offset, &position) in step.positions[span].iter().enumerate() {
                let index = run.start + offset;
                self.sequences.set_position(run.slot, index, position);
                // `StageSpec::check` has bounded these numbers by the slots, the context and the chunk.
                rows.push(Row {
                    slot: run.slot as u32,
                    index: index as u32,
                    offset: offset as u32,
                    run_rows: run.rows as u32,
                    drafts: drafts as u32,
                    accepted: accepted as u32,
                    position,
                    block_position: *self.sequences.block_position(run.slot, index),
                });
            }
        }
        Ok(rows)
    }
}

impl Device for GpuDevice {
    fn run(&mut self, step: &Step) -> Result<StepOutput> {
        let layout = &self.stage.layout;
        let input_width = layout.input_width();
        let ngram_width = layout.ngram_width();
        layout.spec.check(step, input_width, ngram_width)?;
        layout.spec.check_next_embeddings(&layout.program, step)?;
        let logits_requests = if layout.has_head() { &step.logits_requests[..] } else { &[] };
        let next_embeddings = if layout.has_head() { &step.next_embeddings[..] } else { &[] };
        let mut output =
            StepOutput { routing: vec![Vec::new(); layout.spec.layers.len()], ..StepOutput::default() };
        let rows = self.describe_rows(step, PassKind::Model)?;

        let requests_before = |row: usize| logits_requests.partition_point(|request| request.row < row);
        let mut first_row = 0;
        for runs in step.runs.chunk_by(|a, b| a.phase == b.phase) {
            let end_row = first_row + runs.iter().map(|run| run.rows).sum::<usize>();
            let own = PhaseRows {
                first_row,
                runs,
                rows: &rows[first_row..end_row],
                input: &step.input[first_row * input_width..end_row * input_width],
                ngram: &step.ngram[first_row * ngram_width..end_row * ngram_width],
                next_embeddings,
                logits_requests: &logits_requests[requests_before(first_row)..requests_before(end_row)],
            };
            match runs[0].phase {
                Phase::Decode => self.decode.run(&mut self.stage, PassKind::Model, &own, &mut output)?,
                Phase::Prefill => {
                    let residual = self.prefill.run(&mut self.stage, &own, &mut output)?;
                    output.logits_results.extend(self.decode.prefill_logits(
                        &mut self.stage,
                        &own,
                        residual,
                    )?);
                }
            }
            first_row = end_row;
        }
        Ok(output)
    }

    fn draft(&mut self, step: &Step, vocabulary: DraftVocabulary) -> Result<Vec<LogitsResult>> {
        let layout = &self.stage.layout;
        layout.spec.check_draft(&layout.program, step)?;
        let kind =
            if step.logits_requests.is_empty() { PassKind::DraftKv } else { PassKind::Draft(vocabulary) };
        let own = PhaseRows {
            first_row: 0,
            runs: &step.runs,
            rows: &self.describe_rows(step, kind)?,
            input: &step.input,
            ngram: &[],
            next_embeddings: &[],
            logits_requests: &step.logits_requests,
        };
        let mut output = StepOutput::default();
        self.decode.run(&mut self.stage, kind, &own, &mut output)?;
        Ok(output.logits_results)
    }

    fn encode(&mut self, image: &Image) -> Result<Vec<f32>> {
        let program = Arc::clone(&self.stage.layout.program);
        let encoder = program.check_image(&self.stage.layout.spec.layers, image)?;
        let vision = self.vision.as_ref().expect("a stage with a vision encoder has loaded it");
        vision.encode(&mut self.stage, encoder, image)
    }

    fn saved_layout(&self) -> &[LayerLayout] {
        &self.stage.saved.layout
    }

    fn save(&mut self, copies: &mut [(Stored, &mut [u8])]) -> Result<()> {
        let mut downloads = Vec::new();
        for (stored, copy) in copies {
            if let Stored::State { slot, tokens } = *stored {
                self.apply_accepted_drafts(slot, tokens)?;
            }
            let mut rest = &mut **copy;
            for section in self.sections(*stored) {
                let bytes;
                (bytes, rest) = rest.split_at_mut(section.bytes());
                match section {
                    Section::BlockPosition => bytes.copy_from_slice(self.block_position(*stored)),
                    Section::OnGpu(extents) => downloads.push((extents, bytes)),
                }
            }
        }
        self.stage.queue.stream.synchronize()?;
        Ok(self.stage.copier.download(&mut downloads)?)
    }

    fn restore(&mut self, copies: &[(Stored, &[u8])]) -> Result<()> {
        copies.iter().for_each(|&(stored, _)| self.stage.cache.state.set(stored, true));
        self.stage.cache.lend_to_state(&self.stage.queue)?;
        let mut uploads = Vec::new();
        for &(stored, mut rest) in copies {
            match stored {
                Stored::State { slot, .. } => {
                    // The drafts of the slot's last sequence no longer matter.
                    self.drafts.settle(slot, 0);
                }
                Stored::Page(_) => {
                    let page = stored.number();
                    forget_cached_blocks(&self.stage.queue.stream, &self.stage.layout, page..page + 1)?;
                }
            }
            for section in self.sections(stored) {
                let bytes;
                (bytes, rest) = rest.split_at(section.bytes());
                match section {
                    Section::BlockPosition => self.block_position(stored).copy_from_slice(bytes),
                    Section::OnGpu(extents) => uploads.push((extents, bytes)),
                }
            }
        }
        self.stage.queue.stream.synchronize()?;
        Ok(self.stage.copier.upload(&uploads)?)
    }

    fn release(&mut self, stored: Stored) {
        if let Stored::State { slot, .. } = stored {
            self.drafts.settle(slot, 0);
        }
        self.stage.cache.state.set(stored, false);
    }

    fn check_slots(&mut self) -> Result<()> {
        self.audit().map(drop)
    }

    fn residency(&mut self) -> Option<Residency> {
        let LoadedStage { layout, queue, cache, .. } = &self.stage;
        // A GPU that is lost fails its next step, which reports it.
        let tiers = cache.read_tiers(&queue.stream).ok()?;
        let of_layer = |layer: &Layer| match layer.moe() {
            Some(moe) => tiers[layout.tables.set(moe.set).first_expert..][..moe.experts()].to_vec(),
            None => Vec::new(),
        };
        Some(Residency { tiers: layout.layers().iter().map(of_layer).collect() })
    }

    fn take_tier_activity(&mut self) -> TierActivity {
        self.stage.cache.host.meter().take()
    }

    fn set_profiling(&mut self, enabled: bool) {
        self.stage.queue.profiling = enabled;
    }

    fn take_profile(&mut self) -> Vec<KernelTime> {
        self.stage.queue.take_profile()
    }
}

impl Drop for GpuDevice {
    fn drop(&mut self) {
        // After a failed step, kernels may still be using what is about to be freed.
        let _ = self.stage.queue.stream.synchronize();
    }
}
