//! What back ends share about drafts.

use std::ops::Range;

use crate::{DraftHead, Head, Program, Run};

/// The tokens that a pass of the draft head chooses among.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DraftVocabulary {
    /// The first [`Self::COMMON_TOKENS`].
    Common,
    /// All.
    Whole,
}

impl DraftVocabulary {
    /// A vocabulary starts with its most frequent tokens, and so many cover English and code.
    pub const COMMON_TOKENS: usize = 1 << 16;

    /// The head of a pass, which shares the model's output matrix.
    pub fn head(self, program: &Program, draft: &DraftHead) -> Head {
        let Head { output, scale, .. } = &program.head;
        let rows = if self == Self::Common { output.rows.min(Self::COMMON_TOKENS) } else { output.rows };
        Head { norm: draft.head_norm.clone(), output: output.slice_rows(0..rows), scale: *scale }
    }
}

/// For each slot, the tokens that were drafts in its last run. A state that cannot be rewound stops before them
/// and logs their updates, and applies the accepted ones when the sequence goes on.
#[derive(Clone, Debug)]
pub struct OpenDrafts(Vec<Range<usize>>);

impl OpenDrafts {
    /// For a stage with so many slots.
    pub fn new(sequences: usize) -> Self {
        OpenDrafts(vec![0..0; sequences])
    }

    /// Fixes a slot's length at `tokens`, and returns how many logged updates that accepts.
    pub fn settle(&mut self, slot: usize, tokens: usize) -> usize {
        let drafts = std::mem::take(&mut self.0[slot]);
        tokens.saturating_sub(drafts.start).min(drafts.len())
    }

    /// Settles the slot at the run's start, and takes note of the run's own drafts.
    pub fn begin(&mut self, run: &Run) -> usize {
        let (accepted, end) = (self.settle(run.slot, run.start), run.start + run.rows);
        self.0[run.slot] = end - run.drafts..end;
        accepted
    }
}
