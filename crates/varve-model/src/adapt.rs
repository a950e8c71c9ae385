//! What a user may change about a model: the format of its KV cache, and the reach of its rope.

use std::sync::Arc;

use varve_device::{Attention, KV_GROUP, KvFormat, Op};

use crate::rope::{MAX_CONTEXT, with_yarn};
use crate::{Error, Model, Result};

impl Model {
    fn attentions(&mut self) -> impl Iterator<Item = &mut Attention> {
        let program = Arc::make_mut(&mut self.program);
        let layers = program.layers.iter_mut().chain(program.draft.as_mut().map(|draft| &mut draft.layer));
        layers
            .flat_map(|layer| &mut layer.ops)
            .filter_map(|op| if let Op::Attention(op) = op { Some(&mut **op) } else { None })
    }

    /// Stores keys and values in another format than halves.
    pub fn set_kv_format(&mut self, format: KvFormat) -> Result<()> {
        for attention in self.attentions() {
            if format != KvFormat::Fp16 && !attention.head_size.is_multiple_of(KV_GROUP) {
                let size = attention.head_size;
                return Err(Error::Unsupported(format!(
                    "--kv {format} needs heads of a multiple of {KV_GROUP} values, but this model's have {size}"
                )));
            }
            attention.kv_format = format;
        }
        Ok(())
    }

    /// Stretches the context by `factor` with YaRN, in place of any scaling that the file has.
    pub fn set_yarn(&mut self, factor: f64) -> Result<()> {
        let unscaled = self.unscaled_rope;
        let context = unscaled.context as f64 * factor;
        if !(factor >= 1.0 && context <= MAX_CONTEXT as f64) {
            let most = MAX_CONTEXT / unscaled.context;
            return Err(Error::Unsupported(format!("--rope-scale: expected 1 to {most}, got {factor}")));
        }
        self.attentions().for_each(|attention| attention.rope = with_yarn(&attention.rope, unscaled, factor));
        Arc::make_mut(&mut self.program).context_length = context as usize;
        Ok(())
    }

    /// The positions that the model was trained on, before any scaling.
    pub fn trained_context(&self) -> usize {
        self.unscaled_rope.context
    }
}
