//! The files of a conversation folder, with right checksums, through to an engine that goes on from them.
//!
//! The input's first byte picks a model with or without recurrent state, whose engine has saved some
//! conversations. Records follow: a kind, an id, a length as u16, and so many bytes. An even kind replaces an
//! index. An odd one is laid over a piece, from the offset in its first two bytes on.
#![no_main]

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use varve_engine::{Engine, Error, Model, Request};
use varve_fuzz::{on_cpu, scratch, shrunk, write_seeds};
use varve_model::testing::Blueprint;

const HEADER_BYTES: usize = 40;
const CONTEXT: usize = 160;

/// Contents by extension and id.
type Files = BTreeMap<(String, u64), Vec<u8>>;

struct Saved {
    model: Model,
    key: u64,
    files: Files,
}

static SAVED: LazyLock<[Saved; 2]> =
    LazyLock::new(|| [Blueprint::qwen4exp(), Blueprint::granitemoe()].map(|plan| save(shrunk(plan).model())));

/// Answers prompts of these lengths, each the start of the longer ones. Gives the tokens that were reused.
fn converse(model: &Model, folder: &Path, lengths: &[usize]) -> usize {
    let mut options = on_cpu(CONTEXT);
    (options.machine.conversation_dir, options.plan.conversation_cache_mib) =
        (Some(folder.to_owned()), Some(8));
    let engine = Engine::start(model.clone(), &options, &|_| {}).unwrap();
    let answer = |&length: &usize| match engine.generate(Request::new(vec![7; length], 2)).unwrap().wait() {
        Ok((_, summary)) => summary.reused_tokens,
        // A piece may hold any number.
        Err(Error::NonFiniteLogits { .. }) => 0,
        Err(error) => panic!("{error}"),
    };
    lengths.iter().map(answer).sum()
}

fn save(model: Model) -> Saved {
    let folder = scratch("conversation");
    converse(&model, &folder, &[20, 66]);
    let mut key = 0;
    let mut files = Files::new();
    for path in fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()) {
        let (stem, extension) = path.file_name().unwrap().to_str().unwrap().split_once('.').unwrap();
        let Some(numbers) = stem.split_once('-') else { continue };
        let id;
        [key, id] = <[_; 2]>::from(numbers).map(|hex| u64::from_str_radix(hex, 16).unwrap());
        files.insert((extension.to_owned(), id), fs::read(&path).unwrap().split_off(HEADER_BYTES));
    }
    Saved { model, key, files }
}

fn check(data: &[u8]) -> usize {
    let Some((&which, mut records)) = data.split_first() else { return 0 };
    let Saved { model, key, files } = &SAVED[usize::from(which % 2)];
    let mut files = files.clone();
    while let Some((&[kind, id, low, high], rest)) = records.split_first_chunk() {
        let bytes;
        (bytes, records) = rest.split_at(rest.len().min(u16::from_le_bytes([low, high]).into()));
        if kind % 2 == 0 {
            files.insert(("index".to_owned(), id.into()), bytes.to_vec());
        } else if let Some((&offset, patch)) = bytes.split_first_chunk() {
            let piece = files.entry(("piece".to_owned(), id.into())).or_default();
            let start = usize::from(u16::from_le_bytes(offset)).min(piece.len());
            piece.splice(start..piece.len().min(start + patch.len()), patch.iter().copied());
        }
    }
    let folder = scratch("conversation");
    for ((extension, id), bytes) in files {
        let words = [2, crc32fast::hash(&bytes)].map(u32::to_le_bytes);
        let numbers = [*key, id, bytes.len() as u64].map(u64::to_le_bytes);
        let file = [b"VARVECNV", words.as_flattened(), numbers.as_flattened(), &bytes].concat();
        fs::write(folder.join(format!("{key:016x}-{id:016x}.{extension}")), file).unwrap();
    }
    converse(model, &folder, &[22, 68])
}

fn init() {
    let mut seeds = Vec::new();
    for (which, Saved { files, .. }) in SAVED.iter().enumerate() {
        assert!(check(&[which as u8]) >= 86, "the files are read back");
        for ((extension, id), bytes) in files {
            let (kind, bytes) = if extension == "index" { (0, &bytes[..]) } else { (1, &[0; 10][..]) };
            seeds.push(
                [&[which as u8, kind, *id as u8][..], &(bytes.len() as u16).to_le_bytes(), bytes].concat(),
            );
        }
    }
    write_seeds("conversation", seeds);
}

fuzz_target!(init: init(), |data: &[u8]| {
    check(data);
});
