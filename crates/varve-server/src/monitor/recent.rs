//! The last finished requests.

use std::collections::VecDeque;
use std::time::Instant;

use super::report::FinishedRequest;
use crate::reply::Outcome;

const KEPT: usize = 20;

/// Newest first.
#[derive(Default)]
pub(crate) struct Recent(VecDeque<(Instant, FinishedRequest)>);

impl Recent {
    pub fn finished(&mut self, route: &str, Outcome { finish_reason, summary, .. }: &Outcome) {
        self.push(FinishedRequest {
            age_s: 0,
            route: route.to_owned(),
            finish: finish_reason.label().to_owned(),
            queued_ms: summary.queue_time.as_millis() as u64,
            prompt_tokens: summary.prompt_tokens,
            cached_tokens: summary.reused_tokens,
            generated_tokens: summary.generated_tokens,
            prompt_tok_s: summary.prompt_rate(),
            decode_tok_s: summary.decode_rate(),
        });
    }

    pub fn failed(&mut self, route: &str) {
        self.push(FinishedRequest {
            route: route.to_owned(),
            finish: "error".to_owned(),
            ..FinishedRequest::default()
        });
    }

    fn push(&mut self, request: FinishedRequest) {
        self.0.truncate(KEPT - 1);
        self.0.push_front((Instant::now(), request));
    }

    pub fn list(&self) -> Vec<FinishedRequest> {
        self.0
            .iter()
            .map(|(end, request)| FinishedRequest { age_s: end.elapsed().as_secs(), ..request.clone() })
            .collect()
    }
}
