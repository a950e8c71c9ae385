//! Declares the layout of the copies that the prefix cache keeps, and finds their bytes on the GPU.
//!
//! Users have these copies on disk. To change the order or the contents of an array, give it a new [`SavedArray`].

use varve_device::{LayerLayout, SavedArray, SavedPart, Stored};

use crate::driver::Extent;
use crate::kernels::{Address, word};
use crate::lower::{Array, KvCells, LayerState, Ring, StageLayout, indexer_block_tokens};

/// Where one of a layer's arrays lies.
#[derive(Clone, Copy, Debug)]
enum Location {
    /// On the host, which knows each sequence's rope positions.
    BlockPosition,
    /// In VRAM, with an item for each sequence slot or for each page.
    Indexed(Array),
    /// In VRAM. Only the rows that an op can still reach are saved.
    Ring(Ring),
    /// The same, saved oldest first, which takes two copies however many rows there are.
    LongRing(Ring),
    /// In a page in pinned RAM.
    HostPage { offset: usize, bytes: usize },
}

impl Location {
    fn bytes(self) -> usize {
        match self {
            Location::BlockPosition => size_of::<[u32; 3]>(),
            Location::Indexed(array) => array.item_bytes,
            Location::Ring(ring) | Location::LongRing(ring) => 4 * ring.reach * ring.history.width,
            Location::HostPage { bytes, .. } => bytes,
        }
    }
}

/// A layer's arrays in a copy of a sequence's state, in their order.
fn state_arrays(layer: &LayerState, has_indexer_blocks: bool) -> Vec<(SavedArray, Location)> {
    let mut arrays = Vec::new();
    // Every layer has the position, so that the stages' copies in a row are the same bytes wherever the cuts lie.
    if has_indexer_blocks {
        arrays.push((SavedArray::BlockPosition, Location::BlockPosition));
    }
    if let Some(ring) = layer.ngram_inputs {
        arrays.push((SavedArray::NgramInputs, Location::Ring(ring)));
    }
    if let Some(net) = layer.delta_net {
        arrays.push((SavedArray::ConvolutionInputs, Location::Ring(net.convolution_inputs)));
        arrays.push((SavedArray::DeltaNetQuads, Location::Indexed(net.matrices)));
    }
    if let Some(indexer) = layer.indexer {
        arrays.push((SavedArray::IndexerRawKeys, Location::Ring(indexer.raw_keys)));
    }
    if let Some(KvCells::Window(ring)) = layer.kv {
        arrays.push((SavedArray::WindowByToken, Location::LongRing(ring)));
    }
    if let Some([keys, values]) = layer.key_value_inputs {
        arrays.push((SavedArray::KeyInputs, Location::Ring(keys)));
        arrays.push((SavedArray::ValueInputs, Location::Ring(values)));
    }
    let results = layer.block_results.into_iter().flatten();
    arrays.extend(results.map(|ring| (SavedArray::BlockResults, Location::Ring(ring))));
    arrays
}

/// A layer's arrays in a copy of a KV page, in their order.
fn page_arrays(layer: &LayerState) -> Vec<(SavedArray, Location)> {
    let mut arrays = Vec::new();
    match layer.kv {
        Some(KvCells::Resident(pages)) => arrays.push((SavedArray::KvByToken, Location::Indexed(pages))),
        Some(KvCells::Streamed(kv)) => {
            arrays.push((
                SavedArray::KvByToken,
                Location::HostPage { offset: kv.host_offset, bytes: kv.page_bytes },
            ));
        }
        Some(KvCells::Window(_)) | None => {}
    }
    if let Some(indexer) = layer.indexer {
        arrays.push((SavedArray::IndexerBlockKeys, Location::Indexed(indexer.block_keys)));
    }
    arrays
}

/// Consecutive bytes of a copy.
pub enum Section {
    /// The rope position of the first token of the indexer's unfinished block, which the host keeps.
    BlockPosition,
    /// These ranges of the GPU's memory, one after the other.
    OnGpu(Vec<Extent>),
}

impl Section {
    pub fn bytes(&self) -> usize {
        match self {
            Section::BlockPosition => Location::BlockPosition.bytes(),
            Section::OnGpu(extents) => extents.iter().map(|extent| extent.bytes).sum(),
        }
    }
}

/// The declared layout of a stage's copies, and the location of each array in it.
pub struct SavedState {
    pub layout: Vec<LayerLayout>,
    state: Vec<Location>,
    page: Vec<Location>,
}

impl SavedState {
    pub fn new(stage: &StageLayout) -> Self {
        let has_indexer_blocks = indexer_block_tokens(&stage.program) > 1;
        let part = |&(array, location): &(SavedArray, Location)| SavedPart { array, bytes: location.bytes() };
        let mut saved = SavedState { layout: Vec::new(), state: Vec::new(), page: Vec::new() };
        for layer in stage.state.layers.values() {
            let state = state_arrays(layer, has_indexer_blocks);
            let page = page_arrays(layer);
            saved.layout.push(LayerLayout {
                state: state.iter().map(part).collect(),
                page: page.iter().map(part).collect(),
            });
            saved.state.extend(state.iter().map(|&(_, location)| location));
            saved.page.extend(page.iter().map(|&(_, location)| location));
        }
        saved
    }

    /// The length of the longer of the two kinds of copy.
    pub fn longest_copy(&self) -> usize {
        let bytes = |locations: &[Location]| locations.iter().map(|location| location.bytes()).sum::<usize>();
        bytes(&self.state).max(bytes(&self.page))
    }

    /// Where the bytes of a copy of `stored` lie. If it is a page, its streamed layers lie at `host_page`.
    pub fn sections(&self, stored: Stored, host_page: Address) -> Vec<Section> {
        let (locations, tokens) = match stored {
            Stored::State { tokens, .. } => (&self.state, tokens),
            Stored::Page(_) => (&self.page, 0),
        };
        let index = stored.number();
        let mut sections = Vec::new();
        for &location in locations {
            let extents = match location {
                Location::BlockPosition => {
                    sections.push(Section::BlockPosition);
                    continue;
                }
                Location::Indexed(array) => {
                    vec![Extent { address: array.item(index), bytes: array.item_bytes }]
                }
                Location::Ring(ring) => newest_rows(ring, index, tokens),
                Location::LongRing(ring) => rows_in_order(ring, index, tokens),
                Location::HostPage { offset, bytes } => {
                    vec![Extent { address: host_page + offset as u64, bytes }]
                }
            };
            match sections.last_mut() {
                Some(Section::OnGpu(earlier)) => earlier.extend(extents),
                _ => sections.push(Section::OnGpu(extents)),
            }
        }
        sections
    }
}

/// The rows of the last tokens of a sequence with `tokens` tokens, newest first.
fn newest_rows(Ring { history, reach }: Ring, slot: usize, tokens: usize) -> Vec<Extent> {
    let row = |back: usize| {
        let place = (tokens + history.length - back) % history.length;
        Extent {
            address: word(history.ring, (slot * history.length + place) * history.width),
            bytes: 4 * history.width,
        }
    };
    (1..=reach).map(row).collect()
}

/// The same rows, oldest first.
fn rows_in_order(Ring { history, reach }: Ring, slot: usize, tokens: usize) -> Vec<Extent> {
    let first = (tokens + history.length - reach) % history.length;
    let unwrapped = reach.min(history.length - first);
    let extent = |(place, rows): (usize, usize)| Extent {
        address: word(history.ring, (slot * history.length + place) * history.width),
        bytes: 4 * rows * history.width,
    };
    [(first, unwrapped), (0, reach - unwrapped)]
        .into_iter()
        .filter(|&(_, rows)| rows > 0)
        .map(extent)
        .collect()
}
