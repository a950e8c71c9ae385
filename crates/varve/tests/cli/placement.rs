//! Where a byte lives never changes the answer. All of this needs a GPU, or the simulator.

use serde_json::Value;
use tempfile::TempDir;
use varve_model::testing::Blueprint;
use varve_quant::Format;

use crate::exactness::blueprints;
use crate::harness::{Backend, Logits, fails, some_tokens};

/// Which of VRAM, PCIe and the CPU served any expert.
fn routes(counters: &Value) -> [bool; 3] {
    ["vram", "pcie", "cpu"].map(|route| counters["experts"][route].as_u64().unwrap() > 0)
}

/// Checks that each variant gives the bits of a GPU that holds everything, by the routes that it names.
fn check_routes(blueprint: &Blueprint, tokens: usize, phase: &[&str], variants: &[(&[&str], [bool; 3])]) {
    let folder = TempDir::new().unwrap();
    let tokens = some_tokens(tokens, 0);
    let model = blueprint.file().write(folder.path());
    let (expected, stats) = Backend::GPU.logits(&model, &tokens, phase);
    assert_eq!(routes(&stats), [true, false, false]);
    for (variant, expected_routes) in variants {
        let what = format!("{:?} with {phase:?} {variant:?}", blueprint.gate_up_formats);
        let (got, stats) =
            Backend::GPU.logits(&model, &tokens, &[phase, variant, &["--threads", "2"]].concat());
        got.assert_equal(&expected, &what);
        assert_eq!(routes(&stats), *expected_routes, "{what}");
    }
}

mod on_gpu {
    use super::*;

    #[test]
    #[ignore = "needs a GPU or tools/cuda-sim/run"]
    fn the_cache_and_the_share_of_pcie_change_no_bit() {
        let variants: [(&[&str], _); 5] = [
            (&["--expert-cache", "0", "--pcie-frac", "0"], [false, false, true]),
            (&["--expert-cache", "0", "--pcie-frac", "1"], [false, true, false]),
            (&["--expert-cache", "9", "--pcie-frac", "0"], [true, false, true]),
            (&["--expert-cache", "9", "--pcie-frac", "0.5"], [true, true, true]),
            (&["--expert-cache", "9", "--pcie-frac", "1"], [true, true, false]),
        ];
        for blueprint in blueprints() {
            for phase in [&[][..], &["--step", "3"]] {
                check_routes(&blueprint, 40, phase, &variants);
            }
        }
    }

    #[test]
    #[ignore = "needs a GPU or tools/cuda-sim/run"]
    fn waiting_on_the_host_changes_no_bit() {
        let shared = ["--wait-on-host", "--expert-cache", "9", "--pcie-frac", "0.5", "--prefetch", "2"];
        let from_the_file = ["--wait-on-host", "--expert-cache", "0", "--resident-budget-gib", "0"];
        let variants = [(&shared[..], [true; 3]), (&from_the_file, [false; 3])];
        check_routes(&Blueprint::qwen4exp(), 24, &["--step", "3"], &variants);
    }

    /// A kernel that waited there would give up after a minute, and fail the step.
    #[test]
    #[ignore = "needs tools/cuda-sim/run"]
    fn the_host_waits_where_the_simulator_s_kernels_do_not_see_its_writes() {
        let folder = TempDir::new().unwrap();
        let tokens = some_tokens(12, 0);
        let model = Blueprint::qwen4exp().file().write(folder.path());
        let (expected, _) = Backend::GPU.logits(&model, &tokens, &["--step", "3"]);
        let mut command = Backend::GPU.logits_command(&model, &tokens, &folder);
        command.args(["--step", "3", "--expert-cache", "3", "--pcie-frac", "0"]);
        let output = command.env("CUDA_SIM_STALE_HOST_MEMORY", "1").output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && log.contains("so the host waits"), "{log}");
        Logits::read(&folder.path().join("out.npy")).assert_equal(&expected, "stale memory");
    }

    /// With no share for PCIe, only a right guess can take an expert across it.
    #[test]
    #[ignore = "needs a GPU or tools/cuda-sim/run"]
    fn experts_that_are_prefetched_change_no_bit() {
        let ahead = |count| ["--expert-cache", "9", "--pcie-frac", "0", "--prefetch", count];
        let one = ahead("1");
        let most = ahead("16");
        for blueprint in blueprints() {
            check_routes(&blueprint, 24, &["--step", "3"], &[(&one, [true; 3]), (&most, [true; 3])]);
        }
        check_routes(&Blueprint::qwen4exp(), 27, &["--step", "9"], &[(&most, [true, false, true])]);
    }

    #[test]
    #[ignore = "needs a GPU or tools/cuda-sim/run"]
    fn experts_of_every_format_round_on_the_gpu_as_on_the_cpu() {
        let formats: Vec<_> = Format::ALL.into_iter().filter(|&format| format != Format::F8E4m3).collect();
        let blueprint = Blueprint {
            hidden: 256,
            expert_width: 256,
            experts: 3,
            experts_used: 2,
            layers: formats.len(),
            gate_up_formats: formats.clone(),
            down_formats: formats,
            ..Blueprint::granitemoe()
        };
        for phase in [&[][..], &["--step", "3"]] {
            check_routes(
                &blueprint,
                4,
                phase,
                &[(&["--expert-cache", "0", "--pcie-frac", "0"], [false, false, true])],
            );
        }
    }

    #[test]
    #[ignore = "needs a GPU or tools/cuda-sim/run"]
    fn experts_with_scales_and_biases_give_the_same_bits_on_every_route() {
        let formats = vec![Format::Nvfp4];
        let plain = Blueprint { layers: 1, affine: true, ..Blueprint::granitemoe() };
        let blueprint = Blueprint { gate_up_formats: formats.clone(), down_formats: formats, ..plain };
        let variants: [(&[&str], _); 2] = [
            (&["--expert-cache", "0", "--pcie-frac", "0"], [false, false, true]),
            (&["--expert-cache", "0", "--pcie-frac", "1"], [false, true, false]),
        ];
        // The prompt gives some experts enough uses for a large tile, and others a small one.
        check_routes(&blueprint, 90, &[], &variants);
        check_routes(&blueprint, 6, &["--step", "3"], &variants);
    }

    #[test]
    #[ignore = "needs a GPU or tools/cuda-sim/run"]
    fn a_long_chunk_streams_experts_ahead_of_its_layers() {
        let blueprint = Blueprint { context_length: 2048, layers: 2, ..Blueprint::qwen4exp() };
        check_routes(
            &blueprint,
            1100,
            &["--last", "4", "--prefill", "1100"],
            &[(&["--expert-cache", "3"], [true, true, false])],
        );
    }

    #[test]
    #[ignore = "needs a GPU or tools/cuda-sim/run"]
    fn two_stages_give_the_bits_of_one() {
        let folder = TempDir::new().unwrap();
        let tokens = some_tokens(40, 0);
        let model = Blueprint::qwen4exp().file().write(folder.path());
        for phase in [["--prefill", "16"], ["--step", "3"]] {
            let (expected, _) = Backend::GPU.logits(&model, &tokens, &phase);
            let split = ["--layer-split", "1", "--expert-cache", "3", "--pcie-frac", "0.5", "--threads", "2"];
            let (got, stats) = Backend { gpu: "0,0" }.logits(&model, &tokens, &[&phase[..], &split].concat());
            got.assert_equal(&expected, "a split");
            assert_eq!([routes(&stats["stages"][0]), routes(&stats["stages"][1])], [[true; 3]; 2]);
        }
    }

    #[test]
    #[ignore = "needs a GPU or tools/cuda-sim/run"]
    fn options_that_cannot_be_honoured_are_refused() {
        let folder = TempDir::new().unwrap();
        let model = Blueprint::qwen4exp().file().write(folder.path());
        let refused = |gpu, arguments: &[&str], cause| {
            fails(Backend { gpu }.logits_command(&model, &[1, 2], &folder).args(arguments), 1, cause);
        };
        refused("0", &["--vram-limit-mib", "10"], "MiB are available");
        refused("99", &[], "there is no GPU 99");
        refused("0", &["--layer-split", "2"], "it makes 2 stages");
        refused("0,0", &["--layer-split", "4"], "rising layer numbers from 1 to 3");
    }
}
