//! The state that all routes share.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use tokio::sync::{Notify, OwnedSemaphorePermit};
use tokio::{task, time};

use crate::error::{ApiError, ApiResult};
use crate::metrics::Metrics;
use crate::registry::Registry;
use crate::reply::unix_time;
use crate::workers::Workers;
use crate::{Config, ModelConfig};

/// The extractor through which a route gets the state.
pub type SharedState = State<Arc<ServerState>>;

/// Memory that is returned must be faulted in again, so a busy server returns it only this often.
const RETURN_MEMORY_AFTER: Duration = Duration::from_secs(2);

/// The tree of a text takes hundreds of times its bytes, so only this many are built at once.
const MAX_MARKDOWN_PARSERS: usize = 2;

pub struct ServerState {
    pub config: Config,
    pub registry: Arc<Registry>,
    pub metrics: Metrics,
    /// They parse the web page's Markdown.
    pub markdown_parsers: Workers,
    /// Notified when a piece of work has freed its memory. See [`Self::return_memory`].
    pub freed: Notify,
    /// What `/stop` must be given. It is absent if its file could not be written.
    pub stop_token: OnceLock<String>,
    /// Notified by `/stop`, which counts as a signal.
    pub stop: Notify,
    /// When the server started, in seconds since 1970.
    pub created: u64,
}

impl ServerState {
    pub fn new(config: Config, models: Vec<ModelConfig>) -> Self {
        ServerState {
            registry: Arc::new(Registry::new(&config, models)),
            config,
            metrics: Metrics::default(),
            markdown_parsers: Workers::new("varve-markdown", MAX_MARKDOWN_PARSERS),
            freed: Notify::new(),
            stop_token: OnceLock::new(),
            stop: Notify::new(),
            created: unix_time(),
        }
    }

    /// Takes a permit, which the request holds until it ends. Fails with 429 if the queue is full.
    pub fn admit(&self) -> ApiResult<OwnedSemaphorePermit> {
        self.registry.check_started()?;
        let full = |_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full; try again shortly");
        Arc::clone(&self.registry.permits).try_acquire_owned().map_err(full)
    }

    /// Runs heavy work off the threads that serve connections. A panic there costs one request.
    pub async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let outcome = task::spawn_blocking(work).await;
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
}
