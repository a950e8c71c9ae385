//! Where the experts and the factors of a Granite MoE checkpoint go in a GGUF.

use serde::Deserialize;
use varve_gguf::Metadata;
use varve_quant::Format;

use super::Conversion;
use super::config::{Architecture, Config, LayerTensors};

#[derive(Deserialize)]
pub struct GraniteMoe {
    num_local_experts: u32,
    num_experts_per_tok: u32,
    attention_multiplier: f32,
    embedding_multiplier: f32,
    residual_multiplier: f32,
    logits_scaling: f32,
}

impl Architecture for GraniteMoe {
    fn describe(&self, config: &Config, metadata: &mut Metadata) -> Result<Vec<Conversion>, String> {
        config.scaled_rope(&[])?;
        metadata.set(config.key("expert_count"), self.num_local_experts);
        metadata.set(config.key("expert_used_count"), self.num_experts_per_tok);
        metadata.set(config.key("attention.scale"), self.attention_multiplier);
        metadata.set(config.key("embedding_scale"), self.embedding_multiplier);
        metadata.set(config.key("residual_scale"), self.residual_multiplier);
        metadata.set(config.key("logit_scale"), self.logits_scaling);
        Ok(Vec::new())
    }

    fn feed_forward(&self, config: &Config, layer: &mut LayerTensors) -> Result<Vec<Conversion>, String> {
        let hidden = config.hidden_size as usize;
        let width = config.intermediate_size as usize;
        let experts = self.num_local_experts as usize;
        // Rounding the router would change which experts are chosen.
        let mut router = layer.rename("block_sparse_moe.router.layer", "ffn_gate_inp", &[experts, hidden])?;
        router.info.format = Format::F32;
        let down =
            layer.rename("block_sparse_moe.output_linear", "ffn_down_exps", &[experts, hidden, width])?;
        // Each expert's gate rows are followed by its up rows.
        let gate_up = layer.take("block_sparse_moe.input_linear", &[experts, 2 * width, hidden])?;
        let half = |name, half: usize| {
            let mut conversion = layer.named(name, gate_up.clone());
            conversion.info.shape[1] = width;
            let starts = (0..experts).map(|expert| (2 * expert + half) * width);
            Conversion { rows: starts.map(|start| start..start + width).collect(), ..conversion }
        };
        Ok(vec![router, half("ffn_gate_exps", 0), half("ffn_up_exps", 1), down])
    }
}
