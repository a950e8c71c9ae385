//! Where each state and KV page is: on the devices, in RAM, in a file, or in several of these.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use varve_device::{StageSpec, Stored};

use super::file::{FileKind, ReadError};
use super::folder::Folder;
use crate::snapshot::{Snapshot, Transfer};

/// Names a piece or a checkpoint, also in the folder. Never 0.
pub type Id = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    State,
    Page,
}

/// Once no running sequence writes to a piece, nothing ever does again, so its copies stay valid.
pub struct Piece {
    kind: Kind,
    /// Checkpoints and sequences that list it.
    holders: u32,
    /// Running sequences, which need it on the devices.
    pins: u32,
    pub place: Option<Stored>,
    pub copy: Option<Arc<Snapshot>>,
    pub is_filed: bool,
    /// Whether it is a page that a running sequence may still write to.
    pub is_open: bool,
    /// When it was last unpinned.
    used: u64,
}

impl Piece {
    fn new(kind: Kind) -> Self {
        Piece { kind, holders: 0, pins: 0, place: None, copy: None, is_filed: false, is_open: false, used: 0 }
    }
}

pub struct Pieces {
    all: HashMap<Id, Piece>,
    /// Slots and pages. The lowest go first, so that memory which is committed on first use stays small.
    free: [BTreeSet<usize>; 2],
    /// For each kind, the bytes of each stage's part.
    sizes: [Vec<usize>; 2],
    /// Ordered, but not handed to the stages yet.
    pub transfers: Vec<Transfer>,
    pub folder: Option<Folder>,
    pub pinned_pages: usize,
    pub ram_bytes: u64,
    last_id: Id,
    clock: u64,
}

impl std::ops::Index<Id> for Pieces {
    type Output = Piece;

    fn index(&self, id: Id) -> &Piece {
        &self.all[&id]
    }
}

impl Pieces {
    pub fn new(spec: &StageSpec, sizes: [Vec<usize>; 2]) -> Self {
        Pieces {
            all: HashMap::new(),
            free: [spec.sequences, spec.pages].map(|count| (0..count).collect()),
            sizes,
            transfers: Vec::new(),
            last_id: 0,
            folder: None,
            pinned_pages: 0,
            ram_bytes: 0,
            clock: 0,
        }
    }

    /// Must come before the first piece is added, since ids go on from those in the folder.
    pub fn set_folder(&mut self, folder: Folder) {
        self.last_id = folder.last_id();
        self.folder = Some(folder);
    }

    pub fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    pub fn bytes(&self, kind: Kind) -> u64 {
        self.sizes[kind as usize].iter().sum::<usize>() as u64
    }

    pub fn bytes_of(&self, id: Id) -> u64 {
        self.bytes(self[id].kind)
    }

    pub fn has_free_slot(&self) -> bool {
        !self.free[Kind::State as usize].is_empty()
    }

    pub fn is_pinned(&self, id: Id) -> bool {
        self[id].pins > 0
    }

    /// The slot or page of a pinned piece.
    pub fn number(&self, id: Id) -> usize {
        self[id].place.expect("a pinned piece is on the devices").number()
    }

    pub fn get_mut(&mut self, id: Id) -> &mut Piece {
        self.all.get_mut(&id).expect("a piece lives while it is held")
    }

    /// Holds a piece, which is only in the folder if it is not known yet.
    pub fn hold_filed(&mut self, id: Id, kind: Kind) {
        let piece = self.all.entry(id).or_insert(Piece::new(kind));
        piece.holders += 1;
        if !std::mem::replace(&mut piece.is_filed, true) {
            self.folder.iter_mut().for_each(|folder| folder.retain_piece(id));
        }
    }

    /// Notes that a piece's file has been written.
    pub fn set_filed(&mut self, id: Id) {
        let bytes = self.bytes_of(id);
        self.get_mut(id).is_filed = true;
        if let Some(folder) = &mut self.folder {
            folder.add(folder.name(FileKind::Piece, id), bytes, std::iter::empty());
            folder.retain_piece(id);
        }
    }

    /// Deletes a checkpoint's index, if the folder has it.
    pub fn delete_index(&mut self, checkpoint: Id) {
        if let Some(folder) = &mut self.folder {
            folder.delete(folder.name(FileKind::Index, checkpoint));
        }
    }

    /// A new piece with one holder. It is nowhere unless it has a `copy`.
    pub fn add(&mut self, kind: Kind, copy: Option<Arc<Snapshot>>) -> Id {
        let id = self.new_id();
        self.all.insert(id, Piece { holders: 1, ..Piece::new(kind) });
        self.set_copy(id, copy);
        id
    }

    pub fn hold(&mut self, id: Id) {
        self.get_mut(id).holders += 1;
    }

    pub fn release(&mut self, id: Id) {
        self.get_mut(id).holders -= 1;
        if self[id].holders > 0 {
            return;
        }
        self.set_copy(id, None);
        let Some(Piece { kind, place, is_filed, .. }) = self.all.remove(&id) else { return };
        self.free[kind as usize].extend(place.map(Stored::number));
        if let Some(folder) = self.folder.as_mut().filter(|_| is_filed) {
            folder.release_piece(id);
        }
    }

    pub fn set_copy(&mut self, id: Id, copy: Option<Arc<Snapshot>>) {
        let (bytes, added) = (self.bytes_of(id), u64::from(copy.is_some()));
        let removed = u64::from(std::mem::replace(&mut self.get_mut(id).copy, copy).is_some());
        self.ram_bytes = self.ram_bytes + added * bytes - removed * bytes;
    }

    /// Orders a copy of what is on the devices.
    pub fn save(&mut self, stored: Stored) -> Arc<Snapshot> {
        let snapshot = Snapshot::empty(self.sizes[0].len());
        self.transfers.push(Transfer::Save(stored, Arc::clone(&snapshot)));
        snapshot
    }

    /// The contents of a piece, unless it is only in the folder.
    pub fn snapshot(&mut self, id: Id) -> Option<Arc<Snapshot>> {
        self[id].copy.clone().or_else(|| Some(self.save(self[id].place?)))
    }

    /// Reads a piece into RAM if it is only in the folder.
    pub fn fetch(&mut self, id: Id) -> Result<(), ReadError> {
        let piece = &self[id];
        if let Some(folder) = self.folder.as_ref().filter(|_| piece.place.is_none() && piece.copy.is_none()) {
            let parts = folder.read_piece(id, &self.sizes[piece.kind as usize])?;
            self.set_copy(id, Some(Snapshot::of(parts)));
        }
        Ok(())
    }

    /// Keeps a piece that is on the devices there, or else the place that it gets next.
    pub fn pin(&mut self, id: Id) {
        self.pinned_pages += usize::from(self[id].kind == Kind::Page && self[id].pins == 0);
        self.get_mut(id).pins += 1;
    }

    pub fn unpin(&mut self, id: Id) {
        self.clock += 1;
        let now = self.clock;
        let piece = self.get_mut(id);
        (piece.pins, piece.used) = (piece.pins - 1, now);
        self.pinned_pages -= usize::from(self[id].kind == Kind::Page && self[id].pins == 0);
    }

    /// Gives pinned pieces of one kind a place, and restores those that have a copy. A state has `tokens` tokens.
    /// No more pieces may be pinned than there are places.
    pub fn place(&mut self, kind: Kind, ids: &[Id], tokens: usize) {
        let absent: Vec<Id> = ids.iter().copied().filter(|&id| self[id].place.is_none()).collect();
        self.park(kind, absent.len().saturating_sub(self.free[kind as usize].len()));
        for id in absent {
            let number = self.free[kind as usize].pop_first().expect("unpinned pieces have made room");
            let place = match kind {
                Kind::State => Stored::State { slot: number, tokens },
                Kind::Page => Stored::Page(number as u32),
            };
            self.get_mut(id).place = Some(place);
            self.transfers.extend(self[id].copy.clone().map(|copy| Transfer::Restore(place, copy)));
        }
    }

    /// Moves the `count` pieces that have gone unused longest off the devices.
    fn park(&mut self, kind: Kind, count: usize) {
        if count == 0 {
            return;
        }
        let idle = self.oldest_first(|piece| piece.kind == kind && piece.pins == 0 && piece.place.is_some());
        for id in idle.into_iter().take(count) {
            if !self[id].is_filed {
                let copy = self.snapshot(id);
                self.set_copy(id, copy);
            }
            let place = self.get_mut(id).place.take();
            self.free[kind as usize].extend(place.map(Stored::number));
        }
    }

    /// Frees copies of pieces that are also elsewhere, until at most `budget` bytes are left.
    pub fn drop_spare_copies(&mut self, budget: u64) {
        if self.ram_bytes <= budget {
            return;
        }
        for id in self.oldest_first(|piece| piece.copy.is_some() && (piece.is_filed || piece.place.is_some()))
        {
            if self.ram_bytes > budget {
                self.set_copy(id, None);
            }
        }
    }

    /// Leaves pieces that have a file nowhere else, unless a running sequence has them.
    pub fn forget_all_but_files(&mut self) {
        for id in self.oldest_first(|piece| piece.is_filed && piece.pins == 0) {
            self.set_copy(id, None);
            let piece = self.get_mut(id);
            let (kind, place) = (piece.kind, piece.place.take());
            self.free[kind as usize].extend(place.map(Stored::number));
        }
    }

    fn oldest_first(&self, is_wanted: impl Fn(&Piece) -> bool) -> Vec<Id> {
        let mut ids: Vec<Id> =
            self.all.iter().filter(|(_, piece)| is_wanted(piece)).map(|(&id, _)| id).collect();
        ids.sort_by_cached_key(|&id| (self[id].used, id));
        ids
    }
}
