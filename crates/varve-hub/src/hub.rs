//! A server that lays out files as Hugging Face does: its addresses, and what it says of repositories and files.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use reqwest::Method;
use reqwest::blocking::Response;
use serde_json::Value;

use crate::checksums::is_sha256;
use crate::http::{CONNECTION_ADVICE, Clients, header_text, transient};
use crate::repository::{choose_files, is_plain};
use crate::{BaseUrl, Entry, Error, RemoteFile, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
pub(crate) const MAIN_BRANCH: &str = "main";

/// Where files come from.
pub struct Hub {
    /// A bad address is reported only when the hub is needed, so that stored models still run.
    pub(crate) endpoint: std::result::Result<BaseUrl, String>,
    pub(crate) token: Option<String>,
    pub(crate) clients: Clients,
    /// The cache of Hugging Face's own tools, which is only read.
    pub(crate) cache: Option<PathBuf>,
    /// The wait after the first failure. It doubles with each further one.
    pub(crate) backoff: Duration,
    /// What one request asks for.
    pub(crate) chunk_bytes: u64,
}

impl Hub {
    /// The hub at `endpoint`. The token goes to no other host.
    pub fn new(endpoint: &str, token: Option<String>) -> Self {
        Hub {
            endpoint: BaseUrl::of_hub(endpoint),
            token,
            clients: Clients::default(),
            cache: None,
            backoff: Duration::from_millis(500),
            chunk_bytes: 64 << 20,
        }
    }

    /// huggingface.co or `HF_ENDPOINT`, with `HF_TOKEN` and the cache that Hugging Face's tools would use.
    pub fn from_environment() -> Self {
        let variable = |name| {
            Some(env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
        };
        let folder = |name| variable(name).map(PathBuf::from);
        let caches = || folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = || folder("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        Hub {
            cache: folder("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub"))),
            ..Self::new(variable("HF_ENDPOINT").as_deref().unwrap_or(DEFAULT_ENDPOINT), variable("HF_TOKEN"))
        }
    }

    /// The URL of `path`, which is safe to show: credentials are added only when a request is sent.
    pub(crate) fn url(&self, path: &str) -> String {
        self.endpoint.as_ref().map_or_else(|_| path.to_owned(), |endpoint| endpoint.join(path).into())
    }

    pub(crate) fn file_url(&self, entry: &Entry, path: &str) -> String {
        self.url(&format!("{}/resolve/{}/{path}", entry.repository, entry.revision))
    }

    /// The model that `quant` names in a repository, at its present commit.
    pub(crate) fn look_up(&self, name: String, repository: &str, quant: Option<&str>) -> Result<Entry> {
        let url = self.url(&format!("api/models/{repository}/revision/{MAIN_BRANCH}"));
        let listing = self.retry(&url, || 0, || self.get(&url, None)?.bytes().map_err(transient))?;
        let listing: Value = serde_json::from_slice(&listing).unwrap_or_default();
        let (Some(revision), Some(files)) =
            (listing["sha"].as_str().filter(|sha| is_plain(sha)), listing["siblings"].as_array())
        else {
            return Err(Error::download(
                &url,
                format!("the answer is no list of files; {CONNECTION_ADVICE}"),
            ));
        };
        let paths: Vec<&str> = files.iter().filter_map(|file| file["rfilename"].as_str()).collect();
        let chosen = choose_files(&paths, quant, listing["config"]["model_type"].as_str());
        let chosen = chosen.map_err(|cause| Error::Repository { repository: repository.into(), cause })?;
        let entry =
            Entry { name, repository: repository.into(), revision: revision.into(), ..Entry::default() };
        let files = chosen.into_iter().map(|path| self.describe(&entry, path)).collect::<Result<_>>()?;
        Ok(Entry { files, ..entry })
    }

    /// A file's size and, if the hub states it, its hash. A file that is small enough to live in git has none.
    pub(crate) fn describe(&self, entry: &Entry, path: &str) -> Result<RemoteFile> {
        let url = self.file_url(entry, path);
        let attempt = || {
            let mut size = None;
            let mut sha256 = None;
            self.follow(Method::HEAD, &url, None, |response| {
                size = size.or_else(|| stated_size(response));
                sha256 = sha256.take().or_else(|| stated_sha256(response));
                size.is_some() && sha256.is_some()
            })?;
            let size =
                size.ok_or_else(|| Error::download(&url, "the server does not tell its size".into()))?;
            Ok(RemoteFile { name: path.to_owned(), size, sha256 })
        };
        self.retry(&url, || 0, attempt)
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
}

/// The hub describes a large file in the redirect to its storage. A redirect's own length is that of its body.
fn stated_size(response: &Response) -> Option<u64> {
    let own = header_text(response, "content-length").filter(|_| response.status().is_success());
    header_text(response, "x-linked-size").or(own)?.parse().ok()
}

/// A plain `ETag` is a SHA-256 only at a hub's or a mirror's own address for the file. That of the storage behind it
/// may look like one, but is a Xet hash or something else.
fn stated_sha256(response: &Response) -> Option<String> {
    let tag = |name| Some(header_text(response, name)?.trim_start_matches("W/").trim_matches('"'));
    let is_hub_address = response.url().path().contains("/resolve/");
    let own = tag("etag").filter(|own| is_hub_address && Some(*own) != tag("x-xet-hash"));
    tag("x-linked-etag").or(own).filter(|tag| is_sha256(tag)).map(str::to_lowercase)
}
