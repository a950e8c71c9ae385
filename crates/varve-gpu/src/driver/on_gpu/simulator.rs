//! The mistakes that the simulator must expose. A real GPU would hang or hide them, so it skips these.

use std::process::Command;

use super::*;

fn simulated_rig() -> Option<Rig> {
    Some(Rig::new(STREAMS_CU)).filter(|rig| rig.context.info().name == "Simulated GPU")
}

/// A fault aborts the process, so the calling test runs again in a child, which launches the kernel.
fn expect_fault(kernel: &str, cause: &str) {
    const CHILD: &str = "VARVE_TEST_CHILD";
    let Some(rig) = simulated_rig() else { return };
    if std::env::var_os(CHILD).is_some() {
        let words = rig.upload(&[0; 64]);
        rig.launch(kernel, blocks(1, 32), &affine(words.address(), words.address(), 0, 64)).unwrap();
        return rig.stream.synchronize().unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--ignored", "--exact", std::thread::current().name().unwrap()]);
    let output = child.env(CHILD, "1").current_dir(&folder).output().unwrap();
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success());
    assert!(
        report.contains(&format!("kernel {kernel}, block (0, 0, 0)")) && report.contains(cause),
        "{report}"
    );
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
