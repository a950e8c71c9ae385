//! The models that the server offers, and which of them are loaded.
//!
//! A model is *open* when its files and its vocabulary have been read, which is enough to prepare a request, and
//! *loaded* when it has an engine. A request takes a [`Lease`] on that engine. `state.rs` decides what to load and
//! unload for the leases, and `manager.rs` does it.

mod manager;
mod names;
mod state;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::Duration;

use tokio::sync::{Notify, Semaphore, oneshot, watch};
use tokio::time::{self, Instant};
use varve_engine::{CacheStatus, Engine, Interval, Loading, Machine, Plan};

use crate::error::{ApiError, ApiResult};
use crate::monitor::ModelState;
use crate::served_model::ServedModel;
use crate::{Config, ModelConfig};
use state::{Entry, Phase, State, Ticket, Waiter};

/// The model for a request that names none that is known.
pub const FIRST: usize = 0;
/// Opening a model takes longer than this only if it is being downloaded, for which no request should wait.
const MAX_OPENING_WAIT: Duration = Duration::from_secs(30);
/// For so long after the start, a list of the models waits for their descriptions.
const MAX_DESCRIBING_WAIT: Duration = Duration::from_secs(10);

/// What clients are told of a model, also while it is not open.
#[derive(Clone, Copy)]
pub struct Description {
    /// The most tokens in one sequence.
    pub context: usize,
    pub slots: usize,
    pub trained_context: usize,
    pub vocabulary: usize,
    pub reads_images: bool,
}

/// A model at one moment.
pub struct ModelView {
    pub name: String,
    pub state: ModelState,
    /// Absent until the model has been planned.
    pub description: Option<Description>,
    pub loading: Option<Loading>,
    /// Holding this delays an unload.
    pub engine: Option<Arc<Engine>>,
    /// Present while the model is open.
    pub served: Option<Arc<ServedModel>>,
    /// Why the last attempt to load it failed.
    pub failure: Option<String>,
    pub loads: u64,
    /// Requests that wait for it to be opened or loaded.
    pub waiting: usize,
    /// The time since its last request; `None` while it has one.
    pub idle: Option<Duration>,
}

pub struct Registry {
    pub models: Vec<ModelConfig>,
    /// One permit for each request that may run or wait: the slots of all models plus `--queue`.
    pub permits: Arc<Semaphore>,
    catalogue_name: fn(&str) -> Option<String>,
    machine: OnceLock<Machine>,
    state: Mutex<State>,
    /// Wakes the manager.
    changed: Notify,
    /// For each model, held while it is being opened.
    opening: Vec<tokio::sync::Mutex<()>>,
    /// When the first model's load ended. No request is taken before that.
    started: OnceLock<Instant>,
    /// Whether the start has tried to describe every model.
    is_described: watch::Sender<bool>,
    /// Set once the server is shutting down or has lost a GPU. Every request then fails with this message.
    end: watch::Sender<Option<String>>,
}

impl Registry {
    pub fn new(config: &Config, models: Vec<ModelConfig>) -> Self {
        let entry =
            |model: &ModelConfig| Entry::new(model.name.clone().unwrap_or_default(), model.idle_unload);
        let mut entries: Vec<Entry> = models.iter().map(entry).collect();
        entries[FIRST].phase = Phase::STARTING;
        Registry {
            permits: Arc::new(Semaphore::new(config.queue)),
            catalogue_name: config.catalogue_name,
            machine: OnceLock::new(),
            state: Mutex::new(State { entries, swap: None, last_ticket: 0 }),
            changed: Notify::new(),
            opening: models.iter().map(|_| tokio::sync::Mutex::new(())).collect(),
            started: OnceLock::new(),
            is_described: watch::Sender::new(false),
            end: watch::Sender::new(None),
            models,
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state, and acts on the result.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let result = change(&mut state);
        state.admit_waiting();
        self.changed.notify_one();
        result
    }

    /// Fails until the first model's load has ended.
    pub fn check_started(&self) -> ApiResult<()> {
        self.started.get().map(drop).ok_or_else(still_loading)
    }

    /// Waits, if the server has only just started, until the context of every model is known.
    pub async fn await_descriptions(&self) -> ApiResult<()> {
        let deadline = *self.started.get().ok_or_else(still_loading)? + MAX_DESCRIBING_WAIT;
        drop(time::timeout_at(deadline, self.is_described.subscribe().wait_for(|&is_done| is_done)).await);
        Ok(())
    }

    /// The open model, for a request. This loads nothing.
    pub async fn served(self: &Arc<Self>, index: usize) -> ApiResult<Arc<ServedModel>> {
        self.check_started()?;
        let opened = time::timeout(MAX_OPENING_WAIT, self.open(index)).await.map_err(|_| still_loading())?;
        opened.map_err(|cause| cannot_load(&self.state().entries[index].name, &cause))
    }

    /// As [`served`](Self::served), for a request that needs the vocabulary. It counts as waiting meanwhile, and the
    /// model stays open for the next one. A look at the model's properties keeps nothing open, since the web page may
    /// take one just after an unload.
    pub async fn served_in_queue(self: &Arc<Self>, index: usize) -> ApiResult<Arc<ServedModel>> {
        self.state().entries[index].opening += 1;
        let _counted = OpeningWaiter { registry: self, index };
        let served = self.served(index).await?;
        self.change(|state| state.keep_open(&served, Instant::now()));
        Ok(served)
    }

    /// Waits for the model's engine, which is loaded if need be. It stays loaded while the lease exists.
    pub async fn lease(self: &Arc<Self>, served: Arc<ServedModel>) -> ApiResult<Lease> {
        self.await_engine(served, true).await
    }

    /// Returns once the model is loaded.
    pub async fn preload(self: &Arc<Self>, served: Arc<ServedModel>) -> ApiResult<()> {
        self.await_engine(served, false).await.map(drop)
    }

    async fn await_engine(self: &Arc<Self>, served: Arc<ServedModel>, is_request: bool) -> ApiResult<Lease> {
        let index = served.index;
        let (grant, granted) = oneshot::channel();
        let ticket = self.change(|state| {
            state.last_ticket += 1;
            let entry = &mut state.entries[index];
            entry.waiting.push_back(Waiter { ticket: state.last_ticket, is_request, served, grant });
            entry.last_used = Instant::now();
            state.last_ticket
        });
        // It exists during the wait too, so that a client that leaves gives up its place.
        let mut lease = Lease { registry: Arc::clone(self), index, ticket, engine: Weak::new() };
        lease.engine = granted.await.map_err(|_| varve_engine::Error::Stopped)??;
        Ok(lease)
    }

    /// Unloads these models once their running requests have ended, and returns when their memory is free.
    pub async fn unload(&self, indices: &[usize]) {
        let ask = |state: &mut State, index: usize| {
            let (done, is_done) = oneshot::channel();
            state.entries[index].unloaders.push(done);
            is_done
        };
        let all: Vec<_> = self.change(|state| indices.iter().map(|&index| ask(state, index)).collect());
        for is_done in all {
            // The sender is dropped only with the registry.
            drop(is_done.await);
        }
    }

    /// Marks the engine as broken, so that later requests wait for a new one. Does nothing if it was already replaced.
    fn give_up(&self, index: usize, broken: &Weak<Engine>) {
        self.change(|state| {
            let entry = &mut state.entries[index];
            if let Some(engine) = entry.engine().filter(|engine| Arc::as_ptr(engine) == broken.as_ptr()) {
                entry.phase = Phase::Broken(Arc::clone(engine));
            }
        });
    }

    /// Makes every open and later request fail with `cause`. Only the first cause is kept.
    pub fn end(&self, cause: String) {
        self.end.send_modify(|end| _ = end.get_or_insert(cause));
    }

    pub async fn ended(&self) -> String {
        let mut end = self.end.subscribe();
        let cause = end.wait_for(Option::is_some).await.expect("the sender is `self`");
        cause.clone().unwrap_or_default()
    }

    pub fn view(&self, index: usize) -> ModelView {
        let entry = &self.state().entries[index];
        let (state, loading) = match entry.phase {
            Phase::Loading(loading) => (ModelState::Loading, Some(loading)),
            Phase::Loaded(_) => (ModelState::Loaded, None),
            Phase::Broken(_) | Phase::Unloading => (ModelState::Unloading, None),
            Phase::Unloaded => (ModelState::Unloaded, None),
        };
        ModelView {
            name: entry.name.clone(),
            state,
            description: entry.description,
            loading,
            engine: entry.engine().cloned(),
            served: entry.served.upgrade(),
            failure: entry.failure.clone(),
            loads: entry.loads,
            waiting: entry.opening + entry.waiting.iter().filter(|waiter| waiter.is_request).count(),
            idle: (entry.running.is_empty() && entry.waiting.is_empty()).then(|| entry.last_used.elapsed()),
        }
    }

    /// Of all models, in their order.
    pub fn views(&self) -> Vec<ModelView> {
        (0..self.models.len()).map(|index| self.view(index)).collect()
    }

    /// The last work of a model's engines that have stopped, oldest first.
    pub fn past_work(&self, index: usize) -> Vec<Interval> {
        self.state().entries[index].past_work.clone()
    }

    /// The prefix cache of all models, loaded or not.
    pub fn cache_status(&self) -> CacheStatus {
        self.machine.get().map(Machine::cache_status).unwrap_or_default()
    }
}

impl ModelView {
    pub fn plan(&self) -> Option<&Plan> {
        self.engine.as_deref().map(Engine::plan)
    }
}

fn still_loading() -> ApiError {
    ApiError::unavailable("the model is loading").with_code("loading")
}

fn cannot_load(name: &str, cause: &str) -> ApiError {
    ApiError::unavailable(format!("cannot load {name}: {cause}"))
}

/// Ends a request's count in [`Entry::opening`], also if its client leaves.
struct OpeningWaiter<'a> {
    registry: &'a Registry,
    index: usize,
}

impl Drop for OpeningWaiter<'_> {
    fn drop(&mut self) {
        self.registry.state().entries[self.index].opening -= 1;
    }
}

/// A request's right to a model's engine.
pub struct Lease {
    registry: Arc<Registry>,
    index: usize,
    ticket: Ticket,
    engine: Weak<Engine>,
}

impl Lease {
    /// Fails only if the engine has broken and was unloaded for that.
    pub fn engine(&self) -> varve_engine::Result<Arc<Engine>> {
        self.engine.upgrade().ok_or(varve_engine::Error::Stopped)
    }

    /// Draws the consequences of a request's error for the engine and the server.
    pub fn report(&self, error: &varve_engine::Error) {
        if error.is_lost_device() {
            self.registry.end(error.to_string());
        } else if error.is_fatal() {
            self.registry.give_up(self.index, &self.engine);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.registry.change(|state| {
            let entry = &mut state.entries[self.index];
            entry.running.remove(&self.ticket);
            entry.waiting.retain(|waiter| waiter.ticket != self.ticket);
            entry.last_used = Instant::now();
        });
    }
}
