//! The dense feed-forward block, which is one expert that every row uses.

use varve_device::{FeedForward, Glu};

use super::Context;
use crate::{ExpertJob, ExpertUse};

pub(crate) fn feed_forward(context: &mut Context, op: &FeedForward, x: &[f32], y: &mut [f32]) {
    let uses: Vec<_> =
        (0..(x.len() / context.hidden) as u32).map(|row| ExpertUse { row, out: row }).collect();
    let job = ExpertJob {
        gate: op.gate.view(),
        up: op.up.view(),
        down: op.down.view(),
        glu: Glu::Silu,
        uses: &uses,
    };
    context.runner.run(&[job], x, y);
}
