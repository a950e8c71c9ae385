//! Shapes at the limit of a block's shared memory.

use varve_device::{Backend, StageShape, StageSpec};
use varve_gpu::GpuBackend;
use varve_model::testing::Blueprint;
use varve_quant::Format;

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
