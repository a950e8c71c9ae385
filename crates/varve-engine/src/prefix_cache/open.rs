//! Creates a model's prefix cache, and computes the hashes that tie its blocks to that model and to one layout.

use sha2::{Digest, Sha256};
use varve_device::{Device, LayerLayout, Rope, Stored};
use varve_gguf::Bytes;
use varve_model::{DenseQuant, Model};
use varve_plan::Plan;
use varve_quant::Format;

use super::block_pool::BlockSizes;
use super::identity::{Stamp, WeightsIdentity, short_hash, stamp_of};
use super::saver::Saver;
use super::{CacheHandle, PrefixCache};
use crate::options::Options;
use crate::{Machine, Result};

/// What computes a cache's blocks. Caches with the same origin can use each other's.
#[derive(PartialEq)]
pub struct Origin {
    key: u64,
    /// A hash of the layouts that the layers' back ends have declared.
    pub layout: u64,
    files: Vec<Stamp>,
    buffers: Vec<SameBuffer>,
}

/// Weights that were loaded from memory. Comparing their addresses spares every start a hash of them all.
struct SameBuffer(Bytes);

impl PartialEq for SameBuffer {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq::<[u8]>(&*self.0, &*other.0)
    }
}

impl PrefixCache {
    /// Adds a cache for this model to the machine's.
    pub fn open(
        machine: &Machine,
        model: &Model,
        plan: &Plan,
        options: &Options,
        devices: &[Box<dyn Device>],
    ) -> Result<CacheHandle> {
        let bytes_by_stage = |stored| {
            devices.iter().map(|device| LayerLayout::copy_bytes(device.saved_layout(), stored)).collect()
        };
        let sizes = BlockSizes {
            state: bytes_by_stage(Stored::State { slot: 0, tokens: 0 }),
            page: bytes_by_stage(Stored::Page(0)),
        };
        let key = key(model, plan, &sizes);
        let buffers = model.weights.in_memory.iter().chain(&model.vision_weights.in_memory);
        let origin = Origin {
            key,
            layout: layout_hash(devices.iter().flat_map(|device| device.saved_layout())),
            files: model.files().iter().map(|file| stamp_of(file)).collect(),
            buffers: buffers.cloned().map(SameBuffer).collect(),
        };
        let ram_budget = machine.prefix_cache_ram_bytes(plan, options.plan.conversation_cache_mib);
        let shared = &machine.prefix_cache;
        let mut cache = PrefixCache::new(origin, &plan.stages[0].spec, sizes, ram_budget, &shared.counters);
        let mut adopted = Vec::new();
        if let Some(folder) = &machine.cache_folder {
            cache.blocks.folder = Some(folder.view(key));
            cache.saver = Some(Saver::new(folder, WeightsIdentity::new(model, &folder.hashes)?));
            adopted = cache.read_folder(machine.default_owner);
        }
        let handle = shared.add(cache);
        let mut cache = handle.lock();
        cache.take_in_matching_checkpoints(&adopted);
        cache.fit_folder();
        cache.trim();
        drop(cache);
        Ok(handle)
    }
}

/// A hash of what the size and the meaning of a block depend on. It names stored files, so no release may change it.
fn key(model: &Model, plan: &Plan, sizes: &BlockSizes) -> u64 {
    let mut numbers = vec![model.fingerprint, plan.gpus().next().is_some().into()];
    numbers.push(sizes.state.iter().sum::<usize>() as u64);
    numbers.push(sizes.page.iter().sum::<usize>() as u64);
    for attention in model.program.layers.iter().filter_map(|layer| layer.attention()) {
        let Rope { frequencies, magnitude, .. } = &attention.rope;
        numbers.extend(attention.kv_format.bits().map(|bits| bits as u64));
        numbers.extend(frequencies.iter().chain([magnitude]).map(|value| u64::from(value.to_bits())));
    }
    match model.dense_quant() {
        // Nothing is added, so that the files of releases without this option keep their names.
        DenseQuant::None => {}
        DenseQuant::Q8_0 => numbers.push(Format::Q8_0.id().into()),
    }
    // A layer rounds differently on the CPU and on a GPU, so its state belongs to one division between them.
    if (1..model.program.layers.len()).contains(&plan.cpu_layers()) {
        numbers.extend([u64::MAX, plan.cpu_layers() as u64]);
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
}
