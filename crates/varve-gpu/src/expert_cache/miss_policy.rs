//! Splits the cache's misses between PCIe and the CPU, so that both finish at the same time.

use super::miss_rates::MissRates;

/// The most uses that the CPU takes of one layer of a prefill chunk.
pub const MAX_CPU_USES: usize = 4096;
/// Up to this many rows, prefill obeys a PCIe share that the user has set.
const FIXED_SHARE_ROWS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct MissPolicy {
    pub rates: MissRates,
    /// The share of misses that crosses PCIe, if the user has set it.
    pub fixed_share: Option<f32>,
}

impl MissPolicy {
    /// The share of decode's misses that crosses PCIe.
    pub fn pcie_share(&self) -> f32 {
        self.fixed_share.unwrap_or_else(|| self.rates.pcie_share())
    }

    /// How many of a short chunk's missed experts the CPU takes. `uses` has each one's uses, in rising order: the CPU's
    /// time grows with them and PCIe's does not, so the CPU takes the first.
    pub fn cpu_experts(&self, rows: usize, uses: &[usize]) -> usize {
        let MissRates { pcie, cpu, cpu_row } = self.rates;
        let fixed_share = self.fixed_share.filter(|&share| rows <= FIXED_SHARE_ROWS || share >= 1.0);
        let mut cpu_uses = 0;
        let mut cpu_seconds = 0.0;
        for (taken, &expert_uses) in uses.iter().enumerate() {
            cpu_uses += expert_uses;
            cpu_seconds += cpu + cpu_row * (expert_uses - 1) as f64;
            let left_for_pcie = uses.len() - taken - 1;
            let is_within_share = match fixed_share {
                Some(share) => left_for_pcie >= (uses.len() as f32 * share).round() as usize,
                None => cpu_seconds <= pcie * left_for_pcie as f64,
            };
            if cpu_uses > MAX_CPU_USES || !is_within_share {
                return taken;
            }
        }
        uses.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(fixed_share: Option<f32>) -> MissPolicy {
        MissPolicy { rates: MissRates { pcie: 1.0, cpu: 1.0, cpu_row: 1.0 }, fixed_share }
    }

    #[test]
    fn a_fixed_share_counts_experts() {
        let taken = [0.0, 0.5, 1.0].map(|share| policy(Some(share)).cpu_experts(100, &[1, 5, 9, 40]));
        assert_eq!(taken, [4, 2, 0]);
    }

    #[test]
    fn the_cpu_takes_small_experts_until_it_would_finish_last() {
        assert_eq!(policy(None).cpu_experts(100, &[1, 1, 2, 3, 9, 9, 9, 9]), 3);
    }
}
