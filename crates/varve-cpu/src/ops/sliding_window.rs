//! Where the keys and values of a layer with a sliding window lie in its cache.
//!
//! Each sequence slot has one page, which is a ring buffer. It is one decode window longer than a token looks back, so
//! rejected draft tokens overwrite nothing that is still needed. A chunk of a prompt may be longer than that. So a
//! step writes its rows to the pages after the rings, and only then are the last rows of each run copied to its ring.

use std::ops::Range;

use varve_device::{MAX_DECODE_ROWS, Run, StageSpec, Step};

#[derive(Clone, Copy)]
pub(super) struct WindowCells {
    /// How many earlier tokens a token sees.
    pub reach: usize,
    ring_length: usize,
    sequences: usize,
    step_rows: usize,
}

impl WindowCells {
    pub fn new(sliding_window: usize, spec: &StageSpec) -> Self {
        let reach = sliding_window - 1;
        let step_rows = spec.prefill_rows + MAX_DECODE_ROWS;
        WindowCells { reach, ring_length: reach + spec.window, sequences: spec.sequences, step_rows }
    }

    /// The number of pages, and the entries in each.
    pub fn pages(self) -> [usize; 2] {
        [self.sequences + self.step_rows.div_ceil(self.ring_length), self.ring_length]
    }

    /// The cell of a row of the step.
    pub fn of_row(self, row: usize) -> usize {
        self.sequences * self.ring_length + row
    }

    /// Appends the cells of some `tokens` of a run that starts at the step's row `first_row`.
    pub fn locate(self, run: &Run, first_row: usize, tokens: Range<usize>, cells: &mut Vec<u32>) {
        let cell = |token: usize| match token.checked_sub(run.start) {
            Some(offset) => self.of_row(first_row + offset),
            None => self.in_ring(run, token),
        };
        cells.extend(tokens.map(|token| cell(token) as u32));
    }

    /// The copies, from one cell to another, that end a step.
    pub fn copies(self, step: &Step) -> impl Iterator<Item = (usize, usize)> {
        step.spans().flat_map(move |(run, rows)| {
            let kept = run.rows.saturating_sub(self.ring_length)..run.rows;
            kept.map(move |offset| (self.of_row(rows.start + offset), self.in_ring(run, run.start + offset)))
        })
    }

    fn in_ring(self, run: &Run, token: usize) -> usize {
        run.slot * self.ring_length + token % self.ring_length
    }
}
