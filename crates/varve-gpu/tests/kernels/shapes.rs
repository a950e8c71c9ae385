//! Shapes at the limit of a block's shared memory.

use varve_device::{Backend, Footprint, StageShape, StageSpec};
use varve_gpu::GpuBackend;
use varve_gpu::driver::{Capability, Target};
use varve_model::testing::Blueprint;
use varve_quant::Format;

use crate::real_nvrtc::flash_next;
use crate::rig::weight_formats;

#[test]
fn wide_rows_fit_with_fewer_in_a_block_or_are_refused() {
    let lower = |width| {
        let blueprint = Blueprint {
            dense_format: Format::Q8_0,
            layers: 1,
            expert_width: width,
            shared_width: width,
            ..Blueprint::qwen35()
        };
        let spec =
            StageSpec { layers: 0..1, sequences: 1, max_context: 64, pages: 1, prefill_rows: 8, window: 8 };
        GpuBackend::default()
            .footprint(StageShape::new(&blueprint.model().program, &spec))
            .map(drop)
            .map_err(|error| error.to_string())
    };
    assert_eq!(lower(19200), Ok(()));
    assert!(lower(27392).is_err_and(|error| error.contains("64 KiB of shared memory")));
}

/// The planner knows only the usual footprint.
#[test]
fn every_format_fits_pascal_s_shared_memory_and_needs_no_more_vram_there() {
    let wide = Blueprint { experts: 4, experts_used: 2, expert_width: 768, ..flash_next() };
    let dense_attention = Blueprint { layers: 2, head_size: 256, ..Blueprint::qwen35moe() };
    let in_format = |format| Blueprint {
        dense_format: format,
        gate_up_formats: vec![format],
        down_formats: vec![format],
        hidden: 256,
        expert_width: 256,
        ..Blueprint::qwen4exp()
    };
    for blueprint in weight_formats().map(in_format).chain([wide, dense_attention]) {
        let program = blueprint.model().program;
        let layers = 0..program.layers.len();
        let spec =
            StageSpec { layers, sequences: 2, max_context: 1024, pages: 32, prefill_rows: 512, window: 8 };
        let stage = StageShape::new(&program, &spec);
        let pascal = varve_gpu::footprint_for(Target::Cubin(Capability(61)), stage);
        let pascal = pascal.unwrap_or_else(|error| panic!("{}: {error}", blueprint.dense_format));
        let usual = GpuBackend::default().footprint(stage).unwrap();
        assert_eq!(Footprint { launches: usual.launches, ..pascal }, usual);
    }
}
