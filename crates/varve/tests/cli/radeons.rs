//! AMD's GPUs, with the simulator as the HIP runtime.

use std::env;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;
use varve_model::testing::Blueprint;

use crate::harness::{Backend, Logits, fails, some_tokens, succeeds};
use crate::oracle::{cases, check_case_in};

const GFX: &str = "CUDA_SIM_GFX";

/// A home of its own, and a small model.
struct Pc {
    home: TempDir,
    model: PathBuf,
    /// For each GPU its instruction set, or nothing for one of NVIDIA's.
    gpus: &'static str,
}

impl Pc {
    fn new(gpus: &'static str) -> Self {
        let home = TempDir::new().unwrap();
        let model = Blueprint { layers: 2, ..Blueprint::granitemoe() }.file().write(home.path());
        Pc { home, model, gpus }
    }

    fn varve(&self, verb: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_varve"));
        command.env("VARVE_HOME", self.home.path()).env(GFX, self.gpus).env("CUDA_SIM_GPUS", "2").arg(verb);
        command
    }

    fn plan(&self, gpu: &str) -> Command {
        let mut command = self.varve("plan");
        command.arg(&self.model).args(["--gpu", gpu]);
        command
    }
}

/// Each start also passes the self-test, in which experts must give the CPU's bits.
fn check_oracles(gfx: &str, suffix: &str) {
    for case in cases().iter().filter(|case| case.to_string_lossy().ends_with(suffix)) {
        check_case_in(&[(GFX, gfx)], case, &[]);
        check_case_in(&[(GFX, gfx)], case, &["--step", "7"]);
    }
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn every_oracle_passes_on_rdna_2_in_the_simulator() {
    check_oracles("gfx1030", "");
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn the_quantized_oracles_pass_on_rdna_3_in_the_simulator() {
    check_oracles("gfx1100", "-quants");
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn the_quantized_oracles_pass_on_rdna_4_in_the_simulator() {
    check_oracles("gfx1201", "-quants");
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn a_wmma_with_another_layout_in_the_simulator_fails_the_self_test() {
    let pc = Pc::new("gfx1201");
    let mut run = pc.varve("run");
    run.arg(&pc.model).args(["Hi", "--gpu", "0"]).env("CUDA_SIM_WRONG", "wmma");
    fails(&mut run, 1, "GPU 0 is not used, because its self-test finds wrong results");
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn two_radeons_pass_the_self_test_in_the_simulator_and_give_the_bits_of_one() {
    let pc = Pc::new("gfx1201");
    let logits = |gpu, arguments: &str| {
        let mut command = Backend { gpu }.logits_command(&pc.model, &some_tokens(9, 0), &pc.home);
        command.env(GFX, pc.gpus).env("CUDA_SIM_GPUS", "2").env("CUDA_SIM_WINDOWS", "1");
        succeeds(command.args(["--step", "3"]).args(arguments.split_whitespace()));
        Logits::read(&pc.home.path().join("out.npy"))
    };
    logits("0,1", "--layer-split 1 --expert-cache 3 --pcie-frac 0.5")
        .assert_equal(&logits("0", ""), "a split");
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn a_mix_of_vendors_in_the_simulator_is_refused_and_nvidia_s_gpu_comes_first() {
    // The Radeon is first on the bus.
    let pc = Pc::new("gfx1100,,");
    fails(
        &mut pc.plan("0,1"),
        1,
        "GPU 0 (Simulated GPU) and GPU 1 (Simulated Radeon) are of different vendors",
    );
    for selection in ["auto", "all"] {
        assert!(!succeeds(&mut pc.plan(selection)).contains("Radeon"));
    }
    assert!(succeeds(&mut pc.plan("1")).contains("GPU 1 (Simulated Radeon) are uncalibrated"));
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn a_gpu_with_waves_of_64_in_the_simulator_is_refused_by_name() {
    let pc = Pc::new("gfx906:sramecc+:xnack-,gfx1030");
    fails(&mut pc.plan("0"), 1, "GPU 0 (Simulated Radeon) cannot be used: gfx906 runs only waves of 64");
    assert!(succeeds(&mut pc.plan("auto")).contains("GPU 1, Simulated Radeon"));
    let report = succeeds(&mut pc.varve("doctor"));
    for fact in
        ["HIP 6.3", "is left out: gfx906", "Simulated Radeon, gfx1030", "for gfx1030 compiles a kernel"]
    {
        assert!(report.contains(fact), "{fact}: {report}");
    }
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn an_integrated_gpu_in_the_simulator_shares_the_ram() {
    let shares_ram = |plan: &mut Command| succeeds(plan).contains("takes its VRAM from the RAM");
    assert!(shares_ram(&mut Pc::new("gfx1151").plan("0")));
    assert!(!shares_ram(&mut Pc::new("gfx1100").plan("0")));
    assert!(shares_ram(Pc::new("").plan("0").env("CUDA_SIM_INTEGRATED", "1")));
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn a_radeon_without_hiprtc_in_the_simulator_is_left_out_with_advice() {
    let pc = Pc::new("gfx1100");
    let runtime = "libamdhip64.so.7";
    let simulator = PathBuf::from(env::var_os("CUDA_SIM_BUILD").unwrap());
    symlink(simulator.join(runtime), pc.home.path().join(runtime)).unwrap();
    let run = |gpu| {
        let mut command = pc.varve("run");
        command.env("LD_LIBRARY_PATH", pc.home.path()).arg(&pc.model).args([
            "Hi",
            "--max-tokens",
            "1",
            "--gpu",
            gpu,
        ]);
        command
    };
    let output = run("auto").output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && log.contains("is left out: no hiprtc library"), "{log}");
    fails(&mut run("0"), 1, "(found no hiprtc): install ROCm");
}
