//! Downloads one file: under a temporary name, resumed by range, and renamed once its hash is right.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use reqwest::blocking::{Client, Response};
use reqwest::{StatusCode, Url, header};
use sha2::{Digest, Sha256};

use crate::{Entry, Error, Progress, RemoteFile, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// The longest wait for a connection or for more bytes; a download as a whole has no limit.
const SILENCE: Duration = Duration::from_secs(60);
/// Attempts in a row that may fail without gaining a byte.
const ATTEMPTS: u32 = 5;
const BUFFER_BYTES: usize = 1 << 20;

/// A server that lays out files as Hugging Face does.
pub struct Hub {
    endpoint: String,
    token: Option<String>,
    /// The wait after the first failure. It doubles with each further one.
    pub(crate) backoff: Duration,
}

enum Failure {
    /// Trying again may help.
    Passing(String),
    Lasting(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Failure::Lasting(error)
    }
}

impl Hub {
    /// The hub at `endpoint`. The token is not passed on when it redirects to another host.
    pub fn new(endpoint: &str, token: Option<String>) -> Self {
        Hub {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token,
            backoff: Duration::from_millis(500),
        }
    }

    /// huggingface.co or `HF_ENDPOINT`, with `HF_TOKEN` if that is set.
    pub fn from_environment() -> Self {
        let variable =
            |name| Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty());
        Self::new(variable("HF_ENDPOINT").as_deref().unwrap_or(DEFAULT_ENDPOINT), variable("HF_TOKEN"))
    }

    /// Makes `folder` hold `file`. The caller keeps other processes out of the folder.
    pub(crate) fn download(
        &self,
        entry: &Entry,
        file: &RemoteFile,
        folder: &Path,
        progress: Progress,
    ) -> Result<()> {
        let target = folder.join(&file.name);
        if target.exists() {
            return Ok(());
        }
        let url = format!("{}/{}/resolve/{}/{}", self.endpoint, entry.repository, entry.revision, file.name);
        let partial = target.with_added_extension("part");
        let transfer =
            Transfer { hub: self, client: client(&url)?, url, size: file.size, partial: &partial, progress };
        loop {
            let is_resumed = transfer.held() > 0;
            transfer.complete()?;
            let hash = sha256(&partial, file.size, progress).map_err(Error::file("read", &partial))?;
            if hash == file.sha256 {
                return fs::rename(&partial, &target).map_err(Error::file("create", &target));
            }
            fs::remove_file(&partial).map_err(Error::file("remove", &partial))?;
            if !is_resumed {
                return Err(transfer
                    .error(format!("its SHA-256 is {hash} instead of {}; {CHECK_ROUTE}", file.sha256)));
            }
            tracing::warn!("the part of {} from an earlier run is damaged; downloading all of it", file.name);
        }
    }
}

const CHECK_ROUTE: &str = "check HF_ENDPOINT and any proxy";

fn client(url: &str) -> Result<Client> {
    let error = |cause| Error::Download { url: url.to_owned(), cause };
    let parsed = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let parsed =
        parsed.ok_or_else(|| error("HF_ENDPOINT must be an http:// or https:// address".to_owned()))?;
    let mut builder =
        Client::builder().user_agent(concat!("varve/", env!("CARGO_PKG_VERSION"))).timeout(SILENCE);
    if matches!(parsed.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
        builder = builder.no_proxy();
    }
    builder.build().map_err(|cause| error(root_cause(&cause)))
}

/// The bytes of one URL on their way into one partial file.
struct Transfer<'a> {
    hub: &'a Hub,
    client: Client,
    url: String,
    size: u64,
    partial: &'a Path,
    progress: Progress<'a>,
}

impl Transfer<'_> {
    fn held(&self) -> u64 {
        fs::metadata(self.partial).map_or(0, |file| file.len())
    }

    fn error(&self, cause: String) -> Error {
        Error::Download { url: self.url.clone(), cause }
    }

    fn complete(&self) -> Result<()> {
        let mut failures = 0;
        loop {
            let before = self.held();
            let cause = match self.append_from(before) {
                Ok(()) => return Ok(()),
                Err(Failure::Lasting(error)) => return Err(error),
                Err(Failure::Passing(cause)) => cause,
            };
            failures = if self.held() > before { 1 } else { failures + 1 };
            if failures == ATTEMPTS {
                return Err(
                    self.error(format!("{cause}; check the network, then run the command again to resume"))
                );
            }
            std::thread::sleep(self.hub.backoff * (1 << (failures - 1)));
        }
    }

    fn append_from(&self, mut held: u64) -> std::result::Result<(), Failure> {
        if held >= self.size {
            return Ok(());
        }
        let mut body = self.request(held)?.take(self.size - held);
        let unwritable = Error::file("write", self.partial);
        let mut out = File::options().create(true).append(true).open(self.partial).map_err(&unwritable)?;
        let mut buffer = vec![0; BUFFER_BYTES];
        while held < self.size {
            (self.progress)("downloading", held, self.size);
            let count = body.read(&mut buffer).map_err(passing)?;
            if count == 0 {
                return Err(Failure::Passing(format!("it ends after {held} of {} bytes", self.size)));
            }
            out.write_all(&buffer[..count]).map_err(&unwritable)?;
            held += count as u64;
        }
        Ok(out.sync_all().map_err(&unwritable)?)
    }

    /// A response whose next byte is the file's byte `start`.
    fn request(&self, start: u64) -> std::result::Result<Response, Failure> {
        let mut request = self.client.get(&self.url);
        if start > 0 {
            request = request.header(header::RANGE, format!("bytes={start}-"));
        }
        if let Some(token) = &self.hub.token {
            request = request.bearer_auth(token);
        }
        let mut response = request.send().map_err(passing)?;
        let status = response.status();
        let refusal = |advice: &str| self.error(format!("the server answers {status}; {advice}")).into();
        let skipped = match status {
            // A server that ignores the range sends everything again.
            StatusCode::OK => start,
            StatusCode::PARTIAL_CONTENT => 0,
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                return Err(refusal("set HF_TOKEN to a token that may read this repository"));
            }
            _ if status.is_server_error() || matches!(status.as_u16(), 408 | 429) => {
                return Err(Failure::Passing(format!("the server answers {status}")));
            }
            _ => return Err(refusal(CHECK_ROUTE)),
        };
        let expected = skipped + self.size - start;
        if let Some(offered) = response.content_length().filter(|&offered| offered != expected) {
            return Err(self
                .error(format!("the server offers {offered} bytes instead of {expected}; {CHECK_ROUTE}"))
                .into());
        }
        io::copy(&mut (&mut response).take(skipped), &mut io::sink()).map_err(passing)?;
        Ok(response)
    }
}

fn passing(error: impl std::error::Error) -> Failure {
    Failure::Passing(root_cause(&error))
}

/// The outer errors of an HTTP client only say that a request failed.
fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

fn sha256(path: &Path, size: u64, progress: Progress) -> io::Result<String> {
    let (mut file, mut hash, mut buffer, mut done) =
        (File::open(path)?, Sha256::new(), vec![0; BUFFER_BYTES], 0);
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
        done += count as u64;
        progress("verifying", done, size);
    }
    Ok(hex(&hash.finalize()))
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
