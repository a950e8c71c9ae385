//! Splits the cache's misses between PCIe and the CPU, so that both finish at the same time.

use varve_device::mailbox::CpuWork;

use super::miss_rates::MissRates;
use crate::kernels::mailbox::LinkTiming;

/// The most uses that the CPU takes of one layer of a prefill chunk.
pub const MAX_CPU_USES: usize = 4096;
/// Up to this many rows, prefill obeys a PCIe share that the user has set.
const FIXED_SHARE_ROWS: usize = 256;
/// The weight of one decode step in the current rates.
const LEARNING_RATE: f64 = 0.05;
/// The factor by which one layer of a prefill chunk corrects the CPU's share, and the most that all do together.
const PREFILL_STEP: f64 = 1.04;
const MAX_PREFILL_FACTOR: f64 = 4.0;

#[derive(Clone, Copy, Debug)]
pub struct MissPolicy {
    /// The rates as decode has found them lately. They change with heat, with other programs and with a shared link.
    pub rates: MissRates,
    at_start: MissRates,
    /// The share of misses that crosses PCIe, if the user has set it.
    pub fixed_share: Option<f32>,
    /// How much more the CPU manages in prefill than the rates at start predict.
    prefill_factor: f64,
}

impl MissPolicy {
    pub fn new(rates: MissRates, fixed_share: Option<f32>) -> Self {
        MissPolicy { rates, at_start: rates, fixed_share, prefill_factor: 1.0 }
    }

    /// The share of decode's single-use misses that crosses PCIe.
    pub fn pcie_share(&self) -> f32 {
        self.fixed_share.unwrap_or_else(|| self.rates.pcie_share())
    }

    /// Learns from one decode step. A side that has had no work drifts back to its rate at start, so that it is tried
    /// again.
    pub fn observe_step(&mut self, link: LinkTiming, cpu: CpuWork) {
        let MissRates { pcie, cpu: first_use, cpu_row } = self.rates;
        // One stall must not count for much.
        let towards = |ratio: f64| 1.0 + LEARNING_RATE * (ratio.clamp(0.5, 2.0) - 1.0);
        let link_seconds =
            if link.experts > 0.0 { (link.seconds / link.experts).into() } else { self.at_start.pcie };
        self.rates.pcie *= towards(link_seconds / pcie);
        let expected = first_use * cpu.experts as f64 + cpu_row * (cpu.uses - cpu.experts) as f64;
        let ratio =
            if cpu.experts > 0 { cpu.time.as_secs_f64() / expected } else { self.at_start.cpu / first_use };
        self.rates.cpu *= towards(ratio);
        self.rates.cpu_row *= towards(ratio);
    }

    /// Learns from one layer of a prefill chunk in which the CPU had a share.
    pub fn observe_prefill_layer(&mut self, was_cpu_last: bool) {
        let factor = self.prefill_factor * if was_cpu_last { 1.0 / PREFILL_STEP } else { PREFILL_STEP };
        self.prefill_factor = factor.clamp(1.0 / MAX_PREFILL_FACTOR, MAX_PREFILL_FACTOR);
    }

    /// The user's share, if it holds for a prefill chunk of this size.
    pub fn prefill_share(&self, rows: usize) -> Option<f32> {
        self.fixed_share.filter(|&share| rows <= FIXED_SHARE_ROWS || share >= 1.0)
    }

    /// How many of a prefill layer's missed experts the CPU takes. `uses` has each one's uses, in rising order: the CPU's
    /// time grows with them and PCIe's does not, so the CPU takes the first. `others` cross PCIe in any case.
    pub fn cpu_experts(&self, rows: usize, uses: &[usize], others: usize) -> usize {
        let MissRates { pcie, cpu, cpu_row } = self.at_start;
        let fixed_share = self.prefill_share(rows);
        let mut cpu_uses = 0;
        let mut cpu_seconds = 0.0;
        for (taken, &expert_uses) in uses.iter().enumerate() {
            cpu_uses += expert_uses;
            cpu_seconds += cpu + cpu_row * (expert_uses - 1) as f64;
            let left_for_pcie = uses.len() - taken - 1;
            let is_within_share = match fixed_share {
                Some(share) => left_for_pcie >= (uses.len() as f32 * share).round() as usize,
                None => cpu_seconds <= self.prefill_factor * pcie * (left_for_pcie + others) as f64,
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
    use bytemuck::Zeroable;

    use super::*;

    fn policy(fixed_share: Option<f32>) -> MissPolicy {
        MissPolicy::new(MissRates { pcie: 1.0, cpu: 1.0, cpu_row: 1.0 }, fixed_share)
    }

    #[test]
    fn a_fixed_share_counts_experts() {
        let taken = [0.0, 0.5, 1.0].map(|share| policy(Some(share)).cpu_experts(100, &[1, 5, 9, 40], 0));
        assert_eq!(taken, [4, 2, 0]);
    }

    #[test]
    fn the_cpu_takes_small_experts_until_it_would_finish_last() {
        assert_eq!(policy(None).cpu_experts(100, &[1, 1, 2, 3, 9, 9, 9, 9], 0), 3);
        assert_eq!(policy(None).cpu_experts(100, &[1, 1, 2, 3, 9, 9, 9, 9], 3), 4);
    }

    #[test]
    fn the_rates_follow_the_steps_and_return_to_their_start_without_work() {
        let mut policy = policy(None);
        let mut after_steps = |link, cpu| {
            (0..300).for_each(|_| policy.observe_step(link, cpu));
            [policy.rates.pcie, policy.rates.cpu, policy.rates.cpu_row]
                .map(|rate| (rate * 100.0).round() / 100.0)
        };
        let cpu = CpuWork { experts: 3, uses: 4, time: std::time::Duration::from_secs(2) };
        assert_eq!(
            after_steps(LinkTiming { seconds: 12.0, experts: 4.0, ..LinkTiming::zeroed() }, cpu),
            [3.0, 0.5, 0.5]
        );
        assert_eq!(after_steps(LinkTiming::zeroed(), CpuWork::default()), [1.0; 3]);
    }
}
