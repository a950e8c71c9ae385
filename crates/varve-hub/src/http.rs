//! Requests to a hub: credentials, redirects, refusals and retries.

use std::ops::Range;

use std::thread;
use std::time::Duration;

use reqwest::blocking::Response;
use reqwest::header::{self, HeaderMap};
use reqwest::{Method, StatusCode, Url};

use crate::clients::root_cause;
use crate::proxy::proxy_for;
use crate::{BaseUrl, Error, Hub, Result, redact_urls};

/// Attempts in a row that may fail without gaining a byte.
const MAX_ATTEMPTS: u32 = 5;
/// The longest wait that is obeyed, in seconds: one window of Hugging Face's limits.
const MAX_WAIT_SECONDS: u64 = 300;
const MAX_REDIRECTS: usize = 10;
const MAX_REASON_CHARS: usize = 500;
pub(crate) const CONNECTION_ADVICE: &str = "check the name, HF_ENDPOINT and any proxy";

pub(crate) enum Failure {
    /// Trying again may help, though not before the given time.
    Transient(String, Duration),
    Permanent(Error),
}

pub(crate) type Attempt<T> = std::result::Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Failure::Permanent(error)
    }
}

impl Hub {
    /// The endpoint, if it and the token are usable.
    pub(crate) fn checked_endpoint(&self) -> Result<&BaseUrl> {
        if let Some(stray) = self.token.iter().flat_map(|token| token.chars()).find(|c| !c.is_ascii_graphic())
        {
            let code = u32::from(stray);
            let source = self.token_file.as_ref().map_or("HF_TOKEN".into(), |file| file.to_string_lossy());
            return Err(Error::Setting(format!(
                "{source} holds the character U+{code:04X}, which no token has; copy the token again"
            )));
        }
        self.endpoint.as_ref().map_err(|cause| {
            Error::Setting(format!("HF_ENDPOINT must be an http:// or https:// address: {cause}"))
        })
    }

    /// Gets `url`, or some bytes of it, through any redirects.
    pub(crate) fn get(&self, url: &str, bytes: Option<Range<u64>>) -> Attempt<Response> {
        self.follow(Method::GET, url, bytes, |_| false)
    }

    /// Follows redirects until there are no more, or until a response `is_enough`.
    ///
    /// The client's own redirects would hide the headers on the way, in which the hub describes a file. Here each
    /// hop is also compared with the endpoint, not with the hop before, to decide whether it gets credentials.
    pub(crate) fn follow(
        &self,
        method: Method,
        url: &str,
        bytes: Option<Range<u64>>,
        mut is_enough: impl FnMut(&Response) -> bool,
    ) -> Attempt<Response> {
        let endpoint = self.checked_endpoint()?;
        let refuse = |cause: &str| Error::download(url, format!("{cause}; {CONNECTION_ADVICE}"));
        let mut hop = Url::parse(url).map_err(|cause| refuse(&cause.to_string()))?;
        for _ in 0..=MAX_REDIRECTS {
            let client = self.clients.for_url(&hop)?;
            let mut request = client.request(method.clone(), endpoint.with_secrets(hop.clone()));
            if let Some(token) = self.token.as_ref().filter(|_| endpoint.is_origin_of(&hop)) {
                request = request.bearer_auth(token);
            }
            if let Some(bytes) = &bytes {
                request = request.header(header::RANGE, format!("bytes={}-{}", bytes.start, bytes.end - 1));
            }
            let response = request.send().map_err(|error| {
                let proxy = proxy_for(&hop).map(|proxy| format!(" through {proxy}"));
                let server = hop.origin().ascii_serialization();
                let cause = format!("{} (asking {server}{})", root_cause(&error), proxy.unwrap_or_default());
                Failure::Transient(cause, Duration::ZERO)
            })?;
            let status = response.status();
            if !status.is_success() && !status.is_redirection() {
                return Err(self.refusal(url, &response, endpoint.is_origin_of(&hop)));
            }
            if is_enough(&response) || status.is_success() {
                return Ok(response);
            }
            let location = response.headers().get(header::LOCATION);
            let next = location.and_then(|location| hop.join(str::from_utf8(location.as_bytes()).ok()?).ok());
            let next = next.filter(|next| matches!(next.scheme(), "http" | "https"));
            hop = next.ok_or_else(|| {
                refuse(&format!("the server answers {status} without an address to follow"))
            })?;
        }
        Err(refuse(&format!("the server redirects more than {MAX_REDIRECTS} times")).into())
    }

    /// Explains an error status, with the hub's own reason if it gives one.
    fn refusal(&self, url: &str, response: &Response, is_from_endpoint: bool) -> Failure {
        let status = response.status();
        let mut cause = if is_from_endpoint {
            format!("the server answers {status}")
        } else {
            let server = response.url().origin().ascii_serialization();
            format!("the server redirects to {server}, which is sent no token and answers {status}")
        };
        for value in
            ["x-error-code", "x-error-message"].iter().filter_map(|name| response.headers().get(*name))
        {
            let mut reason = redact_urls(&String::from_utf8_lossy(value.as_bytes()));
            if let Some(token) = &self.token {
                reason = reason.replace(token, "HF_TOKEN");
            }
            cause += ": ";
            cause.extend(reason.trim_end_matches('.').chars().take(MAX_REASON_CHARS));
        }
        if status.is_server_error() || matches!(status.as_u16(), 408 | 429) {
            return Failure::Transient(cause, asked_wait(status, response.headers()));
        }
        if let Some(file) =
            self.token_file.as_ref().filter(|_| is_from_endpoint && matches!(status.as_u16(), 401 | 403))
        {
            cause += &format!(" (with the token in {})", file.display());
        }
        let advice = match status {
            _ if header_text(response, "x-error-code") == Some("GatedRepo") => {
                "ask for access on the repository's page, and set HF_TOKEN to a token of that account"
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                "check the name, or set HF_TOKEN to a token that may read this repository"
            }
            StatusCode::PROXY_AUTHENTICATION_REQUIRED => "check the proxy's user name and password",
            _ => CONNECTION_ADVICE,
        };
        let cause = format!("{cause}; {advice}");
        Failure::Permanent(match status {
            StatusCode::NOT_FOUND | StatusCode::GONE => Error::NotFound { url: url.to_owned(), cause },
            _ => Error::download(url, cause),
        })
    }

    /// Repeats `attempt` after transient failures. The count of failures restarts whenever the `gained` bytes rise.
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
                Err(Failure::Permanent(error)) => return Err(error),
                Err(Failure::Transient(cause, wait)) => (cause, wait),
            };
            failures = if gained() > before { 1 } else { failures + 1 };
            if failures == MAX_ATTEMPTS {
                let advice = "once that has passed, run the command again to resume";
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
    Duration::from_secs(seconds.unwrap_or(0).min(MAX_WAIT_SECONDS))
}

pub(crate) fn header_text<'a>(response: &'a Response, header: &str) -> Option<&'a str> {
    response.headers().get(header)?.to_str().ok()
}

pub(crate) fn transient(error: impl std::error::Error) -> Failure {
    Failure::Transient(root_cause(&error), Duration::ZERO)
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
        assert_eq!(answers.map(wait), [55, 0, 7, MAX_WAIT_SECONDS]);
    }
}
