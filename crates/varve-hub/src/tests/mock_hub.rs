//! A hub on a local port that misbehaves on request.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::files::hex;
pub use crate::testing::Files;
use crate::testing::{answer_as_hub, message, serve};
use crate::{Entry, Hub, RemoteFile};

/// How one request for weights is answered.
#[derive(Clone)]
pub enum Answer {
    Correct,
    Status(u16),
    /// The connection closes after this many bytes of the body.
    Cut(usize),
    IgnoreRange,
    Corrupt,
    WebPage,
    RedirectTo(String),
}

/// What a request for weights carried.
#[derive(Clone, Debug, PartialEq)]
pub struct Seen {
    pub name: String,
    pub range: Range<usize>,
    pub authorization: Option<String>,
}

pub struct MockHub {
    pub endpoint: String,
    seen: Arc<Mutex<Vec<Seen>>>,
}

pub fn describe(name: &str, bytes: &[u8]) -> RemoteFile {
    RemoteFile { name: name.into(), size: bytes.len() as u64, sha256: Some(hex(&Sha256::digest(bytes))) }
}

/// The entry for all of `files` in the one repository that the mock has.
pub fn entry(name: &str, files: &Files) -> Entry {
    let files = files.iter().map(|(name, bytes)| describe(name, bytes)).collect();
    Entry {
        name: name.into(),
        repository: "owner/tiny".into(),
        revision: "abc123".into(),
        files,
        ..Entry::default()
    }
}

/// A client with a token, which does not wait between attempts.
pub fn client(endpoint: &str) -> Hub {
    let mut hub = Hub::new(endpoint, Some("secret".into()));
    hub.backoff = Duration::ZERO;
    hub
}

impl MockHub {
    /// Requests for weights get `script`'s answers in turn; all others are answered correctly.
    pub fn start(files: Files, script: Vec<Answer>) -> Self {
        let seen = Arc::<Mutex<Vec<Seen>>>::default();
        let log = Arc::clone(&seen);
        let mut script = VecDeque::from(script);
        let endpoint = serve(move |request| {
            let name = request.path.trim_start_matches("/owner/tiny/resolve/abc123").trim_start_matches('/');
            match (files.get(name), request.range()) {
                (Some(file), Some(range)) if !name.ends_with(".json") => {
                    let authorization = request.header("authorization").map(String::from);
                    log.lock().unwrap().push(Seen { name: name.into(), range: range.clone(), authorization });
                    response(script.pop_front().unwrap_or(Answer::Correct), &request.path, file, range)
                }
                (Some(file), None) => {
                    let RemoteFile { size, sha256, .. } = describe("", file);
                    let linked =
                        format!("x-linked-size: {size}\r\nx-linked-etag: \"{}\"\r\n", sha256.unwrap());
                    message(302, &format!("location: /storage\r\n{linked}"), &[])
                }
                _ => answer_as_hub(request, "abc123", &files),
            }
        });
        MockHub { endpoint, seen }
    }

    pub fn client(&self) -> Hub {
        client(&format!("{}/", self.endpoint))
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }
}

fn response(answer: Answer, path: &str, file: &[u8], range: Range<usize>) -> Vec<u8> {
    let content_range = format!("content-range: bytes {}-{}/{}\r\n", range.start, range.end - 1, file.len());
    let mut reply = message(206, &content_range, &file[range.clone()]);
    let body = reply.len() - range.len();
    match answer {
        Answer::Correct => {}
        Answer::Cut(bytes) => reply.truncate(body + bytes),
        Answer::Corrupt => reply[body] ^= 1,
        Answer::Status(code) => return message(code, "retry-after: 0\r\n", &[]),
        Answer::IgnoreRange => return message(200, "", file),
        Answer::WebPage => return message(200, "", b"<html>"),
        Answer::RedirectTo(host) => return message(302, &format!("location: {host}{path}\r\n"), &[]),
    }
    reply
}
