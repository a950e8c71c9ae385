//! The way in for `fuzz/targets/settings.rs`. Test builds compile it too, which keeps it current.

use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use clap::{Command, FromArgMatches};
use varve_engine::Options;

use crate::options::EngineArgs;
use crate::{arguments, settings};

/// The engine's options for `varve serve --config FILE`, without exiting or fetching anything.
pub fn options(file: &Path) -> Result<Options> {
    static COMMAND: LazyLock<Command> = LazyLock::new(crate::command);
    let serve = COMMAND.find_subcommand("serve").context("serve is a verb")?;
    let saved = settings::read(file, serve)?;
    let mut parser = serve.clone();
    let typed = ["serve".into(), "--config=-".into()];
    let flags = arguments::flags_for(serve, &parser.try_get_matches_from_mut(typed.clone())?, &saved)?;
    let matches = parser.try_get_matches_from(typed.into_iter().chain(flags))?;
    EngineArgs::from_arg_matches(&matches)?.to_unfetched_options()
}
