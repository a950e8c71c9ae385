//! What the fuzz targets share.

pub mod chat_formats;
pub mod json;
pub mod server;

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};
use std::{env, fs};

use varve_engine::{GpuSelection, Hardware, Options};
use varve_model::testing::Blueprint;

/// Puts valid inputs into the target's corpus. libFuzzer reads that after the target's `init`.
pub fn write_seeds(target: &str, seeds: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&corpus).unwrap();
    for (number, seed) in seeds.into_iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
    }
}

/// Returns an empty temporary folder, and removes any earlier one of that name.
pub fn scratch(name: &str) -> PathBuf {
    let folder = env::temp_dir().join("varve-fuzz").join(name);
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// Makes an empty folder the user's home, so that no input leads to real models. Call it before any thread starts.
pub fn use_scratch_home() -> PathBuf {
    let home = scratch("home");
    // SAFETY: no other thread reads the environment yet.
    unsafe {
        ["XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH", "LLAMA_CACHE"]
            .into_iter()
            .for_each(|name| env::remove_var(name));
        env::set_var("HOME", &home);
        env::set_var("VARVE_HOME", home.join("varve"));
        env::set_var("OLLAMA_MODELS", home.join("ollama"));
    }
    home
}

/// Whether this process has not seen `key` before. Targets use it to avoid repeating slow checks.
pub fn is_new(key: impl Hash) -> bool {
    static SEEN: LazyLock<Mutex<HashSet<u64>>> = LazyLock::new(Mutex::default);
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    SEEN.lock().unwrap().insert(hasher.finish())
}

/// About the smallest model that has every kind of layer of its architecture.
pub fn shrunk(blueprint: Blueprint) -> Blueprint {
    Blueprint {
        vocabulary: 272,
        hidden: 32,
        layers: 2,
        heads: 1,
        kv_heads: 1,
        experts: 3,
        experts_used: 2,
        expert_width: 32,
        key_heads: 1,
        value_heads: 1,
        indexer_heads: 1,
        streams: blueprint.streams.min(2),
        ..blueprint
    }
}

/// One thread and no GPU.
pub fn on_cpu(context: usize) -> Options {
    let mut options = Options::default();
    options.plan.gpus = GpuSelection::None;
    options.plan.threads = Some(1);
    options.plan.max_context = Some(context);
    options
}

pub const TWO_GPUS: &[&str] = &["rtx3060", "rtx3090@x4"];

/// A PC to plan for.
pub fn pc_with(gpus: &[&str]) -> Hardware {
    let gpu = |(index, name): (usize, &str)| varve_engine::Gpu { index, ..name.parse().unwrap() };
    let gpus = gpus.iter().copied().enumerate().map(gpu).collect();
    Hardware { gpus, ..Hardware::typical(8, 64 << 30) }
}
