//! Where each setting and tensor of a Granite MoE checkpoint goes in a GGUF.

use serde::Deserialize;
use varve_gguf::Metadata;
use varve_quant::Format;

use super::Conversion;
use super::safetensors::{Source, SourceTensors};

pub const ARCHITECTURE: &str = "granitemoe";
const OUTPUT: &str = "lm_head.weight";

/// The part of `config.json` that decides the model's arithmetic.
#[derive(Deserialize)]
pub struct Config {
    vocab_size: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u32,
    num_attention_heads: u32,
    num_key_value_heads: u32,
    num_local_experts: u32,
    num_experts_per_tok: u32,
    max_position_embeddings: u32,
    rms_norm_eps: f32,
    attention_multiplier: f32,
    embedding_multiplier: f32,
    residual_multiplier: f32,
    logits_scaling: f32,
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
struct Rope {
    rope_type: Option<String>,
    /// Likewise for `rope_type`.
    r#type: Option<String>,
    rope_theta: Option<f32>,
}

impl Config {
    pub fn vocabulary_size(&self) -> usize {
        self.vocab_size as usize
    }

    /// Adds the settings to `metadata`, and accounts for every tensor of the checkpoint.
    pub fn plan(
        &self,
        tensors: &mut SourceTensors,
        metadata: &mut Metadata,
    ) -> Result<Vec<Conversion>, String> {
        self.describe(metadata)?;
        let hidden = self.hidden_size as usize;
        let table = [self.vocabulary_size(), hidden];
        let mut plan = vec![
            Conversion::new("token_embd.weight".into(), tensors.take("model.embed_tokens.weight", &table)?),
            Conversion::new("output_norm.weight".into(), tensors.take("model.norm.weight", &[hidden])?),
        ];
        if !self.tie_word_embeddings {
            plan.push(Conversion::new("output.weight".into(), tensors.take(OUTPUT, &table)?));
        }
        for layer in 0..self.num_hidden_layers {
            plan.extend(self.layer(layer, tensors)?);
        }
        match tensors.names().find(|&name| name != OUTPUT) {
            Some(name) => Err(format!("this variant, with a tensor `{name}`, is not supported")),
            None => Ok(plan),
        }
    }

    fn head_size(&self) -> u32 {
        self.hidden_size.checked_div(self.num_attention_heads).unwrap_or(0)
    }

    fn describe(&self, metadata: &mut Metadata) -> Result<(), String> {
        let head_size = self.head_size();
        if head_size == 0 || head_size % 2 == 1 || head_size * self.num_attention_heads != self.hidden_size {
            return Err("`hidden_size` is not `num_attention_heads` heads of an even size".into());
        }
        if self.hidden_act != "silu" {
            return Err(format!("the activation {:?} is not supported", self.hidden_act));
        }
        let mut ropes = self.rope_parameters.iter().chain(&self.rope_scaling);
        for rope in ropes.clone() {
            let kind = rope.rope_type.as_ref().or(rope.r#type.as_ref()).ok_or("`rope_type` is missing")?;
            if kind != "default" {
                return Err(format!("the rope type {kind:?} is not supported"));
            }
        }
        let rope_base =
            ropes.find_map(|rope| rope.rope_theta).or(self.rope_theta).ok_or("`rope_theta` is missing")?;
        let counts = [
            ("vocab_size", self.vocab_size),
            ("block_count", self.num_hidden_layers),
            ("context_length", self.max_position_embeddings),
            ("embedding_length", self.hidden_size),
            ("feed_forward_length", self.intermediate_size),
            ("attention.head_count", self.num_attention_heads),
            ("attention.head_count_kv", self.num_key_value_heads),
            ("rope.dimension_count", head_size),
            ("expert_count", self.num_local_experts),
            ("expert_used_count", self.num_experts_per_tok),
        ];
        let factors = [
            ("rope.freq_base", rope_base),
            ("attention.layer_norm_rms_epsilon", self.rms_norm_eps),
            ("attention.scale", self.attention_multiplier),
            ("embedding_scale", self.embedding_multiplier),
            ("residual_scale", self.residual_multiplier),
            ("logit_scale", self.logits_scaling),
        ];
        counts.into_iter().for_each(|(key, value)| metadata.set(format!("{ARCHITECTURE}.{key}"), value));
        factors.into_iter().for_each(|(key, value)| metadata.set(format!("{ARCHITECTURE}.{key}"), value));
        Ok(())
    }

    fn layer(&self, layer: u32, tensors: &mut SourceTensors) -> Result<[Conversion; 10], String> {
        let hidden = self.hidden_size as usize;
        let width = self.intermediate_size as usize;
        let experts = self.num_local_experts as usize;
        let head_size = self.head_size() as usize;
        let kv_heads = self.num_key_value_heads as usize;
        let mut take =
            |name: &str, shape: &[usize]| tensors.take(&format!("model.layers.{layer}.{name}.weight"), shape);
        let plain = |name: &str, source| Conversion::new(format!("blk.{layer}.{name}.weight"), source);

        // The checkpoint rotates a head's value i with value i + half; a GGUF makes them neighbours.
        let paired = |name, source: Source| {
            let origin = |row: usize| row - row % head_size + row % head_size / 2 + row % 2 * (head_size / 2);
            let rows = (0..source.shape[0]).map(|row| origin(row)..origin(row) + 1).collect();
            Conversion { rows, ..plain(name, source) }
        };
        // Each expert's gate rows are followed by its up rows.
        let gate_up = take("block_sparse_moe.input_linear", &[experts, 2 * width, hidden])?;
        let half = |name, half: usize| {
            let mut conversion = plain(name, gate_up.clone());
            conversion.info.shape[1] = width;
            let starts = (0..experts).map(|expert| (2 * expert + half) * width);
            Conversion { rows: starts.map(|start| start..start + width).collect(), ..conversion }
        };
        // Rounding the router would change which experts are chosen.
        let mut router = plain("ffn_gate_inp", take("block_sparse_moe.router.layer", &[experts, hidden])?);
        router.info.format = Format::F32;

        Ok([
            plain("attn_norm", take("input_layernorm", &[hidden])?),
            paired("attn_q", take("self_attn.q_proj", &[hidden, hidden])?),
            paired("attn_k", take("self_attn.k_proj", &[kv_heads * head_size, hidden])?),
            plain("attn_v", take("self_attn.v_proj", &[kv_heads * head_size, hidden])?),
            plain("attn_output", take("self_attn.o_proj", &[hidden, hidden])?),
            plain("ffn_norm", take("post_attention_layernorm", &[hidden])?),
            router,
            half("ffn_gate_exps", 0),
            half("ffn_up_exps", 1),
            plain("ffn_down_exps", take("block_sparse_moe.output_linear", &[experts, hidden, width])?),
        ])
    }
}
