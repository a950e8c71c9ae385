//! Notes on options that ask for more than there is, so that the plan has another value.

use crate::{Plan, PlanOptions};

pub fn prefill(plan: &Plan, options: &PlanOptions) -> Option<String> {
    let rows = plan.stages[0].spec.prefill_rows;
    let given = options.prefill.filter(|&given| given != rows)?;
    Some(format!("--prefill {given} is more than the contexts hold, so a chunk has {rows} tokens"))
}

pub fn expert_cache(plan: &Plan, options: &PlanOptions) -> Option<String> {
    let given = options.expert_cache?;
    let fewer = plan.gpus().filter(|gpu| gpu.expert_slots != given);
    let fewer: Vec<_> = fewer.map(|gpu| format!("{} on GPU {}", gpu.expert_slots, gpu.index)).collect();
    (!fewer.is_empty()).then(|| {
        format!("--expert-cache {given} is more than the experts that there are: {}", fewer.join(", "))
    })
}

pub fn prefetch(plan: &Plan, options: &PlanOptions) -> Option<String> {
    let given = options.prefetch.filter(|&given| given > 0)?;
    plan.gpus().all(|gpu| gpu.prefetch == 0).then(|| {
        format!("--prefetch {given} has no effect: it needs experts in RAM, slots that can take them, and two layers")
    })
}

pub fn kv_resident(plan: &Plan, options: &PlanOptions, is_sparse: bool) -> Option<String> {
    let tokens = plan.kv_tokens();
    let planned = plan.gpus().find_map(|gpu| gpu.resident_cells).unwrap_or(tokens);
    let given = options.kv_resident.filter(|&given| given != 0 && given != planned)?;
    let cause = if !is_sparse {
        "dense attention cannot stream its KV"
    } else if given > tokens {
        "it is more than the KV pool"
    } else {
        "so small a KV pool is not streamed"
    };
    Some(format!("--kv-resident {given} has no effect: {cause}, and all {tokens} tokens stay in VRAM"))
}
