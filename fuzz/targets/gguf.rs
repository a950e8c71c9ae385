//! A GGUF's header, through to its tokenizer, chat format, program and plan, and to a few tokens on the CPU.
//!
//! The input is the header. Constant weights follow it, so that no mutation is spent on them.
#![no_main]

use std::sync::LazyLock;

use fastrand::Rng;
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use varve_engine::{DenseQuant, Engine, KvFormat, Model, Options, Request};
use varve_fuzz::chat_formats::{HARMONY, INKLING};
use varve_fuzz::{TWO_GPUS, is_new, on_cpu, pc_with, shrunk, write_seeds};
use varve_gguf::{Gguf, Metadata, TensorInfo, Value, Writer};
use varve_model::testing::{Blueprint, ModelFile};
use varve_quant::Format;
use varve_text::{ChatFormat, ChatTemplate, Conversation, Message, Role, Tokenizer};

const FILE_BYTES: usize = 1 << 20;
/// Finite and small in every format.
const WEIGHT_BYTE: u8 = 0x11;
const TEXT: &str = "Hi  é🌊 12's\n<|im_end|>";
const ORACLE_CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data/oracle/cases");
/// Keys that an architecture reads if they are there, and that no seed has for all of them.
const RARE_KEYS: &str = "attention.key_length_swa attention.value_length_swa attention.sliding_window_pattern \
    attention.recurrent_layers attention.scale expert_gating_func expert_weights_scale nextn_predict_layers \
    rope.dimension_sections rope.scale_linear rope.scaling.attn_factor rope.scaling.factor rope.scaling.type \
    rope.scaling.original_context_length rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow \
    rope.scaling.yarn_truncate ssm.v_head_reordered";

/// The model for a vision encoder or a draft head.
static OWNER: LazyLock<Model> = LazyLock::new(|| owner().model());

fn owner() -> Blueprint {
    Blueprint { images: true, ..shrunk(Blueprint::qwen4exp()) }
}

fn header(metadata: &Metadata, infos: &[TensorInfo]) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    Writer::new(&mut bytes, metadata, infos).ok()?;
    Some(bytes)
}

/// The same file under another architecture, with its tensors' names changed by `replacements`.
fn renamed(file: &ModelFile, architecture: &str, replacements: &[(&str, &str)]) -> ModelFile {
    let old: &str = file.metadata.get("general.architecture").unwrap();
    let mut new = ModelFile { metadata: Metadata::default(), tensors: file.tensors.clone() };
    file.metadata
        .iter()
        .for_each(|(key, value)| new.metadata.set(key.replace(old, architecture), value.clone()));
    new.metadata.set("general.architecture", architecture);
    for (info, _) in &mut new.tensors {
        replacements.iter().for_each(|(usual, own)| info.name = info.name.replace(usual, own));
    }
    new
}

/// The files that no blueprint describes as they are: Ollama's, an Inkling without a loop, and two chat formats.
fn variants() -> [ModelFile; 3] {
    let names = [
        ("attn_output", "attn_out"),
        ("attn_sinks.weight", "attn_sinks"),
        ("post_attention_norm", "ffn_norm"),
    ];
    let mut gpt_oss = renamed(&shrunk(Blueprint::gpt_oss()).file(), "gptoss", &names);
    HARMONY.apply(&mut gpt_oss.metadata);
    let mut qwen = renamed(&shrunk(Blueprint::qwen35()).file(), "qwen35", &[("ssm_dt.bias", "ssm_dt")]);
    qwen.metadata.set("qwen35.attention.head_count_kv", vec![0, 1]);
    let mut inkling = renamed(&shrunk(Blueprint::inkling2_loop()).file(), "inkling2", &[]);
    inkling.metadata.remove("inkling2.loop.count");
    inkling.tensors.retain(|(info, _)| !info.name.contains(".loop_"));
    INKLING.apply(&mut inkling.metadata);
    [gpt_oss, qwen, inkling]
}

fn seeds() -> Vec<Vec<u8>> {
    let blueprints = [
        Blueprint { draft_head: true, ..Blueprint::qwen4exp() },
        Blueprint { merged: true, ..Blueprint::qwen4exp() },
        Blueprint { draft_head: true, ..Blueprint::qwen35moe() },
        Blueprint::qwen35(),
        Blueprint::granitemoe(),
        Blueprint { affine: true, merged: true, ..Blueprint::qwen35moe() },
        Blueprint::qwen3moe(),
        Blueprint::gpt_oss(),
        Blueprint::inkling2_loop(),
        Blueprint { dense_format: Format::F16, ..Blueprint::llama() },
    ];
    let mut files: Vec<_> = blueprints.into_iter().map(|blueprint| shrunk(blueprint).file()).collect();
    let extras = [
        ("general.alignment", Value::U32(32)),
        ("general.sampling.temp", 1f32.into()),
        ("general.sampling.top_k", 20i32.into()),
        ("tokenizer.ggml.bos_token_id", 256u32.into()),
        ("tokenizer.ggml.add_bos_token", true.into()),
        ("qwen4exp.rope.scaling.type", "yarn".into()),
        ("qwen4exp.rope.scaling.factor", 2f32.into()),
        ("qwen4exp.rope.scaling.original_context_length", 512u32.into()),
        ("tokenizer.ggml.merges", vec!["H i"].into()),
    ];
    let metadata = &mut files[1].metadata;
    extras.into_iter().for_each(|(key, value)| metadata.set(key, value));
    let mut tokens: Vec<&str> = metadata.get("tokenizer.ggml.tokens").unwrap();
    tokens[260] = "Hi";
    let tokens = Value::from(tokens);
    metadata.set("tokenizer.ggml.tokens", tokens);
    files.extend(variants());
    let cases = ["inkling2-loop", "nvfp4", "qwen3", "qwen3next"];
    let cases = cases.map(|case| Gguf::open(format!("{ORACLE_CASES}/{case}/model.gguf")).unwrap());
    let header_of = |gguf: Gguf| header(gguf.metadata(), &infos_of(&gguf)).unwrap();
    let mut seeds: Vec<_> = files.iter().map(ModelFile::to_gguf).chain(cases).map(header_of).collect();
    for seed in &seeds {
        let gguf = open(seed).unwrap();
        check_text(gguf.metadata()).unwrap();
        assert!(check_program(Model::load(&gguf).unwrap(), 0), "a seed does not run");
    }
    seeds.push(header_of(owner().vision_encoder_file().to_gguf()));
    seeds
}

fn infos_of(gguf: &Gguf) -> Vec<TensorInfo> {
    gguf.tensors().iter().map(|tensor| tensor.info.clone()).collect()
}

fn open(header: &[u8]) -> Option<Gguf> {
    let mut file = vec![WEIGHT_BYTE; FILE_BYTES];
    file.get_mut(..header.len())?.copy_from_slice(header);
    Gguf::from_bytes(file).ok()
}

fn check_text(metadata: &Metadata) -> Option<()> {
    let tokenizer = Tokenizer::load(metadata).ok()?;
    tokenizer.decode(&tokenizer.encode_prompt(TEXT));
    let format = ChatFormat::new(ChatTemplate::load(metadata).ok()?, &tokenizer).ok()?;
    let conversation = Conversation { messages: vec![Message::new(Role::User, TEXT)], ..Default::default() };
    format.prompt(&conversation, &tokenizer, 1000).ok().map(drop)
}

/// Back ends trust a program, so whatever loads must also run. `seed` picks the options. Returns whether it started.
fn check_program(model: Model, seed: u32) -> bool {
    let mut rng = Rng::with_seed(seed.into());
    let [mut planned, mut run] = [Options::default(), on_cpu(32)];
    if seed % 2 == 1 {
        run.plan.kv = rng.choice(KvFormat::ALL).unwrap();
        run.plan.prefill = Some(4);
        run.model.dense_quant = rng.choice([DenseQuant::None, DenseQuant::Q8_0]).unwrap();
        run.model.rope_scale = (rng.u8(..4) == 0).then_some(2.0);
        planned.model = run.model.clone();
        planned.plan.kv = run.plan.kv;
        planned.plan.cpu_layers = rng.bool().then_some(1);
    }
    let gpus = rng.choice([TWO_GPUS, &["rx6800"], &["rx7900xt"], &["gtx1070"]]).unwrap();
    let _ = varve_engine::plan(model.clone(), &pc_with(gpus), &planned);
    let Ok(engine) = Engine::start(model, &run, &|_| {}) else { return false };
    let _ = engine.generate(Request::new(vec![0; 9], 3)).and_then(|response| response.wait());
    true
}

fuzz_target!(init: write_seeds("gguf", seeds()), |data: &[u8]| {
    let _ = Gguf::from_bytes(data.to_vec());
    let Some(gguf) = open(data) else { return };
    let (texts, shapes): (Vec<_>, Vec<_>) = gguf.metadata().iter().partition(|(key, _)| key.starts_with("tok"));
    if is_new(format!("{texts:?}")) {
        check_text(gguf.metadata());
    }
    let mut owner = OWNER.clone();
    let is_extra = owner.load_vision_encoder(&gguf, 1..=4).is_ok() || owner.load_draft_head(&gguf).is_ok();
    let model = Model::load(&gguf).ok().or(is_extra.then_some(owner));
    if let Some(model) = model.filter(|_| is_new(format!("{shapes:?} {:?}", infos_of(&gguf)))) {
        check_program(model, crc32fast::hash(data));
    }
});

fn odd_number(rng: &mut Rng) -> u64 {
    let bits = if rng.bool() { rng.u32(..8) } else { rng.u32(..=64) };
    1u64.unbounded_shl(bits).wrapping_add_signed(rng.i64(-1..=1))
}

fn alter(value: &mut Value, rng: &mut Rng) {
    match value {
        Value::Array(items) if items.is_empty() || rng.u8(..4) == 0 => {
            items.truncate(rng.usize(..=items.len()))
        }
        Value::Array(items) if rng.u8(..4) == 0 => items.extend_from_within(rng.usize(..items.len())..),
        Value::Array(items) => {
            let at = rng.usize(..items.len());
            alter(&mut items[at], rng);
        }
        Value::F32(number) => {
            *number = rng.choice([0.0, -1.0, 1.0, 1e-45, 3e38, f32::NAN, f32::INFINITY]).unwrap()
        }
        Value::Bool(flag) => *flag = !*flag,
        Value::String(text) => text.truncate(text.floor_char_boundary(rng.usize(..=text.len()))),
        Value::I32(number) => *number = odd_number(rng) as i32,
        Value::U32(number) if rng.bool() => *number = odd_number(rng) as u32,
        other => *other = odd_number(rng).into(),
    }
}

/// A valid header that differs in one key, one tensor, or one size wherever that occurs.
fn altered(data: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let gguf = open(data)?;
    let mut metadata = gguf.metadata().clone();
    let mut infos = infos_of(&gguf);
    let (key, value) = rng.choice(gguf.metadata().iter())?;
    let mut value = value.clone();
    let tensor = rng.choice(0..infos.len())?;
    match (rng.u8(..12), &mut value) {
        (0, _) => drop(metadata.remove(key)),
        (1, _) => drop(infos.remove(tensor)),
        (2, _) => infos[tensor].format = rng.choice(Format::ALL)?,
        (3, _) => *rng.choice(&mut infos[tensor].shape)? = rng.usize(1..300),
        (4, &mut Value::U32(old)) => {
            let new = rng.u32(1..130);
            let sizes = infos.iter_mut().flat_map(|info| &mut info.shape);
            sizes.filter(|size| **size == old as usize).for_each(|size| *size = new as usize);
            let twins = gguf.metadata().iter().filter(|(_, other)| **other == Value::U32(old));
            twins.for_each(|(key, _)| metadata.set(key, new));
        }
        (5, _) => {
            let architecture: &str = gguf.metadata().get("general.architecture").ok()?;
            let key = rng.choice(RARE_KEYS.split_whitespace().collect::<Vec<_>>())?;
            let values = [value, "yarn".into(), 2f32.into(), rng.u32(..66).into(), vec![true, false].into()];
            let value = rng.choice(values)?;
            metadata.set(format!("{architecture}.{key}"), value);
        }
        (6, _) => {
            let TensorInfo { name, shape, .. } = &infos[tensor];
            let (ending, skipped) = rng.choice([(".scale", 2), (".input_scale", 2), (".bias", 1)])?;
            let shape = shape.iter().skip(skipped).chain(&[1]).copied().collect();
            infos.push(TensorInfo { name: name.replace(".weight", ending), shape, format: Format::F32 });
        }
        // Some sizes may differ from layer to layer.
        (7, Value::U32(size)) => metadata.set(key, vec![*size; rng.usize(1..8)]),
        _ => {
            alter(&mut value, rng);
            metadata.set(key, value);
        }
    }
    header(&metadata, &infos)
}

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mut rng = Rng::with_seed(seed.into());
    match rng.bool().then(|| altered(&data[..size], &mut rng)).flatten().filter(|new| new.len() <= max_size) {
        Some(new) => {
            data[..new.len()].copy_from_slice(&new);
            new.len()
        }
        None => fuzzer_mutate(data, size, max_size),
    }
});
