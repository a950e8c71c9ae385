//! Every kernel compiles for every generation of GPUs. The simulator's compiler cannot show that.

use std::env;
use std::path::Path;

use varve_device::{KvFormat, StageShape, StageSpec};
use varve_gpu::CompiledFile;
use varve_gpu::driver::{self, Capability, Compiler, CompilerChain, Target};
use varve_model::testing::Blueprint;
use varve_quant::Format;

use crate::resources::{self, Limits};
use crate::rig::{experts_in, weight_formats};

/// Flash-Next's shapes, but two layers, narrow experts and a small vocabulary.
pub fn flash_next() -> Blueprint {
    Blueprint {
        hidden: 2560,
        layers: 2,
        heads: 24,
        kv_heads: 2,
        head_size: 256,
        rope_dimensions: 64,
        experts: 512,
        experts_used: 10,
        expert_width: 64,
        shared_width: 640,
        low_rank: 320,
        key_heads: 16,
        value_heads: 48,
        state_size: 128,
        indexer_heads: 4,
        indexer_size: 128,
        indexer_budget: 2048,
        heads_per_ngram: 8,
        ngram_row: 160,
        draft_head: true,
        images: true,
        gate_up_formats: vec![Format::Iq2S],
        ..Blueprint::qwen4exp()
    }
}

/// Flash-Next with few experts of their full width, for which wide steps have another down projection.
pub fn flash_next_s_experts() -> Blueprint {
    Blueprint { experts: 10, expert_width: 640, ..flash_next() }
}

/// Granite's shapes, with one layer.
pub fn granite() -> Blueprint {
    Blueprint {
        hidden: 1024,
        layers: 1,
        heads: 16,
        kv_heads: 8,
        head_size: 64,
        rope_dimensions: 64,
        experts: 32,
        experts_used: 8,
        expert_width: 512,
        mixing_format: Format::F32,
        gate_up_formats: vec![Format::Q8_0],
        down_formats: vec![Format::Q8_0],
        ..Blueprint::granitemoe()
    }
}

/// The shapes of gpt-oss-20b, with one layer of each kind, few experts and a small vocabulary.
pub fn gpt_oss() -> Blueprint {
    let attention =
        Blueprint { heads: 64, kv_heads: 8, head_size: 64, rope_dimensions: 64, ..Blueprint::gpt_oss() };
    Blueprint { hidden: 2880, layers: 2, experts: 4, experts_used: 4, expert_width: 2880, ..attention }
}

/// The shapes of Inkling-2-Mini, with one layer of each kind, few experts and a small vocabulary.
pub fn inkling() -> Blueprint {
    let attention = Blueprint { heads: 24, kv_heads: 8, head_size: 128, ..Blueprint::inkling2_loop() };
    Blueprint {
        hidden: 2304,
        layers: 2,
        experts: 8,
        experts_used: 8,
        expert_width: 1152,
        low_rank: 64,
        ..attention
    }
}

/// The releases that `tools/check-nvrtc` installs.
const NEWEST_13: (u32, u32) = (13, 0);
const NEWEST_12: (u32, u32) = (12, 9);
const OLDEST: (u32, u32) = (12, 0);

/// Exactly this release, so that no other library can make up for its failure.
fn compiler(version: (u32, u32), capability: u32, cache: Option<&Path>) -> Compiler {
    let folders =
        env::var_os("VARVE_TEST_NVRTC").expect("VARVE_TEST_NVRTC lists the folders of the NVRTC releases");
    env::split_paths(&folders).for_each(driver::add_nvrtc_folder);
    let found = CompilerChain::new(Target::Cubin(Capability(capability)), cache).try_each(|compiler| {
        if compiler.version() == version {
            Ok(compiler.clone())
        } else {
            Err(driver::Error::Compile { name: "the test".into(), log: format!("it needs {version:?}") })
        }
    });
    found.unwrap_or_else(|error| panic!("{error}"))
}

fn compile(version: (u32, u32), blueprints: &[Blueprint], capabilities: &[u32], rows: usize, kv: KvFormat) {
    // Models share most of their kernels.
    let cache = tempfile::tempdir().unwrap();
    for &capability in capabilities {
        let files = compile_with(&compiler(version, capability, Some(cache.path())), blueprints, rows, kv);
        let are_cubins = files.iter().all(|file| resources::is_cubin(&file.binary));
        assert!(are_cubins, "these are no cubins: run this test outside the simulator");
    }
}

/// Each power of two up to `rows` has kernels of its own. A model with sparse attention streams its KV, in the format
/// `kv`.
pub fn compile_with(
    compiler: &Compiler,
    blueprints: &[Blueprint],
    rows: usize,
    kv: KvFormat,
) -> Vec<CompiledFile> {
    let mut files = Vec::new();
    for blueprint in blueprints {
        let mut model = blueprint.model();
        if model.program.layers.iter().any(|layer| layer.attention().is_some_and(|own| own.indexer.is_some()))
        {
            model.set_kv_format(kv).unwrap();
        }
        let program = &model.program;
        let layers = 0..program.layers.len();
        let spec = StageSpec {
            layers,
            sequences: 1,
            max_context: 8192,
            pages: 256,
            prefill_rows: 512,
            window: rows,
        };
        let stage = StageShape { program, spec: &spec, resident_cells: Some(4096) };
        let compiled = varve_gpu::compile_kernels(compiler, stage);
        files.extend(compiled.unwrap_or_else(|error| panic!("{compiler}: {error}")));
    }
    assert!(!files.is_empty());
    files
}

#[test]
#[ignore = "needs NVRTC, which tools/check-nvrtc installs"]
fn both_architectures_compile_for_any_number_of_rows() {
    compile(NEWEST_13, &[flash_next(), granite()], &[86], 9, KvFormat::K8V4);
}

/// Generations differ only in `intrinsics.cuh`, which the kernels for one row use as the others do.
#[test]
#[ignore = "needs NVRTC, which tools/check-nvrtc installs"]
fn flash_next_compiles_for_turing_and_blackwell() {
    compile(NEWEST_13, &[flash_next()], &[75, 120], 1, KvFormat::K8V4);
}

#[test]
#[ignore = "needs NVRTC, which tools/check-nvrtc installs"]
fn flash_next_compiles_for_volta() {
    compile(NEWEST_12, &[flash_next()], &[70], 1, KvFormat::Q4_0);
}

#[test]
#[ignore = "needs NVRTC, which tools/check-nvrtc installs"]
fn the_kernels_fit_pascal() {
    for (capability, other) in [(60, inkling()), (61, gpt_oss())] {
        let cache = tempfile::tempdir().unwrap();
        let compiler = compiler(NEWEST_12, capability, Some(cache.path()));
        let blueprints = [flash_next(), flash_next_s_experts(), granite(), other];
        let files = compile_with(&compiler, &blueprints, 9, KvFormat::Q4_0);
        resources::check(
            &compiler,
            &files,
            Limits { registers: 255, spill_bytes: 1024, shared_bytes: 48 << 10 },
        );
    }
}

/// Ubuntu 24.04 ships this release. sm_90 takes the most recent instructions that it knows.
#[test]
#[ignore = "needs NVRTC, which tools/check-nvrtc installs"]
fn the_oldest_nvrtc_compiles_both_architectures_and_float_experts() {
    compile(OLDEST, &[flash_next(), granite(), experts_in(Format::F16)], &[90], 9, KvFormat::K8V4);
}

#[test]
#[ignore = "needs NVRTC, which tools/check-nvrtc installs"]
fn a_gpu_that_is_newer_than_the_nvrtc_gets_ptx_for_its_newest_target() {
    let compiler = compiler(OLDEST, 120, None);
    assert_eq!(compiler.target(), Target::Ptx(Capability(90)));
    varve_gpu::check_compiler(&compiler, None).unwrap();
}

#[test]
#[ignore = "needs NVRTC, which tools/check-nvrtc installs"]
fn the_variations_of_other_families_compile_with_the_oldest_nvrtc() {
    compile(OLDEST, &[gpt_oss(), inkling()], &[86], 2, KvFormat::Fp16);
}

/// These take too long for CI.
mod extended {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC, which tools/check-nvrtc installs"]
    fn every_format_compiles() {
        let with_dense = |format| Blueprint { dense_format: format, ..experts_in(format) };
        compile(NEWEST_13, &weight_formats().map(with_dense).collect::<Vec<_>>(), &[86], 1, KvFormat::K8V4);
    }

    #[test]
    #[ignore = "needs NVRTC, which tools/check-nvrtc installs"]
    fn flash_next_compiles_for_ada_and_hopper() {
        compile(NEWEST_13, &[flash_next()], &[89, 90], 1, KvFormat::K8V4);
    }
}
