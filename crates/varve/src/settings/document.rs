//! The top-level keys of a TOML or JSON file, each with its line.

use std::fmt;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::Value;

use super::Setting;

pub struct Key {
    /// In lower case, with dashes for underscores.
    pub name: String,
    /// As it is written.
    pub spelling: String,
    pub value: Value,
    /// File, line and spelling.
    pub origin: String,
}

pub fn is_json(path: &Path, text: &str) -> bool {
    text.trim_start().starts_with('{') || path.extension().is_some_and(|it| it.eq_ignore_ascii_case("json"))
}

pub fn keys(path: &Path, text: &str) -> Result<Vec<Key>> {
    let pairs = if is_json(path, text) {
        serde_json::from_str(text).map_err(|error| format!("{}: {error}", path.display()))
    } else {
        // The parser's own message quotes the line, which may hold a key.
        toml::from_str(text).map_err(|error| {
            let line = error
                .span()
                .and_then(|span| text.get(..span.start))
                .map_or(1, |before| before.split('\n').count());
            format!("{}, line {line}: {}", path.display(), error.message())
        })
    };
    let Pairs(pairs) = pairs.map_err(|message| anyhow!(message))?;
    let mut keys: Vec<Key> = Vec::new();
    for (spelling, value) in pairs {
        let starts_with_key = |line: &str| {
            let rest = line.trim_start_matches([' ', '\t', '[']).strip_prefix(&spelling);
            rest.is_some_and(|rest| rest.trim_start().starts_with(['=', ']', '.']))
        };
        let line =
            text.lines().position(|line| line.contains(&format!("\"{spelling}\"")) || starts_with_key(line));
        let origin = format!("{}, line {}: {spelling}", path.display(), line.unwrap_or(0) + 1);
        let name = spelling.to_lowercase().replace('_', "-");
        ensure!(keys.iter().all(|key| key.name != name), "{origin} is set twice");
        keys.push(Key { name, spelling, value, origin });
    }
    Ok(keys)
}

impl Key {
    /// The value's items; a single value is a list of one.
    pub fn words(&self) -> Result<Vec<String>> {
        let word = |item: &Value| match item {
            Value::String(text) => Ok(text.clone()),
            Value::Number(_) | Value::Bool(_) => Ok(item.to_string()),
            _ => bail!("{}: expected text, a number, true, false or a list of those", self.origin),
        };
        self.value
            .as_array()
            .map_or(std::slice::from_ref(&self.value), Vec::as_slice)
            .iter()
            .map(word)
            .collect()
    }

    pub fn to_setting(&self, flag: &str, folder: &Path) -> Result<Setting> {
        Ok(Setting {
            flag: flag.into(),
            value: self.words()?.join(","),
            origin: self.origin.clone(),
            folder: folder.into(),
        })
    }
}

/// A map's entries. A map type would silently keep one of two with the same key.
struct Pairs(Vec<(String, Value)>);

impl<'de> Deserialize<'de> for Pairs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Pairs(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Pairs {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("keys with values")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(pair) = map.next_entry()? {
            self.0.push(pair);
        }
        Ok(self)
    }
}
