//! The vision encoder: a transformer that turns an image into one embedding for each of its cells.

use std::ops::{Range, RangeInclusive};

use crate::{DeviceError, Grid, Image, Matrix, Program, Vector};

/// An image is cut into square patches, of which four make a cell. Patches are numbered cell by cell, and row by
/// row within a cell and among cells.
///
/// Each patch starts as `x = patch · pixels + position`, and goes through the blocks. A cell's embedding is
/// `merge_out · gelu(merge_in · [norm(x) of its four patches])`, with the exact GELU.
#[derive(Clone, Debug)]
pub struct VisionEncoder {
    /// Values of a patch between the blocks.
    pub width: usize,
    /// Attention heads; each has a multiple of 4 values.
    pub heads: usize,
    /// The ε of every [`LayerNorm`].
    pub epsilon: f32,
    /// Pixels along a side of a patch.
    pub patch_side: usize,
    /// A byte `v` of channel `c` counts as `v · pixel_scale[c] + pixel_offset[c]`.
    pub pixel_scale: [f32; 3],
    /// See `pixel_scale`.
    pub pixel_offset: [f32; 3],
    /// Takes a patch as `[channel][y][x]`.
    pub patch: Linear,
    /// `[position_side][position_side][width]`, stretched bilinearly so that its corners meet the corner patches.
    pub positions: Vector,
    /// See `positions`.
    pub position_side: usize,
    /// Radians per patch. Pair `i` of a head is `(x[i], x[i + head / 2])`; the first half of the pairs rotates with
    /// the patch's row, and the second with its column.
    pub frequencies: Vector,
    /// In order.
    pub blocks: Vec<VisionEncoderBlock>,
    /// After the last block.
    pub norm: LayerNorm,
    /// Takes four patches.
    pub merge_in: Linear,
    /// Gives the language model's hidden size.
    pub merge_out: Linear,
    /// The tokens that images are resized to have. Back ends keep room for the most.
    pub tokens: RangeInclusive<usize>,
    /// The token that stands in a prompt for each cell.
    pub placeholder: u32,
    /// Identifies the encoder's weights, within one build of varve.
    pub fingerprint: u64,
}

impl VisionEncoder {
    /// Patches in a cell.
    pub const CELL_PATCHES: usize = 4;

    /// Pixels along a side of a cell.
    pub fn cell_side(&self) -> usize {
        2 * self.patch_side
    }

    /// Values in an attention head.
    pub fn head_size(&self) -> usize {
        self.width / self.heads
    }

    /// Whether an image was resized for this encoder: it consists of whole cells, and no more than `tokens` allows.
    pub fn takes(&self, image: &Image) -> bool {
        let tokens = image.grid().tokens();
        (1..=*self.tokens.end()).contains(&tokens)
            && image.rgb().len() == 3 * tokens * self.cell_side().pow(2)
    }

    /// The row and column of a patch, counted in patches.
    pub fn place_of(grid: Grid, patch: usize) -> [usize; 2] {
        let cell = patch / Self::CELL_PATCHES;
        [2 * (cell / grid.columns) + patch / 2 % 2, 2 * (cell % grid.columns) + patch % 2]
    }
}

/// `x += output · attention(qkv · attention_norm(x))`, in which every patch sees all, and then
/// `x += down · gelu(up · mlp_norm(x))`, with GELU's approximation by tanh.
#[derive(Clone, Debug)]
pub struct VisionEncoderBlock {
    /// Before the attention.
    pub attention_norm: LayerNorm,
    /// Gives `[q | k | v]`.
    pub qkv: Linear,
    /// Heads to width.
    pub output: Linear,
    /// Before the MLP.
    pub mlp_norm: LayerNorm,
    /// Width to the MLP's.
    pub up: Linear,
    /// The MLP's width to the vision encoder's.
    pub down: Linear,
}

/// `weights · x + bias`.
#[derive(Clone, Debug)]
pub struct Linear {
    /// One row per output.
    pub weights: Matrix,
    /// One value per output.
    pub bias: Vector,
}

/// `(x − mean(x)) / sqrt(variance(x) + ε) ⊙ weight + bias`.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    /// `[width]`.
    pub weight: Vector,
    /// `[width]`.
    pub bias: Vector,
}

impl Program {
    /// The vision encoder, if the stage with these layers has it.
    pub fn vision_encoder_of(&self, layers: &Range<usize>) -> Option<&VisionEncoder> {
        self.vision_encoder.as_deref().filter(|_| layers.start == 0)
    }

    /// The vision encoder for [`Device::encode`](crate::Device::encode), if the stage has it and it takes this image.
    pub fn check_image(&self, layers: &Range<usize>, image: &Image) -> Result<&VisionEncoder, DeviceError> {
        let invalid = |what: &str| DeviceError::InvalidStep(what.to_owned());
        let encoder =
            self.vision_encoder_of(layers).ok_or_else(|| invalid("the stage has no vision encoder"))?;
        if !encoder.takes(image) {
            return Err(invalid("the image was not sized for this vision encoder"));
        }
        Ok(encoder)
    }
}
