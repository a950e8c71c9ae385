//! `varve connect`: a client's settings for the running server.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use serde_json::{Value, json};

use crate::{arguments, guide};

#[derive(clap::Args)]
pub struct Args {
    /// Whose settings to print [default: all]
    #[arg(ignore_case = true)]
    client: Option<Client>,
    /// The server [default: this PC, on the port in the settings]
    #[arg(long)]
    url: Option<String>,
    /// The key to print [default: the first in the settings]
    #[arg(long, value_name = "K", env = "VARVE_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// The server's settings [default: those of a bare `varve`]
    #[arg(long, value_name = "FILE", conflicts_with = "url")]
    config: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Client {
    ClaudeCode,
    Codex,
    Opencode,
    /// Anything that speaks OpenAI's API
    Openai,
}

struct Server {
    url: String,
    key: String,
    model: String,
    context: u64,
}

pub fn run(args: &Args) -> Result<()> {
    let (url, saved_key) = match &args.url {
        Some(url) => (url.trim_end_matches('/').trim_end_matches("/v1").to_owned(), None),
        None => saved_address(args)?,
    };
    let keys = args.api_key.clone().or(saved_key).unwrap_or_default();
    // Clients insist on a key even where the server wants none.
    let key = keys.split(',').map(str::trim).find(|key| !key.is_empty()).unwrap_or("none").to_owned();
    let health =
        health(&url).with_context(|| format!("no server answers at {url}; start `varve`, or give --url"))?;
    let (Some(model), Some(context)) = (health["model"].as_str(), health["max_context"].as_u64()) else {
        ensure!(
            health["status"] != "loading",
            "the server at {url} is still loading; try again when it is ready"
        );
        bail!("what answers at {url} is no varve server");
    };
    let server = Server { model: model.into(), context, url, key };
    let clients = args.client.as_ref().map_or(Client::value_variants(), std::slice::from_ref);
    let settings: Vec<_> = clients.iter().map(|&client| server.settings(client)).collect();
    Ok(write!(io::stdout(), "{}", settings.join("\n"))?)
}

fn saved_address(args: &Args) -> Result<(String, Option<String>)> {
    let file = args.config.clone().map_or_else(guide::saved_file, Ok)?;
    ensure!(args.config.is_none() || file.exists(), "there is no file {}", file.display());
    let [host, port, key] = arguments::saved_values(&crate::command(), &file, ["host", "port", "api-key"])?;
    let host = match host.as_deref().map(str::trim) {
        None | Some("0.0.0.0") => "127.0.0.1".into(),
        Some("::") => "[::1]".into(),
        Some(host) if host.contains(':') => format!("[{host}]"),
        Some(host) => host.into(),
    };
    Ok((format!("http://{host}:{}", port.as_deref().unwrap_or("8080").trim()), key))
}

fn health(url: &str) -> Result<Value> {
    let client = reqwest::blocking::Client::builder().no_proxy().timeout(Duration::from_secs(10)).build()?;
    Ok(serde_json::from_slice(&client.get(format!("{url}/health")).send()?.bytes()?).unwrap_or_default())
}

/// Lines for the system's usual shell.
fn variables(pairs: &[(&str, &str)]) -> String {
    let line = |(name, value): &(&str, &str)| match cfg!(windows) {
        true => format!("$env:{name} = '{}'\n", value.replace('\'', "''")),
        false => format!("export {name}='{}'\n", value.replace('\'', r"'\''")),
    };
    pairs.iter().map(line).collect()
}

impl Server {
    fn settings(&self, client: Client) -> String {
        let Server { url, key, model, context } = self;
        let (api, answer) = (format!("{url}/v1"), (context / 4).min(32_000));
        // The name is the server's text, and a line break in it would end a comment.
        let model = &model.replace(char::is_control, " ");
        match client {
            Client::ClaudeCode => {
                let pairs = [
                    ("ANTHROPIC_BASE_URL", url.as_str()),
                    ("ANTHROPIC_AUTH_TOKEN", key),
                    ("ANTHROPIC_MODEL", model),
                    ("ANTHROPIC_DEFAULT_HAIKU_MODEL", model),
                    ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", &context.to_string()),
                    ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", &answer.to_string()),
                ];
                format!("# Claude Code: run these, then `claude`\n{}", variables(&pairs))
            }
            Client::Codex => {
                let [model, api] = [model, &api].map(|text| Value::from(text.as_str()));
                format!(
                    "# Codex: put this at the top of ~/.codex/config.toml, and run: {}\
                     model = {model}\nmodel_provider = \"varve\"\nmodel_context_window = {context}\n\
                     model_auto_compact_token_limit = {}\n\
                     model_providers.varve = {{ name = \"varve\", base_url = {api}, wire_api = \"responses\", \
                     env_key = \"VARVE_API_KEY\" }}\n",
                    variables(&[("VARVE_API_KEY", key)]),
                    context - answer,
                )
            }
            Client::Opencode => {
                let provider = json!({
                    "npm": "@ai-sdk/openai-compatible",
                    "options": {"baseURL": api, "apiKey": key},
                    "models": {model: {"limit": {"context": context, "output": answer}}},
                });
                let settings = json!({"model": format!("varve/{model}"), "provider": {"varve": provider}});
                format!("// OpenCode: save this as opencode.jsonc\n{settings:#}\n")
            }
            Client::Openai => {
                let pairs = variables(&[("OPENAI_BASE_URL", &api), ("OPENAI_API_KEY", key)]);
                format!(
                    "# Any OpenAI client: the model is {model}, with a context of {context} tokens\n{pairs}"
                )
            }
        }
    }
}
