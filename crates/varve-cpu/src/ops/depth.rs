//! Attention over depth: reading a block's inputs from the streams, and adding its convolved result back.

use varve_device::{ConvolvedAdd, DepthInput, Message, Step, StreamMix};

use super::convolution::Convolution;
use super::{Context, row};
use crate::kernels::math::{add_scaled, blend_message, dot, rms_norm, softmax, unit_rms};

/// Fills `x` with one input of a block or of the head.
pub(crate) fn depth_input(context: &mut Context, op: &DepthInput, residual: &[f32], x: &mut [f32]) {
    let Context { ref pool, hidden, streams, epsilon, .. } = *context;
    pool.for_each_chunk(x, hidden, |index, x| {
        let residual = row(residual, index, streams * hidden);
        match &op.mix {
            Some(op) => mix(op, residual, epsilon, x),
            None => x.copy_from_slice(&residual[..hidden]),
        }
    });
    if let Some(message) = &op.message {
        add_message(context, message, residual, x);
    }
    context.pool.for_each_chunk(x, hidden, |_, x| rms_norm(x, hidden, &op.norm, epsilon));
}

/// `residual` is one row's.
fn mix(op: &StreamMix, residual: &[f32], epsilon: f32, out: &mut [f32]) {
    let hidden = out.len();
    let mut normed: Vec<f32> =
        op.streams.iter().flat_map(|&stream| row(residual, stream, hidden)).copied().collect();
    normed.chunks_exact_mut(hidden).for_each(|stream| unit_rms(stream, epsilon));
    let mut weights: Vec<f32> = normed.chunks_exact(hidden).map(|stream| dot(stream, &op.query)).collect();
    softmax(&mut weights, 1.0 / (hidden as f32).sqrt(), None);
    out.fill(0.0);
    for (stream, weight) in normed.chunks_exact(hidden).zip(weights) {
        add_scaled(out, weight, stream);
    }
}

fn add_message(context: &mut Context, op: &Message, residual: &[f32], x: &mut [f32]) {
    let Context { ref pool, hidden, streams, epsilon, ref mut runner, ref mut arena, .. } = *context;
    let values = x.len();
    let [messages, joined, low, gains, forgets] =
        arena.take([values, 2 * values, values / hidden * op.down.rows, values, values]);
    pool.for_each_chunk(messages, hidden, |index, message| {
        mix(&op.mix, row(residual, index, streams * hidden), epsilon, message);
    });
    pool.for_each_chunk(joined, hidden, |half, normed| {
        normed.copy_from_slice(row(if half % 2 == 0 { x } else { messages }, half / 2, hidden));
        unit_rms(normed, epsilon);
    });
    runner.multiplier.project(joined, [(op.down.view(), &mut *low)]);
    runner.multiplier.project(low, [(op.gain.view(), &mut *gains), (op.forget.view(), &mut *forgets)]);
    pool.for_each_chunk(x, hidden, |index, x| {
        let [message, gain, forget] = [&*messages, &*gains, &*forgets].map(|rows| row(rows, index, hidden));
        blend_message(x, message, gain, forget);
    });
}

/// The post-step. `convolution` has the block's earlier results.
pub(crate) fn add_convolved(
    context: &mut Context,
    op: &ConvolvedAdd,
    convolution: &mut Convolution,
    step: &Step,
    y: &[f32],
    residual: &mut [f32],
) {
    let Context { ref pool, hidden, streams, ref mut arena, .. } = *context;
    let [convolved] = arena.take([y.len()]);
    convolution.run_short(pool, &op.convolution, step, y, &[], convolved);
    pool.for_each_chunk(residual, streams * hidden, |index, residual| {
        if let Some(stream) = op.save_to {
            residual.copy_within(..hidden, stream * hidden);
            residual[..hidden].fill(0.0);
        }
        add_scaled(&mut residual[..hidden], 1.0, row(convolved, index, hidden));
    });
}
