//! The n-gram table's contribution to the residual.

use varve_device::Ngram;

use super::{Lowering, ROW_THREADS};
use crate::args::args;

impl Lowering<'_> {
    pub(super) fn ngram(&mut self, ngram: &Ngram) {
        self.settle();
        self.work.release_to(self.kept);
        let (rows, columns, width) = (self.rows, ngram.key.columns, self.program.residual_width());
        let value = self.activations(rows, &[&ngram.key, &ngram.value]);
        self.activate(value, rows, (self.inputs.ngram, columns), columns, false);
        let (products, stride) = self.project("n-gram", value, &[&ngram.key, &ngram.value]);

        let norms =
            [&ngram.key_norm, &ngram.query_norm, &ngram.conv_norm].map(|norm| self.resident.array(norm));
        self.row_kernel("ngram_gate", [rows, self.program.streams], args![self.residual, products, norms]);

        let history = self.history("n-gram inputs", width, (ngram.conv_taps - 1) * ngram.conv_dilation);
        let (conv, taps, dilation) = (self.resident.array(&ngram.conv), ngram.conv_taps, ngram.conv_dilation);
        let args = args![
            self.inputs.rows,
            self.residual,
            products,
            conv,
            history,
            taps,
            dilation,
            !self.is_prefill()
        ];
        self.row_kernel("ngram_conv", [rows, width.div_ceil(ROW_THREADS)], args);
        self.remember(history, products, 0, stride);
    }
}
