//! Plans for Radeons, for Pascal, and for GPUs whose memory is the RAM.

use serde_json::Value;

use super::{command, has_note, planned};
use crate::harness::fails;

#[test]
fn speeds_are_called_uncalibrated_for_gpus_that_varve_was_not_measured_on() {
    let is_flagged = |gpu| {
        has_note(&planned("iq2_xs --assume-cores 8 --assume-ram-gib 60 --assume-gpu", gpu), "uncalibrated")
    };
    assert_eq!(["rx7900xtx", "rx9070xt", "p40", "rtx3090"].map(is_flagged), [true, true, true, false]);
    fails(&mut command("iq2_xs", "--assume-gpu rtx3090,rx7900xtx"), 1, "are of different vendors");
}

#[test]
fn a_gpu_that_shares_the_ram_keeps_one_copy_of_each_expert_within_it() {
    let plan = |more: &str| planned("iq2_xs --assume-cores 16 --max-context 8192 --assume-gpu", more);
    let gib = |plan: &Value| {
        let vram = plan["stages"][0]["vram_mib"].as_f64().unwrap() / 1024.0;
        [vram, plan["resident_gib"].as_f64().unwrap(), plan["file_gib"].as_f64().unwrap()]
    };
    let [whole, in_ram, in_file] = gib(&plan("strix-halo --assume-ram-gib 120"));
    assert_eq!([in_ram, in_file], [0.0, 0.0]);

    // The driver lets the GPU have only a part of the RAM. A GPU with VRAM of its own would keep every expert in RAM too.
    let [vram, in_ram, in_file] = gib(&plan("dgx-spark --assume-ram-gib 120 --vram-limit-mib 24576"));
    let [_, every_expert, _] = gib(&plan("rtx3090 --assume-ram-gib 120"));
    assert!(
        in_file == 0.0 && in_ram < every_expert - 10.0 && vram + in_ram < 1.1 * whole,
        "{vram} and {in_ram}"
    );

    let [vram, in_ram, in_file] = gib(&plan("strix-halo --assume-ram-gib 30"));
    assert!(in_file > 0.0 && in_ram > 0.0 && (24.0..26.5).contains(&(vram + in_ram)), "{vram} and {in_ram}");
}
