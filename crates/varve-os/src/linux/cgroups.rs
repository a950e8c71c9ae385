//! The memory limits of the process's control groups, in both versions of that interface.

use std::fs;
use std::path::{Path, PathBuf};

use super::memory::field;

/// The files in which one version keeps a group's numbers.
struct Version {
    limits: &'static [&'static str],
    usage: &'static str,
    /// The keys in `memory.stat` of the page cache of the group and its descendants.
    page_cache: [&'static str; 2],
}

const V1: Version = Version {
    limits: &["memory.limit_in_bytes", "memory.memsw.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    page_cache: ["total_active_file ", "total_inactive_file "],
};

/// Above `memory.high` a process is throttled and swapped, which for a model is as bad as being killed.
const V2: Version = Version {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    page_cache: ["active_file ", "inactive_file "],
};

/// One group's limit.
#[derive(Debug, PartialEq)]
pub(super) struct MemoryLimit {
    pub total_bytes: u64,
    /// What is left, given that the page cache can be dropped.
    pub available_bytes: u64,
}

/// The limits of the process's own groups and of every group above them.
pub(super) fn memory_limits() -> Vec<MemoryLimit> {
    let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    limits_in(Path::new("/sys/fs/cgroup"), &read("/proc/self/cgroup"), &read("/proc/self/mountinfo"))
}

fn limits_in(usual_mount: &Path, memberships: &str, mountinfo: &str) -> Vec<MemoryLimit> {
    let mut limits = Vec::new();
    for membership in memberships.lines() {
        let [_, controllers, group] = membership.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        let (version, file_system) = match controllers {
            "" => (&V2, "cgroup2"),
            _ if controllers.split(',').any(|controller| controller == "memory") => (&V1, "cgroup"),
            _ => continue,
        };
        let usual = Mount { group: "/".into(), folder: usual_mount.join(controllers) };
        for mount in mounts(mountinfo, file_system).chain([usual]) {
            let Ok(below) = Path::new(group).strip_prefix(&mount.group) else { continue };
            limits.extend(below.ancestors().filter_map(|group| limit_of(&mount.folder.join(group), version)));
        }
    }
    limits
}

/// Where a group and its descendants are visible. A container often sees only its own part of the tree.
struct Mount {
    group: PathBuf,
    folder: PathBuf,
}

fn mounts<'a>(mountinfo: &'a str, file_system: &'a str) -> impl Iterator<Item = Mount> + 'a {
    // The kernel writes a space and a backslash in octal, and systemd's group names hold backslashes.
    let path = |field: &str| PathBuf::from(field.replace(r"\040", " ").replace(r"\134", r"\"));
    mountinfo.lines().filter_map(move |line| {
        let (place, kind) = line.split_once(" - ")?;
        let mut fields = place.split(' ').skip(3);
        let mount = Mount { group: path(fields.next()?), folder: path(fields.next()?) };
        (kind.split(' ').next() == Some(file_system)).then_some(mount)
    })
}

fn limit_of(group: &Path, version: &Version) -> Option<MemoryLimit> {
    let stat = |key: &str| field(group.join("memory.stat"), key);
    // Version 1 also states the least limit of the groups above, which a container cannot see.
    let inherited = stat("hierarchical_memory_limit ");
    let total_bytes =
        version.limits.iter().filter_map(|name| field(group.join(name), "")).chain(inherited).min()?;
    let page_cache = version.page_cache.into_iter().filter_map(stat).fold(0, u64::saturating_add);
    let used = field(group.join(version.usage), "").unwrap_or(0).saturating_sub(page_cache);
    Some(MemoryLimit { total_bytes, available_bytes: total_bytes.saturating_sub(used) })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The total and the available bytes of each limit. `@` in `mountinfo` stands for the folder of `files`.
    fn limits(memberships: &str, mountinfo: &str, files: &[(&str, &str)]) -> Vec<[u64; 2]> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        let mountinfo = mountinfo.replace('@', root.path().to_str().unwrap());
        let found = limits_in(root.path(), memberships, &mountinfo);
        found.iter().map(|limit| [limit.total_bytes, limit.available_bytes]).collect()
    }

    #[test]
    fn version_2_counts_both_limits_of_every_ancestor_and_page_cache_as_free() {
        let files = [
            ("a/b/c/memory.max", "max"),
            ("a/b/memory.max", "2000"),
            ("a/b/memory.high", "1000"),
            ("a/b/memory.current", "700"),
            ("a/b/memory.stat", "anon 400\ninactive_file 200\nactive_file 100"),
            ("a/memory.max", "900"),
            ("a/memory.high", "max"),
        ];
        assert_eq!(limits("0::/a/b/c\n", "", &files), [[1000, 600], [900, 900]]);
    }

    #[test]
    fn version_1_counts_every_ancestor_and_the_cache_of_descendants() {
        let files = [
            ("memory/a/b:c/memory.limit_in_bytes", "5000"),
            ("memory/a/memory.limit_in_bytes", "1000"),
            ("memory/a/memory.usage_in_bytes", "700"),
            ("memory/a/memory.stat", "active_file 1\ntotal_active_file 300"),
            ("memory/memory.stat", "hierarchical_memory_limit 800"),
        ];
        assert_eq!(
            limits("5:cpu:/x\n4:memory:/a/b:c\n0::/\n", "", &files),
            [[5000, 5000], [1000, 600], [800, 800]]
        );
    }

    #[test]
    fn a_mounted_part_of_the_tree_is_found() {
        let mountinfo = "30 25 0:26 /docker/id @/other ro,nosuid master:9 - cgroup cgroup rw,memory\n";
        let files = [("other/job/memory.limit_in_bytes", "64")];
        assert_eq!(limits("4:memory:/docker/id/job\n", mountinfo, &files), [[64, 64]]);
    }
}
