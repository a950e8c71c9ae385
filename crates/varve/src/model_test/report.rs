//! The file that has the latest result of a model's self-test, for the next start and for the user to post.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use sha2::{Digest, Sha256};
use varve_cpu::Isa;
use varve_engine::{Engine, Options};
use varve_os::{FileStatus, WholeFile};

use super::Outcome;
use crate::home;

const FAILED: &str = "result: FAILED\n";

pub struct Report {
    /// What was tested, without any path. It starts the file.
    setup: String,
    /// It is named after the setup, the model's files and the program's.
    path: Option<PathBuf>,
}

impl Report {
    pub fn of(engine: &Engine, options: &Options) -> Self {
        let model = engine.model();
        let files = &model.weights.files;
        let sizes: Vec<_> = files.iter().map(|file| file.len().to_string()).collect();
        let mut devices = vec![format!("{}, {}", varve_cpu::cpu_model(), Isa::best())];
        devices.extend(engine.plan().gpus().map(|gpu| gpu.name.clone()));
        devices.dedup();
        let setup = [
            format!(
                "varve: {}, {} on {}",
                env!("CARGO_PKG_VERSION"),
                std::env::consts::OS,
                std::env::consts::ARCH
            ),
            format!(
                "model: {:?}, {}, fingerprint {:016x}",
                model.name, model.architecture, model.fingerprint
            ),
            format!("files: {} bytes", sizes.join(" and ")),
            format!("draft head: {}", if model.program.draft.is_some() { "yes" } else { "no" }),
            format!("devices: {}", devices.join("; ")),
            format!("options: --kv {} --dense-quant {}\n", options.plan.kv, options.model.dense_quant),
        ]
        .join("\n");

        // Builds between two releases have the same version.
        let program = std::env::current_exe().and_then(File::open).and_then(|file| FileStatus::of(&file));
        let statuses = files.iter().map(|file| file.status_when_opened()).chain(program.iter());
        let hash = statuses
            .fold(Sha256::new_with_prefix(&setup), |hash, status| hash.chain_update(status.to_bytes()));
        let hash: String = hash.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        Report { setup, path: home::folder().map(|home| home.join("self-tests").join(format!("{hash}.txt"))) }
    }

    /// Whether the last test of this setup found a failure; `None` if there has been none.
    pub fn has_failed(&self) -> Option<bool> {
        let text = fs::read_to_string(self.path.as_ref()?).ok()?;
        Some(text.strip_prefix(&self.setup)?.starts_with(FAILED))
    }

    /// The file, as a message names it.
    pub fn place(&self) -> String {
        self.path.as_ref().map(|path| path.display().to_string()).unwrap_or_default()
    }

    /// Writes the file, and returns what to post: its path, or its text if it cannot be written.
    pub fn save(&self, outcome: &Outcome) -> String {
        let mut text = self.setup.clone();
        text += match (outcome.failures().next(), outcome.is_cut_short) {
            (Some(_), _) => FAILED,
            (None, true) => "result: unfinished\n",
            (None, false) => "result: passed\n",
        };
        for finding in &outcome.findings {
            let mark = if finding.has_passed { "ok" } else { "FAILED" };
            text += &format!("{mark:7}{}: {}\n", finding.topic, finding.fact);
        }
        match self.write(&text) {
            Ok(()) => self.place(),
            Err(error) => {
                tracing::warn!("cannot keep the result of the model's self-test: {error}");
                format!("this:\n{text}")
            }
        }
    }

    fn write(&self, text: &str) -> io::Result<()> {
        let path = self.path.as_ref().ok_or(io::Error::other("there is no folder for it; set VARVE_HOME"))?;
        let saved =
            path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| WholeFile::save(path, text));
        saved.map_err(|error| io::Error::other(format!("{}: {error}", path.display())))
    }
}
