//! Prints one answer as it is generated, and then how fast that was.

use std::io::Write;
use std::sync::Arc;

use anyhow::{Result, bail};
use varve_engine::{Canceller, Engine, Event, Finish, Request, Summary};
use varve_server::repetition::{self, LoopDetector, REPLY_TOKENS};
use varve_text::{AnswerOptions, Tokenizer};

use super::shown_text::ShownText;
use crate::console::{self, Progress};
use crate::images::Images;
use crate::printable;

pub struct AnswerPrinter<'a> {
    pub engine: Engine,
    pub tokenizer: &'a Arc<Tokenizer>,
    /// Those of the first message.
    pub images: Images,
    /// Everything but the prompt.
    pub request: Request,
}

impl AnswerPrinter<'_> {
    /// Gives the answer's tokens. `started` is handed the means to cut the answer short.
    pub fn answer(
        &self,
        mut prompt: Vec<u32>,
        options: AnswerOptions,
        started: impl FnOnce(Canceller),
    ) -> Result<Vec<u32>> {
        let Request { sampling, max_tokens, stop_tokens, .. } = &self.request;
        let sampling = sampling.clone();
        let stop_tokens = stop_tokens.clone();
        let images = self.images.place(&mut prompt)?;
        let response = self.engine.generate(Request {
            images,
            sampling,
            stop_tokens,
            constraint: varve_server::reasoning_guard(self.tokenizer, self.engine.model(), &options),
            ..Request::new(prompt, *max_tokens)
        })?;
        let canceller = response.canceller();
        started(canceller.clone());

        let mut tokens = Vec::new();
        let mut text = ShownText::new(self.tokenizer, options);
        let mut loops = LoopDetector::new(REPLY_TOKENS);
        let mut loop_period = None;
        let mut prefill_bar = Some(Progress::new());
        let mut out = printable::stdout();
        let mut print = |text: &str| out.write_all(text.as_bytes()).and_then(|()| out.flush());
        for event in response {
            match event? {
                Event::Prompt { done, total } => {
                    prefill_bar.iter().for_each(|bar| bar.show("prefill", done as u64, total as u64));
                }
                Event::Token { .. } if loop_period.is_some() => {}
                Event::Token { token, .. } => {
                    prefill_bar = None;
                    if !text.is_reasoning() {
                        loop_period = loops.push(token).inspect(|_| canceller.cancel());
                    }
                    print(&text.push(token))?;
                    tokens.push(token);
                }
                Event::Finished(summary) => {
                    drop(prefill_bar);
                    print(&(text.finish() + "\n"))?;
                    if let Some(period) = loop_period {
                        tracing::warn!("the answer is ended, because {}", repetition::describe(period));
                    }
                    report(&summary);
                    return Ok(tokens);
                }
                Event::Logits(_) | Event::DraftLogits(_) => {}
            }
        }
        bail!(varve_engine::Error::Stopped)
    }
}

fn report(summary: &Summary) {
    if summary.finish == Finish::ContextFull {
        tracing::warn!("the answer stops where the context is full; --max-context sets its size");
    }
    let shown = |rate: Option<f64>| rate.map_or("n/a".to_owned(), |rate| format!("{rate:.1} tok/s"));
    let drafts = match summary.stats.total.drafts {
        counts if counts.proposed == 0 => String::new(),
        counts => format!(" | drafts: {} of {} accepted", counts.accepted, counts.proposed),
    };
    tracing::info!(
        "prompt: {} tokens ({} reused), {} | answer: {} tokens, {} | experts: {} | streamed KV: {}{drafts}",
        summary.prompt_tokens,
        summary.reused_tokens,
        shown(summary.prompt_rate()),
        summary.generated_tokens,
        shown(summary.decode_rate()),
        console::expert_routes(&summary.stats),
        summary.stats.total.kv,
    );
}
