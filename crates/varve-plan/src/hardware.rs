//! The machine, as far as the planner cares.

use serde::Serialize;

/// A PC.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Hardware {
    /// Physical cores that the process may use.
    pub cores: usize,
    /// RAM that the process can take without swapping.
    pub ram_bytes: u64,
    /// The cards that the options may use.
    pub cards: Vec<Card>,
}

/// A graphics card.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Card {
    /// Its number in nvidia-smi.
    pub index: usize,
    /// Its product name.
    pub name: String,
    /// VRAM that is free once this process has its context there.
    pub free_bytes: u64,
    /// VRAM that this process's context takes.
    pub context_bytes: u64,
}
