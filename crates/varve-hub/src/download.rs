//! Downloads one file: over several connections, under a temporary name, renamed once its hash is right.

use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use reqwest::StatusCode;
use reqwest::blocking::Response;

use crate::files::{move_file, sha256};
use crate::http::{Attempt, CONNECTION_ADVICE, Failure, header_text, transient};
use crate::partial_file::{self, PartialFile};
use crate::{Error, Hub, Progress, RemoteFile, Result};

const CONNECTIONS: usize = 6;
const BUFFER_BYTES: usize = 1 << 20;
const REPORT_EVERY: Duration = Duration::from_millis(100);

impl Hub {
    /// Makes `target` hold the file at `url`. The caller keeps other processes away from `partial`.
    pub(crate) fn download(
        &self,
        url: &str,
        file: &RemoteFile,
        partial: &Path,
        target: &Path,
        progress: Progress,
    ) -> Result<()> {
        loop {
            let chunks = PartialFile::open(partial, file.size, self.chunk_bytes)
                .map_err(Error::file("open", partial))?;
            let is_resumed = chunks.downloaded() > 0;
            let stop = AtomicBool::new(false);
            Transfer { hub: self, url, size: file.size, partial, chunks, stop }.run(progress)?;
            let Some(expected) = &file.sha256 else { break };
            let hash = sha256(partial, progress).map_err(Error::file("read", partial))?;
            if hash == *expected {
                break;
            }
            partial_file::discard(partial);
            if !is_resumed {
                return Err(Error::download(
                    url,
                    format!("its SHA-256 is {hash} instead of {expected}; {CONNECTION_ADVICE}"),
                ));
            }
            tracing::warn!("the part of {} from an earlier run is damaged; downloading all of it", file.name);
        }
        move_file(partial, target)?;
        partial_file::discard(partial);
        Ok(())
    }
}

/// The bytes of one URL on their way into one partial file.
struct Transfer<'a> {
    hub: &'a Hub,
    url: &'a str,
    size: u64,
    partial: &'a Path,
    chunks: PartialFile,
    /// Set when a connection has failed for good, or has found that the server ignores ranges.
    stop: AtomicBool,
}

impl Transfer<'_> {
    fn run(self, progress: Progress) -> Result<()> {
        let count = self.chunks.count();
        self.in_parallel(&Vec::from_iter((0..count).map(|chunk| chunk..chunk + 1)), progress)?;
        // The server ignores ranges, so one request has to fetch the whole file.
        if self.stop.swap(false, Ordering::Relaxed) {
            self.in_parallel(std::slice::from_ref(&(0..count)), progress)?;
        }
        self.chunks.sync().map_err(Error::file("write", self.partial))
    }

    /// Fetches each span of chunks with a request of its own. Taking them in order keeps the file's holes small.
    fn in_parallel(&self, spans: &[Range<usize>], progress: Progress) -> Result<()> {
        let next = AtomicUsize::new(0);
        let (errors, first_error) = mpsc::channel();
        thread::scope(|scope| {
            for (errors, next) in vec![(errors, &next); CONNECTIONS.min(spans.len())] {
                scope.spawn(move || {
                    while let Some(span) = spans.get(next.fetch_add(1, Ordering::Relaxed)) {
                        if let Err(error) =
                            self.hub.retry(self.url, || self.chunks.downloaded(), || self.fetch(span))
                        {
                            self.stop.store(true, Ordering::Relaxed);
                            return drop(errors.send(error));
                        }
                    }
                });
            }
            loop {
                progress("downloading", self.chunks.downloaded(), self.size);
                match first_error.recv_timeout(REPORT_EVERY) {
                    Ok(error) => return Err(error),
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                    Err(RecvTimeoutError::Timeout) => {}
                }
            }
        })
    }

    fn is_stopped(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    fn fetch(&self, span: &Range<usize>) -> Attempt<()> {
        let wanted: Vec<usize> =
            span.clone().filter(|&chunk| !self.chunks.missing(chunk).is_empty()).collect();
        let Some(&first) = wanted.first() else { return Ok(()) };
        if self.is_stopped() {
            return Ok(());
        }
        let (mut body, mut at) =
            self.request(self.chunks.missing(first).start..self.chunks.missing(span.end - 1).end)?;
        if body.status() == StatusCode::OK && span.len() < self.chunks.count() {
            self.stop.store(true, Ordering::Relaxed);
        }
        let mut buffer = vec![0; BUFFER_BYTES];
        for chunk in wanted {
            let missing = self.chunks.missing(chunk);
            while at < missing.end && !self.is_stopped() {
                let end = if at < missing.start { missing.start } else { missing.end };
                let room = (end - at).min(BUFFER_BYTES as u64) as usize;
                let count = body.read(&mut buffer[..room]).map_err(transient)?;
                if count == 0 {
                    return Err(transient(io::Error::other(format!(
                        "it ends after {at} of {} bytes",
                        self.size
                    ))));
                }
                if at >= missing.start {
                    self.chunks
                        .append(chunk, &buffer[..count])
                        .map_err(Error::file("write", self.partial))?;
                }
                at += count as u64;
            }
        }
        Ok(())
    }

    /// A response that covers `bytes`, and where in the file it starts.
    fn request(&self, bytes: Range<u64>) -> Attempt<(Response, u64)> {
        let range = format!("{}-{}", bytes.start, bytes.end - 1);
        let response = self.hub.get(self.url, Some(bytes.clone()))?;
        let refuse = |offer: String| {
            Failure::from(Error::download(
                self.url,
                format!("the server offers {offer}; {CONNECTION_ADVICE}"),
            ))
        };
        if response.status() == StatusCode::PARTIAL_CONTENT {
            let offered = header_text(&response, "content-range").unwrap_or("an unnamed range");
            if !offered.starts_with(&format!("bytes {}-", bytes.start))
                || !offered.ends_with(&format!("/{}", self.size))
            {
                return Err(refuse(format!("{offered} instead of bytes {range}/{}", self.size)));
            }
            return Ok((response, bytes.start));
        }
        match response.content_length() {
            Some(offered) if offered != self.size => {
                Err(refuse(format!("{offered} bytes instead of {}", self.size)))
            }
            _ => Ok((response, 0)),
        }
    }
}
