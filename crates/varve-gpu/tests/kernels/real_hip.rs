//! Every kernel compiles with AMD's own compiler, and fits the GPU. `tools/check-hip` runs these.

use varve_device::KvFormat;
use varve_gpu::driver::{CompilerChain, Target};
use varve_model::testing::Blueprint;

use crate::real_nvrtc::{compile_with, flash_next, flash_next_s_experts, gpt_oss, granite, inkling};
use crate::resources::{self, Limits};
use crate::rig::{experts_in, weight_formats};

/// RDNA 2 to 4 have the same.
const RDNA: Limits = Limits { registers: 256, spill_bytes: 1024, shared_bytes: 64 << 10 };

fn check(gfx: &str, blueprints: &[Blueprint], rows: usize) {
    // Models share most of their kernels.
    let cache = tempfile::tempdir().unwrap();
    let compilers = CompilerChain::new(Target::CodeObject(gfx.parse().unwrap()), Some(cache.path()));
    let compiler =
        compilers.try_each(|compiler| Ok(compiler.clone())).unwrap_or_else(|error| panic!("{error}"));
    resources::check(&compiler, &compile_with(&compiler, blueprints, rows, KvFormat::K8V4), RDNA);
}

#[test]
#[ignore = "needs ROCm, which tools/check-hip installs"]
fn the_kernels_fit_gfx1030() {
    check("gfx1030", &[flash_next(), flash_next_s_experts(), granite()], 9);
}

#[test]
#[ignore = "needs ROCm, which tools/check-hip installs"]
fn the_kernels_fit_gfx1100() {
    check("gfx1100", &[flash_next(), flash_next_s_experts(), granite()], 9);
}

#[test]
#[ignore = "needs ROCm, which tools/check-hip installs"]
fn the_kernels_fit_gfx1151() {
    check("gfx1151", &[flash_next(), flash_next_s_experts(), granite(), gpt_oss(), inkling()], 9);
}

#[test]
#[ignore = "needs ROCm, which tools/check-hip installs"]
fn the_kernels_fit_gfx1201() {
    check("gfx1201", &[flash_next(), flash_next_s_experts(), granite()], 9);
}

/// This takes too long for CI.
mod extended {
    use super::*;

    #[test]
    #[ignore = "needs ROCm, which tools/check-hip installs"]
    fn every_format_fits() {
        let with_dense = |format| Blueprint { dense_format: format, ..experts_in(format) };
        check("gfx1030", &weight_formats().map(with_dense).collect::<Vec<_>>(), 1);
    }
}
