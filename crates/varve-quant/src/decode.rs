//! Stored bytes to `f32`.

use half::{bf16, f16};

use crate::{Format, GROUP_VALUES, unpack_group};

/// Decodes whole blocks into `out`, to the same bits as ggml does.
///
/// # Panics
/// If `bytes` is not exactly `format.row_bytes(out.len())` long.
pub fn decode(format: Format, bytes: &[u8], out: &mut [f32]) {
    assert_eq!(format.row_bytes(out.len()), Some(bytes.len()), "bytes for {} {format} values", out.len());
    match format {
        Format::F32 => decode_floats(bytes, out, f32::from_le_bytes),
        Format::F16 => decode_floats(bytes, out, |b| f16::from_le_bytes(b).to_f32()),
        Format::Bf16 => decode_floats(bytes, out, |b| bf16::from_le_bytes(b).to_f32()),
        Format::F8E4m3 => decode_floats(bytes, out, |[b]| e4m3_to_f32(b)),
        _ => decode_groups(format, bytes, out),
    }
}

fn decode_floats<const N: usize>(bytes: &[u8], out: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
    for (value, stored) in out.iter_mut().zip(bytes.as_chunks().0) {
        *value = convert(*stored);
    }
}

fn decode_groups(format: Format, bytes: &[u8], out: &mut [f32]) {
    for (index, values) in out.chunks_exact_mut(GROUP_VALUES).enumerate() {
        let group = unpack_group(format, bytes, index);
        let halves = values.as_chunks_mut::<16>().0.iter_mut().zip(group.codes.as_chunks::<16>().0);
        for (half, (values, codes)) in halves.enumerate() {
            let scale = group.d * group.scales[half] as f32;
            *values = codes.map(|code| scale * f32::from(code));
            if format.has_minima() {
                *values = values.map(|value| value + group.dmin * group.mins[half] as f32);
            }
        }
    }
}

/// A sign, 4 exponent bits with a bias of 7 and 3 mantissa bits; all ones is NaN.
fn e4m3_to_f32(byte: u8) -> f32 {
    if byte & 127 == 127 {
        return f32::NAN;
    }
    // The same fields in a half, whose bias is greater by 8; subnormals line up too.
    f16::from_bits(u16::from(byte & 128) << 8 | u16::from(byte & 127) << 7).to_f32() * 256.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e4m3_covers_subnormals_the_largest_value_and_nan() {
        let mut out = [0.0; 7];
        decode(Format::F8E4m3, &[0x00, 0x01, 0x08, 0x38, 0xC4, 0x7E, 0xFF], &mut out);
        assert_eq!(out[..6], [0.0, 1.0 / 512.0, 1.0 / 64.0, 1.0, -3.0, 448.0]);
        assert!(out[6].is_nan());
    }
}
