//! Threads for work that can take seconds. Each kind of it has its own, so that plain text requests never wait for it.

use std::sync::Arc;
use std::thread;

use axum::http::StatusCode;
use tokio::sync::{Semaphore, SemaphorePermit, oneshot, watch};

use crate::error::{ApiError, ApiResult};

const DEFAULT_STACK_BYTES: usize = 8 << 20;
/// The requests that may be at one kind of slow work, or wait for it.
const MAX_REQUESTS: usize = 96;

/// Runs a limited number of tasks at once, in the order in which they come.
pub struct Workers {
    name: &'static str,
    stack_bytes: usize,
    thread_permits: Arc<Semaphore>,
}

/// Tells a task whether its result is still wanted.
pub struct Cancellation(watch::Receiver<()>);

impl Cancellation {
    pub fn is_cancelled(&self) -> bool {
        self.0.has_changed().is_err()
    }

    pub async fn cancelled(&mut self) {
        // Nothing is ever sent, so this ends only when the sender is dropped.
        drop(self.0.changed().await);
    }
}

impl Workers {
    pub fn new(name: &'static str, threads: usize) -> Self {
        Workers { name, stack_bytes: DEFAULT_STACK_BYTES, thread_permits: Arc::new(Semaphore::new(threads)) }
    }

    pub fn with_stack(self, stack_bytes: usize) -> Self {
        Workers { stack_bytes, ..self }
    }

    /// Dropping the future, as a disconnect does, cancels the task. One that has started keeps its thread until it
    /// returns.
    pub async fn run<T: Send + 'static>(
        &self,
        task: impl FnOnce(Cancellation) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let permit =
            Arc::clone(&self.thread_permits).acquire_owned().await.expect("the semaphore is never closed");
        let (_wanted, cancellation) = watch::channel(());
        let (sender, outcome) = oneshot::channel();
        let work = move || {
            drop(sender.send(task(Cancellation(cancellation))));
            drop(permit);
        };
        let builder = thread::Builder::new().name(self.name.to_owned()).stack_size(self.stack_bytes);
        builder
            .spawn(work)
            .map_err(|cause| ApiError::unavailable(format!("cannot start a thread: {cause}")))?;
        outcome
            .await
            .unwrap_or_else(|_| Err(ApiError::internal(format!("the thread {} panicked", self.name))))
    }
}

/// Limits the requests that wait for one kind of slow work. They hold no permit of the engine's queue meanwhile.
pub struct RequestLimit {
    /// What they wait for, in the plural.
    subject: &'static str,
    permits: Semaphore,
}

impl RequestLimit {
    pub fn new(subject: &'static str) -> Self {
        RequestLimit { subject, permits: Semaphore::new(MAX_REQUESTS) }
    }

    pub fn enter(&self) -> ApiResult<SemaphorePermit<'_>> {
        self.permits.try_acquire().map_err(|_| {
            let message = format!("too many requests wait for their {}; try again shortly", self.subject);
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_hang_up_cancels_a_running_task_and_a_waiting_one_never_starts() {
        let workers = Workers::new("test", 1);
        let (sender, log) = mpsc::channel();
        let task = |name: &'static str| {
            let sender = sender.clone();
            Box::pin(workers.run(move |cancellation| {
                while !cancellation.is_cancelled() {
                    thread::yield_now();
                }
                sender.send(name).unwrap();
                Ok(())
            }))
        };
        let mut running = task("running");
        let mut waiting = task("waiting");
        assert!((&mut running).now_or_never().is_none() && (&mut waiting).now_or_never().is_none());
        drop(waiting);
        drop(running);
        assert_eq!(workers.run(|cancellation| Ok(cancellation.is_cancelled())).await, Ok(false));
        assert_eq!(log.try_iter().collect::<Vec<_>>(), ["running"]);
    }

    #[test]
    fn a_full_queue_refuses_until_a_request_leaves() {
        let request_limit = RequestLimit::new("images");
        let mut permits: Vec<_> = (0..MAX_REQUESTS).map(|_| request_limit.enter().unwrap()).collect();
        assert_eq!(request_limit.enter().unwrap_err().status, 429);
        permits.clear();
        assert!(request_limit.enter().is_ok());
    }
}
