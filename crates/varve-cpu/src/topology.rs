//! Which processors this process may use, and how they share cores and NUMA nodes.

use std::collections::{BTreeMap, HashSet};
use std::num::NonZero;
use std::sync::LazyLock;
use std::thread::available_parallelism;

use varve_os::Processor;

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
        Topology::of(varve_os::processors())
    }

    fn of(allowed: impl IntoIterator<Item = Processor>) -> Topology {
        let (mut cores, mut turns, mut order) = (HashSet::new(), BTreeMap::<_, usize>::new(), Vec::new());
        for Processor { number, core, node } in allowed {
            // Sorting by this key puts SMT siblings last, and alternates between the nodes.
            let is_sibling = !cores.insert(core);
            let turn = turns.entry((is_sibling, node)).or_default();
            order.push((is_sibling, *turn, number));
            *turn += 1;
        }
        order.sort_unstable();
        Topology {
            processors: order.into_iter().map(|(.., processor)| processor).collect(),
            cores: cores.len(),
            nodes: turns.into_keys().filter(|(is_sibling, _)| !is_sibling).map(|(_, node)| node).collect(),
        }
    }
}

/// As it was on first use, whichever thread asks later.
static TOPOLOGY: LazyLock<Topology> = LazyLock::new(Topology::detect);

/// The NUMA nodes whose processors this process may use.
pub fn numa_nodes() -> usize {
    TOPOLOGY.nodes.len().max(1)
}

/// Interleaves the pages of fresh, page-aligned memory over the NUMA nodes, so that reading it uses every socket's
/// memory channels. A refusal costs only speed, so it is not reported.
pub fn spread_over_nodes(memory: &mut [u8]) {
    if numa_nodes() > 1 {
        varve_os::interleave(memory, &TOPOLOGY.nodes);
    }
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
    varve_os::cpu_model().unwrap_or_else(|| std::env::consts::ARCH.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two threads on each core, and four cores on each of the nodes 0 and 65.
    fn two_sockets(allowed: impl IntoIterator<Item = usize>) -> Topology {
        let describe = |number| Processor { number, core: number / 2, node: number / 8 * 65 };
        Topology::of(allowed.into_iter().map(describe))
    }

    #[test]
    fn every_core_comes_before_any_second_thread() {
        let topology = two_sockets([0, 1, 3, 4, 5]);
        assert_eq!((topology.processors, topology.cores, topology.nodes), (vec![0, 3, 4, 1, 5], 3, vec![0]));
    }

    #[test]
    fn workers_and_memory_are_spread_over_the_nodes() {
        let topology = two_sockets(0..16);
        assert_eq!(topology.processors[..10], [0, 8, 2, 10, 4, 12, 6, 14, 1, 9]);
        assert_eq!((topology.cores, topology.nodes), (8, vec![0, 65]));
        assert_eq!(two_sockets([8, 9, 10]).nodes, [65]);
    }
}
