//! The names by which clients ask for the models.

use std::path::Path;

use anyhow::{Result, ensure};
use varve_hub::{Name, model_stem, redact_urls};
use varve_server::ModelConfig;

use crate::model_arg;

/// The catalogue's name for `text`, if that is one of its models in any spelling.
pub fn catalogue_name(text: &str) -> Option<String> {
    match text.parse() {
        Ok(Name::Listed(entry)) if !entry.is_extra => Some(entry.name.clone()),
        _ => None,
    }
}

/// Gives a name of its own to each of the `models` that has none, after its source as it was typed. A server's only
/// model keeps the name in its file. That would not do for several, since all sizes of a model have the same.
pub fn assign(models: &mut [ModelConfig], sources: &[&Path]) -> Result<()> {
    let mut taken: Vec<String> = Vec::new();
    for name in models.iter().filter_map(|model| model.name.as_deref()) {
        ensure!(!taken.contains(&name.to_lowercase()), "two models have the name {name}; give each its own");
        taken.push(name.to_lowercase());
    }
    let is_alone = models.len() == 1;
    let short_names: Vec<String> = sources.iter().map(|source| short_name(source)).collect();
    // A model that has a name leaves its file's name to a second offer of that file.
    let unnamed = models.iter().zip(&short_names).filter(|(model, _)| model.name.is_none());
    let wanted: Vec<&String> = unnamed.map(|(_, short)| short).collect();
    for ((model, source), short) in models.iter_mut().zip(sources).zip(&short_names) {
        model.aliases = vec![short.clone(), source.to_string_lossy().into_owned()];
        if model.name.is_some() || is_alone {
            continue;
        }
        let is_shared = wanted.iter().filter(|other| other.eq_ignore_ascii_case(short)).count() > 1;
        let folder = source.parent().and_then(Path::file_name).filter(|_| is_shared);
        let base = folder.map_or(short.clone(), |folder| format!("{}/{short}", folder.display()));
        let mut candidates =
            (1..).map(|number| if number == 1 { base.clone() } else { format!("{base}-{number}") });
        model.name = candidates.find(|name| !taken.contains(&name.to_lowercase()));
        taken.extend(model.name.as_deref().map(str::to_lowercase));
    }
    Ok(())
}

/// The name on the hub, or that of the file or the folder.
fn short_name(source: &Path) -> String {
    if let Some(file) = model_arg::found(source) {
        return file.name;
    }
    if let Ok(Some(name)) = model_arg::name_of(source) {
        return name.to_string();
    }
    let last = source.file_name().unwrap_or(source.as_os_str()).to_string_lossy();
    redact_urls(model_stem(&last).unwrap_or(&last))
}

#[cfg(test)]
mod tests {
    use varve_engine::Options;

    use super::*;

    /// The names for these sources. `NAME=` before one is its `--model-name`.
    fn names(sources: &str) -> Result<String> {
        let (names, sources): (Vec<_>, Vec<_>) = (sources.split(' '))
            .map(|word| {
                word.split_once('=').map_or((None, word), |(name, source)| (Some(name.to_owned()), source))
            })
            .map(|(name, source)| (name, Path::new(source)))
            .unzip();
        let model = |name| ModelConfig {
            name,
            ..ModelConfig::new(Box::new(|_| Err(String::new())), Options::default())
        };
        let mut models: Vec<_> = names.into_iter().map(model).collect();
        assign(&mut models, &sources)?;
        Ok(models.iter().map(|model| model.name.as_deref().unwrap_or("-")).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn each_of_several_models_gets_a_name_of_its_own() {
        assert_eq!(names("granite").unwrap(), "-");
        assert_eq!(names("GRANITE a/b:Q8_0 /m/x-00001-of-00002.gguf /m/y").unwrap(), "granite a/b:Q8_0 x y");
        assert_eq!(
            names("/a/model.gguf /b/model.gguf /c/b/model.gguf").unwrap(),
            "a/model b/model b/model-2"
        );
        assert_eq!(names("/m/x.gguf X=/m/y.gguf").unwrap(), "x-2 X");
        assert_eq!(names("cold=/m/x.gguf /m/x.gguf cool=a/b:Q8_0 a/b:Q8_0").unwrap(), "cold x cool a/b:Q8_0");
        assert!(names("x=granite X=coder").unwrap_err().to_string().contains("two models have the name X"));
    }
}
