//! Seeded random weights in any format, for tests and benchmarks.

use half::{bf16, f16};

use crate::{Format, GROUP_VALUES, decode, unpack_group};

/// SplitMix64.
struct Generator(u64);

impl Generator {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        z ^ z >> 31
    }

    /// Uniform in -1..1.
    fn centred(&mut self) -> f32 {
        (self.next() >> 40) as f32 / (1 << 23) as f32 - 1.0
    }

    /// Bell-shaped, with mean 0 and variance 1.
    fn bell(&mut self) -> f32 {
        self.centred() + self.centred() + self.centred()
    }

    fn bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        for chunk in bytes.chunks_mut(8) {
            chunk.copy_from_slice(&self.next().to_le_bytes()[..chunk.len()]);
        }
        bytes
    }
}

/// `values` floats with a mean of about 0 and a standard deviation of about `scale`.
pub fn random_values(values: usize, seed: u64, scale: f32) -> Vec<f32> {
    let mut generator = Generator(seed);
    (0..values).map(|_| generator.bell() * scale).collect()
}

/// `values` finite weights in `format`, with a mean of about 0 and a standard deviation of about `scale`.
/// Every code and sub-scale of the format occurs.
///
/// # Panics
/// If `values` is not a whole number of blocks.
pub fn random_blocks(format: Format, values: usize, seed: u64, scale: f32) -> Vec<u8> {
    let floats = || random_values(values, seed, scale).into_iter();
    match format {
        Format::F32 => floats().flat_map(f32::to_le_bytes).collect(),
        Format::F16 => floats().flat_map(|x| f16::from_f32(x).to_le_bytes()).collect(),
        Format::Bf16 => floats().flat_map(|x| bf16::from_f32(x).to_le_bytes()).collect(),
        Format::F8E4m3 => floats().map(e4m3_near).collect(),
        _ => random_quantized(format, values, seed, scale),
    }
}

fn e4m3_near(value: f32) -> u8 {
    let half = f16::from_f32(value.abs().min(448.0) / 256.0).to_bits();
    ((half + 64) >> 7) as u8 | u8::from(value < 0.0) << 7
}

fn random_quantized(format: Format, values: usize, seed: u64, scale: f32) -> Vec<u8> {
    let size = format.row_bytes(values).expect("random weights come in whole blocks");
    let (spread, centring) = calibrate(format);
    let mut generator = Generator(seed);
    let mut bytes = generator.bytes(size);
    for block in bytes.chunks_exact_mut(format.block_bytes()) {
        // Scales of both signs cancel the bias of codes that are not symmetric.
        let jitter = generator.centred();
        let d = scale / spread * (0.75 + 0.5 * jitter.abs()).copysign(jitter);
        set_scales(format, block, d, d * centring);
    }
    bytes
}

/// For random codes and a stored scale of 1: the weights' root mean square, given the stored scale of the
/// minima that centres them, which is returned too.
fn calibrate(format: Format) -> (f32, f32) {
    const VALUES: usize = 4096;
    let mut bytes = Generator(0).bytes(VALUES / format.block_values() * format.block_bytes());
    let set_all = |bytes: &mut [u8], dmin| {
        bytes.chunks_exact_mut(format.block_bytes()).for_each(|block| set_scales(format, block, 1.0, dmin));
    };
    set_all(&mut bytes, 1.0);
    let mut codes = 0.0;
    let mut minima = 0.0;
    for group in (0..VALUES / GROUP_VALUES).map(|index| unpack_group(format, &bytes, index)) {
        codes +=
            (group.scales[0] * group.codes[..16].iter().map(|&code| i32::from(code)).sum::<i32>()) as f32;
        minima += 16.0 * group.dmin * group.mins[0] as f32;
    }
    let centring = if format.has_minima() { -codes / minima } else { 0.0 };
    set_all(&mut bytes, centring);
    let mut weights = [0.0; VALUES];
    decode(format, &bytes, &mut weights);
    ((weights.iter().map(|w| w * w).sum::<f32>() / VALUES as f32).sqrt(), centring)
}

/// Overwrites a block's float scales.
fn set_scales(format: Format, block: &mut [u8], d: f32, dmin: f32) {
    let at = match format {
        Format::Mxfp4 => {
            block[0] = (d.abs().log2().round() + 128.0).clamp(0.0, 250.0) as u8;
            return;
        }
        Format::Nvfp4 => {
            for (byte, factor) in block.iter_mut().zip([2.0, 1.4, 2.6, 0.9]) {
                *byte = e4m3_near(factor * d.abs());
            }
            return;
        }
        Format::Iq1M => {
            let bits = f16::from_f32(d).to_bits();
            for j in 0..4 {
                block[49 + 2 * j] = block[49 + 2 * j] & 15 | ((bits >> (4 * j)) as u8) << 4;
            }
            return;
        }
        Format::Q2K => 80,
        Format::Q3K => 108,
        Format::Q6K => 208,
        _ => 0,
    };
    block[at..at + 2].copy_from_slice(&f16::from_f32(d).to_le_bytes());
    if format.has_minima() {
        block[at + 2..at + 4].copy_from_slice(&f16::from_f32(dmin).to_le_bytes());
    }
}
