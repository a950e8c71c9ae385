//! Who a request comes from.

use varve_engine::CacheSalt;

/// The holder of one API key. Each caller has its own part of the prefix cache and of the image cache. On a server
/// without keys, every request comes from the default caller.
#[derive(Clone, Copy, Debug, Default)]
pub struct Caller {
    /// The key's place among the server's keys.
    pub key_index: usize,
    pub cache_salt: CacheSalt,
}

impl Caller {
    pub fn with_key(key_index: usize, key: &str) -> Self {
        Caller { key_index, cache_salt: CacheSalt::of_secret(key) }
    }
}
