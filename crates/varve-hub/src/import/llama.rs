//! Where the feed-forward blocks and the rope scaling of a Llama checkpoint go in a GGUF.

use std::f64::consts::TAU;

use serde::Deserialize;
use varve_gguf::Metadata;

use super::Conversion;
use super::config::{Architecture, Config, LayerTensors};

pub struct Llama;

/// The rope type `llama3`. It slows the pairs that turn less often than `low_freq_factor` times over the original
/// context by `factor`, leaves those that turn more often than `high_freq_factor` times, and blends between them.
#[derive(Deserialize)]
struct Scaling {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: f64,
}

impl Scaling {
    fn divisor(&self, frequency: f64) -> f64 {
        let turns = self.original_max_position_embeddings * frequency / TAU;
        let kept =
            ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0.0, 1.0);
        1.0 / ((1.0 - kept) / self.factor + kept)
    }
}

impl Architecture for Llama {
    fn describe(&self, config: &Config, _: &mut Metadata) -> Result<Vec<Conversion>, String> {
        let Some(rope) = config.scaled_rope(&["llama3"])? else { return Ok(Vec::new()) };
        let scaling =
            Scaling::deserialize(&rope.scaling).map_err(|cause| format!("the rope's scaling: {cause}"))?;
        if scaling.factor <= 0.0 || scaling.high_freq_factor < scaling.low_freq_factor {
            return Err(
                "the rope's `factor` is not above 0, or its `high_freq_factor` is below the low one".into()
            );
        }
        let base = f64::from(config.rope_base()?);
        let pairs = config.head_size() / 2;
        let divisors =
            (0..pairs).map(|pair| scaling.divisor(base.powf(-f64::from(pair) / f64::from(pairs))) as f32);
        Ok(vec![Conversion::of_values("rope_freqs.weight".into(), divisors.collect())])
    }

    fn feed_forward(&self, config: &Config, layer: &mut LayerTensors) -> Result<Vec<Conversion>, String> {
        let hidden = config.hidden_size as usize;
        let width = config.intermediate_size as usize;
        Ok(vec![
            layer.rename("mlp.gate_proj", "ffn_gate", &[width, hidden])?,
            layer.rename("mlp.up_proj", "ffn_up", &[width, hidden])?,
            layer.rename("mlp.down_proj", "ffn_down", &[hidden, width])?,
        ])
    }
}
