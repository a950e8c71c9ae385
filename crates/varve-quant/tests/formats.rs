//! The formats against ggml's own decoding, and the specified arithmetic against double precision.

use std::collections::HashMap;

use varve_quant::exact::{self, QuantizedGroup};
use varve_quant::{Format, MatrixView, decode, encode_q8_0, random_blocks, random_values};

fn decoded(format: Format, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / format.block_bytes() * format.block_values()];
    decode(format, bytes, &mut values);
    values
}

/// Just enough of GGUF for one file, whose metadata is all strings; the real reader depends on this crate.
struct Cursor<'a>(&'a [u8]);

impl Cursor<'_> {
    fn number(&mut self, size: usize) -> usize {
        self.0.split_off(..size).unwrap().iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte))
    }

    fn string(&mut self) -> String {
        let length = self.number(8);
        String::from_utf8(self.0.split_off(..length).unwrap().to_vec()).unwrap()
    }
}

fn tensors(file: &[u8]) -> HashMap<String, (Format, &[u8])> {
    let mut cursor = Cursor(&file[8..]);
    let tensors = cursor.number(8);
    let keys = cursor.number(8);
    for _ in 0..keys {
        let _key = cursor.string();
        let _type = cursor.number(4);
        let _value = cursor.string();
    }
    let mut entries = Vec::new();
    for _ in 0..tensors {
        let name = cursor.string();
        let values = (0..cursor.number(4)).map(|_| cursor.number(8)).product();
        let format = Format::from_id(cursor.number(4) as u32).unwrap();
        entries.push((name, format, cursor.number(8), format.row_bytes(values).unwrap()));
    }
    let data = &file[(file.len() - cursor.0.len()).next_multiple_of(32)..];
    entries.into_iter().map(|(name, format, at, size)| (name, (format, &data[at..at + size]))).collect()
}

#[test]
fn decoding_equals_ggml_bit_for_bit() {
    let file =
        std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/quant-blocks.gguf")).unwrap();
    let tensors = tensors(&file);
    for format in Format::ALL.into_iter().filter(|format| ![Format::F32, Format::F8E4m3].contains(format)) {
        let (stored_as, bytes) = tensors[format.name()];
        assert_eq!(stored_as, format);
        let got: Vec<u8> = decoded(format, bytes).into_iter().flat_map(f32::to_le_bytes).collect();
        assert!(got == tensors[&format!("{format}.f32")].1, "{format}");
    }
}

#[test]
fn sizes_refuse_partial_blocks_and_overflow() {
    assert_eq!(Format::Iq4Nl.row_bytes(160), Some(90));
    assert_eq!(Format::Q4K.row_bytes(640), None);
    assert_eq!(Format::F32.row_bytes(usize::MAX), None);
    assert_eq!(Format::from_id(4), None);
}

#[test]
fn only_the_types_that_are_no_format_are_named_as_unsupported() {
    assert_eq!(Format::unsupported_name(35), Some("TQ2_0"));
    assert!(Format::ALL.iter().all(|format| Format::unsupported_name(format.id()).is_none()));
}

#[test]
fn random_weights_have_the_requested_spread() {
    for format in Format::ALL {
        let values = decoded(format, &random_blocks(format, 1 << 15, 1, 0.05));
        let mean = values.iter().sum::<f32>() / values.len() as f32;
        let spread = (values.iter().map(|x| x * x).sum::<f32>() / values.len() as f32).sqrt();
        assert!(mean.abs() < 0.005 && (0.035..0.07).contains(&spread), "{format}: {mean} ± {spread}");
    }
}

#[test]
fn q8_0_is_within_half_a_step_and_the_rounding_of_its_scale() {
    let values = random_values(256, 2, 3.0);
    let mut bytes = vec![0; 8 * 34];
    encode_q8_0(&values, &mut bytes);
    for (values, got) in values.chunks(32).zip(decoded(Format::Q8_0, &bytes).chunks(32)) {
        let amax = values.iter().fold(0.0, |max, x| x.abs().max(max));
        assert!(values.iter().zip(got).all(|(x, y)| (x - y).abs() <= amax * (0.5 / 127.0 + 1.0 / 2048.0)));
    }
}

#[test]
fn activations_round_ties_to_even_and_keep_non_finite_values_visible() {
    let mut x = [0.0; 32];
    assert_eq!(QuantizedGroup::new(&x), QuantizedGroup { q: [0; 32], dx: 0.0 });
    x[0] = 1e-40;
    assert_eq!(QuantizedGroup::new(&x).q, [0; 32]);
    x[..5].copy_from_slice(&[-127.0, 0.5, 1.5, -2.5, 126.5]);
    assert_eq!(QuantizedGroup::new(&x).q[..5], [-127, 0, 2, -2, 126]);
    for bad in [f32::NAN, -f32::NAN, f32::NEG_INFINITY] {
        x[7] = bad;
        let group = QuantizedGroup::new(&x);
        assert!(!group.dx.is_finite() && group.q == [0; 32]);
    }
}

#[test]
fn products_agree_with_double_precision() {
    for format in Format::ALL {
        let columns = if format.is_float() { 77 } else { 512 };
        let bytes = random_blocks(format, 4 * columns, 3, 0.1);
        let mut x = random_values(columns, 4, 1.0);
        let got = exact::multiply(MatrixView::new(format, 4, columns, &bytes), &x);
        if !format.is_float() {
            let groups = x.as_chunks().0.iter().map(QuantizedGroup::new);
            x = groups.flat_map(|group| group.q.map(|q| f32::from(q) * group.dx)).collect();
        }
        for (row, got) in decoded(format, &bytes).chunks(columns).zip(got) {
            let expected: f64 = row.iter().zip(&x).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum();
            assert!((f64::from(got) - expected).abs() < 1e-5, "{format}: {got} against {expected}");
        }
    }
}

#[test]
fn the_exponential_is_accurate_and_total() {
    for x in (-87_000..=88_000).map(|i| i as f32 / 1000.0) {
        assert!((f64::from(exact::exp_poly(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
    }
    assert!(exact::exp_poly(f32::NAN).is_nan() && exact::silu(f32::NAN).is_nan());
    assert_eq!(exact::silu(1e30), 1e30);
    assert!(exact::silu(-1000.0).abs() < 1e-30);
}
