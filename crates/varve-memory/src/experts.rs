//! A stage's experts on the host: the hottest in RAM for the PCIe link and the CPU, the others in the file.
//!
//! The file is only ever read at positions, never through its mapping. So none of it counts as the process's
//! memory, and a file that shrinks gives an error rather than a signal.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use varve_cpu::{ExpertJob, ExpertRunner, ExpertUse, MatrixView, Pool};
use varve_device::{ExpertHost, ExpertLayout, ExpertMiss, ExpertSetId, Moe, Program};

use crate::pages::HugePages;
use crate::{Holding, Ranking};

/// Threads that load experts at once. They mostly wait, for a disk or for fresh pages, so they are not workers.
const READERS: usize = 16;
/// Experts from the file that the CPU computes at a time.
const FILE_BATCH: usize = 32;
/// What a worker reads of the file at a time: little enough for all of them to share one expert.
const PIECE_BYTES: usize = 256 << 10;

/// One set's experts in RAM, in rising order.
struct Held {
    pages: HugePages,
    places: Vec<Option<usize>>,
}

/// What computing needs to itself.
struct Worker {
    runner: ExpertRunner,
    from_file: Vec<u8>,
}

/// The host's experts for one stage.
pub struct ExpertStore {
    program: Arc<Program>,
    ranking: Ranking,
    /// By the number of each [`ExpertSetId`].
    sets: Vec<Option<Held>>,
    pool: Arc<Pool>,
    worker: Mutex<Worker>,
}

impl ExpertStore {
    /// A store that keeps nothing in RAM.
    pub fn new(program: Arc<Program>, pool: Arc<Pool>, ranking: Ranking) -> Self {
        let sets = program.with_draft_layer(&(0..program.layers.len())).map(|_| None).collect();
        let worker =
            Mutex::new(Worker { runner: ExpertRunner::new(Arc::clone(&pool)), from_file: Vec::new() });
        ExpertStore { program, ranking, sets, worker, pool }
    }

    /// Reads experts of a stage's layers into RAM. `progress` gets the bytes done and in all.
    pub fn load(
        &mut self,
        layers: &Range<usize>,
        holding: Holding,
        progress: &dyn Fn(u64, u64),
    ) -> io::Result<()> {
        let mut wanted = holding.candidates(&self.program, &self.ranking, layers);
        let (mut done, mut total) = (0, 0);
        wanted.retain(|&(set, _)| {
            let more = total + ExpertLayout::of(self.moe(set)).bytes as u64;
            (more <= holding.bytes).then(|| total = more).is_some()
        });
        wanted.sort_unstable();
        for wanted in wanted.chunk_by(|a, b| a.0 == b.0) {
            let (set, experts) = (wanted[0].0, wanted.iter().map(|&(_, expert)| expert).collect::<Vec<_>>());
            let bytes = experts.len() * ExpertLayout::of(self.moe(set)).bytes;
            let mut held =
                Held { pages: HugePages::new(bytes)?, places: vec![None; self.moe(set).experts()] };
            self.read(set, &experts, &mut held.pages[..bytes])?;
            experts.iter().enumerate().for_each(|(place, &expert)| held.places[expert] = Some(place));
            self.sets[set.0] = Some(held);
            done += bytes as u64;
            progress(done, total);
        }
        Ok(())
    }

    fn moe(&self, set: ExpertSetId) -> &Moe {
        self.program.expert_set(set)
    }

    /// The workers read experts from the file, since they would only be waiting for them.
    fn read_on_pool(&self, moe: &Moe, experts: &[usize], out: &mut [u8]) -> io::Result<()> {
        let layout = ExpertLayout::of(moe);
        let mut pieces = Vec::new();
        for (&expert, out) in experts.iter().zip(out.chunks_mut(layout.bytes)) {
            let (gate, rest) = out.split_at_mut(layout.up);
            let (up, down) = rest.split_at_mut(layout.down - layout.up);
            for (out, (_, part)) in [gate, up, down].into_iter().zip(layout.parts(moe)) {
                let offsets = (part.offset(expert)..).step_by(PIECE_BYTES);
                let outs = out[..part.expert_bytes()].chunks_mut(PIECE_BYTES);
                pieces.extend(offsets.zip(outs).map(|(offset, out)| (part, offset, out, Ok(()))));
            }
        }
        self.pool.for_each_chunk(&mut pieces, 1, |_, piece| {
            let (part, offset, out, result) = &mut piece[0];
            *result = part.stack.bytes.read_at(*offset, out);
        });
        pieces.into_iter().try_for_each(|(.., result)| result)
    }
}

fn job<'a>(moe: &Moe, bytes: &'a [u8], uses: &'a [ExpertUse]) -> ExpertJob<'a> {
    let [gate, up, down] = ExpertLayout::of(moe).parts(moe).map(|(offset, part)| MatrixView {
        format: part.stack.format,
        rows: part.rows,
        columns: part.stack.columns,
        bytes: &bytes[offset..][..part.expert_bytes()],
    });
    ExpertJob { gate, up, down, uses }
}

impl ExpertHost for ExpertStore {
    fn regions(&self) -> Vec<&[u8]> {
        self.sets.iter().flatten().map(|held| &*held.pages).collect()
    }

    fn resident(&self, set: ExpertSetId, expert: usize) -> Option<&[u8]> {
        let (held, bytes) = (self.sets[set.0].as_ref()?, ExpertLayout::of(self.moe(set)).bytes);
        Some(&held.pages[held.places[expert]? * bytes..][..bytes])
    }

    fn hottest_first(&self, set: ExpertSetId) -> Vec<usize> {
        self.ranking.hottest_first(&self.program, set)
    }

    fn read(&self, set: ExpertSetId, experts: &[usize], out: &mut [u8]) -> io::Result<()> {
        let (moe, layout) = (self.moe(set), ExpertLayout::of(self.moe(set)));
        let read = move |experts: &[usize], out: &mut [u8]| {
            for (&expert, out) in experts.iter().zip(out.chunks_mut(layout.bytes)) {
                if let Some(bytes) = self.resident(set, expert) {
                    out.copy_from_slice(bytes);
                    continue;
                }
                for (offset, part) in layout.parts(moe) {
                    part.stack
                        .bytes
                        .read_at(part.offset(expert), &mut out[offset..][..part.expert_bytes()])?;
                }
            }
            Ok(())
        };
        let share = experts.len().div_ceil(READERS).max((2 << 20) / layout.bytes).max(1);
        thread::scope(|scope| {
            let mut shares = experts.chunks(share).zip(out.chunks_mut(share * layout.bytes));
            let own = shares.next();
            let readers = shares
                .map(|(experts, out)| thread::Builder::new().spawn_scoped(scope, move || read(experts, out)));
            let readers: Vec<_> = readers.collect::<io::Result<_>>()?;
            own.map_or(Ok(()), |(experts, out)| read(experts, out))?;
            readers
                .into_iter()
                .try_for_each(|reader| reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }

    fn compute(
        &self,
        set: ExpertSetId,
        misses: &[ExpertMiss],
        inputs: &[f32],
        outputs: &mut [f32],
    ) -> io::Result<()> {
        let (moe, hidden) = (self.moe(set), self.program.hidden);
        let uses: Vec<_> =
            misses.iter().map(|miss| ExpertUse { row: miss.input, out: miss.output }).collect();
        let (mut rest, mut jobs, mut filed) = (&uses[..], Vec::new(), Vec::new());
        for misses in misses.chunk_by(|a, b| a.expert == b.expert) {
            let (expert, (own, others)) = (misses[0].expert as usize, rest.split_at(misses.len()));
            match self.resident(set, expert) {
                Some(bytes) => jobs.push(job(moe, bytes, own)),
                None => filed.push((expert, own)),
            }
            rest = others;
        }
        let input_rows = misses.iter().map(|miss| miss.input as usize + 1).max().unwrap_or(0);
        let (inputs, outputs) = (&inputs[..input_rows * hidden], &mut outputs[..misses.len() * hidden]);
        let Worker { runner, from_file } = &mut *self.worker.lock().unwrap_or_else(PoisonError::into_inner);
        if !jobs.is_empty() {
            runner.run(&jobs, inputs, outputs);
        }
        for batch in filed.chunks(FILE_BATCH) {
            let (bytes, experts) =
                (ExpertLayout::of(moe).bytes, batch.iter().map(|&(expert, _)| expert).collect::<Vec<_>>());
            from_file.resize(from_file.len().max(batch.len() * bytes), 0);
            self.read_on_pool(moe, &experts, from_file)?;
            let jobs = from_file.chunks(bytes).zip(batch).map(|(bytes, (_, uses))| job(moe, bytes, uses));
            runner.run(&jobs.collect::<Vec<_>>(), inputs, outputs);
        }
        Ok(())
    }

    fn while_awake(&self, work: &mut dyn FnMut()) {
        let _awake = self.pool.keep_hot();
        work();
    }
}
