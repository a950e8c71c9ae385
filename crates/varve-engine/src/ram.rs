//! How much RAM the process can still take.

use std::fs;
use std::path::Path;

/// The number after `key` in a file of such lines.
fn field(path: impl AsRef<Path>, key: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}

/// What a control group's limit leaves, given that its clean page cache can be dropped.
fn left_in(group: &Path, [limit, usage]: [&str; 2]) -> Option<u64> {
    let cache: u64 = ["active_file ", "inactive_file "]
        .iter()
        .filter_map(|key| field(group.join("memory.stat"), key))
        .sum();
    Some(field(group.join(limit), "")?.saturating_sub(field(group.join(usage), "")?.saturating_sub(cache)))
}

/// Without swapping, and within the limits of its control groups. `None` where the system does not say.
pub fn available_bytes() -> Option<u64> {
    let (root, own) =
        (Path::new("/sys/fs/cgroup"), fs::read_to_string("/proc/self/cgroup").unwrap_or_default());
    let own = root.join(own.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or(""));
    let unified = own.ancestors().filter_map(|group| left_in(group, ["memory.max", "memory.current"]));
    let legacy = left_in(&root.join("memory"), ["memory.limit_in_bytes", "memory.usage_in_bytes"]);
    unified.chain(legacy).chain([field("/proc/meminfo", "MemAvailable:")? << 10]).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_groups_page_cache_counts_as_free_and_no_limit_as_none() {
        let group = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| fs::write(group.path().join(name), text).unwrap();
        write("memory.current", "700\n");
        write("memory.stat", "anon 400\ninactive_file 200\nactive_file 100\n");
        write("memory.max", "1000\n");
        assert_eq!(left_in(group.path(), ["memory.max", "memory.current"]), Some(600));
        write("memory.max", "max\n");
        assert_eq!(left_in(group.path(), ["memory.max", "memory.current"]), None);
    }
}
