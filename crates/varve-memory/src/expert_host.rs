//! What a GPU stage sees of the host: it joins the RAM tier, the file and the CPU behind [`ExpertHost`].

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use varve_cpu::Pool;
use varve_device::{ExpertHost, ExpertLayout, ExpertMiss, ExpertSetId, Program};

use crate::expert_file::{read_expert, read_in_parallel};
use crate::expert_store::ExpertStore;
use crate::miss_runner::MissRunner;
use crate::{RamShare, Ranking};

/// One stage's experts on the host. The hottest are in RAM, and the others are read from the file when needed.
pub struct HostExperts {
    program: Arc<Program>,
    ranking: Ranking,
    store: ExpertStore,
    pool: Arc<Pool>,
    miss_runner: Mutex<MissRunner>,
}

impl HostExperts {
    /// Starts with nothing in RAM.
    pub fn new(program: Arc<Program>, pool: Arc<Pool>, ranking: Ranking) -> Self {
        let miss_runner = Mutex::new(MissRunner::new(Arc::clone(&pool)));
        HostExperts { program, ranking, store: ExpertStore::default(), pool, miss_runner }
    }

    /// Reads the hottest experts of a stage's layers into RAM. `progress` gets the bytes done and the total.
    pub fn load(
        &mut self,
        layers: &Range<usize>,
        share: RamShare,
        progress: &dyn Fn(u64, u64),
    ) -> io::Result<()> {
        let expert_bytes = |set| ExpertLayout::of(self.program.expert_set(set)).bytes as u64;
        let mut chosen = Vec::new();
        let mut total_bytes = 0;
        for (set, expert) in share.candidates(&self.program, &self.ranking, layers) {
            if total_bytes + expert_bytes(set) <= share.bytes {
                total_bytes += expert_bytes(set);
                chosen.push((set, expert));
            }
        }
        chosen.sort_unstable();

        let mut done_bytes = 0;
        for same_set in chosen.chunk_by(|(a, _), (b, _)| a == b) {
            let (set, _) = same_set[0];
            let moe = self.program.expert_set(set);
            let experts: Vec<_> = same_set.iter().map(|&(_, expert)| expert).collect();
            self.store.insert(moe, &experts, |out| {
                read_in_parallel(moe, &experts, out, |expert, out| read_expert(moe, expert, out))
            })?;
            done_bytes += experts.len() as u64 * expert_bytes(set);
            progress(done_bytes, total_bytes);
        }
        Ok(())
    }
}

impl ExpertHost for HostExperts {
    fn regions(&self) -> Vec<&[u8]> {
        self.store.regions()
    }

    fn resident(&self, set: ExpertSetId, expert: usize) -> Option<&[u8]> {
        self.store.get(set, expert)
    }

    fn hottest_first(&self, set: ExpertSetId) -> Vec<usize> {
        self.ranking.hottest_first(&self.program, set)
    }

    fn read(&self, set: ExpertSetId, experts: &[usize], out: &mut [u8]) -> io::Result<()> {
        let moe = self.program.expert_set(set);
        read_in_parallel(moe, experts, out, |expert, out| match self.store.get(set, expert) {
            Some(weights) => {
                out.copy_from_slice(weights);
                Ok(())
            }
            None => read_expert(moe, expert, out),
        })
    }

    fn compute(
        &self,
        set: ExpertSetId,
        misses: &[ExpertMiss],
        inputs: &[f32],
        outputs: &mut [f32],
    ) -> io::Result<()> {
        let input_rows = misses.iter().map(|miss| miss.input as usize + 1).max().unwrap_or(0);
        let inputs = &inputs[..input_rows * self.program.hidden];
        let outputs = &mut outputs[..misses.len() * self.program.hidden];
        let mut runner = self.miss_runner.lock().unwrap_or_else(PoisonError::into_inner);
        runner.run(self.program.expert_set(set), &self.store, misses, inputs, outputs)
    }

    fn while_awake(&self, work: &mut dyn FnMut()) {
        let _awake = self.pool.keep_hot();
        work();
    }
}
