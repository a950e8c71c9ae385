//! The limits of a pipeline stage, and the checks that a step stays within them.

use std::ops::Range;

use serde::Serialize;

use crate::{DeviceError, DraftHead, MAX_DECODE_ROWS, Phase, Program, Run, Step};

/// Tokens in a page of the KV cache. One block table serves every attention layer of every stage.
pub const PAGE_TOKENS: usize = 64;

/// The layers that one pipeline stage runs, and the sizes of its buffers. The planner chooses them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct StageSpec {
    /// Its layers. The stage that starts at 0 takes embeddings; the one that ends the model runs the head.
    pub layers: Range<usize>,
    /// Sequence slots, each with its own recurrent state.
    pub sequences: usize,
    /// The most tokens in one sequence.
    pub max_context: usize,
    /// KV pages, shared by all sequences.
    pub pages: usize,
    /// The most prefill rows in a step.
    #[serde(rename = "prompt_rows")]
    pub prefill_rows: usize,
    /// The most decode rows of one sequence in a step: its last token, and the draft tokens after it.
    pub window: usize,
}

impl StageSpec {
    /// If the stage has a draft head, checks that the step brings the embeddings which fill that head's KV cache
    /// during prefill.
    pub fn check_next_embeddings(&self, program: &Program, step: &Step) -> Result<(), DeviceError> {
        let has_draft_head = program.draft_of(&self.layers).is_some();
        let has_embeddings = step.next_embeddings.len() == rows_in(step, Phase::Prefill) * program.hidden;
        require(!has_draft_head || has_embeddings, "the draft head's embeddings are missing")
    }

    /// Checks a step for [`Device::draft`](crate::Device::draft), and returns the stage's draft head.
    pub fn check_draft<'a>(&self, program: &'a Program, step: &Step) -> Result<&'a DraftHead, DeviceError> {
        self.check(step, program.hidden, 0)?;
        let is_decode = !step.runs.is_empty() && step.runs.iter().all(|run| run.phase == Phase::Decode);
        match program.draft_of(&self.layers) {
            Some(draft) if is_decode => Ok(draft),
            _ => Err(DeviceError::InvalidStep("drafting needs a draft head and decode rows".to_owned())),
        }
    }

    /// Checks that a step stays inside the stage's buffers, given the widths of its input and n-gram rows.
    pub fn check(&self, step: &Step, input_width: usize, ngram_width: usize) -> Result<(), DeviceError> {
        let decode_rows = rows_in(step, Phase::Decode);
        let prefill_rows = rows_in(step, Phase::Prefill);
        require(decode_rows + prefill_rows == step.rows(), "its runs and positions differ in rows")?;
        require(decode_rows <= MAX_DECODE_ROWS, "too many decode rows")?;
        require(prefill_rows <= self.prefill_rows, "more prefill rows than planned")?;
        require(step.input.len() == step.rows() * input_width, "its input has the wrong size")?;
        require(step.ngram.len() >= step.rows() * ngram_width, "n-gram rows are missing")?;
        let is_decode_first = step.runs.is_sorted_by_key(|run| run.phase == Phase::Prefill);
        require(is_decode_first, "a prefill run comes before a decode run")?;

        let requests = &step.logits_requests;
        require(requests.is_sorted_by_key(|request| request.row), "its logits requests are out of order")?;
        require(requests.iter().all(|request| request.row < step.rows()), "a logits request has no row")?;

        for (index, run) in step.runs.iter().enumerate() {
            self.check_run(run)?;
            require(step.runs[..index].iter().all(|other| other.slot != run.slot), "two runs share a slot")?;
        }
        Ok(())
    }

    fn check_run(&self, run: &Run) -> Result<(), DeviceError> {
        let is_prefill = run.phase == Phase::Prefill;
        let end = run.start + run.rows;
        require(run.rows > 0, "a run is empty")?;
        let max_drafts = if is_prefill { 0 } else { run.rows - 1 };
        require(run.drafts <= max_drafts, "a run has too many drafts")?;
        require(run.slot < self.sequences, "no such sequence slot")?;
        require(is_prefill || run.rows <= self.window, "a run is wider than the window")?;
        require(end <= self.max_context, "a run passes the context's end")?;
        require(run.pages.len() >= end.div_ceil(PAGE_TOKENS), "a run lacks pages")?;
        require(run.pages.iter().all(|&page| (page as usize) < self.pages), "no such page")
    }
}

fn rows_in(step: &Step, phase: Phase) -> usize {
    step.runs.iter().filter(|run| run.phase == phase).map(|run| run.rows).sum()
}

fn require(holds: bool, problem: &str) -> Result<(), DeviceError> {
    if holds { Ok(()) } else { Err(DeviceError::InvalidStep(problem.to_owned())) }
}
