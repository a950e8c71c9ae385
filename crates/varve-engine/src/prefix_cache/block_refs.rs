//! How blocks are named and referred to. A block is one KV page, or the recurrent state of one sequence.

/// Names a block or a checkpoint, in memory and in the folder. Ids rise with time, and are never 0.
pub type Id = u64;

/// The blocks that hold some prefix of a sequence. It counts once in the `ref_count` of each, wherever they lie.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BlockRefs {
    pub(super) pages: Vec<Id>,
    /// `None` in a model without recurrent layers.
    pub(super) state: Option<Id>,
}

impl BlockRefs {
    pub(super) fn ids(&self) -> impl Iterator<Item = Id> {
        self.pages.iter().copied().chain(self.state)
    }
}
