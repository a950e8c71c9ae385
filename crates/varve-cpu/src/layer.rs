//! Runs one layer, and holds what it keeps of each sequence.

use varve_device::{
    Block, Body, DeviceError, Layer, LayerLayout, Ngram, SavedArray, SavedPart, Step, Stored,
};

use crate::arena::StateMemory;
use crate::ops::{
    AttentionState, Context, Convolution, DeltaNetState, NgramState, SavedMemory, add_block, add_convolved,
    depth_input, feed_forward, moe, pre_norm,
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
    /// For each block, the convolution of its post-step.
    post_steps: Vec<Option<Convolution>>,
}

impl LayerState {
    pub fn new(layer: &Layer, memory: &mut StateMemory) -> Result<Self, DeviceError> {
        let convolved = layer.blocks.iter().map(|block| block.post_step.convolved());
        Ok(LayerState {
            ngram: layer.ngram.as_ref().map(|op| NgramState::new(op, memory)).transpose()?,
            delta_net: layer.delta_net().map(|op| DeltaNetState::new(op, memory)).transpose()?,
            attention: layer.attention().map(|op| AttentionState::new(op, memory)).transpose()?,
            post_steps: convolved
                .map(|op| op.map(|op| Convolution::short(&op.convolution, memory)).transpose())
                .collect::<Result<_, _>>()?,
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
        for (block, convolution) in blocks.iter().zip(&mut self.post_steps) {
            let post_step = Some(&block.post_step);
            let key_value_inputs = profile.time("pre-norm", || {
                pre_norm(context, &block.pre_norm, post_step, residual, x, stream_weights);
                let compute = |op| {
                    let mut input = vec![0.0; x.len()];
                    depth_input(context, op, residual, &mut input);
                    input
                };
                block.pre_norm.key_value_inputs().map(|inputs| inputs.each_ref().map(compute))
            });
            profile.time(block.body.name(), || {
                match &block.body {
                    Body::DeltaNet(op) => {
                        self.delta_net.as_mut().expect(HAS_STATE).run(context, op, step, x, y)
                    }
                    Body::Attention(op) => {
                        let inputs =
                            key_value_inputs.as_ref().map_or([&**x; 3], |[key, value]| [x, key, value]);
                        self.attention.as_mut().expect(HAS_STATE).run(context, op, step, inputs, y)
                    }
                    Body::Moe(op) => moe(context, op, x, y),
                    Body::FeedForward(op) => feed_forward(context, op, x, y),
                }
                match block.post_step.convolved().zip(convolution.as_mut()) {
                    Some((op, convolution)) => add_convolved(context, op, convolution, step, y, residual),
                    None => add_block(context, residual, stream_weights, y),
                }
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
        let post_steps = self.post_steps.iter_mut().flatten();
        arrays
            .extend(post_steps.filter_map(|convolution| convolution.saved(SavedArray::BlockResults, stored)));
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
