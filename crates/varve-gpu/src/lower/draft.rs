//! The draft head, whose layer is numbered after the model's.

use std::convert::Infallible;

use varve_device::{DraftHead, DraftVocabulary, Mix, Op, Program};

use super::{Call, Lowering, ROW_THREADS};
use crate::args::{Address, History, Output, args, word};
use crate::memory::Keeping;
use crate::modules::variant;

impl Lowering<'_> {
    pub(super) fn is_in_draft_head(&self) -> bool {
        self.layer == self.program.layers.len()
    }

    fn draft_kernel(&mut self, kernel: &'static str, depth: usize, args: Vec<u8>) {
        let Program { hidden, streams, epsilon, .. } = *self.program;
        let variant = variant!("draft.cu", HIDDEN = hidden, STREAMS = streams, EPSILON = epsilon);
        self.calls.push(Call::new(variant, kernel, [self.rows, streams, depth], ROW_THREADS, args));
    }

    /// The final residuals of each sequence's last two windows of tokens.
    fn kept_residuals(&mut self) -> History {
        let (width, length) = (self.program.residual_width(), 2 * self.spec.window);
        let (layer, keeping) = (self.program.layers.len(), Keeping::Passing(4 * width * length));
        History { ring: self.resident.state(layer, "residuals", self.spec.sequences, keeping), width, length }
    }

    /// Keeps what the draft head starts from, given the mix of the head that reads the residual. Returns where that is.
    fn keep_residuals(&mut self, draft: &DraftHead, head_mix: &Mix, window: usize) -> Address {
        self.work.release_to(self.kept);
        let mut source = self.residual;
        if draft.starts_mixed {
            let mixed = self.activations_as(self.rows, self.program.hidden, [true, false, false]);
            self.mix(head_mix, mixed);
            source = mixed.values;
        }
        let kept = self.kept_residuals();
        self.draft_kernel("keep_residuals", 1, args![self.inputs.rows, source, kept, window]);
        source
    }

    /// Starts the head's residual from the model's at `source`, or from the kept ones if that is null.
    fn merge(&mut self, draft: &DraftHead, embeddings: Address, source: Address) {
        let (rows, joined_rows) = (self.rows, self.rows * self.program.streams);
        let x = self.activations(joined_rows, &[&draft.merge]);
        let norms = [&draft.embedding_norm, &draft.residual_norm].map(|norm| self.resident.array(norm));
        let kept = self.kept_residuals();
        let args = args![self.inputs.rows, embeddings, source, norms, kept, x];
        self.draft_kernel("join_draft_inputs", 2, args);
        self.rows = joined_rows;
        self.multiply(
            "draft merge",
            x,
            &[(&draft.merge, Output::stored(self.residual, self.program.hidden))],
        );
        self.rows = rows;
    }

    /// After the model's last layer: leaves the draft head, if there is one, what it needs. A prompt fills the
    /// head's KV cache at once. The residual stays as it is, and must be settled.
    pub fn feed_draft_head(&mut self) {
        let Some(draft) = self.program.draft_of(&self.spec.layers) else { return };
        let source = self.keep_residuals(draft, &self.program.head.mix, self.spec.window);
        if self.is_prefill() {
            let own = self.work.words(self.rows * self.program.residual_width());
            let residual = std::mem::replace(&mut self.residual, own);
            self.fill_draft_cache(draft, self.inputs.next_embeddings, source);
            self.residual = residual;
        }
    }

    /// The draft head as far as its keys and values.
    pub fn fill_draft_cache(&mut self, draft: &DraftHead, embeddings: Address, source: Address) {
        let [Op::Mix(mix), block @ Op::Attention(attention)] = draft.caching_ops() else { return };
        (self.layer, self.only_caches) = (self.program.layers.len(), true);
        let used = self.work.used();
        self.merge(draft, embeddings, source);
        self.work.release_to(used);
        let x = self.input_of(Some(block));
        self.mix(mix, x);
        self.attention(attention, x);
    }

    /// Makes the draft head's mix and `vocabulary` those that [`Self::head`] lowers.
    pub fn use_draft_head(&mut self, draft: &DraftHead, vocabulary: DraftVocabulary) {
        self.output_head = vocabulary.head(self.program, draft);
        self.resident.share_start(&self.program.head.output, &self.output_head.output);
    }

    /// A pass of the draft head up to its output, on decode rows whose inputs are embeddings.
    pub fn draft_layer(&mut self, draft: &DraftHead) {
        self.merge(draft, self.inputs.input, 0);
        // Its admission takes the place of the stage's first layer's.
        self.inputs.admissions -= word(0, 2 * self.spec.layers.len());
        let Ok(()) = self.layer::<Infallible>(self.program.layers.len(), |_, _| Ok(()));
        self.keep_residuals(draft, &draft.mix, 0);
    }
}
