//! Lays out a blueprint as a converter would, with weights that keep activations near 1.

use varve_gguf::{TensorInfo, Value};
use varve_quant::{Format, random_blocks, random_values};

use super::vocabulary::END_OF_TEXT;
use super::{Architecture, Blueprint, ModelFile};

const CONV_TAPS: usize = 4;
/// A size of embedding beside which the layers add little.
const DOMINANT_EMBEDDING: f32 = 6.0;
const NGRAM_MULTIPLIERS: [u64; 3] = [23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071];

pub fn build(blueprint: &Blueprint) -> ModelFile {
    let architecture = match blueprint.architecture {
        Architecture::Qwen4Exp => "qwen4exp",
        Architecture::Qwen35Moe => "qwen35moe",
        Architecture::Qwen35 => "qwen35",
        Architecture::Qwen3Moe => "qwen3moe",
        Architecture::GptOss => "gpt-oss",
        Architecture::Inkling2Loop => "inkling2_loop",
        Architecture::Llama => "llama",
        Architecture::GraniteMoe => "granitemoe",
    };
    let mut layout = Layout::new(blueprint, architecture);
    layout.sizes(&[
        ("block_count", blueprint.layers),
        ("context_length", blueprint.context_length),
        ("embedding_length", blueprint.hidden),
        ("attention.head_count", blueprint.heads),
        ("attention.head_count_kv", blueprint.kv_heads),
        ("attention.key_length", blueprint.head_size),
        ("attention.value_length", blueprint.head_size),
        ("rope.dimension_count", blueprint.rope_dimensions),
    ]);
    layout.set("attention.layer_norm_rms_epsilon", 1e-6_f32);
    layout.set("rope.freq_base", 1e4_f32);
    match blueprint.architecture {
        Architecture::Qwen4Exp => layout.qwen4exp(),
        Architecture::Qwen35Moe | Architecture::Qwen35 => layout.qwen35(),
        Architecture::Qwen3Moe => layout.qwen3moe(),
        Architecture::GptOss => layout.gpt_oss(),
        Architecture::Inkling2Loop => layout.inkling2_loop(),
        Architecture::Llama => layout.llama(),
        Architecture::GraniteMoe => layout.granitemoe(),
    }
    if blueprint.affine {
        layout.scales_and_biases();
    }
    layout.file
}

pub struct Layout<'a> {
    pub blueprint: &'a Blueprint,
    architecture: &'static str,
    /// Put before the name of each tensor that is added.
    pub prefix: String,
    pub file: ModelFile,
}

impl<'a> Layout<'a> {
    pub fn new(blueprint: &'a Blueprint, architecture: &'static str) -> Self {
        let mut file = ModelFile::default();
        file.metadata.set("general.architecture", architecture);
        Layout { blueprint, architecture, prefix: String::new(), file }
    }

    fn granitemoe(&mut self) {
        self.sizes(&[("feed_forward_length", self.blueprint.expert_width)]);
        self.set("attention.scale", 0.125_f32);
        self.set("embedding_scale", 3.0_f32);
        self.set("residual_scale", 0.75_f32);
        self.set("logit_scale", 0.5_f32);
        self.decoder("ffn_norm", Self::experts);
    }

    fn qwen3moe(&mut self) {
        self.sizes(&[("expert_feed_forward_length", self.blueprint.expert_width)]);
        self.decoder("ffn_norm", |layout, layer| {
            layout.query_and_key_norms();
            layout.experts(layer);
        });
    }

    fn gpt_oss(&mut self) {
        self.sizes(&[
            ("expert_feed_forward_length", self.blueprint.expert_width),
            ("attention.sliding_window", 20),
        ]);
        self.decoder("post_attention_norm", |layout, layer| {
            layout.floats("attn_sinks.weight", layout.blueprint.heads, |noise| noise);
            layout.experts(layer);
        });
    }

    fn llama(&mut self) {
        self.sizes(&[("feed_forward_length", self.blueprint.shared_width)]);
        self.floats("rope_freqs.weight", self.blueprint.rope_dimensions / 2, |noise| 1.0 + noise.abs());
        self.decoder("ffn_norm", |layout, _| layout.feed_forward(""));
    }

    /// A model with a tied head, and with attention in every layer. `rest` adds what else a layer has.
    fn decoder(&mut self, second_norm: &str, rest: impl Fn(&mut Self, usize)) {
        let &Blueprint { hidden, vocabulary, layers, dense_format, .. } = self.blueprint;
        self.matrix("token_embd", dense_format, &[hidden, vocabulary]);
        self.norm("output_norm", hidden);
        for layer in 0..layers {
            self.prefix = format!("blk.{layer}.");
            self.norm("attn_norm", hidden);
            self.attention(1);
            self.norm(second_norm, hidden);
            rest(self, layer);
        }
    }

    fn scales_and_biases(&mut self) {
        self.prefix.clear();
        for (info, _) in self.file.tensors.clone() {
            let Some(name) = info.name.strip_suffix(".weight") else { continue };
            if let [_, rows, ref stacked @ ..] = info.shape[..]
                && (name.contains(".attn_") || name.contains(".ffn_"))
            {
                let count = stacked.iter().product();
                self.floats(&format!("{name}.scale"), count, |noise| 1.0 + 0.2 * noise);
                if !name.ends_with("gate_up_exps") {
                    self.random(&format!("{name}.bias"), Format::F32, &[rows, count], 0.3);
                }
            }
        }
    }

    fn qwen4exp(&mut self) {
        let &Blueprint { hidden, streams, low_rank, mixing_format, .. } = self.blueprint;
        let has_attention = self.hybrid();
        self.sizes(&[("hyper_connection.count", streams), ("hyper_connection.low_rank", low_rank)]);
        let ratios = has_attention[..self.blueprint.layers].iter().map(|&has| 4 * i32::from(has));
        self.set("attention.compress_ratios", ratios.collect::<Vec<_>>());
        self.norm("output_hc_norm", streams * hidden);
        self.matrix("output_hc_down", mixing_format, &[streams * hidden, low_rank]);
        self.matrix("output_hc_up", mixing_format, &[low_rank, streams * hidden]);
        if let Some(layer) = self.blueprint.ngram_layer {
            self.ngram(layer);
        }
        for (layer, has_attention) in has_attention.into_iter().enumerate() {
            self.prefix = format!("blk.{layer}.");
            self.hyper_connection("hc_attn");
            if has_attention {
                self.sparse_attention()
            } else {
                self.delta_net()
            }
            self.hyper_connection("hc_ffn");
            self.routed_and_shared_experts(layer);
        }
        if self.blueprint.draft_head {
            self.draft_head(
                ["norm", "down", "up"]
                    .map(|part| [format!("output_hc_{part}"), format!("nextn.hc_head_{part}")]),
            );
        }
    }

    fn qwen35(&mut self) {
        let &Blueprint { architecture, hidden, shared_width, .. } = self.blueprint;
        self.norm("output_norm", hidden);
        for (layer, has_attention) in self.hybrid().into_iter().enumerate() {
            self.prefix = format!("blk.{layer}.");
            self.norm("attn_norm", hidden);
            if has_attention {
                self.gated_attention()
            } else {
                self.delta_net()
            }
            self.norm("post_attention_norm", hidden);
            if architecture == Architecture::Qwen35Moe {
                self.routed_and_shared_experts(layer);
            } else {
                self.sizes(&[("feed_forward_length", shared_width)]);
                self.feed_forward("");
            }
        }
        if self.blueprint.draft_head {
            self.draft_head([["output_norm", "nextn.shared_head_norm"].map(String::from)]);
        }
    }

    /// What Qwen's models share outside their blocks. Tells which blocks have attention, a draft head's included.
    fn hybrid(&mut self) -> Vec<bool> {
        let &Blueprint { hidden, vocabulary, layers, attention_interval, draft_head, dense_format, .. } =
            self.blueprint;
        self.sizes(&[("full_attention_interval", attention_interval)]);
        let pairs = self.blueprint.rope_dimensions as i32 / 2;
        self.set("rope.dimension_sections", vec![(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0]);
        let deviation = if draft_head { DOMINANT_EMBEDDING } else { 1.0 };
        self.random("token_embd.weight", dense_format, &[hidden, vocabulary], deviation);
        self.matrix("output", dense_format, &[hidden, vocabulary]);
        (1..=layers)
            .map(|number| number.is_multiple_of(attention_interval))
            .chain(draft_head.then_some(true))
            .collect()
    }

    fn routed_and_shared_experts(&mut self, layer: usize) {
        let &Blueprint { hidden, expert_width, shared_width, mixing_format, .. } = self.blueprint;
        self.sizes(&[
            ("expert_feed_forward_length", expert_width),
            ("expert_shared_feed_forward_length", shared_width),
        ]);
        self.experts(layer);
        self.matrix("ffn_gate_inp_shexp", mixing_format, &[hidden]);
        self.feed_forward("_shexp");
    }

    fn feed_forward(&mut self, suffix: &str) {
        let &Blueprint { hidden, shared_width, dense_format, .. } = self.blueprint;
        self.matrix(&format!("ffn_gate{suffix}"), dense_format, &[hidden, shared_width]);
        self.matrix(&format!("ffn_up{suffix}"), dense_format, &[hidden, shared_width]);
        self.matrix(&format!("ffn_down{suffix}"), dense_format, &[shared_width, hidden]);
    }

    /// Completes the last block as a draft head that passes the embedding on to a copy of the model's own mix,
    /// whose tensors are given with their new names.
    fn draft_head<const N: usize>(&mut self, mix: [[String; 2]; N]) {
        let &Blueprint { hidden, streams, layers, .. } = self.blueprint;
        self.sizes(&[("block_count", layers + 1), ("nextn_predict_layers", 1)]);
        self.norm("nextn.enorm", hidden);
        self.norm("nextn.hnorm", streams * hidden);
        let mut merge = random_values(2 * hidden * hidden, self.seed("merge"), 0.5 / (hidden as f32).sqrt());
        merge.iter_mut().step_by(2 * hidden + 1).for_each(|diagonal| *diagonal += DOMINANT_EMBEDDING);
        let bytes = merge.into_iter().flat_map(f32::to_le_bytes).collect();
        self.push("nextn.eh_proj.weight", Format::F32, &[2 * hidden, hidden], bytes);
        for [original, copy] in mix {
            let (info, data) = self.file.tensor_mut(&format!("{original}.weight")).clone();
            self.push(&format!("{copy}.weight"), info.format, &info.shape, data);
        }
    }

    fn hyper_connection(&mut self, name: &str) {
        let &Blueprint { hidden, streams, low_rank, mixing_format, .. } = self.blueprint;
        self.norm(&format!("{name}_norm"), streams * hidden);
        let parts = [(&*format!("{name}_down"), low_rank), (&*format!("{name}_inject"), streams)];
        self.stacked(&format!("{name}_down_inject"), mixing_format, streams * hidden, &parts, 1);
        self.matrix(&format!("{name}_up"), mixing_format, &[low_rank, streams * hidden]);
    }

    fn ngram(&mut self, layer: usize) {
        let &Blueprint { hidden, streams, heads_per_ngram, ngram_row, dense_format, table_format, .. } =
            self.blueprint;
        let heads = heads_per_ngram * (NGRAM_MULTIPLIERS.len() - 1);
        let sizes: Vec<u64> = (0..heads as u64).map(|head| 101 + 2 * head).collect();
        let offsets: Vec<u64> = (0..heads).map(|head| sizes[..head].iter().sum()).collect();
        let rows = sizes.iter().sum::<u64>() as usize;
        self.sizes(&[
            ("embedding_length_per_layer_input", ngram_row),
            ("ple.ngram_size", NGRAM_MULTIPLIERS.len()),
            ("ple.heads_per_ngram", heads_per_ngram),
            ("ple.conv_kernel", CONV_TAPS),
        ]);
        self.set("ple.layers", vec![layer as i32]);
        self.set("ple.eos_token_id", END_OF_TEXT);
        self.set("ple.layer_multipliers", NGRAM_MULTIPLIERS.to_vec());
        self.set("ple.head_vocab_sizes", sizes);
        self.set("ple.head_offsets", offsets);
        let scale = if table_format == Format::F8E4m3 { 0.25 } else { 1.0 };
        self.random("per_layer_token_embd.weight", table_format, &[ngram_row, rows], 1.0 / scale);
        if table_format == Format::F8E4m3 {
            self.floats("per_layer_token_embd.scale", 1, |_| scale);
        }
        self.prefix = format!("blk.{layer}.");
        self.matrix("ple_key", dense_format, &[heads * ngram_row, streams * hidden]);
        self.matrix("ple_value", dense_format, &[heads * ngram_row, hidden]);
        for name in ["ple_norm_key", "ple_norm_query", "ple_norm_conv"] {
            self.norm(name, streams * hidden);
        }
        self.matrix("ple_conv1d", Format::F16, &[CONV_TAPS, streams * hidden]);
    }

    fn delta_net(&mut self) {
        let &Blueprint { hidden, key_heads, value_heads, state_size, dense_format, mixing_format, .. } =
            self.blueprint;
        let value_width = value_heads * state_size;
        let qkv_width = 2 * key_heads * state_size + value_width;
        self.sizes(&[
            ("ssm.group_count", key_heads),
            ("ssm.time_step_rank", value_heads),
            ("ssm.state_size", state_size),
            ("ssm.inner_size", value_width),
            ("ssm.conv_kernel", CONV_TAPS),
        ]);
        self.stacked(
            "attn_qkv_gate",
            dense_format,
            hidden,
            &[("attn_qkv", qkv_width), ("attn_gate", value_width)],
            1,
        );
        let parts = [("ssm_beta", value_heads), ("ssm_alpha", value_heads)];
        self.stacked("ssm_beta_alpha", mixing_format, hidden, &parts, 1);
        self.matrix("ssm_conv1d", Format::F32, &[CONV_TAPS, qkv_width]);
        // In f64, so that every maths library gives the same bytes.
        self.floats("ssm_a", value_heads, |noise| -0.1 * f64::from(noise).exp() as f32);
        self.floats("ssm_dt.bias", value_heads, |noise| noise);
        self.norm("ssm_norm", state_size);
        self.matrix("ssm_out", dense_format, &[value_width, hidden]);
    }

    /// `query_parts` is 2 if each head's query comes with a gate.
    pub fn attention(&mut self, query_parts: usize) {
        let &Blueprint { hidden, heads, kv_heads, head_size, dense_format, .. } = self.blueprint;
        let kv_width = kv_heads * head_size;
        let parts = [("attn_q", query_parts * heads * head_size), ("attn_k", kv_width), ("attn_v", kv_width)];
        self.stacked("attn_qkv", dense_format, hidden, &parts, 1);
        self.matrix("attn_output", dense_format, &[heads * head_size, hidden]);
    }

    fn gated_attention(&mut self) {
        self.attention(2);
        self.query_and_key_norms();
    }

    fn query_and_key_norms(&mut self) {
        self.norm("attn_q_norm", self.blueprint.head_size);
        self.norm("attn_k_norm", self.blueprint.head_size);
    }

    fn sparse_attention(&mut self) {
        let &Blueprint { hidden, indexer_heads, indexer_size, indexer_budget, mixing_format, .. } =
            self.blueprint;
        self.sizes(&[
            ("attention.indexer.head_count", indexer_heads),
            ("attention.indexer.key_length", indexer_size),
            ("attention.indexer.top_k", indexer_budget),
        ]);
        self.gated_attention();
        self.matrix("indexer.q_proj", mixing_format, &[hidden, indexer_heads * indexer_size]);
        self.matrix("indexer.k_proj", mixing_format, &[hidden, indexer_size]);
        self.norm("indexer.q_norm", indexer_size);
        self.norm("indexer.k_norm", indexer_size);
    }

    pub fn experts(&mut self, layer: usize) {
        let &Blueprint { hidden, experts, expert_width, mixing_format, .. } = self.blueprint;
        let [gate_up, down] = [&self.blueprint.gate_up_formats, &self.blueprint.down_formats]
            .map(|formats| formats[layer % formats.len()]);
        self.sizes(&[("expert_count", experts), ("expert_used_count", self.blueprint.experts_used)]);
        self.matrix("ffn_gate_inp", mixing_format, &[hidden, experts]);
        let parts = [("ffn_gate_exps", expert_width), ("ffn_up_exps", expert_width)];
        self.stacked("ffn_gate_up_exps", gate_up, hidden, &parts, experts);
        self.matrix("ffn_down_exps", down, &[expert_width, hidden, experts]);
    }

    /// Adds `copies` matrices per part, given by name and rows, then merges the parts if the blueprint says so.
    fn stacked(
        &mut self,
        merged: &str,
        format: Format,
        columns: usize,
        parts: &[(&str, usize)],
        copies: usize,
    ) {
        let shape = |rows| if copies == 1 { vec![columns, rows] } else { vec![columns, rows, copies] };
        parts.iter().for_each(|&(name, rows)| self.matrix(name, format, &shape(rows)));
        if self.blueprint.merged {
            let separate = self.file.tensors.split_off(self.file.tensors.len() - parts.len());
            let mut data = Vec::new();
            for copy in 0..copies {
                for (_, part) in &separate {
                    data.extend(&part[copy * part.len() / copies..][..part.len() / copies]);
                }
            }
            let rows = parts.iter().map(|&(_, rows)| rows).sum();
            self.push(&format!("{merged}.weight"), separate[0].0.format, &shape(rows), data);
        }
    }

    pub fn matrix(&mut self, name: &str, format: Format, shape: &[usize]) {
        self.random(&format!("{name}.weight"), format, shape, 1.0 / (shape[0] as f32).sqrt());
    }

    pub fn norm(&mut self, name: &str, len: usize) {
        self.floats(&format!("{name}.weight"), len, |noise| 1.0 + 0.1 * noise);
    }

    pub fn random(&mut self, name: &str, format: Format, shape: &[usize], deviation: f32) {
        let fitting = [format, Format::Q8_0].into_iter().find(|format| format.row_bytes(shape[0]).is_some());
        let format = fitting.unwrap_or(Format::F16);
        self.push(
            name,
            format,
            shape,
            random_blocks(format, shape.iter().product(), self.seed(name), deviation),
        );
    }

    pub fn floats(&mut self, name: &str, len: usize, from_noise: impl Fn(f32) -> f32) {
        let values = random_values(len, self.seed(name), 1.0).into_iter().map(from_noise);
        self.push(name, Format::F32, &[len], values.flat_map(f32::to_le_bytes).collect());
    }

    fn seed(&self, name: &str) -> u64 {
        let bytes = self.prefix.bytes().chain(name.bytes());
        bytes.fold(self.blueprint.seed, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
    }

    fn push(&mut self, name: &str, format: Format, shape: &[usize], data: Vec<u8>) {
        let info = TensorInfo { name: format!("{}{name}", self.prefix), shape: shape.to_vec(), format };
        self.file.tensors.push((info, data));
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.file.metadata.set(format!("{}.{key}", self.architecture), value);
    }

    pub fn sizes(&mut self, sizes: &[(&str, usize)]) {
        sizes.iter().for_each(|&(key, size)| self.set(key, size as u32));
    }
}
