//! The host's side of the expert cache: its layout, its first filling, loans to prompts and background copies.
//!
//! Slots lie in one arena. They take turns by layer, so a loan of the arena's end costs every layer alike.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use varve_device::{DeviceError, ExpertHost, ExpertLayout, Phase, slot_order};

use crate::args::{Address, CacheTable, PageTable};
use crate::bounce::Bounce;
use crate::driver::{Buffer, Event, Registration, Stream};
use crate::memory::{ALIGNMENT, Bump, Mapped};
use crate::pinning::pin_experts;
use crate::queue::Queue;
use crate::stage::Stage;
use crate::{GpuSpec, Result};

/// An expert with no slot, or a slot with no expert.
pub const NOWHERE: u32 = u32::MAX;

/// The twin of `Admission` in `expert_cache.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Admission {
    pub expert: u32,
    pub slot: u32,
}

fn lay_out_tables(stage: &Stage, room: &mut Bump) -> (CacheTable, PageTable, Address, Address) {
    let experts: usize = stage.moes().map(|(_, moe)| moe.experts()).sum();
    let [slot_of, heat, host_address, owner, slot_address] =
        [1, 2, 2, 1, 2].map(|words| room.words(words * experts));
    let stride = stage.sequence_pages();
    let pages = PageTable { pages: room.words(stage.spec.sequences * stride), stride };
    (
        CacheTable { slot_of, heat, host_address, owner, slot_address },
        pages,
        room.words(5),
        room.words(2 * stage.spec.pages),
    )
}

/// VRAM for the slot table, the page tables and the state of routing.
pub fn table_bytes(stage: &Stage) -> usize {
    let mut room = Bump::new(0);
    lay_out_tables(stage, &mut room);
    room.peak()
}

/// One expert of the stage.
#[derive(Clone, Copy, Debug)]
pub struct Expert {
    pub layer: usize,
    pub index: usize,
    pub bytes: usize,
    /// Where the GPU sees it in RAM; 0 if it cannot.
    pub host_address: Address,
    pub is_in_ram: bool,
}

/// The cache of one stage.
pub struct ExpertCache {
    /// By their number in the stage.
    pub experts: Vec<Expert>,
    slot_addresses: Vec<Address>,
    table: CacheTable,
    /// Picked by the last step, and not yet on their way.
    admitted: Vec<Admission>,
    /// Two batches of background copies take turns with these lists.
    batches: VecDeque<(Mapped, Event)>,
    background: Stream,
    bounce: Bounce,
    arena: Buffer,
    _tables: Buffer,
    _registrations: Vec<Registration>,
    /// Last, so that its memory outlives the registrations.
    pub host: Arc<dyn ExpertHost>,
}

impl ExpertCache {
    /// Allocates the arena with its slots, and enters the tables in `stage`.
    pub fn new(
        stream: &Stream,
        stage: &mut Stage,
        host: Arc<dyn ExpertHost>,
        GpuSpec { expert_slots, fixed_slots, arena_bytes, .. }: GpuSpec,
    ) -> Result<Self> {
        let context = stream.context();
        let (arena, tables) =
            (Buffer::new(context, arena_bytes as usize)?, Buffer::new(context, table_bytes(stage))?);
        stream.fill(tables.address(), 0, tables.len() / 4)?;
        (stage.tables.cache, stage.tables.pages, stage.tables.routed, stage.tables.host_pages) =
            lay_out_tables(stage, &mut Bump::new(tables.address()));
        let (registrations, experts) = pin_experts(context, stage, &*host);

        let mut pools = vec![[0; 3]; stage.program.layers.len() + 1];
        for (number, expert) in experts.iter().enumerate().rev() {
            pools[expert.layer][0] = number;
        }
        let ranked: HashMap<_, _> =
            stage.moes().map(|(layer, _)| (layer, host.hottest_first(layer))).collect();
        let order = slot_order(&stage.program, &stage.spec.layers);
        let order: Vec<_> =
            order.into_iter().map(|(layer, rank)| pools[layer][0] + ranked[&layer][rank]).collect();

        let mut next = arena.address();
        // A pool is a range of slots of one size. Fixed slots count as size 0, so they are in none.
        let mut placed: Vec<(usize, Address, u32)> = Vec::new();
        for (at, &number) in order.iter().take(expert_slots).enumerate() {
            placed.push((if at < fixed_slots { 0 } else { experts[number].bytes }, next, number as u32));
            next += experts[number].bytes as u64;
        }
        placed.sort_unstable();
        for (layer, moe) in stage.moes() {
            let bytes = ExpertLayout::of(moe).bytes;
            let first = placed.partition_point(|slot| slot.0 < bytes);
            pools[layer] = [pools[layer][0], first, placed.partition_point(|slot| slot.0 <= bytes) - first];
        }
        (stage.tables.pools, stage.tables.max_used) = (pools, stage.experts_used());

        let list_bytes = size_of::<Admission>() * (stage.spec.layers.len() + 1);
        let batches = (0..2)
            .map(|_| Ok((Mapped::new(context, list_bytes)?, Event::new(context)?)))
            .collect::<Result<_>>()?;
        let cache = ExpertCache {
            bounce: Bounce::new(context, &experts, 0)?,
            experts,
            host,
            slot_addresses: placed.iter().map(|slot| slot.1).collect(),
            table: stage.tables.cache,
            admitted: Vec::new(),
            batches,
            background: Stream::new(context)?,
            arena,
            _tables: tables,
            _registrations: registrations,
        };
        let host_addresses: Vec<_> = cache.experts.iter().map(|expert| expert.host_address).collect();
        stream.upload(cache.table.host_address, cast_slice(&host_addresses))?;
        stream.upload(cache.table.slot_address, cast_slice(&cache.slot_addresses))?;
        cache.write_owners(stream, &placed.iter().map(|slot| slot.2).collect::<Vec<_>>())?;
        Ok(cache)
    }

    pub fn slots(&self) -> usize {
        self.slot_addresses.len()
    }

    /// Free to use as scratch until the cache is filled.
    pub fn arena_start(&self) -> Address {
        self.arena.address()
    }

    fn write_owners(&self, stream: &Stream, owners: &[u32]) -> Result<()> {
        let mut slot_of = vec![NOWHERE; self.experts.len()];
        for (slot, &owner) in (0..).zip(owners).filter(|(_, owner)| **owner != NOWHERE) {
            slot_of[owner as usize] = slot;
        }
        stream.upload(self.table.owner, cast_slice(owners))?;
        Ok(stream.upload(self.table.slot_of, cast_slice(&slot_of))?)
    }

    /// Loads the experts that the slots start with. `progress` gets the bytes done and in all.
    pub fn fill(&mut self, stream: &Stream, progress: &dyn Fn(u64, u64)) -> Result<()> {
        let addresses = self.lend(stream, 0)?.1;
        let wanted: Vec<_> =
            self.experts.iter().copied().zip(addresses).filter(|(_, address)| *address != 0).collect();
        let total = wanted.iter().map(|(expert, _)| expert.bytes as u64).sum();
        let mut bounce = Bounce::new(stream.context(), wanted.iter().map(|(expert, _)| expert), 64 << 20)?;
        let mut done = 0;
        for layer in wanted.chunk_by(|a, b| a.0.layer == b.0.layer) {
            bounce.copy(stream, &*self.host, layer)?;
            done += (layer.len() * layer[0].0.bytes) as u64;
            progress(done, total);
        }
        Ok(stream.synchronize()?)
    }

    /// Empties the slots in the arena's last `bytes`. Returns where those start, and each expert's address in
    /// VRAM, or 0. No background copy may be open.
    pub fn lend(&mut self, stream: &Stream, bytes: usize) -> Result<(Address, Vec<Address>)> {
        let kept = self.arena.len().checked_sub(bytes).ok_or_else(|| {
            DeviceError::Failed(format!(
                "a prompt needs {bytes} bytes of scratch, but {} were planned",
                self.arena.len()
            ))
        })?;
        let start = self.arena.address() + (kept / ALIGNMENT * ALIGNMENT) as u64;
        let mut owners = vec![NOWHERE; self.slot_addresses.len()];
        stream.download(self.table.owner, cast_slice_mut(&mut owners))?;
        let mut addresses = vec![0; self.experts.len()];
        let mut evicted = false;
        for (owner, &address) in
            owners.iter_mut().zip(&self.slot_addresses).filter(|(owner, _)| **owner != NOWHERE)
        {
            // A failed step may have left a slot waiting for a copy that never came.
            if self.experts.get(*owner as usize).is_some_and(|expert| address + expert.bytes as u64 <= start)
            {
                addresses[*owner as usize] = address;
            } else {
                (*owner, evicted) = (NOWHERE, true);
            }
        }
        if evicted {
            self.write_owners(stream, &owners)?;
        }
        Ok((start, addresses))
    }

    /// Whether the next step may pick experts for background copies. Only if the PCIe link has kept up.
    pub fn can_admit(&self) -> Result<bool> {
        Ok(self.batches[usize::from(!self.admitted.is_empty())].1.is_done()?)
    }

    /// Notes what a step picked.
    pub fn admit(&mut self, admissions: &[Admission]) {
        self.admitted.extend(admissions.iter().filter(|admission| admission.expert != NOWHERE));
    }

    /// Starts the copies that the last step picked.
    pub fn start_admissions(&mut self, stage: &mut Stage, queue: &Queue) -> Result<()> {
        if self.admitted.is_empty() {
            return Ok(());
        }
        self.batches.rotate_left(1);
        let (list, is_done) = &mut self.batches[1];
        list.write(0, &self.admitted);
        let lowering = stage.lowering(Phase::Decode, 1, Bump::NO_GPU);
        let publish = lowering.publish_admissions(list.address(0), self.admitted.len());
        for Admission { expert, slot } in self.admitted.drain(..) {
            let wanted = (self.experts[expert as usize], self.slot_addresses[slot as usize]);
            self.bounce.copy(&self.background, &*self.host, &[wanted])?;
        }
        publish.iter().try_for_each(|call| queue.launch_on(&self.background, call, false))?;
        Ok(self.background.record(is_done)?)
    }

    /// Completes all background copies.
    pub fn finish_admissions(&mut self, stage: &mut Stage, queue: &Queue) -> Result<()> {
        self.start_admissions(stage, queue)?;
        Ok(self.background.synchronize()?)
    }
}

impl Drop for ExpertCache {
    fn drop(&mut self) {
        // A failure here was reported by the step that met it.
        let _ = self.background.synchronize();
    }
}
