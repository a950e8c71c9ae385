use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;
use varve_gguf::Gguf;
use varve_quant::Format;
use varve_text::{Chat, ChatTemplate, Tokenizer};

use super::quiet;
use crate::testing::SafetensorsModel;
use crate::{Result, Store, is_checkpoint};

fn import(folder: &Path) -> Result<PathBuf> {
    Store::new(folder.join("store")).import(folder, &quiet)
}

/// A tensor's format, and the checkpoint's row that each of its rows holds.
fn origins(gguf: &Gguf, name: &str) -> (Format, Vec<usize>) {
    let tensor = gguf.tensor(&format!("blk.0.{name}.weight")).unwrap();
    let mut values = vec![0.0; tensor.info.shape.iter().product()];
    varve_quant::decode(tensor.info.format, &tensor.data, &mut values);
    (tensor.info.format, values.chunks(tensor.info.shape[0]).map(|row| row[5].round() as usize - 1).collect())
}

#[test]
fn a_checkpoint_becomes_a_model_with_its_rows_rearranged() {
    let folder = tempfile::tempdir().unwrap();
    SafetensorsModel::default().write(folder.path());
    assert!(is_checkpoint(folder.path()));
    let gguf = Gguf::open(import(folder.path()).unwrap()).unwrap();
    assert_eq!(varve_model::Model::load(&gguf).unwrap().stop_tokens, [0]);

    let paired = vec![0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15];
    assert_eq!(origins(&gguf, "attn_q").1[..16], paired);
    assert_eq!(origins(&gguf, "attn_k"), (Format::Q8_0, paired));
    assert_eq!(origins(&gguf, "attn_v"), (Format::Q8_0, (0..16).collect()));
    assert_eq!(origins(&gguf, "ffn_gate_exps"), (Format::Q8_0, (0..16).chain(32..48).collect()));
    assert_eq!(origins(&gguf, "ffn_up_exps"), (Format::Q8_0, (16..32).chain(48..64).collect()));
    assert_eq!(origins(&gguf, "ffn_down_exps"), (Format::F32, (0..64).collect()));
    assert_eq!(origins(&gguf, "ffn_gate_inp"), (Format::F32, vec![0, 1]));

    let mut chat = Chat::default();
    chat.push("user", "ba<m>ab");
    let prompt = ChatTemplate::load(gguf.metadata()).unwrap().render(&chat).unwrap();
    assert_eq!(Tokenizer::load(gguf.metadata()).unwrap().encode_prompt(&prompt), [2, 1, 4, 3, 0]);
}

#[test]
fn a_llama_3_checkpoint_keeps_its_rope_scaling_and_its_start_token() {
    let folder = tempfile::tempdir().unwrap();
    SafetensorsModel::llama_3().write(folder.path());

    let gguf = Gguf::open(import(folder.path()).unwrap()).unwrap();
    assert_eq!(gguf.metadata().get::<&str>("tokenizer.ggml.pre").unwrap(), "llama-bpe");
    assert!(gguf.metadata().get::<bool>("tokenizer.ggml.add_bos_token").unwrap());
    let program = varve_model::Model::load(&gguf).unwrap().program;
    let frequencies = &program.layers[0].attention().unwrap().rope.frequencies;
    // From transformers' `ROPE_INIT_FUNCTIONS["llama3"]`: one pair is kept, one is blended, and two are slowed.
    for (got, expected) in frequencies.iter().zip([1.00000e+00, 6.43099e-02, 3.95285e-03, 7.02927e-04]) {
        assert!((got / expected - 1.0).abs() < 1e-5, "{frequencies:?}");
    }
}

#[test]
fn a_folder_is_imported_again_only_when_it_changes() {
    let folder = tempfile::tempdir().unwrap();
    let mut checkpoint = SafetensorsModel::default();
    checkpoint.write(folder.path());
    let first = import(folder.path()).unwrap();
    for hidden in
        ["._model.safetensors", "._m.gguf", ".DS_Store", "Thumbs.db", "config.json\u{f03a}Zone.Identifier"]
    {
        fs::write(folder.path().join(hidden), "left by a system").unwrap();
    }
    assert!(is_checkpoint(folder.path()));
    assert_eq!(import(folder.path()).unwrap(), first);
    // An import that was cut short is made again.
    let whole = fs::read(&first).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(20));
    fs::write(&first, &whole[..whole.len() / 2]).unwrap();
    assert_eq!(fs::read(import(folder.path()).unwrap()).unwrap(), whole);
    checkpoint.config["logits_scaling"] = json!(16);
    checkpoint.write(folder.path());
    let metadata = Gguf::read_metadata(import(folder.path()).unwrap()).unwrap();
    assert_eq!(metadata.get::<f32>("granitemoe.logit_scale").unwrap(), 16.0);
}

#[test]
fn the_older_and_the_newer_names_of_ropes_settings_may_stand_together() {
    let folder = tempfile::tempdir().unwrap();
    let mut checkpoint = SafetensorsModel::default();
    checkpoint.config["rope_parameters"] =
        json!({"type": "default", "rope_type": "default", "rope_theta": 500});
    checkpoint.write(folder.path());
    let metadata = Gguf::read_metadata(import(folder.path()).unwrap()).unwrap();
    assert_eq!(metadata.get::<f32>("granitemoe.rope.freq_base").unwrap(), 500.0);
    checkpoint.config["rope_scaling"] = json!({"type": "yarn", "rope_type": "yarn"});
    checkpoint.write(folder.path());
    assert!(import(folder.path()).unwrap_err().to_string().contains(r#""yarn" is not supported"#));
}

#[test]
fn what_cannot_be_imported_is_named() {
    type Change = fn(&mut SafetensorsModel);
    let cases: [(Change, &str); 11] = [
        (|c| c.config["num_hidden_layers"] = json!(0), "num_hidden_layers"),
        (
            |c| {
                *c = SafetensorsModel::llama_3();
                c.config["rope_scaling"]["factor"] = json!(0);
            },
            "`factor`",
        ),
        (|c| c.config["model_type"] = json!("zz9"), "zz9"),
        (|c| c.config["num_attention_heads"] = json!(0), "num_attention_heads"),
        (|c| c.config["num_hidden_layers"] = json!(4_000_000_000u32), "model.layers.1."),
        (|c| c.config["vocab_size"] = json!(4_000_000_000u32), "embed_tokens"),
        (|c| c.config["rope_scaling"] = json!({"type": "yarn"}), "yarn"),
        (|c| c.config["tie_word_embeddings"] = json!(false), "lm_head"),
        (|c| drop(c.shapes.insert("model.bias".into(), vec![1])), "model.bias"),
        (|c| c.tokenizer["model"]["vocab"]["c"] = json!(6), "token 6"),
        (|c| c.tokenizer["pre_tokenizer"] = json!({"type": "Metaspace"}), "pre-tokenizer"),
    ];
    for (change, cause) in cases {
        let folder = tempfile::tempdir().unwrap();
        let mut checkpoint = SafetensorsModel::default();
        change(&mut checkpoint);
        checkpoint.write(folder.path());
        let error = import(folder.path()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn damaged_weights_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    SafetensorsModel::default().write(folder.path());
    let path = folder.path().join("model.safetensors");
    let whole = fs::read(&path).unwrap();
    let error = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        import(folder.path()).unwrap_err().to_string()
    };
    for keep in [0, 7, 100, whole.len() - 1] {
        assert!(error(&whole[..keep]).contains("truncated"));
    }
    assert!(error(b"version https://git-lfs.github.com/spec/v1").contains("not a safetensors file"));
    assert!(error(&[&whole[..whole.len() - 2], &[0xFF; 2]].concat()).contains("NaN"));
}
