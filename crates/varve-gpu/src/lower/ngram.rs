//! The n-gram table's contribution to the residual.

use varve_device::Ngram;

use super::lowering::{FloatRows, Lowering, ROW_THREADS};
use crate::kernels::residual::{NGRAM_CONV, NGRAM_GATE, NgramConvArgs, NgramGateArgs};

impl Lowering<'_> {
    pub fn ngram(&mut self, ngram: &Ngram) {
        self.add_pending_result();
        self.release_scratch();
        let matrices = [&ngram.key, &ngram.value];
        let columns = ngram.key.columns;
        let x = self.activations_for(self.rows, &matrices);
        self.convert(x, FloatRows { address: self.inputs.ngram, stride: columns }, columns);
        let products = self.project("n-gram", x, &matrices);

        let args = NgramGateArgs {
            residual: self.residual,
            products: products.address,
            key_norm: self.weights.array(&ngram.key_norm),
            query_norm: self.weights.array(&ngram.query_norm),
            conv_norm: self.weights.array(&ngram.conv_norm),
        };
        self.row_kernel(NGRAM_GATE, [self.rows, self.program.streams, 1], args);

        let ring = self.layer_state().ngram_inputs.expect("a layer has the state of its ops");
        let args = NgramConvArgs {
            rows: self.inputs.rows,
            residual: self.residual,
            products: products.address,
            conv: self.weights.array(&ngram.conv),
            history: ring.history,
            taps: ngram.conv_taps,
            dilation: ngram.conv_dilation,
            remember: usize::from(!self.is_prefill()),
        };
        self.row_kernel(
            NGRAM_CONV,
            [self.rows, self.program.residual_width().div_ceil(ROW_THREADS), 1],
            args,
        );
        self.remember(ring, products);
    }
}
