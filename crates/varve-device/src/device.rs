//! The interface between the engine and a back end.

use crate::{DeviceError, DraftVocabulary, Image, KernelTime, LayerLayout, LogitsResult, Step, StepOutput};

/// A part of a sequence's state that the prefix cache can save to the host and restore.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stored {
    /// The recurrent state, which is everything that is not in the sequence's KV pages.
    State {
        /// The sequence slot. A saved state can be restored into any slot.
        slot: usize,
        /// The sequence's length. Draft tokens beyond it count as rejected.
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

    /// Runs the last stage's draft (MTP) head on decode rows.
    ///
    /// A row's input is the embedding of the token after it. The head also needs a residual for the row. For the first
    /// draft that is the model's own, which [`Self::run`] keeps for the last two [windows](crate::StageSpec::window) of
    /// tokens. For a further draft it is the head's result for the row before. That result is kept only for a row that
    /// ends its run and has a logits request.
    ///
    /// A step with no logits requests only fills the head's KV cache.
    fn draft(&mut self, step: &Step, vocabulary: DraftVocabulary) -> Result<Vec<LogitsResult>, DeviceError>;

    /// Runs the vision encoder of the first stage, and gives an embedding for each cell of the image.
    fn encode(&mut self, image: &Image) -> Result<Vec<f32>, DeviceError>;

    /// The layout of what [`Self::save`] writes, for each of the stage's layers and then for the draft head's.
    fn saved_layout(&self) -> &[LayerLayout];

    /// Copies each state or page into the buffer beside it, in the [`saved_layout`](Self::saved_layout).
    fn save(&mut self, copies: &mut [(Stored, &mut [u8])]) -> Result<(), DeviceError>;

    /// Copies buffers from [`Self::save`] back to the device. No two may go to the same slot or page.
    fn restore(&mut self, copies: &[(Stored, &[u8])]) -> Result<(), DeviceError>;

    /// Tells the device that the contents of a slot or a page no longer matter, so that it may use the memory for
    /// something else until a step or [`Self::restore`] names it again.
    fn release(&mut self, _stored: Stored) {}

    /// Fails if the device's caches have lost a slot, or have given one to two owners.
    fn check_slots(&mut self) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Which memory tier holds each expert now. Returns `None` if the device has no expert cache, or cannot read its
    /// slot table.
    fn residency(&mut self) -> Option<crate::Residency> {
        None
    }

    /// What the expert cache's misses have cost since the last call.
    fn take_tier_activity(&mut self) -> crate::TierActivity {
        crate::TierActivity::default()
    }

    /// Switches the timing of single kernels on or off. It slows the device down.
    fn set_profiling(&mut self, enabled: bool);

    /// The kernel times gathered since the last call.
    fn take_profile(&mut self) -> Vec<KernelTime>;
}
