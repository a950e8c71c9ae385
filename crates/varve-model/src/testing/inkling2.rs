//! The keys and tensors of a random `inkling2_loop`.

use varve_quant::Format;

use super::Blueprint;
use super::tensors::Layout;

const TAPS: usize = 4;
const WINDOW: usize = 20;
const EXTENT: usize = 24;
const STATE_SIZE: usize = 16;

impl Layout<'_> {
    /// Each layer is a group, the second one runs twice, and every other layer has a sliding window.
    pub fn inkling2_loop(&mut self) {
        let &Blueprint { hidden, vocabulary, layers, low_rank, dense_format, .. } = self.blueprint;
        self.sizes(&[
            ("vocab_size", vocabulary + 8),
            ("vocab_size_unpadded", vocabulary),
            ("expert_feed_forward_length", self.blueprint.expert_width),
            ("attention.sliding_window", WINDOW),
            ("attention.relative_length", STATE_SIZE),
            ("attention.relative_extent", EXTENT),
            ("attention.log_scale_floor", 8),
            ("shortconv.l_cache", TAPS),
            ("attn_res.block_size", 1),
            ("loop.start", 1),
            ("loop.end", 2),
            ("loop.count", 2),
            ("loop.gate_rank", low_rank),
        ]);
        let factors = [
            ("attention.qk_clip", 5.0_f32),
            ("attention.relative_clip", 3.0),
            ("attention.log_scale_alpha", 0.1),
            ("activation.situ_beta", 4.0),
            ("activation.situ_linear_beta", 25.0),
            ("expert_weights_scale", 2.0),
            ("final_logit_softcapping", 30.0),
        ];
        factors.into_iter().for_each(|(key, factor)| self.set(key, factor));
        let is_sliding: Vec<bool> = (0..layers).map(|layer| layer % 2 == 0).collect();
        self.set("attention.sliding_window_pattern", is_sliding.clone());
        for table in ["token_embd", "output"] {
            self.matrix(table, dense_format, &[hidden, vocabulary + 8]);
        }
        for vector in ["token_embd_norm", "output_norm", "output_res_query"] {
            self.norm(vector, hidden);
        }
        for (layer, is_sliding) in is_sliding.into_iter().enumerate() {
            self.prefix = format!("blk.{layer}.");
            self.relative_attention(is_sliding);
            self.experts(layer);
            self.floats("exp_probs_b.bias", self.blueprint.experts, |noise| 0.1 * noise);
            self.norm("ffn_norm", hidden);
            self.norm("ffn_res_query", hidden);
            self.matrix("ffn_post_conv", Format::F32, &[TAPS, hidden]);
            if layer > 0 {
                self.matrix("attn_res_query", Format::F32, &[hidden, if is_sliding { 1 } else { 3 }]);
            }
            if layer == 1 {
                self.messages();
            }
        }
    }

    fn relative_attention(&mut self, is_sliding: bool) {
        let &Blueprint { hidden, heads, kv_heads, head_size, dense_format, .. } = self.blueprint;
        self.attention(1);
        for (name, rows) in
            [("attn_gate", heads * head_size), ("attn_rel", heads * STATE_SIZE), ("attn_sink_proj", heads)]
        {
            self.matrix(name, dense_format, &[hidden, rows]);
        }
        self.random("attn_q_clip.weight", Format::F32, &[head_size, heads], 1.0);
        self.random("attn_rel_clip.weight", Format::F32, &[STATE_SIZE, heads], 1.0);
        self.matrix("attn_rel_bias", Format::F32, &[STATE_SIZE, if is_sliding { WINDOW } else { EXTENT }]);
        self.matrix("attn_post_conv", Format::F32, &[TAPS, hidden]);
        for part in ["k", "v"] {
            self.matrix(&format!("attn_{part}_conv"), Format::F32, &[TAPS, kv_heads * head_size]);
            if !is_sliding {
                self.matrix(&format!("attn_{part}_conv_proj"), dense_format, &[hidden, kv_heads * TAPS]);
            }
        }
        let norms: &[&str] = if is_sliding {
            &["attn_norm"]
        } else {
            &["attn_q_inp_norm", "attn_k_inp_norm", "attn_v_inp_norm"]
        };
        norms.iter().for_each(|name| self.norm(name, hidden));
    }

    fn messages(&mut self) {
        let &Blueprint { hidden, low_rank, .. } = self.blueprint;
        self.matrix("loop_msg_query", Format::F32, &[hidden, 4]);
        for input in ["q", "k", "v", "ffn"] {
            self.matrix(&format!("loop_{input}_ctrl_down"), Format::F32, &[2 * hidden, low_rank]);
            for gate in ["gain", "forget"] {
                self.matrix(&format!("loop_{input}_ctrl_{gate}"), Format::F32, &[low_rank, hidden]);
            }
        }
    }
}
