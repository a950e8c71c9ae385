//! A damaged file gets one message that names the cause.

use std::fs;

use tempfile::TempDir;
use varve_engine::{Error, Request};
use varve_model::testing::{Blueprint, ModelFile};

use crate::harness::{Backend, fails, varve};

on_every_backend!(non_finite_logits_are_an_error_and_never_a_token);

#[test]
fn what_a_failed_download_leaves_is_named() {
    let good = Blueprint::qwen4exp().file().to_bytes();
    let zeroed = |from: usize, to: usize| [&good[..from], &vec![0; to - from], &good[to..]].concat();
    let patched = |at: usize, bytes: &[u8]| [&good[..at], bytes, &good[at + bytes.len()..]].concat();
    let size = good.len();
    let cases = [
        (Vec::new(), "empty"),
        (b"\n<!DOCTYPE html><html>403</html>".to_vec(), "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "LFS pointer"),
        (b"PK\x03\x04 an archive".to_vec(), "magic"),
        (good[..12].to_vec(), "truncated"),
        (good[..3000].to_vec(), "truncated"),
        (good[..size / 2].to_vec(), "truncated"),
        (good[..size - 100].to_vec(), "truncated"),
        (zeroed(0, size), "starts with zeros"),
        (zeroed(3000, size), "filled with zeros"),
        (zeroed(size / 2, size), "zero bytes in a row"),
        (zeroed(size / 2, size / 2 + size / 10), "zero bytes in a row"),
        (patched(4, &99_u32.to_le_bytes()), "version 99"),
        (patched(8, &(1_u64 << 40).to_le_bytes()), "number of tensors"),
        (patched(16, &(1_u64 << 40).to_le_bytes()), "number of metadata keys"),
        (patched(24, &(1_u64 << 60).to_le_bytes()), "length of a string"),
    ];
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    for (bytes, cause) in cases {
        fs::write(&path, bytes).unwrap();
        fails(&mut Backend::CPU.logits_command(&path, &[1], &folder), 1, cause);
    }
}

#[test]
fn shards_that_do_not_make_a_model_are_named() {
    let folder = TempDir::new().unwrap();
    let file = Blueprint::granitemoe().file();
    let inspect = || varve("inspect", folder.path());
    fails(&mut inspect(), 1, "holds no GGUF model");
    let shards = file.write_shards(folder.path(), 3);
    let others = file.write_shards(folder.path(), 2);
    fs::remove_file(&others[0]).unwrap();
    fs::rename(&others[1], &shards[1]).unwrap();
    fails(&mut inspect(), 1, "shard 2 of 2 of another split");
    fs::remove_file(&shards[1]).unwrap();
    fails(&mut inspect(), 1, "shard 2 of 3 is missing");
    fs::rename(&shards[2], folder.path().join("renamed.gguf")).unwrap();
    fails(&mut inspect(), 1, "several models (model, renamed.gguf)");
    fails(&mut varve("inspect", &folder.path().join("renamed.gguf")), 1, "one of 3 shards");
}

/// Spoils the end of a tensor, where opening a model does not look.
pub fn spoiled(blueprint: &Blueprint, tensor: &str) -> ModelFile {
    let mut file = blueprint.file();
    let data = &mut file.tensor_mut(tensor).1;
    let start = data.len() - 256;
    data[start..].fill(0xff);
    file
}

fn non_finite_logits_are_an_error_and_never_a_token(backend: Backend) {
    let cases = [
        (Blueprint::qwen4exp(), "output.weight"),
        (Blueprint::qwen4exp(), "blk.0.attn_qkv.weight"),
        (Blueprint::granitemoe(), "blk.0.attn_v.weight"),
    ];
    for (blueprint, tensor) in cases {
        let folder = TempDir::new().unwrap();
        let file = spoiled(&blueprint, tensor);
        fails(
            &mut backend.logits_command(&file.write(folder.path()), &[1, 2], &folder),
            1,
            "NaN or infinite",
        );
        let engine = backend.engine(file.load().unwrap(), |_| {});
        let result = engine.generate(Request::new(vec![1, 2], 1)).unwrap().wait();
        assert!(matches!(result, Err(Error::NonFiniteLogits { position: 1 })), "{tensor}: {result:?}");
    }
}
