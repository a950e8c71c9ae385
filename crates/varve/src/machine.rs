//! The PC's memory and cards, and which models they hold.

use anyhow::{Context, Result};
use sysinfo::System;
use varve_cuda::driver::{self, CardInfo};
use varve_hub::{Entry, Memory};

pub const GIB: f64 = (1u64 << 30) as f64;
/// RAM for the system and for varve's own buffers.
const SPARE_RAM_GB: f64 = 5.0;
/// VRAM for the context, the KV cache, prompts and a small expert cache.
const SPARE_VRAM_GB: f64 = 2.5;

pub struct Machine {
    pub ram_bytes: u64,
    pub available_ram_bytes: u64,
    pub cards: driver::Result<Vec<CardInfo>>,
}

/// Where a model would run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fit {
    Card,
    CardAndRam,
    Cpu,
    /// It needs this many GB of RAM.
    ShortOfRam(f64),
}

impl Machine {
    pub fn survey() -> Result<Self> {
        let mut system = System::new().context("cannot ask the system for its memory")?;
        system.refresh_memory();
        let limit = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
        let [ram_bytes, available_ram_bytes] =
            [system.total_memory(), system.available_memory()].map(|bytes| bytes.min(limit));
        Ok(Machine { ram_bytes, available_ram_bytes, cards: driver::cards() })
    }

    pub fn cards(&self) -> &[CardInfo] {
        self.cards.as_deref().unwrap_or_default()
    }

    /// Judged from the catalogue's sizes and the largest card; the planner has the last word.
    pub fn fit(&self, entry: &Entry) -> Option<Fit> {
        let vram = self.cards().iter().map(|card| card.total_bytes).max().unwrap_or(0);
        Some(fit(entry.memory?, self.ram_bytes as f64 / 1e9, vram as f64 / 1e9))
    }

    pub fn verdict(&self, entry: &Entry) -> String {
        match self.fit(entry) {
            Some(Fit::Card) => "fits the card".into(),
            Some(Fit::CardAndRam) => "fits card and RAM".into(),
            Some(Fit::Cpu) => "runs on the CPU".into(),
            Some(Fit::ShortOfRam(gigabytes)) => format!("needs {:.0} GiB of RAM", gigabytes * 1e9 / GIB),
            None => entry.unsupported.as_ref().map_or(String::new(), |_| "not supported".into()),
        }
    }
}

impl std::fmt::Display for Machine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (cores, ram) = (varve_cpu::physical_cores(), self.ram_bytes as f64 / GIB);
        write!(f, "{}, {cores} cores; {ram:.0} GiB of RAM", varve_cpu::cpu_model())?;
        match &self.cards {
            Err(error) => write!(f, "; {error}"),
            Ok(cards) if cards.is_empty() => write!(f, "; no NVIDIA card"),
            Ok(cards) => cards
                .iter()
                .try_for_each(|card| write!(f, "; {}, {:.0} GiB", card.name, card.total_bytes as f64 / GIB)),
        }
    }
}

fn fit(Memory { experts_gb, dense_gb }: Memory, ram_gb: f64, vram_gb: f64) -> Fit {
    let room = vram_gb - SPARE_VRAM_GB - dense_gb;
    let (place, in_ram) = match room {
        _ if room >= experts_gb => return Fit::Card,
        0.0.. => (Fit::CardAndRam, experts_gb),
        _ => (Fit::Cpu, experts_gb + dense_gb),
    };
    if in_ram + SPARE_RAM_GB <= ram_gb { place } else { Fit::ShortOfRam(in_ram + SPARE_RAM_GB) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dense_weights_go_to_a_card_that_holds_them_and_the_rest_needs_ram() {
        let on = |(ram, vram)| fit(Memory { experts_gb: 35.0, dense_gb: 4.0 }, ram, vram);
        let expected = [Fit::Card, Fit::CardAndRam, Fit::Cpu, Fit::ShortOfRam(40.0), Fit::ShortOfRam(44.0)];
        assert_eq!([(16.0, 48.0), (42.0, 12.0), (64.0, 4.0), (32.0, 12.0), (42.0, 0.0)].map(on), expected);
    }
}
