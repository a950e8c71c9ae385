//! Changes JSON by the value, since most changes of its bytes only break the syntax.

use fastrand::Rng;
use libfuzzer_sys::fuzzer_mutate;
use serde_json::{Value, json};

/// For `fuzz_mutator!`: alters one value, often with a part of `donors`, or else leaves the bytes to libFuzzer.
pub fn mutate(data: &mut [u8], size: usize, max_size: usize, seed: u32, donors: &Value) -> usize {
    let mut rng = Rng::with_seed(seed.into());
    if let (1.., Ok(mut document)) = (rng.u8(..5), serde_json::from_slice::<Value>(&data[..size])) {
        alter(descend(&mut document, &mut rng), donors, &mut rng);
        let bytes = document.to_string().into_bytes();
        if bytes.len() <= max_size {
            data[..bytes.len()].copy_from_slice(&bytes);
            return bytes.len();
        }
    }
    fuzzer_mutate(data, size, max_size)
}

fn descend<'a>(value: &'a mut Value, rng: &mut Rng) -> &'a mut Value {
    let children = value.as_array().map(Vec::len).or(value.as_object().map(|members| members.len()));
    let Some(children @ 1..) = children.filter(|_| rng.u8(..5) > 0) else { return value };
    let child = match value {
        Value::Object(members) => members.values_mut().nth(rng.usize(..children)),
        items => items.get_mut(rng.usize(..children)),
    };
    descend(child.unwrap(), rng)
}

/// Every value within `value`, under the last key on the way to it.
fn parts<'a>(key: &'a str, value: &'a Value, found: &mut Vec<(&'a str, &'a Value)>) {
    found.push((key, value));
    match value {
        Value::Object(members) => members.iter().for_each(|(key, member)| parts(key, member, found)),
        Value::Array(items) => items.iter().for_each(|item| parts(key, item, found)),
        _ => {}
    }
}

fn alter(value: &mut Value, donors: &Value, rng: &mut Rng) {
    let mut all = Vec::new();
    parts("", donors, &mut all);
    let (key, donor) = rng.choice(all).unwrap();
    match (rng.u8(..6), value) {
        (0..3, Value::Object(members)) => drop(members.insert(key.to_owned(), donor.clone())),
        (3, Value::Object(members)) => members.retain(|_, _| rng.u8(..4) > 0),
        (0..2, Value::Array(items)) => items.insert(rng.usize(..=items.len()), donor.clone()),
        (2, Value::Array(items)) => items.extend_from_within(rng.usize(..=items.len())..),
        (3, Value::Array(items)) => items.retain(|_| rng.u8(..4) > 0),
        (0..3, Value::String(text)) => {
            let mut bytes = [text.as_bytes(), &[0; 16]].concat();
            let room = bytes.len();
            let size = fuzzer_mutate(&mut bytes, text.len(), room);
            *text = String::from_utf8_lossy(&bytes[..size]).into_owned();
        }
        (3, Value::String(text)) => *text = number(rng).to_string(),
        (0..4, value @ Value::Number(_)) => *value = number(rng),
        (4, value) => *value = donor.clone(),
        (_, value) => {
            let others = [json!(null), json!(rng.bool()), json!(""), json!({}), json!([value]), number(rng)];
            *value = rng.choice(others).unwrap();
        }
    }
}

/// Mostly one beside a power of two.
fn number(rng: &mut Rng) -> Value {
    let bits = if rng.bool() { rng.u32(..8) } else { rng.choice([16, 20, 24, 31, 32, 40, 63, 64]).unwrap() };
    let whole = 1u64.unbounded_shl(bits).wrapping_add_signed(rng.i64(-1..=1));
    match rng.u8(..6) {
        0 => json!((whole as i64).wrapping_neg()),
        1 => json!(rng.choice([0.5, -0.5, 1e-45, 1e-300, 3e38, -3e38, 1e39, 1e300])),
        _ => json!(whole),
    }
}
