//! The kernel timings that a device gathers while profiling is on.

use serde::Serialize;

/// Time spent in one kind of kernel.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct KernelTime {
    /// The kernel, with what it worked on.
    pub name: String,
    /// How often it ran.
    pub calls: u64,
    /// Its total time.
    pub seconds: f64,
    /// The dense weights that its calls read, where the device counts them.
    pub weight_bytes: u64,
}

impl KernelTime {
    /// Adds a time to that of the same kernel in `totals`.
    pub fn add_to(self, totals: &mut Vec<KernelTime>) {
        let Some(total) = totals.iter_mut().find(|total| total.name == self.name) else {
            return totals.push(self);
        };
        total.calls += self.calls;
        total.seconds += self.seconds;
        total.weight_bytes += self.weight_bytes;
    }
}
