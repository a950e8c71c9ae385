//! A checkpoint's table of tensors and its JSON files, through the import and on to loading its result.
//!
//! The input is a JSON object with a member for each file, or else the bytes of the safetensors file.
#![no_main]

use std::fs;
use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use serde_json::{Value, json};
use varve_engine::Model;
use varve_fuzz::{json::mutate, scratch, sow};
use varve_gguf::Gguf;
use varve_hub::Store;
use varve_text::Tokenizer;

const WEIGHTS: [u8; 1 << 12] = [0x11; _];

static VALID: LazyLock<Value> = LazyLock::new(|| {
    let shapes: [(&str, &[usize]); 11] = [
        ("embed_tokens", &[6, 32]),
        ("norm", &[32]),
        ("layers.0.input_layernorm", &[32]),
        ("layers.0.post_attention_layernorm", &[32]),
        ("layers.0.self_attn.q_proj", &[32, 32]),
        ("layers.0.self_attn.k_proj", &[16, 32]),
        ("layers.0.self_attn.v_proj", &[16, 32]),
        ("layers.0.self_attn.o_proj", &[32, 32]),
        ("layers.0.block_sparse_moe.router.layer", &[2, 32]),
        ("layers.0.block_sparse_moe.input_linear", &[2, 4, 32]),
        ("layers.0.block_sparse_moe.output_linear", &[2, 32, 2]),
    ];
    let mut table = json!({"__metadata__": {"format": "pt"}});
    for ((name, shape), (dtype, bytes)) in
        shapes.iter().zip([("F32", 4), ("F16", 2), ("BF16", 2)].iter().cycle())
    {
        let end = bytes * shape.iter().product::<usize>();
        table[format!("model.{name}.weight")] =
            json!({"dtype": dtype, "shape": shape, "data_offsets": [0, end]});
    }
    json!({
        "table": table,
        "config.json": {
            "model_type": "granitemoe", "vocab_size": 6, "hidden_size": 32, "intermediate_size": 2,
            "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 2,
            "num_experts_per_tok": 1, "max_position_embeddings": 64, "rms_norm_eps": 1e-6, "hidden_act": "silu",
            "attention_multiplier": 0.25, "embedding_multiplier": 12, "residual_multiplier": 0.5, "logits_scaling": 4,
            "rope_theta": 1000, "rope_parameters": {"rope_type": "default"}, "tie_word_embeddings": true,
        },
        "tokenizer.json": {
            "added_tokens": [{"id": 0, "content": "<end>", "special": true}],
            "pre_tokenizer": {"pretokenizers": [
                {"type": "Digits", "individual_digits": true}, {"type": "ByteLevel", "add_prefix_space": false},
            ]},
            "model": {"vocab": {"a": 1, "b": 2, "ab": 3, "abb": 4}, "merges": [["a", "b"], "ab b"]},
        },
        "tokenizer_config.json": {"bos_token": {"content": "a"}, "eos_token": "<end>", "chat_template": "{{ 1 }}"},
    })
});

fn safetensors(files: &Value) -> Vec<u8> {
    let table = files["table"].to_string();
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
    Model::load(&import(&VALID, &safetensors(&VALID)).expect("the seed is valid")).unwrap();
    sow("safetensors", [VALID.to_string().into_bytes(), safetensors(&VALID)]);
}

fuzz_target!(init: init(), |data: &[u8]| {
    let imported = match serde_json::from_slice(data) {
        Ok(files) => import(&files, &safetensors(&files)),
        Err(_) => import(&VALID, data),
    };
    if let Some(gguf) = imported {
        let _ = Model::load(&gguf);
        let _ = Tokenizer::load(gguf.metadata()).map(|tokenizer| tokenizer.encode_prompt("abb<end>"));
    }
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate(data, size, max_size, seed, &VALID)
});
