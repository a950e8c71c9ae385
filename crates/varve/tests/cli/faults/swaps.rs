//! Faults in a server that has room for one of its two models, with either vendor's driver.

use std::fs;

use tempfile::TempDir;
use varve_model::testing::Blueprint;

use super::{Kind, answer_through, request};
use crate::harness::Backend;

on_every_backend!(a_swap_survives_failed_reads_mappings_and_threads);

const NVIDIA: &str = "";
const RADEON: &str = "gfx1201";

/// The first model is asked, swapped out for the second, and asked again, when it takes its conversation back.
fn swap_through(backend: Backend, gfx: &str, kind: Kind, samples: u64) {
    // Other tests compile the same kernels.
    let first = Blueprint { layers: 2, ..Blueprint::granitemoe() };
    let second =
        if gfx == RADEON { Blueprint { seed: 2, ..first.clone() } } else { Blueprint::inkling2_loop() };
    let folder = TempDir::new().unwrap();
    let mut settings = "models-max = 1\nmax-context = 64\nbatch = 1\n".to_owned();
    for (name, blueprint) in [("silt", first), ("clay", second)] {
        fs::write(folder.path().join(format!("{name}.gguf")), blueprint.file().to_bytes()).unwrap();
        settings += &format!("[models.'{name}.gguf']\n");
        if backend.gpu != "none" {
            settings += "expert-cache = 3\npcie-frac = 0.5\nresident-budget-gib = 0.0001\n";
        }
    }
    fs::write(folder.path().join("settings.toml"), settings).unwrap();
    let command = || {
        let mut command = backend.command("serve", "--config=settings.toml".as_ref());
        command.current_dir(&folder);
        if gfx == RADEON {
            command.env("CUDA_SIM_GFX", gfx).args(["--wait-on-host", "--no-self-test"]);
        }
        command
    };
    let requests = ["silt", "clay", "silt"].map(|model| {
        let mut request = request("Hi".into());
        request["model"] = model.into();
        request
    });
    answer_through(command, &requests, kind, samples);
}

fn a_swap_survives_failed_reads_mappings_and_threads(backend: Backend) {
    for kind in [("read", "os error 5"), ("map", "os error 12"), ("thread", "os error 11")] {
        swap_through(backend, NVIDIA, kind, 2);
    }
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn a_swap_survives_failed_allocations_and_a_lost_gpu_in_the_simulator() {
    swap_through(Backend::GPU, NVIDIA, ("allocation", "out of memory"), 2);
    swap_through(Backend::GPU, NVIDIA, ("loss", "LAUNCH_FAILED"), 3);
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn a_swap_survives_failed_allocations_and_a_lost_radeon_in_the_simulator() {
    swap_through(Backend::GPU, RADEON, ("allocation", "out of memory"), 2);
    swap_through(Backend::GPU, RADEON, ("loss", "LAUNCH_FAILED"), 3);
}
