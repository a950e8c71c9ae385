//! The draft (MTP) head, whose layer is numbered after the model's.

use varve_device::{Block, Body, DraftHead, DraftVocabulary, PreNorm};

use super::dense::Forms;
use super::lowering::Lowering;
use crate::kernels::activations::Output;
use crate::kernels::draft::{JOIN_DRAFT_INPUTS, JoinArgs, KEEP_RESIDUALS, KeepArgs};
use crate::kernels::{Address, NULL};

impl Lowering<'_> {
    /// Keeps the residual of each run's last `window` rows for the draft head, and returns where all rows' lie.
    /// `head_norm` is that of the head which reads this residual.
    fn keep_residuals(&mut self, draft: &DraftHead, head_norm: &PreNorm, window: usize) -> Address {
        self.release_scratch();
        let mut residual = self.residual;
        if draft.starts_normed {
            let normed =
                self.activations(self.rows, self.program.hidden, Forms { f32: true, ..Forms::default() });
            self.pre_norm(head_norm, None, normed);
            residual = normed.values;
        }
        let args = KeepArgs { rows: self.inputs.rows, residual, kept: self.state.draft_residuals, window };
        self.row_kernel(KEEP_RESIDUALS, [self.rows, self.program.streams, 1], args);
        residual
    }

    /// Starts the draft head's residual from the model's, or from the kept ones if `residual` is null.
    fn merge(&mut self, draft: &DraftHead, embeddings: Address, residual: Address) {
        let rows = self.rows;
        let streams = self.program.streams;
        let x = self.activations_for(rows * streams, &[&draft.merge]);
        let args = JoinArgs {
            rows: self.inputs.rows,
            embeddings,
            residual,
            embedding_norm: self.weights.array(&draft.embedding_norm),
            residual_norm: self.weights.array(&draft.residual_norm),
            kept: self.state.draft_residuals,
            x,
        };
        self.row_kernel(JOIN_DRAFT_INPUTS, [rows, streams, 2], args);
        // In this one product, each stream of each row counts as a row.
        self.rows = rows * streams;
        self.multiply(
            "draft merge",
            x,
            &[(&draft.merge, Output::stored(self.residual, self.program.hidden))],
        );
        self.rows = rows;
    }

    /// After the model's last layer, leaves the draft head what it needs, if the stage has one. Prefill also fills the
    /// head's KV cache at once. No result may be pending, and the model's residual stays as it is.
    pub fn feed_draft_head(&mut self) {
        let Some(draft) = self.program.draft_of(&self.spec.layers) else { return };
        let source = self.keep_residuals(draft, &self.program.head.norm, self.spec.window);
        if self.is_prefill() {
            let model_residual = self.residual;
            self.residual = self.scratch.words(self.rows * self.program.residual_width());
            self.fill_draft_kv(draft, self.inputs.next_embeddings, source);
            self.residual = model_residual;
        }
    }

    /// Lowers the draft head as far as storing its keys and values. `residual` is as in [`Self::merge`].
    pub fn fill_draft_kv(&mut self, draft: &DraftHead, embeddings: Address, residual: Address) {
        let [block @ Block { body: Body::Attention(attention), .. }] = draft.kv_blocks() else {
            unreachable!("`check_stage` refuses a draft head that does not start with attention")
        };
        self.layer = self.program.layers.len();
        let used = self.scratch.used();
        self.merge(draft, embeddings, residual);
        self.scratch.release_to(used);
        let x = self.block_input(block);
        self.store_kv(attention, x);
    }

    /// Makes [`Self::head`] lower the draft head's norm, and the part of the output matrix that `vocabulary` covers.
    pub fn use_draft_head(&mut self, draft: &DraftHead, vocabulary: DraftVocabulary) {
        self.output_head = vocabulary.head(self.program, draft);
        self.weights.share_first_rows(&self.program.head.output, &self.output_head.output);
    }

    /// Lowers the draft head's layer, for decode rows whose inputs are embeddings.
    pub fn draft_layer(&mut self, draft: &DraftHead) {
        self.merge(draft, self.inputs.input, NULL);
        self.decode_layer(self.program.layers.len());
        self.keep_residuals(draft, &draft.head_norm, 0);
    }
}
