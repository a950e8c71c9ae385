//! Whole experts, computed where their bytes lie.

use std::sync::Arc;

use varve_quant::MatrixView;
use varve_quant::exact::Glu;

use crate::arena::Arena;
use crate::disjoint::Disjoint;
use crate::multiply::{Multiplier, Product, RowMap};
use crate::{Isa, Pool};

/// One application of an expert.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExpertUse {
    /// The row of the inputs that it reads.
    pub row: u32,
    /// The row of the outputs that it writes.
    pub out: u32,
}

/// An expert, `down · glu(gate · x, up · x)`, with all its uses.
#[derive(Clone, Copy, Debug)]
pub struct ExpertJob<'a> {
    /// Input to hidden width.
    pub gate: MatrixView<'a>,
    /// Input to hidden width.
    pub up: MatrixView<'a>,
    /// Hidden width to output.
    pub down: MatrixView<'a>,
    /// Joins the gate and up products.
    pub glu: Glu,
    /// The rows to apply it to.
    pub uses: &'a [ExpertUse],
}

/// Computes experts on a pool, bit for bit as [`varve_quant::exact::expert`] does.
pub struct ExpertRunner {
    pub(crate) multiplier: Multiplier,
    hidden: Arena,
    /// Where each job's rows start in `hidden`, and where the last one's end.
    starts: Vec<usize>,
    is_written: Vec<bool>,
}

impl ExpertRunner {
    /// A runner with the fastest kernels for this processor.
    pub fn new(pool: Arc<Pool>) -> Self {
        Self::with_isa(pool, Isa::best())
    }

    /// A runner with the kernels of one instruction set, to compare them.
    pub fn with_isa(pool: Arc<Pool>, isa: Isa) -> Self {
        let multiplier = Multiplier::new(pool, isa);
        ExpertRunner { multiplier, hidden: Arena::default(), starts: Vec::new(), is_written: Vec::new() }
    }

    /// Writes each use's unweighted output to its row of `out`, and leaves the other rows alone. Even one use
    /// of one expert is shared by all threads. Nothing is allocated once the buffers have grown.
    ///
    /// # Panics
    /// If the jobs' shapes disagree, a use has no row in `x` or `out`, or two uses write the same row.
    pub fn run(&mut self, jobs: &[ExpertJob], x: &[f32], out: &mut [f32]) {
        self.check(jobs, x.len(), out.len());
        self.starts.clear();
        self.starts.push(0);
        for (index, job) in jobs.iter().enumerate() {
            self.starts.push(self.starts[index] + job.uses.len() * job.up.rows);
        }
        let starts = &self.starts;
        let [hidden] = self.hidden.take([starts[jobs.len()]]);

        let parts = Disjoint::new(hidden);
        let widen = |index: usize| Product {
            weights: jobs[index].up,
            gate: Some(jobs[index].gate),
            glu: jobs[index].glu,
            count: jobs[index].uses.len(),
            x,
            x_rows: RowMap::Inputs(jobs[index].uses),
            out: parts,
            out_start: starts[index],
            out_rows: RowMap::Leading,
        };
        // SAFETY: each job's rows end where the next one's start.
        unsafe { self.multiplier.run(jobs.len(), widen) };

        let hidden = &*hidden;
        let out = Disjoint::new(out);
        let narrow = |index: usize| Product {
            weights: jobs[index].down,
            gate: None,
            glu: jobs[index].glu,
            count: jobs[index].uses.len(),
            x: &hidden[starts[index]..],
            x_rows: RowMap::Leading,
            out,
            out_start: 0,
            out_rows: RowMap::Outputs(jobs[index].uses),
        };
        // SAFETY: `check` has seen that all output rows have one length and that none is named twice.
        unsafe { self.multiplier.run(jobs.len(), narrow) };
    }

    fn check(&mut self, jobs: &[ExpertJob], inputs: usize, outputs: usize) {
        let Some(first) = jobs.first() else { return };
        let input_width = first.up.columns;
        let output_width = first.down.rows;
        self.is_written.clear();
        self.is_written.resize(outputs / output_width, false);
        for ExpertJob { gate, up, down, glu: _, uses } in jobs {
            assert!(
                [gate, up, down].iter().all(|matrix| matrix.is_consistent()),
                "an expert has the wrong size"
            );
            let shapes = [gate.columns, up.columns, gate.rows, down.columns, down.rows];
            assert_eq!(
                shapes,
                [input_width, input_width, up.rows, up.rows, output_width],
                "an expert's shapes"
            );
            for ExpertUse { row, out } in *uses {
                assert!((*row as usize) < inputs / input_width, "there is no input row {row}");
                let is_written = std::mem::replace(&mut self.is_written[*out as usize], true);
                assert!(!is_written, "two uses write output row {out}");
            }
        }
    }
}
