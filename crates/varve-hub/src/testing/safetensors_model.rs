//! A tiny Granite MoE or Llama checkpoint in which a weight tells its row.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

/// Its parts, for a test to change.
pub struct SafetensorsModel {
    /// `config.json`.
    pub config: Value,
    /// `tokenizer.json`.
    pub tokenizer: Value,
    /// By the tensors' names.
    pub shapes: BTreeMap<String, Vec<usize>>,
}

impl Default for SafetensorsModel {
    /// One layer 32 wide, with 4 heads, 2 KV heads, and 2 experts that are 16 wide.
    fn default() -> Self {
        let config = json!({
            "model_type": "granitemoe", "vocab_size": 6, "hidden_size": 32, "intermediate_size": 16,
            "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 2,
            "num_experts_per_tok": 1, "max_position_embeddings": 64, "rms_norm_eps": 1e-6, "hidden_act": "silu",
            "attention_multiplier": 0.25, "embedding_multiplier": 12, "residual_multiplier": 0.5,
            "logits_scaling": 4, "rope_theta": 1000, "rope_scaling": null, "tie_word_embeddings": true,
        });
        let tokenizer = json!({
            "added_tokens": [{"id": 0, "content": "<end>", "special": true}, {"id": 4, "content": "<m>", "special": false}],
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
            "model": {"vocab": {"<end>": 0, "a": 1, "b": 2, "ab": 3}, "merges": [["a", "b"]]},
        });
        let tensors: [(&str, &[usize]); 11] = [
            ("embed_tokens", &[6, 32]),
            ("norm", &[32]),
            ("layers.0.input_layernorm", &[32]),
            ("layers.0.post_attention_layernorm", &[32]),
            ("layers.0.self_attn.q_proj", &[32, 32]),
            ("layers.0.self_attn.k_proj", &[16, 32]),
            ("layers.0.self_attn.v_proj", &[16, 32]),
            ("layers.0.self_attn.o_proj", &[32, 32]),
            ("layers.0.block_sparse_moe.router.layer", &[2, 32]),
            ("layers.0.block_sparse_moe.input_linear", &[2, 32, 32]),
            ("layers.0.block_sparse_moe.output_linear", &[2, 32, 16]),
        ];
        let shapes = tensors.map(|(name, shape)| (format!("model.{name}.weight"), shape.to_vec())).into();
        SafetensorsModel { config, tokenizer, shapes }
    }
}

impl SafetensorsModel {
    /// A dense model of the same sizes, with the rope scaling and the tokenizer of Llama 3.
    pub fn llama_3() -> Self {
        let mut checkpoint = Self::default();
        checkpoint.config["model_type"] = json!("llama");
        checkpoint.config["rope_scaling"] = json!({
            "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
            "original_max_position_embeddings": 64,
        });
        checkpoint.shapes.retain(|name, _| !name.contains("moe"));
        for (name, shape) in [("gate", [16, 32]), ("up", [16, 32]), ("down", [32, 16])] {
            checkpoint.shapes.insert(format!("model.layers.0.mlp.{name}_proj.weight"), shape.to_vec());
        }
        let pattern = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
        checkpoint.tokenizer["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"},
            {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false},
        ]});
        checkpoint.tokenizer["model"]["ignore_merges"] = json!(true);
        checkpoint.tokenizer["post_processor"] = json!({"single": [{"SpecialToken": {"id": "<end>"}}]});
        checkpoint
    }

    /// The contents by file name.
    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let settings =
            json!({"eos_token": "<end>", "chat_template": "{{ messages[0].content }}{{ eos_token }}"});
        let files = [
            ("config.json", self.config.to_string().into_bytes()),
            ("model.safetensors", self.safetensors()),
            ("tokenizer.json", self.tokenizer.to_string().into_bytes()),
            ("tokenizer_config.json", settings.to_string().into_bytes()),
        ];
        files.map(|(name, bytes)| (name.to_owned(), bytes)).into()
    }

    /// Puts the files into `folder`.
    pub fn write(&self, folder: &Path) {
        self.files().iter().for_each(|(name, bytes)| std::fs::write(folder.join(name), bytes).unwrap());
    }

    /// Every value of row r is r + 1, as BF16.
    fn safetensors(&self) -> Vec<u8> {
        let mut table = json!({"__metadata__": {"format": "pt"}});
        let mut data = Vec::new();
        for (name, shape) in &self.shapes {
            let start = data.len();
            let width = shape[shape.len() - 1];
            for index in 0..shape.iter().product() {
                data.extend(&((index / width + 1) as f32).to_le_bytes()[2..]);
            }
            table[name] = json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, data.len()]});
        }
        let table = table.to_string().into_bytes();
        [(table.len() as u64).to_le_bytes().to_vec(), table, data].concat()
    }
}
