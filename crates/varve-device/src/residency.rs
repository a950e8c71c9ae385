//! Where a stage's experts lie at one moment.

/// The fastest place that holds an expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// A slot of the GPU's cache.
    Vram,
    /// The host's memory.
    Ram,
    /// Only the model's file.
    File,
}

/// What a miss costs, as measured at start.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MissCosts {
    /// Seconds for one expert to cross PCIe.
    pub pcie: f64,
    /// Seconds for one expert with one row on the CPU.
    pub cpu: f64,
}

/// The state of a stage's expert cache.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Residency {
    /// `[layer of the stage][expert]`, without the draft head's.
    pub tiers: Vec<Vec<Tier>>,
    /// `None` if no expert can cross PCIe, so that there was nothing to measure.
    pub costs: Option<MissCosts>,
}
