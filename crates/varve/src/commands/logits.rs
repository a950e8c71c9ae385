//! `varve logits`: the model's raw output, for comparison with other implementations.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use varve_engine::{Event, Feed, LogitsRequest, Response, Stats};

use crate::console::{self, Progress};
use crate::loading::{self, ModelArg};
use crate::npy;
use crate::options::{EngineArgs, positive};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Token ids, separated by white space or commas; no BOS is added
    #[arg(long, value_name = "IDS.txt")]
    tokens: PathBuf,
    /// Where to write the float32 array [tokens, vocabulary]
    #[arg(long, value_name = "OUT.npy")]
    out: PathBuf,
    /// Feed the tokens as generated rows, N in a step, instead of as a prompt
    #[arg(long, value_name = "N", value_parser = positive)]
    step: Option<usize>,
    /// Keep only the last N rows
    #[arg(long, value_name = "N", value_parser = positive)]
    last: Option<usize>,
    /// Where to write the run's counters
    #[arg(long, value_name = "OUT.json")]
    stats: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let mut options = args.engine.to_options()?;
    let tokens = read_tokens(&args.tokens)?;
    let model = args.model.load()?;
    let rows = args.last.map_or(tokens.len(), |last| last.min(tokens.len()));
    let columns = model.program.vocabulary();
    options.window = args.step;
    loading::fit_context(&mut options, &model, tokens.len());
    let engine = loading::start_engine(model, &options)?;

    let feed = args.step.map_or(Feed::Prompt, Feed::Generated);
    let response = engine.logits(LogitsRequest { first_row: tokens.len() - rows, tokens, feed })?;
    let stats = save(response, &args.out, rows, columns)?;
    if let Some(path) = &args.stats {
        fs::write(path, serde_json::to_string_pretty(&stats)? + "\n").with_context(|| cannot_write(path))?;
    }
    Ok(())
}

fn read_tokens(path: &Path) -> Result<Vec<u32>> {
    let text = console::read_text(Some(path))?;
    let words = text.split(|c: char| c.is_whitespace() || c == ',').filter(|word| !word.is_empty());
    let parse = |word: &str| {
        word.parse().ok().with_context(|| format!("{}: {word:?} is not a token id", path.display()))
    };
    let tokens: Vec<u32> = words.map(parse).collect::<Result<_>>()?;
    anyhow::ensure!(!tokens.is_empty(), "{} holds no token ids", path.display());
    Ok(tokens)
}

/// Writes each row as it arrives: all of them together can take gigabytes.
fn save(response: Response, path: &Path, rows: usize, columns: usize) -> Result<Stats> {
    let failed = || cannot_write(path);
    let mut out = BufWriter::new(File::create(path).with_context(failed)?);
    npy::write_header(&mut out, rows, columns).with_context(failed)?;
    let progress = Progress::new();
    for event in response {
        match event? {
            Event::Prompt { done, total } => progress.show("reading tokens", done as u64, total as u64),
            Event::Logits(row) => npy::write_row(&mut out, &row).with_context(failed)?,
            Event::Finished(summary) => return out.flush().with_context(failed).map(|()| summary.stats),
            Event::Token(_) => {}
        }
    }
    bail!(varve_engine::Error::Stopped)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
