//! The work of the last busy seconds.

use std::collections::VecDeque;
use std::ops::{AddAssign, Range};
use std::time::{Duration, Instant};

use varve_device::{Counters, Phase, Stats};

const KEPT_INTERVALS: usize = 128;
/// A longer gap before a prompt's step is taken for idleness, and a shorter one for the host's work.
const MAX_PREPARATION: Duration = Duration::from_millis(100);

/// The steps that ended within one second.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interval {
    /// Counted from the engine's start.
    pub second: u64,
    /// Wall time since the step before them. A step with both phases counts once here, and fully for each phase.
    pub time: Duration,
    /// Decode rows.
    pub decode: Work,
    /// Prefill rows.
    pub prompt: Work,
}

/// What was done for one phase.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Work {
    /// Without rejected drafts. Drafts are recorded when their sequence goes on, so those of its last step never are.
    pub tokens: u64,
    /// Wall time, with the host's work between steps.
    pub time: Duration,
    /// The part of that time in which each stage ran.
    pub busy: Vec<Duration>,
    /// The counters of its rows.
    pub stats: Stats,
}

impl Work {
    /// Tokens a second; `None` if there were none.
    pub fn rate(&self) -> Option<f64> {
        Some(self.tokens as f64 / self.time.as_secs_f64()).filter(|rate| rate.is_normal())
    }
}

impl AddAssign<&Work> for Work {
    fn add_assign(&mut self, other: &Work) {
        self.tokens += other.tokens;
        self.time += other.time;
        self.busy.resize(self.busy.len().max(other.busy.len()), Duration::ZERO);
        self.busy.iter_mut().zip(&other.busy).for_each(|(sum, busy)| *sum += *busy);
        self.stats += &other.stats;
    }
}

/// What one stage did for the rows of one phase in one call of its device.
#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub tokens: u64,
    pub counters: Counters,
}

/// One call of one stage's device.
#[derive(Clone, Copy, Default)]
pub struct Entries {
    pub decode: Option<Entry>,
    pub prompt: Option<Entry>,
}

impl Entries {
    pub fn of(&mut self, phase: Phase) -> &mut Entry {
        match phase {
            Phase::Prefill => self.prompt.get_or_insert_default(),
            Phase::Decode => self.decode.get_or_insert_default(),
        }
    }
}

pub struct History {
    pub intervals: VecDeque<Interval>,
    start: Instant,
    stages: usize,
    /// Stages overlap, so each call counts only for the time since the last one of any stage.
    recorded_until: Instant,
}

impl History {
    pub fn new(start: Instant, stages: usize) -> Self {
        History { intervals: VecDeque::new(), start, stages, recorded_until: start }
    }

    pub fn second_of(&self, moment: Instant) -> u64 {
        (moment - self.start).as_secs()
    }

    pub fn record(&mut self, stage: usize, pass: Range<Instant>, entries: Entries) {
        // Decode rows follow an earlier step, so the engine cannot have been idle before them.
        if entries.decode.is_none() && pass.start - self.recorded_until > MAX_PREPARATION {
            self.recorded_until = pass.start;
        }
        let time = pass.end - self.recorded_until;
        self.recorded_until += time;

        let second = self.second_of(self.recorded_until);
        if self.intervals.back().is_none_or(|interval| interval.second != second) {
            self.intervals.drain(..self.intervals.len().saturating_sub(KEPT_INTERVALS - 1));
            let work = Work { busy: vec![Duration::ZERO; self.stages], ..Work::default() };
            self.intervals.push_back(Interval {
                second,
                time: Duration::ZERO,
                decode: work.clone(),
                prompt: work,
            });
        }
        let Some(interval) = self.intervals.back_mut() else { return };
        interval.time += time;
        for (work, entry) in [(&mut interval.decode, entries.decode), (&mut interval.prompt, entries.prompt)]
        {
            let Some(Entry { tokens, counters }) = entry else { continue };
            work.tokens += tokens;
            work.time += time;
            work.busy[stage] += pass.end - pass.start;
            work.stats.add(stage, counters);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Records passes of (stage, first and last millisecond, phase, tokens).
    fn recorded(passes: impl IntoIterator<Item = (usize, Range<u64>, Phase, u64)>) -> VecDeque<Interval> {
        let start = Instant::now();
        let mut history = History::new(start, 2);
        for (stage, span, phase, tokens) in passes {
            let mut entries = Entries::default();
            entries.of(phase).tokens = tokens;
            let [from, to] = [span.start, span.end].map(|ms| start + Duration::from_millis(ms));
            history.record(stage, from..to, entries);
        }
        history.intervals
    }

    #[test]
    fn idleness_is_left_out_and_the_hosts_time_is_not() {
        let intervals = recorded([(1, 7000..7500, Phase::Prefill, 50), (1, 7700..7750, Phase::Decode, 1)]);
        let Interval { second: 7, decode, prompt, .. } = &intervals[0] else { panic!("{intervals:?}") };
        assert_eq!((prompt.rate(), decode.rate()), (Some(100.0), Some(4.0)));
        assert_eq!(decode.busy, [Duration::ZERO, Duration::from_millis(50)]);
    }

    #[test]
    fn stages_that_overlap_share_the_clock() {
        let passes = [(0, 0..200, 0), (1, 200..400, 10), (0, 200..390, 0), (1, 400..500, 10)];
        let intervals = recorded(passes.map(|(stage, span, tokens)| (stage, span, Phase::Prefill, tokens)));
        assert_eq!((intervals[0].prompt.rate(), intervals[0].decode.rate()), (Some(40.0), None));
    }

    #[test]
    fn only_the_last_intervals_are_kept() {
        let intervals =
            recorded((0..300).map(|second| (0, 1000 * second..1000 * second + 1, Phase::Prefill, 1)));
        assert_eq!((intervals.len(), intervals[KEPT_INTERVALS - 1].second), (KEPT_INTERVALS, 299));
    }
}
