//! The bytes behind a picture's URL.

use std::io::Read;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use reqwest::Url;
use reqwest::blocking::Client;
use reqwest::redirect::{Attempt, Policy};

/// For all downloads of one request together.
const MOST_BYTES: u64 = 64 << 20;
const MOST_TIME: Duration = Duration::from_secs(30);
const MOST_REDIRECTS: usize = 5;
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Gets the pictures of one request. Its errors are for the client.
pub struct Fetcher<'a> {
    hosts: &'a [String],
    deadline: Instant,
    bytes_left: u64,
}

impl<'a> Fetcher<'a> {
    /// It downloads only from `hosts`, of which `*` is any.
    pub fn new(hosts: &'a [String]) -> Self {
        Fetcher { hosts, deadline: Instant::now() + MOST_TIME, bytes_left: MOST_BYTES }
    }

    pub fn fetch(&mut self, url: &str) -> Result<Vec<u8>, String> {
        match url.trim().split_once(':').map(|(scheme, rest)| (scheme.to_ascii_lowercase(), rest)) {
            Some((scheme, rest)) if scheme == "data" => decode(rest),
            Some((scheme, _)) if scheme == "http" || scheme == "https" => self.download(url),
            Some((scheme, _)) if scheme == "file" => {
                Err("the server's files are never read; send the picture as a data URL".to_owned())
            }
            _ => Err("expected the picture as a data URL, such as data:image/png;base64,…".to_owned()),
        }
    }

    fn download(&mut self, url: &str) -> Result<Vec<u8>, String> {
        let url = Url::parse(url).map_err(|cause| format!("the URL is not valid: {cause}"))?;
        check_host(self.hosts, &url)?;
        let hosts = self.hosts.to_vec();
        let follow = move |attempt: Attempt| match check_host(&hosts, attempt.url()) {
            Ok(()) if attempt.previous().len() > MOST_REDIRECTS => attempt.error("too many redirects"),
            Ok(()) => attempt.follow(),
            Err(refusal) => attempt.error(refusal),
        };
        let client = Client::builder().user_agent("varve").redirect(Policy::custom(follow)).build();
        let time_left = self.deadline.saturating_duration_since(Instant::now());
        let response =
            client.and_then(|client| client.get(url).timeout(time_left).send()?.error_for_status());
        let mut file = Vec::new();
        let mut body = response.map_err(|error| failed(&error))?.take(self.bytes_left + 1);
        body.read_to_end(&mut file).map_err(|error| failed(&error))?;
        let left = self.bytes_left.checked_sub(file.len() as u64);
        self.bytes_left =
            left.ok_or_else(|| format!("a request may download {} MiB at most", MOST_BYTES >> 20))?;
        Ok(file)
    }
}

/// What follows `data:`.
fn decode(url: &str) -> Result<Vec<u8>, String> {
    let parts = url.split_once(',').filter(|(kind, _)| kind.to_ascii_lowercase().ends_with(";base64"));
    let (_, text) = parts.ok_or("expected a data URL in base64, such as data:image/png;base64,…")?;
    // Many encoders break their lines.
    let digits: String = text.split_ascii_whitespace().collect();
    BASE64.decode(digits).map_err(|cause| format!("the picture's base64 is damaged: {cause}"))
}

fn check_host(hosts: &[String], url: &Url) -> Result<(), String> {
    let host = url.host_str().unwrap_or_default();
    if hosts.iter().any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(host)) {
        return Ok(());
    }
    Err(format!(
        "this server does not fetch pictures from {host}; send a data URL, or start it with --allow-image-host"
    ))
}

fn failed(error: &(dyn std::error::Error + 'static)) -> String {
    let cause = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    format!("cannot fetch the picture: {cause}")
}
