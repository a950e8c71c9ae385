//! The bytes behind an image's URL.
//!
//! Errors go to the client and into the log, and a URL often carries a signature or a password. So an error names at
//! most the host that the client gave, and nothing of a redirect's target.

use std::sync::Arc;
use std::time::Duration;

use data_url::DataUrl;
use reqwest::redirect::{Attempt, Policy};
use reqwest::{Client, Url};
use tokio::time::{self, Instant};
use tokio::{runtime, select};

use crate::error::{ApiError, ApiResult};
use crate::workers::{Cancellation, Workers};

/// For all downloads of one request together.
const MAX_BYTES: usize = 64 << 20;
const MAX_TIME: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 5;

pub enum Source {
    /// Its base64 has not been decoded yet.
    DataUrl(Arc<str>),
    Downloaded(Vec<u8>),
}

impl Source {
    pub fn into_bytes(self) -> Result<Vec<u8>, String> {
        match self {
            Source::DataUrl(url) => decode(&url),
            Source::Downloaded(bytes) => Ok(bytes),
        }
    }
}

/// Gets the images of one request.
pub struct Fetcher<'a> {
    hosts: &'a [String],
    downloaders: &'a Workers,
    deadline: Instant,
    bytes_left: usize,
}

impl<'a> Fetcher<'a> {
    /// It downloads only from `hosts`, of which `*` is any.
    pub fn new(hosts: &'a [String], downloaders: &'a Workers) -> Self {
        Fetcher { hosts, downloaders, deadline: Instant::now() + MAX_TIME, bytes_left: MAX_BYTES }
    }

    /// `origin` is where the URL stood in the request.
    pub async fn fetch(&mut self, url: &Arc<str>, origin: &str) -> ApiResult<Source> {
        let scheme = url.trim_start().split_once(':').map_or("", |(scheme, _)| scheme);
        let problem = match scheme.to_ascii_lowercase().as_str() {
            "data" => return Ok(Source::DataUrl(Arc::clone(url))),
            "http" | "https" => match self.download(url).await? {
                Ok(bytes) => return Ok(Source::Downloaded(bytes)),
                Err(problem) => problem,
            },
            "file" => "the server's files are never read; send the image as a data URL".to_owned(),
            _ => "expected the image as a data URL, such as data:image/png;base64,…".to_owned(),
        };
        Err(ApiError::invalid(origin, problem))
    }

    /// The outer error is the server's, and the inner one the URL's.
    async fn download(&mut self, url: &Arc<str>) -> ApiResult<Result<Vec<u8>, String>> {
        let download =
            Download { url: Arc::clone(url), hosts: self.hosts.to_vec(), max_bytes: self.bytes_left };
        let running = self.downloaders.run(|cancellation| download.run(cancellation));
        let Ok(outcome) = time::timeout_at(self.deadline, running).await else {
            return Ok(Err(format!("a request's downloads may take {} s at most", MAX_TIME.as_secs())));
        };
        Ok(outcome?.inspect(|bytes| self.bytes_left -= bytes.len()))
    }
}

struct Download {
    url: Arc<str>,
    hosts: Vec<String>,
    max_bytes: usize,
}

impl Download {
    /// Looking up a name blocks a thread of the runtime, so it must not be the runtime that prepares text requests.
    fn run(self, mut cancellation: Cancellation) -> ApiResult<Result<Vec<u8>, String>> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build();
        let runtime =
            runtime.map_err(|cause| ApiError::unavailable(format!("cannot start a download: {cause}")))?;
        Ok(runtime.block_on(async {
            select! {
                outcome = self.get() => outcome,
                () = cancellation.cancelled() => Err("the download was cancelled".to_owned()),
            }
        }))
    }

    async fn get(self) -> Result<Vec<u8>, String> {
        let Download { url, hosts, max_bytes } = self;
        let url = Url::parse(&url).map_err(|cause| format!("the URL is not valid: {cause}"))?;
        if !is_allowed(&hosts, &url) {
            let host = url.host_str().unwrap_or_default();
            return Err(format!(
                "this server does not fetch images from {host}; send a data URL, or start it with --allow-image-host"
            ));
        }
        let follow = move |attempt: Attempt| {
            if !is_allowed(&hosts, attempt.url()) {
                attempt.error("it redirects to a host that --allow-image-host does not name")
            } else if attempt.previous().len() > MAX_REDIRECTS {
                attempt.error("too many redirects")
            } else {
                attempt.follow()
            }
        };
        // A Referer header would hand the URL's query to the host that it redirects to.
        let builder = Client::builder().user_agent("varve").referer(false).redirect(Policy::custom(follow));
        let response = builder.build().map_err(failed)?.get(url).send().await.map_err(failed)?;
        let mut response = response.error_for_status().map_err(failed)?;
        let mut file = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            if file.len() + chunk.len() > max_bytes {
                return Err(format!("a request may download {} MiB at most", MAX_BYTES >> 20));
            }
            file.extend_from_slice(&chunk);
        }
        Ok(file)
    }
}

fn decode(url: &str) -> Result<Vec<u8>, String> {
    let url = DataUrl::process(url).map_err(|_| "expected a data URL, such as data:image/png;base64,…")?;
    let (bytes, _fragment) =
        url.decode_to_vec().map_err(|cause| format!("the image's base64 is damaged: {cause}"))?;
    Ok(bytes)
}

fn is_allowed(hosts: &[String], url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    hosts.iter().any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(host))
}

fn failed(error: reqwest::Error) -> String {
    let error: &dyn std::error::Error = &error.without_url();
    let cause = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    format!("cannot fetch the image: {cause}")
}
