//! What a request demands of the model's output, before it is written as a grammar.

use varve_text::{CallStyle, Tool};

use crate::caller::Caller;
use crate::job::{Job, Schema, ToolChoice};

/// What a grammar must guarantee.
#[derive(Clone)]
pub struct GrammarSpec {
    /// Whether it holds for the whole reply, and not only from where the model begins a call.
    pub is_forced: bool,
    /// If set, the reply may be JSON that fits this schema.
    pub schema: Option<Schema>,
    /// The tools that the reply may call.
    pub tools: Vec<Tool>,
    pub needs_call: bool,
    pub style: CallStyle,
    pub is_single_call: bool,
    pub follows_reasoning: bool,
    /// Whether arguments in JSON must come in the schema's order, which makes a smaller grammar.
    pub keeps_order: bool,
    pub caller: Caller,
}

impl GrammarSpec {
    /// `tools` are those that the job's choice allows.
    pub fn of(
        job: &Job,
        tools: &[Tool],
        style: CallStyle,
        follows_reasoning: bool,
        caller: Caller,
    ) -> Option<Self> {
        let needs_call = job.tool_choice.is_required();
        let is_forced = needs_call || job.schema.is_some();
        let is_narrowed = matches!(job.tool_choice, ToolChoice::Among { .. }) && !tools.is_empty();
        (is_forced || is_narrowed || tools.iter().any(|tool| tool.is_strict)).then(|| GrammarSpec {
            is_forced,
            schema: job.schema.clone().filter(|_| !needs_call),
            tools: tools.to_vec(),
            needs_call,
            style,
            is_single_call: job.is_single_call,
            follows_reasoning,
            keeps_order: false,
            caller,
        })
    }
}
