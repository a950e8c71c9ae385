//! The plan as a map of what each kind of memory holds.

use sysinfo::System;
use varve_engine::{CacheStatus, CardReading, Engine};

use super::report::{Part, Store};

pub fn map(engine: &Engine, cards: &[CardReading], cache: &CacheStatus) -> Vec<Store> {
    let (plan, program) = (engine.plan(), &engine.model().program);
    let seats = || plan.stages.iter().flat_map(|stage| &stage.card);
    let of_card = |card: &CardReading| {
        let own = || seats().filter(|seat| seat.index == card.index);
        let parts = [
            ("Expert cache", own().map(|seat| seat.arena_bytes).sum()),
            ("Dense weights, KV, buffers", own().map(|seat| seat.vram_bytes - seat.arena_bytes).sum()),
        ];
        store(format!("Card {}", card.index), Some(card.total_bytes), parts)
    };
    let on_cpu = plan.stages.iter().filter(|stage| stage.card.is_none());
    let moes =
        on_cpu.flat_map(|stage| &program.layers[stage.spec.layers.clone()]).filter_map(|layer| layer.moe());
    let mapped =
        moes.flat_map(|moe| [&moe.gate, &moe.up, &moe.down].map(|part| part.expert_bytes() * moe.experts()));
    let ram = [
        ("Experts", seats().map(|seat| seat.ram_bytes).sum()),
        ("Experts, mapped from the file", mapped.sum::<usize>() as u64),
        ("Streamed KV, at most", seats().map(|seat| seat.host_kv_bytes).sum()),
        ("Conversations", cache.ram_bytes),
    ];
    let disk = [
        ("Experts", seats().map(|seat| seat.file_bytes).sum()),
        ("N-gram table", program.ngram_table.as_ref().map_or(0, |ngram| ngram.table.bytes.len() as u64)),
        ("Conversations", cache.disk_bytes),
    ];
    let host = [store("RAM".to_owned(), installed_ram(), ram), store("SSD".to_owned(), None, disk)];
    cards.iter().map(of_card).chain(host).collect()
}

fn store(
    name: String,
    capacity_bytes: Option<u64>,
    parts: impl IntoIterator<Item = (&'static str, u64)>,
) -> Store {
    let parts = parts.into_iter().filter(|&(_, bytes)| bytes > 0);
    Store {
        name,
        capacity_bytes,
        parts: parts.map(|(name, bytes)| Part { name: name.to_owned(), bytes }).collect(),
    }
}

fn installed_ram() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    Some(system.total_memory()).filter(|&bytes| bytes > 0)
}
