//! Sums an engine's history into rates and charts.

use varve_engine::{Interval, Work};

use super::report::{HISTORY_SECONDS, Throughput, Traffic};

/// How many of the latest busy seconds the rates cover. They are kept while the engine is idle.
const WINDOW: usize = 5;

pub type PhaseSelector = fn(&Interval) -> &Work;
pub const DECODE: PhaseSelector = |interval| &interval.decode;
pub const PREFILL: PhaseSelector = |interval| &interval.prompt;

/// The sum of the latest busy seconds.
pub fn present(intervals: &[Interval]) -> Interval {
    let mut sum = Interval::default();
    intervals.iter().rev().take(WINDOW).for_each(|interval| sum += interval);
    sum
}

/// A phase's work, each with the second in which it gave tokens. A request may wait through seconds without any, while
/// steps of the other phase run, and that time belongs to the tokens that follow.
fn with_tokens(intervals: &[Interval], phase: PhaseSelector) -> Vec<(u64, Work)> {
    let mut pending = Work::default();
    let mut results = Vec::new();
    for interval in intervals {
        pending += phase(interval);
        if pending.tokens > 0 {
            results.push((interval.second, std::mem::take(&mut pending)));
        }
    }
    results
}

/// The sum of the latest seconds in which a phase gave tokens.
pub fn latest_work(intervals: &[Interval], phase: PhaseSelector) -> Work {
    let mut sum = Work::default();
    with_tokens(intervals, phase).iter().rev().take(WINDOW).for_each(|(_, work)| sum += work);
    sum
}

/// `now` is the second that is running.
pub fn throughput(intervals: &[Interval], now: u64, phase: PhaseSelector) -> Throughput {
    let mut history = vec![None; HISTORY_SECONDS];
    for (second, work) in with_tokens(intervals, phase) {
        // A long step fills the seconds that it took.
        let seconds = work.time.as_secs_f64().ceil();
        for point in history.iter_mut().rev().skip((now - second) as usize).take(seconds as usize) {
            *point = point.or(work.rate());
        }
    }
    let latest = latest_work(intervals, phase);
    Throughput { tok_s: latest.rate(), stats: latest.stats, history }
}

/// `None` if no step has ended.
pub fn traffic(present: &Interval) -> Option<Traffic> {
    let mut work = present.decode.clone();
    work += &present.prompt;
    let tiers = work.of_all_stages().tiers;
    let rate = |bytes: u64| bytes as f64 / work.step_time.as_secs_f64();
    (!work.step_time.is_zero()).then(|| Traffic {
        ram_to_vram: rate(tiers.to_vram_bytes + work.stats.total.kv.ram_bytes),
        vram_to_ram: rate(tiers.to_ram_bytes),
        file_to_ram: rate(tiers.file_bytes),
        ssd_to_ram: present.disk_bytes.map(rate),
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_chart_has_gaps_where_nothing_ran_and_spreads_long_steps() {
        let interval = |second, tokens, seconds| {
            let prompt = Work { tokens, time: Duration::from_secs(seconds), ..Work::default() };
            Interval { second, prompt, ..Interval::default() }
        };
        let intervals = [interval(3, 9, 1), interval(497, 0, 2), interval(498, 30, 1), interval(500, 7, 1)];
        let Throughput { history, tok_s, .. } = throughput(&intervals, 501, PREFILL);
        let (earlier, last) = history.split_at(HISTORY_SECONDS - 6);
        assert_eq!(last, [Some(10.0), Some(10.0), Some(10.0), None, Some(7.0), None]);
        assert!(earlier.iter().all(Option::is_none));
        assert_eq!(tok_s, Some(46.0 / 5.0));
    }
}
