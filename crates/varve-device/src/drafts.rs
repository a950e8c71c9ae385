//! The parts of speculative decoding that all back ends share.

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
    /// A BPE vocabulary starts with its most frequent tokens, and this many cover English and code.
    pub const COMMON_TOKENS: usize = 1 << 16;

    /// The output head that drafts use: the draft head's norm, and the first rows of the model's output matrix.
    pub fn head(self, program: &Program, draft: &DraftHead) -> Head {
        let Head { output, scale, soft_cap, .. } = &program.head;
        let rows = if self == Self::Common { output.rows.min(Self::COMMON_TOKENS) } else { output.rows };
        Head {
            norm: draft.head_norm.clone(),
            output: output.slice_rows(0..rows),
            scale: *scale,
            soft_cap: *soft_cap,
        }
    }
}

/// For each sequence slot, the draft tokens of its last step, which are not yet known to be accepted.
///
/// A recurrent state cannot be rolled back. So a back end stores the state as it was before the drafts, logs their
/// updates, and applies the accepted ones when the sequence continues.
#[derive(Clone, Debug)]
pub struct OpenDrafts(Vec<Range<usize>>);

impl OpenDrafts {
    /// Starts with no drafts in any of `sequences` slots.
    pub fn new(sequences: usize) -> Self {
        OpenDrafts(vec![0..0; sequences])
    }

    /// Takes the sequence's final length, forgets its drafts, and returns how many of them were accepted.
    pub fn settle(&mut self, slot: usize, tokens: usize) -> usize {
        let drafts = std::mem::take(&mut self.0[slot]);
        tokens.saturating_sub(drafts.start).min(drafts.len())
    }

    /// Records the run's drafts, and returns how many drafts of the sequence's previous run were accepted.
    pub fn begin(&mut self, run: &Run) -> usize {
        let accepted = self.settle(run.slot, run.start);
        let end = run.start + run.rows;
        self.0[run.slot] = end - run.drafts..end;
        accepted
    }
}
