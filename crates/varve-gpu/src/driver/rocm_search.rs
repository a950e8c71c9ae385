//! Finds AMD's libraries: the HIP runtime, and the compiler hiprtc.
//!
//! On Linux both come with ROCm. On Windows the runtime comes with the display driver, and hiprtc with the HIP SDK, from
//! which it may have been copied to the program's folder.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use super::Vendor;
use super::rtc::{Outcome, Rtc};

/// Major versions, newest first.
const MAJORS: [u32; 2] = [7, 6];

/// The names and paths that the runtime may have, in order of preference.
pub(super) fn runtimes() -> Vec<PathBuf> {
    let name = |major| {
        if cfg!(windows) { format!("amdhip64_{major}.dll") } else { format!("libamdhip64.so.{major}") }
    };
    candidates(&MAJORS.map(name))
}

/// Every hiprtc in order of preference, or why it does not load. Each is opened only when it is reached.
pub(super) fn compilers() -> impl Iterator<Item = Outcome<Arc<Rtc>>> {
    let paths = if cfg!(windows) {
        // The name has the minor version too, as in `hiprtc0602.dll`.
        folders().iter().flat_map(|folder| starting_with(folder, "hiprtc0")).collect()
    } else {
        candidates(&MAJORS.map(|major| format!("libhiprtc.so.{major}")))
    };
    paths.into_iter().filter_map(|path| Rtc::open(Vendor::Amd, path).transpose())
}

/// The libraries beside a hiprtc that it needs and that Windows would not find there. On Linux it knows their folder.
pub(super) fn companions(hiprtc: &Path) -> Vec<PathBuf> {
    let folder = hiprtc.parent().filter(|_| cfg!(windows));
    folder
        .iter()
        .flat_map(|folder| ["amd_comgr", "hiprtc-builtins"].map(|name| starting_with(folder, name)))
        .flatten()
        .collect()
}

/// The bare names, for the loader's path, and then the files with those names.
fn candidates(names: &[String]) -> Vec<PathBuf> {
    let files = folders().into_iter().flat_map(|folder| names.iter().map(move |name| folder.join(name)));
    names.iter().map(PathBuf::from).chain(files.filter(|file| file.exists())).collect()
}

fn folders() -> Vec<PathBuf> {
    let mut folders = Vec::new();
    let named =
        ["ROCM_PATH", "HIP_PATH", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let (installed, libraries) = if cfg!(windows) {
        folders.extend(env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned())));
        (starting_with(Path::new(r"C:\Program Files\AMD\ROCm"), ""), "bin")
    } else {
        (starting_with(Path::new("/opt"), "rocm"), "lib")
    };
    folders.extend(named.filter(|root| root.is_absolute()).chain(installed).map(|root| root.join(libraries)));
    folders
}

/// The entries of `folder` whose names start so, with the latest version first.
fn starting_with(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let matching = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = matching.map(|entry| entry.path()).collect();
    paths.sort_by(|a, b| b.cmp(a));
    paths
}
