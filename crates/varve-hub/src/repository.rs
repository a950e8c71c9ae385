//! What a model's name stands for, and which files of a repository make up that model.

use std::collections::BTreeMap;
use std::str::FromStr;

use varve_gguf::Gguf;

use crate::catalogue::{gguf_stem, last_part};
use crate::import::MODEL_TYPES;
use crate::{Entry, Error, catalogue, page_address};

/// Taken when a repository has several GGUFs and the user names none.
const USUAL_QUANT: &str = "Q4_K_M";
/// The words that continue a format's name, so that `Q4_K` does not choose `Q4_K_M`.
const FORMAT_SUFFIXES: [&str; 14] =
    ["0", "1", "4", "8", "k", "s", "m", "l", "p", "xl", "xxl", "xs", "xxs", "nl"];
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
        if let Some(name) = page_address::to_name(text) {
            let refusal = |cause| Error::Repository { repository: crate::redact_urls(text), cause };
            return name.map_err(refusal)?.parse();
        }
        let (repository, quant) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let is_listed = |entry: &&Entry| {
            let [listed, asked] = [entry.quant.as_deref(), quant].map(|quant| quant.map(str::to_lowercase));
            let by_repository = entry.repository.eq_ignore_ascii_case(repository) && listed == asked;
            entry.name.eq_ignore_ascii_case(text) || by_repository && !entry.is_extra
        };
        if let Some(entry) = catalogue().iter().find(is_listed) {
            return Ok(Name::Listed(entry));
        }
        let is_repository = repository.split('/').count() == 2 && repository.split('/').all(is_plain);
        if is_repository && quant.is_none_or(is_file_name) {
            return Ok(Name::Repository { repository: repository.into(), quant: quant.map(String::from) });
        }
        let known: Vec<&str> = catalogue().iter().map(|entry| entry.name.as_str()).collect();
        Err(Error::UnknownModel { name: crate::redact_urls(text), known: known.join(", ") })
    }
}

/// A file that goes with a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addition {
    /// For `--mtp`.
    DraftHead,
    /// For `--mmproj`.
    VisionEncoder,
}

impl Addition {
    /// The word by which its files are known. As a quant, it means the repository's usual file of this kind.
    fn word(self) -> &'static str {
        match self {
            Addition::DraftHead => "mtp",
            Addition::VisionEncoder => "mmproj",
        }
    }

    /// What the file or the quant with this name is; `None` for a model.
    pub(crate) fn of(stem: &str) -> Option<Self> {
        let name = last_part(stem).to_lowercase();
        let is_draft_head = name.starts_with("mtp-") || name == "mtp";
        if name.contains("mmproj") {
            Some(Addition::VisionEncoder)
        } else {
            is_draft_head.then_some(Addition::DraftHead)
        }
    }

    /// The best of a repository's files of this kind. A draft head's precision cannot change an answer.
    fn usual<'a>(self, stems: &[&'a str]) -> Result<&'a str, String> {
        let (what, formats) = match self {
            Addition::DraftHead => ("draft head", ["Q8_0", "BF16", "F16"]),
            Addition::VisionEncoder => ("vision encoder", ["F16", "BF16", "F32"]),
        };
        let stems: Vec<&str> = stems.iter().copied().filter(|stem| Self::of(stem) == Some(self)).collect();
        match stems[..] {
            [] => Err(format!("it holds no {what} in a file of its own")),
            [only] => Ok(only),
            _ => {
                formats.iter().find_map(|format| best_match(&stems, format)).ok_or_else(|| ambiguous(&stems))
            }
        }
    }
}

impl Name {
    /// The name of this model's draft head or vision encoder. A name that is of such a file already stays as it is.
    /// `None` if the catalogue knows that there is none.
    pub fn addition(&self, kind: Addition) -> Option<Name> {
        match self {
            Name::Listed(entry) if entry.is_extra => Some(self.clone()),
            Name::Listed(entry) => {
                let name = if kind == Addition::DraftHead { &entry.mtp } else { &entry.mmproj };
                name.as_ref()?.parse().ok()
            }
            Name::Repository { quant: Some(quant), .. } if Addition::of(quant).is_some() => {
                Some(self.clone())
            }
            Name::Repository { repository, .. } => {
                Some(Name::Repository { repository: repository.clone(), quant: Some(kind.word().to_owned()) })
            }
        }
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

/// Whether a file can be stored under this name without leaving its folder, and is not a hidden one.
fn is_file_name(name: &str) -> bool {
    let forbidden = if cfg!(windows) { r#"/\<>:"|?*"# } else { r"/\" };
    let is_hidden = name.starts_with('.') || Gguf::is_system_file(name);
    !name.is_empty() && !is_hidden && !name.contains(|c: char| c.is_control() || forbidden.contains(c))
}

/// The shards of the GGUF that `quant` names, or else the files of a checkpoint that can be imported.
pub(crate) fn choose_files<'a>(
    paths: &[&'a str],
    quant: Option<&str>,
    model_type: Option<&str>,
) -> Result<Vec<&'a str>, String> {
    let paths = paths.iter().copied().filter(|path| path.split('/').all(is_file_name));
    let mut ggufs = BTreeMap::<&str, Vec<&str>>::new();
    for path in paths.clone() {
        if let Some(stem) = model_stem(path).filter(|stem| !is_importance_matrix(stem)) {
            ggufs.entry(stem).or_default().push(path);
        }
    }
    let has_model = ggufs.keys().any(|stem| !is_addition(stem));
    if !has_model && quant.is_none() && model_type.is_some_and(|kind| MODEL_TYPES.contains(&kind)) {
        let is_read = |path: &&str| {
            CHECKPOINT_FILES.contains(path) || path.ends_with(".safetensors") && !path.contains('/')
        };
        return Ok(paths.filter(is_read).collect());
    }
    if ggufs.is_empty() {
        return Err(format!(
            "it holds no GGUF, and only {} safetensors can be imported",
            MODEL_TYPES.join(" and ")
        ));
    }
    let stems: Vec<&str> = ggufs.keys().copied().collect();
    let mut shards = ggufs.remove(choose_stem(&stems, quant)?).unwrap_or_default();
    shards.sort_unstable();
    match gguf_stem(shards[0]).and_then(split_shard_name) {
        Some(ShardName { model, count }) if count != shards.len() => {
            Err(format!("it holds {} files of {model}, which has {count} shards", shards.len()))
        }
        _ => Ok(shards),
    }
}

/// The one of a repository's GGUFs that `quant` names, each given as its [`model_stem`].
pub(crate) fn choose_stem<'a>(stems: &[&'a str], quant: Option<&str>) -> Result<&'a str, String> {
    let wanted = quant.and_then(Addition::of);
    if let Some(kind) = wanted.filter(|kind| quant.is_some_and(|it| it.eq_ignore_ascii_case(kind.word()))) {
        return kind.usual(stems);
    }
    // A vision encoder or a draft head is chosen only by a name that says so, or where there is no model.
    let wants_addition = wanted.is_some() || stems.iter().all(|stem| is_addition(stem));
    let stems: Vec<&str> =
        stems.iter().copied().filter(|stem| wants_addition || !is_addition(stem)).collect();
    match (quant, &stems[..]) {
        (None, [only]) => Ok(only),
        _ => best_match(&stems, quant.unwrap_or(USUAL_QUANT)).ok_or_else(|| ambiguous(&stems)),
    }
}

fn ambiguous(stems: &[&str]) -> String {
    format!("add :QUANT with the end of exactly one of these names: {}", stems.join(", "))
}

fn is_addition(stem: &str) -> bool {
    Addition::of(stem).is_some()
}

pub(crate) fn is_importance_matrix(stem: &str) -> bool {
    let name = last_part(stem).to_lowercase();
    name.starts_with("imatrix") || name.ends_with(".imatrix")
}

/// How well `:QUANT` fits a GGUF's path. An earlier field counts for more.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Match {
    is_whole_name: bool,
    is_in_file_name: bool,
    /// It does not follow an underscore, which may also be the middle of a longer format's name.
    starts_clearly: bool,
    is_at_end: bool,
}

/// The one stem that `quant` fits better than any other.
fn best_match<'a>(stems: &[&'a str], quant: &str) -> Option<&'a str> {
    let best = stems.iter().filter_map(|stem| match_quant(stem, quant)).max()?;
    let mut found = stems.iter().filter(|stem| match_quant(stem, quant) == Some(best));
    found.next().copied().filter(|_| found.next().is_none())
}

/// Looks for the words of `quant` in a row, whatever separates them.
fn match_quant(stem: &str, quant: &str) -> Option<Match> {
    let is_separator = |c: char| !c.is_alphanumeric();
    let stem = stem.to_lowercase();
    let quant = gguf_stem(quant).unwrap_or(quant).to_lowercase();
    let wanted: Vec<&str> = quant.split(is_separator).filter(|word| !word.is_empty()).collect();
    let words: Vec<&str> = stem.split(is_separator).filter(|word| !word.is_empty()).collect();
    let offset = |word: &str| word.as_ptr().addr() - stem.as_ptr().addr();
    let matches = words.windows(wanted.len().max(1)).filter(|run| *run == wanted).filter_map(|run| {
        let last = run[run.len() - 1];
        let before = &stem[..offset(run[0])];
        let after = &stem[offset(last) + last.len()..];
        let next_word = after.strip_prefix('_').and_then(|rest| rest.split(is_separator).next());
        let is_cut = next_word.is_some_and(|word| FORMAT_SUFFIXES.contains(&word));
        (!is_cut).then_some(Match {
            is_whole_name: before.is_empty() && after.is_empty(),
            is_in_file_name: !after.contains('/'),
            starts_clearly: !before.ends_with('_'),
            is_at_end: after.is_empty(),
        })
    });
    matches.max()
}

/// A GGUF's name or path without its extension and its shard's number. `None` for any other file.
pub fn model_stem(path: &str) -> Option<&str> {
    gguf_stem(path).map(|stem| split_shard_name(stem).map_or(stem, |shard| shard.model))
}

/// The parts of `MODEL-00001-of-00003`.
struct ShardName<'a> {
    model: &'a str,
    count: usize,
}

fn split_shard_name(stem: &str) -> Option<ShardName<'_>> {
    let is_number = |word: &str| word.len() == 5 && word.bytes().all(|byte| byte.is_ascii_digit());
    match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [count, "of", number, model] if is_number(count) && is_number(number) => {
            Some(ShardName { model, count: count.parse().ok()? })
        }
        _ => None,
    }
}
