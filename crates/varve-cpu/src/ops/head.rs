//! From the final residual to logits or candidates.

use varve_device::{Candidates, Head, Reading, Readout, Want};

use super::{Context, mix, row, view};

/// Readouts whose logits are held at once.
const BATCH: usize = 64;

/// One reading for each readout.
pub(crate) fn head(context: &mut Context, op: &Head, readouts: &[Readout], residual: &[f32]) -> Vec<Reading> {
    let (width, vocabulary) = (context.streams * context.hidden, op.output.rows);
    let mut readings = vec![Reading::Logits(Vec::new()); readouts.len()];
    for (readouts, readings) in readouts.chunks(BATCH).zip(readings.chunks_mut(BATCH)) {
        let chosen: Vec<&[f32]> = readouts.iter().map(|readout| row(residual, readout.row, width)).collect();
        let mut x = vec![0.0; readouts.len() * context.hidden];
        mix(context, &op.mix, &chosen.concat(), &mut x, &mut vec![0.0; readouts.len() * context.streams]);

        let [logits] = context.arena.take([readouts.len() * vocabulary]);
        context.runner.multiplier.project(&x, [(view(&op.output), &mut *logits)]);
        context.pool.for_each_chunk(readings, 1, |index, reading| {
            let logits: Vec<f32> =
                row(logits, index, vocabulary).iter().map(|logit| op.scale * logit).collect();
            reading[0] = match &readouts[index].want {
                Want::Logits => Reading::Logits(logits),
                Want::Candidates { count, adjustments, allowed } => {
                    Reading::Candidates(Candidates::pick(&logits, *count, adjustments, allowed.as_deref()))
                }
            };
        });
    }
    readings
}
