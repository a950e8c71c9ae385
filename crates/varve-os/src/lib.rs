//! The operating system's calls for processors, memory, files and the process. Each system's module exports the same names.
//!
//! A function that returns nothing is a hint. If the system refuses it, only speed is lost, so that is not reported.

#[cfg(target_os = "linux")]
#[path = "linux/mod.rs"]
mod system;
#[cfg(windows)]
#[path = "windows/mod.rs"]
mod system;
#[cfg(all(unix, not(target_os = "linux")))]
#[path = "other.rs"]
mod system;

#[cfg(unix)]
mod bus_errors;
mod direct_file;
mod file_status;
mod held_files;
mod mapped_file;
#[cfg(test)]
mod tests;
#[cfg(unix)]
mod unix;
mod whole_file;

pub use file_status::FileStatus;
pub use held_files::{remove_file, rename};
pub use mapped_file::MappedFile;
#[cfg(windows)]
pub use system::on_session_end;
pub use system::{
    available_commit_bytes, available_ram_bytes, cpu_model, create_private_folder, data_folder,
    disk_read_bytes, has_own_console, installed_ram_bytes, interleave, is_wsl, limit_heaps, move_off,
    open_uncached, peak_resident_bytes, pin_to, prefer_huge_pages, private_file, processors,
    raise_descriptor_limit, refuse_power_throttling, replace_process, return_free_memory, symlink,
};
pub use whole_file::WholeFile;

/// A hardware thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Processor {
    /// What [`pin_to`] and [`move_off`] call it.
    pub number: usize,
    /// The same for the threads of one physical core, and for no others.
    pub core: usize,
    /// Its NUMA node.
    pub node: usize,
}
