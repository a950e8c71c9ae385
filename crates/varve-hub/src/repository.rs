//! What a model's name stands for, and which files of a repository make up that model.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::catalogue::last_part;
use crate::{Entry, Error, catalogue};

/// Taken when a repository has several GGUFs and the user names none.
const USUAL_QUANT: &str = "Q4_K_M";
/// What an import reads, besides the safetensors.
const CHECKPOINT_FILES: [&str; 4] =
    ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"];

/// A model as the user names it.
#[derive(Clone, Debug)]
pub enum Name {
    /// One of the catalogue, by its name or by its repository.
    Listed(&'static Entry),
    /// `owner/repo[:QUANT]`.
    Repository {
        /// `owner/repo`.
        repository: String,
        /// Part of the GGUF's name.
        quant: Option<String>,
    },
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (repository, quant) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let is_listed = |entry: &&Entry| {
            let [listed, asked] = [entry.quant.as_deref(), quant].map(|quant| quant.map(str::to_lowercase));
            let by_repository = entry.repository.eq_ignore_ascii_case(repository) && listed == asked;
            entry.name.eq_ignore_ascii_case(text) || by_repository && !entry.is_extra
        };
        if let Some(entry) = catalogue().iter().find(is_listed) {
            return Ok(Name::Listed(entry));
        }
        if repository.split('/').count() == 2 && repository.split('/').chain(quant).all(is_plain) {
            return Ok(Name::Repository { repository: repository.into(), quant: quant.map(String::from) });
        }
        let known: Vec<&str> = catalogue().iter().map(|entry| entry.name.as_str()).collect();
        Err(Error::UnknownModel { name: text.to_owned(), known: known.join(", ") })
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Name::Listed(entry) => f.write_str(&entry.name),
            Name::Repository { repository, quant: None } => f.write_str(repository),
            Name::Repository { repository, quant: Some(quant) } => write!(f, "{repository}:{quant}"),
        }
    }
}

/// Whether `part` is safe both in a URL and as a file's name.
pub(crate) fn is_plain(part: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.+".contains(c);
    !part.is_empty() && !part.starts_with('.') && part.chars().all(is_allowed)
}

/// The shards of the GGUF that `quant` names, or else the files of a checkpoint that can be imported.
pub(crate) fn choose_files<'a>(
    paths: &[&'a str],
    quant: Option<&str>,
    model_type: Option<&str>,
) -> Result<Vec<&'a str>, String> {
    let paths = paths.iter().copied().filter(|path| path.split('/').all(is_plain));
    let mut models = BTreeMap::<&str, Vec<&str>>::new();
    for path in paths.clone() {
        let is_extra = |stem: &&str| {
            let name = last_part(stem).to_lowercase();
            name.contains("mmproj") || name.starts_with("mtp-") || name.starts_with("imatrix")
        };
        if let Some(stem) = path.strip_suffix(".gguf").filter(|stem| !is_extra(stem)) {
            models.entry(without_shard_number(stem)).or_default().push(path);
        }
    }
    if models.is_empty() {
        if quant.is_some() || model_type != Some(crate::import::ARCHITECTURE) {
            return Err("it holds no GGUF, and only granitemoe safetensors can be imported".into());
        }
        let is_read = |path: &&str| {
            CHECKPOINT_FILES.contains(path) || path.ends_with(".safetensors") && !path.contains('/')
        };
        return Ok(paths.filter(is_read).collect());
    }
    let words = |name: &str| format!("-{}-", name.to_lowercase().replace('.', "-"));
    let wanted = quant.or(Some(USUAL_QUANT).filter(|_| models.len() > 1)).map_or("-".into(), words);
    let mut found: Vec<_> =
        models.iter().filter(|(stem, _)| words(last_part(stem)).contains(&wanted)).collect();
    if found.len() > 1 {
        found.retain(|(stem, _)| words(last_part(stem)).ends_with(&wanted));
    }
    let [(_, shards)] = found[..] else {
        let names: Vec<&str> = models.keys().map(|stem| last_part(stem)).collect();
        return Err(format!("add :QUANT with the end of exactly one of these names: {}", names.join(", ")));
    };
    let mut shards = shards.clone();
    shards.sort_unstable();
    Ok(shards)
}

/// Takes `-00001-of-00003` off the end.
fn without_shard_number(stem: &str) -> &str {
    let is_number = |word: &str| word.len() == 5 && word.bytes().all(|byte| byte.is_ascii_digit());
    match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [count, "of", number, rest] if is_number(count) && is_number(number) => rest,
        _ => stem,
    }
}
