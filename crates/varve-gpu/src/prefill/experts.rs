//! Runs the routed experts of a prefill chunk. For each MoE layer the host reads the routing, decides where each expert
//! is computed, and launches the grouped GEMMs: first for the cached experts, and then for each batch that streams in.

use std::sync::Arc;

use varve_device::ExpertUses;
use varve_device::mailbox::Mailbox;

use super::placement::Placement;
use super::streamer::ExpertStreamer;
use crate::Result;
use crate::driver::{Context, Event, Mapped};
use crate::expert_cache::{ExpertCache, ExpertRoute, MissPolicy, read_failed};
use crate::kernels::{Address, NULL};
use crate::lower::{PrefillPass, RoutedLayer, SHORT_PREFILL_ROWS, StageLayout, placement_bytes};
use crate::queue::Queue;

/// The mapped memory through which the GPU sends a layer's routing, and the host its placement.
pub struct RoutingBuffers {
    chosen: Mapped,
    placement: Mapped,
    /// Recorded once `chosen` has been written.
    routed: Event,
}

impl RoutingBuffers {
    pub fn new(context: &Arc<Context>, stage: &StageLayout) -> Result<Self> {
        let uses = stage.spec.prefill_rows * stage.experts_used();
        let experts = stage.moes().map(|moe| moe.experts()).max().unwrap_or(0);
        Ok(RoutingBuffers {
            chosen: Mapped::new(context, 4 * uses)?,
            placement: Mapped::new(context, placement_bytes(uses, experts))?,
            routed: Event::new(context)?,
        })
    }
}

/// One chunk on its way through the MoE layers.
pub struct ChunkExperts<'a> {
    pub buffers: &'a mut RoutingBuffers,
    pub streamer: &'a mut ExpertStreamer,
    pub queue: &'a mut Queue,
    pub cache: &'a ExpertCache,
    pub mailbox: Mailbox,
    pub miss_policy: MissPolicy,
    /// Each expert's address in the cache, or null.
    pub cached: &'a [Address],
    /// For each row, where its experts have been computed so far.
    pub row_counts: Vec<ExpertUses>,
}

impl ChunkExperts<'_> {
    /// Runs the experts of the layer at which `pass` has stopped, and appends each row's choice to `routing`.
    pub fn run_layer(
        &mut self,
        pass: &mut PrefillPass,
        layer: &RoutedLayer,
        routing: &mut Vec<u16>,
    ) -> Result<()> {
        let RoutingBuffers { chosen, placement: tables, routed } = self.buffers;
        let moe = layer.moe;
        let rows = self.row_counts.len();
        let uses = rows * moe.experts_used;
        let experts = &self.cache.experts[layer.first_expert..][..moe.experts()];
        let cached = &self.cached[layer.first_expert..][..moe.experts()];
        // A long chunk has queued all uncached experts in advance.
        let fetches_on_demand = rows <= SHORT_PREFILL_ROWS && cached.contains(&NULL);

        pass.copy("routing out", chosen.address(0), layer.chosen, 4 * uses);
        if fetches_on_demand {
            pass.send_inputs_to_cpu(layer);
        }
        self.queue.submit(pass.take_calls())?;
        self.queue.stream.record(routed)?;
        pass.shared_expert(layer);
        self.queue.submit(pass.take_calls())?;
        routed.synchronize()?;

        // SAFETY: only "routing out" writes this buffer. It has ended, and the next is launched after this function.
        let chosen: &[u32] = unsafe { chosen.as_slice(uses) };
        let mut placement = Placement::new(chosen, moe.experts_used, moe.experts());
        if fetches_on_demand {
            let over_pcie = split_misses(&mut placement, cached, rows, self.miss_policy);
            let over_pcie: Vec<_> = over_pcie.into_iter().map(|index| experts[index]).collect();
            self.streamer.enqueue(self.cache, layer.layer, &over_pcie)?;
        }
        let hits = cached.iter().copied().enumerate().filter(|&(_, address)| address != NULL);
        let hit_jobs = placement.on_gpu(ExpertRoute::Vram, hits);
        let mut streamed_jobs = Vec::new();
        for batch in self.streamer.batches(layer.layer) {
            let in_ring = batch.experts.iter().map(|&(expert, address)| (expert.index, address));
            streamed_jobs.push(placement.on_gpu(ExpertRoute::Pcie, in_ring));
        }

        // SAFETY: only "placement in" reads this buffer. The last one came before `routed`, and the next is lowered below.
        let misses = placement.write(unsafe { tables.as_slice(2 * uses) });
        let jobs_offset = 2 * uses * size_of::<u32>();
        tables.write(jobs_offset, &placement.jobs);
        pass.copy(
            "placement in",
            layer.placement(),
            tables.address(0),
            jobs_offset + size_of_val(&*placement.jobs),
        );

        pass.jobs(layer, &hit_jobs);
        for jobs in streamed_jobs {
            if self.queue.profiling {
                // An empty call, to which the profile charges the wait.
                pass.copy("waiting for PCIe", NULL, NULL, 0);
            }
            self.queue.submit(pass.take_calls())?;
            self.streamer.acquire(&self.queue.stream)?;
            pass.jobs(layer, &jobs);
            self.queue.submit(pass.take_calls())?;
            self.streamer.release(&self.queue.stream, self.cache)?;
        }
        self.queue.submit(pass.take_calls())?;

        // From here on the host works while the GPU does.
        if !misses.is_empty() {
            // SAFETY: the GPU wrote the inputs and last read the outputs before `routed`. It touches neither until the
            // caller lowers the end of this layer, and no decode step is running.
            unsafe { self.mailbox.compute(&*self.cache.host, moe.set, &misses) }.map_err(read_failed)?;
        }
        placement.count(experts, &mut self.row_counts);
        routing.extend(chosen.iter().map(|&expert| expert as u16));
        Ok(())
    }
}

/// Gives the CPU its share of the used experts that are not cached, and returns the others in rising order.
fn split_misses(
    placement: &mut Placement,
    cached: &[Address],
    rows: usize,
    policy: MissPolicy,
) -> Vec<usize> {
    let mut missed: Vec<_> =
        (0..cached.len()).filter(|&index| cached[index] == NULL && placement.uses[index] > 0).collect();
    missed.sort_by_key(|&index| placement.uses[index]);
    let uses: Vec<_> = missed.iter().map(|&index| placement.uses[index]).collect();
    for index in missed.drain(..policy.cpu_experts(rows, &uses)) {
        placement.on_cpu(index);
    }
    missed.sort_unstable();
    missed
}
