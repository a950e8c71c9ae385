//! A hub on a local port that misbehaves on request.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

pub const WEIGHTS: &str = "model.safetensors";

/// How one request for the weights is answered.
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

/// What a request for the weights carried.
#[derive(Clone, Debug, PartialEq)]
pub struct Seen {
    pub start: usize,
    pub authorization: Option<String>,
}

pub struct MockHub {
    pub endpoint: String,
    seen: Arc<Mutex<Vec<Seen>>>,
}

impl MockHub {
    /// Requests for the weights get `script`'s answers in turn; all others are answered correctly.
    pub fn start(files: BTreeMap<String, Vec<u8>>, script: Vec<Answer>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub =
            MockHub { endpoint: format!("http://{}", listener.local_addr().unwrap()), seen: Arc::default() };
        let (log, mut script) = (hub.seen.clone(), VecDeque::from(script));
        std::thread::spawn(move || {
            for mut connection in listener.incoming().flatten() {
                let (path, seen) = read_request(&connection);
                let name = path.strip_prefix("/owner/tiny/resolve/abc123/").unwrap();
                let mut answer = Answer::Correct;
                if name == WEIGHTS {
                    log.lock().unwrap().push(seen.clone());
                    answer = script.pop_front().unwrap_or(answer);
                }
                // The client may hang up on an answer that it does not want.
                let _ = connection.write_all(&response(answer, &path, &files[name], seen.start));
            }
        });
        hub
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }
}

fn read_request(connection: &TcpStream) -> (String, Seen) {
    let lines = BufReader::new(connection).lines().map_while(Result::ok);
    let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |prefix| lines.iter().find_map(|line| line.strip_prefix(prefix));
    let start = header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    let seen = Seen { start, authorization: header("authorization: ").map(String::from) };
    (lines[0].split(' ').nth(1).unwrap().to_owned(), seen)
}

fn response(answer: Answer, path: &str, file: &[u8], start: usize) -> Vec<u8> {
    let (mut status, mut body, mut extra) =
        (if start > 0 { 206 } else { 200 }, file[start..].to_vec(), String::new());
    let mut sent = usize::MAX;
    match answer {
        Answer::Correct => {}
        Answer::Status(code) => (status, body) = (code, Vec::new()),
        Answer::Cut(bytes) => sent = bytes,
        Answer::IgnoreRange => (status, body) = (200, file.to_vec()),
        Answer::Corrupt => body[0] ^= 1,
        Answer::WebPage => (status, body) = (200, b"<html>".to_vec()),
        Answer::RedirectTo(host) => {
            (status, body, extra) = (302, Vec::new(), format!("location: {host}{path}\r\n"))
        }
    }
    let head =
        format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n{extra}\r\n", body.len());
    [head.as_bytes(), &body[..sent.min(body.len())]].concat()
}
