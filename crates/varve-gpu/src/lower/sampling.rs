//! The head, and the selection of each row's best tokens on the GPU, so that whole logits seldom cross PCIe.

use super::call::Call;
use super::lowering::Lowering;
use crate::kernels::candidates::{Adjustment, CandidateArgs, PICK_CANDIDATES, SCAN_LOGITS};
use crate::kernels::{Address, NULL, word};

/// Logits that a block of `scan_logits` takes.
const BLOCK_TOKENS: usize = 2048;
/// A row with more penalties and biases than this has its candidates picked on the host.
pub const MAX_ADJUSTMENTS: usize = 8192;

/// The head's buffers in VRAM.
#[derive(Clone, Copy, Debug)]
pub struct LogitsBuffers {
    logits: Address,
    adjustments: Address,
    masks: Address,
    pub vocabulary: usize,
}

impl LogitsBuffers {
    /// Takes the buffers that the host fills before a step. Call it before the first op.
    pub(super) fn reserve(lowering: &mut Lowering) -> Self {
        let vocabulary = lowering.output_head.output.rows;
        let mut buffers = LogitsBuffers { logits: NULL, adjustments: NULL, masks: NULL, vocabulary };
        buffers.adjustments = lowering.keep(lowering.rows * MAX_ADJUSTMENTS * size_of::<Adjustment>());
        buffers.masks = lowering.keep(4 * lowering.rows * buffers.mask_words());
        buffers
    }

    /// Lowers the head and the selection, which reads a `CandidateRequest` and writes `PickedCandidates` for each row.
    pub(super) fn lower(&mut self, lowering: &mut Lowering, requests: Address, picked: Address) {
        self.logits = lowering.head();
        let rows = lowering.rows;
        let blocks = self.vocabulary.div_ceil(BLOCK_TOKENS);
        let args = CandidateArgs {
            logits: self.logits,
            requests,
            adjustments: self.adjustments,
            masks: self.masks,
            slice_keys: lowering.scratch.words(rows * blocks * 32),
            totals: lowering.scratch.words(rows * blocks * 16),
            picked,
            vocabulary: self.vocabulary,
            max_adjustments: MAX_ADJUSTMENTS,
            blocks,
        };
        lowering.calls.push(Call::new(SCAN_LOGITS, Vec::new(), [blocks, rows, 1], 256, args));
        lowering.calls.push(Call::new(PICK_CANDIDATES, Vec::new(), [rows, 1, 1], 512, args));
    }

    pub fn logits(&self, row: usize) -> Address {
        word(self.logits, row * self.vocabulary)
    }

    pub fn adjustments(&self, row: usize) -> Address {
        self.adjustments + (row * MAX_ADJUSTMENTS * size_of::<Adjustment>()) as u64
    }

    /// A row's grammar mask, which has a bit for each token.
    pub fn mask(&self, row: usize) -> Address {
        word(self.masks, row * self.mask_words())
    }

    pub fn mask_words(&self) -> usize {
        self.vocabulary.next_multiple_of(BLOCK_TOKENS) / 32
    }
}
