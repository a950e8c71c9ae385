//! The time that each kind of op takes.

use std::collections::BTreeMap;
use std::time::Instant;

use varve_device::KernelTime;

#[derive(Default)]
pub(crate) struct Profile {
    pub is_enabled: bool,
    totals: BTreeMap<&'static str, Total>,
}

#[derive(Default)]
struct Total {
    calls: u64,
    seconds: f64,
}

impl Profile {
    pub fn time<R>(&mut self, name: &'static str, work: impl FnOnce() -> R) -> R {
        let start = self.is_enabled.then(Instant::now);
        let result = work();
        if let Some(start) = start {
            let total = self.totals.entry(name).or_default();
            total.calls += 1;
            total.seconds += start.elapsed().as_secs_f64();
        }
        result
    }

    /// The times since the last call.
    pub fn take(&mut self) -> Vec<KernelTime> {
        let describe = |(name, Total { calls, seconds }): (&str, Total)| KernelTime {
            name: name.to_owned(),
            calls,
            seconds,
            weight_bytes: 0,
        };
        std::mem::take(&mut self.totals).into_iter().map(describe).collect()
    }
}
