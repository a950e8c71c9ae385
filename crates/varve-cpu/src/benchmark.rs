//! Measures how fast the cores read RAM and compute experts.

use std::hint::black_box;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use memmap2::MmapMut;
use varve_quant::exact::Glu;
use varve_quant::{Format, MatrixView};

use crate::{ExpertJob, ExpertRunner, ExpertUse, Pool};

/// Above the last-level cache of a desktop, so that everything is read from RAM.
const MEMORY_BYTES: usize = 256 << 20;
const TASK_BYTES: usize = 1 << 20;
/// The shape of the expert that is timed.
const HIDDEN: usize = 2048;
const WIDTH: usize = 512;
/// The best of this many runs counts, because other programs can only slow a run down.
const TRIES: usize = 3;

/// Benchmarks the CPU on a buffer whose bytes are finite, normal weights in every format.
pub struct Probe {
    memory: MmapMut,
    /// Where the next matrix starts in `memory`. It moves on, so that no weights come from a CPU cache.
    next: usize,
    pool: Pool,
    one_core: ExpertRunner,
}

impl Probe {
    /// For a pool of `threads` threads.
    pub fn new(threads: usize) -> io::Result<Self> {
        let mut memory = MmapMut::map_anon(MEMORY_BYTES)?;
        let pool = Pool::new(threads)?;
        varve_os::prefer_huge_pages(&mut memory);
        crate::spread_over_nodes(&mut memory);
        // As the upper byte of any float, these give neither a subnormal nor an infinity.
        let pattern: Vec<u8> = (0..TASK_BYTES).map(|at| 0x38 + (at * 37 % 251 % 8) as u8).collect();
        pool.for_each_chunk(&mut memory, TASK_BYTES, |_, chunk| chunk.copy_from_slice(&pattern));
        Ok(Probe { memory, next: 0, pool, one_core: ExpertRunner::new(Arc::new(Pool::new(1)?)) })
    }

    /// Bytes a second that all threads together read.
    pub fn ram_rate(&self) -> f64 {
        let words: &[u64] = bytemuck::cast_slice(&self.memory);
        let read = |task: usize| {
            black_box(
                words[task * TASK_BYTES / 8..][..TASK_BYTES / 8].iter().fold(0, |all, word| all ^ word),
            );
        };
        let _awake = self.pool.keep_hot();
        MEMORY_BYTES as f64 / best_seconds(|| self.pool.run(MEMORY_BYTES / TASK_BYTES, read))
    }

    /// Multiply-adds a second of one core, for an expert in `format` with `rows` rows.
    pub fn core_rate(&mut self, format: Format, rows: usize) -> f64 {
        let bytes = HIDDEN * WIDTH / format.block_values() * format.block_bytes();
        let uses: Vec<_> = (0..rows as u32).map(|row| ExpertUse { row, out: row }).collect();
        let x = vec![0.01; rows * HIDDEN];
        let mut out = vec![0.0; rows * HIDDEN];
        let seconds = best_seconds(|| {
            let mut next_matrix = |rows, columns| {
                let start = if self.next + bytes > MEMORY_BYTES { 0 } else { self.next };
                self.next = start + bytes;
                MatrixView::new(format, rows, columns, &self.memory[start..start + bytes])
            };
            let gate = next_matrix(WIDTH, HIDDEN);
            let up = next_matrix(WIDTH, HIDDEN);
            let down = next_matrix(HIDDEN, WIDTH);
            self.one_core.run(&[ExpertJob { gate, up, down, glu: Glu::Silu, uses: &uses }], &x, &mut out);
        });
        (3 * HIDDEN * WIDTH * rows) as f64 / seconds
    }
}

fn best_seconds(mut work: impl FnMut()) -> f64 {
    let time = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..TRIES).map(time).fold(f64::INFINITY, f64::min)
}
