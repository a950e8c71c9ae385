//! The SSD tier: reads experts from the model's file. An expert is three ranges of it: gate, up and down.
//!
//! The file is only read at positions, never through its mapping. So none of it counts as the process's memory, and a
//! file that shrinks gives an error rather than a signal.

use std::{io, panic, thread};

use varve_cpu::Pool;
use varve_device::{ExpertLayout, Matrix, Moe};

/// The most threads in a bulk read. They mostly wait, for a disk or for fresh pages, so they are not the CPU's workers.
const MAX_READERS: usize = 16;
/// A further thread is started only for at least this much.
const MIN_BYTES_PER_READER: usize = 2 << 20;
/// What a worker reads at a time. It is small enough for all workers to share the reading of one expert.
const WORKER_READ_BYTES: usize = 256 << 10;

/// Reads one expert into `out`, in its [`ExpertLayout`].
pub fn read_expert(moe: &Moe, expert: usize, out: &mut [u8]) -> io::Result<()> {
    for (offset, part) in ExpertLayout::of(moe).parts(moe) {
        part.stack.bytes.read_at(part.offset(expert), &mut out[offset..][..part.expert_bytes()])?;
    }
    Ok(())
}

/// Fills `out` with `experts` back to back, by calling `read_one` on several threads.
pub fn read_in_parallel(
    moe: &Moe,
    experts: &[usize],
    out: &mut [u8],
    read_one: impl Fn(usize, &mut [u8]) -> io::Result<()> + Sync,
) -> io::Result<()> {
    let expert_bytes = ExpertLayout::of(moe).bytes;
    let read_share = &|experts: &[usize], out: &mut [u8]| -> io::Result<()> {
        for (&expert, out) in experts.iter().zip(out.chunks_mut(expert_bytes)) {
            read_one(expert, out)?;
        }
        Ok(())
    };
    let share = experts.len().div_ceil(MAX_READERS).max(MIN_BYTES_PER_READER / expert_bytes).max(1);
    thread::scope(|scope| {
        let mut shares = experts.chunks(share).zip(out.chunks_mut(share * expert_bytes));
        let own_share = shares.next();
        let mut readers = Vec::new();
        for (experts, out) in shares {
            readers.push(thread::Builder::new().spawn_scoped(scope, move || read_share(experts, out))?);
        }
        if let Some((experts, out)) = own_share {
            read_share(experts, out)?;
        }
        for reader in readers {
            reader.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?;
        }
        Ok(())
    })
}

/// Reads `experts` back to back on the CPU's workers. It serves misses, for which the workers would only be waiting.
pub fn read_on_workers(pool: &Pool, moe: &Moe, experts: &[usize], out: &mut [u8]) -> io::Result<()> {
    let layout = ExpertLayout::of(moe);
    let mut reads = Vec::new();
    for (&expert, out) in experts.iter().zip(out.chunks_mut(layout.bytes)) {
        let (gate, rest) = out.split_at_mut(layout.up);
        let (up, down) = rest.split_at_mut(layout.down - layout.up);
        for (out, (_, part)) in [gate, up, down].into_iter().zip(layout.parts(moe)) {
            for (index, out) in out[..part.expert_bytes()].chunks_mut(WORKER_READ_BYTES).enumerate() {
                let offset = part.offset(expert) + index * WORKER_READ_BYTES;
                reads.push(RangeRead { matrix: &part.stack, offset, out, result: Ok(()) });
            }
        }
    }
    pool.for_each_chunk(&mut reads, 1, |_, chunk| {
        let read = &mut chunk[0];
        read.result = read.matrix.bytes.read_at(read.offset, read.out);
    });
    reads.into_iter().try_for_each(|read| read.result)
}

struct RangeRead<'a> {
    matrix: &'a Matrix,
    offset: usize,
    out: &'a mut [u8],
    result: io::Result<()>,
}
