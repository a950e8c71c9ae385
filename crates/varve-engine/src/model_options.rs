//! Applies the options for the KV format, the rope and the dense matrices, which change the model's program.

use varve_gguf::Bytes;
use varve_model::{DenseQuant, Model};
use varve_plan::PlanError;

use crate::Result;
use crate::options::Options;

/// The longest context that Qwen3.8-Flash-Next's makers vouch for; YaRN is not chosen for more.
const MAX_AUTOMATIC_CONTEXT: usize = 1 << 20;

/// Sets the KV format, and YaRN if the options ask for it or for a context that needs it.
pub fn apply_kv_and_rope(model: &mut Model, options: &Options) -> Result<()> {
    model.set_kv_format(options.plan.kv)?;
    let needs_yarn = model.program.context_length + 1..=MAX_AUTOMATIC_CONTEXT;
    let most = model.program.context_length.max(MAX_AUTOMATIC_CONTEXT);
    if let Some(factor) = options.model.rope_scale {
        model.set_yarn(factor)?;
    } else if let Some(context) = options.plan.max_context.filter(|&context| context > most) {
        let reason = format!("expected 1 to {most}, got {context}; a longer context needs --rope-scale");
        return Err(PlanError::Refused { option: "--max-context", reason }.into());
    } else if let Some(context) = options.plan.max_context.filter(|context| needs_yarn.contains(context)) {
        let trained = model.trained_context();
        let factor = context.div_ceil(trained);
        model.set_yarn(factor as f64)?;
        tracing::info!(
            "{context} tokens pass the trained context of {trained}, so the rope is stretched by YaRN with a factor of {factor}"
        );
    }
    Ok(())
}

/// Gives the dense matrices the format that the options ask for, and returns all bytes that are yet to be computed.
pub fn apply_dense_quant(model: &mut Model, options: &Options) -> Vec<Bytes> {
    if options.model.dense_quant == DenseQuant::None {
        return model.weights.gathered.clone();
    }
    let quantized = model.quantize_dense(options.plan.threads.unwrap_or_else(varve_cpu::physical_cores));
    if quantized.is_empty() {
        tracing::warn!(
            "--dense-quant changes nothing: the model has no BF16 or F16 matrix that it applies to"
        );
    }
    [quantized, model.weights.gathered.clone()].concat()
}
