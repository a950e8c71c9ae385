//! Every block format seen the same way: as groups of 32 integer codes with their scales.
//!
//! Each unpacker's comment gives its block's fields in order, with their sizes in bytes.

use std::array::from_fn;

use half::f16;

use crate::Format;
use crate::codebooks::{IQ1_GRID, IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID, IQ3_S_GRID, IQ3_XXS_GRID};

/// Weights, or activations, that share one float scale.
pub const GROUP_VALUES: usize = 32;

/// The codes of `IQ4_NL` and `IQ4_XS`, by 4-bit index.
pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// The codes of `MXFP4` and `NVFP4`, by 4-bit index: the E2M1 values, doubled.
pub const MXFP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The `d` of every `NVFP4` group: the least E4M3 value, halved because the codes are doubled.
pub const NVFP4_UNIT: f32 = 1.0 / 1024.0;

/// 32 weights. With `h = i / 16`, weight `i` is `d · scales[h] · codes[i] + dmin · mins[h]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Group {
    /// Centred on zero, except in formats with minima, where they are unsigned.
    pub codes: [i8; GROUP_VALUES],
    /// The integer sub-scale of each 16 codes; 1 in formats that have none.
    pub scales: [i32; 2],
    /// The float scale of the codes.
    pub d: f32,
    /// The integer minimum of each 16 codes; 0 in formats that have none.
    pub mins: [i32; 2],
    /// The float scale of the minima, with the sign that lets them be added.
    pub dmin: f32,
}

impl Group {
    fn new(d: f32, scales: [i32; 2], codes: [i8; GROUP_VALUES]) -> Group {
        Group { codes, scales, d, mins: [0; 2], dmin: 0.0 }
    }

    fn with_minima(self, dmin: f32, mins: [i32; 2]) -> Group {
        Group { mins, dmin, ..self }
    }
}

/// Unpacks weights `32 · index ..` of a row of whole blocks.
///
/// # Panics
/// If `format` is a float format or `row` ends before that group's block does.
pub fn unpack_group(format: Format, row: &[u8], index: usize) -> Group {
    let unpack: fn(&[u8], usize) -> Group = match format {
        Format::Q2_0 => q2_0,
        Format::Q4_0 => q4_0,
        Format::Q4_1 => q4_1,
        Format::Q5_0 => q5_0,
        Format::Q5_1 => q5_1,
        Format::Q8_0 => q8_0,
        Format::Q2K => q2_k,
        Format::Q3K => q3_k,
        Format::Q4K => q4_k,
        Format::Q5K => q5_k,
        Format::Q6K => q6_k,
        Format::Iq1S => iq1_s,
        Format::Iq1M => iq1_m,
        Format::Iq2Xxs => iq2_xxs,
        Format::Iq2Xs => iq2_xs,
        Format::Iq2S => iq2_s,
        Format::Iq3Xxs => iq3_xxs,
        Format::Iq3S => iq3_s,
        Format::Iq4Nl => iq4_nl,
        Format::Iq4Xs => iq4_xs,
        Format::Mxfp4 => mxfp4,
        Format::Nvfp4 => nvfp4,
        Format::F32 | Format::F16 | Format::Bf16 | Format::F8E4m3 => panic!("{format} has no groups"),
    };
    let groups = format.block_values() / GROUP_VALUES;
    unpack(&row[index / groups * format.block_bytes()..][..format.block_bytes()], index % groups)
}

fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

fn f16_at(bytes: &[u8], at: usize) -> f32 {
    f16::from_bits(u16_at(bytes, at)).to_f32()
}

/// Field `index` of a little-endian array of `width`-bit fields; `width` divides 8.
fn field(bytes: &[u8], width: usize, index: usize) -> u8 {
    bytes[index * width / 8] >> (index * width % 8) & ((1 << width) - 1)
}

/// Code `i` of 16 bytes whose low nibbles are the first 16 codes and whose high nibbles are the rest.
fn nibble(bytes: &[u8], i: usize) -> u8 {
    bytes[i % 16] >> (i / 16 * 4) & 15
}

/// The sub-scale `2s + 1` of the IQ formats.
fn odd(s: impl Into<i32>) -> i32 {
    2 * s.into() + 1
}

/// d 2, codes 16.
fn q2_0(b: &[u8], g: usize) -> Group {
    Group::new(f16_at(b, 0), [1; 2], from_fn(|i| field(&b[2..], 2, 32 * g + i) as i8 - 1))
}

/// d 2, nibbles 16.
fn q4_0(b: &[u8], _: usize) -> Group {
    Group::new(f16_at(b, 0), [1; 2], from_fn(|i| nibble(&b[2..], i) as i8 - 8))
}

/// d 2, minimum 2, nibbles 16.
fn q4_1(b: &[u8], _: usize) -> Group {
    Group::new(f16_at(b, 0), [1; 2], from_fn(|i| nibble(&b[4..], i) as i8)).with_minima(f16_at(b, 2), [1; 2])
}

/// Code `i` of: fifth bits 4, nibbles 16.
fn five_bits(bytes: &[u8], i: usize) -> i8 {
    (nibble(&bytes[4..], i) | field(bytes, 1, i) << 4) as i8
}

/// d 2, fifth bits 4, nibbles 16.
fn q5_0(b: &[u8], _: usize) -> Group {
    Group::new(f16_at(b, 0), [1; 2], from_fn(|i| five_bits(&b[2..], i) - 16))
}

/// d 2, minimum 2, fifth bits 4, nibbles 16.
fn q5_1(b: &[u8], _: usize) -> Group {
    Group::new(f16_at(b, 0), [1; 2], from_fn(|i| five_bits(&b[4..], i))).with_minima(f16_at(b, 2), [1; 2])
}

/// d 2, codes 32.
fn q8_0(b: &[u8], _: usize) -> Group {
    Group::new(f16_at(b, 0), [1; 2], from_fn(|i| b[2 + i] as i8))
}

/// Two bits of code `i` of group `g`, from 64 bytes in which each run of 32 holds four groups.
fn two_bits(bytes: &[u8], g: usize, i: usize) -> u8 {
    bytes[g / 4 * 32 + i] >> (g % 4 * 2) & 3
}

/// Four bits of code `i` of group `g`, from 128 bytes in which each run of 32 holds two groups.
fn four_bits(bytes: &[u8], g: usize, i: usize) -> u8 {
    bytes[g / 2 * 32 + i] >> (g % 2 * 4) & 15
}

/// Sub-scale (low nibble) and minimum 16, codes 64, d 2, dmin 2.
fn q2_k(b: &[u8], g: usize) -> Group {
    let scales = from_fn(|h| i32::from(b[2 * g + h] & 15));
    Group::new(f16_at(b, 80), scales, from_fn(|i| two_bits(&b[16..], g, i) as i8))
        .with_minima(-f16_at(b, 82), from_fn(|h| i32::from(b[2 * g + h] >> 4)))
}

/// Third bits 32, low bits 64, sub-scales' low nibbles 8, their high bits 4, d 2.
fn q3_k(b: &[u8], g: usize) -> Group {
    let scale =
        |j: usize| i32::from(b[96 + j % 8] >> (j / 8 * 4) & 15 | (b[104 + j % 4] >> (j / 4 * 2) & 3) << 4);
    let codes = from_fn(|i| (two_bits(&b[32..], g, i) | (b[i] >> g & 1) << 2) as i8 - 4);
    Group::new(f16_at(b, 108), from_fn(|h| scale(2 * g + h) - 32), codes)
}

/// The start of `Q4_K` and `Q5_K`: d 2, dmin 2, 6-bit sub-scales and minima 12.
fn with_six_bit_scales(b: &[u8], g: usize, codes: [i8; GROUP_VALUES]) -> Group {
    let s = &b[4..16];
    let (scale, min) = match g {
        0..4 => (s[g] & 63, s[g + 4] & 63),
        _ => (s[g + 4] & 15 | s[g - 4] >> 6 << 4, s[g + 4] >> 4 | s[g] >> 6 << 4),
    };
    Group::new(f16_at(b, 0), [scale.into(); 2], codes).with_minima(-f16_at(b, 2), [min.into(); 2])
}

/// Scales 16, nibbles 128.
fn q4_k(b: &[u8], g: usize) -> Group {
    with_six_bit_scales(b, g, from_fn(|i| four_bits(&b[16..], g, i) as i8))
}

/// Scales 16, fifth bits 32, nibbles 128.
fn q5_k(b: &[u8], g: usize) -> Group {
    with_six_bit_scales(b, g, from_fn(|i| (four_bits(&b[48..], g, i) | (b[16 + i] >> g & 1) << 4) as i8))
}

/// Nibbles 128 (each run of 64 holds four groups), high bits 64, signed sub-scales 16, d 2.
fn q6_k(b: &[u8], g: usize) -> Group {
    let low = |i: usize| b[g / 4 * 64 + g % 2 * 32 + i] >> (g / 2 % 2 * 4) & 15;
    let codes = from_fn(|i| (low(i) | two_bits(&b[128..], g, i) << 4) as i8 - 32);
    Group::new(f16_at(b, 208), from_fn(|h| i32::from(b[192 + 2 * g + h] as i8)), codes)
}

/// The codes `8g ± 1` from `eighth(j)`: the codebook index of codes `8j ..` and whether 1 is subtracted.
fn ternary(eighth: impl Fn(usize) -> (usize, bool)) -> [i8; GROUP_VALUES] {
    let eighths: [_; 4] = from_fn(eighth);
    from_fn(|i| {
        let (index, down) = eighths[i / 8];
        8 * IQ1_GRID[index].to_le_bytes()[i % 8] as i8 + if down { -1 } else { 1 }
    })
}

/// d 2, indices 32, then a u16 per group: 4 × 3 high index bits, a 3-bit sub-scale, the sign of the shift.
fn iq1_s(b: &[u8], g: usize) -> Group {
    let high = u16_at(b, 34 + 2 * g);
    let codes =
        ternary(|j| (usize::from(b[2 + 4 * g + j]) | usize::from(high >> (3 * j) & 7) << 8, high >> 15 == 1));
    Group::new(f16_at(b, 0) * 0.125, [odd(high >> 12 & 7); 2], codes)
}

/// Indices 32; a nibble for each (3 high bits, the sign of the shift) 16; four u16, each with four 3-bit
/// sub-scales and, on top, a nibble of d.
fn iq1_m(b: &[u8], g: usize) -> Group {
    let word = |j: usize| u16_at(b, 48 + 2 * j);
    let d = f16::from_bits((0..4).map(|j| word(j) >> 12 << (4 * j)).sum());
    let codes = ternary(|j| {
        let high = field(&b[32..], 4, 4 * g + j);
        (usize::from(b[4 * g + j]) | usize::from(high & 7) << 8, high >= 8)
    });
    Group::new(d.to_f32() * 0.125, from_fn(|h| odd(word(g / 2) >> (g % 2 * 6 + 3 * h) & 7)), codes)
}

/// Codes from `eighth(j)`: the magnitudes of codes `8j ..`, and their signs as bits (1 is negative).
fn signed(eighth: impl Fn(usize) -> (u64, u8)) -> [i8; GROUP_VALUES] {
    let eighths: [_; 4] = from_fn(eighth);
    from_fn(|i| {
        let (magnitudes, signs) = eighths[i / 8];
        let magnitude = magnitudes.to_le_bytes()[i % 8] as i8;
        if signs >> (i % 8) & 1 == 1 { -magnitude } else { magnitude }
    })
}

/// Eight signs from the low seven bits of `bits`: the eighth makes the count of negatives even.
pub const fn even_signs(bits: u32) -> u8 {
    (bits & 127 | ((bits & 127).count_ones() & 1) << 7) as u8
}

/// d 2, then per group: indices 4, a u32 of 4 × 7 signs and a 4-bit sub-scale.
fn iq2_xxs(b: &[u8], g: usize) -> Group {
    let word = u32_at(b, 6 + 8 * g);
    let codes = signed(|j| (IQ2_XXS_GRID[usize::from(b[2 + 8 * g + j])], even_signs(word >> (7 * j))));
    Group::new(f16_at(b, 0) * 0.125, [odd((word >> 28) as u8); 2], codes)
}

/// d 2, u16 of a 9-bit index and 7 signs 64, 4-bit sub-scales 8.
fn iq2_xs(b: &[u8], g: usize) -> Group {
    let codes = signed(|j| {
        let word = u16_at(b, 2 + 8 * g + 2 * j);
        (IQ2_XS_GRID[usize::from(word & 511)], even_signs(u32::from(word >> 9)))
    });
    Group::new(f16_at(b, 0) * 0.125, from_fn(|h| odd(field(&b[66..], 4, 2 * g + h))), codes)
}

/// d 2, indices 32, signs 32, 2 high bits per index 8, 4-bit sub-scales 8.
fn iq2_s(b: &[u8], g: usize) -> Group {
    let index = |n: usize| usize::from(b[2 + n]) | usize::from(field(&b[66..], 2, n)) << 8;
    let codes = signed(|j| (IQ2_S_GRID[index(4 * g + j)], b[34 + 4 * g + j]));
    Group::new(f16_at(b, 0) * 0.125, from_fn(|h| odd(field(&b[74..], 4, 2 * g + h))), codes)
}

/// d 2, indices 64, then a u32 per group of 4 × 7 signs and a 4-bit sub-scale.
fn iq3_xxs(b: &[u8], g: usize) -> Group {
    let word = u32_at(b, 66 + 4 * g);
    let entry = |n: usize| u64::from(IQ3_XXS_GRID[usize::from(b[2 + 8 * g + n])]);
    let codes = signed(|j| (entry(2 * j) | entry(2 * j + 1) << 32, even_signs(word >> (7 * j))));
    Group::new(f16_at(b, 0) * 0.25, [odd((word >> 28) as u8); 2], codes)
}

/// d 2, indices 64, a high bit per index 8, signs 32, 4-bit sub-scales 4.
fn iq3_s(b: &[u8], g: usize) -> Group {
    let index = |n: usize| usize::from(b[2 + n]) | usize::from(field(&b[66..], 1, n)) << 8;
    let entry = |n: usize| u64::from(IQ3_S_GRID[index(8 * g + n)]);
    let codes = signed(|j| (entry(2 * j) | entry(2 * j + 1) << 32, b[74 + 4 * g + j]));
    Group::new(f16_at(b, 0), [odd(field(&b[106..], 4, g)); 2], codes)
}

fn by_level(levels: &[i8; 16], nibbles: &[u8]) -> [i8; GROUP_VALUES] {
    from_fn(|i| levels[usize::from(nibble(nibbles, i))])
}

/// d 2, nibbles 16.
fn iq4_nl(b: &[u8], _: usize) -> Group {
    Group::new(f16_at(b, 0), [1; 2], by_level(&IQ4_LEVELS, &b[2..]))
}

/// d 2, sub-scales' high bits 2, their low nibbles 4, nibbles 8 × 16.
fn iq4_xs(b: &[u8], g: usize) -> Group {
    let scale = i32::from(field(&b[4..], 4, g) | field(&b[2..], 2, g) << 4) - 32;
    Group::new(f16_at(b, 0), [scale; 2], by_level(&IQ4_LEVELS, &b[8 + 16 * g..]))
}

/// Exponent e 1, nibbles 16. The scale is 2^(e - 128), which is subnormal for e < 2.
fn mxfp4(b: &[u8], _: usize) -> Group {
    let e = u32::from(b[0]);
    let d = f32::from_bits(if e < 2 { 1 << (21 + e) } else { (e - 1) << 23 });
    Group::new(d, [1; 2], by_level(&MXFP4_LEVELS, &b[1..]))
}

/// Scales 4, nibbles 4 × 8. The low nibbles of each 8 bytes are the first 8 of their 16 codes.
///
/// An E4M3 scale is a whole multiple of the least one, so it serves as an integer sub-scale. As in ggml, its sign is
/// ignored and the NaN 0x7F counts as zero.
fn nvfp4(b: &[u8], g: usize) -> Group {
    let scale = |byte: u8| {
        let exponent = byte >> 3 & 15;
        let mantissa = i32::from(byte & 7);
        match (byte, exponent) {
            (0x7F, _) => 0,
            (_, 0) => mantissa,
            _ => (8 + mantissa) << (exponent - 1),
        }
    };
    let level = |i: usize| b[4 + 16 * g + i / 16 * 8 + i % 8] >> (i / 8 % 2 * 4) & 15;
    let codes = from_fn(|i| MXFP4_LEVELS[usize::from(level(i))]);
    Group::new(NVFP4_UNIT, from_fn(|h| scale(b[2 * g + h])), codes)
}
