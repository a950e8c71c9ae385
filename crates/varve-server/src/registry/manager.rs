//! Opens, loads and unloads the models.

use std::sync::Arc;
use std::time::Duration;
use std::{future, thread};

use tokio::sync::{Mutex, oneshot};
use tokio::time::{self, Instant};
use tokio::{select, task};
use varve_engine::{CacheSalt, Engine, Loading, Machine, Plan};

use super::state::{Action, Entry, KeptOpen, Phase, SwapQuestion, Unload, UnloadReason};
use super::{Description, FIRST, Registry, cannot_load};
use crate::served_model::ServedModel;
use crate::{Config, Error};

/// How often a thread looks whether another has let go of an engine.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

impl Registry {
    /// Loads the first model, and then loads and unloads models as requests come and go. Returns only if no model can
    /// be served.
    pub async fn manage(self: &Arc<Self>, config: &Config) -> Error {
        // Conversations that were saved before the prefix cache was partitioned by API key go to the first key.
        let owner = config.api_keys.first().map_or_else(CacheSalt::default, |key| CacheSalt::of_secret(key));
        let open_machine = move |registry: &Arc<Self>| {
            let machine = Machine::open(&registry.models[FIRST].engine).map_err(|error| error.to_string())?;
            registry.machine.get_or_init(|| machine.with_default_owner(owner));
            Ok(())
        };
        if let Err(cause) = self.in_background(open_machine).await {
            return Error::Load(cause);
        }
        let first_load = async { self.load(self.open(FIRST).await?, Vec::new()).await }.await;
        match &first_load {
            Err(cause) if self.models.len() == 1 => return Error::Load(cause.clone()),
            Err(cause) => self.fail(FIRST, cause),
            Ok(()) => {}
        }
        self.started.get_or_init(Instant::now);
        self.announce();

        // A plan needs a still picture of the free memory, so it takes turns with loads and unloads.
        let turn = Mutex::new(());
        let describe_others = async {
            let mut can_serve = first_load.is_ok();
            for index in FIRST + 1..self.models.len() {
                can_serve |=
                    self.describe(index, &turn).await.inspect_err(|cause| self.fail(index, cause)).is_ok();
            }
            drop(task::spawn_blocking(varve_os::return_free_memory).await);
            self.is_described.send_replace(true);
            if can_serve {
                future::pending().await
            } else {
                Error::Load("none of the models can be loaded".into())
            }
        };
        select! {
            error = describe_others => error,
            error = self.follow_requests(config.max_loaded_models, &turn) => error,
        }
    }

    fn announce(&self) {
        let views = self.views();
        let mut parts = Vec::new();
        if let Some(Description { context, slots, .. }) = views[FIRST].description {
            parts.push(format!("{}, {context} tokens of context, {slots} at a time", views[FIRST].name));
        }
        let others: Vec<&str> = views[FIRST + 1..].iter().map(|view| view.name.as_str()).collect();
        if !others.is_empty() {
            parts.push(format!("loaded on request: {}", others.join(", ")));
        }
        tracing::info!("ready: {}", parts.join("; "));
    }

    /// Never returns.
    async fn follow_requests(self: &Arc<Self>, max_loaded: Option<usize>, turn: &Mutex<()>) -> Error {
        loop {
            let turn = turn.lock().await;
            let action = self.state().begin_next_action(Instant::now());
            match action {
                Action::Unload(unload) => self.free(unload).await,
                Action::Close(kept_open) => {
                    let close = move || {
                        drop(kept_open);
                        varve_os::return_free_memory();
                    };
                    drop(task::spawn_blocking(close).await);
                }
                Action::PlanSwap(SwapQuestion { served, loaded, busy }) => {
                    let model = served.index;
                    match self.models_in_the_way(served, loaded, max_loaded).await {
                        Ok(in_the_way) => self.change(|state| state.choose_swap(model, in_the_way, busy)),
                        Err(cause) => self.fail(model, &cause),
                    }
                }
                Action::Load(served, leaving) => {
                    let index = served.index;
                    match self.load(served, leaving).await {
                        Ok(()) => tracing::info!("loaded {}", self.view(index).name),
                        Err(cause) => self.fail(index, &cause),
                    }
                }
                Action::Wait(deadline) => {
                    drop(turn);
                    match deadline {
                        Some(deadline) => drop(time::timeout_at(deadline, self.changed.notified()).await),
                        None => self.changed.notified().await,
                    }
                }
            }
        }
    }

    /// Another program may have taken the GPU for now, so a failure costs only the requests that were waiting. The
    /// files may be at fault too, so the next request opens them anew.
    fn fail(&self, index: usize, cause: &str) {
        let (error, waiting, kept_open) = self.change(|state| {
            let entry = &mut state.entries[index];
            entry.failure = Some(cause.to_owned());
            if matches!(entry.phase, Phase::Loading(_) | Phase::Unloading) {
                entry.phase = Phase::Unloaded;
            }
            let is_unloaded = matches!(entry.phase, Phase::Unloaded);
            let kept_open = entry.kept_open.take_if(|_| is_unloaded);
            (cannot_load(&entry.name, cause), std::mem::take(&mut entry.waiting), kept_open)
        });
        tracing::error!("{}", error.message);
        // The files are closed before any client hears of the failure and tries again.
        drop(kept_open);
        let grants: Vec<_> = waiting.into_iter().map(|waiter| waiter.grant).collect();
        grants.into_iter().for_each(|grant| drop(grant.send(Err(error.clone()))));
    }

    /// Opens the model unless it is open. That goes on if the caller leaves, since it may be a download.
    pub(super) async fn open(self: &Arc<Self>, index: usize) -> Result<Arc<ServedModel>, String> {
        if let Some(served) = self.state().entries[index].served.upgrade() {
            return Ok(served);
        }
        let registry = Arc::clone(self);
        let open_once = async move {
            let _opening = registry.opening[index].lock().await;
            registry.in_background(move |registry| registry.open_files(index)).await
        };
        tokio::spawn(open_once).await.unwrap_or_else(|panic| Err(panic.to_string()))
    }

    fn open_files(&self, index: usize) -> Result<Arc<ServedModel>, String> {
        if let Some(served) = self.state().entries[index].served.upgrade() {
            return Ok(served);
        }
        let config = &self.models[index];
        let opened = (config.open)(&|loading| self.report(index, loading)).and_then(|(gguf, model)| {
            ServedModel::new(model, gguf.metadata(), config, index).map(Arc::new).map_err(|it| it.to_string())
        });
        let entry = &mut self.state().entries[index];
        // No load can be under way, as that needs the open model. The first load follows at once.
        if self.started.get().is_some() && matches!(entry.phase, Phase::Loading(_)) {
            entry.phase = Phase::Unloaded;
        }
        let served = opened.inspect_err(|cause| entry.failure = Some(cause.clone()))?;
        entry.description.inspect(|description| served.set_context(description.context));
        entry.name.clone_from(&served.name);
        entry.file_name = Some(served.model.name.clone());
        entry.served = Arc::downgrade(&served);
        Ok(served)
    }

    /// Finds out the context that a model will get, and whether it can run at all, without loading it.
    async fn describe(self: &Arc<Self>, index: usize, turn: &Mutex<()>) -> Result<(), String> {
        let served = self.open(index).await?;
        let _turn = turn.lock().await;
        let plan = move |registry: &Arc<Self>| {
            if registry.view(index).description.is_none() {
                let plan = registry.machine().plan_alone(&served.model, &registry.models[index].engine);
                registry.record(&served, &plan.map_err(|error| error.to_string())?);
            }
            Ok(())
        };
        self.in_background(plan).await
    }

    fn record(&self, served: &ServedModel, plan: &Plan) {
        let program = &served.model.program;
        let description = Description {
            context: plan.max_context(),
            slots: plan.stages[0].spec.sequences,
            trained_context: program.context_length,
            vocabulary: program.vocabulary(),
            reads_images: served.image_loader.is_some(),
        };
        served.set_context(description.context);
        if self.state().entries[served.index].description.replace(description).is_none() {
            self.permits.add_permits(description.slots);
        }
    }

    /// Fails if the model could not run alone either, so that no other is unloaded for it.
    async fn models_in_the_way(
        self: &Arc<Self>,
        served: Arc<ServedModel>,
        loaded: Vec<(usize, Arc<Engine>)>,
        max_loaded: Option<usize>,
    ) -> Result<Vec<usize>, String> {
        let (loaded, engines): (Vec<usize>, Vec<Arc<Engine>>) = loaded.into_iter().unzip();
        if loaded.is_empty() {
            return Ok(Vec::new());
        }
        let ask = move |registry: &Arc<Self>| {
            // A plan reads no weights, so it would not notice that they were overwritten since the last load.
            served.model.check_unchanged().map_err(|it| it.to_string())?;
            let engines: Vec<&Engine> = engines.iter().map(Arc::as_ref).collect();
            let options = &registry.models[served.index].engine;
            registry
                .machine()
                .engines_in_the_way(&served.model, options, &engines)
                .map_err(|it| it.to_string())
        };
        let mut in_the_way: Vec<usize> =
            self.in_background(ask).await?.into_iter().map(|at| loaded[at]).collect();
        let spared: Vec<usize> = loaded.into_iter().filter(|index| !in_the_way.contains(index)).collect();
        let too_many = max_loaded.map_or(0, |most| (spared.len() + 1).saturating_sub(most));
        in_the_way.extend(spared.into_iter().take(too_many));
        Ok(in_the_way)
    }

    /// Suspends the engines that are `leaving`, each with its model's index, and starts this model's.
    async fn load(
        self: &Arc<Self>,
        served: Arc<ServedModel>,
        leaving: Vec<(usize, Arc<Engine>)>,
    ) -> Result<(), String> {
        let index = served.index;
        let start = move |registry: &Arc<Self>| {
            let machine = registry.machine();
            for (other, engine) in leaving {
                let suspended = machine.suspend(sole_owner(engine));
                let entry = &mut registry.state().entries[other];
                entry.suspended = Some(suspended);
                entry.phase = Phase::Unloaded;
                tracing::info!("unloaded {} to make room for {}", entry.name, served.name);
            }
            let report = |loading| registry.report(index, loading);
            let config = &registry.models[index];
            let mut started = Engine::start_on(machine, served.model.clone(), &config.engine, &report);
            if let (Ok(engine), Some(on_start)) = (&mut started, &config.on_start) {
                on_start(engine, &served.tokenizer, served.chat.as_ref().map(|(_, format)| format), &report);
            }
            varve_os::return_free_memory();
            // A GPU that has worked in this process was lost while no model was loaded, and only a restart helps.
            let has_worked = registry.state().entries.iter().any(|entry| entry.loads > 0);
            if let Some(lost) = started.as_ref().err().filter(|error| has_worked && error.is_lost_device()) {
                registry.end(lost.to_string());
            }
            Ok((served, started.map_err(|error| error.to_string())?))
        };
        let (served, engine) = self.in_background(start).await?;
        self.install(served, engine);
        Ok(())
    }

    /// Gives the engine to the requests that have waited for it, before anything can take it away again.
    fn install(self: &Arc<Self>, served: Arc<ServedModel>, engine: Engine) {
        let index = served.index;
        self.record(&served, engine.plan());
        let engine = Arc::new(engine);
        let (alarm, crashed) = oneshot::channel();
        engine.on_crash(move || alarm.send(()).unwrap_or_default());
        let identity = Arc::downgrade(&engine);
        let _conversations_that_were_not_taken_over = self.change(|state| {
            let entry = &mut state.entries[index];
            entry.phase = Phase::Loaded(engine);
            entry.kept_open = Some(KeptOpen { _served: served, until: None });
            entry.failure = None;
            entry.loads += 1;
            entry.last_used = Instant::now();
            entry.admit_waiting();
            entry.suspended.take()
        });
        // An engine that crashes while it is idle has no request to report that.
        let registry = Arc::clone(self);
        tokio::spawn(async move {
            if crashed.await.is_ok() {
                registry.give_up(index, &identity);
            }
        });
    }

    async fn free(self: &Arc<Self>, unload: Unload) {
        let Unload { index, reason, engine, suspended, kept_open, unloaders } = unload;
        let stop = move |registry: &Arc<Self>| {
            let had_engine = engine.is_some();
            drop((engine.map(sole_owner), suspended, kept_open));
            varve_os::return_free_memory();
            if had_engine {
                let entry = &mut registry.state().entries[index];
                entry.phase = Phase::Unloaded;
                match reason {
                    UnloadReason::Asked => tracing::info!("unloaded {} as asked", entry.name),
                    UnloadReason::Idle => tracing::info!("unloaded {}, which was idle", entry.name),
                    UnloadReason::Broken => tracing::info!("unloaded {}, which had failed", entry.name),
                }
            }
            Ok(())
        };
        if let Err(panic) = self.in_background(stop).await {
            self.fail(index, &panic);
        }
        unloaders.into_iter().for_each(|done| done.send(()).unwrap_or_default());
    }

    /// Stops all engines, and waits until they have saved their conversations, also those that were stopping already.
    pub fn shut_down(&self) {
        while self.state().entries.iter().any(|entry| matches!(entry.phase, Phase::Unloading)) {
            thread::sleep(POLL_INTERVAL);
        }
        let engines: Vec<_> = self.state().entries.iter_mut().map(Entry::take_engine).collect();
        engines.into_iter().flatten().map(sole_owner).for_each(drop);
    }

    fn machine(&self) -> &Machine {
        self.machine.get().expect("the manager opens the machine first")
    }

    async fn in_background<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T, String> + Send + 'static,
    ) -> Result<T, String> {
        let registry = Arc::clone(self);
        task::spawn_blocking(move || work(&registry)).await.unwrap_or_else(|panic| Err(panic.to_string()))
    }

    fn report(&self, index: usize, loading: Loading) {
        let phase = &mut self.state().entries[index].phase;
        if !matches!(phase, Phase::Loading(before) if before.task == loading.task) {
            tracing::info!("{}", loading.task);
        }
        *phase = Phase::Loading(loading);
    }
}

/// Blocks until nobody else holds the engine. Monitors and requests do so only for a moment.
fn sole_owner(mut engine: Arc<Engine>) -> Engine {
    loop {
        match Arc::try_unwrap(engine) {
            Ok(engine) => return engine,
            Err(shared) => engine = shared,
        }
        thread::sleep(POLL_INTERVAL);
    }
}
