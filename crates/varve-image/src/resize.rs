//! Bicubic resizing with the integer arithmetic of PyTorch, so that a model sees the bytes that it would see there.

use crate::Result;

/// Resizes RGB pixels from one width and height to another: first along the rows, then across them. `check` is called
/// for each row, and ends the work with its error.
pub fn bicubic(
    mut rgb: Vec<u8>,
    from: [usize; 2],
    to: [usize; 2],
    check: &dyn Fn() -> Result<()>,
) -> Result<Vec<u8>> {
    if from[0] != to[0] {
        let filter = Filter::new(from[0], to[0]);
        let mut out = Vec::with_capacity(3 * to[0] * from[1]);
        for line in rgb.chunks_exact(3 * from[0]) {
            check()?;
            filter.apply(line, &mut [0; 3], &mut out);
        }
        rgb = out;
    }
    if from[1] == to[1] {
        return Ok(rgb);
    }
    let mut out = Vec::with_capacity(3 * to[0] * to[1]);
    Filter::new(from[1], to[1]).apply(&rgb, &mut vec![0; 3 * to[0]], &mut out);
    Ok(out)
}

/// Resamples one axis.
struct Filter {
    /// For each output, its first input and the weights from there on.
    taps: Vec<(usize, Vec<i32>)>,
    /// The fractional bits of the fixed-point weights: as many as let the largest weight fit in an i16.
    precision: u32,
}

impl Filter {
    fn new(inputs: usize, outputs: usize) -> Self {
        let scale = inputs as f64 / outputs as f64;
        // In shrinking, the curve widens so that every input counts.
        let stretch = scale.max(1.0);
        let weigh = |output: usize| {
            let centre = scale * (output as f64 + 0.5);
            let first = (centre - 2.0 * stretch + 0.5) as usize;
            let end = ((centre + 2.0 * stretch + 0.5) as usize).min(inputs);
            let weights = (first..end).map(|input| cubic((input as f64 - centre + 0.5) / stretch));
            let total: f64 = weights.clone().sum();
            (first, weights.map(|weight| weight / total).collect())
        };
        let exact: Vec<(usize, Vec<f64>)> = (0..outputs).map(weigh).collect();
        let largest = exact.iter().flat_map(|(_, weights)| weights).copied().fold(0.0, f64::max);
        let fixed = |weight: f64, bits: u32| (weight * f64::from(1 << bits)).round() as i32;
        let precision = (1..22).find(|&bits| fixed(largest, bits + 1) >= 1 << 15).unwrap_or(22);
        let round = |weights: Vec<f64>| weights.into_iter().map(|weight| fixed(weight, precision)).collect();
        Filter {
            taps: exact.into_iter().map(|(first, weights)| (first, round(weights))).collect(),
            precision,
        }
    }

    /// Appends the resampled `inputs` to `out`. One input or output is `sums.len()` bytes: a pixel, or a whole row.
    #[inline(always)]
    fn apply(&self, inputs: &[u8], sums: &mut [i32], out: &mut Vec<u8>) {
        for (first, weights) in &self.taps {
            sums.fill(1 << (self.precision - 1));
            for (input, weight) in inputs[first * sums.len()..].chunks_exact(sums.len()).zip(weights) {
                sums.iter_mut().zip(input).for_each(|(sum, &byte)| *sum += weight * i32::from(byte));
            }
            out.extend(sums.iter().map(|sum| (sum >> self.precision).clamp(0, 255) as u8));
        }
    }
}

/// The curve of Catmull and Rom.
fn cubic(distance: f64) -> f64 {
    match distance.abs() {
        x if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        x if x < 2.0 => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
        _ => 0.0,
    }
}
