//! Common GPUs by name, to plan for a PC that is not at hand.

use std::str::FromStr;

use crate::{Gpu, GpuRates};

/// What a copy reaches of the data sheet's bandwidth.
const VRAM_EFFICIENCY: f64 = 0.85;
/// The driver keeps this share of VRAM for itself.
const DRIVER_SHARE: f64 = 0.01;
/// GB/s that a lane really carries, for PCIe 3, 4 and 5.
const LANE_GB_PER_S: [f64; 3] = [0.85, 1.675, 2.85];

/// From the data sheets: key, name, GiB, GB/s of VRAM, SMs, boost GHz, capability, PCIe generation, lanes. A
/// Radeon's SMs are its workgroup processors, of two compute units each. A GPU without lanes shares the RAM.
type Row = (&'static str, &'static str, f64, f64, u32, f64, u32, usize, u32);

const AMD: u32 = GpuRates::AMD;

const GPUS: &[Row] = &[
    ("p100", "P100", 16.0, 732.0, 56, 1.33, 60, 3, 16),
    ("p40", "P40", 24.0, 346.0, 30, 1.53, 61, 3, 16),
    ("gtx1070", "GTX 1070", 8.0, 256.0, 15, 1.68, 61, 3, 16),
    ("gtx1080ti", "GTX 1080 Ti", 11.0, 484.0, 28, 1.58, 61, 3, 16),
    ("v100-16gb", "V100 16 GB", 16.0, 900.0, 80, 1.38, 70, 3, 16),
    ("v100-32gb", "V100 32 GB", 32.0, 900.0, 80, 1.38, 70, 3, 16),
    ("rtx2060", "RTX 2060", 6.0, 336.0, 30, 1.68, 75, 3, 16),
    ("rtx2070", "RTX 2070", 8.0, 448.0, 36, 1.62, 75, 3, 16),
    ("rtx2080ti", "RTX 2080 Ti", 11.0, 616.0, 68, 1.55, 75, 3, 16),
    ("rtx2080ti-22gb", "RTX 2080 Ti 22 GB", 22.0, 616.0, 68, 1.55, 75, 3, 16),
    ("a100-40gb", "A100 40 GB", 40.0, 1555.0, 108, 1.41, 80, 4, 16),
    ("a100-80gb", "A100 80 GB", 80.0, 1935.0, 108, 1.41, 80, 4, 16),
    ("rtx3060", "RTX 3060", 12.0, 360.0, 28, 1.78, 86, 4, 16),
    ("rtx3060ti", "RTX 3060 Ti", 8.0, 448.0, 38, 1.67, 86, 4, 16),
    ("rtx3070", "RTX 3070", 8.0, 448.0, 46, 1.73, 86, 4, 16),
    ("rtx3080", "RTX 3080", 10.0, 760.0, 68, 1.71, 86, 4, 16),
    ("rtx3080ti", "RTX 3080 Ti", 12.0, 912.0, 80, 1.67, 86, 4, 16),
    ("rtx3090", "RTX 3090", 24.0, 936.0, 82, 1.70, 86, 4, 16),
    ("rtx3090ti", "RTX 3090 Ti", 24.0, 1008.0, 84, 1.86, 86, 4, 16),
    ("rtx4060", "RTX 4060", 8.0, 272.0, 24, 2.46, 89, 4, 8),
    ("rtx4060ti", "RTX 4060 Ti", 8.0, 288.0, 34, 2.54, 89, 4, 8),
    ("rtx4060ti-16gb", "RTX 4060 Ti 16 GB", 16.0, 288.0, 34, 2.54, 89, 4, 8),
    ("rtx4070", "RTX 4070", 12.0, 504.0, 46, 2.48, 89, 4, 16),
    ("rtx4070ti", "RTX 4070 Ti", 12.0, 504.0, 60, 2.61, 89, 4, 16),
    ("rtx4070tisuper", "RTX 4070 Ti Super", 16.0, 672.0, 66, 2.61, 89, 4, 16),
    ("rtx4080", "RTX 4080", 16.0, 717.0, 76, 2.51, 89, 4, 16),
    ("rtx4090", "RTX 4090", 24.0, 1008.0, 128, 2.52, 89, 4, 16),
    ("h100", "H100 80 GB", 80.0, 3350.0, 132, 1.98, 90, 5, 16),
    ("rtx5060ti-16gb", "RTX 5060 Ti 16 GB", 16.0, 448.0, 36, 2.57, 120, 5, 8),
    ("rtx5070", "RTX 5070", 12.0, 672.0, 48, 2.51, 120, 5, 16),
    ("rtx5070ti", "RTX 5070 Ti", 16.0, 896.0, 70, 2.45, 120, 5, 16),
    ("rtx5080", "RTX 5080", 16.0, 960.0, 84, 2.62, 120, 5, 16),
    ("rtx5090", "RTX 5090", 32.0, 1792.0, 170, 2.41, 120, 5, 16),
    ("rtxpro6000", "RTX PRO 6000", 96.0, 1792.0, 188, 2.62, 120, 5, 16),
    ("dgx-spark", "DGX Spark", 120.0, 273.0, 48, 2.42, 121, 0, 0),
    ("rx6700xt", "RX 6700 XT", 12.0, 384.0, 20, 2.58, AMD, 4, 16),
    ("rx6800", "RX 6800", 16.0, 512.0, 30, 2.11, AMD, 4, 16),
    ("rx6800xt", "RX 6800 XT", 16.0, 512.0, 36, 2.25, AMD, 4, 16),
    ("rx6900xt", "RX 6900 XT", 16.0, 512.0, 40, 2.25, AMD, 4, 16),
    ("rx7600xt", "RX 7600 XT", 16.0, 288.0, 16, 2.76, AMD, 4, 8),
    ("rx7800xt", "RX 7800 XT", 16.0, 624.0, 30, 2.43, AMD, 4, 16),
    ("rx7900xt", "RX 7900 XT", 20.0, 800.0, 42, 2.40, AMD, 4, 16),
    ("rx7900xtx", "RX 7900 XTX", 24.0, 960.0, 48, 2.50, AMD, 4, 16),
    ("rx9060xt-16gb", "RX 9060 XT 16 GB", 16.0, 320.0, 16, 3.13, AMD, 5, 16),
    ("rx9070", "RX 9070", 16.0, 640.0, 28, 2.52, AMD, 5, 16),
    ("rx9070xt", "RX 9070 XT", 16.0, 640.0, 32, 2.97, AMD, 5, 16),
    ("r9700", "Radeon AI PRO R9700", 32.0, 640.0, 32, 2.92, AMD, 5, 16),
    ("strix-halo", "Radeon 8060S", 120.0, 256.0, 20, 2.90, AMD, 0, 0),
];

/// An idle GPU with the number 0, from `NAME`, `NAME@x4` or `NAME@GB/s`, such as `rtx3060@3.4`.
impl FromStr for Gpu {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.to_lowercase();
        let (key, pcie) = text.split_once('@').map_or((&*text, None), |(key, pcie)| (key, Some(pcie.trim())));
        let plain = |key: &str| key.replace([' ', '-', '_'], "");
        let Some(&(_, name, gib, vram, sm_count, ghz, capability, generation, lanes)) =
            GPUS.iter().find(|row| plain(row.0) == plain(key))
        else {
            let known: Vec<_> = GPUS.iter().map(|row| row.0).collect();
            return Err(format!("there is no GPU {key:?} in the table; it has {}", known.join(", ")));
        };
        let shares_ram = lanes == 0;
        let of_lanes = |wanted: u32| {
            if shares_ram {
                // A copy reads and writes the same memory.
                return VRAM_EFFICIENCY * vram / 2.0;
            }
            // A slot of four lanes or fewer usually hangs off the chipset, at PCIe 3.
            let generation = if wanted <= 4 { 3 } else { generation };
            f64::from(wanted.min(lanes)) * LANE_GB_PER_S[generation - 3]
        };
        let pcie = pcie.map_or(Some(of_lanes(lanes)), |pcie| match pcie.strip_prefix('x') {
            Some(lanes) => lanes.parse().ok().filter(|lanes| [1, 2, 4, 8, 16].contains(lanes)).map(of_lanes),
            None => pcie.parse().ok().filter(|rate| (0.01..=1000.0).contains(rate)),
        });
        let pcie = pcie.ok_or("after @ comes x1, x2, x4, x8, x16, or a PCIe bandwidth in GB/s")?;
        let context_bytes = Gpu::usual_context_bytes(sm_count);
        Ok(Gpu {
            index: 0,
            name: name.to_owned(),
            total_bytes: (gib * crate::GIB) as u64,
            free_bytes: (gib * (1.0 - DRIVER_SHARE) * crate::GIB) as u64 - context_bytes,
            context_bytes,
            pinnable_bytes: None,
            drives_display: false,
            shares_ram,
            rates: GpuRates {
                vram_bytes_per_s: VRAM_EFFICIENCY * vram * 1e9,
                pcie_bytes_per_s: pcie * 1e9,
                sm_count,
                clock_hz: ghz * 1e9,
                capability,
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pcie_is_given_in_lanes_or_as_a_rate() {
        let pcie = |text: &str| text.parse::<Gpu>().map(|gpu| (gpu.rates.pcie_bytes_per_s / 1e8).round());
        let gpus = ["rtx3090", "RTX 3060@x4", "rtx3090@x8", "rtx4060@x16", "v100-32gb@5.5"];
        assert_eq!(gpus.map(pcie), [268.0, 34.0, 134.0, 134.0, 55.0].map(Ok));
        assert!(
            ["rtx3090@x3", "rtx3090@0", "rtx3090@nan", "rtx3090@"].iter().all(|text| pcie(text).is_err())
        );
        assert!(pcie("gtx980").unwrap_err().contains("rtx2080ti-22gb"));
    }
}
