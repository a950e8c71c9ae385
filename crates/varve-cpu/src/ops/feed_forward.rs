//! The dense feed-forward block, which is one expert that every row uses.

use varve_device::FeedForward;

use super::{Context, view};
use crate::{ExpertJob, ExpertUse};

pub(crate) fn feed_forward(context: &mut Context, op: &FeedForward, x: &[f32], y: &mut [f32]) {
    let uses: Vec<_> =
        (0..(x.len() / context.hidden) as u32).map(|row| ExpertUse { row, out: row }).collect();
    let job = ExpertJob { gate: view(&op.gate), up: view(&op.up), down: view(&op.down), uses: &uses };
    context.runner.run(&[job], x, y);
}
