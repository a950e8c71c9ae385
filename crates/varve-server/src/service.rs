//! The state that all routes share, and the life of the model: loading, idling and loading again.

use std::future;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::http::StatusCode;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::{select, task, time};
use varve_engine::{CacheSalt, Engine, Loading, Machine, Model};

use crate::error::{ApiError, ApiResult};
use crate::host::{Host, ModelState};
use crate::metrics::Metrics;
use crate::served::Served;
use crate::{Config, Error, Opener};

/// Memory that is returned must be faulted in again, so a busy server returns it only this often.
const RETURN_MEMORY_AFTER: Duration = Duration::from_secs(2);

pub struct Service {
    pub config: Config,
    pub host: Host,
    pub metrics: Metrics,
    /// Told when some work has ended and freed its memory.
    pub freed: Notify,
    /// Set when the first load is over.
    served: OnceLock<Arc<Served>>,
    /// One for each request that may run or wait.
    places: Arc<Semaphore>,
}

impl Service {
    pub fn new(config: Config) -> Self {
        let places = Arc::new(Semaphore::new(0));
        Service {
            config,
            host: Host::new(),
            metrics: Metrics::default(),
            served: OnceLock::new(),
            places,
            freed: Notify::new(),
        }
    }

    pub fn served(&self) -> ApiResult<Arc<Served>> {
        self.served
            .get()
            .cloned()
            .ok_or_else(|| ApiError::unavailable("the model is loading").with_code("loading"))
    }

    /// A place in the queue, held until the request's work is over.
    pub fn admit(&self) -> ApiResult<OwnedSemaphorePermit> {
        self.served()?;
        let full = |_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full; try again shortly");
        Arc::clone(&self.places).try_acquire_owned().map_err(full)
    }

    /// Runs heavy work off the threads that serve connections. A panic there costs one request.
    pub async fn compute<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Served, &Config) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let (service, served) = (Arc::clone(self), self.served()?);
        let outcome = task::spawn_blocking(move || work(&served, &service.config)).await;
        self.freed.notify_one();
        outcome
            .unwrap_or_else(|panic| Err(ApiError::internal(format!("cannot prepare the request: {panic}"))))
    }

    /// Keeps the process at the size of what it uses. Conversations and prompts of all sizes pass through the heap, and
    /// the gaps that they leave would add up.
    pub async fn return_memory(self: Arc<Self>) {
        loop {
            self.freed.notified().await;
            time::sleep(RETURN_MEMORY_AFTER).await;
            drop(task::spawn_blocking(varve_os::return_free_memory).await);
        }
    }

    /// Loads the model, then unloads and loads it as requests go and come, and after a crash of its engine.
    /// Returns only if the first load fails.
    pub async fn keep_model(self: &Arc<Self>, open: Opener) -> Error {
        let machine = match self.open_machine() {
            Ok(machine) => Arc::new(machine),
            Err(error) => return Error::Load(error.to_string()),
        };
        let first_machine = Arc::clone(&machine);
        let model = match self.in_background(move |service| service.load(&first_machine, open)).await {
            Ok(model) => model,
            Err(cause) => return Error::Load(cause),
        };
        loop {
            let idle = async {
                let Some(patience) = self.config.idle_unload else { return future::pending().await };
                self.host.take_when_idle(patience).await
            };
            let (engine, reason) = select! {
                engine = idle => (engine, "was idle"),
                engine = self.host.take_when_broken() => (engine, "had failed"),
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
            self.host.wanted().await;
            self.host.enter(ModelState::STARTING);
            let machine = Arc::clone(machine);
            let model = model.clone();
            match self.in_background(move |service| service.start(&machine, model)).await {
                Ok(engine) => return self.host.install(engine),
                Err(cause) => self.host.enter(ModelState::Refused(cause)),
            }
            self.host.unwanted().await;
            self.host.enter(ModelState::Unloaded);
        }
    }

    async fn in_background<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Service) -> Result<T, String> + Send + 'static,
    ) -> Result<T, String> {
        let service = Arc::clone(self);
        task::spawn_blocking(move || work(&service)).await.unwrap_or_else(|panic| Err(panic.to_string()))
    }

    fn load(&self, machine: &Machine, open: Opener) -> Result<Model, String> {
        let (gguf, model) = open(&|loading| self.report(loading))?;
        // First, so that a faulty template shows before minutes of loading.
        let served =
            Served::new(model.clone(), gguf.metadata(), &self.config).map_err(|error| error.to_string())?;
        let engine = self.start(machine, model.clone())?;
        let (context, slots) = (engine.max_context(), engine.spec().sequences);
        self.places.add_permits(slots + self.config.queue);
        self.host.install(engine);
        let served = self.served.get_or_init(|| Arc::new(Served { context, slots, ..served }));
        tracing::info!("ready: {}, {context} tokens of context, {slots} at a time", served.name);
        Ok(model)
    }

    fn start(&self, machine: &Machine, model: Model) -> Result<Engine, String> {
        Engine::start_on(machine, model, &self.config.engine, &|loading| self.report(loading))
            .map_err(|error| error.to_string())
    }

    fn report(&self, loading: Loading) {
        if self.host.loading().is_none_or(|before| before.task != loading.task) {
            tracing::info!("{}", loading.task);
        }
        self.host.enter(ModelState::Loading(loading));
    }
}
