//! The [`Device`] of one stage on one card: it keeps the sequences' tables, and hands each role its rows.

use std::sync::Arc;

use varve_device::{
    Device, DraftVocabulary, ExpertHost, KernelTime, OpenDrafts, PAGE_TOKENS, Picture, Reading, Role, Step,
    StepOutput, Stored,
};

use crate::args::{Row, word};
use crate::audit::{Occupancy, audit};
use crate::card::{Card, Part};
use crate::copier::Parts;
use crate::driver::{CompilerChain, Context};
use crate::generated::Generated;
use crate::host_pages::{HostPages, forget_slots};
use crate::memory::Bump;
use crate::passes::Purpose;
use crate::pictures::Pictures;
use crate::prompt::Prompts;
use crate::supported::block_tokens;
use crate::{Footprint, Result, copies};

/// The planner's choices for a stage's card.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CardSpec {
    /// Experts that the cache holds.
    pub expert_slots: usize,
    /// The first slots, whose experts are never evicted. No prompt may borrow them.
    pub fixed_slots: usize,
    /// VRAM for the slots and for what prompts borrow from their end.
    pub arena_bytes: u64,
    /// The share of misses that crosses the link; measured if `None`.
    pub pcie_frac: Option<f32>,
    /// The most experts that are fetched ahead of each layer, up to [`MOST_PREFETCHES`](crate::MOST_PREFETCHES).
    pub prefetch: usize,
}

/// What the host remembers of a sequence.
#[derive(Clone)]
struct Sequence {
    /// Its page table as the card has it.
    pages: Vec<u32>,
    /// The rope positions of its last tokens, by their index.
    positions: [[u32; 3]; 2 * PAGE_TOKENS],
}

/// A [`Device`] on a CUDA card.
pub struct CudaDevice {
    generated: Generated,
    prompts: Prompts,
    /// Present with a vision tower.
    pictures: Option<Pictures>,
    card: Card,
    sequences: Vec<Sequence>,
    drafts: OpenDrafts,
    host_pages: HostPages,
    block_tokens: usize,
}

impl CudaDevice {
    /// Compiles and loads the stage that `footprint` describes. `progress` gets a task, and its work done and in all.
    pub fn new(
        context: &Arc<Context>,
        compilers: &CompilerChain,
        footprint: &Footprint,
        spec: CardSpec,
        host: Arc<dyn ExpertHost>,
        progress: &(dyn Fn(&'static str, u64, u64) + Sync),
    ) -> Result<Self> {
        let mut card = Card::new(context, compilers, footprint, spec, host, progress)?;
        let (generated, prompts) =
            (Generated::new(&mut card, footprint.generated_work)?, Prompts::new(&card)?);
        let sequence = Sequence { pages: Vec::new(), positions: [[0; 3]; 2 * PAGE_TOKENS] };
        let slots = card.stage.spec.sequences;
        let host_pages = HostPages::new(&card.queue.stream, &card.stage)?;
        // After the experts, which have the better use for what the system lets a process pin.
        let loaded = |done, total| progress("loading the vision tower", done, total);
        let tower = card.stage.program.tower_of(&card.stage.spec.layers);
        let pictures = tower.map(|tower| Pictures::new(context, tower, &loaded)).transpose()?;
        Ok(CudaDevice {
            host_pages,
            generated,
            prompts,
            pictures,
            sequences: vec![sequence; slots],
            drafts: OpenDrafts::new(slots),
            block_tokens: block_tokens(&card.stage.program),
            card,
        })
    }

    /// Reads the card's slot tables back, and fails if a slot is owned twice or by nothing that knows of it.
    pub fn audit(&mut self) -> Result<Occupancy> {
        audit(&mut self.card)
    }

    /// Applies a slot's accepted drafts where no generated row will.
    fn settle(&mut self, slot: usize, tokens: usize) -> Result<()> {
        let accepted = self.drafts.settle(slot, tokens);
        if accepted == 0 {
            return Ok(());
        }
        let mut lowering = self.card.stage.lowering(Role::Generated, 1, Bump::NO_CARD);
        lowering.settle_drafts(slot, accepted);
        self.card.queue.submit(&mut lowering.calls)
    }

    /// The card's sections of a copy.
    fn sections(&mut self, stored: Stored) -> Result<Vec<Parts>> {
        let Card { queue, stage, .. } = &self.card;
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
            if run.role == Role::Prompt {
                self.settle(run.slot, run.start)?;
            }
            let (drafts, accepted) = match purpose {
                Purpose::Model => (run.drafts as u32, self.drafts.begin(run) as u32),
                Purpose::Draft(_) => {
                    (step.readouts.iter().any(|readout| readout.row + 1 == span.end).into(), 0)
                }
            };
            let Sequence { pages, positions } = &mut self.sequences[run.slot];
            let wanted = &run.pages[..(run.start + run.rows).div_ceil(PAGE_TOKENS)];
            if !pages.starts_with(wanted) {
                let same = pages.iter().zip(wanted).take_while(|(old, new)| old == new).count();
                for &page in &wanted[same..] {
                    self.host_pages.commit(&self.card.queue.stream, &self.card.stage, page)?;
                }
                let table = self.card.stage.tables.pages;
                let to = word(table.pages, run.slot * table.stride + same);
                self.card.queue.stream.upload(to, bytemuck::cast_slice(&wanted[same..]))?;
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

impl Device for CudaDevice {
    fn run(&mut self, step: &Step) -> Result<StepOutput> {
        let stage = &self.card.stage;
        let (input_width, ngram_width) = (stage.input_width(), stage.ngram_width());
        stage.spec.check(step, input_width, ngram_width)?;
        let readouts = if stage.has_head() { &step.readouts[..] } else { &[] };
        stage.spec.check_next_embeddings(&stage.program, step)?;
        let next_embeddings = if stage.has_head() { &step.next_embeddings[..] } else { &[] };
        let rows = self.describe_rows(step, Purpose::Model)?;

        let mut output = StepOutput {
            routing: vec![Vec::new(); self.card.stage.spec.layers.len()],
            ..StepOutput::default()
        };
        let mut first_row = 0;
        for runs in step.runs.chunk_by(|a, b| a.role == b.role) {
            let end = first_row + runs.iter().map(|run| run.rows).sum::<usize>();
            let [first_readout, end_readout] =
                [first_row, end].map(|row| readouts.partition_point(|readout| readout.row < row));
            let part = Part {
                first_row,
                runs,
                rows: &rows[first_row..end],
                input: &step.input[first_row * input_width..end * input_width],
                ngram: &step.ngram[first_row * ngram_width..end * ngram_width],
                next_embeddings,
                readouts: &readouts[first_readout..end_readout],
            };
            if runs[0].role == Role::Generated {
                self.generated.run(&mut self.card, Purpose::Model, &part, &mut output)?;
            } else {
                let residual = self.prompts.run(&mut self.card, &part, &mut output)?;
                output.readings.extend(self.generated.read_out(
                    &mut self.card,
                    residual,
                    first_row,
                    part.readouts,
                )?);
            }
            first_row = end;
        }
        Ok(output)
    }

    fn draft(&mut self, step: &Step, vocabulary: DraftVocabulary) -> Result<Vec<Reading>> {
        self.card.stage.spec.check_draft(&self.card.stage.program, step)?;
        let purpose = Purpose::Draft((!step.readouts.is_empty()).then_some(vocabulary));
        let mut output = StepOutput::default();
        let Step { runs, input, readouts, .. } = step;
        let rows = &self.describe_rows(step, purpose)?;
        let part = Part { first_row: 0, runs, rows, input, ngram: &[], next_embeddings: &[], readouts };
        self.generated.run(&mut self.card, purpose, &part, &mut output)?;
        Ok(output.readings)
    }

    fn encode(&mut self, picture: &Picture) -> Result<Vec<f32>> {
        let program = Arc::clone(&self.card.stage.program);
        let tower = program.check_picture(&self.card.stage.spec.layers, picture)?;
        let pictures = self.pictures.as_ref().expect("a stage with a tower has loaded it");
        pictures.encode(&mut self.card, tower, picture)
    }

    fn stored_bytes(&mut self, stored: Stored) -> usize {
        let header_bytes = self.section_header(stored).len();
        copies::stored_bytes(&self.card.stage.resident, stored, header_bytes)
    }

    fn save(&mut self, copies: &mut [(Stored, &mut [u8])]) -> Result<()> {
        let mut from_card = Vec::new();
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
                from_card.push((parts, own));
            }
        }
        self.card.queue.stream.synchronize()?;
        self.card.copier.save(&mut from_card)
    }

    fn restore(&mut self, copies: &[(Stored, &[u8])]) -> Result<()> {
        let mut to_card = Vec::new();
        for &(stored, mut rest) in copies {
            match stored {
                Stored::State { slot, .. } => _ = self.drafts.settle(slot, 0),
                Stored::Page(page) => {
                    forget_slots(&self.card.queue.stream, &self.card.stage, page as usize..page as usize + 1)?
                }
            }
            let (sections, header) = (self.sections(stored)?, self.section_header(stored));
            for parts in sections {
                let section;
                (section, rest) = rest.split_at(header.len() + copies::length(&parts));
                let (first, own) = section.split_at(header.len());
                header.copy_from_slice(first);
                to_card.push((parts, own));
            }
        }
        self.card.queue.stream.synchronize()?;
        self.card.copier.restore(&to_card)
    }

    fn residency(&mut self) -> Option<varve_device::Residency> {
        // A card that is lost fails its next step, which reports it.
        self.card.residency().ok()
    }

    fn set_profiling(&mut self, enabled: bool) {
        self.card.queue.profiling = enabled;
    }

    fn take_profile(&mut self) -> Vec<KernelTime> {
        self.card.queue.take_profile()
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        // After a failed step, kernels may still be using what is about to be freed.
        let _ = self.card.queue.stream.synchronize();
    }
}
