//! Reading the residual for a block, and adding the block's result back.

use varve_device::{HyperConnection, Matrix, PostStep, PreNorm};

use super::{Context, depth_input, row};
use crate::kernels::math::{add_gated, add_scaled, apply_silu, rms_norm, sigmoid};

/// Fills `x` with the input of a block or of a head. For a block's `post_step` it also fills `weights`, with the
/// factor on the block's result for each row and stream, since a hyper-connection derives both from the same norm.
pub(crate) fn pre_norm(
    context: &mut Context,
    op: &PreNorm,
    post_step: Option<&PostStep>,
    residual: &[f32],
    x: &mut [f32],
    weights: &mut [f32],
) {
    match op {
        PreNorm::Rms(weight) => {
            let Context { ref pool, hidden, epsilon, .. } = *context;
            pool.for_each_chunk(x, hidden, |index, x| {
                x.copy_from_slice(row(residual, index, hidden));
                rms_norm(x, hidden, weight, epsilon);
            });
        }
        PreNorm::Hyper(op) => {
            hyper_connection(context, op, post_step.and_then(PostStep::inject), residual, x, weights)
        }
        PreNorm::Depth(inputs) => depth_input(context, &inputs[0], residual, x),
    }
    if let Some(scale) = post_step.and_then(PostStep::scale) {
        weights.fill(scale);
    }
}

fn hyper_connection(
    context: &mut Context,
    op: &HyperConnection,
    inject: Option<&Matrix>,
    residual: &[f32],
    x: &mut [f32],
    weights: &mut [f32],
) {
    let Context { ref pool, hidden, streams, epsilon, ref mut runner, ref mut arena, .. } = *context;
    let width = streams * hidden;
    let share = 1.0 / streams as f32;
    let [normed, low, gates] = arena.take([residual.len(), x.len() / hidden * op.down.rows, residual.len()]);
    pool.for_each_chunk(normed, width, |index, normed| {
        normed.copy_from_slice(row(residual, index, width));
        rms_norm(normed, hidden, &op.norm, epsilon);
    });

    let injection = inject.map(|inject| (inject.view(), &mut *weights));
    runner.multiplier.project(normed, [(op.down.view(), &mut *low)].into_iter().chain(injection));
    if inject.is_some() {
        weights.iter_mut().for_each(|weight| *weight = 2.0 * sigmoid(*weight * share));
    }
    pool.for_each_chunk(low, op.down.rows, |_, low| apply_silu(low, share));
    runner.multiplier.project(low, [(op.up.view(), &mut *gates)]);

    pool.for_each_chunk(x, hidden, |index, x| {
        x.fill(0.0);
        for stream in index * streams..(index + 1) * streams {
            add_gated(x, share, row(gates, stream, hidden), row(normed, stream, hidden));
        }
    });
}

/// `R[c] += w[c] · y`.
pub(crate) fn add_block(context: &Context, residual: &mut [f32], weights: &[f32], y: &[f32]) {
    let Context { ref pool, hidden, streams, .. } = *context;
    pool.for_each_chunk(residual, streams * hidden, |index, residual| {
        for (stream, &weight) in residual.chunks_exact_mut(hidden).zip(row(weights, index, streams)) {
            add_scaled(stream, weight, row(y, index, hidden));
        }
    });
}
