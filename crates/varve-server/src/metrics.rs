//! The log line of each request, and the totals behind `/metrics`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use varve_engine::{Stats, Status};

use crate::error::ApiError;
use crate::recent_requests::{FinishedRequest, Recent};
use crate::reply::Outcome;

/// Upper bounds of the histograms' buckets, in seconds.
const BUCKETS: [f64; 12] = [0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 180.0, 600.0];

#[derive(Default)]
pub struct Metrics(Mutex<Totals>);

#[derive(Default)]
struct Totals {
    /// By how they ended.
    requests: BTreeMap<&'static str, u64>,
    /// By status.
    refusals: BTreeMap<u16, u64>,
    read_tokens: usize,
    cached_tokens: usize,
    generated_tokens: usize,
    prompt_time: Duration,
    decode_time: Duration,
    first_token: Histogram,
    duration: Histogram,
    stats: Stats,
    recent: Recent,
}

#[derive(Default)]
struct Histogram {
    /// Each counts everything up to its bound.
    buckets: [u64; BUCKETS.len()],
    count: u64,
    sum: f64,
}

impl Histogram {
    fn add(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        self.buckets.iter_mut().zip(BUCKETS).for_each(|(count, bound)| *count += u64::from(seconds <= bound));
        self.count += 1;
        self.sum += seconds;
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
        *totals.requests.entry(finish_reason.label()).or_default() += 1;
        totals.stats += &summary.stats;
        totals.recent.finished(route, outcome);
        if let Some(read) = summary.read_tokens() {
            totals.read_tokens += read;
            totals.cached_tokens += summary.reused_tokens;
            totals.generated_tokens += summary.generated_tokens;
            totals.prompt_time += summary.prompt_time;
            totals.decode_time += summary.decode_time;
            totals.first_token.add(summary.queue_time + summary.prompt_time);
        }
        totals.duration.add(summary.queue_time + summary.prompt_time + summary.decode_time);
    }

    /// For a request that was accepted and then failed.
    pub fn failed(&self, route: &str, error: &ApiError) {
        tracing::error!("{route}: {}", error.message);
        let mut totals = self.totals();
        *totals.requests.entry("error").or_default() += 1;
        totals.recent.failed(route);
    }

    pub fn refused(&self, route: &str, error: &ApiError) {
        // A message may quote the client, who must not be able to write lines of the log.
        let message: String = error.message.chars().take(300).flat_map(char::escape_debug).collect();
        tracing::warn!("{route}: {} {message}", error.status.as_u16());
        *self.totals().refusals.entry(error.status.as_u16()).or_default() += 1;
    }

    /// The sum of their counters, and the last few.
    pub fn finished_requests(&self) -> (Stats, Vec<FinishedRequest>) {
        let totals = self.totals();
        (totals.stats.clone(), totals.recent.list())
    }

    fn totals(&self) -> MutexGuard<'_, Totals> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Prometheus's text format. `status` is absent while the engine is.
    pub fn render(&self, status: Option<Status>) -> String {
        let (totals, mut page) = (self.totals(), Page::default());
        page.family("requests_total", "counter", "Accepted requests, by how they ended");
        totals.requests.iter().for_each(|(end, count)| page.sample(&format!("{{finish=\"{end}\"}}"), count));
        page.family("refusals_total", "counter", "Requests refused before they reached the engine");
        totals
            .refusals
            .iter()
            .for_each(|(code, count)| page.sample(&format!("{{status=\"{code}\"}}"), count));
        page.counter("prompt_tokens_total", "Prompt tokens that were read", totals.read_tokens);
        page.counter("cached_tokens_total", "Prompt tokens that the cache supplied", totals.cached_tokens);
        page.counter("generated_tokens_total", "Tokens generated", totals.generated_tokens);
        page.counter("prompt_seconds_total", "Time spent on prompts", totals.prompt_time.as_secs_f64());
        page.counter("decode_seconds_total", "Time spent generating", totals.decode_time.as_secs_f64());
        page.histogram("first_token_seconds", "From the queue to the first token", &totals.first_token);
        page.histogram("request_seconds", "From the queue to the last token", &totals.duration);
        page.stats(&totals.stats);

        page.gauge("loaded", "Whether the model is loaded", u8::from(status.is_some()));
        if let Some(Status { slots, queued, pages_in_use, pages, cache, .. }) = status {
            page.gauge("slots", "Requests that can run at once", slots.len());
            page.gauge("requests_running", "Requests in a slot", slots.iter().flatten().count());
            page.gauge("requests_waiting", "Requests in the queue", queued);
            page.gauge("kv_pages", "KV pages in all", pages);
            page.gauge("kv_pages_in_use", "KV pages that are taken", pages_in_use);
            page.gauge("cache_conversations", "Conversations in the cache", cache.conversations);
            page.gauge("cache_tokens", "Tokens in the cache", cache.tokens);
            page.gauge("cache_ram_bytes", "RAM that the cache holds", cache.ram_bytes);
            page.gauge("cache_disk_bytes", "Disk that the cache holds", cache.disk_bytes);
        }
        page.text
    }
}

#[derive(Default)]
struct Page {
    text: String,
    /// Of the family that is being written.
    name: &'static str,
}

impl Page {
    fn family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.name = name;
        self.text += &format!("# HELP varve_{name} {help}.\n# TYPE varve_{name} {kind}\n");
    }

    /// `suffix` goes after the family's name, and holds any labels.
    fn sample(&mut self, suffix: &str, value: impl Display) {
        self.text += &format!("varve_{}{suffix} {value}\n", self.name);
    }

    fn counter(&mut self, name: &'static str, help: &str, value: impl Display) {
        self.family(name, "counter", help);
        self.sample("", value);
    }

    fn gauge(&mut self, name: &'static str, help: &str, value: impl Display) {
        self.family(name, "gauge", help);
        self.sample("", value);
    }

    fn histogram(&mut self, name: &'static str, help: &str, histogram: &Histogram) {
        self.family(name, "histogram", help);
        for (bound, count) in BUCKETS.iter().zip(histogram.buckets) {
            self.sample(&format!("_bucket{{le=\"{bound}\"}}"), count);
        }
        self.sample("_bucket{le=\"+Inf\"}", histogram.count);
        self.sample("_sum", histogram.sum);
        self.sample("_count", histogram.count);
    }

    fn stats(&mut self, stats: &Stats) {
        self.family("expert_uses_total", "counter", "Uses of routed experts, by where they were served");
        for (stage, counters) in stats.stages.iter().enumerate() {
            for (route, count) in counters.experts.by_route() {
                self.sample(&format!("{{stage=\"{stage}\",route=\"{route}\"}}"), count);
            }
        }
        let (kv, drafts) = (stats.total.kv, stats.total.drafts);
        self.counter("kv_block_reads_total", "Reads of streamed KV blocks", kv.block_reads);
        self.counter("kv_vram_hits_total", "Those that were in VRAM", kv.vram_hits);
        self.counter("kv_ram_bytes_total", "Bytes of KV fetched from RAM", kv.ram_bytes);
        self.counter("drafts_proposed_total", "Drafted tokens", drafts.proposed);
        self.counter("drafts_accepted_total", "Drafted tokens that were right", drafts.accepted);
    }
}
