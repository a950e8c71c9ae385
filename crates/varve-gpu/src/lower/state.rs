//! Where a stage's KV cache and recurrent state lie in VRAM.

use std::collections::BTreeMap;

use varve_device::{
    Attention, DeltaNet, KV_GROUP, Layer, PAGE_TOKENS, ShortConvolution, StageShape, StageSpec, StateId,
};

use super::bump::Bump;
use crate::kernels::Address;
use crate::kernels::common::History;

/// One token's keys and values in one layer: `CELL_BYTES` in `attention.cuh`.
pub fn cell_bytes(attention: &Attention) -> usize {
    let vector_bytes = |bits: usize| {
        let scale_bytes = if bits == 16 { 0 } else { 2 * attention.head_size / KV_GROUP };
        attention.head_size * bits / 8 + scale_bytes
    };
    let head_bytes: usize = attention.kv_format.bits().map(vector_bytes).iter().sum();
    attention.kv_heads * head_bytes.next_multiple_of(16)
}

/// An array with one item for each sequence slot, or for each KV page.
#[derive(Clone, Copy, Debug)]
pub struct Array {
    pub address: Address,
    pub item_bytes: usize,
}

impl Array {
    fn new(room: &mut Bump, items: usize, item_bytes: usize) -> Self {
        Array { address: room.take(items * item_bytes), item_bytes }
    }

    pub fn item(self, index: usize) -> Address {
        self.address + (index * self.item_bytes) as u64
    }
}

/// What the items of an [`Array`] belong to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateKind {
    Sequence,
    Page,
}

/// An array whose memory can hold experts for as long as its items are not in use.
#[derive(Clone, Copy, Debug)]
pub struct OnDemand {
    pub kind: StateKind,
    pub array: Array,
    pub items: usize,
}

impl OnDemand {
    pub fn bytes(self) -> usize {
        self.items * self.array.item_bytes
    }
}

/// For each sequence, a vector of f32 for each of its last tokens.
#[derive(Clone, Copy, Debug)]
pub struct Ring {
    pub history: History,
    /// How many tokens back an op looks. The ring is one draft window longer, so that rejected drafts overwrite
    /// nothing that is still needed.
    pub reach: usize,
}

impl Ring {
    fn new(room: &mut Bump, spec: &StageSpec, width: usize, reach: usize) -> Self {
        let length = reach + spec.window;
        Ring { history: History { ring: room.words(spec.sequences * length * width), width, length }, reach }
    }

    fn of_inputs(room: &mut Bump, spec: &StageSpec, op: &ShortConvolution) -> Self {
        Ring::new(room, spec, op.channels(), op.taps - 1)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct DeltaNetState {
    pub convolution_inputs: Ring,
    pub matrices: Array,
    /// The updates of the last run's drafts, which are applied once they have been accepted.
    pub draft_logs: Address,
}

#[derive(Clone, Copy, Debug)]
pub enum KvCells {
    /// Every page is in VRAM.
    Resident(Array),
    Streamed(StreamedKv),
    /// With a sliding window there are no pages. A row of the ring is one token's cell.
    Window(Ring),
}

/// Every page is in pinned RAM, and VRAM caches the blocks that the indexer has chosen lately.
#[derive(Clone, Copy, Debug)]
pub struct StreamedKv {
    /// The cache: `slots` blocks of cells.
    pub cells: Address,
    pub slots: usize,
    /// For each page, a word for each of its blocks: its slot plus one, or 0.
    pub slot_of: Array,
    /// The `Clock` of `kv_stream.cu`, which must start as zeros.
    pub clock: Address,
    pub page_bytes: usize,
    /// A page in RAM holds the streamed layers one after the other. This is where this layer's cells start.
    pub host_offset: usize,
}

impl StreamedKv {
    /// `Clock` has four words, and then two for each slot.
    pub const CLOCK_HEADER_WORDS: usize = 4;

    pub fn clock_words(slots: usize) -> usize {
        Self::CLOCK_HEADER_WORDS + 2 * slots
    }
}

#[derive(Clone, Copy, Debug)]
pub struct IndexerState {
    /// For each page, the keys of its blocks.
    pub block_keys: Array,
    pub raw_keys: Ring,
}

/// What one layer keeps. Each field is present if the layer has the op.
#[derive(Clone, Copy, Debug, Default)]
pub struct LayerState {
    pub ngram_inputs: Option<Ring>,
    pub delta_net: Option<DeltaNetState>,
    pub kv: Option<KvCells>,
    pub indexer: Option<IndexerState>,
    /// With relative positions, the inputs of the keys' and the values' convolutions.
    pub key_value_inputs: Option<[Ring; 2]>,
    /// For each block, the inputs of its post-step's convolution. A layer has at most one block of each of four kinds.
    pub block_results: [Option<Ring>; 4],
}

/// The state of all of a stage's layers. Unless a field says otherwise, it may start with any contents.
#[derive(Clone, Debug, Default)]
pub struct StageState {
    /// The draft head's layer comes last.
    pub layers: BTreeMap<StateId, LayerState>,
    /// With a draft head, the final residuals of each sequence's last two windows of tokens.
    pub draft_residuals: History,
    /// The size in VRAM.
    pub bytes: usize,
    /// The size of one page in RAM, over all streamed layers.
    pub host_page_bytes: usize,
}

impl StageState {
    /// Lays the state out from `base` on.
    pub fn new(shape: StageShape, base: Address) -> Self {
        let StageShape { program, spec, .. } = shape;
        let mut state = StageState::default();
        let mut room = Bump::new(base);
        for index in program.with_draft_layer(&spec.layers) {
            let layer = program.layer(index);
            let own = LayerState {
                ngram_inputs: layer.ngram.as_ref().map(|ngram| {
                    let reach = (ngram.conv_taps - 1) * ngram.conv_dilation;
                    Ring::new(&mut room, spec, program.residual_width(), reach)
                }),
                delta_net: layer.delta_net().map(|net| delta_net_state(&mut room, spec, net)),
                kv: layer
                    .attention()
                    .map(|attention| kv_cells(&mut room, shape, attention, state.host_page_bytes)),
                indexer: indexer_state(&mut room, spec, layer, index == program.layers.len()),
                key_value_inputs: layer.attention().and_then(|attention| attention.relative.as_ref()).map(
                    |op| {
                        [&op.key_convolution, &op.value_convolution]
                            .map(|op| Ring::of_inputs(&mut room, spec, op))
                    },
                ),
                block_results: std::array::from_fn(|block| {
                    let op = layer.blocks.get(block)?.post_step.convolved()?;
                    Some(Ring::of_inputs(&mut room, spec, &op.convolution))
                }),
            };
            if let Some(KvCells::Streamed(streamed)) = own.kv {
                state.host_page_bytes += streamed.page_bytes;
            }
            state.layers.insert(layer.state, own);
        }
        if program.draft_of(&spec.layers).is_some() {
            state.draft_residuals = Ring::new(&mut room, spec, program.residual_width(), spec.window).history;
        }
        state.bytes = room.used();
        state
    }

    /// The large arrays, which are those of KV pages, of their indexer's keys and of DeltaNet's states.
    pub fn on_demand(&self, spec: &StageSpec) -> impl Iterator<Item = OnDemand> {
        let of_pages = |array| OnDemand { kind: StateKind::Page, array, items: spec.pages };
        let of_sequences = |array| OnDemand { kind: StateKind::Sequence, array, items: spec.sequences };
        self.layers.values().flat_map(move |layer| {
            let cells = if let Some(KvCells::Resident(cells)) = layer.kv { Some(cells) } else { None };
            let keys = layer.indexer.map(|indexer| indexer.block_keys);
            let states = layer.delta_net.map(|net| net.matrices);
            [cells.map(of_pages), keys.map(of_pages), states.map(of_sequences)].into_iter().flatten()
        })
    }

    /// The layers whose KV cache is streamed.
    pub fn streamed(&self) -> impl Iterator<Item = (StateId, StreamedKv)> {
        self.layers.iter().filter_map(|(&id, layer)| match layer.kv? {
            KvCells::Streamed(streamed) => Some((id, streamed)),
            KvCells::Resident(_) | KvCells::Window(_) => None,
        })
    }
}

fn delta_net_state(room: &mut Bump, spec: &StageSpec, net: &DeltaNet) -> DeltaNetState {
    // `LOGGED` in `deltanet.cu`.
    let logged_values = 2 * net.head_size + 4;
    DeltaNetState {
        convolution_inputs: Ring::new(room, spec, net.qkv.rows, net.conv_taps - 1),
        matrices: Array::new(room, spec.sequences, 4 * net.value_heads * net.head_size * net.head_size),
        draft_logs: room.words(spec.sequences * net.value_heads * (spec.window - 1) * logged_values),
    }
}

/// Only sparse attention can be streamed, since dense attention reads every cell in every step.
fn kv_cells(room: &mut Bump, shape: StageShape, attention: &Attention, host_offset: usize) -> KvCells {
    if let Some(tokens) = attention.sliding_window {
        return KvCells::Window(Ring::new(
            room,
            shape.spec,
            cell_bytes(attention) / size_of::<f32>(),
            tokens - 1,
        ));
    }
    let page_bytes = PAGE_TOKENS * cell_bytes(attention);
    let (Some(indexer), Some(resident_cells)) = (&attention.indexer, shape.resident_cells) else {
        return KvCells::Resident(Array::new(room, shape.spec.pages, page_bytes));
    };
    let slots = resident_cells / indexer.block_tokens;
    KvCells::Streamed(StreamedKv {
        slot_of: Array::new(room, shape.spec.pages, 4 * PAGE_TOKENS / indexer.block_tokens),
        cells: room.take(slots * indexer.block_tokens * cell_bytes(attention)),
        clock: room.words(StreamedKv::clock_words(slots)),
        slots,
        page_bytes,
        host_offset,
    })
}

fn indexer_state(
    room: &mut Bump,
    spec: &StageSpec,
    layer: &Layer,
    is_draft_layer: bool,
) -> Option<IndexerState> {
    let indexer = layer.attention()?.indexer.as_ref()?;
    // The draft head runs a prompt's last row a second time, so it looks one token further back.
    let reach = if is_draft_layer { indexer.block_tokens } else { indexer.block_tokens - 1 };
    Some(IndexerState {
        block_keys: Array::new(room, spec.pages, 2 * PAGE_TOKENS / indexer.block_tokens * indexer.head_size),
        raw_keys: Ring::new(room, spec, indexer.head_size, reach),
    })
}
