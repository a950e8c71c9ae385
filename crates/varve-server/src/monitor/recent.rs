//! The last finished requests.

use std::collections::VecDeque;
use std::time::Instant;

use super::report::Finished;
use crate::reply::Outcome;

const KEPT: usize = 20;

/// Newest first.
#[derive(Default)]
pub(crate) struct Recent(VecDeque<(Instant, Finished)>);

impl Recent {
    pub fn finished(&mut self, route: &str, Outcome { ending, summary, .. }: &Outcome) {
        self.push(Finished {
            age_s: 0,
            route: route.to_owned(),
            finish: ending.label().to_owned(),
            queued_ms: summary.queue_time.as_millis() as u64,
            prompt_tokens: summary.prompt_tokens,
            cached_tokens: summary.reused_tokens,
            generated_tokens: summary.generated_tokens,
            prompt_tok_s: summary.prompt_rate(),
            decode_tok_s: summary.decode_rate(),
        });
    }

    pub fn failed(&mut self, route: &str) {
        self.push(Finished { route: route.to_owned(), finish: "error".to_owned(), ..Finished::default() });
    }

    fn push(&mut self, request: Finished) {
        self.0.truncate(KEPT - 1);
        self.0.push_front((Instant::now(), request));
    }

    pub fn list(&self) -> Vec<Finished> {
        self.0
            .iter()
            .map(|(end, request)| Finished { age_s: end.elapsed().as_secs(), ..request.clone() })
            .collect()
    }
}
