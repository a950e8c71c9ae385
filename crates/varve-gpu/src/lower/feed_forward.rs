//! The dense feed-forward block.

use varve_device::{FeedForward, Glu};

use super::lowering::Lowering;
use crate::kernels::activations::Activations;

impl Lowering<'_> {
    pub fn feed_forward(&mut self, op: &FeedForward, x: Activations) {
        let gate_and_up = self.project("feed-forward in", x, &[&op.gate, &op.up]);
        let hidden = self.activations_for(self.rows, &[&op.down]);
        self.glu(Glu::Silu, hidden, self.rows, gate_and_up, op.gate.rows);
        self.finish_block("feed-forward out", &op.down, hidden);
    }
}
