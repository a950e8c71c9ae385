//! `--report`: a run as Markdown, JSON and a chart, ready to post. Nothing in them names a path or a user.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::chart::{Panel, chart};
use super::report::{Report, RunInfo};
use super::workload::BenchCase;
use crate::console::expert_routes;

const FORMAT_VERSION: u32 = 1;

pub fn create_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create the folder {}", folder.display()))
}

pub fn write(folder: &Path, run_info: &RunInfo, reports: &[Report]) -> Result<()> {
    let panel = |title, speed: fn(&Report) -> Option<f64>| Panel {
        title,
        bars: reports.iter().filter_map(|report| Some((label(report), speed(report)?))).collect(),
    };
    let panels = [
        panel("Prompt, tok/s", |report| report.prompt_tok_s),
        panel("Decode, tok/s over all clients", |report| report.decode_tok_s),
    ];
    let json = serde_json::json!({ "format_version": FORMAT_VERSION, "measurements": reports });
    let files = [
        ("report.md", markdown(run_info, reports)),
        ("report.json", format!("{json:#}\n")),
        ("report.svg", chart(&format!("varve: {}", run_info.model), &panels)),
    ];
    files.into_iter().try_for_each(|(name, text)| {
        let path = folder.join(name);
        varve_os::WholeFile::save(&path, text).with_context(|| format!("cannot write {}", path.display()))
    })
}

fn label(report: &Report) -> String {
    let BenchCase { prompt, clients, window, accept, .. } = report.case;
    let window = window.map(|rows| format!(", {rows} rows")).unwrap_or_default();
    let forced = accept.map(|chance| format!(", forced {chance}")).unwrap_or_default();
    format!("{clients} × {prompt} tokens{window}{forced}")
}

fn markdown(run_info: &RunInfo, reports: &[Report]) -> String {
    let speed = |speed: Option<f64>| speed.map_or("n/a".to_owned(), |speed| format!("{speed:.1}"));
    let row = |report: &Report| {
        format!(
            "| {} | {} | {} | {} | {} | {} | {} |\n",
            label(report),
            report.case.generate,
            speed(report.prompt_tok_s),
            speed(report.decode_tok_s),
            expert_routes(&report.decode_stats),
            report.peak_vram_mib,
            report.peak_ram_mib.map_or("n/a".to_owned(), |mib| mib.to_string()),
        )
    };
    let yields = reports.iter().filter_map(|report| {
        Some(format!("\n- {}: {:.2} tokens per window", label(report), report.forced?.tokens_per_window))
    });
    let drafts = match yields.collect::<String>().as_str() {
        "" => "The tokens are random, so no draft is accepted.".to_owned(),
        yields => {
            format!("Acceptance was forced: each draft was right with the given probability.\n{yields}")
        }
    };
    format!(
        "# varve benchmark\n\n```text\n{run_info}\n```\n\n\
         | Clients × prompt | Generated | Prompt tok/s | Decode tok/s | Experts in decode | VRAM MiB | RAM MiB |\n\
         |---|--:|--:|--:|---|--:|--:|\n{}\n\
         Speeds are totals over the clients. {drafts}\n\n\
         ![The speeds as bars](report.svg)\n",
        reports.iter().map(row).collect::<String>()
    )
}
