//! `varve logits`: the model's raw output, for comparison with other implementations.

use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use varve_engine::{Event, Feed, Response, ScoreRequest, Stats};
use varve_os::WholeFile;

use crate::console::Progress;
use crate::images::ImageArgs;
use crate::loading;
use crate::model_arg::ModelArg;
use crate::npy;
use crate::options::{EngineArgs, positive, positive_tokens};
use crate::text_file;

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
    /// Feed the tokens as decode rows, N in a step, instead of as a prompt
    #[arg(long, value_name = "N", value_parser = positive)]
    step: Option<usize>,
    /// Keep only the last N rows
    #[arg(long, value_name = "N", value_parser = positive_tokens)]
    last: Option<usize>,
    /// Where to write the draft head's logits: a row for each token but the last, given the token after it
    #[arg(long, value_name = "OUT.npy")]
    draft_out: Option<PathBuf>,
    /// Where to write the run's counters
    #[arg(long, value_name = "OUT.json")]
    stats: Option<PathBuf>,
    #[command(flatten)]
    images: ImageArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let mut options = args.engine.to_options()?;
    let mut tokens = read_tokens(&args.tokens)?;
    let mut model = args.model.load()?;
    // The token list may have been made for an image of any size.
    options.model.image_min_tokens.get_or_insert(1);
    let images = args.images.read(&args.model, &mut model, &mut options)?.place(&mut tokens)?;
    let with_drafts = args.draft_out.is_some();
    if !with_drafts {
        if let Some(head) = options.model.mtp.take() {
            tracing::warn!("--mtp {} is not read without --draft-out", head.display());
        }
        model.remove_draft_head();
    }
    let rows = args.last.map_or(tokens.len(), |last| last.min(tokens.len()));
    let columns = model.program.vocabulary();
    if options.plan.window.is_some_and(|rows| rows > 1 || with_drafts) || options.spec_min_p.is_some() {
        tracing::warn!(
            "--spec and --spec-min-p have no effect on given tokens; --step sets the rows in a step"
        );
    }
    // A window of one row would leave the draft head out.
    options.plan.window = Some(args.step.unwrap_or(1).max(if with_drafts { 4 } else { 1 }));
    loading::require_context(&mut options, &model, tokens.len())?;
    let engine = loading::start_engine(model, &options)?;

    let feed = args.step.map_or(Feed::Prefill, Feed::Decode);
    let response =
        engine.logits(ScoreRequest { first_row: tokens.len() - rows, tokens, images, feed, with_drafts })?;
    let drafts = args.draft_out.as_deref().map(|path| Array::create(path, rows - 1, columns)).transpose()?;
    let stats = save(response, Array::create(&args.out, rows, columns)?, drafts)?;
    if let Some(path) = &args.stats {
        WholeFile::save(path, serde_json::to_string_pretty(&stats)? + "\n")
            .with_context(|| cannot_write(path))?;
    }
    Ok(())
}

fn read_tokens(path: &Path) -> Result<Vec<u32>> {
    let text = text_file::read(Some(path))?;
    let words = text.split(|c: char| c.is_whitespace() || c == ',').filter(|word| !word.is_empty());
    let parse = |word: &str| {
        word.parse().ok().with_context(|| format!("{}: {word:?} is not a token id", path.display()))
    };
    let tokens: Vec<u32> = words.map(parse).collect::<Result<_>>()?;
    anyhow::ensure!(!tokens.is_empty(), "{} holds no token ids", path.display());
    Ok(tokens)
}

/// A file that takes each row as it arrives: all of them together can take gigabytes.
struct Array<'a> {
    path: &'a Path,
    out: BufWriter<WholeFile>,
}

impl<'a> Array<'a> {
    fn create(path: &'a Path, rows: usize, columns: usize) -> Result<Self> {
        let mut out = BufWriter::new(WholeFile::create(path).with_context(|| cannot_write(path))?);
        npy::write_header(&mut out, rows, columns).with_context(|| cannot_write(path))?;
        Ok(Array { path, out })
    }

    fn push(&mut self, row: &[f32]) -> Result<()> {
        npy::write_row(&mut self.out, row).with_context(|| cannot_write(self.path))
    }

    fn finish(self) -> Result<()> {
        let file = self.out.into_inner().map_err(io::Error::from);
        file.and_then(WholeFile::finish).with_context(|| cannot_write(self.path))
    }
}

fn save(response: Response, mut logits: Array, mut drafts: Option<Array>) -> Result<Stats> {
    let progress = Progress::new();
    for event in response {
        match event? {
            Event::Prompt { done, total } => progress.show("evaluating tokens", done as u64, total as u64),
            Event::Logits(row) => logits.push(&row)?,
            Event::DraftLogits(row) => drafts.iter_mut().try_for_each(|drafts| drafts.push(&row))?,
            Event::Finished(summary) => {
                drafts.into_iter().chain([logits]).try_for_each(Array::finish)?;
                return Ok(summary.stats);
            }
            Event::Token { .. } => {}
        }
    }
    bail!(varve_engine::Error::Stopped)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
