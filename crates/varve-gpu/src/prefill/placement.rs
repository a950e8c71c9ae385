//! Groups one layer's uses of experts by expert, and writes the tables that tell the kernels where each is computed.

use std::cmp::Reverse;

use varve_device::{ExpertMiss, ExpertUses};

use crate::expert_cache::{Expert, ExpertRoute};
use crate::kernels::activations::ExpertJob;
use crate::kernels::common::ON_HOST;
use crate::kernels::{Address, NULL};
use crate::lower::{GEMM_TILE, JobBatch, SKINNY_TOKENS};

/// An expert with up to this many uses gets small GEMM tiles only. Several of those cost less than a large one.
const MAX_USES_IN_SMALL_TILES: usize = 2 * SKINNY_TOKENS;

/// The tables of one layer; see `RouteArgs` in `route.cu`.
#[derive(Debug)]
pub struct Placement<'a> {
    /// Each row's experts.
    chosen: &'a [u32],
    experts_per_row: usize,
    /// For each expert, how many rows have chosen it.
    pub uses: Vec<usize>,
    pub jobs: Vec<ExpertJob>,
    routes: Vec<ExpertRoute>,
    /// For each expert, its first output row. The GPU and the CPU number theirs separately.
    first_output: Vec<u32>,
    gpu_uses: usize,
    cpu_uses: usize,
}

impl<'a> Placement<'a> {
    pub fn new(chosen: &'a [u32], experts_per_row: usize, experts: usize) -> Self {
        let mut uses = vec![0; experts];
        for &expert in chosen {
            uses[expert as usize] += 1;
        }
        Placement {
            chosen,
            experts_per_row,
            uses,
            jobs: Vec::new(),
            routes: vec![ExpertRoute::Vram; experts],
            first_output: vec![0; experts],
            gpu_uses: 0,
            cpu_uses: 0,
        }
    }

    /// Gives the GPU some experts, each with the address of its weights. An expert gets a job for each tile of uses.
    pub fn on_gpu(
        &mut self,
        route: ExpertRoute,
        experts: impl Iterator<Item = (usize, Address)>,
    ) -> JobBatch {
        let first_job = self.jobs.len();
        let first_output = self.gpu_uses;
        for (expert, weights) in experts {
            let outputs = self.gpu_uses..self.gpu_uses + self.uses[expert];
            self.routes[expert] = route;
            self.first_output[expert] = outputs.start as u32;
            let mut first = outputs.start;
            while first < outputs.end {
                let left = outputs.end - first;
                let tile = if left <= MAX_USES_IN_SMALL_TILES { SKINNY_TOKENS } else { GEMM_TILE };
                let uses = left.min(tile);
                self.jobs.push(ExpertJob {
                    weights,
                    fill: NULL,
                    first: first as u32,
                    uses: uses as u32,
                    expert: expert as u32,
                    padding: 0,
                });
                first += uses;
            }
            self.gpu_uses = outputs.end;
        }
        // The long jobs go first, so that the short ones fill the gaps at the end.
        self.jobs[first_job..].sort_by_key(|job| Reverse(job.uses));
        let first_small =
            first_job + self.jobs[first_job..].partition_point(|job| job.uses as usize > SKINNY_TOKENS);
        JobBatch {
            large: first_job..first_small,
            small: first_small..self.jobs.len(),
            outputs: first_output..self.gpu_uses,
        }
    }

    pub fn on_cpu(&mut self, expert: usize) {
        self.routes[expert] = ExpertRoute::Cpu;
        self.first_output[expert] = self.cpu_uses as u32;
        self.cpu_uses += self.uses[expert];
    }

    /// Fills `tables` with each use's output row, and then with each of the GPU's output rows' input row. Returns the
    /// CPU's work, in which an input is a row of the chunk. Every expert that is used must have been given to one of the two.
    pub fn write(&self, tables: &mut [u32]) -> Vec<ExpertMiss> {
        let (output_of_use, input_of_output) = tables.split_at_mut(self.chosen.len());
        let mut next_output = self.first_output.clone();
        let mut misses = vec![ExpertMiss::default(); self.cpu_uses];
        let by_row =
            self.chosen.chunks(self.experts_per_row).zip(output_of_use.chunks_mut(self.experts_per_row));
        for (row, (experts, entries)) in (0..).zip(by_row) {
            for (&expert, entry) in experts.iter().zip(entries) {
                let output = next_output[expert as usize];
                next_output[expert as usize] += 1;
                if self.routes[expert as usize] == ExpertRoute::Cpu {
                    misses[output as usize] = ExpertMiss { expert, input: row, output };
                    *entry = output | ON_HOST;
                } else {
                    input_of_output[output as usize] = row;
                    *entry = output;
                }
            }
        }
        misses
    }

    /// Adds each row's routes to its counts. `experts` starts with the layer's.
    pub fn count(&self, experts: &[Expert], row_counts: &mut [ExpertUses]) {
        for (chosen, counts) in self.chosen.chunks(self.experts_per_row).zip(row_counts) {
            for &expert in chosen {
                self.routes[expert as usize].count(&experts[expert as usize], counts);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expert_with_few_uses_gets_small_tiles_only() {
        let chosen = vec![0; SKINNY_TOKENS + 5];
        let mut placement = Placement::new(&chosen, 1, 1);
        let batch = placement.on_gpu(ExpertRoute::Vram, [(0, 256)].into_iter());
        assert_eq!(batch, JobBatch { large: 0..0, small: 0..2, outputs: 0..chosen.len() });
    }

    #[test]
    fn a_large_expert_is_cut_into_tiles() {
        let chosen = vec![1; GEMM_TILE + 3];
        let mut placement = Placement::new(&chosen, 1, 2);
        let batch = placement.on_gpu(ExpertRoute::Vram, [(0, 256), (1, 512)].into_iter());
        assert_eq!(batch, JobBatch { large: 0..1, small: 1..2, outputs: 0..chosen.len() });
        assert_eq!((placement.jobs[1].first as usize, placement.jobs[1].uses), (GEMM_TILE, 3));
    }
}
