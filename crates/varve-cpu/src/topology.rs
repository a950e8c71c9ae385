//! Which processors this process may use, and how they share cores.

use std::fs;
use std::num::NonZero;
use std::thread::available_parallelism;

/// The processors in the affinity mask.
pub(crate) struct Topology {
    /// One processor of each physical core, then the cores' other threads. Empty where that is unknown.
    pub processors: Vec<usize>,
    /// Physical cores among them.
    cores: usize,
}

impl Topology {
    pub fn detect() -> Topology {
        Topology::order(&allowed_processors(), |processor| {
            let path = format!("/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list");
            fs::read_to_string(path).unwrap_or_else(|_| processor.to_string())
        })
    }

    /// `core_of` gives the same name to processors that share a core.
    fn order(allowed: &[usize], core_of: impl Fn(usize) -> String) -> Topology {
        let mut seen = std::collections::HashSet::new();
        let (mut processors, siblings): (Vec<usize>, Vec<usize>) =
            allowed.iter().partition(|&&processor| seen.insert(core_of(processor)));
        processors.extend(siblings);
        Topology { processors, cores: seen.len() }
    }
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

    #[test]
    fn every_core_comes_before_any_second_thread() {
        let topology = Topology::order(&[0, 1, 3, 4, 5], |processor| (processor / 2).to_string());
        assert_eq!((topology.processors, topology.cores), (vec![0, 3, 4, 1, 5], 3));
    }
}
