//! Work for idle moments: copying checkpoints to RAM, so that making room costs nothing later, and to the folder.

use std::collections::HashMap;

use varve_device::PAGE_TOKENS;

use super::folder::FileKind;
use super::pieces::{Id, Kind};
use super::{Cache, Checkpoint, Holding};
use crate::Result;
use crate::snapshot::Transfer;

/// Stands for the unread token of a checkpoint that has none.
const NO_TOKEN: u32 = u32::MAX;

impl Checkpoint {
    /// Little-endian: the count of tokens and the unread token as u32, the tokens as u32, then as u64 the
    /// state (0 for none) and the pages.
    fn encode(&self) -> Vec<u8> {
        let words = [self.tokens.len() as u32, self.unread.unwrap_or(NO_TOKEN)];
        let words = words.iter().chain(&self.tokens).flat_map(|word| word.to_le_bytes());
        let state = [self.holding.state.unwrap_or(0)];
        words.chain(state.iter().chain(&self.holding.pages).flat_map(|id| id.to_le_bytes())).collect()
    }

    fn decode(id: Id, bytes: &[u8]) -> Option<Self> {
        let (count, rest) = bytes.split_first_chunk()?;
        let (unread, rest) = rest.split_first_chunk()?;
        let count = u32::from_le_bytes(*count) as usize;
        let (tokens, ids) = rest.split_at_checked(4 * count)?;
        let mut ids = ids.as_chunks().0.iter().map(|&id| Id::from_le_bytes(id));
        let holding = Holding { state: Some(ids.next()?).filter(|&id| id != 0), pages: ids.collect() };
        (count > 0 && holding.pages.len() == count.div_ceil(PAGE_TOKENS)).then(|| Checkpoint {
            id,
            tokens: tokens.as_chunks().0.iter().map(|&token| u32::from_le_bytes(token)).collect(),
            unread: Some(u32::from_le_bytes(*unread)).filter(|&token| token != NO_TOKEN),
            secured: holding.ids().count() + 1,
            holding,
            ..Checkpoint::default()
        })
    }
}

impl Cache {
    /// Takes in the folder's checkpoints. Their pieces are read when a request needs them.
    pub(super) fn read_folder(&mut self) {
        let Some(folder) = &self.pieces.folder else { return };
        let (indices, files) = (folder.ids(FileKind::Index), folder.ids(FileKind::Piece));
        let read = |&id: &Id| Checkpoint::decode(id, &folder.read_whole(FileKind::Index, id)?);
        let mut found: Vec<_> = indices.iter().filter_map(read).collect();
        // A piece is one page of the sequence, or else the state, for every checkpoint that lists it.
        let mut roles = HashMap::new();
        found.retain(|Checkpoint { holding, .. }| {
            let pages = holding.pages.iter().zip((0..).map(Some));
            let mut listed = pages.chain(holding.state.iter().zip([None]));
            let is_whole = listed.all(|(&id, role)| {
                files.binary_search(&id).is_ok() && *roles.entry(id).or_insert(role) == role
            });
            if !is_whole {
                tracing::warn!("a saved conversation lacks some of its files and is ignored");
            }
            is_whole && holding.state.is_some() == self.has_state()
        });
        // All hold their pieces first, since a checkpoint that is dropped deletes those that only it holds.
        for Checkpoint { holding, .. } in &found {
            holding.pages.iter().for_each(|&id| self.pieces.hold_filed(id, Kind::Page));
            holding.state.into_iter().for_each(|id| self.pieces.hold_filed(id, Kind::State));
        }
        for checkpoint in found {
            self.clock += 1;
            self.insert(checkpoint);
        }
        let is_kept = |id: &Id| self.checkpoints.iter().any(|checkpoint| checkpoint.id == *id);
        let stray_indices = indices.into_iter().filter(|id| !is_kept(id)).map(|id| (FileKind::Index, id));
        let stray_files =
            files.into_iter().filter(|&id| !self.pieces.contains(id)).map(|id| (FileKind::Piece, id));
        for (kind, id) in stray_indices.chain(stray_files).collect::<Vec<_>>() {
            self.pieces.folder.iter_mut().for_each(|folder| folder.remove(kind, id));
        }
        self.make_disk_room(0, 0);
    }

    pub fn has_folder(&self) -> bool {
        self.pieces.folder.is_some()
    }

    /// Deals with one piece of the newest checkpoint that is not secured yet; false if there is none. No sequence
    /// may be running. `run` carries out transfers.
    pub fn secure_next(&mut self, run: impl FnOnce(Vec<Transfer>) -> Result<()>) -> Result<bool> {
        let least_gain = self.least_gain();
        let is_open = |checkpoint: &&mut Checkpoint| {
            checkpoint.gain >= least_gain && checkpoint.secured <= checkpoint.holding.ids().count()
        };
        let Some(checkpoint) = self.checkpoints.iter_mut().rfind(is_open) else { return Ok(false) };
        let (id, next) = (checkpoint.id, checkpoint.holding.ids().nth(checkpoint.secured));
        checkpoint.secured += 1;
        let pages = checkpoint.holding.pages.len() as u64;
        let bytes = pages * self.pieces.bytes(Kind::Page) + self.pieces.bytes(Kind::State);
        let is_for_folder = self.pieces.folder.as_ref().is_some_and(|folder| folder.could_hold(bytes));
        let Some(piece) = next else {
            if is_for_folder && checkpoint.holding.ids().all(|id| self.pieces[id].is_filed) {
                let index = checkpoint.encode();
                self.write(id, FileKind::Index, id, &[&index]);
            }
            return Ok(true);
        };

        let fits = self.pieces.ram_bytes + self.pieces.bytes_of(piece) <= self.ram_budget;
        if !self.pieces[piece].is_filed
            && (fits || is_for_folder)
            && let Some(snapshot) = self.pieces.snapshot(piece)
        {
            run(self.take_transfers())?;
            if let Some(parts) = snapshot.parts().filter(|_| is_for_folder) {
                self.pieces.get_mut(piece).is_filed = self.write(id, FileKind::Piece, piece, &parts);
            }
            if fits {
                self.pieces.set_copy(piece, Some(snapshot));
            }
        }
        Ok(true)
    }

    fn write(&mut self, checkpoint: Id, kind: FileKind, id: Id, parts: &[&[u8]]) -> bool {
        self.make_disk_room(parts.iter().map(|part| part.len() as u64).sum(), checkpoint)
            && self.pieces.folder.as_mut().is_some_and(|folder| folder.write(kind, id, parts))
    }

    /// Makes room for a file of `bytes`, at the cost of any checkpoint but `spared`.
    fn make_disk_room(&mut self, bytes: u64, spared: Id) -> bool {
        while !self.pieces.folder.as_mut().is_some_and(|folder| folder.make_room(bytes)) {
            let removed = self.remove_least_useful(|pieces, checkpoint| {
                checkpoint.id != spared && checkpoint.holding.ids().any(|id| pieces[id].is_filed)
            });
            if !removed {
                return false;
            }
        }
        true
    }
}
