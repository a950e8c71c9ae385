//! The vision encoder of Qwen3-VL, which Qwen3.5, Qwen3.6 and Flash-Next share, from an `mmproj` file.

use std::ops::RangeInclusive;
use std::sync::Arc;

use varve_device::{LayerNorm, Linear, Matrix, VisionEncoder, VisionEncoderBlock};
use varve_gguf::Gguf;
use varve_quant::Format;

use crate::source::{Source, Weights};
use crate::{Error, Model, Result, WeightSources, unsupported};

/// Stands in a prompt for each cell of an image.
pub(crate) const PLACEHOLDER: &str = "<|image_pad|>";
const PROJECTOR: &str = "qwen3vl_merger";
/// The file does not state it.
const ROPE_BASE: f64 = 10_000.0;
const MAX_PATCH_SIDE: usize = 64;

impl Model {
    /// Lets the model read images, which will be resized to have `tokens` tokens.
    pub fn load_vision_encoder(&mut self, gguf: &Gguf, tokens: RangeInclusive<usize>) -> Result<()> {
        let architecture: &str = gguf.metadata().get("general.architecture")?;
        if architecture != "clip" {
            return Err(Error::Unsupported(format!("this is a `{architecture}` model, not an mmproj file")));
        }
        let placeholder = self.placeholder.ok_or_else(|| {
            Error::Unsupported(format!("the model cannot read images: it has no `{PLACEHOLDER}` token"))
        })?;
        let source = Source::new(gguf, architecture);
        let vision_encoder = vision_encoder(&source, self.program.hidden, tokens, placeholder)?;
        unsupported::check_keys(&source)?;
        // The same file may hold an audio encoder, whose projector is `mm.a`.
        let is_vision =
            |name: &str| name.starts_with("v.") || name.starts_with("mm.") && !name.starts_with("mm.a.");
        let unused = unsupported::check_tensors(&source, is_vision)?;
        gguf.check_weights()?;
        unsupported::warn_of_unused(&unused);
        self.vision_weights = WeightSources::of(gguf);
        Arc::make_mut(&mut self.program).vision_encoder = Some(Arc::new(vision_encoder));
        Ok(())
    }
}

fn vision_encoder(
    source: &Source,
    hidden: usize,
    tokens: RangeInclusive<usize>,
    placeholder: u32,
) -> Result<VisionEncoder> {
    check_kind(source, hidden)?;
    let width = source.size("vision.embedding_length")?;
    let heads = source.size("vision.attention.head_count")?;
    let rule = format!("such that each head has a multiple of 4 of the {width} values");
    source.require(width.is_multiple_of(4 * heads), "vision.attention.head_count", rule)?;
    let mlp_width = source.size("vision.feed_forward_length")?;
    let cell_width = VisionEncoder::CELL_PATCHES * width;
    let patch_side = source.within("vision.patch_size", 1..=MAX_PATCH_SIDE)?;
    let mean = channels(source, "vision.image_mean")?;
    let deviation = channels(source, "vision.image_std")?;
    source.require(deviation.iter().all(|&value| value > 0.0), "vision.image_std", "above 0")?;

    let block = |index| -> Result<VisionEncoderBlock> {
        let block = source.weights(format!("v.blk.{index}."));
        Ok(VisionEncoderBlock {
            attention_norm: layer_norm(&block, "ln1", width)?,
            qkv: linear(&block, "attn_qkv", [width, 3 * width])?,
            output: linear(&block, "attn_out", [width, width])?,
            mlp_norm: layer_norm(&block, "ln2", width)?,
            up: linear(&block, "ffn_up", [width, mlp_width])?,
            down: linear(&block, "ffn_down", [mlp_width, width])?,
        })
    };
    let top = source.weights("");
    let position_side = top.rows("v.position_embd")?.isqrt();
    let rotated = width / heads / 4;
    let merge_out = if top.has("mm.1") { "mm.1" } else { "mm.2" };
    Ok(VisionEncoder {
        width,
        heads,
        epsilon: source.positive("vision.attention.layer_norm_epsilon")?,
        patch_side,
        pixel_scale: deviation.map(|deviation| 1.0 / (255.0 * deviation)),
        pixel_offset: std::array::from_fn(|channel| -mean[channel] / deviation[channel]),
        patch: patch_embedding(&top, patch_side, width)?,
        positions: top.vector("v.position_embd", [width, position_side * position_side])?,
        position_side,
        frequencies: (0..rotated)
            .map(|pair| ROPE_BASE.powf(-(pair as f64) / rotated as f64) as f32)
            .collect(),
        blocks: (0..source.size("vision.block_count")?).map(block).collect::<Result<_>>()?,
        norm: layer_norm(&top, "v.post_ln", width)?,
        merge_in: linear(&top, "mm.0", [cell_width, cell_width])?,
        merge_out: linear(&top, merge_out, [cell_width, hidden])?,
        tokens,
        placeholder,
        fingerprint: source.fingerprint()?,
    })
}

fn check_kind(source: &Source, hidden: usize) -> Result<()> {
    let projector = source.optional("projector_type")?.or(source.optional("vision.projector_type")?);
    source.require(projector == Some(PROJECTOR), "projector_type", PROJECTOR)?;
    let fits = source.size("vision.projection_dim")? == hidden;
    source.require(
        fits,
        "vision.projection_dim",
        format!("{hidden}, the model's width; it is for another model"),
    )?;
    source.require(source.size_or("vision.spatial_merge_size", 2)? == 2, "vision.spatial_merge_size", "2")?;
    let deepstack: Vec<bool> = source.optional("vision.is_deepstack_layers")?.unwrap_or_default();
    source.require(!deepstack.contains(&true), "vision.is_deepstack_layers", "false for every block")
}

fn channels(source: &Source, key: &str) -> Result<[f32; 3]> {
    let values: Vec<f32> = source.get(key)?;
    source.require(values.len() == 3, key, "an array of 3")?;
    Ok([values[0], values[1], values[2]])
}

fn linear(weights: &Weights, name: &str, shape: [usize; 2]) -> Result<Linear> {
    Ok(Linear {
        weights: weights.matrix(name, shape)?,
        bias: weights.vector(&format!("{name}.bias"), [shape[1]])?,
    })
}

fn layer_norm(weights: &Weights, name: &str, width: usize) -> Result<LayerNorm> {
    let bias = weights.vector(&format!("{name}.bias"), [width])?;
    Ok(LayerNorm { weight: weights.vector(name, [width])?, bias })
}

/// The file has a matrix for each of two frames of a video. An image is both frames, so they are added.
fn patch_embedding(top: &Weights, side: usize, width: usize) -> Result<Linear> {
    let shape = [side, side, 3, width];
    let first = top.vector("v.patch_embd", shape)?;
    let second = top.vector("v.patch_embd.weight.1", shape)?;
    let bytes: Vec<u8> = first.iter().zip(&*second).flat_map(|(a, b)| (a + b).to_le_bytes()).collect();
    let weights = Matrix::new(Format::F32, width, 3 * side * side, bytes.into());
    Ok(Linear { weights, bias: top.vector("v.patch_embd.bias", [width])? })
}
