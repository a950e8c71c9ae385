//! What a process holds on the machine for its engines, and keeps while none of them is loaded.

use std::sync::Arc;

use varve_plan::Options;

use crate::cache::LockedFolder;
use crate::{CacheSalt, Error, Result};

/// Outlives the engines that are [started on it](crate::Engine::start_on). A server keeps one while its model is
/// unloaded, so that no other process takes the prefix cache's folder in the meantime.
#[derive(Debug)]
pub struct Machine {
    pub(crate) cache_folder: Option<Arc<LockedFolder>>,
    pub(crate) default_owner: CacheSalt,
}

impl Machine {
    /// Locks the folder that the options name for the prefix cache, if any.
    pub fn open(options: &Options) -> Result<Self> {
        let lock = |path: &_| LockedFolder::open(path).map_err(Error::conversation_folder(path));
        let cache_folder = options.conversation_dir.as_deref().map(lock).transpose()?;
        Ok(Machine { cache_folder, default_owner: CacheSalt::default() })
    }

    /// Names the salt that gets the conversations in the folder which record none, as those of version 1 do.
    #[must_use]
    pub fn with_default_owner(self, default_owner: CacheSalt) -> Self {
        Machine { default_owner, ..self }
    }
}
