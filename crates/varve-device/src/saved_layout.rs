//! The layout in which a device copies a sequence's state and its KV pages out, for the prefix cache.
//!
//! Users keep these copies on disk. Each back end therefore declares its layout, layer by layer, and a copy is
//! restored only into layers that declare the same.

use crate::Stored;

/// One of the arrays that a layer keeps. The numbers are stored in hashes of layouts, so they never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SavedArray {
    /// The rope position of the first token of the indexer's unfinished block, as three u32.
    BlockPosition = 1,
    /// The n-gram convolution's last inputs, newest first.
    NgramInputs = 2,
    /// The DeltaNet convolution's last inputs, newest first.
    ConvolutionInputs = 3,
    /// DeltaNet's matrices, each head's as `[key / 4][value column][key % 4]`.
    DeltaNetQuads = 4,
    /// The same, each head's in strips of value columns.
    DeltaNetStrips = 5,
    /// A page's keys and values as `[token][head][key, value]`.
    KvByToken = 6,
    /// The same as `[key, value][head][token]`.
    KvByHead = 7,
    /// The indexer's key for each block of a page.
    IndexerBlockKeys = 8,
    /// The indexer's raw keys of the last tokens, newest first.
    IndexerRawKeys = 9,
    /// The same, each followed by its token's rope position.
    IndexerRawKeysAndPositions = 10,
    /// The keys and values that a sliding window still needs, oldest first, as `[token][head][key, value]`.
    WindowByToken = 11,
    /// The same as `[key, value][head][token]`.
    WindowByHead = 12,
    /// The last inputs of the keys' short convolution, newest first.
    KeyInputs = 13,
    /// The same for the values.
    ValueInputs = 14,
    /// The same for the convolution of a block's post-step.
    BlockResults = 15,
}

/// An array's place in a copy, which follows from the sizes of those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SavedPart {
    /// What it holds.
    pub array: SavedArray,
    /// Its size for one sequence, or for one page.
    pub bytes: usize,
}

/// What one layer adds to a copy, in order. A copy holds the parts of each of the stage's layers in turn.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LayerLayout {
    /// In a copy of a sequence's state.
    pub state: Vec<SavedPart>,
    /// In a copy of a KV page.
    pub page: Vec<SavedPart>,
}

impl LayerLayout {
    /// Its parts in a copy of `stored`.
    pub fn parts(&self, stored: Stored) -> &[SavedPart] {
        match stored {
            Stored::State { .. } => &self.state,
            Stored::Page(_) => &self.page,
        }
    }

    /// The length of a copy of `stored` from a stage with these layers.
    pub fn copy_bytes(layers: &[LayerLayout], stored: Stored) -> usize {
        layers.iter().flat_map(|layer| layer.parts(stored)).map(|part| part.bytes).sum()
    }
}
