//! The plan as a map of what each kind of memory holds.

use varve_engine::{CacheStatus, GpuReading, Plan};

use super::report::{MemoryTier, MemoryUse};

pub fn map(plan: &Plan, gpus: &[GpuReading], cache: &CacheStatus) -> Vec<MemoryTier> {
    let of_gpu = |gpu: &GpuReading| {
        let own = || plan.gpus().filter(|seat| seat.index == gpu.index);
        let [experts, dense, state, all]: [u64; 4] = [
            own().map(|seat| seat.slot_bytes).sum(),
            own().map(|seat| seat.dense_bytes).sum(),
            own().map(|seat| seat.state_bytes).sum(),
            own().map(|seat| seat.vram_bytes + seat.context_bytes).sum(),
        ];
        let other = all.saturating_sub(experts + dense + state);
        let parts = [("Experts", experts), ("Dense", dense), ("KV", state), ("Other", other)];
        store(format!("GPU {}", gpu.index), Some(gpu.total_bytes), parts)
    };
    let ram = [
        ("Experts", plan.gpus().map(|seat| seat.ram_bytes).sum()),
        ("Mapped weights", plan.cpu_weight_bytes),
        ("KV", plan.cpu_state_bytes),
        ("Streamed KV", plan.gpus().map(|seat| seat.host_kv_bytes).sum()),
        ("Vision encoder", plan.gpus().map(|seat| seat.host_vision_encoder_bytes).sum()),
        ("Conversations", cache.ram_bytes),
    ];
    let disk = [
        ("Experts", plan.gpus().map(|seat| seat.file_bytes).sum()),
        ("Lookup tables", plan.table_bytes),
        ("Conversations", cache.disk_bytes),
    ];
    let host =
        [store("RAM".to_owned(), varve_os::installed_ram_bytes(), ram), store("SSD".to_owned(), None, disk)];
    gpus.iter().map(of_gpu).chain(host).collect()
}

fn store(
    name: String,
    capacity_bytes: Option<u64>,
    parts: impl IntoIterator<Item = (&'static str, u64)>,
) -> MemoryTier {
    let parts = parts.into_iter().filter(|&(_, bytes)| bytes > 0);
    MemoryTier {
        name,
        capacity_bytes,
        parts: parts.map(|(name, bytes)| MemoryUse { name: name.to_owned(), bytes }).collect(),
    }
}
