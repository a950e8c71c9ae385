//! A device that books what passes through it.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use varve_device::{
    Counters, Device, DeviceError, DraftCounts, DraftVocabulary, KernelTime, Picture, Program, Reading,
    Residency, Role, Run, Step, StepOutput, Stored,
};
use varve_plan::Plan;

use super::heat::Heat;
use super::history::{Entries, Entry, History};
use crate::pipeline::lock;

/// What can be read of a stage while its device is busy.
pub struct Gauges {
    pub heat: Heat,
    pub residency: Option<Residency>,
    /// Asks for a fresh residency after the step under way.
    pub is_wanted: bool,
}

pub struct Meter {
    pub gauges: Arc<Mutex<Gauges>>,
    device: Box<dyn Device>,
    history: Arc<Mutex<History>>,
    stage: usize,
    /// Tokens are counted where they leave the model.
    is_last: bool,
    /// For each slot, the tokens that were drafts in its last run.
    drafts: Vec<Range<usize>>,
}

impl Meter {
    pub fn new(
        mut device: Box<dyn Device>,
        program: &Program,
        plan: &Plan,
        stage: usize,
        history: Arc<Mutex<History>>,
    ) -> Self {
        let spec = &plan.stages[stage].spec;
        let heat = Heat::new(&program.layers[spec.layers.clone()]);
        let gauges = Arc::new(Mutex::new(Gauges { heat, residency: device.residency(), is_wanted: false }));
        let (is_last, drafts) = (stage + 1 == plan.stages.len(), vec![0..0; spec.sequences]);
        Meter { gauges, device, history, stage, is_last, drafts }
    }

    /// A run's certain tokens, and the drafts of its slot's last run, whose fate shows in where this one starts.
    fn progress(&mut self, run: &Run) -> (u64, DraftCounts) {
        let end = run.start + run.rows;
        let earlier = std::mem::replace(&mut self.drafts[run.slot], end - run.drafts..end);
        let mut drafts = DraftCounts::default();
        if run.role == Role::Generated && (earlier.start..=earlier.end).contains(&run.start) {
            drafts =
                DraftCounts { proposed: earlier.len() as u64, accepted: (run.start - earlier.start) as u64 };
        }
        ((run.rows - run.drafts) as u64 + drafts.accepted, drafts)
    }
}

// A method left to its default would hide the device's own.
#[deny(clippy::missing_trait_methods)]
impl Device for Meter {
    fn run(&mut self, step: &Step) -> Result<StepOutput, DeviceError> {
        let start = Instant::now();
        let output = self.device.run(step)?;
        let (end, mut entries) = (Instant::now(), Entries::default());
        for (run, &counters) in step.runs.iter().zip(&output.counters) {
            let entry = entries.of(run.role);
            entry.counters += counters;
            if self.is_last {
                let (tokens, drafts) = self.progress(run);
                entry.tokens += tokens;
                entry.counters += Counters { drafts, ..Counters::default() };
            }
        }
        lock(&self.history).book(self.stage, start..end, entries);
        lock(&self.gauges).heat.record(step, &output.routing);
        if lock(&self.gauges).is_wanted {
            self.residency();
        }
        Ok(output)
    }

    fn draft(&mut self, step: &Step, vocabulary: DraftVocabulary) -> Result<Vec<Reading>, DeviceError> {
        let start = Instant::now();
        let readings = self.device.draft(step, vocabulary)?;
        let entries = Entries { decode: Some(Entry::default()), prompt: None };
        lock(&self.history).book(self.stage, start..Instant::now(), entries);
        Ok(readings)
    }

    fn residency(&mut self) -> Option<Residency> {
        let residency = self.device.residency();
        let mut gauges = lock(&self.gauges);
        gauges.residency.clone_from(&residency);
        gauges.is_wanted = false;
        residency
    }

    fn encode(&mut self, picture: &Picture) -> Result<Vec<f32>, DeviceError> {
        let start = Instant::now();
        let embeddings = self.device.encode(picture)?;
        let entries = Entries { decode: None, prompt: Some(Entry::default()) };
        lock(&self.history).book(self.stage, start..Instant::now(), entries);
        Ok(embeddings)
    }

    fn stored_bytes(&mut self, stored: Stored) -> usize {
        self.device.stored_bytes(stored)
    }

    fn save(&mut self, copies: &mut [(Stored, &mut [u8])]) -> Result<(), DeviceError> {
        self.device.save(copies)
    }

    fn restore(&mut self, copies: &[(Stored, &[u8])]) -> Result<(), DeviceError> {
        self.device.restore(copies)
    }

    fn set_profiling(&mut self, enabled: bool) {
        self.device.set_profiling(enabled);
    }

    fn take_profile(&mut self) -> Vec<KernelTime> {
        self.device.take_profile()
    }
}
