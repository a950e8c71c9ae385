//! A partial file, and a journal beside it that says how much of each piece is there.
//!
//! Bytes are written before the journal counts them, so the pair survives any end of the process. What a
//! loss of power tears is caught by the hash.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Bounds the journal of a file of any size.
const MOST_PIECES: u64 = 1 << 16;
/// Ends with the version as a u32. A journal that starts otherwise counts as absent.
const HEADER: &[u8; 8] = b"VRDL\x01\0\0\0";

pub(crate) struct Pieces {
    size: u64,
    piece_bytes: u64,
    state: Mutex<State>,
}

struct State {
    data: File,
    /// The header, and one little-endian u64 for each piece.
    journal: File,
    /// The bytes at the start of each piece.
    held: Vec<u64>,
}

fn journal_of(partial: &Path) -> PathBuf {
    partial.with_added_extension("pieces")
}

fn read_journal(partial: &Path) -> Vec<u64> {
    let bytes = if partial.exists() { fs::read(journal_of(partial)).unwrap_or_default() } else { Vec::new() };
    let counts = bytes.strip_prefix(HEADER).unwrap_or_default();
    counts.as_chunks().0.iter().map(|&count| u64::from_le_bytes(count)).collect()
}

/// The bytes that a partial file holds.
pub(crate) fn held_in(partial: &Path) -> u64 {
    read_journal(partial).into_iter().fold(0, u64::saturating_add)
}

/// Removes a partial file and its journal, as far as they exist.
pub(crate) fn discard(partial: &Path) {
    let _ = (fs::remove_file(journal_of(partial)), fs::remove_file(partial));
}

impl Pieces {
    /// Takes up an earlier download if its journal fits, and starts afresh otherwise.
    pub fn open(partial: &Path, size: u64, piece_bytes: u64) -> io::Result<Self> {
        let piece_bytes = piece_bytes.max(size.div_ceil(MOST_PIECES));
        let (count, mut held) = (size.div_ceil(piece_bytes) as usize, read_journal(partial));
        let fits = |(piece, &held): (usize, &u64)| held <= piece_bytes.min(size - piece as u64 * piece_bytes);
        if held.len() != count || !held.iter().enumerate().all(fits) {
            discard(partial);
            held = vec![0; count];
        }
        let open = |path: &Path| File::options().write(true).create(true).truncate(false).open(path);
        let (data, mut journal) = (open(partial)?, open(&journal_of(partial))?);
        journal.write_all(HEADER)?;
        journal.set_len((HEADER.len() + 8 * count) as u64)?;
        Ok(Pieces { size, piece_bytes, state: Mutex::new(State { data, journal, held }) })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn count(&self) -> usize {
        self.state().held.len()
    }

    pub fn held(&self) -> u64 {
        self.state().held.iter().sum()
    }

    /// The bytes of the file that a piece still lacks.
    pub fn missing(&self, piece: usize) -> Range<u64> {
        let start = piece as u64 * self.piece_bytes;
        start + self.state().held[piece]..self.size.min(start + self.piece_bytes)
    }

    pub fn append(&self, piece: usize, bytes: &[u8]) -> io::Result<()> {
        let State { data, journal, held } = &mut *self.state();
        data.seek(SeekFrom::Start(piece as u64 * self.piece_bytes + held[piece]))?;
        data.write_all(bytes)?;
        held[piece] += bytes.len() as u64;
        journal.seek(SeekFrom::Start((HEADER.len() + 8 * piece) as u64))?;
        journal.write_all(&held[piece].to_le_bytes())
    }

    pub fn sync(&self) -> io::Result<()> {
        self.state().data.sync_all()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_journal_of_another_version_starts_the_download_afresh() {
        let folder = tempfile::tempdir().unwrap();
        let partial = folder.path().join("a.part");
        let open = || Pieces::open(&partial, 10, 4).unwrap();
        open().append(1, b"abc").unwrap();
        assert_eq!(open().missing(1), 7..8);
        let mut journal = fs::read(journal_of(&partial)).unwrap();
        journal[4] = 2;
        fs::write(journal_of(&partial), journal).unwrap();
        assert_eq!(open().held(), 0);
    }
}
