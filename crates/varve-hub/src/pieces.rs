//! A partial file, and a journal beside it that says how much of each piece is there.
//!
//! Bytes are written before the journal counts them, so the pair survives any end of the process. What a
//! loss of power tears is caught by the hash.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::files::if_found;

/// Bounds the journal of a file of any size.
const MAX_PIECES: u64 = 1 << 16;
const MAGIC: &[u8; 4] = b"VRDL";
/// The magic bytes, and the version as a u32.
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

fn is_other_version(journal: &[u8]) -> bool {
    journal.len() >= HEADER.len() && journal.starts_with(MAGIC) && !journal.starts_with(HEADER)
}

/// The bytes held of each piece. There are none if a file is absent or the journal is damaged.
fn read_journal(partial: &Path) -> io::Result<Vec<u64>> {
    let bytes = if_found(fs::read(journal_of(partial)))?.unwrap_or_default();
    if is_other_version(&bytes) {
        return Err(io::Error::other("another version of varve began this download"));
    }
    let counts = if partial.try_exists()? { bytes.strip_prefix(HEADER) } else { None };
    Ok(counts.unwrap_or_default().as_chunks().0.iter().map(|&count| u64::from_le_bytes(count)).collect())
}

/// Whether a partial file belongs to a version of varve whose journal this one cannot read.
pub(crate) fn is_of_other_version(partial: &Path) -> bool {
    fs::read(journal_of(partial)).is_ok_and(|journal| is_other_version(&journal))
}

/// The bytes that a partial file is known to hold.
pub(crate) fn held_in(partial: &Path) -> u64 {
    read_journal(partial).unwrap_or_default().into_iter().fold(0, u64::saturating_add)
}

/// Removes a partial file and its journal, as far as they exist.
pub(crate) fn discard(partial: &Path) {
    let _ = (fs::remove_file(journal_of(partial)), fs::remove_file(partial));
}

impl Pieces {
    /// Takes up an earlier download if its journal fits, and starts afresh if it is damaged. One that cannot be read
    /// is left alone.
    pub fn open(partial: &Path, size: u64, piece_bytes: u64) -> io::Result<Self> {
        let piece_bytes = piece_bytes.max(size.div_ceil(MAX_PIECES));
        let (count, mut held) = (size.div_ceil(piece_bytes) as usize, read_journal(partial)?);
        let fits = |(piece, &held): (usize, &u64)| held <= piece_bytes.min(size - piece as u64 * piece_bytes);
        if held.len() != count || !held.iter().enumerate().all(fits) {
            discard(partial);
            held = vec![0; count];
        }
        let open = |path: &Path| File::options().write(true).create(true).truncate(false).open(path);
        let (data, mut journal) = (open(partial)?, open(&journal_of(partial))?);
        // A partial file that was cut short has lost bytes that its journal counts.
        let length = data.metadata()?.len();
        let mut contents = HEADER.to_vec();
        for (piece, held) in held.iter_mut().enumerate() {
            *held = length.saturating_sub(piece as u64 * piece_bytes).min(*held);
            contents.extend(held.to_le_bytes());
        }
        journal.write_all(&contents)?;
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
    fn a_journal_that_cannot_be_read_costs_no_bytes() {
        let folder = tempfile::tempdir().unwrap();
        let partial = folder.path().join("a.part");
        let open = || Pieces::open(&partial, 10, 4);
        open().unwrap().append(1, b"abc").unwrap();
        let mut journal = fs::read(journal_of(&partial)).unwrap();
        journal[4] = 2;
        fs::write(journal_of(&partial), &journal).unwrap();
        assert!(open().is_err());
        assert_eq!(fs::read(journal_of(&partial)).unwrap(), journal);
        // Reading a folder fails as a bad disk would.
        fs::remove_file(journal_of(&partial)).unwrap();
        fs::create_dir(journal_of(&partial)).unwrap();
        assert!(open().is_err());
        assert_eq!(fs::read(&partial).unwrap(), b"\0\0\0\0abc");
    }

    #[test]
    fn bytes_that_the_partial_file_has_lost_are_missing_again() {
        let folder = tempfile::tempdir().unwrap();
        let partial = folder.path().join("a.part");
        let open = || Pieces::open(&partial, 10, 4).unwrap();
        open().append(1, b"abc").unwrap();
        assert_eq!(open().missing(1), 7..8);
        File::options().write(true).open(&partial).unwrap().set_len(5).unwrap();
        open().append(2, b"xy").unwrap();
        assert_eq!(open().missing(1), 5..8);
    }
}
