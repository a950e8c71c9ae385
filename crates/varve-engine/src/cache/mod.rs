//! The prefix cache: points in earlier sequences from which a request can go on.
//!
//! A checkpoint lists its tokens, its KV pages and a recurrent state. Sequences and checkpoints share the
//! full pages of the prefix that one took from the other. A model with no recurrent state can go on from any
//! length of a checkpoint; any other only from its end.

mod file;
mod folder;
mod identity;
mod index;
mod loading;
mod lock;
mod marks;
mod pieces;
mod salt;
mod saving;
mod settings;
mod tenancy;
mod writer;

use std::collections::HashSet;

use varve_device::{PAGE_TOKENS, StageSpec};

use crate::CacheStatus;
use crate::snapshot::Transfer;
use file::FileKind;
use folder::Folder;
pub use lock::LockedFolder;
pub use marks::Marks;
use pieces::{Id, Kind, Pieces};
pub use salt::CacheSalt;
pub use saving::SaveStatus;
use saving::{SaveState, Saver};
pub use tenancy::{Origin, Tenancy};

const MAX_CHECKPOINTS: usize = 64;
/// A conversation is so much likelier to go on from its last checkpoint than from an earlier one.
const LAST_CHECKPOINT_WEIGHT: usize = 4;
/// A state is worth a copy once the keys and values since the last one are this many times smaller than it.
const STATE_TO_KV: u64 = 64;

/// The pieces of a sequence at some length, each with a hold.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Holding {
    pages: Vec<Id>,
    state: Option<Id>,
}

impl Holding {
    fn ids(&self) -> impl Iterator<Item = Id> {
        self.pages.iter().copied().chain(self.state)
    }
}

#[derive(Debug, Default, PartialEq)]
struct Checkpoint {
    id: Id,
    /// Only requests with this salt may use it.
    salt: CacheSalt,
    tokens: Vec<u32>,
    /// If it is the end of an answer, the last token, which was sampled but not read.
    unread: Option<u32>,
    holding: Holding,
    /// The longest checkpoint that it starts with.
    parent: Option<Id>,
    /// Tokens that would have to be read again without it.
    gain: usize,
    /// The same when it was last used, before it took over the gain of earlier ones.
    proven_gain: usize,
    /// The last request that went through it.
    used: u64,
    /// The same as an id, which can be compared with the ids of files that other runs wrote.
    last_use: Id,
    /// How many of its pieces [`Cache::copy_next_to_ram`] has dealt with.
    copied: usize,
    save_state: SaveState,
    /// Checkpoints that it has made useless. Their indexes stay in the folder until its own is there.
    replaced: Vec<Id>,
}

impl Checkpoint {
    /// The next prompt often spells an answer differently, so its end must not stand in for its prompt's.
    fn is_doubtful(&self) -> bool {
        self.unread.is_some() && self.holding.state.is_some()
    }

    /// How many of a request's `tokens` need no prefill if it starts from this checkpoint.
    fn usable_for(&self, salt: CacheSalt, tokens: &[u32]) -> usize {
        match self.holding.state {
            _ if salt != self.salt => 0,
            Some(_) if tokens.starts_with(&self.tokens) => self.tokens.len(),
            Some(_) => 0,
            None => self.tokens.iter().zip(tokens).take_while(|(own, other)| own == other).count(),
        }
    }
}

pub struct Cache {
    pieces: Pieces,
    /// Present if there is a folder.
    saver: Option<Saver>,
    checkpoints: Vec<Checkpoint>,
    pages: usize,
    ram_budget: u64,
    /// Counts requests.
    clock: u64,
}

impl Cache {
    /// A cache with no folder. `sizes` are the bytes of a state, and of a page, on each stage.
    fn new(spec: &StageSpec, sizes: [Vec<usize>; 2], ram_budget: u64) -> Self {
        let pieces = Pieces::new(spec, sizes);
        Cache { pieces, saver: None, checkpoints: Vec::new(), pages: spec.pages, ram_budget, clock: 0 }
    }

    /// What the stages must do before the next step.
    pub fn take_transfers(&mut self) -> Vec<Transfer> {
        std::mem::take(&mut self.pieces.transfers)
    }

    pub fn pages_in_use(&self) -> usize {
        self.pieces.pinned_pages
    }

    fn has_state(&self) -> bool {
        self.pieces.bytes(Kind::State) > 0
    }

    /// The fewest tokens that make a checkpoint worth its state.
    fn least_gain(&self) -> usize {
        let token_bytes = (self.pieces.bytes(Kind::Page) / PAGE_TOKENS as u64).max(1);
        (self.pieces.bytes(Kind::State) / token_bytes / STATE_TO_KV).clamp(1, 256) as usize
    }

    /// Where a prompt of `given` tokens, read from `start` on, leaves checkpoints.
    pub fn marks(&self, hints: &[usize], start: usize, given: usize) -> Marks {
        match self.pieces.bytes(Kind::State) {
            0 => Marks::at_end(start, given),
            bytes if bytes > self.ram_budget => Marks::default(),
            _ => Marks::new(hints, start, given, self.least_gain()),
        }
    }

    /// Adds a checkpoint in place of those that it makes useless.
    fn insert(&mut self, mut new: Checkpoint) {
        let (mut longest, mut superseded) = (0, Vec::new());
        for old in &self.checkpoints {
            let (usable, length) = (old.usable_for(new.salt, &new.tokens), old.tokens.len());
            if usable == length && (usable == new.tokens.len() || !self.has_state()) {
                superseded.push(old.id);
            } else if usable > longest {
                (longest, new.parent) = (usable, Some(old.id).filter(|_| usable == length));
            }
        }
        (new.gain, new.used) = (new.tokens.len() - longest, self.clock);
        new.proven_gain = new.gain;
        new.last_use = new.id;
        for child in &mut self.checkpoints {
            if child.parent.is_some_and(|parent| superseded.contains(&parent)) {
                child.parent = Some(new.id);
            }
        }
        let (id, save_state) = (new.id, new.save_state);
        self.checkpoints.push(new);
        let mut replaced = Vec::new();
        for old in superseded {
            replaced.extend(self.forget(old));
        }
        if let Some(new) = self.checkpoints.last_mut() {
            new.replaced = replaced;
        }
        self.set_save_state(id, save_state);
        self.trim();
    }

    /// Removes a checkpoint from the cache and from the folder.
    fn remove(&mut self, id: Id) {
        self.forget(id);
        self.pieces.delete_index(id);
    }

    /// Removes a checkpoint from the cache alone. Returns the indexes that stay in the folder on its account.
    fn forget(&mut self, id: Id) -> Vec<Id> {
        let Some(index) = self.checkpoints.iter().position(|checkpoint| checkpoint.id == id) else {
            return Vec::new();
        };
        let Checkpoint { parent, gain, holding, mut replaced, .. } = self.checkpoints.remove(index);
        for child in self.checkpoints.iter_mut().filter(|child| child.parent == Some(id)) {
            child.parent = parent;
            child.gain += gain;
        }
        self.release(holding);
        if self.pieces.folder.as_ref().is_some_and(|folder| folder.contains(FileKind::Index, id)) {
            replaced.push(id);
        }
        replaced
    }

    pub fn release(&mut self, holding: Holding) {
        holding.ids().for_each(|id| self.pieces.release(id));
    }

    fn checkpoints_with(&self, is_wanted: impl Fn(Id) -> bool) -> Vec<Id> {
        let found = self.checkpoints.iter().filter(|checkpoint| checkpoint.holding.ids().any(&is_wanted));
        found.map(|checkpoint| checkpoint.id).collect()
    }

    /// Forgets all but what is safe in the folder, after a step that may have done only part of its work.
    pub fn forget_unfiled(&mut self) {
        for id in self.checkpoints_with(|piece| !self.pieces[piece].is_filed) {
            self.remove(id);
        }
        self.pieces.forget_all_but_files();
    }

    /// Removes the checkpoint with the least gain for its age, among those that `counts`. Within a conversation
    /// that thins them evenly, and many short requests cannot push out a long conversation.
    fn remove_least_useful(&mut self, counts: impl Fn(&Pieces, &Checkpoint) -> bool) -> bool {
        let firm = self.checkpoints.iter().filter(|checkpoint| !checkpoint.is_doubtful());
        let passed: HashSet<_> = firm.filter_map(|checkpoint| checkpoint.parent).collect();
        let worth = |checkpoint: &Checkpoint| {
            let gain = if checkpoint.is_doubtful() { checkpoint.proven_gain } else { checkpoint.gain };
            let weight = if passed.contains(&checkpoint.id) { 1 } else { LAST_CHECKPOINT_WEIGHT };
            (weight * gain) as f64 / (1 + self.clock - checkpoint.used) as f64
        };
        let mut ranked: Vec<_> = self.checkpoints.iter().collect();
        ranked.sort_by(|a, b| worth(a).total_cmp(&worth(b)));
        let least = ranked.into_iter().find(|checkpoint| counts(&self.pieces, checkpoint));
        least.map(|checkpoint| checkpoint.id).inspect(|&id| self.remove(id)).is_some()
    }

    fn trim(&mut self) {
        while self.checkpoints.len() > MAX_CHECKPOINTS && self.remove_least_useful(|_, _| true) {}
        self.pieces.drop_spare_copies(self.ram_budget);
        let takes_ram = |pieces: &Pieces, checkpoint: &Checkpoint| {
            checkpoint.holding.ids().any(|id| pieces[id].copy.is_some())
        };
        while self.pieces.ram_bytes > self.ram_budget && self.remove_least_useful(takes_ram) {}
    }

    /// Counts a request as a use of a checkpoint and of those before it.
    fn touch(&mut self, id: Id) {
        let now = self.pieces.new_id();
        let mut next = Some(id);
        while let Some(checkpoint) =
            self.checkpoints.iter_mut().find(|checkpoint| Some(checkpoint.id) == next)
        {
            (checkpoint.used, next) = (self.clock, checkpoint.parent);
            checkpoint.proven_gain = checkpoint.gain;
            checkpoint.last_use = now;
        }
    }

    /// Copies one more piece of the newest checkpoints to RAM, so that evicting it from the devices costs nothing
    /// later. Returns false if none is left. No sequence may be running, and the caller runs the transfers.
    pub fn copy_next_to_ram(&mut self) -> bool {
        let least_gain = self.least_gain();
        let has_more = |checkpoint: &&mut Checkpoint| {
            checkpoint.gain >= least_gain && checkpoint.copied < checkpoint.holding.ids().count()
        };
        let Some(checkpoint) = self.checkpoints.iter_mut().rfind(has_more) else { return false };
        let piece = checkpoint.holding.ids().nth(checkpoint.copied).expect("it has more pieces");
        checkpoint.copied += 1;
        let fits = self.pieces.ram_bytes + self.pieces.bytes_of(piece) <= self.ram_budget;
        if fits && !self.pieces[piece].is_filed {
            let snapshot = self.pieces.snapshot(piece);
            self.pieces.set_copy(piece, snapshot);
        }
        true
    }

    pub fn status(&self) -> CacheStatus {
        let parents: HashSet<_> =
            self.checkpoints.iter().filter_map(|checkpoint| checkpoint.parent).collect();
        CacheStatus {
            conversations: self.checkpoints.len() - parents.len(),
            tokens: self.checkpoints.iter().map(|checkpoint| checkpoint.gain).sum(),
            checkpoints: self.checkpoints.len(),
            ram_bytes: self.pieces.ram_bytes,
            disk_bytes: self.pieces.folder.as_ref().map_or(0, Folder::bytes),
        }
    }
}
