//! What a GPU stage sees of the host: it joins the RAM tier, the file and the CPU behind [`ExpertHost`].

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use varve_cpu::Pool;
use varve_device::mailbox::MissHandler;
use varve_device::slab::{Lease, Slot};
use varve_device::{
    ExpertHost, ExpertId, ExpertLayout, ExpertMiss, ExpertSetId, ExpertUsage, PendingRead, Program, TierMeter,
};

use crate::expert_file::ExpertFile;
use crate::miss_runner::MissRunner;
use crate::ram_tier::RamTier;
use crate::{IoPool, RamShare, Ranking};

/// The threads that work on a stage's experts.
pub struct HostThreads {
    /// Compute misses.
    pub workers: Arc<Pool>,
    /// Read the file; there should be [`EXPERT_READERS`](crate::EXPERT_READERS).
    pub readers: IoPool,
}

/// One stage's experts on the host. Those in use are in RAM, and the others are read from the file when needed.
pub struct HostExperts {
    ranking: Ranking,
    ram: Mutex<RamTier>,
    file: ExpertFile,
    holds_all: bool,
    workers: Arc<Pool>,
    miss_runner: Mutex<MissRunner>,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl HostExperts {
    /// Reads the hottest experts of a stage's layers into RAM. `progress` gets the bytes done and the total.
    pub fn load(
        program: &Arc<Program>,
        layers: &Range<usize>,
        share: RamShare,
        ranking: Ranking,
        HostThreads { workers, readers }: HostThreads,
        progress: &dyn Fn(u64, u64),
    ) -> io::Result<Self> {
        let expert_bytes = |set| ExpertLayout::of(program.expert_set(set)).bytes;
        let mut chosen = Vec::new();
        let mut total_bytes = 0;
        for expert in share.candidates(program, &ranking, layers) {
            if total_bytes + expert_bytes(expert.set) as u64 <= share.bytes {
                total_bytes += expert_bytes(expert.set) as u64;
                chosen.push(expert);
            }
        }
        let sets = program.expert_sets(layers);
        let holds_all = chosen.len() == sets.iter().map(|&set| program.expert_set(set).experts()).sum();
        // With all experts in RAM, the page cache makes the next start quick. With none, it is the only cache there is.
        let is_direct = !holds_all && !chosen.is_empty();
        let file =
            ExpertFile { program: Arc::clone(program), threads: readers, is_direct, meter: Arc::default() };

        let mut ram = RamTier::new(program, layers, &chosen)?;
        // Neighbours in the file become neighbours in RAM, where one copy can take several to a GPU.
        chosen.sort_unstable();
        let mut done_bytes = 0;
        for same_set in chosen.chunk_by(|a, b| a.set == b.set) {
            let set = same_set[0].set;
            let with_slot = |&expert: &ExpertId| Some((expert.index, ram.take_slot(set)?));
            let mut slots: Vec<_> = same_set.iter().filter_map(with_slot).collect();
            file.read_all(set, &mut slots)?;
            slots.into_iter().for_each(|(index, slot)| ram.insert(ExpertId { set, index }, Lease::new(slot)));
            done_bytes += (same_set.len() * expert_bytes(set)) as u64;
            progress(done_bytes, total_bytes);
        }

        let largest = sets.into_iter().map(expert_bytes).max().unwrap_or(0);
        let miss_runner = Mutex::new(MissRunner::new(Arc::clone(&workers), largest)?);
        Ok(HostExperts { ranking, ram: Mutex::new(ram), file, holds_all, workers, miss_runner })
    }
}

impl ExpertHost for HostExperts {
    fn regions(&self) -> Vec<Range<usize>> {
        lock(&self.ram).regions().to_vec()
    }

    fn holds_all(&self) -> bool {
        self.holds_all
    }

    fn ram_slots(&self, set: ExpertSetId) -> usize {
        lock(&self.ram).slots(set)
    }

    fn hottest_first(&self, set: ExpertSetId) -> Vec<usize> {
        self.ranking.hottest_first(&self.file.program, set)
    }

    fn take_changes(&self, in_vram: &dyn Fn(ExpertId) -> bool) -> Vec<(ExpertId, Option<Lease>)> {
        lock(&self.ram).take_changes(in_vram)
    }

    fn make_room(&self, usage: &[ExpertUsage], slots: usize, keeps_all: bool) {
        lock(&self.ram).make_room(usage, slots, keeps_all);
    }

    fn take_slot(&self, set: ExpertSetId) -> Option<Slot> {
        lock(&self.ram).take_slot(set)
    }

    fn insert(&self, expert: ExpertId, slot: Slot) {
        lock(&self.ram).insert(expert, Lease::new(slot));
    }

    fn read(&self, expert: ExpertId, buffer: Slot) -> PendingRead {
        let copy = lock(&self.ram).get(expert);
        self.file.start_read(expert, copy, buffer)
    }

    fn meter(&self) -> &TierMeter {
        &self.file.meter
    }

    fn audit(&self) -> Result<(), String> {
        lock(&self.ram).audit()
    }
}

impl MissHandler for HostExperts {
    fn compute(
        &self,
        set: ExpertSetId,
        misses: &[ExpertMiss],
        inputs: &[f32],
        outputs: &mut [f32],
        on_read: &mut dyn FnMut(bool),
    ) -> io::Result<()> {
        let program = &self.file.program;
        let input_rows = misses.iter().map(|miss| miss.input as usize + 1).max().unwrap_or(0);
        let inputs = &inputs[..input_rows * program.hidden];
        let outputs = &mut outputs[..misses.len() * program.hidden];
        let tiers = (&self.ram, &self.file);
        lock(&self.miss_runner).run(program.expert_set(set), tiers, misses, inputs, outputs, on_read)
    }

    fn while_awake(&self, work: &mut dyn FnMut()) {
        let _awake = self.workers.keep_hot();
        work();
    }
}
