//! The guided start: looks at the PC, asks a few questions, and writes the answers down once.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use varve_engine::{GpuSelection, Options};
use varve_hub::{Entry, Name, catalogue, is_page_address};

use crate::fit_estimate::{FitEstimator, Placement};
use crate::options::token_count;
use crate::questions::{self, can_ask, yes_or_no};
use crate::system_info::SystemInfo;
use crate::{home, model_arg, model_table};

/// The file that a bare `varve` reads.
pub fn saved_file() -> Result<PathBuf> {
    Ok(home::folder().context("there is no folder for settings; set VARVE_HOME")?.join("config.toml"))
}

/// The saved settings, after the questions if there are none. `model` answers the first question.
pub fn settings_file(model: Option<&Path>, says_yes: bool) -> Result<PathBuf> {
    let file = saved_file()?;
    if file.exists() {
        tracing::info!("settings from {}; delete it to be asked again", file.display());
        return Ok(file);
    }
    varve_hub::create_folder(file.parent().unwrap_or(&file))?;
    let system = SystemInfo::probe()?;
    let estimator = FitEstimator::of(&system)?;
    let recommended = recommend(&estimator);
    eprintln!("{}\nRecommended: {}", model_table::table(&system, &estimator)?, recommended.name);
    if !says_yes && !can_ask() {
        bail!(
            "there is no terminal to ask on; `varve --yes` takes the recommendations, `varve --yes MODEL` another model"
        );
    }
    let text = Interview { system, estimator, says_yes }.run(model, recommended)?;
    write_new(&file, &text).with_context(|| format!("cannot write {}", file.display()))?;
    eprintln!(
        "The settings are in {}.\n`varve launch` starts a coding agent, and `varve connect` sets up any client.",
        file.display()
    );
    Ok(file)
}

/// The catalogue's first model that fits the GPUs and RAM, or else its smallest.
fn recommend(estimator: &FitEstimator) -> &'static Entry {
    let runnable = catalogue().iter().filter(|entry| !entry.is_extra);
    let fit = |entry| estimator.estimate(entry, &Options::default()).map(|estimate| estimate.fit);
    let on_gpu =
        runnable.clone().find(|entry| matches!(fit(entry), Some(Placement::Gpu | Placement::GpuAndRam)));
    on_gpu.or(runnable.min_by_key(|entry| entry.download_bytes())).expect("the catalogue has models")
}

struct Interview {
    system: SystemInfo,
    estimator: FitEstimator,
    says_yes: bool,
}

impl Interview {
    fn ask<T>(&self, question: &str, default: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<T> {
        if !self.says_yes {
            return questions::ask(question, default, parse);
        }
        eprintln!("{question} [{default}]");
        parse(default).map_err(|complaint| anyhow!(complaint))
    }

    /// The text of the settings file.
    fn run(&self, model: Option<&Path>, recommended: &Entry) -> Result<String> {
        let model = match model {
            Some(model) => parse_model(&model.to_string_lossy()).map_err(|complaint| anyhow!(complaint))?,
            None => {
                self.ask("Model: a name, owner/repo[:QUANT] or a file", &recommended.name, parse_model)?
            }
        };
        let entry = if let Ok(Name::Listed(entry)) = model.parse() { entry } else { &Entry::default() };
        let mut settings = vec![("A name from `varve list`, owner/repo[:QUANT], or a path.", "model", model)];

        if let Some(head) = &entry.mtp
            && self.ask("Fetch its draft head too, which speeds up answers?", "yes", yes_or_no)?
        {
            settings.push(("The draft head: a name from `varve list`, or a GGUF.", "mtp", head.clone()));
        }
        if let Some(vision_encoder) = &entry.mmproj
            && self.ask("Should it read images? That takes another 0.9 GB.", "no", yes_or_no)?
        {
            settings.push((
                "The vision encoder: a name from `varve list`, or a GGUF.",
                "mmproj",
                vision_encoder.clone(),
            ));
        }
        let context = self.ask(
            "Context in tokens; coding agents need 64K or more, and auto is the most that fits",
            "auto",
            parse_context,
        )?;
        let mut options = Options::default();
        options.plan.max_context = token_count(&context).map(|tokens| tokens as usize);
        settings.push((
            "The most tokens in one conversation: auto, or a number such as 128K.",
            "max-context",
            context,
        ));

        let is_too_small = !self.system.gpus().is_empty()
            && self.estimator.estimate(entry, &options).is_some_and(|estimate| estimate.is_on_cpu());
        let mut gpus = if is_too_small { "none" } else { "auto" }.to_owned();
        if self.system.gpus().len() > 1 || is_too_small {
            let parse = |answer: &str| answer.parse::<GpuSelection>().map(|_| answer.to_owned());
            gpus = self.ask(
                "GPUs: auto for the fastest choice, all, none, or numbers such as 0,1",
                &gpus,
                parse,
            )?;
        }
        options.plan.gpus = gpus.parse().map_err(|complaint: String| anyhow!(complaint))?;
        if let Some(estimate) = self.estimator.estimate(entry, &options) {
            let [decode, prefill] = estimate.speeds();
            let verdict = estimate.verdict();
            eprintln!("Estimate: {verdict}; decode {decode} tok/s without drafts, prefill {prefill} tok/s.");
        }
        settings.push(("auto, none, all, or GPU numbers such as 0,1.", "gpu", gpus));

        let question = "Free the GPU and the RAM after some minutes without a request? Minutes, or no";
        if let Some(minutes) = self.ask(question, "no", parse_minutes)? {
            settings.push((
                "Seconds without a request after which a model is unloaded; the next one loads it again.",
                "idle-unload",
                (60 * u32::from(minutes)).to_string(),
            ));
        }

        let question = "Save conversations to disk, so that a long one goes on quickly after a restart or an unload? \
                        They hold your prompts and take up to 32 GiB.";
        if self.ask(question, "no", yes_or_no)? {
            settings.push((
                "The folder, beside this file, in which conversations outlast a restart or an unload.",
                "conversation-dir",
                "conversations".into(),
            ));
        }

        let is_shared = self.ask("May other computers on the network connect?", "no", yes_or_no)?;
        let host = if is_shared { "0.0.0.0" } else { "127.0.0.1" };
        settings.push((
            "127.0.0.1 for this PC alone; 0.0.0.0 for the network, which needs api-key.",
            "host",
            host.into(),
        ));
        settings.push(("Where the server listens.", "port", "8080".into()));
        if is_shared {
            let random = || getrandom::u64().map_err(|error| anyhow!("cannot make a key: {error}"));
            settings.push((
                "Clients must give this key.",
                "api-key",
                format!("{:016x}{:016x}", random()?, random()?),
            ));
        }
        let line = |(comment, key, value): (&str, &str, String)| {
            format!("\n# {comment}\n{key} = {}\n", serde_json::Value::from(value))
        };
        let head = "# What `varve` starts with. Any flag of `varve serve --help` can be a key here, and a flag overrides\n\
                    # its key. varve never changes this file.\n";
        let lines: String = settings.into_iter().map(line).collect();
        Ok(format!("{head}version = {}\n{lines}", crate::settings::VERSION))
    }
}

fn parse_model(answer: &str) -> Result<String, String> {
    // A terminal quotes a file that is dropped on it.
    let answer = answer.trim_matches(['"', '\'']);
    match (answer.parse(), std::path::absolute(answer)) {
        (Ok(Name::Listed(entry)), _) if !entry.is_extra => Ok(entry.name.clone()),
        (Ok(Name::Listed(_)), _) => Err(format!("varve cannot run {answer}")),
        (_, Ok(path)) if path.exists() => Ok(path.to_string_lossy().into_owned()),
        _ if model_arg::found(answer.as_ref()).is_some() => Ok(answer.to_owned()),
        (Ok(name), _) if is_page_address(answer) => Ok(name.to_string()),
        (Ok(_), _) if answer.ends_with(".gguf") => Err("there is no such file".into()),
        (Ok(_), _) => Ok(answer.to_owned()),
        (Err(unknown), _) => Err(format!("there is no such file or folder, and {unknown}")),
    }
}

/// `None` for never.
fn parse_minutes(answer: &str) -> Result<Option<u16>, String> {
    const USUAL_MINUTES: u16 = 15;
    match (answer.parse::<u16>(), yes_or_no(answer)) {
        (Ok(minutes), _) => Ok((minutes > 0).then_some(minutes)),
        (_, Ok(is_wanted)) => Ok(is_wanted.then_some(USUAL_MINUTES)),
        _ => Err(format!("Answer no, or a number of minutes such as {USUAL_MINUTES}.")),
    }
}

fn parse_context(answer: &str) -> Result<String, String> {
    let is_valid =
        answer.eq_ignore_ascii_case("auto") || token_count(answer).is_some_and(|tokens| tokens > 0);
    if is_valid {
        Ok(answer.to_owned())
    } else {
        Err("Answer auto, or a number such as 32768 or 32K.".into())
    }
}

/// Only its owner may read the file, since it may hold a key.
fn write_new(file: &Path, text: &str) -> std::io::Result<()> {
    let mut new = varve_os::WholeFile::create_with(file, varve_os::private_file())?;
    new.write_all(text.as_bytes())?;
    // Somebody may have saved settings during the questions.
    if file.exists() { Err(std::io::ErrorKind::AlreadyExists.into()) } else { new.finish() }
}
