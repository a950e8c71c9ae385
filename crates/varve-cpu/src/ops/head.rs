//! From the final residual to logits or candidates.

use varve_device::{Candidates, Head, LogitsRequest, LogitsResult, LogitsSelection};

use super::{Context, pre_norm, row, view};

/// Readouts whose logits are held at once.
const BATCH: usize = 64;

/// One reading for each readout.
pub(crate) fn head(
    context: &mut Context,
    op: &Head,
    logits_requests: &[LogitsRequest],
    residual: &[f32],
) -> Vec<LogitsResult> {
    let (width, vocabulary) = (context.streams * context.hidden, op.output.rows);
    let mut logits_results = vec![LogitsResult::Logits(Vec::new()); logits_requests.len()];
    for (logits_requests, logits_results) in
        logits_requests.chunks(BATCH).zip(logits_results.chunks_mut(BATCH))
    {
        let chosen: Vec<&[f32]> =
            logits_requests.iter().map(|logits_request| row(residual, logits_request.row, width)).collect();
        let mut x = vec![0.0; logits_requests.len() * context.hidden];
        pre_norm(context, &op.norm, None, &chosen.concat(), &mut x, &mut []);

        let [logits] = context.arena.take([logits_requests.len() * vocabulary]);
        context.runner.multiplier.project(&x, [(view(&op.output), &mut *logits)]);
        context.pool.for_each_chunk(logits_results, 1, |index, reading| {
            let logits: Vec<f32> =
                row(logits, index, vocabulary).iter().map(|logit| op.scale * logit).collect();
            reading[0] = match &logits_requests[index].selection {
                LogitsSelection::Logits => LogitsResult::Logits(logits),
                LogitsSelection::Candidates { count, adjustments, allowed } => LogitsResult::Candidates(
                    Candidates::pick(&logits, *count, adjustments, allowed.as_deref()),
                ),
            };
        });
    }
    logits_results
}
