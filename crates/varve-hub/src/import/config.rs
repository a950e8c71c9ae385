//! The settings and tensors that all importable checkpoints share, and where they go in a GGUF.

use serde::Deserialize;
use varve_gguf::Metadata;

use super::Conversion;
use super::safetensors::{Source, SourceTensors};

const OUTPUT: &str = "lm_head.weight";

/// What one architecture adds to the shared part. It is read from the same `config.json`.
pub trait Architecture {
    /// Adds its own settings to `metadata`, and returns the tensors that follow from them alone.
    fn describe(&self, config: &Config, metadata: &mut Metadata) -> Result<Vec<Conversion>, String>;

    /// The tensors of the block that follows a layer's attention.
    fn feed_forward(&self, config: &Config, layer: &mut LayerTensors) -> Result<Vec<Conversion>, String>;
}

/// The part of `config.json` that all of them have.
#[derive(Deserialize)]
pub struct Config {
    pub model_type: String,
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub intermediate_size: u32,
    num_hidden_layers: u32,
    num_attention_heads: u32,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    max_position_embeddings: u32,
    rms_norm_eps: f32,
    hidden_act: String,
    #[serde(default)]
    tie_word_embeddings: bool,
    /// Older files have the base here, and newer ones in `rope_parameters`.
    rope_theta: Option<f32>,
    rope_parameters: Option<Rope>,
    /// The older name of `rope_parameters`. A file may have both.
    rope_scaling: Option<Rope>,
}

#[derive(Deserialize)]
pub struct Rope {
    rope_type: Option<String>,
    /// Likewise for `rope_type`.
    r#type: Option<String>,
    rope_theta: Option<f32>,
    /// The settings of its type.
    #[serde(flatten)]
    pub scaling: serde_json::Value,
}

/// The tensors of one layer that have not been taken yet.
pub struct LayerTensors<'a> {
    index: u32,
    tensors: &'a mut SourceTensors,
}

impl LayerTensors<'_> {
    /// Removes the checkpoint's tensor `name`, whose shape has the outermost dimension first.
    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<Source, String> {
        self.tensors.take(&format!("model.layers.{}.{name}.weight", self.index), shape)
    }

    /// All of `source`, as the GGUF's tensor `name`.
    pub fn named(&self, name: &str, source: Source) -> Conversion {
        Conversion::new(format!("blk.{}.{name}.weight", self.index), source)
    }

    /// Turns the checkpoint's tensor `from` into the GGUF's tensor `to`.
    pub fn rename(&mut self, from: &str, to: &str, shape: &[usize]) -> Result<Conversion, String> {
        let source = self.take(from, shape)?;
        Ok(self.named(to, source))
    }
}

impl Config {
    /// Adds the settings to `metadata`, and accounts for every tensor of the checkpoint.
    pub fn plan(
        &self,
        architecture: &dyn Architecture,
        tensors: &mut SourceTensors,
        metadata: &mut Metadata,
    ) -> Result<Vec<Conversion>, String> {
        self.describe(metadata)?;
        let hidden = self.hidden_size as usize;
        let table = [self.vocab_size as usize, hidden];
        let mut plan = vec![
            Conversion::new("token_embd.weight".into(), tensors.take("model.embed_tokens.weight", &table)?),
            Conversion::new("output_norm.weight".into(), tensors.take("model.norm.weight", &[hidden])?),
        ];
        if !self.tie_word_embeddings {
            plan.push(Conversion::new("output.weight".into(), tensors.take(OUTPUT, &table)?));
        }
        for index in 0..self.num_hidden_layers {
            let layer = &mut LayerTensors { index, tensors };
            plan.extend(self.attention_and_norms(layer)?);
            plan.extend(architecture.feed_forward(self, layer)?);
        }
        plan.extend(architecture.describe(self, metadata)?);
        match tensors.names().find(|&name| name != OUTPUT) {
            Some(name) => Err(format!("this variant, with a tensor `{name}`, is not supported")),
            None => Ok(plan),
        }
    }

    pub fn head_size(&self) -> u32 {
        self.head_dim.or(self.hidden_size.checked_div(self.num_attention_heads)).unwrap_or(0)
    }

    pub fn rope_base(&self) -> Result<f32, String> {
        let base = self.ropes().find_map(|rope| rope.rope_theta).or(self.rope_theta);
        Ok(base.ok_or("`rope_theta` is missing")?)
    }

    /// The rope's settings if it is scaled. Scaling of a type that is not among the `supported` is an error.
    pub fn scaled_rope(&self, supported: &[&str]) -> Result<Option<&Rope>, String> {
        let mut scaled = None;
        for rope in self.ropes() {
            let kind = rope.rope_type.as_ref().or(rope.r#type.as_ref()).ok_or("`rope_type` is missing")?;
            if supported.contains(&kind.as_str()) {
                scaled = Some(rope);
            } else if kind != "default" {
                return Err(format!("the rope type {kind:?} is not supported"));
            }
        }
        Ok(scaled)
    }

    /// The name in a GGUF of one of the architecture's settings.
    pub fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.model_type)
    }

    fn ropes(&self) -> impl Iterator<Item = &Rope> {
        self.rope_parameters.iter().chain(&self.rope_scaling)
    }

    fn kv_heads(&self) -> u32 {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    fn describe(&self, metadata: &mut Metadata) -> Result<(), String> {
        let head_size = self.head_size();
        if head_size == 0 || head_size % 2 == 1 {
            return Err("`hidden_size` is not `num_attention_heads` heads of an even size".into());
        }
        // Every other size is then checked against a tensor, before anything is computed from it.
        if self.num_hidden_layers == 0 {
            return Err("`num_hidden_layers` is 0".into());
        }
        if self.hidden_act != "silu" {
            return Err(format!("the activation {:?} is not supported", self.hidden_act));
        }
        let counts = [
            ("vocab_size", self.vocab_size),
            ("block_count", self.num_hidden_layers),
            ("context_length", self.max_position_embeddings),
            ("embedding_length", self.hidden_size),
            ("feed_forward_length", self.intermediate_size),
            ("attention.head_count", self.num_attention_heads),
            ("attention.head_count_kv", self.kv_heads()),
            ("attention.key_length", head_size),
            ("attention.value_length", head_size),
            ("rope.dimension_count", head_size),
        ];
        counts.into_iter().for_each(|(key, value)| metadata.set(self.key(key), value));
        metadata.set(self.key("rope.freq_base"), self.rope_base()?);
        metadata.set(self.key("attention.layer_norm_rms_epsilon"), self.rms_norm_eps);
        Ok(())
    }

    fn attention_and_norms(&self, layer: &mut LayerTensors) -> Result<[Conversion; 6], String> {
        let hidden = self.hidden_size as usize;
        let head_size = self.head_size() as usize;
        let width = self.num_attention_heads as usize * head_size;
        let kv_width = self.kv_heads() as usize * head_size;
        // The checkpoint rotates a head's value i with value i + half; a GGUF makes them neighbours.
        let paired = |conversion: Conversion| {
            let origin = |row: usize| row - row % head_size + row % head_size / 2 + row % 2 * (head_size / 2);
            let rows = (0..conversion.info.shape[1]).map(|row| origin(row)..origin(row) + 1).collect();
            Conversion { rows, ..conversion }
        };
        Ok([
            layer.rename("input_layernorm", "attn_norm", &[hidden])?,
            paired(layer.rename("self_attn.q_proj", "attn_q", &[width, hidden])?),
            paired(layer.rename("self_attn.k_proj", "attn_k", &[kv_width, hidden])?),
            layer.rename("self_attn.v_proj", "attn_v", &[kv_width, hidden])?,
            layer.rename("self_attn.o_proj", "attn_output", &[hidden, width])?,
            layer.rename("post_attention_layernorm", "ffn_norm", &[hidden])?,
        ])
    }
}
