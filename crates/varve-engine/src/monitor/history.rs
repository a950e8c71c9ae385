//! The work of the last busy seconds.

use std::collections::VecDeque;
use std::ops::AddAssign;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use varve_device::{Phase, Run, Stats, TierActivity};

/// The length of an engine's history.
pub const KEPT_INTERVALS: usize = 128;

/// All engines of the process share a clock, so that one's history can continue another's.
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The steps that left the last stage within one second.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interval {
    /// On the clock of [`Interval::current_second`].
    pub second: u64,
    /// Decode rows.
    pub decode: Work,
    /// Prefill rows.
    pub prompt: Work,
    /// What the whole process read from a disk during these steps. It is `None` on a system that does not tell.
    pub disk_bytes: Option<u64>,
}

/// What was done for one phase.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Work {
    /// Without rejected drafts.
    pub tokens: u64,
    /// The wall time in which any request was in this phase. For one request, that is the time in its
    /// [`Summary`](crate::Summary).
    pub time: Duration,
    /// The counters of its rows.
    pub stats: Stats,
    /// The wall time of its steps. A step that has rows of both phases counts as prefill, here and in `stages`.
    pub step_time: Duration,
    /// What each stage did for those steps.
    pub stages: Vec<StageWork>,
    /// The most tokens that one request had to prefill.
    pub longest_prefill: usize,
}

/// What a stage did for some steps, with the drafts, images and copies of KV that came before them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StageWork {
    /// The time spent in its device, waits included.
    pub busy: Duration,
    /// Its expert cache's traffic and waits.
    pub tiers: TierActivity,
}

impl AddAssign for StageWork {
    fn add_assign(&mut self, other: Self) {
        self.busy += other.busy;
        self.tiers += other.tiers;
    }
}

impl Work {
    /// Tokens a second; `None` if there were none.
    pub fn rate(&self) -> Option<f64> {
        Some(self.tokens as f64 / self.time.as_secs_f64()).filter(|rate| rate.is_normal())
    }

    /// The sum over the stages.
    pub fn of_all_stages(&self) -> StageWork {
        let mut sum = StageWork::default();
        self.stages.iter().for_each(|&stage| sum += stage);
        sum
    }
}

impl AddAssign<&Work> for Work {
    fn add_assign(&mut self, other: &Work) {
        self.tokens += other.tokens;
        self.time += other.time;
        self.stats += &other.stats;
        self.step_time += other.step_time;
        self.stages.resize(self.stages.len().max(other.stages.len()), StageWork::default());
        self.stages.iter_mut().zip(&other.stages).for_each(|(sum, &stage)| *sum += stage);
        self.longest_prefill = self.longest_prefill.max(other.longest_prefill);
    }
}

impl AddAssign<&Interval> for Interval {
    fn add_assign(&mut self, other: &Interval) {
        self.decode += &other.decode;
        self.prompt += &other.prompt;
        self.disk_bytes = other.disk_bytes.map(|bytes| bytes + self.disk_bytes.unwrap_or(0));
    }
}

impl Interval {
    /// The second that is running. The count begins with the process's first engine.
    pub fn current_second() -> u64 {
        EPOCH.elapsed().as_secs()
    }

    /// Adds a finished run, with its counters and the number of tokens that its request has to prefill in all.
    pub(crate) fn count(&mut self, run: &Run, stats: &Stats, prefill_tokens: usize) {
        let work = self.of(run.phase);
        work.tokens += (run.rows - run.drafts) as u64 + stats.total.drafts.accepted;
        work.stats += stats;
        work.longest_prefill = work.longest_prefill.max(prefill_tokens);
    }

    fn of(&mut self, phase: Phase) -> &mut Work {
        match phase {
            Phase::Prefill => &mut self.prompt,
            Phase::Decode => &mut self.decode,
        }
    }
}

pub struct History {
    pub intervals: VecDeque<Interval>,
    timed_until: Instant,
    /// The process's count of bytes from disks, when the last step ended or the engine woke up.
    disk_bytes: Option<u64>,
}

impl History {
    pub fn new() -> Self {
        History { intervals: VecDeque::new(), timed_until: *EPOCH, disk_bytes: None }
    }

    /// Keeps what was read while the engine was idle, such as another model, out of the next step's record.
    pub fn wake_up(&mut self) {
        self.disk_bytes = varve_os::disk_read_bytes();
    }

    /// Times each phase up to `now`. `running` has each running request's phase, and when that began. Steps overlap in a
    /// pipeline, so each counts only for the time since the one before it.
    fn advance(&mut self, now: Instant, running: impl Iterator<Item = (Phase, Instant)>) -> Interval {
        let mut elapsed = Interval { second: (now - *EPOCH).as_secs(), ..Interval::default() };
        for (phase, began) in running {
            let work = elapsed.of(phase);
            work.time = work.time.max(now - began.max(self.timed_until));
        }
        self.timed_until = now;
        elapsed
    }

    /// Adds to the last step the time that requests have taken after it to end, such as the draft head's last pass.
    pub fn time_ending(&mut self, now: Instant, running: impl Iterator<Item = (Phase, Instant)>) {
        let Interval { decode, prompt, .. } = self.advance(now, running);
        if let Some(last) = self.intervals.back_mut() {
            last.decode += &decode;
            last.prompt += &prompt;
        }
    }

    /// Starts the record of a step that ends `now`.
    pub fn time_step(
        &mut self,
        now: Instant,
        running: impl Iterator<Item = (Phase, Instant)>,
        phase: Phase,
        stages: Vec<StageWork>,
    ) -> Interval {
        let mut step = self.advance(now, running);
        let step_time = step.decode.time.max(step.prompt.time);
        let work = step.of(phase);
        work.step_time = step_time;
        work.stages = stages;
        let disk_bytes = varve_os::disk_read_bytes();
        step.disk_bytes = disk_bytes.zip(self.disk_bytes).map(|(now, before)| now.saturating_sub(before));
        self.disk_bytes = disk_bytes;
        step
    }

    pub fn add(&mut self, step: Interval) {
        match self.intervals.back_mut().filter(|last| last.second == step.second) {
            Some(last) => *last += &step,
            None => {
                self.intervals.drain(..self.intervals.len().saturating_sub(KEPT_INTERVALS - 1));
                self.intervals.push_back(step);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A step's end, its phase, its tokens, and the running requests. Times are in milliseconds.
    type Record<'a> = (u64, Phase, u64, &'a [(Phase, u64)]);

    fn recorded<'a>(steps: impl IntoIterator<Item = Record<'a>>) -> VecDeque<Interval> {
        let at = |ms: u64| *EPOCH + Duration::from_millis(ms);
        let mut history = History::new();
        for (end, phase, tokens, running) in steps {
            let running = running.iter().map(|&(phase, began)| (phase, at(began)));
            let mut step = history.time_step(at(end), running, phase, Vec::new());
            step.of(phase).tokens = tokens;
            history.add(step);
        }
        history.intervals
    }

    #[test]
    fn even_a_short_pause_between_requests_is_left_out_and_the_hosts_time_is_not() {
        let intervals = recorded([
            (7100, Phase::Prefill, 10, &[(Phase::Prefill, 7000)][..]),
            (7350, Phase::Decode, 1, &[(Phase::Decode, 7100)]),
            (7520, Phase::Prefill, 10, &[(Phase::Prefill, 7420)]),
        ]);
        let Interval { second: 7, decode, prompt, .. } = &intervals[0] else { panic!("{intervals:?}") };
        assert_eq!((prompt.rate(), decode.rate()), (Some(100.0), Some(4.0)));
    }

    #[test]
    fn a_request_is_charged_for_the_steps_of_the_other_phase_that_it_waits_for() {
        let running = &[(Phase::Prefill, 0), (Phase::Decode, 0)][..];
        let intervals = recorded([(400, Phase::Prefill, 50, running), (500, Phase::Decode, 1, running)]);
        let Interval { decode, prompt, .. } = &intervals[0];
        assert_eq!((prompt.rate(), decode.rate()), (Some(100.0), Some(2.0)));
        assert_eq!([prompt, decode].map(|work| work.step_time.as_millis()), [400, 100]);
    }

    #[test]
    fn only_the_last_intervals_are_kept() {
        let intervals = recorded((0..300).map(|second| (1000 * second, Phase::Prefill, 1, &[][..])));
        assert_eq!((intervals.len(), intervals[KEPT_INTERVALS - 1].second), (KEPT_INTERVALS, 299));
    }
}
