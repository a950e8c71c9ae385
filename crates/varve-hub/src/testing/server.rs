//! An HTTP server on loopback whose answers a test writes.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::ops::Range;

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::BaseUrl;
use crate::files::hex;

/// A repository's contents by path.
pub type Files = BTreeMap<String, Vec<u8>>;

/// The head of a request.
pub struct Request {
    /// `GET` or `HEAD`.
    pub method: String,
    /// With its query, and still percent-encoded.
    pub path: String,
    lines: Vec<String>,
}

impl Request {
    /// The value of a header, given its name in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.lines.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// The bytes that it asks for.
    pub fn range(&self) -> Option<Range<usize>> {
        let (first, last) = self.header("range")?.strip_prefix("bytes=")?.split_once('-')?;
        Some(first.parse().ok()?..last.parse::<usize>().ok()? + 1)
    }
}

/// Answers one request per connection, until the process ends. Returns the server's URL.
pub fn serve(mut answer: impl FnMut(&Request) -> Vec<u8> + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut connection in listener.incoming().flatten() {
            let lines = BufReader::new(&connection).lines().map_while(Result::ok);
            let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            let words: Vec<&str> = lines.first().map_or(Vec::new(), |line| line.split(' ').collect());
            let [method, path, _] = words[..] else { continue };
            let request = Request { method: method.into(), path: path.into(), lines };
            // The client may hang up on an answer that it does not want.
            let _ = connection.write_all(&answer(&request));
        }
    });
    url
}

/// A whole response. Each line of `headers` ends with CRLF.
pub fn message(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let length = body.len();
    let head =
        format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n");
    [head.as_bytes(), body].concat()
}

/// What a hub answers whose repositories all hold `files` at `commit`, and have no other commit.
pub fn answer_as_hub(request: &Request, commit: &str, files: &Files) -> Vec<u8> {
    let path = request.path.split('?').next().unwrap_or_default();
    if path.contains("/api/models/") {
        let siblings: Vec<_> = files.keys().map(|name| json!({"rfilename": name})).collect();
        let listing = json!({"sha": commit, "siblings": siblings, "config": {"model_type": "granitemoe"}});
        return message(200, "", listing.to_string().as_bytes());
    }
    let root = BaseUrl::of_hub("localhost").unwrap();
    let is_asked = |name: &str| {
        [commit, "main"]
            .iter()
            .any(|revision| path.ends_with(root.join(&format!("resolve/{revision}/{name}")).path()))
    };
    let Some((_, file)) = files.iter().find(|(name, _)| is_asked(name)) else {
        return message(404, "x-error-code: RevisionNotFound\r\n", &[]);
    };
    let Some(range) = request.range() else {
        return message(200, &format!("etag: \"{}\"\r\n", hex(&Sha256::digest(file))), file);
    };
    let content_range = format!("content-range: bytes {}-{}/{}\r\n", range.start, range.end - 1, file.len());
    message(206, &content_range, &file[range])
}
