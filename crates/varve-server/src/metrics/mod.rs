//! The log line of each request, and the totals behind `/metrics`.

mod exposition;

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use varve_engine::Stats;

use crate::error::ApiError;
use crate::recent_requests::{FinishedRequest, Recent};
use crate::reply::Outcome;

/// Upper bounds of the histograms' buckets, in seconds.
const BUCKETS: [f64; 12] = [0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 180.0, 600.0];

type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
pub struct Metrics(Mutex<Records>);

#[derive(Default)]
struct Records {
    all_models: Totals,
    by_model: BTreeMap<String, Totals>,
    /// Refused requests, by HTTP status.
    refusals: Family<Labels, Counter>,
    recent: Recent,
}

impl Records {
    /// The two totals that a request for this model counts in.
    fn totals_for(&mut self, model: &str) -> [&mut Totals; 2] {
        [&mut self.all_models, self.by_model.entry(model.to_owned()).or_default()]
    }
}

/// The sums over some accepted requests.
#[derive(Default)]
struct Totals {
    /// By their finish reason.
    requests: BTreeMap<&'static str, u64>,
    prefill_tokens: u64,
    cached_tokens: u64,
    generated_tokens: u64,
    prefill_seconds: f64,
    decode_seconds: f64,
    first_token: Latency,
    duration: Latency,
    stats: Stats,
}

struct Latency(Histogram);

impl Default for Latency {
    fn default() -> Self {
        Latency(Histogram::new(BUCKETS))
    }
}

impl Totals {
    fn add(&mut self, Outcome { finish_reason, summary, .. }: &Outcome) {
        *self.requests.entry(finish_reason.label()).or_default() += 1;
        self.stats += &summary.stats;
        let first_token_time = summary.queue_time + summary.prompt_time;
        if let Some(read) = summary.read_tokens() {
            self.prefill_tokens += read as u64;
            self.cached_tokens += summary.reused_tokens as u64;
            self.generated_tokens += summary.generated_tokens as u64;
            self.prefill_seconds += summary.prompt_time.as_secs_f64();
            self.decode_seconds += summary.decode_time.as_secs_f64();
            self.first_token.0.observe(first_token_time.as_secs_f64());
        }
        self.duration.0.observe((first_token_time + summary.decode_time).as_secs_f64());
    }
}

impl Metrics {
    pub fn finished(
        &self,
        route: &str,
        model: &str,
        outcome @ Outcome { finish_reason, summary, .. }: &Outcome,
    ) {
        let shown = |rate: Option<f64>| rate.map_or("n/a".to_owned(), |rate| format!("{rate:.1}"));
        let counters = summary.stats.total;
        tracing::info!(
            "{route}: finish={} queued_ms={} prompt={} cached={} prompt_tok_s={} generated={} decode_tok_s={} \
             experts_vram/pcie/cpu/file={}/{}/{}/{} kv=[{}] drafts={}/{} model={model:?}",
            finish_reason.label(),
            summary.queue_time.as_millis(),
            summary.prompt_tokens,
            summary.reused_tokens,
            shown(summary.prompt_rate()),
            summary.generated_tokens,
            shown(summary.decode_rate()),
            counters.experts.vram,
            counters.experts.pcie,
            counters.experts.cpu,
            counters.experts.file,
            counters.kv,
            counters.drafts.accepted,
            counters.drafts.proposed,
        );
        let mut records = self.records();
        records.totals_for(model).into_iter().for_each(|totals| totals.add(outcome));
        records.recent.finished(route, model, outcome);
    }

    /// For a request that was accepted and then failed.
    pub fn failed(&self, route: &str, model: &str, error: &ApiError) {
        tracing::error!("{route}: {}", error.message);
        let mut records = self.records();
        for totals in records.totals_for(model) {
            *totals.requests.entry("error").or_default() += 1;
        }
        records.recent.failed(route, model);
    }

    pub fn refused(&self, route: &str, error: &ApiError) {
        tracing::warn!("{route}: {} {}", error.status.as_u16(), loggable(&error.message));
        self.records().refusals.get_or_create(&vec![("status", error.status.as_str().to_owned())]).inc();
    }

    /// Returns the summed counters of all finished requests, and the most recent of those requests.
    pub fn finished_requests(&self) -> (Stats, Vec<FinishedRequest>) {
        let records = self.records();
        (records.all_models.stats.clone(), records.recent.list())
    }

    /// The prompt tokens of all finished requests: those that came from the prefix cache, and those that were prefilled.
    pub fn cached_and_prefilled(&self) -> (u64, u64) {
        let totals = &self.records().all_models;
        (totals.cached_tokens, totals.prefill_tokens)
    }

    /// The summed counters of one model's finished requests.
    pub fn stats_of(&self, model: &str) -> Stats {
        self.records().by_model.get(model).map(|totals| totals.stats.clone()).unwrap_or_default()
    }

    fn records(&self) -> MutexGuard<'_, Records> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A message may quote the client, who must not be able to write lines of the log.
fn loggable(message: &str) -> String {
    let escaped = |letter: char| match letter {
        '"' | '\'' | '\\' => letter.to_string(),
        _ => letter.escape_debug().to_string(),
    };
    message.chars().take(300).map(escaped).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_logged_refusal_keeps_its_quotes_and_stays_on_one_line() {
        assert_eq!(
            loggable("the host \"a\\b\" isn't\nready\u{2028}"),
            r#"the host "a\b" isn't\nready\u{2028}"#
        );
    }
}
