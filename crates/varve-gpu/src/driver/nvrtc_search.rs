//! Finds the NVRTC libraries of this machine, and opens each at most once in a process.
//!
//! Once a library is loaded from some folder, the loader also returns it for its bare name, and so hides the one on
//! the loader's path. That cannot happen here: the bare names always come first, and every result is kept.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use super::Vendor;
use super::rtc::{Outcome, Rtc};

/// Major versions, newest first.
const MAJORS: [u32; 2] = [13, 12];

/// Windows' usual limit of 260, less room for the longer name of NVRTC's second library.
const LONG_PATH: usize = 240;

static ADDED_FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Makes this process look for NVRTC in `folder`, after the loader's path and before the CUDA toolkits.
pub fn add_nvrtc_folder(folder: PathBuf) {
    let mut folders = ADDED_FOLDERS.lock().unwrap_or_else(PoisonError::into_inner);
    if !folders.contains(&folder) {
        folders.push(folder);
    }
}

/// Every library in order of preference, or why it does not load. Each is opened only when it is reached.
pub(super) fn libraries() -> impl Iterator<Item = Outcome<Arc<Rtc>>> {
    let added = ADDED_FOLDERS.lock().unwrap_or_else(PoisonError::into_inner).clone();
    let folders = added.into_iter().chain(toolkit_folders());
    let files = folders.flat_map(|folder| MAJORS.map(|major| folder.join(library_name(major))));
    // `/usr/local/cuda` is usually a symlink to one of the other toolkits.
    let mut seen = HashSet::new();
    let mut distinct_files = Vec::new();
    for path in files {
        if let Ok(file) = path.canonicalize()
            && seen.insert(file.clone())
        {
            // Windows' loader takes a long path only in its canonical form.
            distinct_files.push(if path.as_os_str().len() > LONG_PATH { file } else { path });
        }
    }
    let bare_names = MAJORS.map(|major| PathBuf::from(library_name(major)));
    bare_names
        .into_iter()
        .chain(distinct_files)
        .filter_map(|path| Rtc::open(Vendor::Nvidia, path).transpose())
}

/// The file names that [`libraries`] looks for, up to a major version.
pub(super) fn names(newest_major: u32) -> Vec<String> {
    MAJORS.into_iter().filter(|&major| major <= newest_major).map(library_name).collect()
}

fn library_name(major: u32) -> String {
    if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
}

/// The library folders of the CUDA toolkits on this machine.
fn toolkit_folders() -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(std::env::var_os);
    let mut roots: Vec<PathBuf> = named.filter(|root| !root.is_empty()).map(PathBuf::from).collect();
    let (parents, prefix, libraries): (&[&str], _, _) = if cfg!(windows) {
        (&[r"C:\Program Files\NVIDIA GPU Computing Toolkit\CUDA"], "v", ["bin", r"bin\x64"])
    } else {
        (&["/usr/local", "/opt"], "cuda", ["lib64", "lib"])
    };
    let mut installed: Vec<PathBuf> = (parents.iter().flat_map(std::fs::read_dir).flatten().flatten())
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .collect();
    installed.sort();
    roots.extend(installed.into_iter().rev());
    roots.iter().flat_map(|root| libraries.map(|library| root.join(library))).filter(|f| f.is_dir()).collect()
}
