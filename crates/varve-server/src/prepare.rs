//! Turns a job into an engine request: renders the template, tokenizes, loads images and compiles the grammar. Every
//! invalid request is refused here, before a stream starts.

use std::collections::HashSet;
use std::sync::Arc;

use varve_engine::{Request, Sampling};
use varve_text::{AnswerOptions, Conversation, Effort, Prompt, Tool, estimate_beyond};

use crate::caller::Caller;
use crate::constrained::{ConstrainedDecoder, GrammarSpec, ReasoningLimits};
use crate::error::{ApiError, ApiResult};
use crate::images::{self, ImageFiles};
use crate::job::{Input, Job, ToolChoice};
use crate::output_processor::OutputProcessor;
use crate::served_model::ServedModel;
use crate::truncation;
use crate::{Config, RequestDefaults};

const MAX_COUNTED: usize = 1 << 20;

pub struct PreparedRequest {
    pub request: Request,
    pub output: OutputProcessor,
}

/// A job with its prompt in tokens. Its images and its grammar, which can take long, are still to come.
pub struct TokenizedJob {
    job: Job,
    prompt: Prompt,
}

impl TokenizedJob {
    /// Blocks while it renders the template and encodes the text. Refuses a prompt of more than `limit` tokens.
    pub fn new(mut job: Job, served: &ServedModel, limit: usize) -> ApiResult<Self> {
        apply_defaults(&mut job, &served.defaults);
        let prompt = prompt(&mut job, served, limit)?;
        Ok(TokenizedJob { job, prompt })
    }

    /// With one placeholder for each image.
    pub fn tokens(&self) -> &[u32] {
        &self.prompt.tokens
    }
}

/// Loads the job's images, checks its sampling settings and compiles its grammar.
pub async fn prepare(
    tokenized: TokenizedJob,
    served: &ServedModel,
    config: &Config,
    caller: Caller,
) -> ApiResult<PreparedRequest> {
    let TokenizedJob { job, mut prompt } = tokenized;
    let tools = callable_tools(&job)?;
    let mut images = Vec::new();
    if let Some(image_loader) = served.image_loader.as_ref().filter(|_| !prompt.images.is_empty()) {
        let _permit = image_loader.request_limit.enter()?;
        let files = ImageFiles::fetch(&job, &prompt, image_loader, &config.image_hosts, caller).await?;
        let check_length = |tokens: usize| {
            if tokens > served.context() { Err(ApiError::too_long(tokens, served.context())) } else { Ok(()) }
        };
        check_length(prompt.tokens.len() + files.extra_tokens())?;
        images = files.place(&mut prompt).await?;
        // The note for a damaged image may be longer than the image.
        check_length(prompt.tokens.len())?;
    }
    let format = served.chat.as_ref().map(|chat| &chat.1).filter(|_| matches!(job.input, Input::Chat(_)));
    let plain = format.map(|format| format.answer_options(&prompt)).unwrap_or_default();
    let style = plain.style;

    let spec = GrammarSpec::of(&job, &tools, style, prompt.expects_reasoning, caller);
    let has_grammar = spec.is_some();
    let is_forced = spec.as_ref().is_some_and(|spec| spec.is_forced);
    let is_plain_chat = format.is_some() && !prompt.expects_reasoning;
    let mut sampling = Sampling {
        logit_bias: job.settings.logit_bias.clone(),
        seed: job.settings.seed,
        ..Sampling::recommended(&served.model, is_plain_chat)
            .with(served.defaults.sampling)
            .with(job.settings.sampling)
    };
    check_tokens("logit_bias", sampling.logit_bias.iter().map(|&(token, _)| token), served)?;
    check_tokens("stop_token_ids", job.stop_tokens.iter().copied(), served)?;
    sampling.check()?;
    let mut banned = Vec::new();
    if job.settings.ignores_stop_tokens && !has_grammar {
        banned.extend(served.model.stop_tokens.iter().filter(|token| !job.stop_tokens.contains(token)));
    }
    if job.tool_choice == ToolChoice::None {
        banned.extend(served.tokenizer.special_token(style.opener()));
    }
    sampling.logit_bias.extend(banned.into_iter().map(|token| (token, f32::NEG_INFINITY)));

    let options = AnswerOptions {
        may_think: if is_forced {
            prompt.expects_reasoning && !prompt.opens_reasoning
        } else {
            plain.may_think
        },
        is_forced,
        calls_only_first: job.schema.is_some(),
        has_grammar,
        tools,
        ..plain
    };
    let ends_loops = !job.settings.ignores_stop_tokens;
    let limits =
        ReasoningLimits { budget: job.reasoning_budget, ends_loops, stop_tokens: job.stop_tokens.clone() };
    let decoder = ConstrainedDecoder::new(&served.grammars, spec, &options, limits).await?;
    let request = Request {
        images,
        sampling,
        stop_tokens: [served.model.stop_tokens.as_slice(), &job.stop_tokens].concat(),
        constraint: decoder.map(|decoder| Box::new(decoder) as _),
        logprobs: job.logprobs,
        checkpoints: prompt.turn_starts,
        cache: !job.settings.skips_cache,
        cache_salt: caller.cache_salt,
        ..Request::new(prompt.tokens, job.max_tokens.unwrap_or(usize::MAX))
    };
    let output = OutputProcessor::new(Arc::clone(&served.tokenizer), options, job);
    Ok(PreparedRequest { request, output })
}

/// The tokens in the job's prompt, whether or not the context holds them.
pub async fn count_tokens(
    tokenized: TokenizedJob,
    served: &ServedModel,
    config: &Config,
    caller: Caller,
) -> ApiResult<usize> {
    let TokenizedJob { job, prompt } = tokenized;
    let Some(image_loader) = served.image_loader.as_ref().filter(|_| !prompt.images.is_empty()) else {
        return Ok(prompt.tokens.len());
    };
    let _permit = image_loader.request_limit.enter()?;
    let files = ImageFiles::fetch(&job, &prompt, image_loader, &config.image_hosts, caller).await?;
    Ok(prompt.tokens.len() + files.extra_tokens())
}

/// A longer text is refused even by the routes that only count or tokenize.
pub fn max_counted(served: &ServedModel) -> usize {
    MAX_COUNTED.max(served.context())
}

fn apply_defaults(job: &mut Job, defaults: &RequestDefaults) {
    job.reasoning_budget = job.reasoning_budget.or(defaults.reasoning_budget);
    let is_forced = job.schema.is_some() || job.tool_choice.is_required();
    if let Input::Chat(Conversation { effort, continues, variables, .. }) = &mut job.input {
        let is_off =
            job.reasoning_budget == Some(0) || variables.get("enable_thinking") == Some(&false.into());
        let is_on = variables.get("enable_thinking") == Some(&true.into());
        let default = defaults.effort.filter(|&effort| !(is_on && effort == Effort::NONE));
        *effort = if is_off { Some(Effort::NONE) } else { effort.or(default) };
        // A grammar applies from the first token of an answer, so a constrained answer cannot continue a prefilled one.
        *continues &= !is_forced;
    }
}

fn prompt(job: &mut Job, served: &ServedModel, limit: usize) -> ApiResult<Prompt> {
    let tokens = match &mut job.input {
        Input::Chat(conversation) => {
            let no_template = "the model has no chat template; start the server with --chat-template FILE";
            let (_, format) = served.chat.as_ref().ok_or_else(|| ApiError::bad_request(no_template))?;
            if served.image_loader.is_none() {
                images::leave_out(conversation)?;
            }
            let render =
                |conversation: &Conversation, limit| format.prompt(conversation, &served.tokenizer, limit);
            let prompt = if job.truncates {
                truncation::fit(conversation, limit, render)
            } else {
                render(conversation, limit)
            };
            return prompt.map_err(|error| match error {
                varve_text::Error::TooLong { tokens } => ApiError::too_long(tokens, limit),
                error => ApiError::bad_request(error.to_string()),
            });
        }
        Input::Text(text) => encode_within(text, limit, |text| served.tokenizer.encode_prompt(text))?,
        Input::Tokens(tokens) => tokens.clone(),
        Input::Gap(gap) => {
            let refusal =
                || ApiError::invalid("suffix", "this model's vocabulary has no fill-in-the-middle tokens");
            served.fim_tokens.as_ref().ok_or_else(refusal)?.prompt(gap, &served.tokenizer, limit)?
        }
    };
    check_tokens("prompt", tokens.iter().copied(), served)?;
    match tokens.len() {
        0 => Err(ApiError::invalid("prompt", "it has no tokens")),
        length if length > limit => Err(ApiError::too_long(length, limit)),
        _ => Ok(Prompt { tokens, ..Prompt::default() }),
    }
}

/// Refuses a text of more than `limit` tokens, and one of far more without encoding it all.
pub fn encode_within(text: &str, limit: usize, encode: impl Fn(&str) -> Vec<u32>) -> ApiResult<Vec<u32>> {
    if let Some(tokens) = estimate_beyond(text, limit, &encode) {
        return Err(ApiError::too_long(tokens, limit));
    }
    let tokens = encode(text);
    if tokens.len() > limit { Err(ApiError::too_long(tokens.len(), limit)) } else { Ok(tokens) }
}

pub fn check_tokens(
    param: &str,
    mut tokens: impl Iterator<Item = u32>,
    served: &ServedModel,
) -> ApiResult<()> {
    let size = served.model.program.vocabulary();
    match tokens.find(|&token| token as usize >= size) {
        Some(token) => {
            Err(ApiError::invalid(param, format!("token {token} is outside the vocabulary of {size}")))
        }
        None => Ok(()),
    }
}

/// The prompt lists every tool whatever the choice, so that a change of choice keeps the cached prefix.
fn callable_tools(job: &Job) -> ApiResult<Vec<Tool>> {
    let tools = &job.tools;
    let callable = match &job.tool_choice {
        ToolChoice::None => Vec::new(),
        ToolChoice::Auto | ToolChoice::Required => tools.clone(),
        ToolChoice::Among { names, .. } => {
            let known: HashSet<_> = tools.iter().map(|tool| &tool.name).collect();
            if let Some(name) = names.iter().find(|name| !known.contains(name)) {
                return Err(ApiError::invalid("tool_choice", format!("there is no tool named {name:?}")));
            }
            let names: HashSet<_> = names.iter().collect();
            tools.iter().filter(|tool| names.contains(&tool.name)).cloned().collect()
        }
    };
    if callable.is_empty() && job.tool_choice.is_required() {
        return Err(ApiError::invalid(
            "tool_choice",
            "a call is required, but there is no tool that the model can call",
        ));
    }
    Ok(callable)
}
