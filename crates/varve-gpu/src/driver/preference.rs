//! Which GPUs are used when the user names none.

use super::{CompilerChain, GpuInfo, Vendor};

/// Strix Halo has 16 or 20 workgroup processors. The graphics of other Ryzens have 8 at most, and are no faster than the
/// cores beside them, whose RAM they share.
const FEWEST_INTEGRATED_WGPS: u32 = 16;

impl GpuInfo {
    /// Why it is left out unless it is asked for by its number. `all` are the PC's GPUs. Those that remain are of one
    /// vendor.
    pub fn reason_to_leave_out(&self, all: &[GpuInfo]) -> Option<String> {
        self.reason_in_hardware(all).or_else(|| {
            // Windows' display driver brings HIP without its compiler. NVRTC is not looked for, since it can be fetched.
            let compilers =
                (self.vendor() == Vendor::Amd).then(|| CompilerChain::new(self.architecture.target(), None));
            compilers?.try_each(|_| Ok(())).err().map(|error| error.to_string())
        })
    }

    fn is_pascal(&self) -> bool {
        self.architecture.target().is_pascal()
    }

    fn reason_in_hardware(&self, all: &[GpuInfo]) -> Option<String> {
        let mut usable = all.iter().filter(|other| other.architecture.refusal().is_none());
        let reason = match self.vendor() {
            _ if self.architecture.refusal().is_some() => return self.architecture.refusal(),
            // It often only drives the display, and it needs an older NVRTC than the other.
            Vendor::Nvidia
                if self.is_pascal()
                    && usable.any(|other| other.vendor() == Vendor::Nvidia && !other.is_pascal()) =>
            {
                "it is a Pascal beside a later GPU"
            }
            Vendor::Nvidia => return None,
            Vendor::Amd if self.is_integrated && self.sm_count < FEWEST_INTEGRATED_WGPS => {
                "it is a processor's small integrated GPU"
            }
            Vendor::Amd if usable.any(|other| other.vendor() == Vendor::Nvidia) => {
                "a model runs on the GPUs of one vendor, and NVIDIA's come first"
            }
            Vendor::Amd => return None,
        };
        Some(format!("{reason}; --gpu {} uses it", self.index))
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Architecture, Capability, Gfx};
    use super::*;

    #[test]
    fn radeons_and_pascal_give_way_to_a_better_gpu_and_small_integrated_ones_to_the_cpu() {
        let gpu = |architecture, sm_count, is_integrated| GpuInfo {
            index: 0,
            name: String::new(),
            architecture,
            sm_count,
            clock_khz: 0,
            total_bytes: 0,
            max_shared_bytes: 0,
            pci_address: [0; 3],
            has_watchdog: false,
            is_integrated,
            luid: None,
            device: 0,
        };
        let [maxwell, pascal, ampere] =
            [52, 61, 86].map(|number| gpu(Architecture::Nvidia(Capability(number)), 28, false));
        let radeon = gpu(Architecture::Amd(Gfx(0x1100)), 48, false);
        let ryzen = gpu(Architecture::Amd(Gfx(0x1036)), 1, true);
        let strix_halo = gpu(Architecture::Amd(Gfx(0x1151)), 20, true);
        let used = |all: &[&GpuInfo]| -> Vec<bool> {
            let all: Vec<_> = all.iter().copied().cloned().collect();
            all.iter().map(|gpu| gpu.reason_in_hardware(&all).is_none()).collect()
        };
        assert_eq!(used(&[&ampere, &radeon, &ryzen]), [true, false, false]);
        assert_eq!(used(&[&maxwell, &radeon, &ryzen]), [false, true, false]);
        assert_eq!(used(&[&pascal, &ampere]), [false, true]);
        assert_eq!(used(&[&pascal, &pascal, &radeon]), [true, true, false]);
        assert_eq!(used(&[&ryzen]), [false]);
        assert_eq!(used(&[&strix_halo]), [true]);
    }
}
