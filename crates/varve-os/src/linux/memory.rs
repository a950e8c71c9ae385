//! How much RAM there is, and how its pages are placed.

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

/// The least of a line of `/proc/meminfo` and of what `measure` finds in each of the process's control groups, given
/// the names of the group's files of limit and usage.
fn least(key: &str, measure: fn(&Path, [&str; 2]) -> Option<u64>) -> Option<u64> {
    let (root, own) =
        (Path::new("/sys/fs/cgroup"), fs::read_to_string("/proc/self/cgroup").unwrap_or_default());
    let own = root.join(own.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or(""));
    let unified = own.ancestors().filter_map(|group| measure(group, ["memory.max", "memory.current"]));
    let legacy = measure(&root.join("memory"), ["memory.limit_in_bytes", "memory.usage_in_bytes"]);
    unified.chain(legacy).chain([field("/proc/meminfo", key)? << 10]).min()
}

/// The RAM that the system manages, or the limit of a control group.
pub fn installed_ram_bytes() -> Option<u64> {
    least("MemTotal:", |group, [limit, _]| field(group.join(limit), ""))
}

/// What the process can still take without swapping, within the limits of its control groups.
pub fn available_ram_bytes() -> Option<u64> {
    least("MemAvailable:", left_in)
}

/// The high-water mark of resident memory, mapped files included.
pub fn peak_resident_bytes() -> Option<u64> {
    Some(field("/proc/self/status", "VmHWM:")? << 10)
}

/// Asks for huge pages under memory that has not been touched yet, as far as whole ones fit.
pub fn prefer_huge_pages<T>(memory: &mut [T]) {
    const HUGE_PAGE: usize = 2 << 20;
    let start = memory.as_mut_ptr().cast::<u8>();
    let skipped = start.align_offset(HUGE_PAGE);
    let length = size_of_val(memory).saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if length > 0 {
        // SAFETY: the range lies within `memory`, and this advice changes no byte.
        unsafe { libc::madvise(start.add(skipped).cast(), length, libc::MADV_HUGEPAGE) };
    }
}

/// Gives the system the pages of the heap that are free. By itself glibc keeps all but those at a heap's end.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it may be called at any time on any thread, and touches no live allocation.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Deals the pages of fresh, page-aligned memory to NUMA nodes in turn.
pub fn interleave(memory: &mut [u8], nodes: &[usize]) {
    let mask = node_mask(nodes);
    // The call wants one more than the mask's bits.
    let (start, bits) = (memory.as_mut_ptr(), 64 * mask.len() + 1);
    // SAFETY: both ranges are live, and a policy changes no byte of the memory.
    unsafe {
        libc::syscall(libc::SYS_mbind, start, memory.len(), libc::MPOL_INTERLEAVE, mask.as_ptr(), bits, 0)
    };
}

fn node_mask(nodes: &[usize]) -> Vec<u64> {
    let mut mask = vec![0; nodes.iter().max().map_or(0, |last| last / 64 + 1)];
    nodes.iter().for_each(|node| mask[node / 64] |= 1 << (node % 64));
    mask
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_node_has_its_bit() {
        assert_eq!([node_mask(&[0, 65]), node_mask(&[65])], [[1, 2], [0, 2]]);
    }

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
