//! A GGUF's header, through to its tokenizer, chat format, program and plan, and to a few tokens on the CPU.
//!
//! The input is the header. Constant weights follow it, so that no mutation is spent on them.
#![no_main]

use std::sync::LazyLock;

use fastrand::Rng;
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use varve_engine::{Engine, Model, Options, Request};
use varve_fuzz::{is_new, on_cpu, shrunk, two_gpus, write_seeds};
use varve_gguf::{Gguf, Metadata, TensorInfo, Value, Writer};
use varve_model::testing::Blueprint;
use varve_quant::Format;
use varve_text::{ChatFormat, ChatTemplate, Conversation, Message, Role, Tokenizer};

const FILE_BYTES: usize = 1 << 20;
/// Finite and small in every format.
const WEIGHT_BYTE: u8 = 0x11;
const TEXT: &str = "Hi  é🌊 12's\n<|im_end|>";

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

fn seeds() -> Vec<Vec<u8>> {
    let blueprints = [
        Blueprint { draft_head: true, ..Blueprint::qwen4exp() },
        Blueprint { merged: true, ..Blueprint::qwen4exp() },
        Blueprint { draft_head: true, ..Blueprint::qwen35moe() },
        Blueprint::qwen35(),
        Blueprint::granitemoe(),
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
    files.push(owner().vision_encoder_file());
    let infos = |tensors: Vec<(TensorInfo, _)>| tensors.into_iter().map(|(info, _)| info).collect::<Vec<_>>();
    files.into_iter().map(|file| header(&file.metadata, &infos(file.tensors)).unwrap()).collect()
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

/// Back ends trust a program, so whatever loads must also run.
fn check_program(model: Model) {
    let _ = varve_engine::plan(model.clone(), &two_gpus(), &Options::default());
    if let Ok(engine) = Engine::start(model, &on_cpu(32), &|_| {}) {
        let _ = engine.generate(Request::new(vec![0; 9], 3)).and_then(|response| response.wait());
    }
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
    let infos: Vec<_> = gguf.tensors().iter().map(|tensor| &tensor.info).collect();
    if let Some(model) = model.filter(|_| is_new(format!("{shapes:?} {infos:?}"))) {
        check_program(model);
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
        Value::String(text) => text.truncate(text.floor_char_boundary(rng.usize(..=text.len()))),
        Value::I32(number) => *number = odd_number(rng) as i32,
        Value::U32(number) if rng.bool() => *number = odd_number(rng) as u32,
        other => *other = odd_number(rng).into(),
    }
}

/// A valid header that differs in one value, one tensor, or one size wherever that occurs.
fn altered(data: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let gguf = open(data)?;
    let mut metadata = gguf.metadata().clone();
    let mut infos: Vec<_> = gguf.tensors().iter().map(|tensor| tensor.info.clone()).collect();
    let (key, value) = rng.choice(gguf.metadata().iter())?;
    let mut value = value.clone();
    let tensor = rng.choice(0..infos.len())?;
    match (rng.u8(..8), &mut value) {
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
