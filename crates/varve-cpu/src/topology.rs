//! Which processors this process may use, and how they share cores and NUMA nodes.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::num::NonZero;
use std::path::Path;
use std::sync::LazyLock;
use std::thread::available_parallelism;

/// The processors in the affinity mask.
pub(crate) struct Topology {
    /// One processor of each physical core, then the cores' other threads. The nodes take turns, so that any number
    /// of workers is spread evenly. Empty where that is unknown.
    pub processors: Vec<usize>,
    /// Physical cores among them.
    cores: usize,
    /// Their NUMA nodes, rising.
    nodes: Vec<usize>,
}

impl Topology {
    pub fn detect() -> Topology {
        Topology::read(Path::new("/sys/devices/system/cpu"), &allowed_processors())
    }

    /// From a folder laid out as Linux describes its processors.
    fn read(root: &Path, allowed: &[usize]) -> Topology {
        let (mut cores, mut turns, mut order) = (HashSet::new(), BTreeMap::<_, usize>::new(), Vec::new());
        for &processor in allowed {
            let folder = root.join(format!("cpu{processor}"));
            let siblings = fs::read_to_string(folder.join("topology/thread_siblings_list"));
            let is_second = !cores.insert(siblings.unwrap_or_else(|_| processor.to_string()));
            let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
            let node =
                entries.find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok());
            let turn = turns.entry((is_second, node.unwrap_or(0))).or_default();
            order.push((is_second, *turn, processor));
            *turn += 1;
        }
        order.sort_unstable();
        Topology {
            processors: order.into_iter().map(|(.., processor)| processor).collect(),
            cores: cores.len(),
            nodes: turns.into_keys().filter(|(is_second, _)| !is_second).map(|(_, node)| node).collect(),
        }
    }

    /// A bit for each node.
    #[cfg(any(target_os = "linux", test))]
    fn node_mask(&self) -> Vec<u64> {
        let mut mask = vec![0; self.nodes.last().map_or(0, |last| last / 64 + 1)];
        self.nodes.iter().for_each(|node| mask[node / 64] |= 1 << (node % 64));
        mask
    }
}

/// As it was on first use, whichever thread asks later.
static TOPOLOGY: LazyLock<Topology> = LazyLock::new(Topology::detect);

/// The NUMA nodes whose processors this process may use.
pub fn numa_nodes() -> usize {
    TOPOLOGY.nodes.len().max(1)
}

/// Deals the pages of fresh, page-aligned memory to the NUMA nodes in turn, so that reading it uses every socket's
/// channels. A refusal costs only speed, so it is not reported.
pub fn spread_over_nodes(memory: &mut [u8]) {
    #[cfg(target_os = "linux")]
    if numa_nodes() > 1 {
        let mask = TOPOLOGY.node_mask();
        // The call wants one more than the mask's bits.
        let (start, bits) = (memory.as_mut_ptr(), 64 * mask.len() + 1);
        // SAFETY: both ranges are live, and a policy changes no byte of the memory.
        unsafe {
            libc::syscall(libc::SYS_mbind, start, memory.len(), libc::MPOL_INTERLEAVE, mask.as_ptr(), bits, 0)
        };
    }
    #[cfg(not(target_os = "linux"))]
    let _ = memory;
}

#[cfg(target_os = "linux")]
fn allowed_processors() -> Vec<usize> {
    use rustix::thread::{CpuSet, sched_getaffinity};
    let mask = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&processor| mask.is_set(processor)).collect()
}

#[cfg(not(target_os = "linux"))]
fn allowed_processors() -> Vec<usize> {
    Vec::new()
}

/// Keeps the calling thread on one processor. A refusal costs only speed, so it is not reported.
pub(crate) fn pin_to(processor: usize) {
    #[cfg(target_os = "linux")]
    {
        let mut mask = rustix::thread::CpuSet::new();
        mask.set(processor);
        let _ = rustix::thread::sched_setaffinity(None, &mask);
    }
    #[cfg(not(target_os = "linux"))]
    let _ = processor;
}

/// Moves the calling thread if it is on one of `processors`, and leaves its affinity as it was.
pub(crate) fn move_off(processors: &[usize]) {
    #[cfg(target_os = "linux")]
    {
        use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};
        if processors.contains(&sched_getcpu())
            && let Ok(allowed) = sched_getaffinity(None)
        {
            let mut others = allowed;
            processors.iter().for_each(|&processor| others.unset(processor));
            if sched_setaffinity(None, &others).is_ok() {
                let _ = sched_setaffinity(None, &allowed);
            }
        }
    }
    #[cfg(not(target_os = "linux"))]
    let _ = processors;
}

/// Threads that can run at once, within the affinity mask and any container quota.
pub(crate) fn parallelism() -> usize {
    available_parallelism().map_or(1, NonZero::get)
}

/// Physical cores that this process can keep busy, within its affinity mask and any container quota.
pub fn physical_cores() -> usize {
    match Topology::detect().cores {
        0 => parallelism(),
        cores => cores.min(parallelism()),
    }
}

/// The processor's name for people, or its architecture where the system gives none.
pub fn cpu_model() -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    name.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moving_off_processors_leaves_the_affinity_as_it_was() {
        let allowed = allowed_processors();
        for spared in 0..=allowed.len().min(1) {
            move_off(&allowed[spared..]);
            assert_eq!(allowed_processors(), allowed);
        }
    }

    /// Two threads on each core, and four cores on each of the nodes 0 and 65.
    fn two_sockets(allowed: &[usize]) -> Topology {
        let root = tempfile::tempdir().unwrap();
        for processor in 0..16 {
            let folder = root.path().join(format!("cpu{processor}"));
            fs::create_dir_all(folder.join(format!("node{}", processor / 8 * 65))).unwrap();
            fs::create_dir(folder.join("topology")).unwrap();
            let siblings = format!("{}-{}\n", processor & !1, processor | 1);
            fs::write(folder.join("topology/thread_siblings_list"), siblings).unwrap();
        }
        Topology::read(root.path(), allowed)
    }

    #[test]
    fn every_core_comes_before_any_second_thread() {
        let topology = two_sockets(&[0, 1, 3, 4, 5]);
        assert_eq!((topology.processors, topology.cores, topology.nodes), (vec![0, 3, 4, 1, 5], 3, vec![0]));
    }

    #[test]
    fn workers_and_memory_are_spread_over_the_nodes() {
        let topology = two_sockets(&Vec::from_iter(0..16));
        assert_eq!(topology.processors[..10], [0, 8, 2, 10, 4, 12, 6, 14, 1, 9]);
        assert_eq!((topology.cores, topology.node_mask()), (8, vec![1, 2]));
        assert_eq!(two_sockets(&[8, 9, 10]).node_mask(), [0, 2]);
    }
}
