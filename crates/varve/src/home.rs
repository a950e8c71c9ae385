//! Where varve keeps its data.

use std::env;
use std::path::PathBuf;

/// `VARVE_HOME`, or `varve` in the user's data folder; `None` for a user without a home.
pub fn folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("VARVE_HOME").or_else(|| {
        let data = variable("XDG_DATA_HOME").or_else(|| Some(env::home_dir()?.join(".local/share")));
        Some(data?.join("varve"))
    })
}
