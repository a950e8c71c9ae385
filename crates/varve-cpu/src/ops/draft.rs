//! The input of the draft head.

use varve_device::{DeviceError, DraftHead, PreNorm, Program, Step};

use super::history::History;
use super::{Context, pre_norm, row, row_mut};
use crate::arena::StateMemory;
use crate::kernels::math::rms_norm;

/// The final residuals of each sequence's last two windows of tokens.
pub(crate) struct Residuals {
    history: History,
    width: usize,
    window: usize,
}

impl Residuals {
    pub fn new(program: &Program, memory: &mut StateMemory) -> Result<Self, DeviceError> {
        let width = program.residual_width();
        let window = memory.spec.window;
        Ok(Residuals { history: History::new(width, window, memory)?, width, window })
    }

    /// Saves the model's residuals of the last `window` rows of each run.
    pub fn keep(&mut self, step: &Step, residual: &[f32]) {
        for (run, rows) in step.spans() {
            for (token, index) in (run.start..run.start + run.rows).zip(rows).rev().take(self.window) {
                self.history.at_mut(run.slot, token).copy_from_slice(row(residual, index, self.width));
            }
        }
    }

    /// If a run's last row has a logits request, saves the draft head's residual of that row for the token after it.
    pub fn keep_drafted(&mut self, step: &Step, residual: &[f32]) {
        for (run, rows) in step.spans() {
            if step.logits_requests.iter().any(|request| request.row == rows.end - 1) {
                let last = row(residual, rows.end - 1, self.width);
                self.history.at_mut(run.slot, run.start + run.rows).copy_from_slice(last);
            }
        }
    }

    /// Fills `residual` with the saved residual of each of the step's rows.
    pub fn load(&self, step: &Step, residual: &mut [f32]) {
        for (run, rows) in step.spans() {
            for (token, index) in (run.start..).zip(rows) {
                row_mut(residual, index, self.width).copy_from_slice(self.history.at(run.slot, token));
            }
        }
    }
}

/// Applies `head_norm` to the residual in place, if the draft head takes its input after that norm.
pub(crate) fn norm_for_draft_head(
    context: &mut Context,
    op: &DraftHead,
    head_norm: &PreNorm,
    residual: &mut [f32],
) {
    if op.starts_normed {
        let unnormed = residual.to_vec();
        pre_norm(context, head_norm, None, &unnormed, residual, &mut []);
    }
}

/// Turns the model's residual into the draft head's, given each row's next embedding.
pub(crate) fn merge(context: &mut Context, op: &DraftHead, embeddings: &[f32], residual: &mut [f32]) {
    let Context { ref pool, hidden, streams, epsilon, ref mut runner, ref mut arena, .. } = *context;
    let [joined] = arena.take([2 * residual.len()]);
    // A chunk is one stream of one row.
    pool.for_each_chunk(joined, 2 * hidden, |chunk, joined| {
        let (embedding, stream) = joined.split_at_mut(hidden);
        embedding.copy_from_slice(row(embeddings, chunk / streams, hidden));
        rms_norm(embedding, hidden, &op.embedding_norm, epsilon);
        stream.copy_from_slice(row(residual, chunk, hidden));
        rms_norm(stream, hidden, row(&op.residual_norm, chunk % streams, hidden), epsilon);
    });
    runner.multiplier.project(joined, [(op.merge.view(), residual)]);
}
