//! The specification of an expert's arithmetic.
//!
//! Every back end reproduces these functions bit for bit, so that the place where an expert is computed
//! never changes a result. Each operation here is one IEEE operation, rounded to nearest even, with
//! subnormals kept; a product is fused with a sum only where `mul_add` says so. Only the payload and the
//! sign of a NaN are left open.

use crate::{Format, GROUP_VALUES, Group, MatrixView, decode, unpack_group};

/// Partial sums in a product with float weights.
pub const FLOAT_LANES: usize = 32;

/// 32 activations in 8 bits: value `i` is about `dx · q[i]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QuantizedGroup {
    /// In -127..=127.
    pub q: [i8; GROUP_VALUES],
    /// Not finite if any of the activations is not.
    pub dx: f32,
}

impl QuantizedGroup {
    /// Quantizes to `dx = amax / 127` and `q = round_even(x · (127 / amax))`. Every `q` is zero unless
    /// `0 < 127 / amax < ∞`: when `amax` is zero, tiny, infinite or NaN.
    #[inline(always)]
    pub fn new(x: &[f32; GROUP_VALUES]) -> QuantizedGroup {
        // Compared as integers, a NaN is the greatest magnitude, where a float maximum would drop it.
        let amax = f32::from_bits(x.iter().fold(0, |max, x| x.abs().to_bits().max(max)));
        let inverse = 127.0 / amax;
        let mut q = [0; GROUP_VALUES];
        if inverse > 0.0 && inverse < f32::INFINITY {
            for (q, x) in q.iter_mut().zip(x) {
                *q = round_to_integer(x * inverse) as i8;
            }
        }
        QuantizedGroup { q, dx: amax / 127.0 }
    }
}

/// The nearest integer, ties to even, for magnitudes below 2²². Unlike a cast, this vectorizes.
#[inline(always)]
fn round_to_integer(x: f32) -> i32 {
    const UNIT_SPACING: f32 = (3 << 22) as f32;
    ((x + UNIT_SPACING).to_bits() as i32).wrapping_sub(UNIT_SPACING.to_bits() as i32)
}

/// Adds the product of one group of weights and one of activations to `acc`.
///
/// The integer sums are exact, so their order is free. Only the chain through `acc` is serial. They are below 2²⁴, and
/// so are exact as floats, except in `NVFP4`. There each half's sum is exact as a float, and an `fma` of the two rounds
/// as the conversion here does.
#[inline]
pub fn accumulate(format: Format, w: &Group, x: &QuantizedGroup, acc: f32) -> f32 {
    let mut codes = 0;
    let mut minima = 0;
    for i in 0..GROUP_VALUES {
        codes += i64::from(w.scales[i / 16]) * i64::from(w.codes[i]) * i64::from(x.q[i]);
        minima += w.mins[i / 16] * i32::from(x.q[i]);
    }
    let acc = (codes as f32).mul_add(w.d * x.dx, acc);
    if format.has_minima() { (minima as f32).mul_add(w.dmin * x.dx, acc) } else { acc }
}

/// A row of quantized weights times quantized activations: their groups accumulated in order, from zero.
pub fn dot_quantized(format: Format, row: &[u8], x: &[QuantizedGroup]) -> f32 {
    x.iter()
        .enumerate()
        .fold(0.0, |acc, (index, x)| accumulate(format, &unpack_group(format, row, index), x, acc))
}

/// A row of float weights times activations, of any length.
///
/// Lane `l` sums elements `l`, `l + 32`, … in order; then lanes 16, 8, 4, 2 and 1 apart are added.
pub fn dot_float(format: Format, row: &[u8], x: &[f32]) -> f32 {
    let mut lanes = [0.0; FLOAT_LANES];
    let mut weights = [0.0; FLOAT_LANES];
    for (stored, x) in row.chunks(FLOAT_LANES * format.block_bytes()).zip(x.chunks(FLOAT_LANES)) {
        decode(format, stored, &mut weights[..x.len()]);
        for (l, x) in x.iter().enumerate() {
            lanes[l] = weights[l].mul_add(*x, lanes[l]);
        }
    }
    sum_lanes(lanes)
}

/// The last step of [`dot_float`]: lane 0 of a butterfly of additions.
#[inline(always)]
pub fn sum_lanes(mut lanes: [f32; FLOAT_LANES]) -> f32 {
    for distance in [16, 8, 4, 2, 1] {
        for l in 0..distance {
            lanes[l] += lanes[l + distance];
        }
    }
    lanes[0]
}

/// `scale · (matrix · x) + bias`, for a matrix in any format.
pub fn multiply(matrix: MatrixView, x: &[f32]) -> Vec<f32> {
    assert_eq!(x.len(), matrix.columns, "the length of the activations");
    let quantized: Vec<_> = x.as_chunks().0.iter().map(QuantizedGroup::new).collect();
    let dot = |row| match matrix.format.is_float() {
        true => dot_float(matrix.format, matrix.row(row), x),
        false => dot_quantized(matrix.format, matrix.row(row), &quantized),
    };
    (0..matrix.rows).map(|row| scale_and_shift(matrix, row, dot(row))).collect()
}

/// The last step of [`multiply`]. Without a scale or a bias it changes no bit, since adding −0 changes none.
#[inline(always)]
pub fn scale_and_shift(matrix: MatrixView, row: usize, sum: f32) -> f32 {
    sum.mul_add(matrix.scale, matrix.bias.get(row).copied().unwrap_or(-0.0))
}

/// eˣ within 3e-7 of its value, with `x` clamped to -87..=88. A NaN stays one.
#[inline(always)]
pub fn exp_poly(x: f32) -> f32 {
    // ln 2 = 355/512 - 2.1219444e-4; the first part has so few bits that its product with n is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_EXCESS: f32 = 2.121_944_4e-4;
    let x = x.clamp(-87.0, 88.0);
    let n = round_to_integer(x * std::f32::consts::LOG2_E);
    let r = (n as f32).mul_add(-LN_2_HIGH, x);
    let r = (n as f32).mul_add(LN_2_EXCESS, r);
    let mut p: f32 = 1.0 / 720.0;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        p = p.mul_add(r, coefficient);
    }
    p * f32::from_bits((n.wrapping_add(127) << 23) as u32)
}

/// `x · σ(x)`.
#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp_poly(-x))
}

/// The hyperbolic tangent, within 3e-7.
#[inline(always)]
pub fn tanh_poly(x: f32) -> f32 {
    1.0 - 2.0 / (1.0 + exp_poly(x + x))
}

/// `cap · tanh(x / cap)`.
#[inline(always)]
pub fn soft_cap(x: f32, cap: f32) -> f32 {
    cap * tanh_poly(x / cap)
}

/// The gated linear unit that joins an expert's gate and up products.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Glu {
    /// SwiGLU: `silu(gate) · up`.
    #[default]
    Silu,
    /// That of gpt-oss: `g · σ(1.702 g) · (u + 1)`, with `g = min(gate, limit)` and `u` being `up` clamped to `±limit`.
    Clamped {
        /// Above 0.
        limit: f32,
    },
    /// That of Inkling 2: `soft_cap(gate) · σ(gate) · soft_cap(up)`.
    SoftCapped {
        /// The gate's cap, above 0.
        gate: f32,
        /// The cap of `up`, above 0.
        up: f32,
    },
}

impl Glu {
    /// One value of the down projection's input. A NaN stays one.
    #[inline(always)]
    pub fn apply(self, gate: f32, up: f32) -> f32 {
        match self {
            Glu::Silu => silu(gate) * up,
            Glu::Clamped { limit } => {
                let at_most = |value: f32| if value > limit { limit } else { value };
                let gate = at_most(gate);
                let up = if up < -limit { -limit } else { at_most(up) };
                gate / (1.0 + exp_poly(-1.702 * gate)) * (up + 1.0)
            }
            Glu::SoftCapped { gate: gate_cap, up: up_cap } => {
                soft_cap(gate, gate_cap) / (1.0 + exp_poly(-gate)) * soft_cap(up, up_cap)
            }
        }
    }
}

/// An expert's unweighted output, `down · glu(gate · x, up · x)`. The three formats are independent.
pub fn expert([gate, up, down]: [MatrixView; 3], glu: Glu, x: &[f32]) -> Vec<f32> {
    let hidden: Vec<_> =
        multiply(gate, x).iter().zip(multiply(up, x)).map(|(&g, u)| glu.apply(g, u)).collect();
    multiply(down, &hidden)
}
