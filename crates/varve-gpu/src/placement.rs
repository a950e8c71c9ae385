//! Decides where each use of an expert in a prompt is computed, and writes that down for the kernels.

use std::ops::Range;

use varve_device::{ExpertMiss, ExpertUses};

use crate::args::{Address, ExpertJob};
use crate::cache::Expert;
use crate::lower::TILE_USES;
use crate::rates::Rates;

/// Up to this many rows leave enough experts unused that it pays to wait for the routing before any is copied.
pub const SHORT_PREFILL_ROWS: usize = 1024;
/// Up to this many rows, a prompt obeys a share of the PCIe link that the user set.
const FIXED_SHARE_ROWS: usize = 256;
/// The most uses that the CPU takes of one layer of a prompt.
pub const CPU_USES: usize = 4096;
/// Marks an output row of the CPU.
const ON_HOST: u32 = 1 << 31;

/// How misses are shared between the PCIe link and the CPU.
#[derive(Clone, Copy, Debug)]
pub struct Sharing {
    pub rates: Rates,
    /// The PCIe share, if the user set it.
    pub fixed: Option<f32>,
}

impl Sharing {
    pub fn pcie_share(&self) -> f32 {
        self.fixed.unwrap_or_else(|| self.rates.pcie_share())
    }

    /// How many of a short prompt's missed experts the CPU takes, given their uses in rising order.
    pub fn cpu_experts(&self, rows: usize, uses: &[usize]) -> usize {
        let Rates { pcie, cpu, cpu_row } = self.rates;
        let fixed = self.fixed.filter(|&share| rows <= FIXED_SHARE_ROWS || share >= 1.0);
        let (mut taken_uses, mut seconds) = (0, 0.0);
        let takes = |&(taken, &count): &(usize, &usize)| {
            taken_uses += count;
            seconds += cpu + cpu_row * (count - 1) as f64;
            let left = uses.len() - taken - 1;
            taken_uses <= CPU_USES
                && fixed.map_or(seconds <= pcie * left as f64, |share| {
                    left >= (uses.len() as f32 * share).round() as usize
                })
        };
        uses.iter().enumerate().take_while(takes).count()
    }
}

/// Where an expert is computed: `Place` in `route.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Vram,
    Pcie,
    Cpu,
}

impl Route {
    pub const ALL: [Route; 3] = [Route::Vram, Route::Pcie, Route::Cpu];

    pub fn count(self, expert: &Expert, uses: &mut ExpertUses) {
        *match self {
            Route::Vram => &mut uses.vram,
            _ if !expert.is_in_ram => &mut uses.file,
            Route::Pcie => &mut uses.pcie,
            Route::Cpu => &mut uses.cpu,
        } += 1;
    }
}

/// The tables of one layer; see `RouteArgs` in `route.cu`.
#[derive(Debug)]
pub struct Placement {
    /// For each expert, its uses.
    pub uses: Vec<usize>,
    pub jobs: Vec<ExpertJob>,
    routes: Vec<Route>,
    /// For each expert, its next output row.
    next_output: Vec<u32>,
    gpu_uses: usize,
    cpu_uses: usize,
}

impl Placement {
    /// Counts the uses. `chosen` holds each row's experts.
    pub fn new(chosen: &[u32], experts: usize) -> Self {
        let mut uses = vec![0; experts];
        chosen.iter().for_each(|&expert| uses[expert as usize] += 1);
        let (routes, next_output) = (vec![Route::Vram; experts], vec![0; experts]);
        Placement { uses, jobs: Vec::new(), routes, next_output, gpu_uses: 0, cpu_uses: 0 }
    }

    /// Gives the GPU some experts at their addresses. Returns their jobs and their output rows.
    pub fn on_gpu(
        &mut self,
        route: Route,
        experts: impl Iterator<Item = (usize, Address)>,
    ) -> (Range<usize>, Range<usize>) {
        let (first_job, first_use) = (self.jobs.len(), self.gpu_uses);
        for (expert, weights) in experts {
            let end = self.gpu_uses + self.uses[expert];
            (self.routes[expert], self.next_output[expert]) = (route, self.gpu_uses as u32);
            let job = |first: usize| ExpertJob {
                weights,
                fill: 0,
                first: first as u32,
                uses: TILE_USES.min(end - first) as u32,
            };
            self.jobs.extend((self.gpu_uses..end).step_by(TILE_USES).map(job));
            self.gpu_uses = end;
        }
        // The long jobs go first, so that the short ones fill the gaps at the end.
        self.jobs[first_job..].sort_by_key(|job| std::cmp::Reverse(job.uses));
        (first_job..self.jobs.len(), first_use..self.gpu_uses)
    }

    pub fn on_cpu(&mut self, expert: usize) {
        (self.routes[expert], self.next_output[expert]) = (Route::Cpu, self.cpu_uses as u32);
        self.cpu_uses += self.uses[expert];
    }

    /// Once every used expert has its place: fills `tables` with the outputs and then the inputs, and returns the
    /// CPU's work. Each row has chosen `used` experts.
    pub fn write(&mut self, chosen: &[u32], used: usize, tables: &mut [u32]) -> Vec<ExpertMiss> {
        let (outputs, inputs) = tables.split_at_mut(chosen.len());
        let mut misses = vec![ExpertMiss::default(); self.cpu_uses];
        for (row, (experts, outputs)) in chosen.chunks(used).zip(outputs.chunks_mut(used)).enumerate() {
            for (&expert, place) in experts.iter().zip(outputs) {
                let (route, output) = (self.routes[expert as usize], self.next_output[expert as usize]);
                self.next_output[expert as usize] += 1;
                if route == Route::Cpu {
                    misses[output as usize] = ExpertMiss { expert, input: row as u32, output };
                    *place = output | ON_HOST;
                } else {
                    (inputs[output as usize], *place) = (row as u32, output);
                }
            }
        }
        misses
    }

    /// Adds each row's routes to its counts.
    pub fn count(&self, chosen: &[u32], all: &[Expert], counts: &mut [ExpertUses]) {
        for (experts, counts) in chosen.chunks(chosen.len() / counts.len()).zip(counts) {
            experts
                .iter()
                .for_each(|&expert| self.routes[expert as usize].count(&all[expert as usize], counts));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sharing(fixed: Option<f32>) -> Sharing {
        Sharing { rates: Rates { pcie: 1.0, cpu: 1.0, cpu_row: 1.0 }, fixed }
    }

    #[test]
    fn a_fixed_share_counts_experts() {
        let taken = [0.0, 0.5, 1.0].map(|share| sharing(Some(share)).cpu_experts(100, &[1, 5, 9, 40]));
        assert_eq!(taken, [4, 2, 0]);
    }

    #[test]
    fn the_cpu_takes_small_experts_until_it_would_finish_last() {
        assert_eq!(sharing(None).cpu_experts(100, &[1, 1, 2, 3, 9, 9, 9, 9]), 3);
    }

    #[test]
    fn a_large_expert_is_cut_into_tiles() {
        let chosen = vec![1; TILE_USES + 3];
        let mut placement = Placement::new(&chosen, 2);
        let (jobs, uses) = placement.on_gpu(Route::Vram, [(0, 256), (1, 512)].into_iter());
        assert_eq!((jobs, uses), (0..2, 0..chosen.len()));
        assert_eq!((placement.jobs[1].first as usize, placement.jobs[1].uses), (TILE_USES, 3));
    }
}
