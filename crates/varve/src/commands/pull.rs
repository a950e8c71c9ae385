//! `varve pull`: fetches a model or checks the stored one, and prints where it is.

use std::io::{self, Write};

use anyhow::{Context, Result};
use varve_hub::{Addition, Name};

use crate::console::Progress;
use crate::store;

#[derive(clap::Args)]
pub struct Args {
    /// A name from `varve list`, or owner/repo[:QUANT] or an address on Hugging Face. HF_ENDPOINT and HF_TOKEN are honoured
    model: String,
    /// Also fetch its draft head, and print that path first
    #[arg(long)]
    mtp: bool,
    /// Also fetch its vision encoder, and print that path first
    #[arg(long)]
    mmproj: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let name: Name = args.model.parse()?;
    let mut names = Vec::new();
    for (flag, is_wanted, kind) in
        [("--mtp", args.mtp, Addition::DraftHead), ("--mmproj", args.mmproj, Addition::VisionEncoder)]
    {
        if is_wanted {
            let addition = name.addition(kind);
            names.push(
                addition.with_context(|| format!("{flag}: the catalogue has no such file for {name}"))?,
            );
        }
    }
    for name in names.iter().chain([&name]) {
        let path = store::pull(name)?;
        let progress = Progress::of_bytes();
        store::open()?.verify(name, &|task, done, total| progress.show(task, done, total))?;
        drop(progress);
        writeln!(io::stdout(), "{}", path.display())?;
    }
    Ok(())
}
