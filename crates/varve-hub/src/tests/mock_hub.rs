//! A hub on a local port that misbehaves on request.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::files::hex;
use crate::{Entry, Hub, RemoteFile};

pub type Files = BTreeMap<String, Vec<u8>>;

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

impl MockHub {
    /// Requests for weights get `script`'s answers in turn; all others are answered correctly.
    pub fn start(files: Files, script: Vec<Answer>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub =
            MockHub { endpoint: format!("http://{}", listener.local_addr().unwrap()), seen: Arc::default() };
        let (log, mut script) = (hub.seen.clone(), VecDeque::from(script));
        std::thread::spawn(move || {
            for mut connection in listener.incoming().flatten() {
                let (method, path, seen) = read_request(&connection);
                let reply = match files.get(&seen.name) {
                    None if path == "/api/models/owner/tiny/revision/main" => listing(&files),
                    None => message(401, "", &[]),
                    Some(file) if method == "HEAD" => {
                        let RemoteFile { size, sha256, .. } = describe("", file);
                        let linked =
                            format!("x-linked-size: {size}\r\nx-linked-etag: \"{}\"\r\n", sha256.unwrap());
                        message(302, &format!("location: /storage\r\n{linked}"), &[])
                    }
                    Some(file) if seen.name.ends_with(".json") => {
                        response(Answer::Correct, &path, file, seen.range)
                    }
                    Some(file) => {
                        log.lock().unwrap().push(seen.clone());
                        response(script.pop_front().unwrap_or(Answer::Correct), &path, file, seen.range)
                    }
                };
                // The client may hang up on an answer that it does not want.
                let _ = connection.write_all(&reply);
            }
        });
        hub
    }

    /// A client with a token, which does not wait between attempts.
    pub fn client(&self) -> Hub {
        let mut hub = Hub::new(&format!("{}/", self.endpoint), Some("secret".into()));
        hub.backoff = Duration::ZERO;
        hub
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }
}

fn read_request(connection: &TcpStream) -> (String, String, Seen) {
    let lines = BufReader::new(connection).lines().map_while(Result::ok);
    let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |prefix| lines.iter().find_map(|line| line.strip_prefix(prefix));
    let (first, last) = header("range: bytes=").unwrap_or("0-0").split_once('-').unwrap();
    let words: Vec<&str> = lines[0].split(' ').collect();
    let seen = Seen {
        name: words[1].trim_start_matches("/owner/tiny/resolve/abc123").trim_start_matches('/').to_owned(),
        range: first.parse().unwrap()..last.parse::<usize>().unwrap() + 1,
        authorization: header("authorization: ").map(String::from),
    };
    (words[0].to_owned(), words[1].to_owned(), seen)
}

fn message(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}

fn listing(files: &Files) -> Vec<u8> {
    let siblings: Vec<_> = files.keys().map(|name| json!({"rfilename": name})).collect();
    let listing = json!({"sha": "abc123", "siblings": siblings, "config": {"model_type": "granitemoe"}});
    message(200, "", listing.to_string().as_bytes())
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
