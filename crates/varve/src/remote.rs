//! Finds a running server and asks it things, for the verbs that are its clients.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::StatusCode;
use reqwest::blocking::Client;

use crate::{arguments, guide};

#[derive(clap::Args)]
pub struct ServerArgs {
    /// The server [default: this PC, on the port in the settings]
    #[arg(long)]
    url: Option<String>,
    /// The server's key [default: the first in the settings]
    #[arg(long, value_name = "K", env = "VARVE_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// The server's settings [default: those of a bare `varve`]
    #[arg(long, value_name = "FILE", conflicts_with = "url")]
    config: Option<PathBuf>,
}

pub struct Remote {
    pub url: String,
    pub key: Option<String>,
    client: Client,
}

impl ServerArgs {
    pub fn remote(&self) -> Result<Remote> {
        let (url, saved_key) = match &self.url {
            Some(url) => (url.trim_end_matches('/').trim_end_matches("/v1").to_owned(), None),
            None => self.saved_address()?,
        };
        let keys = self.api_key.clone().or(saved_key).unwrap_or_default();
        let key = keys.split(',').map(str::trim).find(|key| !key.is_empty()).map(str::to_owned);
        Ok(Remote {
            url,
            key,
            client: Client::builder().no_proxy().timeout(Duration::from_secs(10)).build()?,
        })
    }

    fn saved_address(&self) -> Result<(String, Option<String>)> {
        let file = self.config.clone().map_or_else(guide::saved_file, Ok)?;
        ensure!(self.config.is_none() || file.exists(), "there is no file {}", file.display());
        let [host, port, key] =
            arguments::saved_values(&crate::command(), &file, ["host", "port", "api-key"])?;
        let host = match host.as_deref().map(str::trim) {
            None | Some("0.0.0.0") => "127.0.0.1".into(),
            Some("::") => "[::1]".into(),
            Some(host) if host.contains(':') => format!("[{host}]"),
            Some(host) => host.into(),
        };
        Ok((format!("http://{host}:{}", port.as_deref().unwrap_or("8080").trim()), key))
    }
}

impl Remote {
    /// The body, whatever the status, unless the key is refused.
    pub fn get(&self, path: &str) -> Result<Vec<u8>> {
        let mut request = self.client.get(format!("{}{path}", self.url));
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        let answer = request.send().and_then(|response| Ok((response.status(), response.bytes()?.into())));
        let url = &self.url;
        let (status, body) =
            answer.with_context(|| format!("no server answers at {url}; start `varve`, or give --url"))?;
        ensure!(
            status != StatusCode::UNAUTHORIZED,
            "the server at {url} wants its key; give --api-key or set VARVE_API_KEY"
        );
        Ok(body)
    }
}
