//! The cost model: from the time of a step on each stage to the speeds that a user sees. See `docs/planning.md`.

mod on_cpu;
mod on_gpu;

mod stage;
mod work;

use serde::Serialize;
use varve_device::Program;

pub use on_cpu::{CpuCost, CpuStageCost};
pub use on_gpu::GpuStageCost;

pub use work::{Workload, attended_cells, repeated_within};

pub use stage::StageCost;
use stage::{Chunk, DecodeStep};

/// The turn that plans are compared by: a prompt, an answer, and now and then a long prompt.
const PROMPT_TOKENS: usize = 4096;
const ANSWER_TOKENS: f64 = 512.0;
const LONG_PROMPT_TOKENS: usize = 32768;
const LONG_PROMPTS_PER_TURN: f64 = 1.0 / 8.0;
const SHORT_PROMPT_TOKENS: usize = 512;
/// Looking up a row's embedding and n-grams. Only a prompt's first chunk waits for that.
const INPUT_SECONDS: f64 = 8e-6;
/// The window that is assumed with a draft head, and the chance that a draft is accepted after those before it. That
/// makes 2.4 tokens a window, which is what others report for Flash-Next.
const DRAFT_WINDOW: usize = 4;
const ACCEPTANCE: f64 = 0.66;
/// A pass of the draft head, as a share of a one-row step.
const DRAFT_PASS_SHARE: f64 = 0.05;

/// The rows of a usual window, given the most that the plan allows.
pub fn draft_window(program: &Program, most: usize) -> usize {
    if program.draft.is_some() { DRAFT_WINDOW.min(most) } else { 1 }
}

/// Estimated speeds. All but one are without drafts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Predicted {
    /// Decode speed for one client, after a prompt of `prompt_tokens`.
    pub decode_tok_s: f64,
    /// The same with a draft head whose drafts are accepted as often as usual; `None` without one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drafted_tok_s: Option<f64>,
    /// Prefill speed for a prompt of `prompt_tokens`.
    pub prompt_tok_s: f64,
    /// 4,096, or the context if that is shorter.
    pub prompt_tokens: usize,
    /// Prefill speed for a prompt of `short_prompt_tokens`.
    pub short_prompt_tok_s: f64,
    /// 512, or the context if that is shorter.
    pub short_prompt_tokens: usize,
    /// Prefill speed for a prompt of `long_prompt_tokens`.
    pub long_prompt_tok_s: f64,
    /// 32,768, or the context if that is shorter.
    pub long_prompt_tokens: usize,
    /// Decode speed of `clients` clients together.
    pub clients_tok_s: f64,
    /// The number of sequences that run at once.
    pub clients: usize,
    /// What the planner minimises: a prompt, an answer of 512 tokens, half of which come when the context is half full,
    /// and an eighth of a long prompt.
    pub turn_seconds: f64,
}

/// Stages that steps pass through in order.
pub struct PipelineCost<'a> {
    pub stages: &'a [&'a dyn StageCost],
    pub prefill_rows: usize,
    pub max_context: usize,
    /// See [`draft_window`].
    pub window: usize,
}

impl PipelineCost<'_> {
    /// The time of the busiest GPU, given each stage's.
    fn bottleneck(&self, seconds: &[f64]) -> f64 {
        let of_gpu = |stage: &&dyn StageCost| -> f64 {
            let sharers = self.stages.iter().zip(seconds).filter(|(other, _)| other.gpu() == stage.gpu());
            sharers.map(|(_, seconds)| seconds).sum()
        };
        self.stages.iter().map(of_gpu).fold(0.0, f64::max)
    }

    /// The rows of each of a prompt's equal chunks.
    fn chunk_rows(&self, tokens: usize) -> f64 {
        tokens as f64 / tokens.div_ceil(self.prefill_rows) as f64
    }

    /// The first chunk passes every stage, and each further one follows at the pace of the busiest GPU.
    fn prefill_seconds(&self, tokens: usize) -> f64 {
        let rows = self.chunk_rows(tokens);
        let tokens = tokens as f64;
        let chunk = Chunk { rows, context: tokens / 2.0 };
        let seconds: Vec<_> = self.stages.iter().map(|stage| stage.prefill(chunk)).collect();
        rows * INPUT_SECONDS + seconds.iter().sum::<f64>() + (tokens / rows - 1.0) * self.bottleneck(&seconds)
    }

    /// The time in which each of `clients` gets a token. Groups overlap, as far as the GPUs and the workers allow.
    fn round_seconds(&self, clients: usize, groups: usize) -> f64 {
        let size = clients.div_ceil(groups);
        let context = self.max_context.min(PROMPT_TOKENS);
        let step = DecodeStep { clients: size as f64, window: 1.0, context: context as f64 };
        let times: Vec<_> = self.stages.iter().map(|stage| stage.decode(step)).collect();
        let seconds: Vec<_> = times.iter().map(|time| time.seconds).collect();
        let busiest = self.bottleneck(&seconds).max(times.iter().map(|time| time.cpu_seconds).sum());
        seconds.iter().sum::<f64>().max(clients as f64 / size as f64 * busiest)
    }

    /// The time of one client's token after `context` tokens, with drafts where they pay.
    fn token_seconds(&self, context: usize) -> f64 {
        let step_seconds = |window: usize| {
            let step = DecodeStep { clients: 1.0, window: window as f64, context: context as f64 };
            self.stages.iter().map(|stage| stage.decode(step).seconds).sum::<f64>()
        };
        let plain = step_seconds(1);
        if self.window == 1 {
            return plain;
        }
        let tokens = (1.0 - ACCEPTANCE.powi(self.window as i32)) / (1.0 - ACCEPTANCE);
        let drafting = (self.window - 1) as f64 * DRAFT_PASS_SHARE * plain;
        plain.min((step_seconds(self.window) + drafting) / tokens)
    }

    /// The speeds of one client.
    pub fn predict(&self) -> Predicted {
        let prompt_tokens = PROMPT_TOKENS.min(self.max_context);
        let long_prompt_tokens = LONG_PROMPT_TOKENS.min(self.max_context);
        let prompt = self.prefill_seconds(prompt_tokens);
        let long = self.prefill_seconds(long_prompt_tokens);
        let refill =
            |tokens| self.stages.iter().map(|stage| stage.refill(self.chunk_rows(tokens))).sum::<f64>();
        let token = self.token_seconds(prompt_tokens);
        let late_token = self.token_seconds((self.max_context / 2).max(prompt_tokens));
        Predicted {
            decode_tok_s: 1.0 / self.round_seconds(1, 1),
            drafted_tok_s: (self.window > 1).then_some(1.0 / token),
            prompt_tok_s: prompt_tokens as f64 / prompt,
            prompt_tokens,
            long_prompt_tok_s: long_prompt_tokens as f64 / long,
            long_prompt_tokens,
            turn_seconds: prompt
                + refill(prompt_tokens)
                + ANSWER_TOKENS * token.midpoint(late_token)
                + LONG_PROMPTS_PER_TURN * (long + refill(long_prompt_tokens)),
            ..Predicted::default()
        }
    }

    /// All speeds, and the groups that the clients form: the `given` number, or else the best.
    pub fn predict_all(&self, clients: usize, given: Option<usize>) -> (Predicted, usize) {
        let seconds = |groups: &usize| self.round_seconds(clients, *groups);
        let best = || (1..=self.stages.len().min(clients)).min_by(|a, b| seconds(a).total_cmp(&seconds(b)));
        let groups = given.or_else(best).unwrap_or(1);
        let short = self.max_context.min(SHORT_PROMPT_TOKENS);
        let predicted = Predicted {
            short_prompt_tok_s: short as f64 / self.prefill_seconds(short),
            short_prompt_tokens: short,
            clients_tok_s: clients as f64 / seconds(&groups),
            clients,
            ..self.predict()
        };
        (predicted, groups)
    }
}
