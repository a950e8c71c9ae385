//! `varve rm`: removes what `pull` or an import made.

use anyhow::Result;

use crate::store;

#[derive(clap::Args)]
pub struct Args {
    /// Names from `varve list`. A file that another model shares stays, and so do your own files
    #[arg(required = true)]
    models: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    for name in &args.models {
        store::open()?.remove(name)?;
        tracing::info!("removed {name}");
    }
    Ok(())
}
