//! One entry of the prefix cache.

use super::block_refs::{BlockRefs, Id};
use crate::CacheSalt;

/// Whether a checkpoint is in the folder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SaveState {
    #[default]
    Unsaved,
    /// Its index is in the folder, in an earlier version of the format.
    Outdated,
    Saved,
    /// The folder has no room for it.
    Skipped,
}

/// A prefix of an earlier sequence, with the blocks from which a request can go on.
#[derive(Debug, Default, PartialEq)]
pub struct Checkpoint {
    pub id: Id,
    /// Only requests with this salt may use it.
    pub salt: CacheSalt,
    pub tokens: Vec<u32>,
    /// If it is the end of an answer, the last token, which was sampled but has not been through the model.
    pub pending_token: Option<u32>,
    pub refs: BlockRefs,
    /// The longest checkpoint that it starts with.
    pub parent: Option<Id>,
    /// Tokens that would have to be prefilled again without it.
    pub gain: usize,
    /// Its `gain` when it was last used. `gain` itself grows when an earlier checkpoint is evicted.
    pub proven_gain: usize,
    /// The cache's count of requests when one last used it.
    pub used: u64,
    /// The newest id at that time. Unlike `used`, it can be compared with the files that other runs wrote.
    pub last_use: Id,
    /// How many of its blocks `copy_next_to_ram` has dealt with.
    pub copied: usize,
    pub save_state: SaveState,
    /// Checkpoints that it has made useless. Their indexes stay in the folder until its own is there.
    pub replaced: Vec<Id>,
}

impl Checkpoint {
    /// Whether it is the end of an answer in a model with recurrent state. A chat template often renders the answer
    /// differently in the next prompt, so such a checkpoint may never match and cannot replace the one before it.
    pub fn ends_an_answer(&self) -> bool {
        self.pending_token.is_some() && self.refs.state.is_some()
    }

    /// How many of a request's `tokens` need no prefill if it starts from this checkpoint.
    pub fn usable_for(&self, salt: CacheSalt, tokens: &[u32]) -> usize {
        match self.refs.state {
            _ if salt != self.salt => 0,
            Some(_) if tokens.starts_with(&self.tokens) => self.tokens.len(),
            Some(_) => 0,
            None => self.tokens.iter().zip(tokens).take_while(|(own, other)| own == other).count(),
        }
    }
}
