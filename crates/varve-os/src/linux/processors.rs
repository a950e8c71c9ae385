//! Processors, from the affinity mask and sysfs.

use std::fs;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::Processor;

/// Those that the calling thread may use.
pub fn processors() -> Vec<Processor> {
    let mask = sched_getaffinity(None).unwrap_or_default();
    let allowed = (0..CpuSet::MAX_CPU).filter(|&number| mask.is_set(number));
    allowed.map(|number| describe(Path::new("/sys/devices/system/cpu"), number)).collect()
}

fn describe(root: &Path, number: usize) -> Processor {
    let folder = root.join(format!("cpu{number}"));
    let siblings = fs::read_to_string(folder.join("topology/thread_siblings_list")).unwrap_or_default();
    let first_sibling = siblings.trim().split([',', '-']).next().and_then(|first| first.parse().ok());
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let node = entries.find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok());
    Processor { number, core: first_sibling.unwrap_or(number), node: node.unwrap_or(0) }
}

/// The processor's name for people.
pub fn cpu_model() -> Option<String> {
    let info = fs::read_to_string("/proc/cpuinfo").ok()?;
    let (_, name) = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'))?;
    Some(name.trim().to_owned())
}

/// Keeps the calling thread on one processor.
pub fn pin_to(processor: usize) {
    let mut mask = CpuSet::new();
    mask.set(processor);
    let _ = sched_setaffinity(None, &mask);
}

/// Moves the calling thread if it is on one of `processors`, and leaves its affinity as it was.
pub fn move_off(processors: &[usize]) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_core_is_named_after_its_first_thread() {
        let root = tempfile::tempdir().unwrap();
        for (number, siblings, core) in [(13, "12-13\n", 12), (18, "2,18\n", 2), (7, "7\n", 7)] {
            let folder = root.path().join(format!("cpu{number}"));
            fs::create_dir_all(folder.join("node65")).unwrap();
            fs::create_dir(folder.join("topology")).unwrap();
            fs::write(folder.join("topology/thread_siblings_list"), siblings).unwrap();
            assert_eq!(describe(root.path(), number), Processor { number, core, node: 65 });
        }
        assert_eq!(describe(root.path(), 3), Processor { number: 3, core: 3, node: 0 });
    }
}
