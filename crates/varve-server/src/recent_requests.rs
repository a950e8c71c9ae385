//! The last finished requests.

use std::collections::VecDeque;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::reply::Outcome;

const KEPT: usize = 20;

/// Newest first.
#[derive(Default)]
pub(crate) struct Recent(VecDeque<(Instant, FinishedRequest)>);

impl Recent {
    pub fn finished(&mut self, route: &str, model: &str, Outcome { finish_reason, summary, .. }: &Outcome) {
        self.push(FinishedRequest {
            number: 0,
            age_s: 0,
            route: route.to_owned(),
            model: model.to_owned(),
            finish: finish_reason.label().to_owned(),
            queued_ms: summary.queue_time.as_millis() as u64,
            prompt_tokens: summary.prompt_tokens,
            cached_tokens: summary.reused_tokens,
            generated_tokens: summary.generated_tokens,
            prompt_tok_s: summary.prompt_rate(),
            decode_tok_s: summary.decode_rate(),
        });
    }

    pub fn failed(&mut self, route: &str, model: &str) {
        self.push(FinishedRequest {
            route: route.to_owned(),
            model: model.to_owned(),
            finish: "error".to_owned(),
            ..FinishedRequest::default()
        });
    }

    fn push(&mut self, request: FinishedRequest) {
        let number = self.0.front().map_or(1, |(_, last)| last.number + 1);
        self.0.truncate(KEPT - 1);
        self.0.push_front((Instant::now(), FinishedRequest { number, ..request }));
    }

    pub fn list(&self) -> Vec<FinishedRequest> {
        self.0
            .iter()
            .map(|(end, request)| FinishedRequest { age_s: end.elapsed().as_secs(), ..request.clone() })
            .collect()
    }
}

/// The figures of a request's log line. Nothing of its text is kept.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FinishedRequest {
    /// Its place among the requests that have ended since the start, from 1.
    #[serde(default)]
    pub number: u64,
    /// Seconds since it ended.
    pub age_s: u64,
    /// The API that it used.
    pub route: String,
    /// The model that it was for.
    pub model: String,
    /// How it ended. For `error` the figures are all zero or `None`.
    pub finish: String,
    /// From its arrival until it had a slot.
    pub queued_ms: u64,
    /// Tokens in its prompt.
    pub prompt_tokens: usize,
    /// Those that came from the cache.
    pub cached_tokens: usize,
    /// Tokens sampled.
    pub generated_tokens: usize,
    /// Its prefill speed.
    pub prompt_tok_s: Option<f64>,
    /// Its decode speed.
    pub decode_tok_s: Option<f64>,
}
