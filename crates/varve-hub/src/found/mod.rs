//! The GGUFs that other programs have downloaded. They run from where they are, and their folders are only read.

mod folders;

use std::collections::HashSet;
use std::path::PathBuf;

use crate::Name;
use crate::repository::{Addition, choose_stem};

/// A GGUF in another program's folder. Nothing is known of its contents.
#[derive(Clone, Debug)]
pub struct FoundFile {
    /// What [`FoundFiles::find`] takes for it.
    pub name: String,
    /// The program whose folder it is in.
    pub program: &'static str,
    /// Its first shard.
    pub path: PathBuf,
    /// Its vision encoder, if the program keeps that under a name which does not say so.
    pub vision_encoder: Option<PathBuf>,
    /// `owner/repo`, if its place tells that.
    repository: Option<String>,
    /// Its path in that repository, or else its file's name, without the extension and the shard's number.
    stem: String,
}

/// All that is in the folders of Hugging Face, llama.cpp, LM Studio and Ollama.
pub struct FoundFiles(Vec<FoundFile>);

impl FoundFiles {
    /// Lists the folders where the environment says that they are. One that cannot be read counts as empty.
    pub fn scan() -> Self {
        let mut files = folders::all_files();
        // Of the same file in two snapshots or folders, the first counts.
        let mut seen = HashSet::new();
        files.retain(|file| seen.insert((file.repository.clone(), file.stem.clone())));
        let mut found = FoundFiles(files);
        for index in 0..found.0.len() {
            if let Some(name) = found.short_name(&found.0[index]) {
                found.0[index].name = name;
            }
        }
        found
    }

    /// Those that are not named like a vision encoder or a draft head.
    pub fn models(&self) -> impl Iterator<Item = &FoundFile> {
        self.0.iter().filter(|file| Addition::of(&file.stem).is_none())
    }

    /// The file with this name, or the one that `owner/repo[:QUANT]` chooses among those of that repository.
    pub fn find(&self, text: &str) -> Option<&FoundFile> {
        let name = text.parse::<Name>().ok();
        let is_named = |file: &&FoundFile| {
            let is_same_name = |other: Name| {
                name.as_ref().is_some_and(|it| it.to_string().eq_ignore_ascii_case(&other.to_string()))
            };
            [Some(file.name.as_str()), file.name.strip_suffix(":latest")]
                .iter()
                .flatten()
                .any(|it| it.eq_ignore_ascii_case(text))
                || file.name.parse().is_ok_and(is_same_name)
        };
        self.0.iter().find(is_named).or_else(|| match name.as_ref()? {
            Name::Repository { repository, quant } => self.in_repository(repository, quant.as_deref()),
            Name::Listed(entry) => self.in_repository(&entry.repository, entry.quant.as_deref()),
        })
    }

    fn in_repository(&self, repository: &str, quant: Option<&str>) -> Option<&FoundFile> {
        // Older releases of llama.cpp put the repository into the file's name.
        let prefix = format!("{}_", repository.replace('/', "_")).to_lowercase();
        let is_candidate = |file: &&FoundFile| {
            let is_inside = match &file.repository {
                Some(own) => own.eq_ignore_ascii_case(repository),
                None => file.stem.to_lowercase().starts_with(&prefix),
            };
            is_inside && Addition::of(&file.stem) == quant.and_then(Addition::of)
        };
        let candidates: Vec<&FoundFile> = self.0.iter().filter(is_candidate).collect();
        let stems: Vec<&str> = candidates.iter().map(|file| file.stem.as_str()).collect();
        let chosen = choose_stem(&stems, quant).ok()?;
        candidates.into_iter().find(|file| file.stem == chosen)
    }

    /// `owner/repo:QUANT`, where the quant is as little of the end of the file's name as tells it from the others.
    fn short_name(&self, file: &FoundFile) -> Option<String> {
        let repository = file.repository.as_deref()?;
        let stem = file.stem.replace('/', "-");
        let starts = stem.rmatch_indices(['-', '.']).map(|(at, _)| at + 1);
        let chooses_it =
            |quant: &&str| self.in_repository(repository, Some(quant)).is_some_and(|it| it.path == file.path);
        starts.map(|start| &stem[start..]).find(chooses_it).map(|quant| format!("{repository}:{quant}"))
    }
}
