//! `varve tokenize`: the ids that a text has as a prompt. Only the vocabulary is read.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use varve_gguf::Gguf;
use varve_text::Tokenizer;

use crate::model_arg::ModelArg;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// UTF-8 text, taken byte for byte [default: standard input]
    #[arg(long, value_name = "F")]
    file: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let tokenizer = Tokenizer::load(&Gguf::read_metadata(args.model.path()?)?)?;
    let text = match &args.file {
        Some(path) => fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?,
        None => io::read_to_string(io::stdin()).context("cannot read standard input")?,
    };
    let ids: Vec<String> = tokenizer.encode_prompt(&text).iter().map(u32::to_string).collect();
    Ok(writeln!(io::stdout(), "{}", ids.join(" "))?)
}
