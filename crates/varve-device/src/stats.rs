//! The one record of counters behind the log, `--stats` and the API.

use std::fmt;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// Where each use of a routed expert was served. The four add up to all uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertUses {
    /// On a GPU that already held the expert.
    pub vram: u64,
    /// On a GPU, after the expert crossed PCIe in this step, on demand or as a prefetch.
    pub pcie: u64,
    /// On the CPU, from RAM.
    pub cpu: u64,
    /// After a read from the model file.
    pub file: u64,
}

impl ExpertUses {
    /// All routed uses.
    pub fn total(&self) -> u64 {
        self.vram + self.pcie + self.cpu + self.file
    }

    /// Each route's name and uses.
    pub fn by_route(&self) -> [(&'static str, u64); 4] {
        [("vram", self.vram), ("pcie", self.pcie), ("cpu", self.cpu), ("file", self.file)]
    }
}

/// Reads of KV blocks that sparse attention chose while KV is streamed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KvReads {
    /// Blocks read.
    pub block_reads: u64,
    /// Those that were in VRAM.
    pub vram_hits: u64,
    /// Bytes fetched from RAM for the others.
    pub ram_bytes: u64,
}

impl fmt::Display for KvReads {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if self.block_reads == 0 {
            return out.write_str("n/a");
        }
        let share = 100.0 * self.vram_hits as f64 / self.block_reads as f64;
        let mib = self.ram_bytes as f64 / f64::from(1 << 20);
        write!(out, "{} block reads, {share:.1}% in VRAM, {mib:.1} MiB from RAM", self.block_reads)
    }
}

/// Drafted tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DraftCounts {
    /// Given to the model to verify.
    pub proposed: u64,
    /// Accepted by the model.
    pub accepted: u64,
}

/// The counters of one stage, or their sum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// Expert uses by route.
    pub experts: ExpertUses,
    /// KV streaming.
    pub kv: KvReads,
    /// Speculation.
    pub drafts: DraftCounts,
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        self.experts.vram += other.experts.vram;
        self.experts.pcie += other.experts.pcie;
        self.experts.cpu += other.experts.cpu;
        self.experts.file += other.experts.file;
        self.kv.block_reads += other.kv.block_reads;
        self.kv.vram_hits += other.kv.vram_hits;
        self.kv.ram_bytes += other.kv.ram_bytes;
        self.drafts.proposed += other.drafts.proposed;
        self.drafts.accepted += other.drafts.accepted;
    }
}

/// Counters per stage and in total.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    /// The sum over the stages.
    #[serde(flatten)]
    pub total: Counters,
    /// One per stage.
    pub stages: Vec<Counters>,
}

impl Stats {
    /// Counts towards one stage and the total.
    pub fn add(&mut self, stage: usize, counters: Counters) {
        if self.stages.len() <= stage {
            self.stages.resize(stage + 1, Counters::default());
        }
        self.stages[stage] += counters;
        self.total += counters;
    }
}

impl AddAssign<&Stats> for Stats {
    fn add_assign(&mut self, other: &Stats) {
        for (stage, &counters) in other.stages.iter().enumerate() {
            self.add(stage, counters);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_over_no_reads_is_not_a_hundred_percent() {
        assert_eq!(KvReads::default().to_string(), "n/a");
        let reads = KvReads { block_reads: 8, vram_hits: 6, ram_bytes: 3 << 19 };
        assert_eq!(reads.to_string(), "8 block reads, 75.0% in VRAM, 1.5 MiB from RAM");
    }
}
