//! Watches the routing: it learns which experts are hot, and writes a trace if asked to.
//!
//! docs/memory.md has the layout of a trace.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use varve_device::{Phase, Program, Step};
use varve_memory::Ranking;
use varve_model::Model;
use varve_plan::PlanError;

use crate::options::{ExpertProfile, Options};
use crate::threads::{JoinOnDrop, lock};
use crate::{Error, Result};

const TRACE_HEADER: &[u8; 8] = b"VRTR\x01\0\0\0";

/// `None` after a failed write, since nothing can be read behind a broken record.
type Trace = Arc<Mutex<Option<BufWriter<File>>>>;

/// The traces that this process has begun. They outlive their engines, so that a reloaded model adds to its own.
static TRACES: Mutex<BTreeMap<PathBuf, Trace>> = Mutex::new(BTreeMap::new());

/// The ranking is saved after this many rows, so that a crash or a power cut loses little of it.
const ROWS_PER_SAVE: usize = 16_384;

/// Adds what it has learned to the ranking's file now and then, and when it is dropped.
pub struct RoutingLog {
    /// The ranking that this run started from.
    pub initial: Ranking,
    /// While this is set, steps are neither learned from nor traced.
    pub is_paused: bool,
    /// The uses in this run that have been saved, and the others with the number of their rows.
    saved: Ranking,
    learned: Ranking,
    learned_rows: usize,
    saving: Option<JoinOnDrop>,
    file: Option<PathBuf>,
    model: Model,
    trace: Trace,
}

impl RoutingLog {
    /// Starts from the user's profile, or else from what earlier runs learned. A file that cannot be read is ignored.
    pub fn open(model: &Model, options: &Options) -> Result<Self> {
        let profile = match &options.routing.expert_profile {
            Some(profile) => load_profile(profile, &model.program)?,
            None => None,
        };
        let has_experts = model.program.layers.iter().any(|layer| layer.moe().is_some());
        let folder = options.routing.ranking_folder.as_ref().filter(|_| has_experts);
        let file = folder.map(|folder| folder.join(format!("{:016x}.bin", model.fingerprint)));
        let earlier_runs = file.as_deref().filter(|file| file.exists());
        let initial = profile
            .or_else(|| read_ranking(earlier_runs?, &model.program))
            .unwrap_or_else(|| Ranking::new(&model.program));
        let trace = options.routing.dump_routing.as_deref().map_or_else(|| Ok(Trace::default()), open_trace);
        Ok(RoutingLog {
            initial,
            is_paused: false,
            saved: Ranking::new(&model.program),
            learned: Ranking::new(&model.program),
            learned_rows: 0,
            saving: None,
            file,
            model: model.clone(),
            trace: trace.map_err(Error::system("create the file of --dump-routing"))?,
        })
    }

    /// The uses in this run, and in those that it started from.
    pub fn ranking(&self) -> Ranking {
        let mut total = self.initial.clone();
        total.add(&self.saved);
        total.add(&self.learned);
        total
    }

    /// `routing` has the experts of each layer of the model.
    pub fn record(&mut self, step: &Step, routing: &[Vec<u16>]) {
        if self.is_paused {
            return;
        }
        for (layer, experts) in routing.iter().enumerate() {
            if let Some(moe) = self.model.program.layers[layer].moe() {
                self.learned.count(moe.set.0, experts);
            }
        }
        self.learned_rows += step.rows();
        if self.learned_rows >= ROWS_PER_SAVE && self.saving.as_ref().is_none_or(JoinOnDrop::is_finished) {
            self.start_saving();
        }
        let mut trace = lock(&self.trace);
        if let Some(Err(error)) = trace.as_mut().map(|trace| write_records(trace, step, routing)) {
            tracing::warn!("the routing trace ends here: {error}");
            *trace = None;
        }
    }

    /// Saves on another thread, since no step may wait for the disk. If there is none, a later save has the counts.
    fn start_saving(&mut self) {
        self.learned_rows = 0;
        let Some(file) = self.file.clone() else { return };
        let (learned, model) = (self.learned.clone(), self.model.clone());
        self.saving = JoinOnDrop::spawn("varve-ranking", move || save(&learned, &file, &model)).ok();
        if self.saving.is_some() {
            self.saved.add(&std::mem::replace(&mut self.learned, Ranking::new(&self.model.program)));
        }
    }
}

/// A missing file is an error. A profile that cannot be used gives `None` and a warning.
fn load_profile(profile: &ExpertProfile, program: &Program) -> Result<Option<Ranking>> {
    match profile {
        ExpertProfile::File(path) if !path.exists() => {
            let reason = format!("there is no file {}", path.display());
            Err(PlanError::Refused { option: "--expert-profile", reason }.into())
        }
        ExpertProfile::File(path) => Ok(read_ranking(path, program)),
        ExpertProfile::Imported { path, ranking } => match ranking.check_shape(program) {
            Ok(()) => Ok(Some(ranking.clone())),
            Err(error) => {
                warn_ignored(path, &error);
                Ok(None)
            }
        },
    }
}

fn read_ranking(path: &Path, program: &Program) -> Option<Ranking> {
    Ranking::read(path, program).inspect_err(|error| warn_ignored(path, error)).ok()
}

fn warn_ignored(path: &Path, error: &io::Error) {
    tracing::warn!("the expert ranking {} is ignored: {error}", path.display());
}

/// Goes on with this process's trace if its file is still there, and otherwise begins one in place of any file.
fn open_trace(path: &Path) -> io::Result<Trace> {
    let path = std::path::absolute(path)?;
    let mut traces = lock(&TRACES);
    if let Some(trace) = traces.get(&path).filter(|_| path.exists()) {
        return Ok(Arc::clone(trace));
    }
    let mut file = File::create(&path)?;
    file.write_all(TRACE_HEADER)?;
    let trace = Arc::new(Mutex::new(Some(BufWriter::new(file))));
    traces.insert(path, Arc::clone(&trace));
    Ok(trace)
}

fn write_records(trace: &mut impl Write, step: &Step, routing: &[Vec<u16>]) -> io::Result<()> {
    for (layer, experts) in routing.iter().enumerate().filter(|(_, experts)| !experts.is_empty()) {
        let used = experts.len() / step.rows();
        for (run, rows) in step.spans() {
            let header =
                [layer, run.slot, usize::from(run.phase == Phase::Decode), run.start, run.rows, used];
            trace.write_all(header.map(|field| (field as u32).to_le_bytes()).as_flattened())?;
            experts[rows.start * used..rows.end * used]
                .iter()
                .try_for_each(|expert| trace.write_all(&expert.to_le_bytes()))?;
        }
    }
    trace.flush()
}

fn save(learned: &Ranking, file: &Path, model: &Model) {
    if model.check_unchanged().is_ok()
        && !learned.is_empty()
        && let Err(error) = learned.add_to_file(file, &model.program)
    {
        tracing::warn!("cannot save the expert ranking to {}: {error}", file.display());
    }
}

impl Drop for RoutingLog {
    fn drop(&mut self) {
        self.saving = None;
        if let Some(file) = &self.file {
            save(&self.learned, file, &self.model);
        }
    }
}
