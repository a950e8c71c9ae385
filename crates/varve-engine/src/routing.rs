//! Watches the routing: it learns which experts are hot, and writes a trace if asked to.
//!
//! docs/memory.md has the layout of a trace.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use varve_device::{Role, Step};
use varve_memory::Ranking;
use varve_model::Model;
use varve_plan::{Options, PlanError};

use crate::{Error, Result};

const TRACE_HEADER: &[u8; 8] = b"VRTR\x01\0\0\0";
/// How the names of Strata's rankings start. Its settings name one in its own folder, which may be gone.
const STRATA_PROFILE: &str = "expert-profile";

/// Saves what it has learned when it is dropped.
pub struct RoutingLog {
    pub ranking: Ranking,
    file: Option<PathBuf>,
    has_learned: bool,
    trace: Option<BufWriter<File>>,
}

impl RoutingLog {
    /// Starts from the user's profile, or else from what earlier runs learned. A damaged file is ignored.
    pub fn open(model: &Model, options: &Options) -> Result<Self> {
        options.expert_profile.as_deref().map_or(Ok(()), check_profile)?;
        let file = options
            .ranking_folder
            .as_ref()
            .map(|folder| folder.join(format!("{:016x}.bin", model.fingerprint)));
        let mut ranking = Ranking::new(&model.program);
        if let Some(path) = options.expert_profile.as_ref().or(file.as_ref().filter(|file| file.exists())) {
            match Ranking::read(path, &model.program) {
                Ok(read) => ranking = read,
                Err(error) => tracing::warn!("the expert ranking {} is ignored: {error}", path.display()),
            }
        }
        let start_trace = |path| {
            let mut trace = BufWriter::new(File::create(path)?);
            trace.write_all(TRACE_HEADER).map(|()| trace)
        };
        let trace = options.dump_routing.as_ref().map(start_trace).transpose();
        Ok(RoutingLog {
            ranking,
            file,
            has_learned: false,
            trace: trace.map_err(Error::system("create the file of --dump-routing"))?,
        })
    }

    /// `routing` has the experts of each layer of the model.
    pub fn record(&mut self, step: &Step, routing: &[Vec<u16>]) {
        for (layer, experts) in routing.iter().enumerate() {
            self.ranking.count(layer, experts);
            self.has_learned = true;
        }
        if let Some(Err(error)) = self.trace.as_mut().map(|trace| write_records(trace, step, routing)) {
            tracing::warn!("the routing trace ends here: {error}");
            self.trace = None;
        }
    }
}

/// Refuses a missing file, unless it is Strata's.
fn check_profile(path: &Path) -> Result<()> {
    let is_stratas = path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(STRATA_PROFILE));
    if path.exists() || is_stratas {
        return Ok(());
    }
    let reason = format!("there is no file {}", path.display());
    Err(PlanError::Refused { option: "--expert-profile", reason }.into())
}

fn write_records(trace: &mut impl Write, step: &Step, routing: &[Vec<u16>]) -> io::Result<()> {
    for (layer, experts) in routing.iter().enumerate().filter(|(_, experts)| !experts.is_empty()) {
        let used = experts.len() / step.rows();
        for (run, rows) in step.spans() {
            let header =
                [layer, run.slot, usize::from(run.role == Role::Generated), run.start, run.rows, used];
            trace.write_all(header.map(|field| (field as u32).to_le_bytes()).as_flattened())?;
            experts[rows.start * used..rows.end * used]
                .iter()
                .try_for_each(|expert| trace.write_all(&expert.to_le_bytes()))?;
        }
    }
    trace.flush()
}

impl Drop for RoutingLog {
    fn drop(&mut self) {
        if let Some(file) = self.file.as_ref().filter(|_| self.has_learned)
            && let Err(error) = self.ranking.write(file)
        {
            tracing::warn!("cannot save the expert ranking to {}: {error}", file.display());
        }
    }
}
