//! Starts on PCs whose driver or NVRTC is a stub, broken, or of another age than the GPU.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use tempfile::TempDir;
use varve_model::testing::Blueprint;

use crate::harness::{fails, succeeds};

/// It knows the simulated GPU, and refuses every source with a status that no NVRTC has yet.
const BROKEN_NVRTC: &str = "
    int nvrtcVersion(int* major, int* minor) { *major = 13, *minor = 0; return 0; }
    int nvrtcGetNumSupportedArchs(int* count) { *count = 1; return 0; }
    int nvrtcGetSupportedArchs(int* list) { *list = 86; return 0; }
    int nvrtcCreateProgram(void) { return 0; }
    int nvrtcCompileProgram(void) { return 4242; }
    int nvrtcDestroyProgram(void) { return 0; }
";

/// A home folder with a small model, and a folder that comes first on the loader's path.
struct Pc {
    home: TempDir,
    libraries: TempDir,
    model: PathBuf,
}

impl Pc {
    fn new() -> Self {
        let home = TempDir::new().unwrap();
        let model = Blueprint { layers: 2, ..Blueprint::granitemoe() }.file().write(home.path());
        Pc { home, libraries: TempDir::new().unwrap(), model }
    }

    fn install(&self, name: &str, soname: &str, source: &str) {
        fs::write(self.libraries.path().join("mock.c"), source).unwrap();
        let mut cc = Command::new("cc");
        cc.current_dir(&self.libraries).args(["-shared", "-fPIC", "mock.c", "-o", name]);
        succeeds(cc.arg(format!("-Wl,-soname,{soname}")));
    }

    /// Installs a driver that answers every call with `status`, and knows no name for it.
    fn install_driver(&self, name: &str, status: u32) {
        let source = format!(
            "int cuInit(unsigned flags) {{ return {status}; }}
             int cuDriverGetVersion(int* version) {{ *version = 13000; return 0; }}
             int cuGetErrorString(int status, const char** text) {{ *text = 0; return 1; }}"
        );
        self.install(name, "libcuda.so.1", &source);
    }

    fn varve(&self, verb: &str) -> Command {
        let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let folders = [self.libraries.path().to_owned()].into_iter().chain(env::split_paths(&inherited));
        let mut command = Command::new(env!("CARGO_BIN_EXE_varve"));
        command.env("VARVE_HOME", self.home.path()).env("LD_LIBRARY_PATH", env::join_paths(folders).unwrap());
        command.arg(verb);
        command
    }

    fn run(&self) -> Command {
        let mut command = self.varve("run");
        command.arg(&self.model).args("Hi --max-tokens 2 --temperature 0 --max-context 64".split(' '));
        command
    }
}

fn log_of_success(command: &mut Command) -> String {
    let Output { status, stderr, .. } = command.output().unwrap();
    let log = String::from_utf8_lossy(&stderr).into_owned();
    assert!(status.success(), "{log}");
    log
}

#[test]
fn a_driver_status_of_any_value_is_reported() {
    let pc = Pc::new();
    for status in [36, 917, 123_456] {
        pc.install_driver("libcuda.so.1", status);
        fails(&mut pc.run(), 1, &format!("cuInit failed: unknown error (status {status})"));
    }
    succeeds(pc.run().args(["--gpu", "none"]));
}

#[test]
fn a_toolkit_stub_does_not_hide_the_driver() {
    let pc = Pc::new();
    pc.install_driver("libcuda.so", 34);
    pc.install_driver("libcuda.so.1", 803);
    fails(&mut pc.run(), 1, "status 803");
}

#[test]
fn an_unusable_driver_never_leads_silently_to_the_cpu() {
    let pc = Pc::new();
    pc.install_driver("libcuda.so.1", 34);
    fails(&mut pc.run(), 1, "stub library");

    pc.install("libcuda.so.1", "libcuda.so.1", "int unrelated;");
    fails(&mut pc.run(), 1, "it has no cuInit");

    fs::write(pc.libraries.path().join("libcuda.so.1"), "").unwrap();
    fails(&mut pc.run(), 1, "the NVIDIA driver cannot be used");

    // This is also what CUDA_VISIBLE_DEVICES="" gives, so it is no error.
    pc.install_driver("libcuda.so.1", 100);
    assert!(log_of_success(&mut pc.run()).contains("finds no GPU, so the model runs on the CPU"));
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn an_nvrtc_that_fails_gives_way_to_the_next_on_every_gpu_in_the_simulator() {
    let pc = Pc::new();
    pc.install("libnvrtc.so.13", "libnvrtc.so.13", BROKEN_NVRTC);
    let doctor = pc.varve("doctor").output().unwrap();
    let report = String::from_utf8_lossy(&doctor.stdout);
    assert!(report.contains("FAULT   nvrtc") && report.contains("status 4242"), "{report}");

    // The working library has the same name as the broken one, and is not on the loader's path.
    let fetched = pc.home.path().join("nvrtc");
    fs::create_dir(&fetched).unwrap();
    let simulator = env::var_os("CUDA_SIM_BUILD").unwrap();
    symlink(Path::new(&simulator).join("libnvrtc.so.13"), fetched.join("libnvrtc.so.13")).unwrap();
    log_of_success(pc.run().args(["--gpu", "0,1", "--layer-split", "1", "--no-self-test"]));
    assert!(succeeds(&mut pc.varve("doctor")).contains(fetched.to_str().unwrap()));
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn a_gpu_that_no_nvrtc_knows_runs_ptx_in_the_simulator() {
    let pc = Pc::new();
    let log =
        log_of_success(pc.run().args(["--gpu", "0", "--no-self-test"]).env("CUDA_SIM_CAPABILITY", "88"));
    assert!(log.contains("for compute_86"), "{log}");
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn a_wrong_instruction_in_the_simulator_makes_the_self_test_name_the_kernel_and_refuse_the_gpu() {
    let pc = Pc::new();
    let reports = || -> Vec<String> {
        let files = fs::read_dir(pc.home.path().join("kernels")).unwrap().map(|file| file.unwrap().path());
        files
            .filter(|path| path.extension().is_some())
            .map(|path| fs::read_to_string(path).unwrap())
            .collect()
    };
    let wrong = ("CUDA_SIM_WRONG", "load_matrices_transposed");
    fails(
        pc.run().args(["--gpu", "0"]).envs([wrong]),
        1,
        "dense attention in long prefill (kernels: attend_tiled",
    );
    let [report] = &reports()[..] else { panic!("{:?}", reports()) };
    assert!(report.contains("result: FAILED") && report.contains("GPU: Simulated GPU"), "{report}");
    assert!(report.contains("ok    DeltaNet in decode"), "{report}");

    // A failure is not remembered, and a pass is, until the compiler's target changes.
    let has_tested = |command: &mut Command| log_of_success(command).contains("has passed its self-test");
    assert!(has_tested(pc.run().args(["--gpu", "0"])));
    assert!(!has_tested(pc.run().args(["--gpu", "0"])));
    fails(
        pc.run().args(["--gpu", "0", "--kernel-generation", "80"]).env("CUDA_SIM_WRONG", "mma_s8"),
        1,
        "the head in decode of 10 rows",
    );
    assert_eq!(reports().len(), 2);
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn a_gpu_that_faults_in_the_simulator_fails_its_self_test_with_a_report() {
    let pc = Pc::new();
    // The first start measures the GPU, so that the next one goes straight to the self-test.
    succeeds(pc.varve("plan").arg(&pc.model));
    let fault = format!("loss:20:{}", pc.home.path().join("tally").display());
    fails(
        pc.run().args(["--gpu", "0"]).env("FAULT_POINT", fault),
        1,
        "wrong results for two whole layers (cu",
    );
    let report = fs::read_dir(pc.home.path().join("kernels")).unwrap().flatten();
    assert_eq!(report.filter(|file| file.file_name().to_string_lossy().starts_with("self-test")).count(), 1);
}
