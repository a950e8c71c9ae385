//! Measures how fast the disk supplies a model's experts.

use std::sync::Arc;
use std::time::Instant;

use varve_device::{ExpertId, ExpertLayout, Program, await_read};

use crate::expert_file::ExpertFile;
use crate::pages::allocate_slab;
use crate::{EXPERT_READERS, IoPool};

/// What is read. It takes an NVMe SSD about 20 ms, and a hard disk a second.
const SAMPLE_BYTES: usize = 48 << 20;

/// The bytes a second of reads as the SSD tier makes them. Returns `None` if the experts are in no file, as with a model
/// that has not been downloaded, if they are too few to time, or if a read fails.
pub fn measure_disk(program: &Arc<Program>) -> Option<f64> {
    let sets = program.expert_sets(&(0..program.layers.len()));
    let first = program.expert_set(*sets.first()?);
    let bytes = ExpertLayout::of(first).bytes;
    let alike: Vec<_> =
        sets.into_iter().filter(|&set| ExpertLayout::of(program.expert_set(set)).bytes == bytes).collect();
    let count = SAMPLE_BYTES.div_ceil(bytes);
    if !first.gate.stack.bytes.is_in_file() || count > alike.len() * first.experts() {
        return None;
    }
    let threads = IoPool::new("varve-experts", EXPERT_READERS).ok()?;
    let file = ExpertFile { program: Arc::clone(program), threads, is_direct: true, meter: Arc::default() };
    let (buffers, _) = allocate_slab(count, bytes).ok()?;
    let seconds = |round: usize| {
        let start = Instant::now();
        let read = |number: usize| {
            let set = alike[number % alike.len()];
            let index = (7919 * (round * count + number)) % program.expert_set(set).experts();
            Some(file.start_read(ExpertId { set, index }, None, buffers.take()?))
        };
        let reads: Vec<_> = (0..count).map(read).collect::<Option<_>>()?;
        reads.into_iter().try_for_each(|read| await_read(read).map(drop)).ok()?;
        Some(start.elapsed().as_secs_f64())
    };
    // The first round also wakes the disk, opens the handles and touches the buffers.
    Some((count * bytes) as f64 / seconds(0)?.min(seconds(1)?))
}
