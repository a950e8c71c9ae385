//! Computes on the CPU the experts that a GPU's cache has missed.

use std::io;
use std::sync::Arc;

use varve_cpu::{ExpertJob, ExpertRunner, ExpertUse, MatrixView, Pool};
use varve_device::{ExpertLayout, ExpertMiss, Moe};

use crate::expert_file;
use crate::expert_store::ExpertStore;

/// Experts that are not in RAM are read and computed in batches of this many.
const FILE_BATCH: usize = 32;

pub struct MissRunner {
    pool: Arc<Pool>,
    runner: ExpertRunner,
    /// Holds one batch from the file.
    staging: Vec<u8>,
}

impl MissRunner {
    pub fn new(pool: Arc<Pool>) -> Self {
        MissRunner { runner: ExpertRunner::new(Arc::clone(&pool)), pool, staging: Vec::new() }
    }

    /// Misses of one expert must be next to each other.
    pub fn run(
        &mut self,
        moe: &Moe,
        store: &ExpertStore,
        misses: &[ExpertMiss],
        inputs: &[f32],
        outputs: &mut [f32],
    ) -> io::Result<()> {
        let all_uses: Vec<_> =
            misses.iter().map(|miss| ExpertUse { row: miss.input, out: miss.output }).collect();
        let mut from_ram = Vec::new();
        let mut from_file = Vec::new();
        let mut first_use = 0;
        for same_expert in misses.chunk_by(|a, b| a.expert == b.expert) {
            let expert = same_expert[0].expert as usize;
            let uses = &all_uses[first_use..][..same_expert.len()];
            first_use += uses.len();
            match store.get(moe.set, expert) {
                Some(weights) => from_ram.push(job(moe, weights, uses)),
                None => from_file.push((expert, uses)),
            }
        }
        if !from_ram.is_empty() {
            self.runner.run(&from_ram, inputs, outputs);
        }
        for batch in from_file.chunks(FILE_BATCH) {
            let expert_bytes = ExpertLayout::of(moe).bytes;
            let experts: Vec<_> = batch.iter().map(|&(expert, _)| expert).collect();
            self.staging.resize(self.staging.len().max(batch.len() * expert_bytes), 0);
            expert_file::read_on_workers(&self.pool, moe, &experts, &mut self.staging)?;
            let jobs: Vec<_> = self
                .staging
                .chunks(expert_bytes)
                .zip(batch)
                .map(|(weights, (_, uses))| job(moe, weights, uses))
                .collect();
            self.runner.run(&jobs, inputs, outputs);
        }
        Ok(())
    }
}

/// `bytes` is one expert in its [`ExpertLayout`].
fn job<'a>(moe: &Moe, bytes: &'a [u8], uses: &'a [ExpertUse]) -> ExpertJob<'a> {
    let [gate, up, down] = ExpertLayout::of(moe).parts(moe).map(|(offset, part)| MatrixView {
        format: part.stack.format,
        rows: part.rows,
        columns: part.stack.columns,
        bytes: &bytes[offset..][..part.expert_bytes()],
    });
    ExpertJob { gate, up, down, uses }
}
