//! The log line of each request, and the totals behind `/metrics`.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use varve_engine::{Stats, Status};

use crate::error::ApiError;
use crate::recent_requests::{FinishedRequest, Recent};
use crate::reply::Outcome;

/// Upper bounds of the histograms' buckets, in seconds.
const BUCKETS: [f64; 12] = [0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 180.0, 600.0];

#[derive(Default)]
pub struct Metrics(Mutex<Totals>);

type LabelledCounter = Family<Vec<(&'static str, String)>, Counter>;

#[derive(Default)]
struct Totals {
    /// Accepted requests, by their finish reason.
    requests: LabelledCounter,
    /// Refused requests, by HTTP status.
    refusals: LabelledCounter,
    prefill_tokens: usize,
    cached_tokens: usize,
    generated_tokens: usize,
    prefill_time: Duration,
    decode_time: Duration,
    first_token: Latency,
    duration: Latency,
    stats: Stats,
    recent: Recent,
}

struct Latency(Histogram);

impl Default for Latency {
    fn default() -> Self {
        Latency(Histogram::new(BUCKETS))
    }
}

impl Latency {
    fn add(&self, time: Duration) {
        self.0.observe(time.as_secs_f64());
    }
}

impl Metrics {
    pub fn finished(&self, route: &str, outcome @ Outcome { finish_reason, summary, .. }: &Outcome) {
        let shown = |rate: Option<f64>| rate.map_or("n/a".to_owned(), |rate| format!("{rate:.1}"));
        let counters = summary.stats.total;
        tracing::info!(
            "{route}: finish={} queued_ms={} prompt={} cached={} prompt_tok_s={} generated={} decode_tok_s={} \
             experts_vram/pcie/cpu/file={}/{}/{}/{} kv=[{}] drafts={}/{}",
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
        let mut totals = self.totals();
        totals.requests.get_or_create(&vec![("finish", finish_reason.label().to_owned())]).inc();
        totals.stats += &summary.stats;
        totals.recent.finished(route, outcome);
        if let Some(read) = summary.read_tokens() {
            totals.prefill_tokens += read;
            totals.cached_tokens += summary.reused_tokens;
            totals.generated_tokens += summary.generated_tokens;
            totals.prefill_time += summary.prompt_time;
            totals.decode_time += summary.decode_time;
            totals.first_token.add(summary.queue_time + summary.prompt_time);
        }
        totals.duration.add(summary.queue_time + summary.prompt_time + summary.decode_time);
    }

    /// For a request that was accepted and then failed.
    pub fn failed(&self, route: &str, error: &ApiError) {
        tracing::error!("{route}: {}", error.message);
        let mut totals = self.totals();
        totals.requests.get_or_create(&vec![("finish", "error".to_owned())]).inc();
        totals.recent.failed(route);
    }

    pub fn refused(&self, route: &str, error: &ApiError) {
        // A message may quote the client, who must not be able to write lines of the log.
        let message: String = error.message.chars().take(300).flat_map(char::escape_debug).collect();
        tracing::warn!("{route}: {} {message}", error.status.as_u16());
        let totals = self.totals();
        totals.refusals.get_or_create(&vec![("status", error.status.as_str().to_owned())]).inc();
    }

    /// Returns the summed counters of all finished requests, and the most recent of those requests.
    pub fn finished_requests(&self) -> (Stats, Vec<FinishedRequest>) {
        let totals = self.totals();
        (totals.stats.clone(), totals.recent.list())
    }

    fn totals(&self) -> MutexGuard<'_, Totals> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The metrics in the OpenMetrics text format. `status` is `None` while the model is not loaded.
    pub fn render(&self, status: Option<Status>) -> String {
        let mut registry = Registry::with_prefix("varve");
        // Held until the text is written, so that the labelled counters agree with the others.
        let totals = self.totals();
        register_totals(&mut registry, &totals);
        register_engine_stats(&mut registry, &totals.stats);
        register_status(&mut registry, status);
        let mut text = String::new();
        text::encode(&mut text, &registry).expect("writing to a string cannot fail");
        // The library writes a bucket's bound as `le="1.0"`. Prometheus 2 compares labels as text, and the stored
        // series and dashboards of varve's users have `le="1"`.
        text.replace(".0\"}", "\"}")
    }
}

/// The library adds `_total` to the name of each counter.
fn register_totals(registry: &mut Registry, totals: &Totals) {
    registry.register("requests", "Accepted requests, by how they ended", totals.requests.clone());
    registry.register("refusals", "Requests refused before they reached the engine", totals.refusals.clone());
    for (name, help, tokens) in [
        ("prompt_tokens", "Prompt tokens that were prefilled", totals.prefill_tokens),
        ("cached_tokens", "Prompt tokens that the prefix cache supplied", totals.cached_tokens),
        ("generated_tokens", "Tokens generated", totals.generated_tokens),
    ] {
        registry.register(name, help, ConstCounter::new(tokens));
    }
    for (name, help, time) in [
        ("prompt_seconds", "Time spent in prefill", totals.prefill_time),
        ("decode_seconds", "Time spent in decode", totals.decode_time),
    ] {
        registry.register(name, help, ConstCounter::new(time.as_secs_f64()));
    }
    registry.register(
        "first_token_seconds",
        "From the queue to the first token",
        totals.first_token.0.clone(),
    );
    registry.register("request_seconds", "From the queue to the last token", totals.duration.0.clone());
}

fn register_engine_stats(registry: &mut Registry, stats: &Stats) {
    let expert_uses = LabelledCounter::default();
    for (stage, counters) in stats.stages.iter().enumerate() {
        for (route, count) in counters.experts.by_route() {
            let labels = vec![("stage", stage.to_string()), ("route", route.to_string())];
            expert_uses.get_or_create(&labels).inc_by(count);
        }
    }
    registry.register("expert_uses", "Uses of routed experts, by where they were served", expert_uses);
    let kv = stats.total.kv;
    let drafts = stats.total.drafts;
    for (name, help, count) in [
        ("kv_block_reads", "Reads of streamed KV blocks", kv.block_reads),
        ("kv_vram_hits", "Reads of streamed KV blocks that were in VRAM", kv.vram_hits),
        ("kv_ram_bytes", "Bytes of KV fetched from RAM", kv.ram_bytes),
        ("drafts_proposed", "Draft tokens that were proposed", drafts.proposed),
        ("drafts_accepted", "Draft tokens that were accepted", drafts.accepted),
    ] {
        registry.register(name, help, ConstCounter::new(count));
    }
}

fn register_status(registry: &mut Registry, status: Option<Status>) {
    let mut gauge =
        |name: &str, help: &str, value: u64| registry.register(name, help, ConstGauge::new(value));
    gauge("loaded", "Whether the model is loaded", status.is_some().into());
    let Some(Status { slots, queued, pages_in_use, pages, cache, .. }) = status else { return };
    gauge("slots", "Requests that can run at once", slots.len() as u64);
    gauge("requests_running", "Requests in a slot", slots.iter().flatten().count() as u64);
    gauge("requests_waiting", "Requests in the queue", queued as u64);
    gauge("kv_pages", "KV pages in all", pages as u64);
    gauge("kv_pages_in_use", "KV pages that are taken", pages_in_use as u64);
    gauge("cache_conversations", "Conversations in the prefix cache", cache.conversations as u64);
    gauge("cache_tokens", "Tokens in the prefix cache", cache.tokens as u64);
    gauge("cache_ram_bytes", "RAM that the prefix cache holds", cache.ram_bytes);
    gauge("cache_disk_bytes", "Disk space that the prefix cache holds", cache.disk_bytes);
}
