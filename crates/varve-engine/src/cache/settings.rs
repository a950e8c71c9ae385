//! Sizes the cache, and ties its folder to what the stages compute.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::{env, fs};

use varve_device::{Device, Stored};
use varve_model::Model;
use varve_plan::{Options, Plan};

use super::{Cache, Folder};
use crate::{Error, Result};

const MOST_AUTOMATIC_RAM: u64 = 8 << 30;
const DEFAULT_DISK_MIB: u64 = 32 << 10;

impl Cache {
    pub fn open(
        model: &Model,
        plan: &Plan,
        options: &Options,
        devices: &mut [Box<dyn Device>],
    ) -> Result<Self> {
        let sizes = [Stored::State { slot: 0, tokens: 0 }, Stored::Page(0)]
            .map(|stored| devices.iter_mut().map(|device| device.stored_bytes(stored)).collect::<Vec<_>>());
        let bytes = |mib: u64| mib.saturating_mul(1 << 20);
        let automatic = || automatic_ram(varve_os::available_ram_bytes(), plan.kv_ram_bytes());
        let ram_budget = options.conversation_cache_mib.map_or_else(automatic, bytes);
        let disk_budget = bytes(options.conversation_dir_mib.unwrap_or(DEFAULT_DISK_MIB));
        let folder = options.conversation_dir.as_ref().map(|path| {
            Folder::open(path, key(model, plan, options, &sizes), disk_budget)
                .map_err(|cause| Error::ConversationFolder { path: path.clone(), cause: Arc::new(cause) })
        });
        Ok(Cache::new(&plan.stages[0].spec, sizes, ram_budget, folder.transpose()?))
    }
}

/// A quarter of what is `available` with the model loaded, less the KV that is yet to be written.
fn automatic_ram(available: Option<u64>, kv_bytes: u64) -> u64 {
    available.map_or(1 << 30, |bytes| bytes.saturating_sub(kv_bytes) / 4).min(MOST_AUTOMATIC_RAM)
}

/// Logits are exact for one model, build and kind of card, and a piece has a part for each stage.
fn key(model: &Model, plan: &Plan, options: &Options, sizes: &[Vec<usize>; 2]) -> u64 {
    let mut hasher = DefaultHasher::new();
    let build = env::current_exe().and_then(fs::metadata).ok().map(|file| (file.len(), file.modified().ok()));
    (env!("CARGO_PKG_VERSION"), build, options.kernel_generation, model.fingerprint, sizes).hash(&mut hasher);
    for stage in &plan.stages {
        (&stage.spec.layers, stage.card.as_ref().map(|card| &card.name)).hash(&mut hasher);
    }
    for attention in model.program.layers.iter().filter_map(|layer| layer.attention()) {
        (format!("{:?}", attention.rope), attention.kv_format).hash(&mut hasher);
    }
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_automatic_size_leaves_room_for_kv() {
        let sizes = [0, 8, 13].map(|kv_gib: u64| automatic_ram(Some(12 << 30), kv_gib << 30));
        assert_eq!(sizes, [3 << 30, 1 << 30, 0]);
    }
}
