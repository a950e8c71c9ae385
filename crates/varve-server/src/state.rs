//! The state that all routes share, and the life of the model: loading, idling and loading again.

use std::future;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::{select, task, time};
use varve_engine::{CacheSalt, Engine, Loading, Machine, Model};
use varve_gguf::Gguf;

use crate::engine_holder::{EngineHolder, ModelState};
use crate::error::{ApiError, ApiResult};
use crate::metrics::Metrics;
use crate::served_model::ServedModel;
use crate::{Config, Error};

/// Opens the model's file and loads the model with its vision encoder, reporting how far a download has come.
pub type ModelOpener = Box<dyn FnOnce(&(dyn Fn(Loading) + Sync)) -> Result<(Gguf, Model), String> + Send>;

/// The extractor through which a route gets the state.
pub type SharedState = State<Arc<ServerState>>;

/// Memory that is returned must be faulted in again, so a busy server returns it only this often.
const RETURN_MEMORY_AFTER: Duration = Duration::from_secs(2);

pub struct ServerState {
    pub config: Config,
    pub engine_holder: EngineHolder,
    pub metrics: Metrics,
    /// Notified when a piece of work has freed its memory. See [`Self::return_memory`].
    pub freed: Notify,
    /// Set when the first load is over.
    served: OnceLock<Arc<ServedModel>>,
    /// One permit for each request that may run or wait: the engine's slots plus `--queue`.
    permits: Arc<Semaphore>,
}

impl ServerState {
    pub fn new(config: Config) -> Self {
        let permits = Arc::new(Semaphore::new(0));
        ServerState {
            config,
            engine_holder: EngineHolder::new(),
            metrics: Metrics::default(),
            served: OnceLock::new(),
            permits,
            freed: Notify::new(),
        }
    }

    pub fn served(&self) -> ApiResult<Arc<ServedModel>> {
        self.served
            .get()
            .cloned()
            .ok_or_else(|| ApiError::unavailable("the model is loading").with_code("loading"))
    }

    /// Takes a permit, which the request holds until it ends. Fails with 429 if the queue is full.
    pub fn admit(&self) -> ApiResult<OwnedSemaphorePermit> {
        self.served()?;
        let full = |_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full; try again shortly");
        Arc::clone(&self.permits).try_acquire_owned().map_err(full)
    }

    /// Runs heavy work off the threads that serve connections. A panic there costs one request.
    pub async fn compute<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&ServedModel, &Config) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let server = Arc::clone(self);
        let served = self.served()?;
        let outcome = task::spawn_blocking(move || work(&served, &server.config)).await;
        self.freed.notify_one();
        outcome
            .unwrap_or_else(|panic| Err(ApiError::internal(format!("cannot prepare the request: {panic}"))))
    }

    /// Periodically returns free heap memory to the system. Prompts of all sizes pass through the heap, and
    /// fragmentation would otherwise make the process grow.
    pub async fn return_memory(self: Arc<Self>) {
        loop {
            self.freed.notified().await;
            time::sleep(RETURN_MEMORY_AFTER).await;
            drop(task::spawn_blocking(varve_os::return_free_memory).await);
        }
    }

    /// Loads the model, then unloads and loads it as requests go and come, and after a crash of its engine.
    /// Returns only if the first load fails.
    pub async fn manage_engine(self: &Arc<Self>, open: ModelOpener) -> Error {
        let machine = match self.open_machine() {
            Ok(machine) => Arc::new(machine),
            Err(error) => return Error::Load(error.to_string()),
        };
        let first_machine = Arc::clone(&machine);
        let model = match self.in_background(move |server| server.load(&first_machine, open)).await {
            Ok(model) => model,
            Err(cause) => return Error::Load(cause),
        };
        loop {
            let idle = async {
                let Some(idle_time) = self.config.idle_unload else { return future::pending().await };
                self.engine_holder.take_when_idle(idle_time).await
            };
            let (engine, reason) = select! {
                engine = idle => (engine, "was idle"),
                engine = self.engine_holder.take_when_broken() => (engine, "had failed"),
            };
            drop(task::spawn_blocking(|| drop(engine)).await);
            self.freed.notify_one();
            tracing::info!("unloaded the model, which {reason}");
            self.reload(&machine, &model).await;
        }
    }

    /// Conversations that were saved before the prefix cache was partitioned by API key go to the first key.
    fn open_machine(&self) -> varve_engine::Result<Machine> {
        let first_key = self.config.api_keys.first();
        let owner = first_key.map_or_else(CacheSalt::default, |key| CacheSalt::of_secret(key));
        Ok(Machine::open(&self.config.engine)?.with_default_owner(owner))
    }

    /// Another program may have taken the GPU, so a failure costs only the requests that were waiting.
    async fn reload(self: &Arc<Self>, machine: &Arc<Machine>, model: &Model) {
        loop {
            self.engine_holder.wanted().await;
            self.engine_holder.enter(ModelState::STARTING);
            let machine = Arc::clone(machine);
            let model = model.clone();
            match self.in_background(move |server| server.start(&machine, model)).await {
                Ok(engine) => return self.engine_holder.install(engine),
                Err(cause) => self.engine_holder.enter(ModelState::Refused(cause)),
            }
            self.engine_holder.unwanted().await;
            self.engine_holder.enter(ModelState::Unloaded);
        }
    }

    async fn in_background<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&ServerState) -> Result<T, String> + Send + 'static,
    ) -> Result<T, String> {
        let server = Arc::clone(self);
        task::spawn_blocking(move || work(&server)).await.unwrap_or_else(|panic| Err(panic.to_string()))
    }

    fn load(&self, machine: &Machine, open: ModelOpener) -> Result<Model, String> {
        let (gguf, model) = open(&|loading| self.report(loading))?;
        // This comes first, so that a faulty chat template is reported before minutes of loading.
        let served = ServedModel::new(model.clone(), gguf.metadata(), &self.config)
            .map_err(|error| error.to_string())?;
        let engine = self.start(machine, model.clone())?;
        let context = engine.max_context();
        let slots = engine.spec().sequences;
        self.permits.add_permits(slots + self.config.queue);
        self.engine_holder.install(engine);
        let served = self.served.get_or_init(|| Arc::new(ServedModel { context, slots, ..served }));
        tracing::info!("ready: {}, {context} tokens of context, {slots} at a time", served.name);
        Ok(model)
    }

    fn start(&self, machine: &Machine, model: Model) -> Result<Engine, String> {
        Engine::start_on(machine, model, &self.config.engine, &|loading| self.report(loading))
            .map_err(|error| error.to_string())
    }

    fn report(&self, loading: Loading) {
        if self.engine_holder.loading().is_none_or(|before| before.task != loading.task) {
            tracing::info!("{}", loading.task);
        }
        self.engine_holder.enter(ModelState::Loading(loading));
    }
}
