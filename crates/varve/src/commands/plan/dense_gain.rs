//! What `--dense-quant` gains, from a second plan without it.

use serde::Serialize;
use varve_engine::{DenseQuant, Hardware, Model, Options, Plan};

use crate::system_info::GIB;

/// The difference from the plan without the option.
#[derive(Serialize)]
pub struct DenseGain {
    format: String,
    /// This and the next are `None` if the model does not fit without the option.
    saved_bytes: Option<u64>,
    decode_tok_s_without: Option<f64>,
}

fn weight_bytes(plan: &Plan) -> u64 {
    plan.cpu_weight_bytes + plan.gpus().map(|gpu| gpu.dense_bytes).sum::<u64>()
}

impl DenseGain {
    /// `None` unless `plan` was made with the option.
    pub fn of(plan: &Plan, model: Model, hardware: &Hardware, options: &Options) -> Option<Self> {
        let mut plain = options.clone();
        let format = std::mem::take(&mut plain.model.dense_quant);
        (format != DenseQuant::None).then(|| {
            let without = varve_engine::plan(model, hardware, &plain).ok();
            DenseGain {
                format: format.to_string(),
                saved_bytes: without
                    .as_ref()
                    .map(|without| weight_bytes(without).saturating_sub(weight_bytes(plan))),
                decode_tok_s_without: without.map(|without| without.predicted.decode_tok_s),
            }
        })
    }

    pub fn note(&self, plan: &Plan) -> String {
        let format = &self.format;
        let Some((saved_bytes, without)) = self.saved_bytes.zip(self.decode_tok_s_without) else {
            return format!("the model does not fit without --dense-quant {format}");
        };
        let saved = saved_bytes as f64 / GIB;
        let with = plan.predicted.decode_tok_s;
        format!(
            "--dense-quant {format} saves {saved:.2} GiB of weights: decode is estimated at {with:.0} tok/s with it \
             and {without:.0} without"
        )
    }
}
