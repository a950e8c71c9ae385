//! The table of models that `varve list` and the guided start print.

use anyhow::Result;
use varve_engine::Options;
use varve_hub::{Entry, StoredModel, catalogue};

use crate::fit_estimate::FitEstimator;
use crate::loading;
use crate::system_info::SystemInfo;

pub fn table(system: &SystemInfo, estimator: &FitEstimator) -> Result<String> {
    let held = loading::store()?.list();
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
        let estimate = estimator.estimate(entry, &Options::default());
        let (verdict, [decode, prefill]) =
            estimate.map(|estimate| (estimate.verdict(), estimate.speeds())).unwrap_or_default();
        [
            entry.name.clone(),
            format!("{:.1} GB", bytes as f64 / 1e9),
            state,
            verdict,
            decode,
            prefill,
            entry.summary.clone(),
        ]
    };
    let heading = ["NAME", "SIZE", "STATE", "ON THIS PC", "DECODE", "PREFILL", "WHAT"].map(String::from);
    let rows: Vec<_> = [heading].into_iter().chain(entries.map(row)).collect();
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
