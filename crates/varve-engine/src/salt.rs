//! Partitions the prefix cache between clients that must not learn of each other's prompts.

use sha2::{Digest, Sha256};

/// A request reuses only what requests with the same salt have left in the prefix cache. Without that, the count
/// of cached tokens and the time to the first token would tell one client how another's prompt begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CacheSalt(pub(crate) [u8; 32]);

impl CacheSalt {
    /// The salt of the client that knows `secret`, such as an API key. It is a hash, so it may be stored.
    pub fn of_secret(secret: &str) -> Self {
        CacheSalt(Sha256::new().chain_update("varve cache salt\0").chain_update(secret).finalize().into())
    }
}
