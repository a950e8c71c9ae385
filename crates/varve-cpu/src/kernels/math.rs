//! Loops over `f32` that the compiler vectorizes. Sums have a fixed order, whatever the instruction set.

use std::ops::Range;

use varve_quant::MatrixView;
use varve_quant::exact::{FLOAT_LANES, Glu, exp_poly, scale_and_shift, silu, sum_lanes, tanh_poly};

use super::Isa;

/// Defines functions that are compiled for every instruction set and run with the best.
macro_rules! vectorized {
    ($($(#[$doc:meta])* $visibility:vis fn $name:ident($($arguments:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        $(#[$doc])*
        $visibility fn $name($($arguments)*) $(-> $result)? {
            $crate::Isa::best().vectorize(#[inline(always)] move || $body)
        }
    )*};
}
pub(crate) use vectorized;

/// The logistic function.
#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp_poly(-x))
}

/// Folds `values` into lanes, so that the loop has no serial dependence.
#[inline(always)]
fn fold_lanes(values: &[f32], start: f32, step: impl Fn(f32, f32) -> f32) -> [f32; FLOAT_LANES] {
    let mut lanes = [start; FLOAT_LANES];
    let (whole, tail) = values.as_chunks::<FLOAT_LANES>();
    for chunk in whole {
        for (lane, &value) in lanes.iter_mut().zip(chunk) {
            *lane = step(*lane, value);
        }
    }
    for (lane, &value) in lanes.iter_mut().zip(tail) {
        *lane = step(*lane, value);
    }
    lanes
}

#[inline(always)]
fn sum_of_squares(x: &[f32]) -> f32 {
    sum_lanes(fold_lanes(x, 0.0, |sum, x| x.mul_add(x, sum)))
}

#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0; FLOAT_LANES];
    for (a, b) in a.chunks(FLOAT_LANES).zip(b.chunks(FLOAT_LANES)) {
        for ((lane, a), b) in lanes.iter_mut().zip(a).zip(b) {
            *lane += a * b;
        }
    }
    sum_lanes(lanes)
}

/// `1 / sqrt(mean_square + ε)`; NaN after an overflow, which would otherwise turn the vector into zeros.
#[inline(always)]
fn inverse_root(mean_square: f32, epsilon: f32) -> f32 {
    if mean_square.is_finite() { 1.0 / (mean_square + epsilon).sqrt() } else { f32::NAN }
}

/// `gate = glu(gate, up)`.
pub(crate) fn apply_glu(isa: Isa, glu: Glu, gate: &mut [super::PanelSums], up: &[super::PanelSums]) {
    #[inline(always)]
    fn apply(glu: Glu, gate: &mut [super::PanelSums], up: &[super::PanelSums]) {
        for (gate, up) in gate.iter_mut().zip(up) {
            for (gate, up) in gate.0.iter_mut().zip(up.0) {
                *gate = glu.apply(*gate, up);
            }
        }
    }
    // Each kind gets a loop of its own, without a branch.
    isa.vectorize(
        #[inline(always)]
        || match glu {
            Glu::Silu => apply(Glu::Silu, gate, up),
            Glu::Clamped { limit } => apply(Glu::Clamped { limit }, gate, up),
            capped @ Glu::SoftCapped { .. } => apply(capped, gate, up),
        },
    );
}

/// Applies the scale and the bias of `matrix` to the sums of its `rows`, which are `[row of activations][panel]`.
pub(crate) fn apply_affine(isa: Isa, matrix: MatrixView, rows: Range<usize>, sums: &mut [super::PanelSums]) {
    isa.vectorize(
        #[inline(always)]
        || {
            for panels in sums.chunks_mut(rows.len().div_ceil(super::PANEL_ROWS)) {
                for (panel, first) in panels.iter_mut().zip(rows.clone().step_by(super::PANEL_ROWS)) {
                    for (offset, sum) in panel.0.iter_mut().enumerate() {
                        *sum = scale_and_shift(matrix, first + offset, *sum);
                    }
                }
            }
        },
    );
}

vectorized! {
    /// Normalizes each `width` values of `x` to a root mean square of 1 and multiplies by `weight`.
    pub(crate) fn rms_norm(x: &mut [f32], width: usize, weight: &[f32], epsilon: f32) {
        for (x, weight) in x.chunks_exact_mut(width).zip(weight.chunks_exact(width)) {
            let factor = inverse_root(sum_of_squares(x) / width as f32, epsilon);
            for (x, weight) in x.iter_mut().zip(weight) {
                *x = *x * factor * weight;
            }
        }
    }

    /// Normalizes `x` to a root mean square of 1.
    pub(crate) fn unit_rms(x: &mut [f32], epsilon: f32) {
        let factor = inverse_root(sum_of_squares(x) / x.len() as f32, epsilon);
        x.iter_mut().for_each(|x| *x *= factor);
    }

    /// Multiplies `x` by any `scale`, shortens it to a Euclidean length of `limit` at most, and multiplies by `factor`.
    pub(crate) fn clip(x: &mut [f32], scale: Option<&[f32]>, limit: f32, factor: f32) {
        x.iter_mut().zip(scale.unwrap_or_default()).for_each(|(x, scale)| *x *= scale);
        let factor = factor * (limit / (sum_of_squares(x).sqrt() + 1e-6)).min(1.0);
        x.iter_mut().for_each(|x| *x *= factor);
    }

    /// `x = (1 − tanh(forget)) ⊙ x + tanh(gain) ⊙ message`.
    pub(crate) fn blend_message(x: &mut [f32], message: &[f32], gain: &[f32], forget: &[f32]) {
        for (((x, message), &gain), &forget) in x.iter_mut().zip(message).zip(gain).zip(forget) {
            *x = tanh_poly(gain).mul_add(*message, (1.0 - tanh_poly(forget)) * *x);
        }
    }

    /// Scales the `scores`, and adds `state · table[d]` to the one that is `d` places before the last.
    pub(crate) fn scale_and_bias(scores: &mut [f32], scale: f32, state: &[f32], table: &[f32]) {
        scores.iter_mut().for_each(|score| *score *= scale);
        for (score, weights) in scores.iter_mut().rev().zip(table.chunks_exact(state.len())) {
            *score += dot(state, weights);
        }
    }

    /// `out = (x − mean(x)) / sqrt(variance(x) + ε) ⊙ weight + bias`.
    pub(crate) fn layer_norm(out: &mut [f32], x: &[f32], weight: &[f32], bias: &[f32], epsilon: f32) {
        let mean = sum_lanes(fold_lanes(x, 0.0, |sum, x| sum + x)) / x.len() as f32;
        let squares = sum_lanes(fold_lanes(x, 0.0, |sum, x| (x - mean).mul_add(x - mean, sum)));
        let factor = inverse_root(squares / x.len() as f32, epsilon);
        for (((out, x), weight), bias) in out.iter_mut().zip(x).zip(weight).zip(bias) {
            *out = ((x - mean) * factor).mul_add(*weight, *bias);
        }
    }

    /// `x = x Φ(x)`. The tail of Φ is formula 26.2.17 of Abramowitz and Stegun, which is good to 1e-7.
    pub(crate) fn gelu(x: &mut [f32]) {
        const SERIES: [f32; 5] = [1.330_274_4, -1.821_256, 1.781_477_9, -0.356_563_78, 0.319_381_54];
        for x in x {
            let t = 1.0 / x.abs().mul_add(0.231_641_9, 1.0);
            let series = SERIES.iter().fold(0.0, |sum, term| (sum + term) * t);
            let tail = 0.398_942_3 * exp_poly(-0.5 * *x * *x) * series;
            *x *= if *x < 0.0 { tail } else { 1.0 - tail };
        }
    }

    /// `x = x (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2`, which is a logistic function of twice that argument.
    pub(crate) fn gelu_tanh(x: &mut [f32]) {
        for x in x {
            *x *= sigmoid(*x * (0.071_354_82 * *x).mul_add(*x, 1.595_769));
        }
    }

    /// Scales `x` to the given Euclidean length.
    pub(crate) fn l2_normalize(x: &mut [f32], length: f32, epsilon: f32) {
        let factor = length * inverse_root(sum_of_squares(x), epsilon);
        for x in x {
            *x *= factor;
        }
    }

    /// `sum += factor · x`, rounded once.
    pub(crate) fn add_scaled(sum: &mut [f32], factor: f32, x: &[f32]) {
        for (sum, x) in sum.iter_mut().zip(x) {
            *sum = factor.mul_add(*x, *sum);
        }
    }

    /// `sum += a ⊙ b`, rounded once.
    pub(crate) fn add_product(sum: &mut [f32], a: &[f32], b: &[f32]) {
        for ((sum, a), b) in sum.iter_mut().zip(a).zip(b) {
            *sum = a.mul_add(*b, *sum);
        }
    }

    /// `x = silu(factor · x)`.
    pub(crate) fn apply_silu(x: &mut [f32], factor: f32) {
        for x in x {
            *x = silu(factor * *x);
        }
    }

    /// `sum += factor · σ(gate) ⊙ x`.
    pub(crate) fn add_gated(sum: &mut [f32], factor: f32, gate: &[f32], x: &[f32]) {
        for ((sum, &gate), x) in sum.iter_mut().zip(gate).zip(x) {
            *sum = (factor * sigmoid(gate)).mul_add(*x, *sum);
        }
    }

    /// `x = softmax(factor · x)`. A `sink` is one more score, whose weight is left out.
    pub(crate) fn softmax(x: &mut [f32], factor: f32, sink: Option<f32>) {
        let larger = |a: f32, b: f32| if b > a { b } else { a };
        let lanes = fold_lanes(x, f32::MIN, |max, x| larger(max, factor * x));
        let largest = lanes.into_iter().chain(sink).fold(f32::MIN, larger);
        // Weights below e⁻⁶⁰ count for nothing, and their products would be subnormal, which is slow.
        for x in x.iter_mut() {
            let exponent = factor * *x - largest;
            *x = if exponent < -60.0 { 0.0 } else { exp_poly(exponent) };
        }
        let sunk = sink.map_or(0.0, |sink| exp_poly(sink - largest));
        let inverse = 1.0 / (sum_lanes(fold_lanes(x, 0.0, |sum, x| sum + x)) + sunk);
        for x in x {
            *x *= inverse;
        }
    }
}
