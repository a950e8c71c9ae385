//! The mistakes that the simulator must expose. A real GPU would hang or hide them, so it skips these.

use std::process::{Command, Output};
use std::sync::atomic::{AtomicU32, Ordering};

use super::*;

/// Set in the process of [`run_again_in_a_child`].
const CHILD: &str = "VARVE_TEST_CHILD";

fn simulated_rig() -> Option<Rig> {
    Some(Rig::new(STREAMS_CU)).filter(|rig| rig.context.info().name == "Simulated GPU")
}

/// Runs the calling test in a process of its own.
fn run_again_in_a_child(settings: &[(&str, &str)]) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--ignored", "--exact", std::thread::current().name().unwrap()]);
    child.env(CHILD, "1").envs(settings.iter().copied()).current_dir(&folder).output().unwrap()
}

/// A fault aborts the process, so the calling test runs again in a child, which launches the kernel.
fn expect_fault(kernel: &str, cause: &str) {
    let Some(rig) = simulated_rig() else { return };
    if std::env::var_os(CHILD).is_some() {
        let words = rig.upload(&[0; 64]);
        rig.launch(kernel, blocks(1, 32), &affine(words.address(), words.address(), 0, 64)).unwrap();
        return rig.stream.synchronize().unwrap();
    }
    let output = run_again_in_a_child(&[]);
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success());
    assert!(
        report.contains(&format!("kernel {kernel}, block (0, 0, 0)")) && report.contains(cause),
        "{report}"
    );
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn the_intrinsics_match_on_rdna_2_3_and_4() {
    for gfx in simulated_rig().iter().flat_map(|_| ["gfx1030", "gfx1100", "gfx1201"]) {
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output =
            child.args(["--ignored", "on_gpu::intrinsics::"]).env("CUDA_SIM_GFX", gfx).output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && report.contains("int8_products_match ... ok"), "{gfx}: {report}");
    }
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn a_deadlock_is_reported() {
    expect_fault("deadlock", "1 threads wait at a barrier and 31 for lanes");
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn a_misaligned_load_is_reported() {
    expect_fault("misaligned", "is not a multiple of 16");
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn a_store_past_an_allocation_is_reported() {
    expect_fault("overrun", "Segmentation fault");
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn unwritten_memory_is_poison() {
    let Some(rig) = simulated_rig() else { return };
    let zeros = rig.upload(&[0; 4]);
    let fresh = Buffer::new(&rig.context, 16).unwrap();
    let launch = Launch { shared_bytes: 16, ..blocks(1, 1) };
    rig.launch("unwritten", launch, &affine(zeros.address(), fresh.address(), 1, 0)).unwrap();
    assert_eq!(rig.download(&fresh), [0, !0, !0, !0]);
    rig.launch("unwritten", launch, &affine(zeros.address(), fresh.address(), 0, 0)).unwrap();
    assert_eq!(rig.download(&fresh), [!0; 4]);
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn wrong_sizes_are_refused() {
    let Some(rig) = simulated_rig() else { return };
    let words = rig.upload(&[0; 4]);
    assert!(rig.launch("affine", blocks(1, 1), &[words.address(); 2]).is_err());
    assert!(rig.stream.fill(words.address(), 0, 5).is_err());
    assert!(rig.stream.upload(words.address() + 4, &[0; 16]).is_err());
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn branches_that_race_give_different_replays() {
    let Some(rig) = simulated_rig() else { return };
    let side = Stream::new(&rig.context).unwrap();
    let event = Event::new(&rig.context).unwrap();
    let word = rig.upload(&[0]);
    let graph = rig.stream.capture(|| {
        rig.stream.record(&event)?;
        side.wait(&event)?;
        side.fill(word.address(), 1, 1)?;
        rig.stream.fill(word.address(), 2, 1)?;
        side.record(&event)?;
        rig.stream.wait(&event)
    });
    let graph = graph.unwrap();
    let replay = || graph.launch(&rig.stream).map(|()| rig.download(&word)[0]).unwrap();
    assert_eq!([replay(), replay()], [2, 1]);
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn as_under_windows_launches_wait_for_a_flush_and_a_long_wait_loses_the_gpu() {
    let Some(rig) = simulated_rig() else { return };
    if std::env::var_os(CHILD).is_none() {
        let output = run_again_in_a_child(&[("CUDA_SIM_WINDOWS", "1")]);
        return assert!(output.status.success(), "{output:?}");
    }
    let mailbox = HostBuffer::new(&rig.context, 8).unwrap();
    // SAFETY: the buffer is aligned, has two words, and the GPU accesses them atomically.
    let [_, question] = unsafe { &*mailbox.as_ptr().cast::<[AtomicU32; 2]>() };
    let args = affine(mailbox.address(), mailbox.address() + 4, 60_000, 100);
    rig.launch("ask_host", blocks(1, 32), &args).unwrap();
    // Another stream's work comes and goes meanwhile.
    let word = Buffer::new(&rig.context, 4).unwrap();
    Stream::new(&rig.context).unwrap().upload(word.address(), &[0; 4]).unwrap();
    assert_eq!(question.load(Ordering::Acquire), 0);
    rig.stream.flush().unwrap();
    while question.load(Ordering::Acquire) == 0 {
        std::thread::yield_now();
    }
    let error = rig.stream.synchronize().unwrap_err();
    assert!(error.is_permanent() && error.to_string().contains("LAUNCH_TIMEOUT"), "{error}");
}
