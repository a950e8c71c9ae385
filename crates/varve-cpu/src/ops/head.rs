//! From the final residual to logits or candidates.

use varve_device::{Candidates, Head, LogitsRequest, LogitsResult, LogitsSelection};
use varve_quant::exact::soft_cap;

use super::{Context, pre_norm, row};

/// The most rows whose whole logits are in memory at once.
const BATCH: usize = 64;

/// Returns one result for each request.
pub(crate) fn head(
    context: &mut Context,
    op: &Head,
    requests: &[LogitsRequest],
    residual: &[f32],
) -> Vec<LogitsResult> {
    let width = context.streams * context.hidden;
    let vocabulary = op.output.rows;
    let capped = |logit| op.soft_cap.map_or(logit, |cap| soft_cap(logit, cap));
    let mut results = vec![LogitsResult::Logits(Vec::new()); requests.len()];
    for (requests, results) in requests.chunks(BATCH).zip(results.chunks_mut(BATCH)) {
        let chosen: Vec<&[f32]> =
            requests.iter().map(|logits_request| row(residual, logits_request.row, width)).collect();
        let mut x = vec![0.0; requests.len() * context.hidden];
        pre_norm(context, &op.norm, None, &chosen.concat(), &mut x, &mut []);

        let [logits] = context.arena.take([requests.len() * vocabulary]);
        context.runner.multiplier.project(&x, [(op.output.view(), &mut *logits)]);
        context.pool.for_each_chunk(results, 1, |index, result| {
            let logits: Vec<f32> =
                row(logits, index, vocabulary).iter().map(|logit| capped(op.scale * logit)).collect();
            result[0] = match &requests[index].selection {
                LogitsSelection::Logits => LogitsResult::Logits(logits),
                LogitsSelection::Candidates { count, adjustments, allowed } => LogitsResult::Candidates(
                    Candidates::pick(&logits, *count, adjustments, allowed.as_deref()),
                ),
            };
        });
    }
    results
}
