//! The sensors of the cards in use.

use std::time::{Duration, Instant};

use varve_cuda::driver::{self, CardInfo};
use varve_cuda::{Nvml, Sensors};
use varve_plan::Plan;

/// A reading serves all who look within this time, because the driver takes locks for it.
const SHELF_LIFE: Duration = Duration::from_millis(900);

/// A card at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CardReading {
    /// Its number in the plan.
    pub index: usize,
    /// Its product name.
    pub name: String,
    /// All its VRAM.
    pub total_bytes: u64,
    /// All `None` without NVML.
    pub sensors: Sensors,
}

pub struct Cards {
    cards: Vec<CardInfo>,
    /// Opened by the first reading, so that only a watched engine loads it.
    nvml: Option<Nvml>,
    last: Option<(Instant, Vec<CardReading>)>,
}

impl Cards {
    pub fn new(plan: &Plan) -> Self {
        let used: Vec<_> = plan.cards().map(|card| card.index).collect();
        // Listing the cards starts the driver, which an engine on the CPU must leave alone.
        let mut cards = if used.is_empty() { Vec::new() } else { driver::cards().unwrap_or_default() };
        cards.retain(|card| used.contains(&card.index));
        Cards { cards, nvml: None, last: None }
    }

    pub fn read(&mut self) -> Vec<CardReading> {
        match &self.last {
            Some((when, readings)) if when.elapsed() < SHELF_LIFE => return readings.clone(),
            None if !self.cards.is_empty() => self.nvml = Nvml::open(),
            _ => {}
        }
        let read = |card: &CardInfo| CardReading {
            index: card.index,
            name: card.name.clone(),
            total_bytes: card.total_bytes,
            sensors: self.nvml.as_ref().map(|nvml| nvml.sensors(card.pci_address)).unwrap_or_default(),
        };
        let readings: Vec<_> = self.cards.iter().map(read).collect();
        self.last = Some((Instant::now(), readings.clone()));
        readings
    }
}
