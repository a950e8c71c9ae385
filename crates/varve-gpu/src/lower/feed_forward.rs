//! The dense feed-forward block.

use varve_device::FeedForward;

use super::Lowering;
use crate::args::Activations;

impl Lowering<'_> {
    pub(super) fn feed_forward(&mut self, op: &FeedForward, x: Activations) {
        let products = self.project("feed-forward in", x, &[&op.gate, &op.up]);
        let inner = self.activations(self.rows, &[&op.down]);
        self.activate(inner, self.rows, products, op.gate.rows, true);
        self.finish_block("feed-forward out", &op.down, inner);
    }
}
