//! The bytes that the mean decode step reads.

use std::fmt;

use serde::Serialize;
use varve_engine::{DecodeReads, Plan, Reads};

#[derive(Serialize)]
pub struct StepReads {
    /// Always true: no counter of the hardware is behind these figures.
    computed: bool,
    memory: &'static str,
    steps: u64,
    total_bytes: u64,
    /// The sum over the stages.
    #[serde(flatten)]
    parts: Reads,
    stages: Vec<Reads>,
}

impl StepReads {
    /// `None` if there was no decode step.
    pub fn mean_of(&DecodeReads { steps, ref stages }: &DecodeReads, plan: &Plan) -> Option<Self> {
        let mean = |sum: &Reads| Reads {
            dense_bytes: sum.dense_bytes / steps,
            expert_bytes: sum.expert_bytes / steps,
            kv_bytes: sum.kv_bytes / steps,
            state_bytes: sum.state_bytes / steps,
        };
        (steps > 0).then(|| {
            let stages: Vec<_> = stages.iter().map(mean).collect();
            let mut parts = Reads::default();
            stages.iter().for_each(|&stage| parts += stage);
            let memory = if plan.gpus().next().is_some() { "VRAM" } else { "RAM" };
            StepReads { computed: true, memory, steps, total_bytes: parts.total_bytes(), parts, stages }
        })
    }
}

impl fmt::Display for StepReads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Reads { dense_bytes, expert_bytes, kv_bytes, state_bytes } = self.parts;
        let [total, dense, experts, kv, state] =
            [self.total_bytes, dense_bytes, expert_bytes, kv_bytes, state_bytes]
                .map(|bytes| bytes as f64 / 1e6);
        write!(
            f,
            "step    {total:>9.1} MB      from {}, computed: {dense:.1} dense, {experts:.1} experts, {kv:.1} KV, \
             {state:.1} state",
            self.memory
        )
    }
}
