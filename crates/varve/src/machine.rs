//! The PC's memory and cards.

use anyhow::{Context, Result};
use varve_cuda::driver::{self, CardInfo};

pub const GIB: f64 = (1u64 << 30) as f64;

pub struct Machine {
    pub ram_bytes: u64,
    pub available_ram_bytes: u64,
    pub cards: driver::Result<Vec<CardInfo>>,
}

impl Machine {
    pub fn survey() -> Result<Self> {
        let ram_bytes = varve_os::installed_ram_bytes().context("cannot ask the system for its memory")?;
        let available_ram_bytes = varve_os::available_ram_bytes().unwrap_or(ram_bytes);
        Ok(Machine { ram_bytes, available_ram_bytes, cards: driver::cards() })
    }

    pub fn cards(&self) -> &[CardInfo] {
        self.cards.as_deref().unwrap_or_default()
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
