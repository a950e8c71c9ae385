//! Measures how fast the PCIe link and the CPU serve a miss on this machine.

use std::time::Instant;

use varve_device::ExpertMiss;

use crate::Result;
use crate::args::Address;
use crate::cache::ExpertCache;
use crate::driver::Stream;

/// Rows in the measurement of an expert with several.
const MANY_ROWS: usize = 8;

/// Seconds that one expert takes.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    /// To cross PCIe.
    pub pcie: f64,
    /// On the CPU with one row.
    pub cpu: f64,
    /// For each further row there.
    pub cpu_row: f64,
}

impl Rates {
    /// For a stage whose experts cannot cross PCIe by themselves.
    const NO_PCIE: Rates = Rates { pcie: 1.0, cpu: 0.1, cpu_row: 0.05 };

    /// The share of single-row misses that should cross PCIe, for both to finish together.
    pub fn pcie_share(&self) -> f32 {
        (self.cpu / (self.cpu + self.pcie)) as f32
    }

    /// Times experts from all over the model, so that none comes from a CPU cache. `scratch` has room for one.
    pub fn measure(stream: &Stream, cache: &ExpertCache, hidden: usize, scratch: Address) -> Result<Self> {
        let reachable: Vec<_> = cache.experts.iter().filter(|expert| expert.host_address != 0).collect();
        if reachable.is_empty() {
            return Ok(Rates::NO_PCIE);
        }
        let mut samples = (0..).map(|sample: usize| reachable[sample * 7919 % reachable.len()]);
        let mut pcie = f64::INFINITY;
        for _ in 0..3 {
            let start = Instant::now();
            for expert in samples.by_ref().take(16) {
                stream.copy(scratch, expert.host_address, expert.bytes)?;
            }
            stream.synchronize()?;
            pcie = pcie.min(start.elapsed().as_secs_f64() / 16.0);
        }

        let inputs: Vec<_> = (0..MANY_ROWS * hidden).map(|at| (at % 17) as f32 * 0.01).collect();
        let mut outputs = vec![0.0; inputs.len()];
        let mut medians = [0.0; 2];
        cache.host.while_awake(&mut || {
            medians = [1, MANY_ROWS as u32].map(|rows| {
                let mut times = [0.0; 31].map(|_| {
                    let expert = samples.next().expect("an endless sequence");
                    let misses: Vec<_> = (0..rows)
                        .map(|row| ExpertMiss { expert: expert.index as u32, input: row, output: row })
                        .collect();
                    let start = Instant::now();
                    // Only a read of the file can fail, and these experts are in RAM.
                    let _ = cache.host.compute(expert.layer, &misses, &inputs, &mut outputs);
                    start.elapsed().as_secs_f64()
                });
                times.sort_by(f64::total_cmp);
                times[times.len() / 2]
            });
        });
        Ok(Rates {
            pcie,
            cpu: medians[0],
            cpu_row: (medians[1] - medians[0]).max(0.0) / (MANY_ROWS - 1) as f64,
        })
    }
}
