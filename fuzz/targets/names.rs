//! What a user may type for a model, and the folders of other programs in which it is looked for.
//!
//! The first line is the name or the address. Each further one is a file under an empty home folder: its path, and
//! after a tab its contents.
#![no_main]

use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use varve_fuzz::{scratch, use_scratch_home, write_seeds};
use varve_hub::{Addition, FoundFiles, Name, parse_address, redact_urls};

/// These name other folders, which an input must not choose.
const POINTERS: [&str; 2] = [".lmstudio-home-pointer", "settings.json"];
const INPUTS: [&str; 9] = [
    "https://huggingface.co/o/r/blob/main/Q4/m%20é-00001-of-00002.gguf?download=true",
    "hf.co/o/r/tree/main/a/b",
    "www.huggingface.co/o/r:latest?show_file_info=m.Q8_0.gguf#a",
    "http://me:key@[::1]:81/o/r/resolve/abc/m.gguf",
    "granite",
    "o/r:q4_k\n.cache/huggingface/hub/models--o--r/refs/main\tb\n\
     .cache/huggingface/hub/models--o--r/snapshots/a/m-Q4_K.gguf\n\
     .cache/huggingface/hub/models--o--r/snapshots/b/Q8/m-Q8_0-00001-of-00002.gguf",
    "o/r:mmproj\n.lmstudio/models/o/r/m.Q4_K_M.gguf\n.lmstudio/models/o/r/mmproj-F16.gguf\n.lmstudio/models/o/r/mtp-İ.GGUF",
    "o/r\n.cache/llama.cpp/o_r_m-Q5_0.gguf\n.cache/llama.cpp/imatrix.gguf",
    "m\nollama/manifests/registry.ollama.ai/library/m/latest\t{\"layers\":[{\"mediaType\":\"application/vnd.ollama.image.model\",\
     \"digest\":\"sha256:1111111111111111111111111111111111111111111111111111111111111111\"}]}",
];

static HOME: LazyLock<PathBuf> = LazyLock::new(use_scratch_home);

fn is_inside(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_)))
}

fn check_name(text: &str) {
    let _ = parse_address(text, "https");
    redact_urls(text);
    let Ok(name) = text.parse::<Name>() else { return };
    // The store makes a folder's name of it, and `varve list` shows it to be typed again.
    assert!(is_inside(name.to_string().as_ref()), "{name}");
    for name in [name.addition(Addition::DraftHead), Some(name)].into_iter().flatten() {
        assert_eq!(name.to_string().parse::<Name>().unwrap().to_string(), name.to_string());
    }
}

fn check_folders(typed: &str, files: &str) {
    scratch("home");
    for line in files.lines().filter(|line| !POINTERS.iter().any(|name| line.contains(name))) {
        let (path, contents) = line.split_once('\t').unwrap_or((line, ""));
        if is_inside(path.as_ref()) && !path.is_empty() {
            let path = HOME.join(path);
            let _ = fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, contents));
        }
    }
    let found = FoundFiles::scan();
    for file in found.models().chain(found.find(typed)) {
        assert!(file.path.strip_prefix(&*HOME).is_ok_and(is_inside), "{file:?}");
        assert!(found.find(&file.name).is_some(), "{file:?}");
    }
}

fn init() {
    LazyLock::force(&HOME);
    write_seeds("names", INPUTS);
}

fuzz_target!(init: init(), |data: &[u8]| {
    let text = String::from_utf8_lossy(data);
    let (typed, files) = text.split_once('\n').unwrap_or((&text, ""));
    check_name(typed);
    if !files.is_empty() {
        check_folders(typed, files);
    }
});
