//! `varve pull`: fetches a model of the catalogue, and prints where it is.

use std::io::{self, Write};

use anyhow::Result;
use varve_hub::Entry;

use crate::loading;

#[derive(clap::Args)]
pub struct Args {
    /// A name from the catalogue, such as granite. HF_ENDPOINT and HF_TOKEN are honoured
    model: String,
}

pub fn run(args: &Args) -> Result<()> {
    let path = loading::pull(Entry::named(&args.model)?)?;
    Ok(writeln!(io::stdout(), "{}", path.display())?)
}
