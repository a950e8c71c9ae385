//! The address, token and retry settings of a server that lays out files as Hugging Face does. Its requests are in
//! `http`, `lookup`, `headers` and `download`.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use crate::clients::Clients;
use crate::{BaseUrl, Entry};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
pub(crate) const MAIN_BRANCH: &str = "main";

/// Where files come from.
pub struct Hub {
    /// A bad address is reported only when the hub is needed, so that stored models still run.
    pub(crate) endpoint: std::result::Result<BaseUrl, String>,
    pub(crate) token: Option<String>,
    /// The file from which the token was read, if it was not given.
    pub(crate) token_file: Option<PathBuf>,
    pub(crate) clients: Clients,
    /// The cache of Hugging Face's own tools, which is only read.
    pub(crate) cache: Option<PathBuf>,
    /// The wait after the first failure. It doubles with each further one.
    pub(crate) backoff: Duration,
    /// The size of the range that one request downloads.
    pub(crate) chunk_bytes: u64,
}

impl Hub {
    /// The hub at `endpoint`. The token goes to no other host.
    pub fn new(endpoint: &str, token: Option<String>) -> Self {
        Hub {
            endpoint: BaseUrl::of_hub(endpoint),
            token,
            token_file: None,
            clients: Clients::default(),
            cache: None,
            backoff: Duration::from_millis(500),
            chunk_bytes: 64 << 20,
        }
    }

    /// huggingface.co or `HF_ENDPOINT`, with the token and the cache that Hugging Face's tools would use.
    pub fn from_environment() -> Self {
        let endpoint = variable("HF_ENDPOINT");
        let (token, token_file) = match variable("HF_TOKEN") {
            // The saved token was given to Hugging Face's tools, and a mirror belongs to somebody else.
            None if endpoint.is_none() => saved_token().unzip(),
            given => (given, None),
        };
        Hub {
            cache: cache_folder(),
            token_file,
            ..Self::new(endpoint.as_deref().unwrap_or(DEFAULT_ENDPOINT), token)
        }
    }

    /// The URL of `path`, which is safe to show: credentials are added only when a request is sent.
    pub(crate) fn url(&self, path: &str) -> String {
        self.endpoint.as_ref().map_or_else(|_| path.to_owned(), |endpoint| endpoint.join(path).into())
    }

    pub(crate) fn file_url(&self, entry: &Entry, path: &str) -> String {
        self.url(&format!("{}/resolve/{}/{path}", entry.repository, entry.revision))
    }
}

/// An environment variable, unless it is blank.
pub(crate) fn variable(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

/// Where programs keep the user's caches, by the rule that Hugging Face's tools follow on every system.
pub(crate) fn user_caches() -> Option<PathBuf> {
    variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")))
}

/// The cache of Hugging Face's own tools.
pub(crate) fn cache_folder() -> Option<PathBuf> {
    variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(tools_home()?.join("hub")))
}

fn tools_home() -> Option<PathBuf> {
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(user_caches()?.join("huggingface")))
}

/// The token that `hf auth login` has saved, and its file.
fn saved_token() -> Option<(String, PathBuf)> {
    let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
    if variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_on) {
        return None;
    }
    let file = variable("HF_TOKEN_PATH").map(PathBuf::from).or_else(|| Some(tools_home()?.join("token")))?;
    let token = fs::read_to_string(&file).ok()?.trim().to_owned();
    (!token.is_empty()).then_some((token, file))
}
