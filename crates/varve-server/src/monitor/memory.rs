//! The plan as a map of what each kind of memory holds.

use varve_engine::{CacheStatus, CardReading, Plan};

use super::report::{Part, Store};

pub fn map(plan: &Plan, cards: &[CardReading], cache: &CacheStatus) -> Vec<Store> {
    let of_card = |card: &CardReading| {
        let own = || plan.cards().filter(|seat| seat.index == card.index);
        let [experts, dense, state, all]: [u64; 4] = [
            own().map(|seat| seat.slot_bytes).sum(),
            own().map(|seat| seat.dense_bytes).sum(),
            own().map(|seat| seat.state_bytes).sum(),
            own().map(|seat| seat.vram_bytes + seat.context_bytes).sum(),
        ];
        let other = all.saturating_sub(experts + dense + state);
        let parts = [("Experts", experts), ("Dense", dense), ("KV", state), ("Other", other)];
        store(format!("Card {}", card.index), Some(card.total_bytes), parts)
    };
    let ram = [
        ("Experts", plan.cards().map(|seat| seat.ram_bytes).sum()),
        ("Mapped weights", plan.cpu_weight_bytes),
        ("KV", plan.cpu_state_bytes),
        ("Streamed KV", plan.cards().map(|seat| seat.host_kv_bytes).sum()),
        ("Vision tower", plan.cards().map(|seat| seat.host_tower_bytes).sum()),
        ("Conversations", cache.ram_bytes),
    ];
    let disk = [
        ("Experts", plan.cards().map(|seat| seat.file_bytes).sum()),
        ("Lookup tables", plan.table_bytes),
        ("Conversations", cache.disk_bytes),
    ];
    let host =
        [store("RAM".to_owned(), varve_os::installed_ram_bytes(), ram), store("SSD".to_owned(), None, disk)];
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
