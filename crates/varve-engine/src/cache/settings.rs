//! Sizes the cache, and ties its folder to what the stages compute.

use sha2::{Digest, Sha256};
use varve_device::{Device, Rope, Stored};
use varve_model::Model;
use varve_plan::{Options, Plan};

use super::identity::{Identity, short_hash};
use super::{Cache, Folder, Saver};
use crate::{Error, Machine, Result};

const MAX_AUTOMATIC_RAM: u64 = 8 << 30;
const DEFAULT_DISK_MIB: u64 = 32 << 10;

impl Cache {
    pub fn open(
        machine: &Machine,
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
        let key = key(model, plan, &sizes);
        let mut cache = Cache::new(&plan.stages[0].spec, sizes, ram_budget);
        if let Some(locked) = &machine.cache_folder {
            let path = &locked.path;
            let lease = locked.lease().map_err(Error::conversation_folder(path))?;
            cache
                .pieces
                .set_folder(Folder::open(path, key, disk_budget).map_err(Error::conversation_folder(path))?);
            cache.saver = Some(Saver::new(lease, Identity::new(model, path)?)?);
            cache.read_folder(machine.default_owner);
        }
        Ok(cache)
    }
}

/// A quarter of what is `available` with the model loaded, less the KV that is yet to be written.
fn automatic_ram(available: Option<u64>, kv_bytes: u64) -> u64 {
    available.map_or(1 << 30, |bytes| bytes.saturating_sub(kv_bytes) / 4).min(MAX_AUTOMATIC_RAM)
}

/// What the layout and the meaning of a piece depend on. It names stored files, so no release may change it.
fn key(model: &Model, plan: &Plan, sizes: &[Vec<usize>; 2]) -> u64 {
    let mut numbers = vec![model.fingerprint, plan.gpus().next().is_some().into()];
    numbers.extend(sizes.iter().map(|stages| stages.iter().sum::<usize>() as u64));
    for attention in model.program.layers.iter().filter_map(|layer| layer.attention()) {
        let Rope { frequencies, magnitude, .. } = &attention.rope;
        numbers.extend(attention.kv_format.bits().map(|bits| bits as u64));
        numbers.extend(frequencies.iter().chain([magnitude]).map(|value| u64::from(value.to_bits())));
    }
    let bytes: Vec<u8> = numbers.into_iter().flat_map(u64::to_le_bytes).collect();
    short_hash(Sha256::new_with_prefix(bytes))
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
