//! The dense feed-forward block, which is one expert that every row uses.

use varve_device::FeedForward;

use super::{Context, view};
use crate::{ExpertJob, ExpertUse};

pub(crate) fn feed_forward(context: &mut Context, op: &FeedForward, x: &[f32], y: &mut [f32]) {
    let uses: Vec<_> =
        (0..(x.len() / context.hidden) as u32).map(|row| ExpertUse { row, out: row }).collect();
    let [gate, up, down] = [&op.gate, &op.up, &op.down].map(view);
    context.runner.run(&[ExpertJob { gate, up, down, uses: &uses }], x, y);
}
