//! `varve connect`: a client's settings for the running server.

use std::io::{self, Write};

use anyhow::{Result, bail, ensure};
use clap::builder::PossibleValue;
use serde_json::Value;
use varve_server::client_settings::{Client, Endpoint, Shell};

use crate::server_client::ServerArgs;

#[derive(clap::Args)]
pub struct Args {
    /// Whose settings to print [default: all]
    #[arg(ignore_case = true, value_parser = Client::ALL.map(|it| PossibleValue::new(it.name()).help(it.title())))]
    client: Option<String>,
    #[command(flatten)]
    server: ServerArgs,
}

pub fn run(args: &Args, command: &clap::Command) -> Result<()> {
    let server = args.server.client(command)?;
    let health: Value = serde_json::from_slice(&server.get("/health")?).unwrap_or_default();
    let url = server.url.clone();
    let (Some(model), Some(context)) = (health["model"].as_str(), health["max_context"].as_u64()) else {
        ensure!(
            health["status"] != "loading",
            "the server at {url} is still loading; try again when it is ready"
        );
        bail!("what answers at {url} is no varve server");
    };
    // Health is told to anybody, and settings with the wrong key would not work.
    server.get("/v1/models")?;
    let endpoint = Endpoint { url, key: server.key, model: model.into(), context };
    let shell = if cfg!(windows) { Shell::PowerShell } else { Shell::Posix };
    let is_wanted =
        |client: &Client| args.client.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(client.name()));
    let settings: Vec<_> =
        Client::ALL.into_iter().filter(is_wanted).map(|client| endpoint.settings(client, shell)).collect();
    Ok(write!(io::stdout(), "{}", settings.join("\n"))?)
}
