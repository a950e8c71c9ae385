//! Keeps VRAM and RAM exclusive when RAM cannot hold every expert.
//!
//! Kernels evict only clean experts, of which RAM has a copy. So the coldest experts in VRAM are written back ahead of
//! time, and RAM makes room for them by dropping its copies of the hot ones.

use varve_device::slab::Slot;
use varve_device::{ExpertHost, ExpertId, ExpertUsage, InVram, clean_slots};

use super::expert::Expert;
use super::slots::{Pool, SlotLayout};
use super::tables::Snapshot;
use crate::Result;
use crate::driver::{Event, Stream};
use crate::kernels::expert_cache::NOWHERE;

/// Room is made in RAM, then an expert is written back, and then the GPU is told. Each takes a round, so the clean slots
/// must last for this many.
const ROUNDS_AHEAD: usize = 3;

/// What the exchange works on.
#[derive(Clone, Copy)]
pub struct Tiers<'a> {
    pub host: &'a dyn ExpertHost,
    pub layout: &'a SlotLayout,
    pub experts: &'a [Expert],
    pub snapshot: &'a Snapshot,
}

impl Tiers<'_> {
    /// The slots of a pool whose experts will be evicted next, coldest first. `fills` slots were filled in the last round.
    pub fn coldest(&self, pool: &Pool, fills: usize) -> Vec<usize> {
        let slots = pool.slots.len();
        let empty =
            self.snapshot.owners[pool.slots.clone()].iter().filter(|&&owner| owner == NOWHERE).count();
        let wanted = (ROUNDS_AHEAD * fills).min(slots / 4).max(clean_slots(slots)).saturating_sub(empty);
        // A heat is positive, so its bits compare as it does. Among equals, those that are clean already come first.
        let with_key = |slot| {
            let expert = self.snapshot.owner(slot)?;
            Some((self.snapshot.heat(expert).to_bits(), !self.experts[expert].is_in_ram, slot))
        };
        let mut held: Vec<_> = pool.slots.clone().filter_map(with_key).collect();
        if wanted < held.len() {
            held.select_nth_unstable(wanted);
            held.truncate(wanted);
        }
        held.sort_unstable();
        held.into_iter().map(|(_, _, slot)| slot).collect()
    }

    /// Those of some occupied slots whose experts are not in RAM.
    pub fn dirty(&self, slots: &[usize]) -> Vec<usize> {
        let is_dirty = |&slot: &usize| !self.experts[self.snapshot.owners[slot] as usize].is_in_ram;
        slots.iter().copied().filter(is_dirty).collect()
    }

    /// Whether VRAM and RAM hold all of a pool's experts between them, with enough to spare for the exchange to go on.
    pub fn have_room_for_all(&self, pool: &Pool, is_lent: &[bool]) -> bool {
        let in_vram = pool.slots.clone().filter(|&slot| !is_lent[slot]).count();
        let in_ram = self.host.ram_slots(self.layout.ids[pool.experts[0]].set);
        in_vram + in_ram >= pool.experts.len() + clean_slots(in_vram).div_ceil(2)
    }

    /// Has RAM free `wanted` slots for a pool. It keeps its copies of the experts in the `cold` slots, and with
    /// `keeps_all` also every expert that it alone holds.
    pub fn make_room(&self, pool: &Pool, cold: &[usize], wanted: usize, keeps_all: bool) {
        let mut in_vram = vec![InVram::No; self.experts.len()];
        for expert in pool.slots.clone().filter_map(|slot| self.snapshot.owner(slot)) {
            in_vram[expert] = InVram::Hot(self.snapshot.heat(expert));
        }
        cold.iter().for_each(|&slot| in_vram[self.snapshot.owners[slot] as usize] = InVram::Cold);
        let usage = |&expert: &usize| ExpertUsage {
            id: self.layout.ids[expert],
            age: self.snapshot.age(expert),
            in_vram: in_vram[expert],
        };
        self.host.make_room(&pool.experts.iter().map(usage).collect::<Vec<_>>(), wanted, keeps_all);
    }

    /// Starts to copy the experts of some dirty slots to RAM, for as long as it has free slots. Returns how many.
    pub fn write_back(&self, slots: &[usize], write_backs: &mut WriteBacks) -> Result<usize> {
        for (started, &slot) in slots.iter().enumerate() {
            let Expert { id, bytes, .. } = self.experts[self.snapshot.owners[slot] as usize];
            let Some(mut copy) = self.host.take_slot(id.set) else { return Ok(started) };
            let to = copy[..bytes].as_mut_ptr();
            self.host.meter().record(|sum| sum.to_ram_bytes += bytes as u64);
            write_backs.started.push((id, copy));
            // SAFETY: `write_backs` keeps the slot to itself until its stream has finished.
            unsafe { write_backs.stream.copy_to_host(to, self.layout.slots[slot].address, bytes)? };
        }
        Ok(slots.len())
    }
}

/// Experts on their way from VRAM to slots in RAM.
pub struct WriteBacks<'a> {
    stream: &'a Stream,
    started: Vec<(ExpertId, Slot)>,
}

impl<'a> WriteBacks<'a> {
    pub fn new(stream: &'a Stream) -> Self {
        WriteBacks { stream, started: Vec::new() }
    }

    /// Waits for all the stream's work by means of `done`, and puts the experts into RAM.
    pub fn finish(mut self, host: &dyn ExpertHost, done: &Event) -> Result<()> {
        self.stream.record(done)?;
        done.synchronize()?;
        self.started.drain(..).for_each(|(expert, slot)| host.insert(expert, slot));
        Ok(())
    }
}

impl Drop for WriteBacks<'_> {
    fn drop(&mut self) {
        if !self.started.is_empty() {
            // After a failure, the slots must not be reused while copies still write to them.
            let _ = self.stream.synchronize();
        }
    }
}
