//! Matrix products, spread over the thread pool.
//!
//! A *panel* is [`PANEL_ROWS`] weight rows, and a *band* is several panels that one kernel call streams through. A task
//! multiplies a few panels by a batch of activation rows.
//!
//! Each thread quantizes its batch for itself, and keeps it for its next task. That costs less than a separate pass
//! followed by a barrier, and leaves the activations in the cache of the core that needs them.

use std::ops::Range;
use std::sync::Arc;

use varve_quant::exact::Glu;
use varve_quant::{GROUP_VALUES, MatrixView};

use crate::disjoint::Disjoint;
use crate::kernels::activations::{ActivationGroup, Layout, Quantization};
use crate::kernels::float::FloatProduct;
use crate::kernels::math::{apply_affine, apply_glu};
use crate::kernels::packed_float::{PackedInputs, PackedProduct, is_worth_packing, pack_inputs};
use crate::kernels::quantized::{BAND_INPUTS, PanelProduct, QuantizedKernel};
use crate::kernels::{PANEL_ROWS, PanelSums, prefetch};
use crate::{ExpertUse, Isa, Pool};

/// The most activation rows that share one decoding of the weights; they stay in the second-level cache.
const BATCH_ROWS: usize = 64;

/// The least weights in a task, so that taking it from the queue is worth while: about half a microsecond of reading.
const TASK_BYTES: usize = 8 << 10;

/// Bytes of weights in a band. Each SIMD lane then reads several pages in order, which suits the hardware prefetcher.
const BAND_BYTES: usize = 128 << 10;

/// Bands shrink until each thread has this many, so that the threads finish together.
const BANDS_PER_THREAD: usize = 4;

/// Which rows of a buffer a product reads or writes.
#[derive(Clone, Copy)]
pub(crate) enum RowMap<'a> {
    /// The first ones.
    Leading,
    /// Each use's `row`.
    Inputs(&'a [ExpertUse]),
    /// Each use's `out`.
    Outputs(&'a [ExpertUse]),
}

impl RowMap<'_> {
    fn get(self, index: usize) -> usize {
        match self {
            RowMap::Leading => index,
            RowMap::Inputs(uses) => uses[index].row as usize,
            RowMap::Outputs(uses) => uses[index].out as usize,
        }
    }
}

/// `out = weights · x`, or with a gate `glu(gate · x, weights · x)`, for `count` rows.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    pub weights: MatrixView<'a>,
    /// Of the same shape as `weights`.
    pub gate: Option<MatrixView<'a>>,
    pub glu: Glu,
    pub count: usize,
    pub x: &'a [f32],
    pub x_rows: RowMap<'a>,
    pub out: Disjoint<'a, f32>,
    /// Where row 0 starts in `out`.
    pub out_start: usize,
    pub out_rows: RowMap<'a>,
}

/// Some of a product's activation rows, and the tasks that they make.
struct Batch {
    product: usize,
    rows: Range<usize>,
    first_task: usize,
    /// Weight rows in each of its tasks.
    task_rows: usize,
    /// Weight rows that a kernel takes at once: a panel, or a band of them.
    kernel_rows: usize,
}

/// Runs products on a pool, with buffers that are kept from call to call.
pub struct Multiplier {
    pool: Arc<Pool>,
    isa: Isa,
    batches: Vec<Batch>,
    threads: Vec<Scratch>,
    /// Counts the calls of `run`. Quantized activations are valid only within one call, because the same buffer may
    /// hold other values in the next.
    call: u64,
}

impl Multiplier {
    /// Uses the kernels of `isa`.
    pub fn new(pool: Arc<Pool>, isa: Isa) -> Self {
        let threads = (0..pool.threads()).map(|_| Scratch::default()).collect();
        Multiplier { pool, isa, batches: Vec::new(), threads, call: 0 }
    }

    /// Multiplies all rows of `x` with each matrix, filling the buffer beside it.
    pub fn project<'a>(
        &mut self,
        x: &'a [f32],
        targets: impl IntoIterator<Item = (MatrixView<'a>, &'a mut [f32])>,
    ) {
        let product = |(weights, out): (MatrixView<'a>, &'a mut [f32])| Product {
            weights,
            gate: None,
            glu: Glu::default(),
            count: x.len() / weights.columns,
            x,
            x_rows: RowMap::Leading,
            out: Disjoint::new(out),
            out_start: 0,
            out_rows: RowMap::Leading,
        };
        let products: Vec<_> = targets.into_iter().map(product).collect();
        // SAFETY: each product has a buffer of its own, in which it writes each row once.
        unsafe { self.run(products.len(), |index| products[index]) }
    }

    /// Computes products `0..count` in one job.
    ///
    /// # Safety
    /// No two output rows, of one product or of two, may overlap.
    pub(crate) unsafe fn run<'a>(&mut self, count: usize, product: impl Fn(usize) -> Product<'a> + Sync) {
        let tasks = self.plan(count, &product);
        self.call += 1;
        let isa = self.isa;
        let call = self.call;
        let batches = &self.batches;
        self.pool.run_with(&mut self.threads, tasks, |task, scratch| {
            let index = batches.partition_point(|batch| batch.first_task <= task) - 1;
            let batch = &batches[index];
            let this = product(batch.product);
            scratch.select(call, index, &this, batch.rows.clone());
            let start = (task - batch.first_task) * batch.task_rows;
            for rows in pieces(start..this.weights.rows.min(start + batch.task_rows), batch.kernel_rows) {
                let first = rows.start;
                let upcoming = match batches.get(index + 1) {
                    _ if rows.end < this.weights.rows => this.addresses(rows.end),
                    Some(next) => product(next.product).addresses(0),
                    None => this.addresses(first),
                };
                let out = |row| {
                    let start = this.out_start + this.out_rows.get(row) * this.weights.rows + first;
                    // SAFETY: output rows do not overlap, and one task alone has this panel of this row.
                    unsafe { this.out.part(start, rows.len()) }
                };
                // Each row's results go to another cache line, in a pattern that no hardware prefetcher follows.
                batch.rows.clone().for_each(|row| prefetch(out(row).as_ptr().cast(), 1));
                let sums = scratch.multiply(isa, &this, rows.clone(), upcoming);
                let parts = batch.rows.clone().flat_map(|row| out(row).chunks_mut(PANEL_ROWS));
                for (out, sums) in parts.zip(sums) {
                    match out.as_mut_array() {
                        Some(whole) => *whole = sums.0,
                        None => out.copy_from_slice(&sums.0[..out.len()]),
                    }
                }
            }
        });
    }

    /// Cuts the products into batches of about equal size, and returns the number of tasks.
    fn plan<'a>(&mut self, count: usize, product: impl Fn(usize) -> Product<'a>) -> usize {
        self.batches.clear();
        let mut tasks = 0;
        let all_bytes: usize = (0..count).map(|index| product(index).weights.bytes.len()).sum();
        let band_bytes = BAND_BYTES.min(all_bytes / (BANDS_PER_THREAD * self.threads.len()));
        for index in 0..count {
            let Product { weights, gate, count, .. } = product(index);
            let has_floats = [weights].iter().chain(&gate).any(|matrix| matrix.format.is_float());
            let band_inputs = if has_floats { 1 } else { BAND_INPUTS };
            let parts = count.div_ceil(BATCH_ROWS);
            for part in 0..parts {
                let rows = count * part / parts..count * (part + 1) / parts;
                let rows_in = |bytes: usize| bytes.div_ceil(PANEL_ROWS * weights.row_bytes()) * PANEL_ROWS;
                let (task_rows, kernel_rows) = if rows.len() <= band_inputs && self.isa.takes_bands() {
                    // Equal bands let a kernel foresee where the streams of the next one start.
                    let bands = weights.rows.div_ceil(rows_in(band_bytes.max(TASK_BYTES))).max(1);
                    let band = weights.rows.div_ceil(bands * PANEL_ROWS).max(1) * PANEL_ROWS;
                    (band, band)
                } else {
                    (rows_in(TASK_BYTES.div_ceil(rows.len())), PANEL_ROWS)
                };
                self.batches.push(Batch { product: index, rows, first_task: tasks, task_rows, kernel_rows });
                tasks += weights.rows.div_ceil(task_rows);
            }
        }
        tasks
    }
}

/// Cuts `rows` into pieces of at most `size` rows: whole panels, and then what is less than one.
fn pieces(rows: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let whole = rows.end - rows.len() % PANEL_ROWS;
    let panels = (rows.start..whole).step_by(size).map(move |first| first..whole.min(first + size));
    panels.chain((whole < rows.end).then_some(whole..rows.end))
}

impl Product<'_> {
    /// Where a row starts in the weights and in the gate.
    fn addresses(&self, row: usize) -> [*const u8; 2] {
        [self.weights, self.gate.unwrap_or(self.weights)]
            .map(|matrix| matrix.bytes.as_ptr().wrapping_add(row * matrix.row_bytes()))
    }
}

/// One thread's buffers, alone in their cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Scratch {
    inputs: Inputs,
    /// The results for the weights, and for the gate.
    sums: [Vec<PanelSums>; 2],
}

/// The batch of activations that a thread works on.
#[derive(Default)]
struct Inputs {
    /// The call and the batch that it last served.
    batch: (u64, usize),
    /// The address of the activations' buffer, and the length of a row.
    source: (usize, usize),
    rows: Vec<usize>,
    /// The layouts that have been asked for; `quantized` has the activations in each.
    layouts: Vec<Layout>,
    quantized: Vec<Vec<ActivationGroup>>,
    /// Empty until they have been asked for.
    packed: Vec<PackedInputs>,
    packed_panel: Vec<PanelSums>,
    /// A matrix's last rows, padded to a panel.
    padded: Vec<u8>,
}

impl Scratch {
    /// Switches to a batch. The quantized activations are kept if the previous batch had the same rows.
    fn select(&mut self, call: u64, batch: usize, product: &Product, rows: Range<usize>) {
        let inputs = &mut self.inputs;
        if inputs.batch == (call, batch) {
            return;
        }
        let source = (product.x.as_ptr().addr(), product.weights.columns);
        let rows = rows.map(|index| product.x_rows.get(index));
        if inputs.batch.0 != call || inputs.source != source || !rows.clone().eq(inputs.rows.iter().copied())
        {
            inputs.rows.clear();
            inputs.rows.extend(rows);
            inputs.layouts.clear();
            inputs.packed.clear();
        }
        inputs.batch = (call, batch);
        inputs.source = source;
    }

    /// The results of one of the [`pieces`], for each row of the batch and each of its panels.
    fn multiply(
        &mut self,
        isa: Isa,
        product: &Product,
        rows: Range<usize>,
        upcoming: [*const u8; 2],
    ) -> &[PanelSums] {
        let [sums, gated] = &mut self.sums;
        let mut multiply = |matrix: MatrixView, upcoming, sums: &mut Vec<PanelSums>| {
            self.inputs.multiply(isa, matrix, rows.clone(), upcoming, product.x, sums);
            if matrix.is_affine() {
                apply_affine(isa, matrix, rows.clone(), sums);
            }
        };
        multiply(product.weights, upcoming[0], sums);
        let Some(gate) = product.gate else { return sums };
        multiply(gate, upcoming[1], gated);
        apply_glu(isa, product.glu, gated, sums);
        gated
    }
}

fn panel_of(matrix: MatrixView, rows: Range<usize>) -> MatrixView {
    let row_bytes = matrix.row_bytes();
    let bytes = &matrix.bytes[rows.start * row_bytes..rows.end * row_bytes];
    MatrixView::new(matrix.format, rows.len(), matrix.columns, bytes)
}

impl Inputs {
    fn multiply(
        &mut self,
        isa: Isa,
        matrix: MatrixView,
        rows: Range<usize>,
        upcoming: *const u8,
        x: &[f32],
        sums: &mut Vec<PanelSums>,
    ) {
        let panel = panel_of(matrix, rows);
        let columns = matrix.columns;
        let inputs = self.rows.len();
        sums.clear();
        sums.resize(panel.rows.div_ceil(PANEL_ROWS) * inputs, PanelSums::default());
        if let Some(kernel) = isa.packed_kernel()
            && is_worth_packing(matrix, inputs)
            && panel.rows == PANEL_ROWS
        {
            if self.packed.is_empty() {
                pack_inputs(x, columns, &self.rows, &mut self.packed);
            }
            self.packed_panel.resize(columns.max(self.packed_panel.len()), PanelSums::default());
            let x = &self.packed;
            let packed = &mut self.packed_panel;
            return kernel(PackedProduct { weights: panel, upcoming, x, packed, sums });
        }
        let Some(kernel) = QuantizedKernel::of(panel.format) else {
            return isa.run(FloatProduct { weights: panel, upcoming, x, rows: &self.rows, sums });
        };
        let place = self.layouts.iter().position(|&layout| layout == kernel.layout).unwrap_or_else(|| {
            let place = self.layouts.len();
            self.layouts.push(kernel.layout);
            self.quantized.resize_with(self.quantized.len().max(place + 1), Vec::new);
            let out = &mut self.quantized[place];
            out.resize(columns / GROUP_VALUES * inputs, ActivationGroup::default());
            isa.quantize(Quantization { layout: kernel.layout, x, columns, rows: &self.rows, out });
            place
        });
        let mut weights = panel.bytes;
        if panel.rows < PANEL_ROWS {
            self.padded.clear();
            self.padded.extend(weights);
            self.padded.resize(PANEL_ROWS * panel.row_bytes(), 0);
            weights = &self.padded;
        }
        (kernel.multiply)(isa, PanelProduct { weights, upcoming, inputs, x: &self.quantized[place], sums });
    }
}
