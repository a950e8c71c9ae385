//! Runs the routed experts of a prefill chunk. For each MoE layer the host reads the routing, decides where each expert
//! is computed, and launches the grouped GEMMs: for the cached experts, and for each batch that streams in.
//! Meanwhile the CPU computes the missed experts with the fewest rows.

use std::sync::Arc;
use std::{panic, thread};

use varve_device::mailbox::Mailbox;
use varve_device::{DeviceError, ExpertHost, ExpertMiss, ExpertSetId, ExpertUses, Moe};

use super::forecast::Forecast;
use super::placement::Placement;
use super::streamer::ExpertStreamer;
use crate::Result;
use crate::driver::{Context, Event, Mapped};
use crate::expert_cache::{Expert, ExpertCache, ExpertRoute, MAX_CPU_USES, MissPolicy, read_failed};
use crate::kernels::{Address, NULL};
use crate::lower::{JobBatch, PrefillPass, RoutedLayer, SHORT_PREFILL_ROWS, StageLayout, placement_bytes};
use crate::queue::Queue;

/// The mapped memory through which the GPU sends a layer's routing, and the host its placement.
pub struct RoutingBuffers {
    chosen: Mapped,
    placement: Mapped,
    /// Recorded once `chosen` has been written.
    routed: Event,
    /// The row of each of the CPU's misses, and the event after which their inputs are in the mailbox.
    cpu_rows: Mapped,
    inputs_sent: Arc<Event>,
}

impl RoutingBuffers {
    pub fn new(context: &Arc<Context>, stage: &StageLayout) -> Result<Self> {
        let uses = stage.spec.prefill_rows * stage.experts_used();
        let experts = stage.moes().map(|moe| moe.experts()).max().unwrap_or(0);
        Ok(RoutingBuffers {
            chosen: Mapped::new(context, 4 * uses)?,
            placement: Mapped::new(context, placement_bytes(uses, experts))?,
            routed: Event::new(context)?,
            cpu_rows: Mapped::new(context, 4 * MAX_CPU_USES)?,
            inputs_sent: Arc::new(Event::new(context)?),
        })
    }
}

/// A MoE layer of the stage.
#[derive(Clone, Copy)]
pub struct MoeLayer<'a> {
    pub layer: usize,
    pub moe: &'a Moe,
    /// The number of its first expert in the expert cache.
    pub first_expert: usize,
}

/// One chunk on its way through the MoE layers.
pub struct ChunkExperts<'a> {
    pub buffers: &'a mut RoutingBuffers,
    pub streamer: &'a mut ExpertStreamer,
    pub forecast: &'a mut Forecast,
    pub queue: &'a mut Queue,
    pub cache: &'a ExpertCache,
    pub mailbox: Mailbox,
    pub miss_policy: &'a mut MissPolicy,
    /// The layers that have not been run yet.
    pub layers: &'a [MoeLayer<'a>],
    /// Each expert's address in the cache, or null.
    pub cached: &'a [Address],
    /// For each row, where its experts have been computed so far.
    pub row_counts: Vec<ExpertUses>,
}

impl<'a> ChunkExperts<'a> {
    /// A layer's experts that are not in the cache, in rising order.
    fn uncached(&self, layer: &MoeLayer) -> impl Iterator<Item = Expert> + use<'a> {
        let (experts, cached) = (&self.cache.experts, self.cached);
        let numbers = layer.first_expert..layer.first_expert + layer.moe.experts();
        numbers.filter(move |&number| cached[number] == NULL).map(move |number| experts[number])
    }

    /// A long chunk uses nearly every expert, so it reads those that are not pinned without waiting for the routing.
    fn reads_all_ahead(&self) -> bool {
        self.row_counts.len() > SHORT_PREFILL_ROWS
    }

    /// Starts the transfers that need not wait for any routing.
    pub fn begin(&mut self) -> Result<()> {
        if self.reads_all_ahead() {
            for layer in self.layers {
                self.streamer.uploader.read_ahead(self.uncached(layer))?;
            }
        }
        self.fetch_ahead()
    }

    /// Gives PCIe some likely misses of the next layer, to last until that is routed.
    fn fetch_ahead(&mut self) -> Result<()> {
        let rows = self.row_counts.len();
        let is_share_limited = self.miss_policy.prefill_share(rows).is_some_and(|share| share < 1.0);
        let Some(layer) = self.layers.first().filter(|_| !is_share_limited) else { return Ok(()) };
        let candidates =
            self.uncached(layer).filter(Expert::is_pinned).map(|expert| expert.id.index).collect();
        let chosen = self.forecast.choose(&*self.cache.host, layer.moe, rows, candidates);
        let experts: Vec<_> =
            chosen.into_iter().map(|index| self.cache.experts[layer.first_expert + index]).collect();
        self.streamer.enqueue(layer.layer, &experts)
    }

    /// Runs the experts of the layer at which `pass` has stopped, and appends each row's choice to `routing`.
    pub fn run_layer(
        &mut self,
        pass: &mut PrefillPass,
        routed: &RoutedLayer,
        routing: &mut Vec<u16>,
    ) -> Result<()> {
        let layer = self.layers.split_off_first().expect("the pass stops at each MoE layer");
        let moe = layer.moe;
        let rows = self.row_counts.len();
        let chosen = self.await_routing(pass, routed)?;
        let batches_ahead = self.streamer.batches(layer.layer).count();
        let mut placement = Placement::new(&chosen, moe.experts_used, moe.experts());
        if self.uncached(layer).next().is_some() {
            let had_arrived = self.streamer.has_caught_up()?;
            self.forecast.observe(&*self.cache.host, moe, rows, &placement.uses, had_arrived);
            self.split_misses(layer, &mut placement)?;
        }
        let cached = &self.cached[layer.first_expert..][..moe.experts()];
        let hits = cached.iter().copied().enumerate().filter(|&(_, address)| address != NULL);
        let hit_jobs = placement.on_gpu(ExpertRoute::Vram, hits);
        let mut streamed_jobs = Vec::new();
        for batch in self.streamer.batches(layer.layer) {
            let in_ring = batch.experts.iter().map(|&(expert, address)| (expert.id.index, address));
            streamed_jobs.push(placement.on_gpu(ExpertRoute::Pcie, in_ring));
        }
        let misses = self.send_placement(pass, routed, &placement)?;

        let (ahead, later) = streamed_jobs.split_at(batches_ahead);
        let jobs = LayerJobs { ahead, hits: &hit_jobs, later };
        if misses.is_empty() {
            self.launch_jobs(pass, routed, jobs)?;
        } else {
            let cpu = CpuShare { host: &*self.cache.host, mailbox: self.mailbox, set: moe.set, misses };
            let inputs_sent = Arc::clone(&self.buffers.inputs_sent);
            cpu.compute_beside(&inputs_sent, || self.launch_jobs(pass, routed, jobs))?;
            self.miss_policy.observe_prefill_layer(self.queue.stream.is_done()?);
        }
        placement.count(&self.cache.experts[layer.first_expert..], &mut self.row_counts);
        routing.extend(chosen.iter().map(|&expert| expert as u16));
        Ok(())
    }

    /// Returns each row's experts. The shared expert keeps the GPU busy while the host places them.
    fn await_routing(&mut self, pass: &mut PrefillPass, routed: &RoutedLayer) -> Result<Vec<u32>> {
        let uses = self.row_counts.len() * routed.moe.experts_used;
        pass.copy("routing out", self.buffers.chosen.address(0), routed.chosen, 4 * uses);
        self.queue.submit(pass.take_calls())?;
        self.queue.stream.record(&self.buffers.routed)?;
        pass.shared_expert(routed);
        self.queue.submit(pass.take_calls())?;
        self.buffers.routed.synchronize()?;
        Ok(self.buffers.chosen.read(0, uses))
    }

    /// Gives the CPU its share of the used experts that are neither cached nor on their way, and queues the others.
    fn split_misses(&mut self, layer: &MoeLayer, placement: &mut Placement) -> Result<()> {
        let mut is_wanted: Vec<_> = placement.uses.iter().map(|&uses| uses > 0).collect();
        for (expert, _) in self.streamer.batches(layer.layer).flat_map(|batch| &batch.experts) {
            is_wanted[expert.id.index] = false;
        }
        let missed = self.uncached(layer).filter(|expert| is_wanted[expert.id.index]);
        // What comes from the disk takes PCIe no time to speak of.
        let (mut in_ram, mut over_pcie): (Vec<_>, Vec<_>) = missed.partition(|expert| expert.is_in_ram);
        in_ram.sort_by_key(|expert| (placement.uses[expert.id.index], expert.is_pinned()));
        let uses: Vec<_> = in_ram.iter().map(|expert| placement.uses[expert.id.index]).collect();
        let on_cpu = self.miss_policy.cpu_experts(self.row_counts.len(), &uses, over_pcie.len());
        in_ram.drain(..on_cpu).for_each(|expert| placement.on_cpu(expert.id.index));

        over_pcie.extend(in_ram);
        over_pcie.sort_unstable_by_key(|expert| expert.id);
        if !self.reads_all_ahead() {
            self.streamer.uploader.read_ahead(over_pcie.iter().copied())?;
        }
        // The pinned ones cross PCIe while the others are being read.
        let (pinned, staged): (Vec<_>, Vec<_>) = over_pcie.into_iter().partition(Expert::is_pinned);
        self.streamer.enqueue(layer.layer, &pinned)?;
        self.streamer.enqueue(layer.layer, &staged)
    }

    /// Sends the CPU its inputs and the GPU its tables. Returns the CPU's misses, each with an input row of its own.
    fn send_placement(
        &mut self,
        pass: &mut PrefillPass,
        routed: &RoutedLayer,
        placement: &Placement,
    ) -> Result<Vec<ExpertMiss>> {
        let RoutingBuffers { placement: tables, cpu_rows, inputs_sent, .. } = self.buffers;
        let uses = self.row_counts.len() * routed.moe.experts_used;
        // SAFETY: only "placement in" reads this buffer. The last one came before the routing, and the next is below.
        let mut misses = placement.write(unsafe { tables.as_slice(2 * uses) });
        if !misses.is_empty() {
            let rows: Vec<_> =
                misses.iter_mut().map(|miss| std::mem::replace(&mut miss.input, miss.output)).collect();
            cpu_rows.write(0, &rows);
            pass.send_inputs_to_cpu(routed, cpu_rows.address(0), misses.len());
            self.queue.submit(pass.take_calls())?;
            self.queue.stream.record(inputs_sent)?;
            self.queue.stream.flush()?;
        }
        let jobs_offset = 2 * uses * size_of::<u32>();
        tables.write(jobs_offset, &placement.jobs);
        pass.copy(
            "placement in",
            routed.placement(),
            tables.address(0),
            jobs_offset + size_of_val(&*placement.jobs),
        );
        Ok(misses)
    }

    fn launch_jobs(&mut self, pass: &mut PrefillPass, routed: &RoutedLayer, jobs: LayerJobs) -> Result<()> {
        self.launch_streamed(pass, routed, jobs.ahead)?;
        pass.jobs(routed, jobs.hits);
        self.launch_streamed(pass, routed, jobs.later)?;
        self.submit_before_wait(pass, "waiting for the CPU")?;
        self.fetch_ahead()
    }

    fn launch_streamed(
        &mut self,
        pass: &mut PrefillPass,
        routed: &RoutedLayer,
        streamed: &[JobBatch],
    ) -> Result<()> {
        for jobs in streamed {
            self.submit_before_wait(pass, "waiting for PCIe")?;
            self.streamer.acquire(&self.queue.stream)?;
            pass.jobs(routed, jobs);
            self.queue.submit(pass.take_calls())?;
            self.streamer.release(&self.queue.stream)?;
        }
        Ok(())
    }

    /// Hands the GPU what has been lowered. A profile gets an empty call, to which it charges the wait that follows.
    fn submit_before_wait(&mut self, pass: &mut PrefillPass, label: &'static str) -> Result<()> {
        if self.queue.profiling {
            pass.copy(label, NULL, NULL, 0);
        }
        self.queue.submit(pass.take_calls())?;
        Ok(self.queue.stream.flush()?)
    }
}

/// The GPU's jobs of one layer, in the order in which they run. The experts that were fetched ahead come first, which
/// frees their part of the ring, and the hits then fill the wait for the later ones.
#[derive(Clone, Copy)]
struct LayerJobs<'a> {
    ahead: &'a [JobBatch],
    hits: &'a JobBatch,
    later: &'a [JobBatch],
}

/// The uses of one layer that the CPU computes.
struct CpuShare<'a> {
    host: &'a dyn ExpertHost,
    mailbox: Mailbox,
    set: ExpertSetId,
    misses: Vec<ExpertMiss>,
}

impl CpuShare<'_> {
    /// Computes them on another thread once `inputs_sent` has passed, while this one runs `launch`.
    fn compute_beside(self, inputs_sent: &Event, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        let compute = move || {
            let CpuShare { host, mailbox, set, misses } = self;
            let mut result = Ok(());
            host.while_awake(&mut || {
                result = inputs_sent.synchronize().map_err(DeviceError::from).and_then(|()| {
                    // SAFETY: the GPU has written the inputs, and last read the outputs before this layer's routing. It
                    // touches neither until the end of this layer is lowered, and no decode step is running.
                    unsafe { mailbox.compute(host, set, &misses, &mut |_| ()) }.map_err(read_failed)
                });
            });
            result
        };
        thread::scope(|scope| {
            let thread = thread::Builder::new().name("varve-misses".into()).spawn_scoped(scope, compute);
            let thread =
                thread.map_err(|error| DeviceError::Failed(format!("cannot start a thread: {error}")))?;
            let launched = launch();
            launched.and(thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
        })
    }
}
