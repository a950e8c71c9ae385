//! The [`Device`] of one stage on one GPU: it keeps the sequences' tables, and hands each phase its rows.

use std::sync::Arc;

use varve_device::{
    Device, DraftVocabulary, ExpertHost, Image, KernelTime, LogitsResult, OpenDrafts, PAGE_TOKENS, Phase,
    Step, StepOutput, Stored,
};

use crate::args::{Row, word};
use crate::audit::{Occupancy, audit};
use crate::copier::Parts;
use crate::driver::{CompilerChain, Context};
use crate::generated::Generated;
use crate::gpu::{Gpu, Part};
use crate::host_pages::{HostPages, forget_slots};
use crate::images::Images;
use crate::memory::Bump;
use crate::passes::Purpose;
use crate::prompt::Prompts;
use crate::supported::block_tokens;
use crate::{Footprint, Result, copies};

/// The planner's choices for a stage's GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GpuSpec {
    /// Experts that the cache holds.
    pub expert_slots: usize,
    /// The first slots, whose experts are never evicted. No prompt may borrow them.
    pub fixed_slots: usize,
    /// VRAM for the slots and for what prompts borrow from their end.
    pub arena_bytes: u64,
    /// The share of misses that crosses PCIe; measured if `None`.
    pub pcie_frac: Option<f32>,
    /// The most experts that are fetched ahead of each layer, up to [`MAX_PREFETCHES`](crate::MOST_PREFETCHES).
    pub prefetch: usize,
}

/// What the host remembers of a sequence.
#[derive(Clone)]
struct Sequence {
    /// Its page table as the GPU has it.
    pages: Vec<u32>,
    /// The rope positions of its last tokens, by their index.
    positions: [[u32; 3]; 2 * PAGE_TOKENS],
}

/// A [`Device`] on a CUDA GPU.
pub struct GpuDevice {
    generated: Generated,
    prompts: Prompts,
    /// Present with a vision encoder.
    images: Option<Images>,
    gpu: Gpu,
    sequences: Vec<Sequence>,
    drafts: OpenDrafts,
    host_pages: HostPages,
    block_tokens: usize,
}

impl GpuDevice {
    /// Compiles and loads the stage that `footprint` describes. `progress` gets a task, and its work done and in all.
    pub fn new(
        context: &Arc<Context>,
        compilers: &CompilerChain,
        footprint: &Footprint,
        spec: GpuSpec,
        host: Arc<dyn ExpertHost>,
        progress: &(dyn Fn(&'static str, u64, u64) + Sync),
    ) -> Result<Self> {
        let mut gpu = Gpu::new(context, compilers, footprint, spec, host, progress)?;
        let (generated, prompts) = (Generated::new(&mut gpu, footprint.decode_work)?, Prompts::new(&gpu)?);
        let sequence = Sequence { pages: Vec::new(), positions: [[0; 3]; 2 * PAGE_TOKENS] };
        let slots = gpu.stage.spec.sequences;
        let host_pages = HostPages::new(&gpu.queue.stream, &gpu.stage)?;
        // After the experts, which have the better use for what the system lets a process pin.
        let loaded = |done, total| progress("loading the vision encoder", done, total);
        let vision_encoder = gpu.stage.program.vision_encoder_of(&gpu.stage.spec.layers);
        let images =
            vision_encoder.map(|vision_encoder| Images::new(context, vision_encoder, &loaded)).transpose()?;
        Ok(GpuDevice {
            host_pages,
            generated,
            prompts,
            images,
            sequences: vec![sequence; slots],
            drafts: OpenDrafts::new(slots),
            block_tokens: block_tokens(&gpu.stage.program),
            gpu,
        })
    }

    /// Reads the GPU's slot tables back, and fails if a slot is owned twice or by nothing that knows of it.
    pub fn audit(&mut self) -> Result<Occupancy> {
        audit(&mut self.gpu)
    }

    /// Applies a slot's accepted drafts where no decode row will.
    fn settle(&mut self, slot: usize, tokens: usize) -> Result<()> {
        let accepted = self.drafts.settle(slot, tokens);
        if accepted == 0 {
            return Ok(());
        }
        let mut lowering = self.gpu.stage.lowering(Phase::Decode, 1, Bump::NO_GPU);
        lowering.settle_drafts(slot, accepted);
        self.gpu.queue.submit(&mut lowering.calls)
    }

    /// The GPU's sections of a copy.
    fn sections(&mut self, stored: Stored) -> Result<Vec<Parts>> {
        let Gpu { queue, stage, .. } = &self.gpu;
        let on_host = match stored {
            Stored::Page(page) => self.host_pages.commit(&queue.stream, stage, page)?,
            Stored::State { .. } => 0,
        };
        Ok(copies::sections(&stage.resident, stored, on_host))
    }

    /// The position of the first token of the indexer's open block. It heads each layer's section of a state, so
    /// that the stages' copies in a row are the same bytes wherever the cuts lie.
    fn section_header(&mut self, stored: Stored) -> &mut [u8] {
        match stored {
            Stored::State { slot, tokens } if self.block_tokens > 1 => {
                let positions = &mut self.sequences[slot].positions;
                bytemuck::bytes_of_mut(
                    &mut positions[(tokens - tokens % self.block_tokens) % (2 * PAGE_TOKENS)],
                )
            }
            _ => &mut [],
        }
    }

    /// Brings the page tables up to date, and describes each row to the kernels.
    /// In a pass of the draft head, a run's last row counts as a draft if it is read out.
    fn describe_rows(&mut self, step: &Step, purpose: Purpose) -> Result<Vec<Row>> {
        let mut rows = Vec::with_capacity(step.rows());
        for (run, span) in step.spans() {
            if run.phase == Phase::Prefill {
                self.settle(run.slot, run.start)?;
            }
            let (drafts, accepted) = match purpose {
                Purpose::Model => (run.drafts as u32, self.drafts.begin(run) as u32),
                Purpose::Draft(_) => (
                    step.logits_requests
                        .iter()
                        .any(|logits_request| logits_request.row + 1 == span.end)
                        .into(),
                    0,
                ),
            };
            let Sequence { pages, positions } = &mut self.sequences[run.slot];
            let wanted = &run.pages[..(run.start + run.rows).div_ceil(PAGE_TOKENS)];
            if !pages.starts_with(wanted) {
                let same = pages.iter().zip(wanted).take_while(|(old, new)| old == new).count();
                for &page in &wanted[same..] {
                    self.host_pages.commit(&self.gpu.queue.stream, &self.gpu.stage, page)?;
                }
                let table = self.gpu.stage.tables.pages;
                let to = word(table.pages, run.slot * table.stride + same);
                self.gpu.queue.stream.upload(to, bytemuck::cast_slice(&wanted[same..]))?;
                *pages = wanted.to_vec();
            }
            for (offset, &position) in step.positions[span].iter().enumerate() {
                let index = run.start + offset;
                positions[index % positions.len()] = position;
                let block_position = positions[(index - index % self.block_tokens) % positions.len()];
                let [slot, index, offset, run_rows] =
                    [run.slot, index, offset, run.rows].map(|number| number as u32);
                rows.push(Row { slot, index, offset, run_rows, drafts, accepted, position, block_position });
            }
        }
        Ok(rows)
    }
}

impl Device for GpuDevice {
    fn run(&mut self, step: &Step) -> Result<StepOutput> {
        let stage = &self.gpu.stage;
        let (input_width, ngram_width) = (stage.input_width(), stage.ngram_width());
        stage.spec.check(step, input_width, ngram_width)?;
        let logits_requests = if stage.has_head() { &step.logits_requests[..] } else { &[] };
        stage.spec.check_next_embeddings(&stage.program, step)?;
        let next_embeddings = if stage.has_head() { &step.next_embeddings[..] } else { &[] };
        let rows = self.describe_rows(step, Purpose::Model)?;

        let mut output = StepOutput {
            routing: vec![Vec::new(); self.gpu.stage.spec.layers.len()],
            ..StepOutput::default()
        };
        let mut first_row = 0;
        for runs in step.runs.chunk_by(|a, b| a.phase == b.phase) {
            let end = first_row + runs.iter().map(|run| run.rows).sum::<usize>();
            let [first_readout, end_readout] = [first_row, end]
                .map(|row| logits_requests.partition_point(|logits_request| logits_request.row < row));
            let part = Part {
                first_row,
                runs,
                rows: &rows[first_row..end],
                input: &step.input[first_row * input_width..end * input_width],
                ngram: &step.ngram[first_row * ngram_width..end * ngram_width],
                next_embeddings,
                logits_requests: &logits_requests[first_readout..end_readout],
            };
            if runs[0].phase == Phase::Decode {
                self.generated.run(&mut self.gpu, Purpose::Model, &part, &mut output)?;
            } else {
                let residual = self.prompts.run(&mut self.gpu, &part, &mut output)?;
                output.logits_results.extend(self.generated.read_out(
                    &mut self.gpu,
                    residual,
                    first_row,
                    part.logits_requests,
                )?);
            }
            first_row = end;
        }
        Ok(output)
    }

    fn draft(&mut self, step: &Step, vocabulary: DraftVocabulary) -> Result<Vec<LogitsResult>> {
        self.gpu.stage.spec.check_draft(&self.gpu.stage.program, step)?;
        let purpose = Purpose::Draft((!step.logits_requests.is_empty()).then_some(vocabulary));
        let mut output = StepOutput::default();
        let Step { runs, input, logits_requests, .. } = step;
        let rows = &self.describe_rows(step, purpose)?;
        let part =
            Part { first_row: 0, runs, rows, input, ngram: &[], next_embeddings: &[], logits_requests };
        self.generated.run(&mut self.gpu, purpose, &part, &mut output)?;
        Ok(output.logits_results)
    }

    fn encode(&mut self, image: &Image) -> Result<Vec<f32>> {
        let program = Arc::clone(&self.gpu.stage.program);
        let vision_encoder = program.check_image(&self.gpu.stage.spec.layers, image)?;
        let images = self.images.as_ref().expect("a stage with a vision encoder has loaded it");
        images.encode(&mut self.gpu, vision_encoder, image)
    }

    fn stored_bytes(&mut self, stored: Stored) -> usize {
        let header_bytes = self.section_header(stored).len();
        copies::stored_bytes(&self.gpu.stage.resident, stored, header_bytes)
    }

    fn save(&mut self, copies: &mut [(Stored, &mut [u8])]) -> Result<()> {
        let mut from_gpu = Vec::new();
        for (stored, copy) in copies {
            if let Stored::State { slot, tokens } = *stored {
                self.settle(slot, tokens)?;
            }
            let (sections, header) = (self.sections(*stored)?, self.section_header(*stored));
            let mut rest = &mut **copy;
            for parts in sections {
                let section;
                (section, rest) = rest.split_at_mut(header.len() + copies::length(&parts));
                let (first, own) = section.split_at_mut(header.len());
                first.copy_from_slice(header);
                from_gpu.push((parts, own));
            }
        }
        self.gpu.queue.stream.synchronize()?;
        self.gpu.copier.save(&mut from_gpu)
    }

    fn restore(&mut self, copies: &[(Stored, &[u8])]) -> Result<()> {
        let mut to_gpu = Vec::new();
        for &(stored, mut rest) in copies {
            match stored {
                Stored::State { slot, .. } => _ = self.drafts.settle(slot, 0),
                Stored::Page(page) => {
                    forget_slots(&self.gpu.queue.stream, &self.gpu.stage, page as usize..page as usize + 1)?
                }
            }
            let (sections, header) = (self.sections(stored)?, self.section_header(stored));
            for parts in sections {
                let section;
                (section, rest) = rest.split_at(header.len() + copies::length(&parts));
                let (first, own) = section.split_at(header.len());
                header.copy_from_slice(first);
                to_gpu.push((parts, own));
            }
        }
        self.gpu.queue.stream.synchronize()?;
        self.gpu.copier.restore(&to_gpu)
    }

    fn residency(&mut self) -> Option<varve_device::Residency> {
        // A GPU that is lost fails its next step, which reports it.
        self.gpu.residency().ok()
    }

    fn set_profiling(&mut self, enabled: bool) {
        self.gpu.queue.profiling = enabled;
    }

    fn take_profile(&mut self) -> Vec<KernelTime> {
        self.gpu.queue.take_profile()
    }
}

impl Drop for GpuDevice {
    fn drop(&mut self) {
        // After a failed step, kernels may still be using what is about to be freed.
        let _ = self.gpu.queue.stream.synchronize();
    }
}
