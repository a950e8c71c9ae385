//! Asks a hub about a repository and its files, and looks for those files in Hugging Face's own cache.

use std::fs;
use std::path::PathBuf;

use reqwest::Method;
use reqwest::blocking::Response;
use serde_json::Value;

use crate::checksums::is_sha256;
use crate::http::{CONNECTION_ADVICE, header_text, transient};
use crate::hub::MAIN_BRANCH;
use crate::repository::{choose_files, is_plain};
use crate::{Entry, Error, Hub, RemoteFile, Result};

impl Hub {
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
