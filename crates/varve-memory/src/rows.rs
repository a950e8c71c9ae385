//! Reads scattered rows of a table that stays in its file: n-gram rows and token embeddings.
//!
//! Rows come by positioned reads, so a table adds nothing to resident memory. A read from the page cache
//! takes about a microsecond, far less than waking a thread, so a few rows are read in place. The first read
//! that has to wait for storage queues the following rows with the system, which then fetches them in parallel.
//! Rows are read in the order of the file, and each only once.

use std::io;
use std::time::{Duration, Instant};

use varve_device::Matrix;

use crate::io_pool::IoPool;

/// The most threads that one call of [`read_rows`] uses.
pub const MAX_ROW_READERS: usize = 8;
/// Reads that are worth a thread of their own, and the values that take as long to decode as one read takes.
const READS_PER_THREAD: usize = 128;
const VALUES_PER_READ: usize = 512;
/// Rows that one thread queues with the storage at a time.
const QUEUE_DEPTH: usize = 128;
/// Longer than any read from the page cache, and shorter than one from an SSD.
const CACHED_READ: Duration = Duration::from_micros(25);

/// Writes `scale` times each of the table's `rows` to `out`, one after the other.
///
/// # Panics
/// If `out` is not `rows.len() * table.columns` long.
pub fn read_rows(
    readers: &IoPool,
    table: &Matrix,
    scale: f32,
    rows: &[usize],
    out: &mut [f32],
) -> io::Result<()> {
    assert_eq!(out.len(), rows.len() * table.columns, "the output must hold the rows exactly");
    let threads = ((rows.len() + out.len() / VALUES_PER_READ) / READS_PER_THREAD).min(MAX_ROW_READERS);
    let mut wanted: Vec<_> = rows.iter().copied().zip(out.chunks_exact_mut(table.columns)).collect();
    wanted.sort_unstable_by_key(|&(row, _)| row);
    if threads <= 1 {
        return read_share(table, scale, &mut wanted);
    }
    let shares = wanted.chunks_mut(rows.len().div_ceil(threads)).collect();
    readers.try_for_each(shares, |share| read_share(table, scale, share))
}

/// Has the system fetch some rows that will soon be read. It does not wait, not even for the system calls.
pub fn prefetch_rows(readers: &IoPool, table: &Matrix, rows: Vec<usize>) {
    let table = table.clone();
    readers.detach(move || rows.into_iter().for_each(|row| prefetch_row(&table, row)));
}

fn prefetch_row(table: &Matrix, row: usize) {
    table.bytes.prefetch(row * table.row_bytes(), table.row_bytes());
}

/// `wanted` has each row with its place in the output, in rising order.
fn read_share(table: &Matrix, scale: f32, wanted: &mut [(usize, &mut [f32])]) -> io::Result<()> {
    let row_bytes = table.row_bytes();
    let mut stored = vec![0; row_bytes];
    let mut queued_until = 0;
    for index in 0..wanted.len() {
        let row = wanted[index].0;
        if index == 0 || wanted[index - 1].0 != row {
            let start = Instant::now();
            table.bytes.read_at(row * row_bytes, &mut stored)?;
            // The queue is topped up after every wait, so that it never runs dry.
            if start.elapsed() > CACHED_READ {
                let unqueued = queued_until.max(index + 1)..wanted.len().min(index + 1 + QUEUE_DEPTH);
                queued_until = unqueued.end;
                wanted[unqueued].chunk_by(|a, b| a.0 == b.0).for_each(|same| prefetch_row(table, same[0].0));
            }
        }
        let values = &mut *wanted[index].1;
        varve_quant::decode(table.format, &stored, values);
        values.iter_mut().for_each(|value| *value *= scale);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use varve_quant::{Format, decode, random_blocks};

    use super::*;

    const COLUMNS: usize = 64;
    const ROWS: usize = 101;

    fn table(format: Format) -> Matrix {
        Matrix::new(format, ROWS, COLUMNS, random_blocks(format, ROWS * COLUMNS, 1, 1.0).into())
    }

    #[test]
    fn any_number_of_rows_comes_back_in_order_and_scaled() {
        for (format, count) in [(Format::Iq4Nl, 0), (Format::F8E4m3, 16), (Format::Iq4Nl, 3001)] {
            let table = table(format);
            let rows: Vec<usize> = (0..count).map(|index| index * 37 % ROWS).collect();
            let mut out = vec![0.0; count * COLUMNS];
            read_rows(&IoPool::new("test", 2).unwrap(), &table, 0.5, &rows, &mut out).unwrap();
            for (&row, got) in rows.iter().zip(out.chunks(COLUMNS)) {
                let mut expected = [0.0; COLUMNS];
                decode(format, table.row(row), &mut expected);
                assert_eq!(got, expected.map(|value| value * 0.5));
            }
        }
    }

    #[test]
    fn a_failed_read_on_another_thread_is_reported() {
        let rows: Vec<usize> = (0..1000).map(|index| if index == 999 { ROWS } else { 0 }).collect();
        let result = read_rows(
            &IoPool::new("test", 2).unwrap(),
            &table(Format::Q8_0),
            1.0,
            &rows,
            &mut vec![0.0; rows.len() * COLUMNS],
        );
        assert_eq!(result.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
