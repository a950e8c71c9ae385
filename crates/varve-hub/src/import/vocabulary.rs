//! Turns `tokenizer.json` and `tokenizer_config.json` into a GGUF's `tokenizer.*` keys.

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use varve_gguf::Metadata;

use super::read_json;
use crate::files::if_found;
use crate::{Error, Result};

/// The values of `tokenizer.ggml.token_type`.
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;

const LLAMA3_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Deserialize)]
struct TokenizerFile {
    added_tokens: Vec<AddedToken>,
    normalizer: Option<Value>,
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    model: BytePairs,
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    special: bool,
}

#[derive(Deserialize)]
struct BytePairs {
    vocab: HashMap<String, usize>,
    merges: Vec<Merge>,
    #[serde(default)]
    ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Line(String),
    Pair(String, String),
}

/// `size` is the number of rows in the embedding; ids without a token are padding.
pub fn add(folder: &Path, size: usize, metadata: &mut Metadata) -> Result<()> {
    let path = folder.join("tokenizer.json");
    let file: TokenizerFile = read_json(&path)?;
    let rule = split_rule(&file).filter(|_| file.normalizer.is_none());
    let rule =
        rule.ok_or_else(|| Error::import(&path, "its normalizer or pre-tokenizer is not supported"))?;

    let processors = steps(&file.post_processor, "processors");
    let adds_start = processors.iter().any(|step| step["single"][0]["SpecialToken"].is_object());

    let mut tokens: Vec<(String, i32)> = (0..size).map(|id| (format!("[PAD{id}]"), UNUSED)).collect();
    let learned = file.model.vocab.into_iter().map(|(text, id)| (id, text, NORMAL));
    let added = (file.added_tokens.into_iter())
        .map(|token| (token.id, token.content, if token.special { CONTROL } else { USER_DEFINED }));
    for (id, text, kind) in learned.chain(added) {
        let beyond = || Error::import(&path, format!("token {id} is beyond the model's {size}"));
        *tokens.get_mut(id).ok_or_else(beyond)? = (text, kind);
    }
    let (texts, kinds): (Vec<String>, Vec<i32>) = tokens.into_iter().unzip();
    let merges = file.model.merges.into_iter().map(|merge| match merge {
        Merge::Line(line) => line,
        Merge::Pair(left, right) => format!("{left} {right}"),
    });
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", rule);
    add_settings(folder, &texts, adds_start, metadata)?;
    metadata.set("tokenizer.ggml.tokens", texts);
    metadata.set("tokenizer.ggml.token_type", kinds);
    metadata.set("tokenizer.ggml.merges", merges.collect::<Vec<_>>());
    Ok(())
}

/// The steps of a `Sequence`, which lists them under `key`, or else the one step.
fn steps<'a>(stage: &'a Value, key: &str) -> &'a [Value] {
    stage[key].as_array().map_or(std::slice::from_ref(stage), Vec::as_slice)
}

/// The `tokenizer.ggml.pre` that cuts text as this tokenizer does.
fn split_rule(file: &TokenizerFile) -> Option<&'static str> {
    let is_byte_level = |step: &Value| step["type"] == "ByteLevel" && step["add_prefix_space"] == false;
    let is_gpt2 = |step: &Value| is_byte_level(step) && step["use_regex"] != false;
    let isolates_digits = |step: &Value| step["type"] == "Digits" && step["individual_digits"] == true;
    let is_llama3 =
        |step: &Value| step["pattern"]["Regex"] == LLAMA3_PATTERN && step["behavior"] == "Isolated";
    match (steps(&file.pre_tokenizer, "pretokenizers"), file.model.ignore_merges) {
        ([only], false) if is_gpt2(only) => Some("gpt-2"),
        ([first, second], false) if isolates_digits(first) && is_gpt2(second) => Some("refact"),
        ([first, second], true) if is_llama3(first) && is_byte_level(second) && !is_gpt2(second) => {
            Some("llama-bpe")
        }
        _ => None,
    }
}

/// `adds_start` says whether the tokenizer's post-processor puts a token before every text.
fn add_settings(folder: &Path, tokens: &[String], adds_start: bool, metadata: &mut Metadata) -> Result<()> {
    let settings: Value = read_json(&folder.join("tokenizer_config.json"))?;
    for (setting, key) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
        let token = &settings[format!("{setting}_token")];
        let text = token.as_str().or(token["content"].as_str());
        if let Some(id) = tokens.iter().position(|token| Some(token.as_str()) == text) {
            metadata.set(format!("tokenizer.ggml.{key}_token_id"), id as u32);
        }
    }
    metadata.set("tokenizer.ggml.add_bos_token", adds_start || settings["add_bos_token"] == true);
    let path = folder.join("chat_template.jinja");
    let own_file = if_found(std::fs::read_to_string(&path)).map_err(Error::file("read", &path))?;
    if let Some(template) = own_file.as_deref().or(settings["chat_template"].as_str()) {
        metadata.set("tokenizer.chat_template", template);
    }
    Ok(())
}
