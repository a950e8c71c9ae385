//! What the engine is doing.

/// The engine between two steps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// One per sequence slot; `None` if no request runs in it.
    pub slots: Vec<Option<SlotStatus>>,
    /// Requests that wait for a slot or for KV pages.
    pub queued: usize,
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
