//! `f32` to stored bytes, for importing weights.

use half::f16;

use crate::exact::QuantizedGroup;
use crate::{Format, GROUP_VALUES};

/// Encodes `values` as `Q8_0` blocks. A value that is not finite gives its block a scale that is not.
///
/// # Panics
/// If `out` is not exactly `Format::Q8_0.row_bytes(values.len())` long.
pub fn encode_q8_0(values: &[f32], out: &mut [u8]) {
    assert_eq!(Format::Q8_0.row_bytes(values.len()), Some(out.len()), "bytes for {} values", values.len());
    let blocks = out.chunks_exact_mut(Format::Q8_0.block_bytes());
    for (block, values) in blocks.zip(values.as_chunks::<GROUP_VALUES>().0) {
        let group = QuantizedGroup::new(values);
        block[..2].copy_from_slice(&f16::from_f32(group.dx).to_le_bytes());
        block[2..].copy_from_slice(bytemuck::cast_slice(&group.q));
    }
}
