//! Sizes the cache, and ties its folder to what the stages compute.

use sha2::{Digest, Sha256};
use varve_device::{Device, LayerLayout, Rope, Stored};
use varve_model::Model;
use varve_plan::Plan;

use super::identity::{Identity, short_hash};
use super::{Cache, Folder, Saver};
use crate::options::Options;
use crate::{Error, Machine, Result};

const MAX_AUTOMATIC_RAM: u64 = 8 << 30;
const DEFAULT_DISK_MIB: u64 = 32 << 10;

impl Cache {
    pub fn open(
        machine: &Machine,
        model: &Model,
        plan: &Plan,
        options: &Options,
        devices: &[Box<dyn Device>],
    ) -> Result<Self> {
        let sizes = [Stored::State { slot: 0, tokens: 0 }, Stored::Page(0)].map(|stored| {
            devices
                .iter()
                .map(|device| LayerLayout::copy_bytes(device.saved_layout(), stored))
                .collect::<Vec<_>>()
        });
        let bytes = |mib: u64| mib.saturating_mul(1 << 20);
        let automatic = || automatic_ram(varve_os::available_ram_bytes(), plan.kv_ram_bytes());
        let ram_budget = options.plan.conversation_cache_mib.map_or_else(automatic, bytes);
        let disk_budget = bytes(options.machine.conversation_dir_mib.unwrap_or(DEFAULT_DISK_MIB));
        let key = key(model, plan, &sizes);
        let mut cache = Cache::new(&plan.stages[0].spec, sizes, ram_budget);
        if let Some(locked) = &machine.cache_folder {
            let path = &locked.path;
            let lease = locked.lease().map_err(Error::conversation_folder(path))?;
            cache
                .pieces
                .set_folder(Folder::open(path, key, disk_budget).map_err(Error::conversation_folder(path))?);
            cache.saver = Some(Saver::new(
                lease,
                Identity::new(model, path)?,
                layout_hash(devices.iter().flat_map(|device| device.saved_layout())),
            )?);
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

/// Follows each layer's arrays and their order, but not the cuts between stages, which do not change a copy's bytes.
/// Indexes store it, so no release may change it.
fn layout_hash<'a>(layers: impl IntoIterator<Item = &'a LayerLayout>) -> u64 {
    let mut hasher = Sha256::new();
    for parts in layers.into_iter().flat_map(|layer| [&layer.state, &layer.page]) {
        hasher.update((parts.len() as u64).to_le_bytes());
        for part in parts {
            hasher.update((part.array as u64).to_le_bytes());
            hasher.update((part.bytes as u64).to_le_bytes());
        }
    }
    short_hash(hasher)
}

#[cfg(test)]
mod tests {
    use varve_device::{SavedArray, SavedPart};

    use super::*;

    #[test]
    fn moving_a_layer_between_the_cpu_and_a_gpu_changes_the_layout_though_not_its_size() {
        let layer = |array| LayerLayout { state: Vec::new(), page: vec![SavedPart { array, bytes: 4096 }] };
        let on_gpu = &layer(SavedArray::KvByToken);
        let on_cpu = &layer(SavedArray::KvByHead);
        assert_ne!(layout_hash([on_gpu, on_gpu, on_cpu]), layout_hash([on_gpu, on_cpu, on_cpu]));
        assert_ne!(layout_hash([on_gpu, on_cpu]), layout_hash([on_cpu, on_gpu]));
    }

    #[test]
    fn the_automatic_size_leaves_room_for_kv() {
        let sizes = [0, 8, 13].map(|kv_gib: u64| automatic_ram(Some(12 << 30), kv_gib << 30));
        assert_eq!(sizes, [3 << 30, 1 << 30, 0]);
    }
}
