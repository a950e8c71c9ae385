//! The table of models that `varve list` and the guided start print.

use anyhow::Result;
use varve_engine::{Model, Options};
use varve_gguf::Gguf;
use varve_hub::{Entry, FoundFile, FoundFiles, StoredModel, catalogue};

use crate::fit_estimate::{FitEstimate, FitEstimator};
use crate::printable::printable;
use crate::system_info::SystemInfo;
use crate::{model_arg, store};

pub fn table(system: &SystemInfo, estimator: &FitEstimator) -> Result<String> {
    let held = store::open()?.list();
    let found = FoundFiles::scan();
    let is_unlisted = |entry: &&Entry| catalogue().iter().all(|listed| listed.name != entry.name);
    let entries = catalogue().iter().chain(held.iter().map(|held| &held.entry).filter(is_unlisted));
    let row = |entry: &Entry| {
        let (state, bytes) = match held.iter().find(|held| held.entry.name == entry.name) {
            Some(StoredModel { path: Some(_), bytes, .. }) => ("pulled".into(), *bytes),
            Some(StoredModel { bytes, .. }) => (
                format!("{:.0}%", 100.0 * *bytes as f64 / entry.download_bytes().max(1) as f64),
                entry.download_bytes(),
            ),
            None => (String::new(), entry.download_bytes()),
        };
        cells(&entry.name, bytes, &state, estimator.estimate(entry, &Options::default()), &entry.summary)
    };
    // What varve cannot run is left out, and so is a file whose name would give another.
    let found_row = |file: &FoundFile| {
        let gguf = Gguf::open(&file.path).ok()?;
        let model = Model::load(&gguf).ok()?;
        model_arg::found_among(&found, file.name.as_ref()).filter(|named| named.path == file.path)?;
        let bytes = gguf.paths().iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum();
        let summary = format!("{}, in the folder of {}", model.name, file.program);
        Some(cells(
            &file.name,
            bytes,
            "found",
            estimator.estimate_model(model, &Options::default()),
            &summary,
        ))
    };
    let heading = ["NAME", "SIZE", "STATE", "ON THIS PC", "DECODE", "PREFILL", "WHAT"].map(String::from);
    let rows: Vec<_> =
        [heading].into_iter().chain(entries.map(row)).chain(found.models().filter_map(found_row)).collect();
    let width = rows.iter().map(|row| row[0].len()).max().unwrap_or(0);
    let line = |[name, size, state, verdict, decode, prefill, summary]: &[String; 7]| {
        format!("{name:width$}  {size:>8}  {state:6}  {verdict:19}  {decode:>6}  {prefill:>7}  {summary}")
            .trim_end()
            .to_owned()
            + "\n"
    };
    let legend =
        "DECODE and PREFILL are estimates in tok/s, without drafts; `varve plan NAME` explains them.";
    Ok(format!("This PC: {system}\n\n{}\n{legend}\n", rows.iter().map(line).collect::<String>()))
}

fn cells(name: &str, bytes: u64, state: &str, estimate: Option<FitEstimate>, summary: &str) -> [String; 7] {
    let (verdict, [decode, prefill]) = estimate.map(|it| (it.verdict(), it.speeds())).unwrap_or_default();
    // Names come from files and folders.
    let [name, summary] = [name, summary].map(|text| printable(text).replace(['\n', '\t'], " "));
    [name, format!("{:.1} GB", bytes as f64 / 1e9), state.to_owned(), verdict, decode, prefill, summary]
}
