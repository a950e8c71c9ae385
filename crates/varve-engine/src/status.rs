//! What the engine is doing.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::threads::lock;

/// The engine between two steps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// One per sequence slot; `None` if no request runs in it.
    pub slots: Vec<Option<SlotStatus>>,
    /// Requests that wait: for a slot, for KV pages, or for the end of the step during which they came.
    pub queued: usize,
    /// Whether one of them has a free slot, and too few KV pages.
    pub lacks_pages: bool,
    /// KV pages that running requests use.
    pub pages_in_use: usize,
    /// All KV pages.
    pub pages: usize,
    /// What is kept of finished requests.
    pub cache: CacheStatus,
}

/// A running request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SlotStatus {
    /// Tokens in its prompt.
    pub prompt_tokens: usize,
    /// Those that have been prefilled, reused ones included.
    pub read_tokens: usize,
    /// Those that came from the prefix cache.
    pub reused_tokens: usize,
    /// Tokens sampled.
    pub generated_tokens: usize,
}

/// The prefix cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheStatus {
    /// Histories that are not the start of another one.
    pub conversations: usize,
    /// Tokens whose keys and values are kept; a shared prefix counts once.
    pub tokens: usize,
    /// Points from which a request can go on.
    pub checkpoints: usize,
    /// Checkpoints and swapped-out pages in RAM.
    pub ram_bytes: u64,
    /// Files in the conversation folder.
    pub disk_bytes: u64,
}

/// Carries the status from the scheduler to those who ask. The scheduler hears of a request only between steps, so those
/// that are on their way to it are counted here.
pub(crate) struct StatusBoard {
    /// The status, and the number of requests that the scheduler had received by then.
    published: Mutex<(Status, u64)>,
    submitted: AtomicU64,
}

impl StatusBoard {
    pub fn new(status: Status) -> Self {
        StatusBoard { published: Mutex::new((status, 0)), submitted: AtomicU64::new(0) }
    }

    pub fn publish(&self, status: Status, received: u64) {
        *lock(&self.published) = (status, received);
    }

    /// Comes before the requests are sent to the scheduler.
    pub fn count_submitted(&self, requests: usize) {
        self.submitted.fetch_add(requests as u64, Ordering::Relaxed);
    }

    pub fn read(&self) -> Status {
        let (status, received) = &*lock(&self.published);
        let on_their_way = self.submitted.load(Ordering::Relaxed) - received;
        Status { queued: status.queued + on_their_way as usize, ..status.clone() }
    }
}
