//! The queries, keys and values of an attention with relative positions.

use varve_device::{Attention, Matrix, RelativePositions};

use super::call::Call;
use super::lowering::{FloatRows, Lowering};
use crate::kernels::activations::Activations;
use crate::kernels::relative::{RELATIVE_WARPS, RelativeArgs, SHAPE_HEADS};
use crate::kernels::{Constants, NULL};

/// Each matrix with the input that it reads: 0 for the query's, 1 for the key's and 2 for the value's. They are in the
/// order in which `relative.cu` expects their products.
pub fn projections<'m>(attention: &'m Attention, op: &'m RelativePositions) -> Vec<(&'m Matrix, usize)> {
    let mut matrices = vec![
        (&attention.query, 0),
        (&op.gate, 0),
        (&attention.key, 1),
        (&attention.value, 2),
        (&op.states, 0),
        (&op.sinks, 0),
    ];
    matrices.extend(op.key_convolution.dynamic.iter().map(|matrix| (matrix, 1)));
    matrices.extend(op.value_convolution.dynamic.iter().map(|matrix| (matrix, 2)));
    matrices
}

impl Lowering<'_> {
    /// Returns the rows that `prepare_attention` reads. `x` is the query's input.
    pub fn relative_heads(
        &mut self,
        attention: &Attention,
        op: &RelativePositions,
        x: Activations,
        constants: Constants,
    ) -> FloatRows {
        let Attention { heads, kv_heads, head_size, .. } = *attention;
        let (matrices, readers): (Vec<_>, Vec<_>) = projections(attention, op).into_iter().unzip();
        let (products, joined) = self.side_by_side(&matrices);
        match self.key_value_inputs.take() {
            Some([key_x, value_x]) => {
                for (input, x) in [x, key_x, value_x].into_iter().enumerate() {
                    let own = products.iter().zip(&readers).filter(|&(_, &reader)| reader == input);
                    self.multiply("attention in", x, &own.map(|(&product, _)| product).collect::<Vec<_>>());
                }
            }
            None => self.multiply("attention in", x, &products),
        }
        let product_of = |wanted: &Matrix| {
            let (_, output) = products.iter().find(|(matrix, _)| std::ptr::eq(*matrix, wanted))?;
            Some(output.values)
        };

        // `PROJECTED` in `attention.cuh`.
        let stride = 2 * (heads + kv_heads) * head_size + heads * op.state_size + heads.next_multiple_of(4);
        let projected = FloatRows { address: self.scratch.words(self.rows * stride), stride };
        let [key_ring, value_ring] =
            self.layer_state().key_value_inputs.expect("a layer has the state of its ops");
        let args = RelativeArgs {
            rows: self.inputs.rows,
            products: joined.address,
            key_taps: op.key_convolution.dynamic.as_ref().and_then(product_of).unwrap_or(NULL),
            value_taps: op.value_convolution.dynamic.as_ref().and_then(product_of).unwrap_or(NULL),
            projected: projected.address,
            query_scale: self.weights.array(&op.query_scale),
            state_scale: self.weights.array(&op.state_scale),
            keys: self.short_convolution(&op.key_convolution, key_ring),
            values: self.short_convolution(&op.value_convolution, value_ring),
            stride: joined.stride,
            limit: op.limit,
            state_limit: op.state_limit,
            length_floor: op.length_floor as f32,
            length_slope: op.length_slope,
        };
        let grid = [(heads + 2 * kv_heads).div_ceil(RELATIVE_WARPS), self.rows, 1];
        self.calls.push(Call::new(
            SHAPE_HEADS,
            constants,
            grid,
            RELATIVE_WARPS * self.limits.warp_lanes,
            args,
        ));
        let keys = joined.skip_columns(2 * heads * head_size);
        self.remember(key_ring, keys);
        self.remember(value_ring, keys.skip_columns(kv_heads * head_size));
        projected
    }
}
