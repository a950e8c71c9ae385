//! The interface between the engine and a back end.

use std::ops::Range;

use serde::Serialize;

use crate::{DraftHead, DraftVocabulary, Image, LayerLayout, LogitsResult, Program, Step, StepOutput};

/// Tokens in a KV page. A page has the same number in every attention layer of every stage.
pub const PAGE_TOKENS: usize = 64;

/// What one stage runs and how much room it keeps, as the planner decided.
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
    /// The most decode rows that one sequence brings to a step.
    pub window: usize,
}

/// Something that a stage keeps between steps, and that can be copied out and in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stored {
    /// All of a sequence that is not in its pages.
    State {
        /// Where it is; a copy can go back into any slot.
        slot: usize,
        /// The sequence's length. Drafts beyond it are taken back.
        tokens: usize,
    },
    /// A KV page, over all the stage's layers.
    Page(u32),
}

impl Stored {
    /// The number of the slot or of the page.
    pub fn number(self) -> usize {
        match self {
            Stored::State { slot, .. } => slot,
            Stored::Page(page) => page as usize,
        }
    }
}

/// A back end running one stage.
pub trait Device: Send {
    /// Runs the stage's layers on every row of the step, and waits for the result.
    fn run(&mut self, step: &Step) -> Result<StepOutput, DeviceError>;

    /// Runs the draft head of the last stage on decode rows. A row's input is the embedding of the token after
    /// it. Its residual is the one that [`Self::run`] left for its token, within the last two windows, unless a row
    /// with a readout came just before it here: such a row must end its run, and leaves its own for the next token.
    /// A step with no readouts only fills the head's KV cache.
    fn draft(&mut self, step: &Step, vocabulary: DraftVocabulary) -> Result<Vec<LogitsResult>, DeviceError>;

    /// Runs the vision encoder of the first stage, and gives an embedding for each cell of the image.
    fn encode(&mut self, image: &Image) -> Result<Vec<f32>, DeviceError>;

    /// The layout of its copies, for each of the stage's layers and then for the draft head's.
    fn saved_layout(&self) -> &[LayerLayout];

    /// Fills each copy, in the [`saved_layout`](Self::saved_layout).
    fn save(&mut self, copies: &mut [(Stored, &mut [u8])]) -> Result<(), DeviceError>;

    /// Puts back what [`Self::save`] gave, each to another slot or page.
    fn restore(&mut self, copies: &[(Stored, &[u8])]) -> Result<(), DeviceError>;

    /// Where its experts lie now. `None` if it keeps no cache of them, or cannot read its table.
    fn residency(&mut self) -> Option<crate::Residency> {
        None
    }

    /// Switches the timing of single kernels on or off. It slows the device down.
    fn set_profiling(&mut self, enabled: bool);

    /// The kernel times gathered since the last call.
    fn take_profile(&mut self) -> Vec<KernelTime>;
}

/// Time spent in one kind of kernel.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct KernelTime {
    /// The kernel, with what it worked on.
    pub name: String,
    /// How often it ran.
    pub calls: u64,
    /// Its total time.
    pub seconds: f64,
    /// The dense weights that its calls read, where the device counts them.
    pub weight_bytes: u64,
}

impl KernelTime {
    /// Adds a time to that of the same kernel in `totals`.
    pub fn add_to(self, totals: &mut Vec<KernelTime>) {
        let Some(total) = totals.iter_mut().find(|total| total.name == self.name) else {
            return totals.push(self);
        };
        total.calls += self.calls;
        total.seconds += self.seconds;
        total.weight_bytes += self.weight_bytes;
    }
}

/// Why a device could not start or finish a step.
#[derive(Clone, Debug, thiserror::Error)]
pub enum DeviceError {
    /// The model has a shape that the back end cannot run.
    #[error("{0}")]
    Unsupported(String),
    /// The step does not fit the [`StageSpec`].
    #[error("invalid step: {0}")]
    InvalidStep(String),
    /// The hardware, its driver or the storage failed.
    #[error("{0}")]
    Failed(String),
    /// The device can run no further step.
    #[error("{0}")]
    Lost(String),
}

impl StageSpec {
    /// Checks that a step's prompts can fill the cache of the stage's draft head, if it has one.
    pub fn check_next_embeddings(&self, program: &Program, step: &Step) -> Result<(), DeviceError> {
        let rows: usize =
            step.runs.iter().filter(|run| run.phase == crate::Phase::Prefill).map(|run| run.rows).sum();
        if program.draft_of(&self.layers).is_some() && step.next_embeddings.len() != rows * program.hidden {
            return Err(DeviceError::InvalidStep("the draft head's embeddings are missing".to_owned()));
        }
        Ok(())
    }

    /// The stage's draft head, for [`Device::draft`] with `step`.
    pub fn check_draft<'a>(&self, program: &'a Program, step: &Step) -> Result<&'a DraftHead, DeviceError> {
        self.check(step, program.hidden, 0)?;
        let is_decode =
            !step.runs.is_empty() && step.runs.iter().all(|run| run.phase == crate::Phase::Decode);
        let draft = program.draft_of(&self.layers).filter(|_| is_decode);
        draft
            .ok_or_else(|| DeviceError::InvalidStep("drafting needs a draft head and decode rows".to_owned()))
    }

    /// Checks that a step stays inside the stage's buffers, given the widths of its input and n-gram rows.
    pub fn check(&self, step: &Step, input_width: usize, ngram_width: usize) -> Result<(), DeviceError> {
        let require = |holds: bool, what: &str| {
            if holds { Ok(()) } else { Err(DeviceError::InvalidStep(what.to_owned())) }
        };
        let rows_of =
            |phase| step.runs.iter().filter(|run| run.phase == phase).map(|run| run.rows).sum::<usize>();
        let (generated, prompt) = (rows_of(crate::Phase::Decode), rows_of(crate::Phase::Prefill));
        require(generated + prompt == step.rows(), "its runs and positions differ in rows")?;
        require(generated <= crate::MAX_DECODE_ROWS, "too many decode rows")?;
        require(prompt <= self.prefill_rows, "more prefill rows than planned")?;
        require(step.input.len() == step.rows() * input_width, "its input has the wrong size")?;
        require(step.ngram.len() >= step.rows() * ngram_width, "n-gram rows are missing")?;
        require(
            step.runs.is_sorted_by_key(|run| run.phase == crate::Phase::Prefill),
            "prompt runs come first",
        )?;
        require(
            step.logits_requests.is_sorted_by_key(|request| request.row),
            "its readouts are out of order",
        )?;
        require(
            step.logits_requests.iter().all(|request| request.row < step.rows()),
            "a readout has no row",
        )?;
        for (index, run) in step.runs.iter().enumerate() {
            let end = run.start + run.rows;
            require(run.rows > 0, "a run is empty")?;
            let max_drafts = if run.phase == crate::Phase::Prefill { 0 } else { run.rows - 1 };
            require(run.drafts <= max_drafts, "a run has too many drafts")?;
            require(run.slot < self.sequences, "no such sequence slot")?;
            require(step.runs[..index].iter().all(|other| other.slot != run.slot), "two runs share a slot")?;
            require(
                run.phase == crate::Phase::Prefill || run.rows <= self.window,
                "a run is wider than the window",
            )?;
            require(end <= self.max_context, "a run passes the context's end")?;
            require(run.pages.len() >= end.div_ceil(PAGE_TOKENS), "a run lacks pages")?;
            require(run.pages.iter().all(|&page| (page as usize) < self.pages), "no such page")?;
        }
        Ok(())
    }
}
