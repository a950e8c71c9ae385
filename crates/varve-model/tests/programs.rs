//! Irregular files give the right program, and impossible ones an error that names the cause.

use varve_device::{Attention, Program};
use varve_gguf::{Gguf, TensorInfo, Value};
use varve_model::Model;
use varve_model::testing::{Blueprint, ModelFile};
use varve_quant::Format;

fn altered(change: impl FnOnce(&mut ModelFile)) -> ModelFile {
    let mut file = Blueprint::qwen4exp().file();
    change(&mut file);
    file
}

fn with_keys(keys: &[(&str, Value)]) -> ModelFile {
    altered(|file| {
        keys.iter().for_each(|(key, value)| file.metadata.set(format!("qwen4exp.{key}"), value.clone()))
    })
}

fn attention(program: &Program) -> &Attention {
    program.layers.iter().find_map(|layer| layer.attention()).unwrap()
}

fn assert_refused(file: &ModelFile, cause: &str) {
    let message = file.load().map(|_| ()).expect_err(cause).to_string();
    assert!(message.contains(cause), "expected {cause:?} in: {message}");
}

#[test]
fn merged_matrices_are_slices_of_the_file() {
    let gguf = Blueprint { merged: true, ..Blueprint::qwen4exp() }.file().to_gguf();
    let merged = varve_model::Model::load(&gguf).unwrap().program;
    let plain = Blueprint::qwen4exp().model().program;
    let moe = merged.layers[0].moe().unwrap();
    let expected = plain.layers[0].moe().unwrap();
    for expert in 0..moe.experts() {
        assert_eq!(
            (moe.gate.bytes(expert), moe.up.bytes(expert)),
            (expected.gate.bytes(expert), expected.up.bytes(expert))
        );
    }
    assert_eq!(*attention(&merged).value.bytes, *attention(&plain).value.bytes);
    let stored = gguf.tensor("blk.1.attn_qkv.weight").unwrap().data.as_ptr_range();
    assert_eq!(attention(&merged).value.bytes.as_ptr_range().end, stored.end);
}

#[test]
fn granite_takes_its_scales_and_ties_its_head() {
    let program = Blueprint::granitemoe().model().program;
    let residual_scale = program.layers[0].blocks[0].post_step.scale().unwrap();
    let scales =
        [program.embedding.scale, residual_scale, attention(&program).score_scale, program.head.scale];
    assert_eq!(scales, [3.0, 0.75, 0.125, 2.0]);
    assert!(attention(&program).rope.adjacent);
    assert_eq!(program.head.output.bytes.as_ptr(), program.embedding.table.bytes.as_ptr());
}

#[test]
fn published_irregularities_are_accepted() {
    let file = with_keys(&[
        ("attention.compress_ratios", vec![0_u8; 4].into()),
        ("full_attention_interval", 3_u64.into()),
        ("attention.recurrent_layers", vec![true, false, true, false].into()),
        ("nextn_predict_layers", 1_i16.into()),
    ]);
    let program = file.load().unwrap().program;
    let has_attention: Vec<bool> = program.layers.iter().map(|layer| layer.attention().is_some()).collect();
    assert_eq!(has_attention, [false, true, false]);
    assert_eq!(attention(&program).indexer.as_ref().unwrap().block_tokens, 4);
}

#[test]
fn ollama_s_names_give_the_same_program() {
    let mut file = Blueprint::qwen35moe().file();
    let expected = format!("{:?}", file.load().unwrap().program.layers[0].delta_net().unwrap().alpha_bias);
    file.metadata.remove("qwen35moe.full_attention_interval");
    file.metadata.set("qwen35moe.attention.head_count_kv", vec![0, 2, 0, 2]);
    for (info, _) in &mut file.tensors {
        info.name = info.name.replace("ssm_dt.bias", "ssm_dt");
    }
    let program = file.load().unwrap().program;
    let kv_heads: Vec<_> =
        program.layers.iter().map(|layer| layer.attention().map(|op| op.kv_heads)).collect();
    assert_eq!(kv_heads, [None, Some(2), None, Some(2)]);
    assert_eq!(format!("{:?}", program.layers[0].delta_net().unwrap().alpha_bias), expected);
    file.metadata.set("qwen35moe.attention.head_count_kv", vec![0, 2, 0, 1]);
    assert_refused(&file, "the same in all layers");
}

#[test]
fn ollama_s_gpt_oss_is_the_same_program() {
    let mut usual = Blueprint::gpt_oss().file();
    usual.metadata.set("gpt-oss.rope.scaling.factor", 32.0_f32);
    let mut own = ModelFile { tensors: usual.tensors.clone(), ..ModelFile::default() };
    for (key, value) in usual.metadata.iter().filter(|(key, _)| !key.ends_with("feed_forward_length")) {
        own.metadata.set(key.replace("gpt-oss", "gptoss"), value.clone());
    }
    own.metadata.set("general.architecture", "gptoss");
    for (info, _) in &mut own.tensors {
        let name = info.name.replace("attn_output", "attn_out").replace("attn_sinks.weight", "attn_sinks");
        info.name = name.replace("post_attention_norm", "ffn_norm");
    }
    usual.metadata.set("gpt-oss.rope.scaling.type", "yarn");
    let [usual, own] = [usual, own].map(|file| file.load().unwrap().program);
    assert_eq!(attention(&own).rope, attention(&usual).rope);
    assert_eq!(attention(&own).output.affine.biases, attention(&usual).output.affine.biases);
    let windows: Vec<_> = own.layers.iter().map(|layer| layer.attention().unwrap().sliding_window).collect();
    assert_eq!(windows, [Some(20), None, Some(20), None]);
}

#[test]
fn the_rows_of_an_early_qwen3next_file_are_sorted_by_what_they_give() {
    let mut file = Blueprint::qwen35moe().file();
    let plain = file.load().unwrap().program;
    let expected = plain.layers[0].delta_net().unwrap();
    // Two key heads of 32 values, each with two value heads.
    let mut rows = Vec::new();
    for head in 0..2 {
        let parts = [
            (&expected.qkv, 0, 32),
            (&expected.qkv, 64, 32),
            (&expected.qkv, 128, 64),
            (&expected.gate, 0, 64),
        ];
        for (matrix, start, count) in parts {
            rows.extend_from_slice(
                &matrix.slice_rows(start + head * count..start + (head + 1) * count).bytes,
            );
        }
    }
    file.tensors
        .retain(|(info, _)| !matches!(&*info.name, "blk.0.attn_qkv.weight" | "blk.0.attn_gate.weight"));
    let info =
        TensorInfo { name: "blk.0.ssm_in.weight".to_owned(), shape: vec![128, 384], format: Format::Q8_0 };
    file.tensors.push((info, rows));
    let program = file.load().unwrap().program;
    let net = program.layers[0].delta_net().unwrap();
    assert!(*net.qkv.bytes == *expected.qkv.bytes && *net.gate.bytes == *expected.gate.bytes);
    let mut piece = [0; 300];
    net.qkv.bytes.read_at(4300, &mut piece).unwrap();
    assert_eq!(piece, expected.qkv.bytes[4300..4600]);
}

#[test]
fn an_fp8_table_needs_its_scale() {
    let mut file = Blueprint { table_format: Format::F8E4m3, ..Blueprint::qwen4exp() }.file();
    assert_eq!(file.load().unwrap().program.ngram_table.as_ref().unwrap().scale, 0.25);
    file.tensors.retain(|(info, _)| !info.name.ends_with(".scale"));
    assert_refused(&file, "`per_layer_token_embd.scale` is missing");
}

#[test]
fn yarn_slows_the_published_pairs() {
    let mut file =
        Blueprint { head_size: 64, indexer_size: 64, rope_dimensions: 64, ..Blueprint::qwen4exp() }.file();
    file.metadata.set("qwen4exp.rope.freq_base", 1e7_f32);
    let plain = attention(&file.load().unwrap().program).rope.clone();
    assert_eq!(plain.parts, (0..32).map(|pair| pair % 3).collect::<Vec<u8>>());
    file.metadata.set("qwen4exp.rope.scaling.type", "yarn");
    file.metadata.set("qwen4exp.rope.scaling.factor", 4.0_f32);
    file.metadata.set("qwen4exp.rope.scaling.original_context_length", 262_144_u32);
    let program = file.load().unwrap().program;
    let rope = &attention(&program).rope;
    for (pair, ratio) in [(14, 1.0), (18, 0.625), (22, 0.25), (31, 0.25)] {
        assert!((rope.frequencies[pair] / plain.frequencies[pair] - ratio).abs() < 1e-6, "pair {pair}");
    }
    assert!((rope.magnitude - 1.138_629_4).abs() < 1e-6);
    assert_eq!(program.context_length, 1 << 20);
}

#[test]
fn a_rope_factor_without_a_type_is_linear_and_the_attention_factor_is_honoured() {
    let rope_of = |keys: &[(&str, Value)]| attention(&with_keys(keys).load().unwrap().program).rope.clone();
    let plain = rope_of(&[]);
    let quartered: Vec<f32> = plain.frequencies.iter().map(|frequency| frequency / 4.0).collect();
    for key in ["rope.scaling.factor", "rope.scale_linear"] {
        assert_eq!(*rope_of(&[(key, 4.0_f32.into())]).frequencies, quartered);
        let unscaled = rope_of(&[(key, 4.0_f32.into()), ("rope.scaling.type", "none".into())]);
        assert_eq!(unscaled.frequencies, plain.frequencies);
    }
    let factor = ("rope.scaling.attn_factor", Value::from(0.5_f32));
    assert_eq!(rope_of(std::slice::from_ref(&factor)).magnitude, 0.5);
    let yarn = [factor, ("rope.scaling.type", "yarn".into()), ("rope.scaling.factor", 4.0_f32.into())];
    assert!((rope_of(&yarn).magnitude - 0.5 * 1.138_629_4).abs() < 1e-6);
}

#[test]
fn a_key_that_changes_the_maths_is_refused_unless_its_value_changes_nothing() {
    let cases: [(&str, Value, Value); 6] = [
        ("attention.sliding_window", 0_u32.into(), 128_u32.into()),
        ("expert_weights_scale", 1.0_f32.into(), 2.5_f32.into()),
        ("expert_weights_norm", true.into(), false.into()),
        ("swiglu_clamp_exp", vec![0.0_f32; 4].into(), vec![0.0_f32, 7.0, 0.0, 0.0].into()),
        ("rope.scaling.yarn_attn_factor", 1.0_f32.into(), 2.0_f32.into()),
        ("logit_scale", 0.0_f32.into(), 8.0_f32.into()),
    ];
    for (key, neutral, other) in cases {
        with_keys(&[(key, neutral), ("some.unknown.key", 3.into())]).load().unwrap();
        assert_refused(&with_keys(&[(key, other)]), key);
    }
    assert_refused(&altered(|file| file.metadata.set("prism.hadamard.version", 1)), "prism.hadamard.version");
    let scaled = with_keys(&[("attention.scale", 0.25_f32.into())]).load().unwrap();
    assert_eq!(attention(&scaled.program).score_scale, 0.25);
}

#[test]
fn an_unused_tensor_is_refused_in_any_part_that_runs() {
    let with_tensor = |mut file: ModelFile, name: &str| {
        let info = TensorInfo { name: name.to_owned(), shape: vec![1], format: Format::F32 };
        file.tensors.push((info, 2.0_f32.to_le_bytes().to_vec()));
        file
    };
    let blueprint = Blueprint { draft_head: true, images: true, ..Blueprint::qwen4exp() };
    let in_draft_block = format!("blk.{}.attn_q_norm.bias", blueprint.layers);
    for name in [
        "blk.1.hc_attn_down.scale",
        "token_embd.scale",
        "blk.0.exp_probs_b.bias",
        "output.bias",
        "rope_factors_long.weight",
        &in_draft_block,
    ] {
        assert_refused(&with_tensor(blueprint.file(), name), name);
    }
    for name in ["blk.9.attn_q.bias", "v.blk.0.ln1.weight", "cls.output.weight"] {
        with_tensor(blueprint.file(), name).load().unwrap();
    }
    let mut model = blueprint.file().load().unwrap();
    let draft_head = with_tensor(blueprint.file(), &in_draft_block).to_gguf();
    assert!(model.load_draft_head(&draft_head).unwrap_err().to_string().contains(&in_draft_block));
    let encoder = with_tensor(blueprint.vision_encoder_file(), "v.blk.0.ls1.weight").to_gguf();
    assert!(
        model.load_vision_encoder(&encoder, 1..=64).unwrap_err().to_string().contains("v.blk.0.ls1.weight")
    );
}

#[test]
fn sampling_defaults_and_stop_tokens_come_from_the_file() {
    let file = altered(|file| {
        file.metadata.set("general.sampling.top_k", 20_i32);
        file.metadata.set("general.sampling.temp", 1.0_f32);
    });
    let model = file.load().unwrap();
    assert_eq!(
        (model.sampling.top_k, model.sampling.temperature, model.sampling.top_p),
        (Some(20), Some(1.0), None)
    );
    assert_eq!(model.stop_tokens, [256, 258]);
}

#[test]
fn impossible_metadata_names_its_key() {
    let cases: [(&str, Value); 13] = [
        ("block_count", "x".into()),
        ("block_count", 1_000_000_000_u32.into()),
        ("attention.head_count", 0_u32.into()),
        ("attention.head_count_kv", 3_u32.into()),
        ("attention.layer_norm_rms_epsilon", f32::NAN.into()),
        ("attention.compress_ratios", vec![0, 3, 0, 3].into()),
        ("attention.indexer.top_k", 3_u32.into()),
        ("expert_used_count", 9_u32.into()),
        ("rope.dimension_count", 34_u32.into()),
        ("rope.scaling.type", "longrope".into()),
        ("ple.layers", vec![4].into()),
        ("ple.layer_multipliers", vec![1, 2].into()),
        ("ple.head_vocab_sizes", vec![101, 103, 105, 108].into()),
    ];
    for (key, value) in cases {
        assert_refused(&with_keys(&[(key, value)]), key);
    }
    assert_refused(&altered(|file| file.metadata.set("general.architecture", "zz9")), "zz9");
    assert_refused(&altered(|file| file.metadata.set("tokenizer.ggml.eos_token_id", 300)), "eos_token_id");
}

#[test]
fn tiny_tensors_cannot_stand_for_any_number_of_layers() {
    let mut file = Blueprint::inkling2_loop().file();
    let filler = |number| TensorInfo { name: format!("{number}"), shape: vec![1], format: Format::F32 };
    file.tensors.extend((0..1000).map(|number| (filler(number), vec![0; 4])));
    file.metadata.set("inkling2_loop.block_count", 1000);
    assert_refused(&file, "from 1 to 512");
}

#[test]
fn a_bad_tensor_is_named() {
    const NAME: &str = "blk.0.ffn_up_exps.weight";
    assert_refused(&altered(|file| file.tensors.retain(|(info, _)| info.name != NAME)), NAME);
    assert_refused(&altered(|file| file.tensor_mut(NAME).0.shape.swap(0, 1)), NAME);
    assert_refused(&altered(|file| file.tensor_mut(NAME).1[..64].fill(0xff)), "NaN");
    let mut draft_head = with_keys(&[("nextn_predict_layers", 1.into())]);
    draft_head.tensors.retain(|(info, _)| info.name.starts_with("blk.3."));
    assert_refused(&draft_head, "only a draft (MTP) head");
}

#[test]
fn no_key_can_be_missing_or_extreme_enough_to_panic() {
    for blueprint in [
        Blueprint::qwen4exp(),
        Blueprint::qwen35moe(),
        Blueprint::qwen35(),
        Blueprint::qwen3moe(),
        Blueprint::gpt_oss(),
        Blueprint::inkling2_loop(),
        Blueprint::llama(),
        Blueprint::granitemoe(),
    ] {
        let good = Blueprint { layers: 2, ..blueprint }.file();
        let layers = good.load().unwrap().program.layers.len();
        for (key, _) in good.metadata.iter() {
            for value in [
                None,
                Some(0.into()),
                Some((1 << 20).into()),
                Some(u64::MAX.into()),
                Some(vec![u64::MAX; 4].into()),
            ] {
                let mut file = good.clone();
                file.metadata.remove(key);
                value.into_iter().for_each(|value: Value| file.metadata.set(key, value));
                match file.load() {
                    Ok(model) => assert_eq!(model.program.layers.len(), layers, "{key}"),
                    Err(error) => assert!(error.to_string().contains('`'), "{key}: {error}"),
                }
            }
        }
    }
}

#[test]
fn the_fingerprint_is_the_same_in_every_build_and_covers_keys_and_weights() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/oracle/cases/k-quants/model.gguf");
    assert_eq!(Model::load(&Gguf::open(path).unwrap()).unwrap().fingerprint, 1_694_091_806_877_567_848);
    let [plain, other_key, other_weight] = [
        altered(|_| {}),
        with_keys(&[("context_length", 77_u32.into())]),
        altered(|file| file.tensor_mut("token_embd.weight").1[4] ^= 1),
    ]
    .map(|file| file.load().unwrap().fingerprint);
    assert!(plain != other_key && plain != other_weight);
}
