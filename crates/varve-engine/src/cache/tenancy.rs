//! A running sequence's slot and pages, from the checkpoint that it starts on to the one that it leaves.

use std::io;
use std::sync::Arc;

use varve_device::{PAGE_TOKENS, Stored};

use super::file::{FileKind, ReadError};
use super::pieces::{Id, Kind};
use super::saving::SaveState;
use super::{Cache, CacheSalt, Checkpoint, Holding};
use crate::{Error, Result};

/// What a running sequence has on the devices.
pub struct Tenancy {
    pub slot: usize,
    pub table: Arc<[u32]>,
    state: Id,
    pages: Vec<Id>,
}

/// Where a new sequence starts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Origin {
    /// Tokens that need no reading.
    pub reused: usize,
    /// Whether the request is an answer that was cut, taken up at its last token.
    pub resumes_answer: bool,
}

impl Cache {
    /// Whether a sequence could have `reach` tokens on the devices, the first `shared` of them from `holding`.
    fn has_room(&self, holding: &Holding, shared: usize, reach: usize) -> bool {
        let counted = holding.pages[..shared / PAGE_TOKENS].iter().filter(|&&id| self.pieces.is_pinned(id));
        self.pieces.pinned_pages + reach.div_ceil(PAGE_TOKENS) - counted.count() <= self.pages
    }

    /// Starts a sequence on the longest checkpoint that `prompt` extends, with pages for `reach` tokens. Returns
    /// `None` if running sequences have too many of them. Requires a free slot.
    pub fn admit(&mut self, salt: CacheSalt, prompt: &[u32], reach: usize) -> Option<(Tenancy, Origin)> {
        self.admit_without(Vec::new(), salt, prompt, reach)
    }

    /// As [`Self::admit`], but passes over the `unreadable` checkpoints.
    fn admit_without(
        &mut self,
        mut unreadable: Vec<Id>,
        salt: CacheSalt,
        prompt: &[u32],
        reach: usize,
    ) -> Option<(Tenancy, Origin)> {
        // The logits come from reading the last token.
        let (&last, earlier) = prompt.split_last().unwrap_or((&0, &[]));
        let readable = self.checkpoints.iter().filter(|checkpoint| !unreadable.contains(&checkpoint.id));
        let usable = readable.map(|checkpoint| (checkpoint.usable_for(salt, earlier), checkpoint));
        let Some((reused, checkpoint)) =
            usable.max_by_key(|&(reused, _)| reused).filter(|&(reused, _)| reused > 0)
        else {
            let tenancy = self.occupy(&mut Holding::default(), 0, reach)?;
            self.clock += 1;
            return Some((tenancy, Origin::default()));
        };
        if !self.has_room(&checkpoint.holding, reused, reach) {
            return None;
        }
        let is_whole = reused == earlier.len() && reused == checkpoint.tokens.len();
        let resumes_answer = is_whole && checkpoint.unread == Some(last);
        let is_in_slot = checkpoint.holding.state.is_some_and(|state| self.pieces[state].copy.is_none());
        let is_spent = resumes_answer || is_in_slot && checkpoint.gain < self.least_gain();
        // A crash must not lose what the folder had before this request.
        let is_spent = is_spent && !matches!(checkpoint.save_state, SaveState::Saved | SaveState::Outdated);
        let pages = checkpoint.holding.pages[..reused.div_ceil(PAGE_TOKENS)].to_vec();
        let (id, mut holding) = (checkpoint.id, Holding { pages, state: checkpoint.holding.state });

        let failure = holding.ids().find_map(|id| Some((id, self.pieces.fetch(id).err()?)));
        if let Some((piece, error)) = failure {
            unreadable.extend(self.handle_failed_read(piece, &error));
            return self.admit_without(unreadable, salt, prompt, reach);
        }
        holding.ids().for_each(|id| self.pieces.hold(id));
        self.clock += 1;
        self.touch(id);
        if is_spent {
            self.remove(id);
        }
        Some((self.occupy(&mut holding, reused, reach)?, Origin { reused, resumes_answer }))
    }

    /// Deals with the checkpoints that need a piece whose file could not be read, and returns them.
    fn handle_failed_read(&mut self, piece: Id, error: &ReadError) -> Vec<Id> {
        if let Some(folder) = &self.pieces.folder {
            let path = folder.path_of(folder.name(FileKind::Piece, piece));
            tracing::warn!("cannot use {}, so a prompt is prefilled again: {error}", path.display());
        }
        let affected = self.checkpoints_with(|id| id == piece);
        for &id in &affected {
            match error {
                ReadError::Damaged => self.remove(id),
                // This engine will never read the file, but another release or a restored folder may.
                ReadError::UnknownVersion(_) => drop(self.forget(id)),
                ReadError::Io(cause) if cause.kind() == io::ErrorKind::NotFound => drop(self.forget(id)),
                // The next request tries again.
                ReadError::Io(_) => {}
            }
        }
        affected
    }

    /// Goes on with a sequence that was [vacated](Self::vacate) at `tokens` tokens. `None` if there is no room yet.
    pub fn resume(&mut self, holding: &mut Holding, tokens: usize, reach: usize) -> Result<Option<Tenancy>> {
        if self.has_room(holding, tokens, reach) {
            let fetched = holding.ids().try_for_each(|id| self.pieces.fetch(id));
            let action = "read a preempted request's file from the conversation folder";
            fetched.map_err(|error| Error::system(action)(io::Error::other(error)))?;
        }
        Ok(self.occupy(holding, tokens, reach))
    }

    /// Starts a sequence on the `tokens` tokens of a fetched `holding`, which is used up unless there is no room.
    fn occupy(&mut self, holding: &mut Holding, tokens: usize, reach: usize) -> Option<Tenancy> {
        if !self.has_room(holding, tokens, reach) {
            return None;
        }
        let Holding { mut pages, state } = std::mem::take(holding);
        // Others may go on differently in a page that is not full, so the sequence gets its own.
        if let Some(open) = pages.get_mut(tokens / PAGE_TOKENS) {
            let copy = self.pieces.snapshot(*open);
            self.pieces.release(*open);
            *open = self.pieces.add(Kind::Page, copy);
            self.pieces.get_mut(*open).is_open = true;
        }
        pages.iter().for_each(|&id| self.pieces.pin(id));
        let state = self.take_slot(state, tokens);
        self.pieces.place(Kind::Page, &pages, 0);
        pages[tokens / PAGE_TOKENS..].iter().for_each(|&open| self.pieces.set_copy(open, None));

        let mut tenancy = Tenancy { slot: self.pieces.number(state), table: Arc::default(), state, pages };
        self.extend(&mut tenancy, reach);
        Some(tenancy)
    }

    /// A pinned state of the sequence's own, which starts as `source` and takes over its hold.
    fn take_slot(&mut self, source: Option<Id>, tokens: usize) -> Id {
        let state = self.pieces.add(Kind::State, None);
        self.pieces.pin(state);
        if let Some(source) = source {
            let copy = self.pieces.snapshot(source);
            match self.pieces.get_mut(source).place.take() {
                Some(place) => {
                    self.pieces.set_copy(source, copy);
                    self.pieces.get_mut(state).place = Some(place);
                }
                None => self.pieces.set_copy(state, copy),
            }
            self.pieces.release(source);
        }
        if self.pieces[state].place.is_none() && !self.pieces.has_free_slot() {
            let least_gain = self.least_gain();
            self.remove_least_useful(|pieces, Checkpoint { gain, holding, .. }| {
                *gain < least_gain && holding.state.is_some_and(|state| pieces[state].place.is_some())
            });
        }
        self.pieces.place(Kind::State, &[state], tokens);
        self.pieces.set_copy(state, None);
        state
    }

    /// Gives a sequence pages for `reach` tokens. False if running sequences have too many of them.
    pub fn grow(&mut self, tenancy: &mut Tenancy, reach: usize) -> bool {
        let missing = reach.div_ceil(PAGE_TOKENS).saturating_sub(tenancy.pages.len());
        let fits = self.pieces.pinned_pages + missing <= self.pages;
        if missing > 0 && fits {
            self.extend(tenancy, reach);
        }
        fits
    }

    fn extend(&mut self, tenancy: &mut Tenancy, reach: usize) {
        while tenancy.pages.len() * PAGE_TOKENS < reach {
            let page = self.pieces.add(Kind::Page, None);
            self.pieces.get_mut(page).is_open = true;
            self.pieces.pin(page);
            tenancy.pages.push(page);
        }
        self.pieces.place(Kind::Page, &tenancy.pages, 0);
        tenancy.table = tenancy.pages.iter().map(|&id| self.pieces.number(id) as u32).collect();
        self.trim();
    }

    fn share_pages(&mut self, tenancy: &Tenancy, tokens: usize) -> Vec<Id> {
        let pages = tenancy.pages[..tokens.div_ceil(PAGE_TOKENS)].to_vec();
        pages.iter().for_each(|&id| self.pieces.hold(id));
        pages[..tokens / PAGE_TOKENS].iter().for_each(|&full| self.pieces.get_mut(full).is_open = false);
        pages
    }

    /// Leaves a checkpoint after `tokens`, which are all that the sequence has handed to the stages.
    pub fn checkpoint(&mut self, tenancy: &Tenancy, salt: CacheSalt, tokens: &[u32]) {
        let state = self.has_state().then(|| {
            let copy = self.pieces.save(Stored::State { slot: tenancy.slot, tokens: tokens.len() });
            self.pieces.add(Kind::State, Some(copy))
        });
        let holding = Holding { pages: self.share_pages(tenancy, tokens.len()), state };
        self.keep(holding, salt, tokens.to_vec(), None);
    }

    /// Stops a sequence of `tokens` tokens. Its pieces stay where they are until the room is needed.
    pub fn vacate(&mut self, tenancy: Tenancy, tokens: usize) -> Holding {
        let state = (self.has_state() && tokens > 0).then_some(tenancy.state);
        state.inspect(|&state| self.pieces.hold(state));
        self.pieces.get_mut(tenancy.state).place = Some(Stored::State { slot: tenancy.slot, tokens });
        let holding = Holding { pages: self.share_pages(&tenancy, tokens), state };
        // The last pages count as the oldest, since the first may serve other conversations too.
        for &id in tenancy.pages.iter().rev().chain([&tenancy.state]) {
            self.pieces.get_mut(id).is_open = false;
            self.pieces.unpin(id);
            self.pieces.release(id);
        }
        holding
    }

    /// Makes a checkpoint of the pieces that have read `tokens`.
    pub fn keep(&mut self, holding: Holding, salt: CacheSalt, tokens: Vec<u32>, unread: Option<u32>) {
        let id = self.pieces.new_id();
        self.insert(Checkpoint { id, salt, tokens, unread, holding, ..Checkpoint::default() });
    }
}
