//! Runs one layer, and holds what it keeps of each sequence.

use varve_device::{Block, Body, DeviceError, Layer, LayerLayout, Ngram, SavedPart, Step, Stored};

use crate::arena::StateMemory;
use crate::ops::{
    AttentionState, Context, DeltaNetState, NgramState, SavedMemory, add_block, feed_forward, moe, pre_norm,
};
use crate::profile::Profile;

const HAS_STATE: &str = "an op's state is built with its layer";

/// The activations of a step's rows.
pub(crate) struct StepBuffers<'a> {
    pub residual: &'a mut [f32],
    /// A block's input.
    pub x: &'a mut [f32],
    /// The block's result.
    pub y: &'a mut [f32],
    /// The factor on that result for each stream.
    pub stream_weights: &'a mut [f32],
}

#[derive(Default)]
pub(crate) struct LayerState {
    pub ngram: Option<NgramState>,
    pub delta_net: Option<DeltaNetState>,
    attention: Option<AttentionState>,
}

impl LayerState {
    pub fn new(layer: &Layer, memory: &mut StateMemory) -> Result<Self, DeviceError> {
        Ok(LayerState {
            ngram: layer.ngram.as_ref().map(|op| NgramState::new(op, memory)).transpose()?,
            delta_net: layer.delta_net().map(|op| DeltaNetState::new(op, memory)).transpose()?,
            attention: layer.attention().map(|op| AttentionState::new(op, memory)).transpose()?,
        })
    }

    pub fn run_ngram(&mut self, context: &mut Context, op: &Ngram, step: &Step, residual: &mut [f32]) {
        self.ngram.as_mut().expect(HAS_STATE).run(context, op, step, residual);
    }

    pub fn run_blocks(
        &mut self,
        context: &mut Context,
        profile: &mut Profile,
        blocks: &[Block],
        step: &Step,
        rows: &mut StepBuffers,
    ) {
        let StepBuffers { residual, x, y, stream_weights } = rows;
        for block in blocks {
            let post_step = Some(&block.post_step);
            profile.time("pre-norm", || {
                pre_norm(context, &block.pre_norm, post_step, residual, x, stream_weights)
            });
            profile.time(block.body.name(), || {
                match &block.body {
                    Body::DeltaNet(op) => {
                        self.delta_net.as_mut().expect(HAS_STATE).run(context, op, step, x, y)
                    }
                    Body::Attention(op) => {
                        self.attention.as_mut().expect(HAS_STATE).run(context, op, step, x, y)
                    }
                    Body::Moe(op) => moe(context, op, x, y),
                    Body::FeedForward(op) => feed_forward(context, op, x, y),
                }
                add_block(context, residual, stream_weights, y);
            });
        }
    }

    /// The arrays that the layer adds to a copy of `stored`, in order. Users store these copies, so a change here
    /// needs a migration.
    pub fn saved(&mut self, stored: Stored) -> Vec<SavedMemory<'_>> {
        let mut arrays = Vec::new();
        arrays.extend(self.ngram.iter_mut().flat_map(|state| state.saved(stored)));
        arrays.extend(self.delta_net.iter_mut().flat_map(|state| state.saved(stored)));
        arrays.extend(self.attention.iter_mut().flat_map(|state| state.saved(stored)));
        arrays
    }

    pub fn saved_layout(&mut self) -> LayerLayout {
        let mut parts_of = |stored| {
            let describe = |(array, pieces): SavedMemory| SavedPart {
                array,
                bytes: pieces.iter().map(|piece| piece.len()).sum(),
            };
            self.saved(stored).into_iter().map(describe).collect()
        };
        LayerLayout { state: parts_of(Stored::State { slot: 0, tokens: 0 }), page: parts_of(Stored::Page(0)) }
    }
}
