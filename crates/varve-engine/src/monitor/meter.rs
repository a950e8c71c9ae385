//! Records a stage's work.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use varve_device::{Counters, DraftCounts, Phase, Program, Residency, Run, Step, StepOutput};
use varve_plan::Plan;

use super::heat::Heat;
use super::history::{Entries, Entry, History};
use crate::threads::lock;

/// What can be read of a stage while its device is busy.
pub struct Gauges {
    pub heat: Heat,
    pub residency: Option<Residency>,
    /// Asks for a fresh residency after the step under way.
    pub is_wanted: bool,
}

pub struct Meter {
    pub(super) gauges: Arc<Mutex<Gauges>>,
    history: Arc<Mutex<History>>,
    stage: usize,
    /// Tokens are counted where they leave the model.
    is_last: bool,
    /// For each slot, the tokens that were drafts in its last run.
    drafts: Vec<Range<usize>>,
}

impl Meter {
    pub(super) fn new(program: &Program, plan: &Plan, stage: usize, history: Arc<Mutex<History>>) -> Self {
        let spec = &plan.stages[stage].spec;
        let heat = Heat::new(&program.layers[spec.layers.clone()]);
        let gauges = Arc::new(Mutex::new(Gauges { heat, residency: None, is_wanted: false }));
        let is_last = stage + 1 == plan.stages.len();
        let drafts = vec![0..0; spec.sequences];
        Meter { gauges, history, stage, is_last, drafts }
    }

    /// Counts a run's verified tokens, and the drafts of the previous run in its slot. Where this run starts tells how
    /// many of those were accepted.
    fn progress(&mut self, run: &Run) -> (u64, DraftCounts) {
        let end = run.start + run.rows;
        let earlier = std::mem::replace(&mut self.drafts[run.slot], end - run.drafts..end);
        let mut drafts = DraftCounts::default();
        if run.phase == Phase::Decode && (earlier.start..=earlier.end).contains(&run.start) {
            drafts =
                DraftCounts { proposed: earlier.len() as u64, accepted: (run.start - earlier.start) as u64 };
        }
        ((run.rows - run.drafts) as u64 + drafts.accepted, drafts)
    }

    pub fn record_step(&mut self, start: Instant, step: &Step, output: &StepOutput) {
        let mut entries = Entries::default();
        for (run, &counters) in step.runs.iter().zip(&output.counters) {
            let entry = entries.of(run.phase);
            entry.counters += counters;
            if self.is_last {
                let (tokens, drafts) = self.progress(run);
                entry.tokens += tokens;
                entry.counters += Counters { drafts, ..Counters::default() };
            }
        }
        self.record(start, entries);
        lock(&self.gauges).heat.record(step, &output.routing);
    }

    pub fn record_drafting(&self, start: Instant) {
        self.record(start, Entries { decode: Some(Entry::default()), prompt: None });
    }

    pub fn record_encoding(&self, start: Instant) {
        self.record(start, Entries { decode: None, prompt: Some(Entry::default()) });
    }

    fn record(&self, start: Instant, entries: Entries) {
        let span = start..Instant::now();
        lock(&self.history).record(self.stage, span, entries);
    }

    pub fn wants_residency(&self) -> bool {
        lock(&self.gauges).is_wanted
    }

    pub fn show(&self, residency: Option<Residency>) {
        let mut gauges = lock(&self.gauges);
        gauges.residency = residency;
        gauges.is_wanted = false;
    }
}
