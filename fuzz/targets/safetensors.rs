//! A checkpoint's table of tensors and its JSON files, through the import and on to loading its result.
//!
//! The input is a JSON object with a member for each file, or else the bytes of the safetensors file.
#![no_main]

use std::fs;
use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use serde_json::{Deserializer, Value, json};
use varve_engine::Model;
use varve_fuzz::{json::mutate, scratch, write_seeds};
use varve_gguf::Gguf;
use varve_hub::Store;
use varve_hub::testing::SafetensorsModel;
use varve_text::Tokenizer;

const WEIGHTS: [u8; 1 << 14] = [0x11; _];

/// The test checkpoints, with the other types and spellings that an import knows.
static VALID: LazyLock<Value> = LazyLock::new(|| {
    let first_value = |bytes: &[u8]| Deserializer::from_slice(bytes).into_iter().next().unwrap().unwrap();
    let parse = |(name, bytes): (String, Vec<u8>)| match name.as_str() {
        "model.safetensors" => ("table".to_owned(), first_value(&bytes[8..])),
        _ => (name, first_value(&bytes)),
    };
    let [mut granite, llama] = [SafetensorsModel::default(), SafetensorsModel::llama_3()]
        .map(|model| Value::Object(model.files().into_iter().map(parse).collect()));
    granite["table"]["model.norm.weight"]["dtype"] = "F32".into();
    granite["table"]["model.embed_tokens.weight"]["dtype"] = "F16".into();
    granite["config.json"]["rope_parameters"] = json!({"rope_type": "default"});
    granite["config.json"]["head_dim"] = 8.into();
    granite["tokenizer_config.json"]["bos_token"] = json!({"content": "a"});
    let tokenizer = &mut granite["tokenizer.json"];
    let digits = json!({"type": "Digits", "individual_digits": true});
    tokenizer["pre_tokenizer"] = json!({"pretokenizers": [digits, tokenizer["pre_tokenizer"]]});
    tokenizer["model"]["vocab"]["abb"] = 5.into();
    tokenizer["model"]["merges"] = json!([["a", "b"], "ab b"]);
    json!([granite, llama])
});

/// The tensors are laid end to end, as the format demands, so that a changed shape or type reaches the import.
fn safetensors(files: &Value) -> Vec<u8> {
    let mut table = files["table"].clone();
    let mut end = 0u64;
    for tensor in table.as_object_mut().into_iter().flat_map(|table| table.values_mut()) {
        let Some(shape) = tensor["shape"].as_array() else { continue };
        let value_bytes = if tensor["dtype"] == "F32" { 4 } else { 2 };
        let start = end;
        end = start
            .saturating_add(shape.iter().filter_map(Value::as_u64).fold(value_bytes, u64::saturating_mul));
        tensor["data_offsets"] = json!([start, end]);
    }
    let table = table.to_string();
    [&(table.len() as u64).to_le_bytes(), table.as_bytes(), &WEIGHTS].concat()
}

/// `None` if the checkpoint is refused.
fn import(files: &Value, weights: &[u8]) -> Option<Gguf> {
    let folder = scratch("safetensors");
    fs::write(folder.join("model.safetensors"), weights).unwrap();
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        fs::write(folder.join(name), files[name].to_string()).unwrap();
    }
    let path = Store::new(folder.join("store")).import(&folder, &|_, _, _| {}).ok()?;
    Some(Gguf::open(path).expect("an import writes a sound file"))
}

fn init() {
    let checkpoints = VALID.as_array().unwrap();
    for files in checkpoints {
        Model::load(&import(files, &safetensors(files)).expect("the seed is valid")).unwrap();
    }
    let seeds = checkpoints.iter().map(|files| files.to_string().into_bytes());
    write_seeds("safetensors", seeds.chain([safetensors(&VALID[0])]));
}

fuzz_target!(init: init(), |data: &[u8]| {
    let imported = match serde_json::from_slice(data) {
        Ok(files) => import(&files, &safetensors(&files)),
        Err(_) => import(&VALID[0], data),
    };
    if let Some(gguf) = imported {
        let _ = Model::load(&gguf);
        let _ = Tokenizer::load(gguf.metadata()).map(|tokenizer| tokenizer.encode_prompt("abb<end>"));
    }
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate(data, size, max_size, seed, &VALID)
});
