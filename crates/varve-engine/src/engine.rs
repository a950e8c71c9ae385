//! The handle on a running model.

use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};

use varve_cpu::CpuBackend;
use varve_device::{Backend, Image, KernelTime, StageSpec};
use varve_gguf::{Bytes, Gguf};
use varve_gpu::GpuBackend;
use varve_model::Model;
use varve_plan::{Backends, Hardware, Plan};

use crate::devices::{Loading, OpenedDevices, VramGauge};
use crate::draft_head::DraftHead;
use crate::drafts::choose_draft_head;
use crate::guard::{CrashSignal, with_mapped_files};
use crate::image_encoder::ImageEncoder;
use crate::images::choose_vision_encoder;
use crate::inputs::{EmbeddingReader, InputReader};
use crate::machine::Grant;
use crate::model_options::{apply_dense_quant, apply_kv_and_rope};
use crate::monitor::{History, Interval, Monitor, Observation};
use crate::options::Options;
use crate::pipeline::Pipeline;
use crate::planning::Replanner;
use crate::prefix_cache::{CacheHandle, PrefixCache};
use crate::reads::{DecodeReads, ReadCounter};
use crate::request::Limits;
use crate::routing::RoutingLog;
use crate::scheduler::Scheduler;
use crate::sequence::Sequence;
use crate::stage_runner::{SharedStage, StageRunner};
use crate::status::StatusBoard;
use crate::threads::{JoinOnDrop, lock};
use crate::{Error, Machine, Request, Response, Result, ScoreRequest, Status, devices};

/// A running model. Dropping it ends the requests that are still open, saves the conversations if they have
/// a folder, and frees its devices.
pub struct Engine {
    model: Model,
    pub(crate) plan: Grant,
    replanner: Replanner,
    status: Arc<StatusBoard>,
    history: Arc<Mutex<History>>,
    crash: Arc<CrashSignal>,
    monitor: Monitor,
    pub(crate) vram: VramGauge,
    // Fields drop in order: closing the queue ends the scheduler, which is then waited for.
    queue: Sender<Vec<Sequence>>,
    _scheduler: JoinOnDrop,
    pub(crate) cache: CacheHandle,
    // The ranking is saved before the devices are freed, which takes seconds that Windows may not grant.
    log: Arc<Mutex<RoutingLog>>,
    stages: Vec<SharedStage>,
    reads: Arc<Mutex<ReadCounter>>,
}

impl Engine {
    /// Starts the model in a GGUF, given any shard or the folder.
    pub fn open(
        path: impl AsRef<Path>,
        options: &Options,
        progress: &(dyn Fn(Loading) + Sync),
    ) -> Result<Self> {
        let gguf = Gguf::open(path).map_err(varve_model::Error::from)?;
        Self::start(Model::load(&gguf)?, options, progress)
    }

    /// Places a model on the machine, and returns when it is ready for requests.
    pub fn start(model: Model, options: &Options, progress: &(dyn Fn(Loading) + Sync)) -> Result<Self> {
        Self::start_on(&Machine::open(options)?, model, options, progress)
    }

    /// As [`start`](Self::start), for a program that runs several models, or loads and unloads one. The model gets the
    /// memory that the machine's other engines leave; [`Machine::engines_in_the_way`] tells whether that is enough.
    pub fn start_on(
        machine: &Machine,
        mut model: Model,
        options: &Options,
        progress: &(dyn Fn(Loading) + Sync),
    ) -> Result<Self> {
        let quantized = prepare(&mut model, options)?;
        let log = RoutingLog::open(&model, options)?;
        let open = || devices::open(machine, &model.program, &quantized, options, &log.initial, progress);
        let opened = with_mapped_files(&model.files(), open)??;
        opened.plan.notes.iter().for_each(|note| tracing::info!("{note}"));
        Self::with_devices(machine, model, options, log, opened)
    }

    pub(crate) fn with_devices(
        machine: &Machine,
        model: Model,
        options: &Options,
        log: RoutingLog,
        OpenedDevices { plan, devices, vram, replanner }: OpenedDevices,
    ) -> Result<Self> {
        let spec = &plan.stages[0].spec;
        let cache = PrefixCache::open(machine, &model, &plan, options, &devices)?;
        let (monitor, meters) = Monitor::new(Arc::clone(&machine.gpu), &model.program, &plan);
        let mut stages = Vec::new();
        for (device, meter) in devices.into_iter().zip(meters) {
            stages.push(StageRunner::shared(device, model.files(), meter));
        }
        let reader =
            EmbeddingReader { program: Arc::clone(&model.program), threads: machine.row_readers.clone() };
        let draft_head = stages.last().filter(|_| model.program.draft.is_some()).map(|stage| DraftHead {
            reader: reader.clone(),
            stage: Arc::clone(stage),
            window: spec.window,
            min_probability: options.spec_min_p.unwrap_or(0.0),
        });
        let log = Arc::new(Mutex::new(log));
        let reads = Arc::new(Mutex::new(ReadCounter::new(&model.program, &plan, machine.backends())));
        let scheduler = Scheduler::new(
            InputReader::new(reader),
            spec,
            plan.batch_groups,
            Pipeline::new(&stages, Arc::clone(&log), Arc::clone(&reads))?,
            cache.clone(),
            draft_head,
            ImageEncoder::new(Arc::clone(&stages[0]), model.program.hidden),
        );
        let status = Arc::clone(&scheduler.status);
        let history = Arc::clone(&scheduler.history);
        let crash = Arc::clone(&scheduler.crash);
        let (queue, arrivals) = mpsc::channel();
        let _scheduler = JoinOnDrop::spawn("varve-engine", move || scheduler.run(&arrivals))?;
        Ok(Engine {
            model,
            plan: machine.grant(plan),
            replanner,
            status,
            history,
            crash,
            monitor,
            vram,
            queue,
            _scheduler,
            cache,
            stages,
            log,
            reads,
        })
    }

    /// Queues a request. Its tokens arrive through the response, and dropping that cancels it.
    pub fn generate(&self, request: Request) -> Result<Response> {
        self.submit(Sequence::for_generation(request, self.limits())?)
    }

    /// Queues several requests at the same instant, so that they share steps from the first one on.
    pub fn generate_all(&self, requests: impl IntoIterator<Item = Request>) -> Result<Vec<Response>> {
        let pairs = requests.into_iter().map(|request| Sequence::for_generation(request, self.limits()));
        let (sequences, responses) = pairs.collect::<Result<_>>()?;
        self.enqueue(sequences).map(|()| responses)
    }

    /// Queues a request for the logits after each of some given tokens.
    pub fn logits(&self, request: ScoreRequest) -> Result<Response> {
        self.submit(Sequence::for_scoring(request, self.limits())?)
    }

    /// Keeps the requests that `work` makes out of the learned ranking, the routing trace and the
    /// [intervals](Self::intervals), for those that say nothing about the engine's use. `work` must wait for the last
    /// event of each, and no other request may be open.
    pub fn without_recording<T>(&mut self, work: impl FnOnce(&Engine) -> T) -> T {
        lock(&self.log).is_paused = true;
        let intervals = std::mem::take(&mut lock(&self.history).intervals);
        let result = work(self);
        lock(&self.history).intervals = intervals;
        lock(&self.log).is_paused = false;
        result
    }

    /// Runs the vision encoder by itself, between steps, and gives an embedding for each cell of the image.
    pub fn encode(&self, image: &Image) -> Result<Vec<f32>> {
        Ok(lock(&self.stages[0]).encode(image)?)
    }

    fn limits(&self) -> Limits<'_> {
        let program = &self.model.program;
        Limits {
            vocabulary: program.vocabulary(),
            context: self.max_context(),
            window: self.spec().window,
            has_draft_head: program.draft.is_some(),
            vision_encoder: program.vision_encoder.as_deref(),
        }
    }

    fn submit(&self, (sequence, response): (Sequence, Response)) -> Result<Response> {
        self.enqueue(vec![sequence]).map(|()| response)
    }

    fn enqueue(&self, sequences: Vec<Sequence>) -> Result<()> {
        self.status.count_submitted(sequences.len());
        self.queue.send(sequences).map_err(|_| Error::Stopped)
    }

    /// Calls `listener` when the scheduler panics, or at once if it has. From then on every request fails with
    /// [`Error::Crashed`]. The call may come on the engine's own thread, so it must not drop the engine or wait for it.
    pub fn on_crash(&self, listener: impl FnOnce() + Send + 'static) {
        self.crash.listen(Box::new(listener));
    }

    /// What the engine was doing after its last step, with the requests that have come since. It does not wait for the
    /// step under way.
    pub fn status(&self) -> Status {
        self.status.read()
    }

    /// Its recent work, where its experts lie, and its GPUs' sensors. It does not wait for the step under way.
    pub fn observe(&self) -> Observation {
        self.monitor.observe(self.intervals(), |stage| {
            if let Ok(mut stage) = self.stages[stage].try_lock() {
                stage.publish_residency();
            }
        })
    }

    /// The part of an [`Observation`] that asks nothing of the devices.
    pub fn intervals(&self) -> Vec<Interval> {
        lock(&self.history).intervals.iter().cloned().collect()
    }

    /// How much each expert has been used, in this run and in those that it started from.
    pub fn ranking(&self) -> crate::Ranking {
        lock(&self.log).ranking()
    }

    /// The model, with its sampling defaults and stop tokens.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Where everything lives.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Tells what the plan would be with other options.
    pub fn replanner(&self) -> &Replanner {
        &self.replanner
    }

    /// The limits that all stages have in common, such as the number of sequences.
    pub fn spec(&self) -> &StageSpec {
        &self.plan.stages[0].spec
    }

    /// The most tokens in one sequence, prompt and answer together.
    pub fn max_context(&self) -> usize {
        self.plan.max_context()
    }

    /// By how much the GPUs' free VRAM has fallen since the start, by the driver's count, plus their contexts.
    /// Nothing is freed while the engine runs, so this is also its peak. Other programs' changes are in it too.
    pub fn vram_bytes(&self) -> Result<u64> {
        self.vram.taken_bytes()
    }

    /// The bytes that decode steps have read since the last call, as computed from the program and their routing.
    pub fn take_decode_reads(&self) -> DecodeReads {
        lock(&self.reads).take()
    }

    /// Switches the timing of single kernels on or off, which is best done between requests.
    pub fn set_profiling(&self, enabled: bool) {
        self.stages.iter().for_each(|stage| lock(stage).set_profiling(enabled));
    }

    /// Each stage's kernel times since the last call.
    pub fn take_profile(&self) -> Vec<Vec<KernelTime>> {
        self.stages.iter().map(|stage| lock(stage).take_profile()).collect()
    }
}

/// The plan that [`Engine::start`] would make on some hardware. It reads no weights, so the file's header is enough.
pub fn plan(mut model: Model, hardware: &Hardware, options: &Options) -> Result<Plan> {
    prepare(&mut model, options)?;
    let gpu: Arc<dyn Backend> = Arc::new(GpuBackend::default());
    let backends = Backends { cpu: &CpuBackend::default(), gpu: &gpu };
    crate::planning::plan(&model.program, backends, &mut hardware.clone(), &options.plan)
}

/// Applies the options that change the model, which must come before planning. Returns the bytes of the
/// matrices that are to be quantized.
pub(crate) fn prepare(model: &mut Model, options: &Options) -> Result<Vec<Bytes>> {
    choose_draft_head(model, options)?;
    choose_vision_encoder(model, options)?;
    apply_kv_and_rope(model, options)?;
    Ok(apply_dense_quant(model, options))
}
