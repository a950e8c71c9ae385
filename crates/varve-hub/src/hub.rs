//! A server that lays out files as Hugging Face does: its addresses, its answers, and retries.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, thread};

use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::HeaderMap;
use reqwest::redirect::Policy;
use reqwest::{StatusCode, Url};
use serde_json::Value;

use crate::repository::{choose_files, is_plain};
use crate::{Entry, Error, RemoteFile, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// The longest wait for a connection or for more bytes; a download as a whole has no limit.
const SILENCE: Duration = Duration::from_secs(60);
/// Attempts in a row that may fail without gaining a byte.
const ATTEMPTS: u32 = 5;
/// The longest wait that is obeyed, in seconds: one window of Hugging Face's limits.
const LONGEST_WAIT: u64 = 300;
pub(crate) const CHECK_ROUTE: &str = "check the name, HF_ENDPOINT and any proxy";

/// Where files come from.
pub struct Hub {
    endpoint: String,
    token: Option<String>,
    /// The cache of Hugging Face's own tools, which is only read.
    pub(crate) cache: Option<PathBuf>,
    /// The wait after the first failure. It doubles with each further one.
    pub(crate) backoff: Duration,
    /// What one request asks for.
    pub(crate) piece_bytes: u64,
}

pub(crate) enum Failure {
    /// Trying again may help, though not before the given time.
    Passing(String, Duration),
    Lasting(Error),
}

pub(crate) type Attempt<T> = std::result::Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Failure::Lasting(error)
    }
}

impl Hub {
    /// The hub at `endpoint`. The token is not passed on when it redirects to another host.
    pub fn new(endpoint: &str, token: Option<String>) -> Self {
        let endpoint = endpoint.trim_end_matches('/').to_owned();
        Hub { endpoint, token, cache: None, backoff: Duration::from_millis(500), piece_bytes: 64 << 20 }
    }

    /// huggingface.co or `HF_ENDPOINT`, with `HF_TOKEN` and the cache that Hugging Face's tools would use.
    pub fn from_environment() -> Self {
        let variable = |name| Some(env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty());
        let folder = |name| variable(name).map(PathBuf::from);
        let caches = || folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = || folder("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        Hub {
            cache: folder("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub"))),
            ..Self::new(variable("HF_ENDPOINT").as_deref().unwrap_or(DEFAULT_ENDPOINT), variable("HF_TOKEN"))
        }
    }

    pub(crate) fn url(&self, path: &str) -> String {
        format!("{}/{path}", self.endpoint)
    }

    pub(crate) fn file_url(&self, entry: &Entry, path: &str) -> String {
        self.url(&format!("{}/resolve/{}/{path}", entry.repository, entry.revision))
    }

    /// The model that `quant` names in a repository, at its present commit.
    pub(crate) fn look_up(&self, name: String, repository: &str, quant: Option<&str>) -> Result<Entry> {
        let url = self.url(&format!("api/models/{repository}/revision/main"));
        let (client, refuse) = (client(&url, Policy::default())?, |cause| Error::download(&url, cause));
        let listing =
            self.retry(&url, || 0, || self.send(&url, client.get(&url))?.bytes().map_err(passing))?;
        let listing: Value = serde_json::from_slice(&listing).unwrap_or_default();
        let (Some(revision), Some(files)) =
            (listing["sha"].as_str().filter(|sha| is_plain(sha)), listing["siblings"].as_array())
        else {
            return Err(refuse(format!("the answer is no list of files; {CHECK_ROUTE}")));
        };
        let paths: Vec<&str> = files.iter().filter_map(|file| file["rfilename"].as_str()).collect();
        let chosen = choose_files(&paths, quant, listing["config"]["model_type"].as_str());
        let chosen = chosen.map_err(|cause| Error::Repository { repository: repository.into(), cause })?;
        let entry =
            Entry { name, repository: repository.into(), revision: revision.into(), ..Entry::default() };
        let files = chosen.into_iter().map(|path| self.describe(&entry, path)).collect::<Result<_>>()?;
        Ok(Entry { files, ..entry })
    }

    /// A file's size and, unless it is small enough to live in git, its hash.
    pub(crate) fn describe(&self, entry: &Entry, path: &str) -> Result<RemoteFile> {
        let url = self.file_url(entry, path);
        let head = |policy| {
            let client = client(&url, policy)?;
            self.retry(&url, || 0, || self.send(&url, client.head(&url)))
        };
        // The hub describes a large file in the redirect to its storage.
        let mut response = head(Policy::none())?;
        if response.status().is_redirection() && !response.headers().contains_key("x-linked-size") {
            response = head(Policy::default())?;
        }
        let first_of = |names: [&str; 2]| names.into_iter().find_map(|name| text_of(&response, name));
        let size = first_of(["x-linked-size", "content-length"]).and_then(|size| size.parse().ok());
        let tag =
            first_of(["x-linked-etag", "etag"]).map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let is_hash = |tag: &&str| tag.len() == 64 && tag.bytes().all(|byte| byte.is_ascii_hexdigit());
        Ok(RemoteFile {
            name: path.to_owned(),
            size: size.ok_or_else(|| Error::download(&url, "the server does not tell its size".into()))?,
            sha256: tag.filter(is_hash).map(str::to_lowercase),
        })
    }

    /// The files of Hugging Face's cache that may be `file`; their hash is not checked.
    pub(crate) fn cached(&self, entry: &Entry, file: &RemoteFile) -> Vec<PathBuf> {
        let (Some(cache), Some(hash)) = (&self.cache, &file.sha256) else { return Vec::new() };
        let repositories = fs::read_dir(cache).into_iter().flatten().flatten();
        let blobs = repositories.map(|repository| repository.path().join("blobs").join(hash));
        // Where the cache cannot use links, it has no blobs.
        let own = cache.join(format!("models--{}", entry.repository.replace('/', "--")));
        let snapshot = own.join("snapshots").join(&entry.revision).join(&file.name);
        let paths = blobs.chain([snapshot]).filter_map(|path| path.canonicalize().ok());
        paths.filter(|path| fs::metadata(path).is_ok_and(|found| found.len() == file.size)).collect()
    }

    /// Sends a request with the token, and turns a status that is an error into a failure.
    pub(crate) fn send(&self, url: &str, mut request: RequestBuilder) -> Attempt<Response> {
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let response = request.send().map_err(passing)?;
        let status = response.status();
        let advice = match status {
            _ if status.is_success() || status.is_redirection() => return Ok(response),
            _ if status.is_server_error() || matches!(status.as_u16(), 408 | 429) => {
                let wait = asked_wait(status, response.headers());
                return Err(Failure::Passing(format!("the server answers {status}"), wait));
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                "check the name, or set HF_TOKEN to a token that may read this repository"
            }
            _ => CHECK_ROUTE,
        };
        Err(Error::download(url, format!("the server answers {status}; {advice}")).into())
    }

    /// Repeats `attempt`, for as long as its failures pass and the count of `gained` bytes rises now and then.
    pub(crate) fn retry<T>(
        &self,
        url: &str,
        gained: impl Fn() -> u64,
        attempt: impl Fn() -> Attempt<T>,
    ) -> Result<T> {
        let mut failures = 0;
        loop {
            let before = gained();
            let (cause, wait) = match attempt() {
                Ok(value) => return Ok(value),
                Err(Failure::Lasting(error)) => return Err(error),
                Err(Failure::Passing(cause, wait)) => (cause, wait),
            };
            failures = if gained() > before { 1 } else { failures + 1 };
            if failures == ATTEMPTS {
                let advice = "check the network, then run the command again to resume";
                return Err(Error::download(url, format!("{cause}; {advice}")));
            }
            if !wait.is_zero() {
                tracing::info!("{cause}; waiting {} s, as it asks", wait.as_secs());
            }
            thread::sleep(wait.max(self.backoff * (1 << (failures - 1))));
        }
    }
}

/// Hugging Face sends no `Retry-After` with a 429, but `RateLimit: "resolvers";r=0;t=SECONDS`.
fn asked_wait(status: StatusCode, headers: &HeaderMap) -> Duration {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let limit = text("ratelimit").filter(|_| status == StatusCode::TOO_MANY_REQUESTS);
    let reset =
        limit.and_then(|limit| limit.split([';', ',']).find_map(|part| part.trim().strip_prefix("t=")));
    let seconds = [text("retry-after"), reset].into_iter().flatten().find_map(|text| text.parse().ok());
    Duration::from_secs(seconds.unwrap_or(0).min(LONGEST_WAIT))
}

pub(crate) fn parse_url(url: &str) -> Result<Url> {
    let parsed = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    parsed.ok_or_else(|| Error::download(url, "HF_ENDPOINT must be an http:// or https:// address".into()))
}

pub(crate) fn client(url: &str, redirects: Policy) -> Result<Client> {
    let parsed = parse_url(url)?;
    let agent = concat!("varve/", env!("CARGO_PKG_VERSION"));
    let mut builder = Client::builder().user_agent(agent).timeout(SILENCE).redirect(redirects);
    if matches!(parsed.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
        builder = builder.no_proxy();
    }
    builder.build().map_err(|cause| Error::download(url, root_cause(&cause)))
}

pub(crate) fn text_of<'a>(response: &'a Response, header: &str) -> Option<&'a str> {
    response.headers().get(header)?.to_str().ok()
}

pub(crate) fn passing(error: impl std::error::Error) -> Failure {
    Failure::Passing(root_cause(&error), Duration::ZERO)
}

/// The outer errors of an HTTP client only say that a request failed.
fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_comes_from_retry_after_or_from_the_limit_that_was_reached() {
        let wait = |(status, name, value): (u16, &'static str, &str)| {
            let mut headers = HeaderMap::new();
            headers.insert(name, value.parse().unwrap());
            asked_wait(StatusCode::from_u16(status).unwrap(), &headers).as_secs()
        };
        let limit = r#""resolvers";r=0;t=55"#;
        let answers = [
            (429, "ratelimit", limit),
            (503, "ratelimit", limit),
            (503, "retry-after", "7"),
            (429, "retry-after", "999"),
        ];
        assert_eq!(answers.map(wait), [55, 0, 7, LONGEST_WAIT]);
    }
}
