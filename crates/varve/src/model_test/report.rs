//! What the report of a model's self-test says.

use std::fs::File;

use varve_cpu::Isa;
use varve_engine::{Engine, Options, SelfTestReport, SelfTestResult};
use varve_os::FileStatus;

use super::Outcome;
use crate::home;

/// The report for this model, these devices and this program. Its text has no path, so it can be posted as it is.
pub fn report_of(engine: &Engine, options: &Options) -> SelfTestReport {
    let model = engine.model();
    let files = &model.weights.files;
    let sizes: Vec<_> = files.iter().map(|file| file.len().to_string()).collect();
    let mut devices = vec![format!("{}, {}", varve_cpu::cpu_model(), Isa::best())];
    devices.extend(engine.plan().gpus().map(|gpu| gpu.name.clone()));
    devices.dedup();
    let subject = [
        format!("model: {:?}, {}, fingerprint {:016x}", model.name, model.architecture, model.fingerprint),
        format!("files: {} bytes", sizes.join(" and ")),
        format!("draft head: {}", if model.program.draft.is_some() { "yes" } else { "no" }),
        format!("devices: {}", devices.join("; ")),
        format!("options: --kv {} --dense-quant {}\n", options.plan.kv, options.model.dense_quant),
    ]
    .join("\n");

    // Builds between two releases have the same version.
    let program = std::env::current_exe().and_then(File::open).and_then(|file| FileStatus::of(&file));
    let statuses = files.iter().map(|file| file.status_when_opened()).chain(program.iter());
    let identity: Vec<u8> = statuses.flat_map(|status| status.to_bytes()).collect();
    let folder = home::folder().map(|home| home.join("self-tests"));
    SelfTestReport::new(folder.as_deref(), "", &subject, &identity)
}

impl Outcome {
    /// Returns what to post.
    pub fn save(&self, report: &SelfTestReport) -> String {
        let result = match (self.failures().next(), self.is_cut_short) {
            (Some(_), _) => SelfTestResult::Failed,
            (None, true) => SelfTestResult::Unfinished,
            (None, false) => SelfTestResult::Passed,
        };
        let mut details = String::new();
        for finding in &self.findings {
            let mark = if finding.has_passed { "ok" } else { "FAILED" };
            details += &format!("{mark:7}{}: {}\n", finding.part.name(), finding.fact);
        }
        report.save(result, &details)
    }
}
