//! How keys and values are stored.

use std::fmt;
use std::str::FromStr;

/// Values of a head that share a scale, and that are rotated together before they are cut to 4 bits.
pub const KV_GROUP: usize = 32;

/// The precision of cached keys and values.
///
/// With 8 bits a group is `d · code`, where `d` is its largest magnitude over 127. With 4 bits it is first turned
/// by [`hadamard`], which spreads outliers, and `d` is its value of largest magnitude over -8. `d` is an f16.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum KvFormat {
    /// Halves.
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

/// Turns each group of [`KV_GROUP`] values by the orthonormal Hadamard matrix, which is its own inverse.
pub fn hadamard(values: &mut [f32]) {
    for group in values.as_chunks_mut::<KV_GROUP>().0 {
        for distance in [1, 2, 4, 8, 16] {
            for low in (0..KV_GROUP).filter(|low| low & distance == 0) {
                let (a, b) = (group[low], group[low + distance]);
                (group[low], group[low + distance]) = (a + b, a - b);
            }
        }
        group.iter_mut().for_each(|value| *value *= (KV_GROUP as f32).sqrt().recip());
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
    fn formats_parse_from_their_names() {
        assert_eq!(KvFormat::ALL.map(|format| format.to_string().parse()), KvFormat::ALL.map(Ok));
        assert!("int4".parse::<KvFormat>().is_err());
    }
}
