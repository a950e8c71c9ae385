//! Reads the header of a model on the hub, and none of its weights.

use std::cell::RefCell;
use std::io::{self, Read};
use std::path::PathBuf;

use reqwest::StatusCode;
use varve_gguf::{Bytes, Gguf};

use crate::http::{Attempt, CONNECTION_ADVICE, header_text, transient};
use crate::{Entry, Error, HeaderCheck, Hub, Name, RemoteFile, Result, import};

/// The first request's size. Each further one makes what is known four times as long.
const FIRST_BYTES: u64 = 256 << 10;
/// Ten times the largest known header.
const MAX_BYTES: u64 = 256 << 20;

impl Hub {
    /// A named model's [outline](Bytes::outline), from range requests for the start of each shard.
    pub fn outline(&self, name: &Name) -> Result<Gguf> {
        let entry = match name {
            Name::Listed(entry) => (*entry).clone(),
            Name::Repository { repository, quant } => {
                self.look_up(name.to_string(), repository, quant.as_deref())?
            }
        };
        let refuse = |cause: String| Error::Header { model: entry.name.clone(), cause };
        if entry.is_checkpoint() {
            return Err(refuse("it is no GGUF yet; `varve pull` converts it".into()));
        }
        Gguf::from_shards(self.headers(&entry)?).map_err(|error| refuse(error.to_string()))
    }

    /// Refuses a model whose headers show an architecture or a format that cannot run, or a file that is cut short.
    pub(crate) fn check_headers(&self, entry: &Entry, check: HeaderCheck) -> Result<()> {
        let refuse = |cause: String| Error::Unsupported { model: entry.name.clone(), cause };
        if !entry.is_checkpoint() {
            let gguf = Gguf::from_shards(self.headers(entry)?).map_err(|error| refuse(error.to_string()))?;
            return check(&gguf).map_err(refuse);
        }
        for file in entry.files.iter().filter(|file| file.name.ends_with(".safetensors")) {
            let start = self.read_start(entry, file, import::holds_tensor_table)?;
            import::check_tensor_table(&start, file.size)
                .map_err(|cause| refuse(format!("{}: {cause}", file.name)))?;
        }
        Ok(())
    }

    fn headers(&self, entry: &Entry) -> Result<Vec<(PathBuf, Bytes)>> {
        let header = |file: &RemoteFile| {
            // With no limit to its length, only a header that needs more bytes counts as cut short.
            let is_enough = |start: &[u8]| !Gguf::is_cut_short(&Bytes::outline(start.to_vec(), usize::MAX));
            let start = self.read_start(entry, file, is_enough)?;
            Ok((PathBuf::from(&file.name), Bytes::outline(start, file.size as usize)))
        };
        entry.files.iter().map(header).collect()
    }

    /// Reads more and more of a file's start, until that `is_enough`.
    fn read_start(
        &self,
        entry: &Entry,
        file: &RemoteFile,
        is_enough: impl Fn(&[u8]) -> bool,
    ) -> Result<Vec<u8>> {
        let url = self.file_url(entry, &file.name);
        let limit = file.size.min(MAX_BYTES);
        let start = RefCell::new(Vec::new());
        let known = || start.borrow().len() as u64;
        while known() < limit && (known() == 0 || !is_enough(&start.borrow())) {
            let end = FIRST_BYTES.max(4 * known()).min(limit);
            self.retry(&url, known, || self.extend_to(&url, &mut start.borrow_mut(), end))?;
        }
        Ok(start.into_inner())
    }

    /// Makes `start` hold the file's first `end` bytes. What arrives before a failure is kept.
    fn extend_to(&self, url: &str, start: &mut Vec<u8>, end: u64) -> Attempt<()> {
        let known = start.len() as u64;
        let mut response = self.get(url, Some(known..end))?;
        // A server that ignores the range starts at 0, and is hung up on.
        let first = if response.status() == StatusCode::PARTIAL_CONTENT { known } else { 0 };
        let offered = header_text(&response, "content-range").unwrap_or("bytes 0-");
        if !offered.starts_with(&format!("bytes {first}-")) {
            return Err(
                Error::download(url, format!("the server offers {offered}; {CONNECTION_ADVICE}")).into()
            );
        }
        io::copy(&mut response.by_ref().take(known - first), &mut io::sink()).map_err(transient)?;
        response.take(end - known).read_to_end(start).map_err(transient)?;
        if (start.len() as u64) < end {
            return Err(transient(io::Error::other(format!("it ends after {} bytes", start.len()))));
        }
        Ok(())
    }
}
