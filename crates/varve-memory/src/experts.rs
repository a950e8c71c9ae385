//! A stage's experts on the host: in RAM for the link and the CPU, or only in the file if a card holds them all.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use varve_cpu::{ExpertJob, ExpertRunner, ExpertUse, MatrixView, Pool};
use varve_device::{ExpertHost, ExpertLayout, ExpertMiss, Moe, Program};

use crate::pages::HugePages;

/// Threads that read the file at once. They mostly wait, for a disk or for fresh pages, so they are not workers.
const READERS: usize = 16;

/// The host's experts for one stage.
pub struct ExpertStore {
    program: Arc<Program>,
    /// For each layer of the program, its experts one after the other.
    layers: Vec<Option<HugePages>>,
    pool: Arc<Pool>,
    runner: Mutex<ExpertRunner>,
}

impl ExpertStore {
    /// A store that keeps nothing in RAM.
    pub fn new(program: Arc<Program>, pool: Arc<Pool>) -> Self {
        let layers = program.with_draft_layer(&(0..program.layers.len())).map(|_| None).collect();
        ExpertStore { program, layers, runner: Mutex::new(ExpertRunner::new(Arc::clone(&pool))), pool }
    }

    /// Reads the experts of some layers into RAM. `progress` gets the bytes done and in all.
    pub fn load(&mut self, layers: Range<usize>, progress: &dyn Fn(u64, u64)) -> io::Result<()> {
        let bytes_of = |moe: &Moe| moe.experts() * ExpertLayout::of(moe).bytes;
        let moes: Vec<_> =
            layers.filter_map(|layer| Some((layer, self.program.layer(layer).moe()?))).collect();
        let (mut done, total) = (0, moes.iter().map(|(_, moe)| bytes_of(moe) as u64).sum());
        for (layer, moe) in moes {
            let mut pages = HugePages::new(bytes_of(moe))?;
            read_experts(moe, 0, &mut pages[..bytes_of(moe)])?;
            self.layers[layer] = Some(pages);
            done += bytes_of(moe) as u64;
            progress(done, total);
        }
        Ok(())
    }

    fn moe(&self, layer: usize) -> &Moe {
        self.program.layer(layer).moe().expect("a layer with experts")
    }

    fn job<'a>(&'a self, layer: usize, expert: usize, uses: &'a [ExpertUse]) -> ExpertJob<'a> {
        let (moe, resident) = (self.moe(layer), self.resident(layer, expert));
        let [gate, up, down] = ExpertLayout::of(moe).parts(moe).map(|(offset, part)| MatrixView {
            format: part.stack.format,
            rows: part.rows,
            columns: part.stack.columns,
            bytes: resident
                .map_or_else(|| part.bytes(expert), |bytes| &bytes[offset..][..part.expert_bytes()]),
        });
        ExpertJob { gate, up, down, uses }
    }
}

/// Positioned reads leave nothing of the file in the process's memory.
fn read_experts(moe: &Moe, first: usize, out: &mut [u8]) -> io::Result<()> {
    let layout = ExpertLayout::of(moe);
    let read = |first: usize, out: &mut [u8]| {
        for (expert, out) in (first..).zip(out.chunks_mut(layout.bytes)) {
            for (offset, part) in layout.parts(moe) {
                part.stack.bytes.read_at(part.offset(expert), &mut out[offset..][..part.expert_bytes()])?;
            }
        }
        Ok(())
    };
    let share = (out.len() / layout.bytes).div_ceil(READERS).max((2 << 20) / layout.bytes).max(1);
    thread::scope(|scope| {
        let pieces = (first..).step_by(share).zip(out.chunks_mut(share * layout.bytes));
        let readers =
            pieces.map(|(first, out)| thread::Builder::new().spawn_scoped(scope, move || read(first, out)));
        let readers: Vec<_> = readers.collect::<io::Result<_>>()?;
        readers
            .into_iter()
            .try_for_each(|reader| reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

impl ExpertHost for ExpertStore {
    fn regions(&self) -> Vec<&[u8]> {
        self.layers.iter().flatten().map(|pages| &**pages).collect()
    }

    fn resident(&self, layer: usize, expert: usize) -> Option<&[u8]> {
        let bytes = ExpertLayout::of(self.moe(layer)).bytes;
        self.layers[layer].as_ref()?.get(expert * bytes..(expert + 1) * bytes)
    }

    fn read(&self, layer: usize, first: usize, out: &mut [u8]) -> io::Result<()> {
        let Some(pages) = &self.layers[layer] else { return read_experts(self.moe(layer), first, out) };
        out.copy_from_slice(&pages[first * ExpertLayout::of(self.moe(layer)).bytes..][..out.len()]);
        Ok(())
    }

    fn compute(&self, layer: usize, misses: &[ExpertMiss], inputs: &[f32], outputs: &mut [f32]) {
        let uses: Vec<_> =
            misses.iter().map(|miss| ExpertUse { row: miss.input, out: miss.output }).collect();
        let mut rest = &uses[..];
        let mut jobs = Vec::new();
        for misses in misses.chunk_by(|a, b| a.expert == b.expert) {
            let (own, others) = rest.split_at(misses.len());
            jobs.push(self.job(layer, misses[0].expert as usize, own));
            rest = others;
        }
        let hidden = self.program.hidden;
        let input_rows = misses.iter().map(|miss| miss.input as usize + 1).max().unwrap_or(0);
        let mut runner = self.runner.lock().unwrap_or_else(PoisonError::into_inner);
        runner.run(&jobs, &inputs[..input_rows * hidden], &mut outputs[..misses.len() * hidden]);
    }

    fn while_awake(&self, work: &mut dyn FnMut()) {
        let _awake = self.pool.keep_hot();
        work();
    }
}
