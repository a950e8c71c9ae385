//! Where each program keeps its models, and how it lays them out.

use std::path::{Path, PathBuf};
use std::{env, fs};

use serde_json::Value;
use varve_gguf::Gguf;
use walkdir::WalkDir;

use super::FoundFile;
use crate::checksums::is_sha256;
use crate::hub::{MAIN_BRANCH, cache_folder, user_caches, variable};
use crate::model_stem;
use crate::repository::is_importance_matrix;

/// No repository keeps its GGUFs deeper than this, and a folder that is not what it seems is not searched for long.
const MAX_DEPTH: usize = 4;
/// A larger file is no manifest, setting or pointer, whatever its place says.
const MAX_TEXT_BYTES: u64 = 1 << 20;
/// Where the manifests of Ollama's own library are, whose models have names without these two parts.
const OLLAMA_LIBRARY: [&str; 2] = ["registry.ollama.ai/", "library/"];

pub fn all_files() -> Vec<FoundFile> {
    let mut files = Vec::new();
    files.extend(cache_folder().iter().flat_map(|cache| of_hub_cache(cache, "Hugging Face")));
    // Recent releases of llama.cpp lay their folder out as Hugging Face does, and older ones have no subfolders.
    if let Some(cache) = llama_cpp_folder() {
        files.extend(of_hub_cache(&cache, "llama.cpp"));
        files.extend(ggufs(&cache, 1, "llama.cpp", None));
    }
    for models in lm_studio_folders() {
        for (repository, folder) in entries(&models, 2).filter(|(name, _)| name.contains('/')) {
            files.extend(ggufs(&folder, MAX_DEPTH, "LM Studio", Some(&repository)));
        }
    }
    for models in ollama_folders() {
        let manifests = entries(&models.join("manifests"), 4);
        files.extend(manifests.filter_map(|(name, manifest)| of_ollama(&models, &name, &manifest)));
    }
    files
}

fn llama_cpp_folder() -> Option<PathBuf> {
    let caches = if cfg!(windows) { variable("LOCALAPPDATA").map(PathBuf::from) } else { user_caches() };
    variable("LLAMA_CACHE").map(PathBuf::from).or_else(|| Some(caches?.join("llama.cpp")))
}

/// LM Studio's own folder may have been moved, and so may the models within it.
fn lm_studio_folders() -> Vec<PathBuf> {
    let Some(user) = env::home_dir() else { return Vec::new() };
    let moved = read_text(&user.join(".lmstudio-home-pointer")).map(|text| PathBuf::from(text.trim()));
    let homes = moved.into_iter().chain([user.join(".lmstudio"), user.join(".cache/lm-studio")]);
    let folders = |home: PathBuf| {
        let chosen = read_json(&home.join("settings.json"))["downloadsFolder"].as_str().map(PathBuf::from);
        chosen.into_iter().chain([home.join("models")])
    };
    homes.flat_map(folders).collect()
}

/// On Linux, Ollama's service has a user of its own.
fn ollama_folders() -> Vec<PathBuf> {
    if let Some(folder) = variable("OLLAMA_MODELS") {
        return vec![folder.into()];
    }
    let users = env::home_dir().into_iter().chain(cfg!(unix).then(|| "/usr/share/ollama".into()));
    users.map(|user| user.join(".ollama/models")).collect()
}

/// A repository is `models--OWNER--REPO`, and has a folder for each commit in `snapshots`. The main branch goes first.
fn of_hub_cache(cache: &Path, program: &'static str) -> Vec<FoundFile> {
    let mut files = Vec::new();
    for (name, folder) in entries(cache, 1) {
        let Some(repository) = name.strip_prefix("models--").map(|it| it.replacen("--", "/", 1)) else {
            continue;
        };
        let main = read_text(&folder.join("refs").join(MAIN_BRANCH)).unwrap_or_default();
        let mut snapshots: Vec<_> = entries(&folder.join("snapshots"), 1).collect();
        snapshots.sort_by_key(|(commit, _)| commit != main.trim());
        for (_, snapshot) in snapshots {
            files.extend(ggufs(&snapshot, MAX_DEPTH, program, Some(&repository)));
        }
    }
    files
}

/// A manifest is `HOST/OWNER/MODEL/TAG`, and names its files in `blobs` by their hashes.
fn of_ollama(models: &Path, manifest_name: &str, manifest: &Path) -> Option<FoundFile> {
    let layers = read_json(manifest)["layers"].take();
    let blob = |kind: &str| {
        let media_type = format!("application/vnd.ollama.image.{kind}");
        let layer = layers.as_array()?.iter().find(|layer| layer["mediaType"] == media_type)?;
        let hash = layer["digest"].as_str()?.strip_prefix("sha256:").filter(|hash| is_sha256(hash))?;
        Some(models.join("blobs").join(format!("sha256-{hash}")))
    };
    let (model, tag) = manifest_name.rsplit_once('/')?;
    let model = OLLAMA_LIBRARY.iter().fold(model, |model, part| model.strip_prefix(part).unwrap_or(model));
    let name = format!("{model}:{tag}");
    let vision_encoder = blob("projector");
    Some(FoundFile {
        stem: name.clone(),
        name,
        program: "Ollama",
        path: blob("model")?,
        vision_encoder,
        repository: None,
    })
}

/// Every shard counts as a file, and the first comes first.
fn ggufs(folder: &Path, depth: usize, program: &'static str, repository: Option<&str>) -> Vec<FoundFile> {
    let describe = |(name, path): (String, PathBuf)| {
        let stem = model_stem(&name).filter(|stem| !is_importance_matrix(stem) && path.is_file())?.to_owned();
        let name =
            repository.map_or(stem.clone(), |repository| format!("{repository}:{}", stem.replace('/', "-")));
        Some(FoundFile {
            name,
            program,
            path,
            vision_encoder: None,
            repository: repository.map(String::from),
            stem,
        })
    };
    entries(folder, depth).filter_map(describe).collect()
}

/// What lies up to `depth` levels below a folder, in order, each with its relative path written with `/`.
fn entries(folder: &Path, depth: usize) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let root = folder.to_owned();
    let walk = WalkDir::new(folder).min_depth(1).max_depth(depth).follow_links(true).sort_by_file_name();
    let is_shown = |entry: &walkdir::DirEntry| !Gguf::is_system_file(&entry.file_name().to_string_lossy());
    walk.into_iter().flatten().filter(is_shown).filter_map(move |entry| {
        let parts = entry.path().strip_prefix(&root).ok()?.iter().map(|part| part.to_str());
        Some((parts.collect::<Option<Vec<_>>>()?.join("/"), entry.into_path()))
    })
}

/// Null for a file that is absent or no JSON.
fn read_json(path: &Path) -> Value {
    serde_json::from_str(&read_text(path).unwrap_or_default()).unwrap_or_default()
}

/// `None` for anything but a small file. Reading a pipe or a device might never end.
fn read_text(path: &Path) -> Option<String> {
    fs::metadata(path).ok().filter(|found| found.is_file() && found.len() <= MAX_TEXT_BYTES)?;
    fs::read_to_string(path).ok()
}
