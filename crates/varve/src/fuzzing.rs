//! The way in for `fuzz/targets/settings.rs`. Test builds compile it too, which keeps it current.

use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use clap::{Command, FromArgMatches};
use varve_engine::Options;

use crate::options::EngineArgs;
use crate::{arguments, settings};

/// Each model's options for `varve serve --config FILE`, without exiting or fetching anything.
pub fn options(file: &Path) -> Result<Vec<Options>> {
    static COMMAND: LazyLock<Command> = LazyLock::new(crate::command);
    let serve = COMMAND.find_subcommand("serve").context("serve is a verb")?;
    let offers = settings::read(file, serve)?.offers(&[], &[])?;
    let mut parser = serve.clone();
    let typed = parser.try_get_matches_from_mut(["serve", "--config=-"])?;
    let options = |(index, offer)| {
        let words = arguments::words_for(serve, &typed, offer, index == 0)?;
        let matches = parser.try_get_matches_from_mut(["serve".into()].into_iter().chain(words))?;
        EngineArgs::from_arg_matches(&matches)?.to_unfetched_options()
    };
    offers.iter().enumerate().map(options).collect()
}
