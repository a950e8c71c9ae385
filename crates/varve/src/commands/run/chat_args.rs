//! The options that shape a conversation and its answers.

use anyhow::Result;
use varve_engine::{Model, PartialSampling, Request, Sampling};
use varve_text::{Conversation, Effort, Message, Role};

use crate::options::{positive_tokens, tokens};

#[derive(clap::Args)]
pub struct ChatArgs {
    /// A system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Ask a reasoning model to answer at once
    #[arg(long)]
    no_think: bool,
    /// How long a reasoning model thinks: none, minimal, low, medium, high, xhigh or max
    #[arg(long, value_name = "LEVEL", conflicts_with = "no_think")]
    reasoning_effort: Option<Effort>,
}

impl ChatArgs {
    /// The conversation before the user has spoken.
    pub fn opening(&self) -> Conversation {
        Conversation {
            messages: self.system.iter().map(|text| Message::new(Role::System, text)).collect(),
            effort: if self.no_think { Some(Effort::NONE) } else { self.reasoning_effort },
            ..Conversation::default()
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (the model's file gives the defaults)")]
pub struct SamplingArgs {
    /// The most tokens in an answer
    #[arg(long, value_name = "N", value_parser = positive_tokens)]
    pub max_tokens: Option<usize>,
    /// 0 always takes the best token
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Choose among the K best tokens; 0 for all
    #[arg(long, value_name = "K", value_parser = tokens::<usize>)]
    top_k: Option<usize>,
    /// Choose among the best tokens whose probabilities add up to P
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Choose among the tokens that are at least P times as likely as the best
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Divides the logits of recent tokens; 1 for none
    #[arg(long, value_name = "F")]
    repeat_penalty: Option<f32>,
    /// Subtracted from the logit of each token that the answer has
    #[arg(long, value_name = "F", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Subtracted once for each time that the answer has the token
    #[arg(long, value_name = "F", default_value_t, allow_negative_numbers = true)]
    frequency_penalty: f32,
    /// Makes the answer repeatable
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
}

impl SamplingArgs {
    /// A request that lacks only its prompt.
    pub fn request(&self, model: &Model, is_plain_chat: bool) -> Result<Request> {
        let stated = PartialSampling {
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repeat_penalty: self.repeat_penalty,
            repeat_window: None,
            presence_penalty: self.presence_penalty,
            frequency_penalty: Some(self.frequency_penalty),
        };
        let sampling =
            Sampling { seed: self.seed, ..Sampling::recommended(model, is_plain_chat).with(stated) };
        sampling.check()?;
        let max_tokens = self.max_tokens.unwrap_or(model.program.context_length);
        Ok(Request {
            sampling,
            stop_tokens: model.stop_tokens.clone(),
            ..Request::new(Vec::new(), max_tokens)
        })
    }
}
