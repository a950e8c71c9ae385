//! `manifest.json`: what a model's folder holds, and where that came from.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::Value;
use varve_os::WholeFile;

use crate::files::{if_found, require_reachable};
use crate::{Entry, Error, Result};

const VERSION: u32 = 1;

#[derive(Serialize)]
struct Manifest<'a> {
    version: u32,
    #[serde(flatten)]
    entry: &'a Entry,
}

pub(super) fn path(folder: &Path) -> PathBuf {
    folder.join("manifest.json")
}

/// `None` if the manifest is absent or damaged. One that cannot be read or has another version is an error, so that
/// no caller takes the folder for free.
pub(super) fn read_any(folder: &Path) -> Result<Option<Entry>> {
    require_reachable(folder)?;
    let path = path(folder);
    let bytes = if_found(fs::read(&path)).map_err(Error::file("read", &path))?;
    let Some(json) = bytes.and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok()) else {
        return Ok(None);
    };
    if json["version"] != VERSION {
        let cause = format!(
            "it has version {}, and this varve reads version {VERSION}; use a later varve, or delete its folder",
            json["version"]
        );
        return Err(Error::Foreign { path, cause });
    }
    Ok(serde_json::from_value(json).ok())
}

/// As [`read_any`], but the manifest of another model than `name` is an error too.
pub(super) fn read(folder: &Path, name: &str) -> Result<Option<Entry>> {
    match read_any(folder)? {
        Some(other) if other.name.to_lowercase() != name.to_lowercase() => {
            let cause = format!("it belongs to {}; remove that model or move its folder first", other.name);
            Err(Error::Foreign { path: path(folder), cause })
        }
        own => Ok(own),
    }
}

pub(super) fn write(folder: &Path, entry: &Entry) -> Result<()> {
    let json =
        serde_json::to_vec_pretty(&Manifest { version: VERSION, entry }).expect("an entry is plain data");
    let path = path(folder);
    WholeFile::save(&path, json).map_err(Error::file("write", &path))
}
