//! A small random vision encoder, with the real one's head size.

use varve_quant::Format;

use super::tensors::Layout;
use super::{Blueprint, ModelFile};

const WIDTH: usize = 144;
const HEADS: usize = 2;
const MLP_WIDTH: usize = 208;
const BLOCKS: usize = 2;
const PATCH_SIDE: usize = 4;
const POSITIONS: usize = 5 * 5;

impl Blueprint {
    /// The `mmproj` file of a model that reads [`images`](Self::images). Its cells are 8 pixels square.
    pub fn vision_encoder_file(&self) -> ModelFile {
        let mut layout = Layout::new(self, "clip");
        layout.set("projector_type", "qwen3vl_merger");
        layout.sizes(&[
            ("vision.projection_dim", self.hidden),
            ("vision.embedding_length", WIDTH),
            ("vision.attention.head_count", HEADS),
            ("vision.feed_forward_length", MLP_WIDTH),
            ("vision.block_count", BLOCKS),
            ("vision.patch_size", PATCH_SIDE),
        ]);
        layout.set("vision.attention.layer_norm_epsilon", 1e-6_f32);
        layout.set("vision.image_mean", vec![0.4_f32, 0.5, 0.6]);
        layout.set("vision.image_std", vec![0.3_f32, 0.2, 0.25]);
        for name in ["v.patch_embd.weight", "v.patch_embd.weight.1"] {
            layout.random(name, Format::F32, &[PATCH_SIDE, PATCH_SIDE, 3, WIDTH], 0.1);
        }
        layout.bias("v.patch_embd", WIDTH);
        layout.random("v.position_embd.weight", Format::F32, &[WIDTH, POSITIONS], 1.0);
        layout.layer_norm("v.post_ln");
        layout.linear("mm.0", [4 * WIDTH, 4 * WIDTH]);
        layout.linear("mm.2", [4 * WIDTH, self.hidden]);
        for block in 0..BLOCKS {
            layout.prefix = format!("v.blk.{block}.");
            layout.layer_norm("ln1");
            layout.linear("attn_qkv", [WIDTH, 3 * WIDTH]);
            layout.linear("attn_out", [WIDTH, WIDTH]);
            layout.layer_norm("ln2");
            layout.linear("ffn_up", [WIDTH, MLP_WIDTH]);
            layout.linear("ffn_down", [MLP_WIDTH, WIDTH]);
        }
        layout.file
    }
}

impl Layout<'_> {
    fn linear(&mut self, name: &str, shape: [usize; 2]) {
        self.matrix(name, self.blueprint.dense_format, &shape);
        self.bias(name, shape[1]);
    }

    fn layer_norm(&mut self, name: &str) {
        self.norm(name, WIDTH);
        self.bias(name, WIDTH);
    }

    fn bias(&mut self, name: &str, len: usize) {
        self.floats(&format!("{name}.bias"), len, |noise| 0.2 * noise);
    }
}
