//! Computes on the CPU the experts that a GPU's cache has missed.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use varve_cpu::{ExpertJob, ExpertRunner, ExpertUse, Pool};
use varve_device::slab::{Lease, Slab};
use varve_device::{ExpertId, ExpertLayout, ExpertMiss, Moe, await_read};

use crate::expert_file::ExpertFile;
use crate::expert_host::lock;
use crate::pages::allocate_slab;
use crate::ram_tier::RamTier;

/// Experts that are not in RAM are read and computed in batches of this many.
const FILE_BATCH: usize = 32;

/// An expert's index, its weights, and its uses.
type Job<'a> = (usize, Lease, &'a [ExpertUse]);

pub struct MissRunner {
    runner: ExpertRunner,
    /// Takes those experts of a batch for which RAM has no free slot.
    staging: Slab,
}

impl MissRunner {
    /// `expert_bytes` is the size of the largest expert.
    pub fn new(pool: Arc<Pool>, expert_bytes: usize) -> io::Result<Self> {
        let (staging, _) = allocate_slab(FILE_BATCH, expert_bytes.max(1))?;
        Ok(MissRunner { runner: ExpertRunner::new(pool), staging })
    }

    /// See [`MissHandler::compute`](varve_device::mailbox::MissHandler::compute).
    pub fn run(
        &mut self,
        moe: &Moe,
        (ram, file): (&Mutex<RamTier>, &ExpertFile),
        misses: &[ExpertMiss],
        inputs: &[f32],
        outputs: &mut [f32],
        on_read: &mut dyn FnMut(bool),
    ) -> io::Result<()> {
        let all_uses: Vec<_> =
            misses.iter().map(|miss| ExpertUse { row: miss.input, out: miss.output }).collect();
        let mut ready: Vec<Job> = Vec::new();
        let mut from_file = Vec::new();
        let mut later_uses = &all_uses[..];
        for same_expert in misses.chunk_by(|a, b| a.expert == b.expert) {
            let expert = ExpertId { set: moe.set, index: same_expert[0].expert as usize };
            let uses;
            (uses, later_uses) = later_uses.split_at(same_expert.len());
            match lock(ram).get(expert) {
                Some(weights) => ready.push((expert.index, weights, uses)),
                None => from_file.push((expert, uses)),
            }
        }

        let MissRunner { runner, staging } = self;
        let mut compute = |ready: &mut Vec<Job>| {
            if !ready.is_empty() {
                let jobs: Vec<_> =
                    ready.iter().map(|(expert, weights, uses)| job(moe, *expert, weights, uses)).collect();
                runner.run(&jobs, inputs, outputs);
            }
            ready.clear();
        };
        for (number, batch) in from_file.chunks(FILE_BATCH).enumerate() {
            // The batch before must give its staging buffers back first.
            if number > 0 {
                compute(&mut ready);
            }
            let start_read = |&(expert, _): &(ExpertId, _)| {
                let in_ram = lock(ram).take_slot_for_read(expert.set);
                let is_kept = in_ram.is_some();
                let buffer = in_ram.or_else(|| staging.take()).expect("a batch fits the staging buffers");
                (is_kept, file.start_read(expert, None, buffer))
            };
            let reads: Vec<_> = batch.iter().map(start_read).collect();
            // What RAM has is computed while the disk works.
            compute(&mut ready);
            let idle_since = Instant::now();
            // Every read is awaited even if one fails, so that all buffers are back for the next request.
            let results: Vec<_> =
                reads.into_iter().map(|(is_kept, read)| (is_kept, await_read(read))).collect();
            file.meter.record(|sum| sum.file_wait += idle_since.elapsed());
            for (&(expert, uses), (is_kept, result)) in batch.iter().zip(results) {
                let weights = Lease::new(result?);
                if is_kept {
                    lock(ram).insert(expert, Lease::clone(&weights));
                }
                ready.push((expert.index, weights, uses));
            }
        }
        on_read(!from_file.is_empty());
        compute(&mut ready);
        Ok(())
    }
}

/// `bytes` starts with one expert in its [`ExpertLayout`].
fn job<'a>(moe: &'a Moe, expert: usize, bytes: &'a [u8], uses: &'a [ExpertUse]) -> ExpertJob<'a> {
    let parts = ExpertLayout::of(moe).parts(moe);
    let [gate, up, down] =
        parts.map(|(offset, part)| part.view(expert, &bytes[offset..][..part.expert_bytes()]));
    ExpertJob { gate, up, down, glu: moe.glu, uses }
}
