//! Shares the engine between requests. The engine may be absent: still loading, unloaded when idle, or crashed.

use std::mem;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::time;
use varve_engine::{Engine, Loading, Status};

use crate::error::{ApiError, ApiResult};

#[derive(Clone)]
pub enum ModelState {
    Loading(Loading),
    Ready(Arc<Engine>),
    /// The engine has failed, and is about to be unloaded.
    Broken(Arc<Engine>),
    /// The next request loads it again.
    Unloaded,
    /// It could not be loaded again, for this reason.
    Refused(String),
}

impl ModelState {
    pub const STARTING: ModelState = ModelState::Loading(Loading { task: "starting", done: 0, total: 0 });
}

struct State {
    model_state: ModelState,
    /// Requests that hold a [`Lease`].
    users: usize,
    /// Set once the server is shutting down or has lost a GPU. Every request then fails with this message.
    end: Option<String>,
}

/// One lock guards the engine and its users together, so that it is never unloaded under a request.
#[derive(Clone)]
pub struct EngineHolder(watch::Sender<State>);

impl EngineHolder {
    pub fn new() -> Self {
        EngineHolder(watch::Sender::new(State { model_state: ModelState::STARTING, users: 0, end: None }))
    }

    pub fn enter(&self, model_state: ModelState) {
        self.0.send_modify(|state| state.model_state = model_state);
    }

    /// Makes the engine available to requests, and marks it as broken as soon as it crashes, even while it is idle.
    pub fn install(&self, engine: Engine) {
        let engine = Arc::new(engine);
        let (alarm, crashed) = oneshot::channel();
        engine.on_crash(move || alarm.send(()).unwrap_or_default());
        let holder = self.clone();
        let identity = Arc::downgrade(&engine);
        self.enter(ModelState::Ready(engine));
        tokio::spawn(async move {
            if crashed.await.is_ok() {
                holder.give_up(&identity);
            }
        });
    }

    /// How far loading has come, while it goes on.
    pub fn loading(&self) -> Option<Loading> {
        if let ModelState::Loading(loading) = self.0.borrow().model_state { Some(loading) } else { None }
    }

    /// What the engine is doing, if it is loaded.
    pub fn status(&self) -> Option<Status> {
        if let ModelState::Ready(engine) = &self.0.borrow().model_state {
            Some(engine.status())
        } else {
            None
        }
    }

    /// Calls `look` if the engine is loaded. This delays an unload, but does not restart the idle timer.
    pub fn inspect<T>(&self, look: impl FnOnce(&Engine) -> T) -> Option<T> {
        if let ModelState::Ready(engine) = &self.0.borrow().model_state { Some(look(engine)) } else { None }
    }

    pub fn lease(&self) -> Lease {
        self.count_user(1);
        Lease(self.clone())
    }

    /// Wakes the watchers only when the count leaves or reaches zero, since every open request is a watcher.
    fn count_user(&self, change: isize) {
        self.0.send_if_modified(|state| {
            let was_wanted = state.users > 0;
            state.users = state.users.strict_add_signed(change);
            was_wanted != (state.users > 0)
        });
    }

    /// Makes every open and later request fail with `cause`. Only the first cause is kept.
    pub fn end(&self, cause: String) {
        self.0.send_modify(|state| {
            state.end.get_or_insert(cause);
        });
    }

    pub async fn ended(&self) -> String {
        self.wait(|state| state.end.clone()).await
    }

    /// Waits until a request holds a lease.
    pub async fn wanted(&self) {
        self.wait(|state| (state.users > 0).then_some(())).await;
    }

    /// Waits until no request holds a lease.
    pub async fn unwanted(&self) {
        self.wait(|state| (state.users == 0).then_some(())).await;
    }

    /// Takes the engine out once nobody has used it for `idle_time`.
    pub async fn take_when_idle(&self, idle_time: Duration) -> ModelState {
        let mut changes = self.0.subscribe();
        loop {
            self.unwanted().await;
            changes.mark_unchanged();
            let mut taken = None;
            if time::timeout(idle_time, changes.changed()).await.is_err() {
                self.0.send_modify(|state| {
                    taken = (state.users == 0)
                        .then(|| mem::replace(&mut state.model_state, ModelState::Unloaded));
                });
            }
            if let Some(model_state) = taken {
                return model_state;
            }
        }
    }

    /// Marks the engine as broken, so that later requests wait for a new one. Does nothing if it was already replaced.
    pub fn give_up(&self, broken: &Weak<Engine>) {
        self.0.send_modify(|state| {
            if let ModelState::Ready(engine) = &state.model_state
                && Arc::as_ptr(engine) == broken.as_ptr()
            {
                state.model_state = ModelState::Broken(Arc::clone(engine));
            }
        });
    }

    /// Takes the engine out once it is broken.
    pub async fn take_when_broken(&self) -> ModelState {
        let broken = self
            .wait(|state| match &state.model_state {
                ModelState::Broken(engine) => Some(Arc::clone(engine)),
                _ => None,
            })
            .await;
        self.enter(ModelState::Unloaded);
        ModelState::Broken(broken)
    }

    /// Stops the engine, and waits until it has saved its conversations.
    pub fn unload(&self) {
        let mut model_state = ModelState::Unloaded;
        self.0.send_modify(|state| mem::swap(&mut state.model_state, &mut model_state));
    }

    async fn wait<T>(&self, look: impl Fn(&State) -> Option<T>) -> T {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(found) = look(&changes.borrow_and_update()) {
                return found;
            }
            // This cannot fail, as the sender is `self`.
            drop(changes.changed().await);
        }
    }
}

/// While a lease exists the engine is not unloaded, and an unloaded one is loaded again.
pub struct Lease(EngineHolder);

impl Lease {
    pub async fn engine(&self) -> ApiResult<Arc<Engine>> {
        let look = |state: &State| match &state.model_state {
            ModelState::Ready(engine) => Some(Ok(Arc::clone(engine))),
            ModelState::Refused(cause) => {
                Some(Err(ApiError::unavailable(format!("cannot load the model again: {cause}"))))
            }
            ModelState::Loading(_) | ModelState::Broken(_) | ModelState::Unloaded => None,
        };
        self.0.wait(look).await
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.count_user(-1);
    }
}
