//! Where the time of a measurement went, kernel by kernel.

use std::fmt;

use serde::Serialize;
use varve_engine::KernelTime;

use super::workload::{BenchCase, Measurement, PhaseResult};

/// Kernel times from a pass of their own, since timing them slows the device down.
#[derive(Serialize)]
pub struct Profile {
    prompt: KernelTable,
    decode: KernelTable,
}

impl Profile {
    pub fn new(case: BenchCase, Measurement { prompt, decode }: Measurement) -> Self {
        Profile {
            prompt: KernelTable::new(prompt, case.prompt * case.clients),
            decode: KernelTable::new(decode, case.generate * case.clients),
        }
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "prompt {}\n\ndecode {}", self.prompt, self.decode)
    }
}

#[derive(Serialize)]
struct KernelTable {
    tokens: usize,
    wall_s: f64,
    /// Summed over the stages, slowest first.
    kernels: Vec<KernelTime>,
}

impl KernelTable {
    fn new(phase: PhaseResult, tokens: usize) -> Self {
        let mut kernels = Vec::new();
        phase.kernels.into_iter().for_each(|kernel| kernel.add_to(&mut kernels));
        kernels.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        KernelTable { tokens, wall_s: phase.time.as_secs_f64(), kernels }
    }
}

impl fmt::Display for KernelTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total = self.kernels.iter().fold(0.0, |total, kernel| total + kernel.seconds);
        writeln!(f, "kernels: {:.1} ms of {:.1} ms", total * 1e3, self.wall_s * 1e3)?;
        write!(f, "  share         ms   µs/token    µs/call     calls   MB/call     GB/s  kernel")?;
        for KernelTime { name, calls, seconds, weight_bytes } in &self.kernels {
            let share = 100.0 * seconds / total;
            let micros = seconds * 1e6;
            let per_token = micros / self.tokens as f64;
            let per_call = micros / *calls as f64;
            write!(f, "\n{share:6.1}% {:10.2} {per_token:10.2} {per_call:10.1} {calls:9} ", micros / 1e3)?;
            match *weight_bytes as f64 {
                0.0 => write!(f, "{:18}  {name}", "")?,
                bytes => {
                    write!(f, "{:9.2} {:8.0}  {name}", bytes / 1e6 / *calls as f64, bytes / 1e9 / seconds)?
                }
            }
        }
        Ok(())
    }
}
