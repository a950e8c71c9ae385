//! Where varve keeps its data.

use std::env;
use std::path::PathBuf;

/// `VARVE_HOME`, or `varve` in the user's data folder; `None` for a user without a home.
pub fn folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("VARVE_HOME").or_else(|| {
        let (name, usual) = if cfg!(windows) {
            ("LOCALAPPDATA", r"AppData\Local")
        } else {
            ("XDG_DATA_HOME", ".local/share")
        };
        let data = variable(name).or_else(|| Some(env::home_dir()?.join(usual)));
        Some(data?.join("varve"))
    })
}

/// Where the rates of this PC's CPU and cards are kept.
pub fn rates_file() -> Option<PathBuf> {
    Some(folder()?.join("rates.json"))
}
