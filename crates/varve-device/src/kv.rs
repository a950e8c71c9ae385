//! How keys and values are stored.

use std::f32::consts::FRAC_1_SQRT_2;
use std::fmt;
use std::str::FromStr;

/// The values of a head that share a quantization scale.
pub const KV_GROUP: usize = 32;

/// The precision of cached keys and values.
///
/// A quantized value is `d · code`, with an f16 scale `d` for each group. With 8 bits, `d` is the group's largest
/// magnitude divided by 127. With 4 bits, the group is first rotated by [`hadamard`], which spreads outliers, and `d`
/// is its value of largest magnitude divided by -8. A 4-bit key goes through [`mix_groups`] before that, and so does
/// its query.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum KvFormat {
    /// 16-bit floats.
    #[default]
    Fp16,
    /// 8.5 bits a value.
    Int8,
    /// Keys as in `Int8`, values as in `Q4_0`.
    K8V4,
    /// 4.5 bits a value.
    Q4_0,
}

impl KvFormat {
    /// From the most precise to the smallest.
    pub const ALL: [KvFormat; 4] = [KvFormat::Fp16, KvFormat::Int8, KvFormat::K8V4, KvFormat::Q4_0];

    /// Bits of a code in a key, and in a value.
    pub fn bits(self) -> [usize; 2] {
        match self {
            KvFormat::Fp16 => [16, 16],
            KvFormat::Int8 => [8, 8],
            KvFormat::K8V4 => [8, 4],
            KvFormat::Q4_0 => [4, 4],
        }
    }
}

impl fmt::Display for KvFormat {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(["fp16", "int8", "k8v4", "q4_0"][*self as usize])
    }
}

impl FromStr for KvFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "f16" => Ok(KvFormat::Fp16),
            "q8_0" => Ok(KvFormat::Int8),
            _ => (Self::ALL.into_iter().find(|format| format.to_string() == text))
                .ok_or_else(|| format!("expected fp16, int8, k8v4 or q4_0, got {text:?}")),
        }
    }
}

/// Rotates each group of [`KV_GROUP`] values by the orthonormal Hadamard matrix, which is its own inverse.
pub fn hadamard(values: &mut [f32]) {
    for group in values.as_chunks_mut::<KV_GROUP>().0 {
        for distance in [1, 2, 4, 8, 16] {
            butterflies(group, distance, 1.0);
        }
        group.iter_mut().for_each(|value| *value *= (KV_GROUP as f32).sqrt().recip());
    }
}

/// Extends [`hadamard`] across groups, up to the largest power of two that divides the head's size. A key's outliers
/// lie in a few channels, and would otherwise stay in their own groups.
pub fn mix_groups(head: &mut [f32]) {
    for power in KV_GROUP.ilog2()..head.len().trailing_zeros() {
        butterflies(head, 1 << power, FRAC_1_SQRT_2);
    }
}

fn butterflies(values: &mut [f32], distance: usize, factor: f32) {
    for block in values.chunks_exact_mut(2 * distance) {
        let (low, high) = block.split_at_mut(distance);
        for (a, b) in low.iter_mut().zip(high) {
            let sum = *a + *b;
            let difference = *a - *b;
            *a = sum * factor;
            *b = difference * factor;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rotation_spreads_an_outlier_and_undoes_itself() {
        let mut values = [0.0; KV_GROUP];
        values[5] = 8.0;
        hadamard(&mut values);
        assert!(values.iter().all(|value| (value.abs() - 2f32.sqrt()).abs() < 1e-6));
        hadamard(&mut values);
        assert!(
            values
                .iter()
                .enumerate()
                .all(|(at, value)| (value - if at == 5 { 8.0 } else { 0.0 }).abs() < 1e-5)
        );
    }

    #[test]
    fn a_keys_outlier_is_spread_over_as_much_of_its_head_as_a_power_of_two_covers() {
        for (size, covered) in [(32, 32), (96, 32), (192, 64), (256, 256)] {
            let mut head = vec![0.0; size];
            head[5] = (covered as f32).sqrt();
            mix_groups(&mut head);
            hadamard(&mut head);
            let is_right = |at: usize| (head[at].abs() - f32::from(at < covered)).abs() < 1e-6;
            assert!((0..size).all(is_right), "{head:?}");
        }
    }

    #[test]
    fn formats_parse_from_their_names() {
        assert_eq!(KvFormat::ALL.map(|format| format.to_string().parse()), KvFormat::ALL.map(Ok));
        assert!("int4".parse::<KvFormat>().is_err());
    }
}
