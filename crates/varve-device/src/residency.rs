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

/// The state of a stage's expert cache.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Residency {
    /// `[layer of the stage][expert]`, without the draft head's.
    pub tiers: Vec<Vec<Tier>>,
}
