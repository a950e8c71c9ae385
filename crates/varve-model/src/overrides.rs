//! What a user may override in a model: the format of its KV cache, and its RoPE scaling.

use std::sync::Arc;

use varve_device::{KV_GROUP, KvFormat};

use crate::rope::{MAX_CONTEXT, with_yarn};
use crate::{Error, Model, Result};

impl Model {
    /// Stores keys and values in `format` instead of f16.
    pub fn set_kv_format(&mut self, format: KvFormat) -> Result<()> {
        Arc::make_mut(&mut self.program).set_kv_format(format).map_err(|size| {
            Error::Unsupported(format!(
                "--kv {format} needs heads of a multiple of {KV_GROUP} values, but this model's have {size}"
            ))
        })
    }

    /// Stretches the context by `factor` with YaRN, in place of any scaling that the file has.
    pub fn set_yarn(&mut self, factor: f64) -> Result<()> {
        if self.program.layers.iter().filter_map(|layer| layer.attention()).any(|op| op.relative.is_some()) {
            return Err(Error::Unsupported("--rope-scale: this model has no rope".to_owned()));
        }
        let unscaled = &self.unscaled_rope;
        let context = unscaled.context as f64 * factor;
        if !(factor >= 1.0 && context <= MAX_CONTEXT as f64) {
            let max_factor = MAX_CONTEXT / unscaled.context;
            return Err(Error::Unsupported(format!(
                "--rope-scale: expected 1 to {max_factor}, got {factor}"
            )));
        }
        let program = Arc::make_mut(&mut self.program);
        for attention in program.attentions_mut() {
            attention.rope = with_yarn(&attention.rope, unscaled, factor);
        }
        program.context_length = context as usize;
        Ok(())
    }

    /// The positions that the model was trained on, before any scaling.
    pub fn trained_context(&self) -> usize {
        self.unscaled_rope.context
    }
}
