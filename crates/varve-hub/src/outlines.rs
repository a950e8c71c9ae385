//! The catalogue's tensor tables, for planning before any download. The data is `outlines.json`.
//!
//! The formats of Flash-Next's experts are the published ones, though not which layer has which. All other formats
//! are chosen to give the file's size.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value as Json;
use varve_gguf::{Gguf, Metadata, TensorInfo, Value};
use varve_quant::Format;

use crate::Entry;

#[derive(Deserialize)]
struct Outlines {
    /// Sets of tensors: each one's name, role and shape.
    groups: BTreeMap<String, Vec<(String, String, Vec<usize>)>>,
    /// Metadata by architecture.
    architectures: BTreeMap<String, BTreeMap<String, Json>>,
    /// By catalogue name.
    models: BTreeMap<String, Outline>,
}

#[derive(Deserialize)]
struct Outline {
    architecture: String,
    /// What differs from the architecture's.
    #[serde(default)]
    metadata: BTreeMap<String, Json>,
    /// The groups outside the blocks.
    #[serde(default)]
    top: Vec<String>,
    /// Each group with the first, the step and the end of the blocks that have it.
    blocks: Vec<(String, [usize; 3])>,
    /// What the blocks' names start with.
    #[serde(default)]
    prefix: String,
    /// Each role's format, or several with their numbers of blocks: `"IQ2_S 34, IQ2_XXS 14"`. Other roles are F32.
    formats: BTreeMap<String, String>,
}

static OUTLINES: LazyLock<Outlines> =
    LazyLock::new(|| serde_json::from_str(include_str!("../outlines.json")).expect("the outlines are valid"));

/// Stands in a shape for the number of experts.
const EXPERTS: usize = 0;

impl Entry {
    /// The model's header with no weights, if the catalogue knows it. Its sizes are estimates.
    pub fn outline(&self) -> Option<Gguf> {
        let model = OUTLINES.models.get(&self.name)?;
        let mut metadata = Metadata::default();
        metadata.set("general.architecture", model.architecture.as_str());
        metadata.set("general.name", self.summary.as_str());
        for (key, value) in OUTLINES.architectures[&model.architecture].iter().chain(&model.metadata) {
            metadata.set(format!("{}.{key}", model.architecture), to_value(value));
        }
        let experts = metadata.get(&format!("{}.expert_count", model.architecture)).unwrap_or(0);
        if self.mmproj.is_some() {
            // All that a plan needs of the vocabulary.
            metadata.set("tokenizer.ggml.tokens", vec!["<|image_pad|>"]);
        }

        let in_blocks = model.blocks.iter().flat_map(|&(ref group, [first, step, end])| {
            (first..end)
                .step_by(step)
                .map(move |block| (group, format!("{}blk.{block}.", model.prefix), block))
        });
        let mut tensors = Vec::new();
        for (group, prefix, block) in model.top.iter().map(|group| (group, String::new(), 0)).chain(in_blocks)
        {
            tensors.extend(OUTLINES.groups[group].iter().map(|(name, role, shape)| TensorInfo {
                name: format!("{prefix}{name}"),
                shape: shape.iter().map(|&size| if size == EXPERTS { experts } else { size }).collect(),
                format: model.formats.get(role).map_or(Format::F32, |mix| format_in(mix, block)),
            }));
        }
        Gguf::outline(metadata, tensors)
    }
}

/// The formats of a mix are dealt to the blocks in a scattered order.
fn format_in(mix: &str, block: usize) -> Format {
    let mut deck = Vec::new();
    for part in mix.split(", ") {
        let (name, count) = part.split_once(' ').unwrap_or((part, "1"));
        let format = Format::ALL.into_iter().find(|format| format.name() == name).expect("a known format");
        deck.extend(vec![format; count.parse().expect("a number of blocks")]);
    }
    // The step is a prime, so that each entry is used once.
    deck[block * 29 % deck.len()]
}

fn to_value(json: &Json) -> Value {
    match json {
        Json::Array(values) => Value::Array(values.iter().map(to_value).collect()),
        Json::String(text) => text.as_str().into(),
        _ => json.as_u64().map_or_else(|| json.as_f64().expect("a number").into(), Value::from),
    }
}
