//! Settings files. A key of varve's TOML is a flag of `varve serve`, so the two cannot drift apart.

pub mod addresses;
mod document;
pub mod offers;
pub mod strata;
#[cfg(test)]
mod tests;

use std::any::TypeId;
use std::error::Error;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::error::ContextKind;
use clap::{Arg, Command};
use varve_hub::{Name, is_page_address, redact_urls};

use crate::{model_arg, text_file};
use document::Key;

/// The positional argument, which a file sets like a flag.
pub const MODEL: &str = "model";
/// Of the TOML file. One that names none has this version.
pub const VERSION: u32 = 1;
/// Letter case matters in their values.
const VERBATIM: [&str; 2] = [API_KEY, "model-name"];
const API_KEY: &str = "api-key";
/// The TOML table that has a table for each model.
const MODELS: &str = "models";
/// The flags that cannot differ between the models of one server.
const SERVER_WIDE: &str = "host port open api-key no-api-key allow-host allow-origin allow-image-host queue drain models-max \
    threads conversation-cache-mib conversation-dir conversation-dir-mib kernel-generation wait-on-host no-self-test";

/// All that a file says.
#[derive(Default)]
pub struct Settings {
    /// Those outside any table. There is a `model` for each item of its list.
    pub common: Vec<Setting>,
    /// In the file's order.
    pub tables: Vec<ModelTable>,
}

/// A table `[models.NAME]`.
pub struct ModelTable {
    /// NAME, as the setting `model`. It is the model itself unless the table has a `model` of its own.
    pub key: Setting,
    pub settings: Vec<Setting>,
}

/// One flag's value as somebody wrote it.
#[derive(Clone)]
pub struct Setting {
    /// Without the dashes.
    pub flag: String,
    /// A list is joined by commas; a switch is `true` or `false`.
    pub value: String,
    /// Where it was written, for messages.
    origin: String,
    /// What a relative path starts from.
    folder: PathBuf,
}

/// Reads varve's TOML, or Strata's JSON, and never writes to it.
pub fn read(path: &Path, serve: &Command) -> Result<Settings> {
    let path = &expand_home(&path.to_string_lossy());
    let text = text_file::read(Some(path))?;
    let keys = document::keys(path, &text)?;
    let folder = path.parent().unwrap_or(path);
    if document::is_json(path, &text) {
        return Ok(Settings { common: strata::from_file(&keys, folder, serve)?, tables: Vec::new() });
    }
    let (versions, keys): (Vec<_>, Vec<_>) = keys.into_iter().partition(|key| key.name == "version");
    for key in versions {
        ensure!(
            key.words()? == [VERSION.to_string()],
            "{}: this varve reads version {VERSION}, not {}; a later file needs a later varve",
            key.origin,
            key.value
        );
    }
    let mut settings = Settings::default();
    for key in &keys {
        if key.name == MODELS {
            ensure!(
                key.value.is_object(),
                "{}: expected a table for each model, as in [models.granite]",
                key.origin
            );
            for table in &key.members {
                settings.tables.push(model_table(table, folder, serve)?);
            }
        } else if key.name == MODEL && key.value.is_array() {
            let list = key.as_text();
            let setting = list.to_setting(MODEL, folder)?;
            settings
                .common
                .extend(list.words()?.into_iter().map(|value| Setting { value, ..setting.clone() }));
        } else {
            settings.common.push(setting(key, folder, serve)?);
        }
    }
    Ok(settings)
}

fn setting(key: &Key, folder: &Path, serve: &Command) -> Result<Setting> {
    match find_arg(serve, &key.name).filter(|_| key.name != "config") {
        Some(arg) if takes_text(arg) => key.as_text().to_setting(flag_of(arg), folder),
        Some(arg) => key.to_setting(flag_of(arg), folder),
        None => bail!("{}: there is no such setting{}", key.origin, suggestion(&key.name, flags_of(serve))),
    }
}

fn model_table(table: &Key, folder: &Path, serve: &Command) -> Result<ModelTable> {
    let Key { spelling, origin, .. } = table;
    ensure!(table.value.is_object(), "{origin}: expected a table of settings, as in [models.granite]");
    let mut settings = Vec::new();
    for key in &table.members {
        ensure!(
            !key.value.is_object(),
            "{origin}: a name with a dot needs quotes, as in [models.\"{spelling}.{}\"]",
            key.spelling
        );
        ensure!(key.name != MODEL || !key.value.is_array(), "{}: a table is for one model", key.origin);
        let setting = setting(key, folder, serve)?;
        ensure!(
            !has(SERVER_WIDE, &setting.flag),
            "{}: this holds for all models; move it above the first table",
            key.origin
        );
        settings.push(setting);
    }
    let key = Setting {
        flag: MODEL.into(),
        value: spelling.clone(),
        origin: origin.clone(),
        folder: folder.into(),
    };
    Ok(ModelTable { key, settings })
}

/// Whether a list of names that are separated by spaces has this one.
fn has(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|listed| listed == name)
}

/// By its flag or by another spelling of that.
pub fn find_arg<'a>(verb: &'a Command, flag: &str) -> Option<&'a Arg> {
    let is_alias = |arg: &Arg| arg.get_all_aliases().is_some_and(|aliases| aliases.contains(&flag));
    verb.get_arguments().find(|arg| flag_of(arg) == flag || is_alias(arg))
}

fn takes_text(arg: &Arg) -> bool {
    let kind = arg.get_value_parser().type_id();
    kind == TypeId::of::<String>() || kind == TypeId::of::<PathBuf>()
}

pub fn flag_of(arg: &Arg) -> &str {
    arg.get_long().unwrap_or(arg.get_id().as_str())
}

fn flags_of(verb: &Command) -> impl Iterator<Item = &str> {
    verb.get_arguments().filter_map(Arg::get_long).chain([MODEL])
}

/// The end of a sentence about `unknown`; empty if nothing is like it.
fn suggestion<'a>(unknown: &str, known: impl Iterator<Item = &'a str>) -> String {
    let scored = known.map(|name| (strsim::jaro(unknown, name), name));
    let best = scored.filter(|&(score, _)| score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0));
    best.map_or(String::new(), |(_, name)| format!("; did you mean {name}?"))
}

fn expand_home(path: &str) -> PathBuf {
    shellexpand::path::tilde_with_context(path, std::env::home_dir).into_owned()
}

impl Setting {
    /// The word that sets `arg` on a command line; none for a switch that is off or for an empty value.
    pub fn to_word(&self, arg: &Arg) -> Result<Option<OsString>> {
        self.spell(arg).with_context(|| self.origin.clone())
    }

    /// The value of a `model`, as it would be typed.
    fn to_model(&self) -> Result<PathBuf> {
        let model = self.check_characters().and_then(|()| {
            ensure!(!self.value.trim().is_empty(), "the value is empty");
            self.to_path()
        });
        model.with_context(|| self.origin.clone())
    }

    fn check_characters(&self) -> Result<()> {
        // "C:\new" is valid TOML and JSON, with a line break in it.
        ensure!(
            !self.value.contains(char::is_control),
            "the value holds a control character; write a path's \\ as / or \\\\"
        );
        Ok(())
    }

    fn spell(&self, arg: &Arg) -> Result<Option<OsString>> {
        let flag = self.flag.as_str();
        let value = self.value.trim();
        self.check_characters()?;
        if !arg.get_action().takes_values() {
            let is_on = switch(value).with_context(|| format!("expected true or false, got {value:?}"))?;
            return Ok(is_on.then(|| format!("--{flag}").into()));
        }
        ensure!(
            flag != API_KEY || value.split(',').all(|key| !key.trim().is_empty()),
            "an API key cannot be empty; give a key, or remove this setting to serve without one"
        );
        if value.is_empty() {
            return Ok(None);
        }
        let mut word = OsString::from(format!("--{flag}="));
        if arg.get_value_parser().type_id() == TypeId::of::<PathBuf>() {
            word.push(self.to_path()?);
            return Ok(Some(word));
        }
        let is_list = arg.get_value_delimiter().is_some() || flag == "gpu";
        let mut clean = if is_list {
            value.split(',').map(str::trim).collect::<Vec<_>>().join(",")
        } else {
            value.into()
        };
        if !VERBATIM.contains(&flag) {
            clean = clean.to_lowercase();
        }
        check(arg, &clean).with_context(|| format!("{:?} is no valid value", redact_urls(value)))?;
        word.push(clean);
        Ok(Some(word))
    }

    fn to_path(&self) -> Result<PathBuf> {
        let value = self.value.trim();
        let path = self.folder.join(expand_home(value));
        let takes_name = [MODEL, "mtp", "mmproj"].contains(&self.flag.as_str());
        let may_be_name = takes_name && !path.exists();
        Ok(match (self.flag.as_str(), value.parse()) {
            (MODEL, Ok(Name::Listed(_))) => value.into(),
            ("mtp" | "mmproj", Ok(Name::Listed(entry))) if entry.is_extra => value.into(),
            _ if may_be_name && is_page_address(value) => value.into(),
            _ if value.contains("://") => bail!("expected a path or a name, not a URL"),
            (_, Ok(Name::Repository { .. })) if may_be_name && !value.ends_with(".gguf") => value.into(),
            (MODEL, _) if may_be_name && model_arg::found(value.as_ref()).is_some() => value.into(),
            _ => std::path::absolute(path)?,
        })
    }
}

fn switch(value: &str) -> Option<bool> {
    match value.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

/// Runs `arg`'s own parser alone, so that its complaint can be given with the line.
fn check(arg: &Arg, value: &str) -> Result<()> {
    let alone = Arg::new("value").value_parser(arg.get_value_parser().clone()).allow_hyphen_values(true);
    let command =
        Command::new("").disable_help_flag(true).arg(alone.value_delimiter(arg.get_value_delimiter()));
    let complaint = |error: clap::Error| match (error.source(), error.get(ContextKind::ValidValue)) {
        (Some(cause), _) => cause.to_string(),
        (None, Some(valid)) => format!("expected one of {valid}"),
        (None, None) => error.kind().to_string(),
    };
    command.try_get_matches_from(["", value]).map(drop).map_err(|error| anyhow!(complaint(error)))
}
