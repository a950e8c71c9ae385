//! Knows what each connection waits for, and closes those that hold resources without making progress.
//!
//! A deadline runs only while the server waits for the client. The queue, a long prefill and a long answer have none.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

/// From the start of a connection, or the end of a response, to the last header of the next request.
const MAX_IDLE_TIME: Duration = Duration::from_secs(30);
/// How long a client may accept no byte of a response that is waiting for it.
const MAX_BLOCKED_TIME: Duration = Duration::from_secs(60);
/// Replaces [`MAX_BLOCKED_TIME`] while too many responses are blocked, since each of them holds memory.
const MAX_BLOCKED_TIME_WHEN_CROWDED: Duration = Duration::from_secs(3);
/// The limit on the bytes of all unfinished request bodies together.
const MAX_UPLOAD_BYTES: usize = 512 << 20;
/// How long a body that is on its way may still take once the server is stopping.
const UPLOAD_GRACE: Duration = Duration::from_secs(2);
/// A client gets this long to start its request before its connection can make room for another.
const MIN_SILENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Activity {
    /// The next request's headers are not complete.
    Idle { since: Instant },
    /// The request's body is not complete.
    Uploading { last_byte: Instant, bytes: usize },
    /// The server works on a request, or sends its response.
    Serving,
    /// The end of the response is in hyper's buffer.
    Flushing,
}

#[derive(Clone, Copy)]
struct State {
    activity: Activity,
    /// Since when the socket has accepted none of the bytes that wait for it.
    blocked_since: Option<Instant>,
}

pub struct Connection {
    id: u64,
    state: Mutex<State>,
    close: Notify,
}

impl Connection {
    pub fn start_upload(&self) {
        self.state().activity = Activity::Uploading { last_byte: Instant::now(), bytes: 0 };
    }

    pub fn count_upload(&self, more: usize) {
        if let Activity::Uploading { last_byte, bytes } = &mut self.state().activity {
            *last_byte = Instant::now();
            *bytes += more;
        }
    }

    /// The request is whole, or has been answered without the rest of its body.
    pub fn end_upload(&self) {
        let mut state = self.state();
        if matches!(state.activity, Activity::Uploading { .. }) {
            state.activity = Activity::Serving;
        }
    }

    pub fn end_response(&self) {
        self.state().activity = Activity::Flushing;
    }

    /// All that hyper had to send is with the kernel.
    pub fn flushed(&self) {
        let mut state = self.state();
        if state.activity == Activity::Flushing {
            state.activity = Activity::Idle { since: Instant::now() };
        }
    }

    pub fn block(&self) {
        self.state().blocked_since.get_or_insert_with(Instant::now);
    }

    pub fn unblock(&self) {
        self.state().blocked_since = None;
    }

    pub fn is_blocked(&self) -> bool {
        self.state().blocked_since.is_some()
    }

    /// Resolves when the registry wants the connection closed.
    pub async fn closed(&self) {
        self.close.notified().await;
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Registry {
    connections: Mutex<HashMap<u64, Arc<Connection>>>,
    next_id: AtomicU64,
    /// Blocked responses beyond this number get the shorter deadline.
    max_blocked: usize,
    stopped_at: OnceLock<Instant>,
}

impl Registry {
    /// `queue` is the number of requests that may wait, which is how the operator sizes the server.
    pub fn new(queue: usize) -> Self {
        Registry {
            connections: Mutex::default(),
            next_id: AtomicU64::new(0),
            max_blocked: (queue / 4).max(1),
            stopped_at: OnceLock::new(),
        }
    }

    pub fn open(&self) -> Arc<Connection> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let state = State { activity: Activity::Idle { since: Instant::now() }, blocked_since: None };
        let connection = Arc::new(Connection { id, state: Mutex::new(state), close: Notify::new() });
        self.connections().insert(id, Arc::clone(&connection));
        connection
    }

    pub fn remove(&self, connection: &Connection) {
        self.connections().remove(&connection.id);
    }

    /// From now on, only connections with a whole request may stay.
    pub fn stop(&self) {
        self.stopped_at.get_or_init(Instant::now);
        self.sweep();
    }

    /// Of the connections without a whole request, closes the one that has been silent for longest.
    pub fn close_most_silent(&self) {
        let silent = self.states().into_iter().filter_map(|(id, state)| match state.activity {
            Activity::Idle { since } | Activity::Uploading { last_byte: since, .. } => Some((since, id)),
            Activity::Serving | Activity::Flushing => None,
        });
        if let Some((_, id)) = silent.min().filter(|(since, _)| since.elapsed() >= MIN_SILENCE) {
            self.close(id);
        }
    }

    /// Closes the connections that are past a deadline or a bound. `request_body` has the deadlines of one upload,
    /// because it can answer with 408.
    pub fn sweep(&self) {
        let stopped_for = self.stopped_at.get().map(Instant::elapsed);
        let mut uploads = Vec::new();
        let mut blocked = Vec::new();
        for (id, state) in self.states() {
            match state.activity {
                Activity::Idle { since } if stopped_for.is_some() || since.elapsed() >= MAX_IDLE_TIME => {
                    self.close(id)
                }
                Activity::Uploading { .. } if stopped_for >= Some(UPLOAD_GRACE) => self.close(id),
                Activity::Uploading { bytes, .. } => uploads.push((bytes, id)),
                _ => {}
            }
            blocked.extend(state.blocked_since.map(|since| (since.elapsed(), id)));
        }

        // The largest go first, so that an ordinary request is never the one that is cut.
        uploads.sort_unstable();
        let mut total = 0;
        for (bytes, id) in uploads {
            total += bytes;
            if total > MAX_UPLOAD_BYTES {
                tracing::warn!(
                    "closed a connection: unfinished uploads exceed {} MiB",
                    MAX_UPLOAD_BYTES >> 20
                );
                self.close(id);
            }
        }

        // Those that have made progress most recently get the full time.
        blocked.sort_unstable();
        for (rank, (time, id)) in blocked.into_iter().enumerate() {
            let limit =
                if rank < self.max_blocked { MAX_BLOCKED_TIME } else { MAX_BLOCKED_TIME_WHEN_CROWDED };
            if time >= limit {
                tracing::warn!("closed a connection: its client read nothing for {} s", time.as_secs());
                self.close(id);
            }
        }
    }

    fn close(&self, id: u64) {
        if let Some(connection) = self.connections().remove(&id) {
            connection.close.notify_one();
        }
    }

    fn states(&self) -> Vec<(u64, State)> {
        self.connections().iter().map(|(&id, connection)| (id, *connection.state())).collect()
    }

    fn connections(&self) -> MutexGuard<'_, HashMap<u64, Arc<Connection>>> {
        self.connections.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Registry {
        fn uploading(&self, bytes: usize) -> Arc<Connection> {
            let connection = self.open();
            connection.start_upload();
            connection.count_upload(bytes);
            connection
        }

        fn serving(&self) -> Arc<Connection> {
            let connection = self.uploading(0);
            connection.end_upload();
            connection
        }

        /// Lets `seconds` pass on the test's own clock, and returns the ids of the connections that are left.
        async fn left_after(&self, seconds: u64) -> Vec<u64> {
            tokio::time::advance(Duration::from_secs(seconds)).await;
            self.sweep();
            let mut ids: Vec<_> = self.connections().keys().copied().collect();
            ids.sort_unstable();
            ids
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_waiting_for_the_client_has_a_deadline() {
        let registry = Registry::new(64);
        let idle = registry.open();
        let [_working, unread, slow] = [(); 3].map(|()| registry.serving());
        unread.block();
        slow.end_response();
        assert_eq!(registry.left_after(29).await, [0, 1, 2, 3]);
        assert_eq!(registry.left_after(1).await, [1, 2, 3]);
        idle.closed().await;
        for _ in 0..10 {
            slow.unblock();
            slow.block();
            assert_eq!(registry.left_after(59).await, [1, 3]);
        }
        slow.unblock();
        slow.flushed();
        assert_eq!(registry.left_after(29).await, [1, 3]);
        assert_eq!(registry.left_after(1).await, [1]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_crowd_of_unread_responses_loses_its_oldest() {
        let registry = Registry::new(8);
        for _ in 0..4 {
            registry.serving().block();
            registry.left_after(1).await;
        }
        assert_eq!(registry.left_after(50).await, [2, 3]);
    }

    #[tokio::test(start_paused = true)]
    async fn uploads_beyond_the_bound_lose_the_largest() {
        let registry = Registry::new(0);
        let _uploads = [300 << 20, 100, 250 << 20].map(|bytes| registry.uploading(bytes));
        assert_eq!(registry.left_after(0).await, [1, 2]);
    }

    #[tokio::test(start_paused = true)]
    async fn room_and_the_exit_never_cost_a_whole_request() {
        let registry = Registry::new(0);
        let _connections = [registry.serving(), registry.open(), registry.open()];
        let upload = registry.uploading(1);
        registry.close_most_silent();
        assert_eq!(registry.left_after(1).await, [0, 1, 2, 3]);
        registry.close_most_silent();
        assert_eq!(registry.left_after(0).await, [0, 2, 3]);
        registry.stop();
        assert_eq!(registry.left_after(1).await, [0, 3]);
        upload.count_upload(1);
        assert_eq!(registry.left_after(1).await, [0]);
    }
}
