//! Keeps each launch short on a GPU that the system resets when a submission takes 2 s.
//!
//! Only dense attention can come near that, since its work is the product of two lengths. Its grid is cut into several
//! launches, which changes no bit.

/// A quarter of a second's work is the most for one launch.
const LAUNCHES_PER_SECOND: usize = 4;
/// What attention achieves on the slowest tensor cores, which is half of their peak for f16 with f32 sums.
const MACS_PER_SM_CYCLE: usize = 128;
/// An estimate for products that are made of shuffles, of which an SM does one a cycle, for 64 multiply-adds.
const SHUFFLED_MACS_PER_SM_CYCLE: usize = 16;

/// What one launch may ask of such a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watchdog {
    sm_count: usize,
    macs_per_sm: usize,
}

impl Watchdog {
    pub fn new(sm_count: u32, clock_khz: u32, has_mma: bool) -> Self {
        let cycles = 1000 * clock_khz as usize / LAUNCHES_PER_SECOND;
        let macs_per_cycle = if has_mma { MACS_PER_SM_CYCLE } else { SHUFFLED_MACS_PER_SM_CYCLE };
        Watchdog { sm_count: sm_count as usize, macs_per_sm: cycles * macs_per_cycle }
    }

    /// The most thread blocks of one launch, if each does `block_macs` multiply-adds. Every SM gets the same number, so
    /// that none idles.
    pub fn max_blocks(self, block_macs: usize) -> usize {
        self.sm_count * (self.macs_per_sm / block_macs.max(1)).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launch_is_whole_waves_of_a_quarter_second_and_at_least_one() {
        // An RTX 2060, and blocks of 128 queries with heads of 256.
        let watchdog = Watchdog::new(30, 1_680_000, true);
        let max_blocks = |tokens: usize| watchdog.max_blocks(2 * 128 * 256 * tokens);
        assert_eq!([4096, 262_144, 1 << 20].map(max_blocks), [200 * 30, 3 * 30, 30]);
    }
}
