//! Reads the header of a model on the hub, and none of its weights.

use std::io::Read;
use std::path::PathBuf;

use reqwest::redirect::Policy;
use reqwest::{StatusCode, header};
use varve_gguf::{Bytes, Gguf};

use crate::hub::{Attempt, CHECK_ROUTE, client, passing, text_of};
use crate::{Entry, Error, Hub, Name, RemoteFile, Result};

/// The first request's size. Each further one makes what is known four times as long.
const FIRST_BYTES: u64 = 256 << 10;
/// Ten times the largest known header.
const MOST_BYTES: u64 = 256 << 20;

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
        let shards =
            entry.files.iter().map(|file| Ok((PathBuf::from(&file.name), self.header(&entry, file)?)));
        Gguf::from_shards(shards.collect::<Result<_>>()?).map_err(|error| refuse(error.to_string()))
    }

    fn header(&self, entry: &Entry, file: &RemoteFile) -> Result<Bytes> {
        let url = self.file_url(entry, &file.name);
        let (client, most, mut start) =
            (client(&url, Policy::default())?, file.size.min(MOST_BYTES), Vec::new());
        loop {
            let known = start.len() as u64;
            let outline = Bytes::outline(start.clone(), file.size as usize);
            if known == most || known > 0 && !Gguf::is_cut_short(&outline) {
                return Ok(outline);
            }
            let end = FIRST_BYTES.max(4 * known).min(most);
            let fetch = || -> Attempt<Vec<u8>> {
                let request = client.get(&url).header(header::RANGE, format!("bytes={known}-{}", end - 1));
                let response = self.send(&url, request)?;
                // A server that ignores the range starts at 0, and is hung up on.
                let first = if response.status() == StatusCode::PARTIAL_CONTENT { known } else { 0 };
                let offered = text_of(&response, "content-range").unwrap_or("bytes 0-");
                if !offered.starts_with(&format!("bytes {first}-")) {
                    return Err(
                        Error::download(&url, format!("the server offers {offered}; {CHECK_ROUTE}")).into()
                    );
                }
                let mut body = vec![0; (end - first) as usize];
                response.take(end - first).read_exact(&mut body).map_err(passing)?;
                Ok(body.split_off((known - first) as usize))
            };
            start.extend(self.retry(&url, || 0, fetch)?);
        }
    }
}
