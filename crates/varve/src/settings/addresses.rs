//! Hosts and origins as people write them, brought into the form in which the server compares them.
//!
//! No error quotes the value, which may be a URL with a password.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Result, anyhow};
use reqwest::Url;
use varve_hub::parse_address;

/// Parses the entries of a list flag. Empty ones are left out, and `*` stands for any.
pub fn parse_list(
    flag: &str,
    entries: &[String],
    parse: fn(&str) -> Result<String, String>,
) -> Result<Vec<String>> {
    let parse_entry = |(index, entry): (usize, &str)| match entry {
        "*" => Ok(entry.to_owned()),
        _ if entry.contains('*') => Err(anyhow!("{flag}, entry {}: * is allowed only by itself", index + 1)),
        _ => parse(entry).map_err(|cause| anyhow!("{flag}, entry {}: {cause}", index + 1)),
    };
    entries
        .iter()
        .map(|entry| entry.trim())
        .enumerate()
        .filter(|(_, entry)| !entry.is_empty())
        .map(parse_entry)
        .collect()
}

/// The address for `--host`.
pub fn listen_address(text: &str) -> Result<IpAddr, String> {
    let advice = "expected an address such as 127.0.0.1, 0.0.0.0 or ::";
    let text = text.trim();
    let text = text.strip_prefix("http://").unwrap_or(text).trim_end_matches('/');
    if text.eq_ignore_ascii_case("localhost") {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    bare.parse().map_err(|_| match text {
        _ if text.contains("://") => format!("the server speaks plain HTTP; {advice}"),
        _ if has_port(text) => format!("give the port with --port; {advice}"),
        _ => advice.to_owned(),
    })
}

/// A name for `--allow-host`. A scheme or a port changes nothing, since only the name can be rebound to this server.
pub fn server_name(text: &str) -> Result<String, String> {
    host_of(&parse_address(text, "http")?)
}

/// A host for `--allow-image-host`. Dropping a scheme or a port here would allow more than was written.
pub fn image_host(text: &str) -> Result<String, String> {
    let host = server_name(text)?;
    if text.contains("://") || has_port(text) {
        return Err(format!("a host is allowed with every scheme and port, so write just {host}"));
    }
    Ok(host)
}

/// An origin for `--allow-origin`, as a browser sends it. Extensions and desktop apps have schemes of their own.
pub fn origin(text: &str) -> Result<String, String> {
    if text == "null" {
        return Ok(text.to_owned());
    }
    let url = parse_address(text, "none")?;
    let is_web = matches!(url.scheme(), "http" | "https");
    // Some desktop apps have origins such as `app://.`, so only the names of the web have rules.
    let host = if is_web {
        host_of(&url)?
    } else {
        require_bare(&url).map(|()| url.host_str().unwrap_or_default().into())?
    };
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    if !text.contains("://") {
        return Err(format!("an origin has a scheme: write https://{host}{port} or http://{host}{port}"));
    }
    Ok(format!("{}://{host}{port}", url.scheme()))
}

fn host_of(url: &Url) -> Result<String, String> {
    require_bare(url)?;
    match url.host_str() {
        Some(host) if !host.starts_with('.') => Ok(host.to_owned()),
        _ => Err("a name cannot start with a dot; list each subdomain".into()),
    }
}

fn require_bare(url: &Url) -> Result<(), String> {
    let has_user = !url.username().is_empty() || url.password().is_some();
    if has_user || !matches!(url.path(), "" | "/") || url.query().is_some() || url.fragment().is_some() {
        return Err("it cannot have a user name, a path or a query".into());
    }
    Ok(())
}

/// Whether an address that lacks a scheme states a port.
pub fn has_port(text: &str) -> bool {
    // An unknown scheme has no default port that the parser would hide.
    parse_address(text, "none").is_ok_and(|url| url.port().is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(entries: &str, parse: fn(&str) -> Result<String, String>) -> String {
        let entries: Vec<String> = entries.split(',').map(String::from).collect();
        parse_list("--flag", &entries, parse).map_or_else(|error| error.to_string(), |all| all.join(" "))
    }

    #[test]
    fn entries_take_the_form_that_clients_send() {
        assert_eq!(
            parsed("PC.test:8080, https://b.test/,,*,bücher.test", server_name),
            "pc.test b.test * xn--bcher-kva.test"
        );
        assert_eq!(parsed("CDN.test,::1,[::1],10.0.0.1", image_host), "cdn.test [::1] [::1] 10.0.0.1");
        assert_eq!(
            parsed("https://App.test:443/,http://a.test:3000,chrome-extension://abc,null", origin),
            "https://app.test http://a.test:3000 chrome-extension://abc null"
        );
        for (text, expected) in [("LocalHost", "127.0.0.1"), ("[::]", "::"), ("http://0.0.0.0/", "0.0.0.0")] {
            assert_eq!(listen_address(text).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn what_could_never_match_or_would_allow_more_is_refused_with_the_cause() {
        for (message, cause) in [
            (parsed("a.test,*.b.test", server_name), "--flag, entry 2: * is allowed only by itself"),
            (parsed(".b.test", server_name), "list each subdomain"),
            (parsed("cdn.test:80", image_host), "write just cdn.test"),
            (parsed("https://cdn.test", image_host), "write just cdn.test"),
            (parsed("cdn.test/images", image_host), "a path"),
            (parsed("localhost:3000", origin), "http://localhost:3000"),
            (parsed("https://me:SECRET@a.test", origin), "a user name"),
            (listen_address("0.0.0.0:80").unwrap_err(), "--port"),
            (listen_address("https://0.0.0.0").unwrap_err(), "plain HTTP"),
        ] {
            assert!(message.contains(cause) && !message.contains("SECRET"), "{message}");
        }
    }
}
