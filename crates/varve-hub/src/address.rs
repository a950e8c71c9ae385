//! Web addresses as people type them, and keeping their secrets out of messages.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use reqwest::Url;

/// Parses a URL that may lack its scheme. The error never quotes `text`, which may hold a password.
pub fn parse_address(text: &str, default_scheme: &str) -> Result<Url, String> {
    let text = text.trim();
    let complete = if text.contains("://") {
        text.to_owned()
    } else if text.parse::<Ipv6Addr>().is_ok() {
        format!("{default_scheme}://[{text}]")
    } else if text.bytes().all(|byte| byte.is_ascii_digit()) {
        // The URL standard would read a bare port as an IPv4 address.
        return Err("it has no host".into());
    } else {
        format!("{default_scheme}://{text}")
    };
    let url = Url::parse(&complete).map_err(|cause| cause.to_string())?;
    if matches!(url.host_str(), None | Some("http" | "https")) {
        return Err("it has no host, or its scheme is not followed by ://".into());
    }
    if [Some(url.path()), url.query(), url.fragment()].into_iter().flatten().any(|part| part.contains('@')) {
        return Err("it has an @ after its host; write / ? # in a password as %2F %3F %23".into());
    }
    Ok(url)
}

/// Whether the URL's host is this computer.
pub(crate) fn is_local(url: &Url) -> bool {
    matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"))
}

/// The address of an HTTP service. It is displayed without its user name, password and query.
#[derive(Clone)]
pub struct BaseUrl(Url);

impl BaseUrl {
    /// Accepts only `http` and `https`.
    pub fn new(url: Url) -> Result<Self, String> {
        match url.scheme() {
            "http" | "https" => Ok(BaseUrl(url)),
            other => Err(format!("its scheme is {other}")),
        }
    }

    /// A hub's address. Without a scheme it is HTTPS, so that no token travels in the clear, unless it is loopback.
    pub(crate) fn of_hub(text: &str) -> Result<Self, String> {
        let url = parse_address(text, "https")?;
        let address = url.host_str().and_then(|host| host.parse::<IpAddr>().ok());
        let is_loopback = is_local(&url) || address.is_some_and(|address| address.is_loopback());
        Self::new(if is_loopback { parse_address(text, "http")? } else { url })
    }

    /// The URL of `path` below this address, without secrets. Each part of `path` is percent-encoded.
    pub fn join(&self, path: &str) -> Url {
        let mut url = self.public();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path.trim_start_matches('/').split('/'));
        }
        url
    }

    /// Whether `url` has this address's scheme, host and port.
    pub(crate) fn is_origin_of(&self, url: &Url) -> bool {
        self.0.origin() == url.origin()
    }

    /// Adds this address's user name, password and query to `url`, unless that is on another origin.
    pub fn with_secrets(&self, mut url: Url) -> Url {
        if self.is_origin_of(&url) {
            // These fail only for a URL without a host.
            let _ = url.set_username(self.0.username());
            let _ = url.set_password(self.0.password());
            if url.query().is_none() {
                url.set_query(self.0.query());
            }
        }
        url
    }

    fn public(&self) -> Url {
        let mut url = self.0.clone();
        let _ = url.set_username("");
        let _ = url.set_password(None);
        url.set_query(None);
        url.set_fragment(None);
        url
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.public().as_str().trim_end_matches('/'))
    }
}

/// `text` without the user names, passwords and queries of the URLs in it, whether or not they are well-formed.
pub fn redact_urls(text: &str) -> String {
    let redact = |word: &str| {
        let Some((scheme, rest)) = word.split_once("://") else { return word.to_owned() };
        let end = rest.find(['?', '#']).unwrap_or(rest.len());
        let start = rest.rfind('@').map_or(0, |at| at + 1);
        // An @ after a ? may belong to a password or to a query, so nothing is safe to show.
        format!("{scheme}://{}", rest.get(start..end).unwrap_or("..."))
    };
    text.split(' ').map(redact).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_is_read_with_or_without_its_scheme() {
        for (typed, expected) in [
            ("hf-mirror.test", "https://hf-mirror.test"),
            (" HTTP://Mirror.test:81/hf/ ", "http://mirror.test:81/hf"),
            ("localhost:81", "http://localhost:81"),
            ("https://127.0.0.1", "https://127.0.0.1"),
            ("::1", "http://[::1]"),
            ("me:SECRET@mirror.test/?key=SECRET", "https://mirror.test"),
        ] {
            assert_eq!(BaseUrl::of_hub(typed).unwrap().to_string(), expected);
        }
        for typed in ["8080", ":80", "no hub", "ftp://m.test", "http:/m.test", "http://me:1/SECRET@m.test"] {
            assert!(!BaseUrl::of_hub(typed).err().expect(typed).contains("SECRET"));
        }
    }

    #[test]
    fn secrets_go_only_to_their_own_origin() {
        let base = BaseUrl::of_hub("https://me:p%40ss@m.test/hf?key=1").unwrap();
        let own = base.with_secrets(base.join("a b/50%#?.gguf"));
        assert_eq!(own.as_str(), "https://me:p%40ss@m.test/hf/a%20b/50%25%23%3F.gguf?key=1");
        for other in ["https://cdn.test/x", "http://m.test/x", "https://m.test:444/x"] {
            assert_eq!(base.with_secrets(other.parse().unwrap()).as_str(), other);
        }
    }

    #[test]
    fn urls_in_a_message_lose_their_secrets() {
        let text = "why? see https://me:a/b@c@x.test/m?sig=1 or http://me:a?b@x.test";
        assert_eq!(redact_urls(text), "why? see https://x.test/m or http://...");
    }
}
