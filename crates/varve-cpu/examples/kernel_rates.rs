//! Prints how fast this machine computes experts of 2560 x 640 that lie in RAM.
//!
//! `cargo run --release -p varve-cpu --example kernel_rates [THREADS [FORMAT..]]`

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use memmap2::MmapMut;
use varve_cpu::{ExpertJob, ExpertRunner, ExpertUse, Isa, MatrixView, Pool, cpu_model, physical_cores};
use varve_quant::exact::Glu;
use varve_quant::{Format, random_blocks, random_values};

const HIDDEN: usize = 2560;
const WIDTH: usize = 640;
const PREFILL_ROWS: usize = 64;

/// Well above any last-level cache.
const STORE_BYTES: usize = 1 << 30;

/// Spent on each figure.
const SAMPLE_TIME: Duration = Duration::from_millis(20);

/// Copies of one expert, which are used in turn so that none is found in a cache.
struct Store {
    memory: MmapMut,
    /// Of gate, up and down.
    shapes: [(Format, usize, usize); 3],
    expert_bytes: usize,
    next: usize,
}

impl Store {
    fn new() -> std::io::Result<Store> {
        let mut memory = MmapMut::map_anon(STORE_BYTES)?;
        varve_os::prefer_huge_pages(&mut memory);
        Ok(Store { memory, shapes: [(Format::F32, 0, 0); 3], expert_bytes: 0, next: 0 })
    }

    fn fill(&mut self, gate_up: Format, down: Format, width: usize) {
        self.shapes = [(gate_up, width, HIDDEN), (gate_up, width, HIDDEN), (down, HIDDEN, width)];
        let expert = self
            .shapes
            .map(|(format, rows, columns)| random_blocks(format, rows * columns, 1, 0.02))
            .concat();
        self.memory.chunks_exact_mut(expert.len()).for_each(|copy| copy.copy_from_slice(&expert));
        self.expert_bytes = expert.len();
        self.next = 0;
    }

    /// The median time in seconds of one expert with `rows` uses.
    fn time(&mut self, pool: &Arc<Pool>, isa: Isa, rows: usize) -> f64 {
        let mut runner = ExpertRunner::with_isa(pool.clone(), isa);
        let uses: Vec<_> = (0..rows as u32).map(|row| ExpertUse { row, out: row }).collect();
        let x = random_values(rows * HIDDEN, 2, 1.0);
        let mut out = vec![0.0; rows * HIDDEN];
        let _hot = pool.keep_hot();
        median_time(|| {
            let mut rest = &self.memory[self.next * self.expert_bytes..];
            self.next = (self.next + 1) % (STORE_BYTES / self.expert_bytes);
            let [gate, up, down] = self.shapes.map(|(format, rows, columns)| {
                let bytes;
                (bytes, rest) = rest.split_at(rows * columns / format.block_values() * format.block_bytes());
                MatrixView::new(format, rows, columns, bytes)
            });
            runner.run(&[ExpertJob { gate, up, down, glu: Glu::Silu, uses: &uses }], &x, &mut out);
        })
    }
}

fn print_rates(store: &mut Store, formats: &[Format]) -> std::io::Result<()> {
    let pool = Arc::new(Pool::new(1)?);
    let mut isas = Isa::supported();
    // The portable kernels are so slow that they are timed only where there are no others.
    if isas.len() > 1 {
        isas.remove(0);
    }
    println!(
        "One core: GB/s of weights for 1 row, and billions of multiply-adds a second for {PREFILL_ROWS} rows"
    );
    println!("{:8}{}", "", isas.iter().map(|isa| format!("{isa:>18}")).collect::<String>());
    for &format in formats {
        let width = WIDTH.next_multiple_of(format.block_values());
        store.fill(format, format, width);
        print!("{format:8}");
        for &isa in &isas {
            let bytes = store.expert_bytes as f64 / store.time(&pool, isa, 1);
            let products = (3 * HIDDEN * width * PREFILL_ROWS) as f64 / store.time(&pool, isa, PREFILL_ROWS);
            print!("{:12.1}{:6.0}", bytes / 1e9, products / 1e9);
        }
        println!();
    }
    Ok(())
}

fn print_latencies(store: &mut Store, threads: usize) -> std::io::Result<()> {
    let counts: Vec<_> = (1..=threads).filter(|&count| count.is_power_of_two() || count == threads).collect();
    println!("\nMicroseconds for one expert and one row with {}, by threads", Isa::best());
    println!("{:16}{}", "", counts.iter().map(|count| format!("{count:8}")).collect::<String>());
    for (gate_up, down) in [(Format::Iq2S, Format::Q2_0), (Format::Q4K, Format::Q5_1)] {
        store.fill(gate_up, down, WIDTH);
        print!("{gate_up:8}{down:8}");
        for &count in &counts {
            print!("{:8.1}", 1e6 * store.time(&Arc::new(Pool::new(count)?), Isa::best(), 1));
        }
        println!();
    }
    print!("{:16}", "empty job");
    for &count in &counts {
        print!("{:8.1}", 1e6 * dispatch_time(&Pool::new(count)?));
    }
    println!();
    Ok(())
}

/// The median time in seconds of a job that does nothing but needs every thread.
fn dispatch_time(pool: &Pool) -> f64 {
    let _hot = pool.keep_hot();
    median_time(|| {
        let arrived = AtomicUsize::new(0);
        pool.run(pool.threads(), |_| {
            arrived.fetch_add(1, Ordering::Relaxed);
            while arrived.load(Ordering::Relaxed) < pool.threads() {
                std::hint::spin_loop();
            }
        });
    })
}

fn median_time(mut work: impl FnMut()) -> f64 {
    let begun = Instant::now();
    let mut times = Vec::new();
    while times.len() < 3 || begun.elapsed() < SAMPLE_TIME {
        let start = Instant::now();
        work();
        times.push(start.elapsed());
    }
    times.sort();
    times[times.len() / 2].as_secs_f64()
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let threads = arguments.next().map_or(Ok(physical_cores()), |threads| threads.parse())?;
    let by_name = |name: String| {
        Format::ALL.into_iter().find(|format| format.name() == name).ok_or(name + " is no format")
    };
    let mut formats = arguments.map(by_name).collect::<Result<Vec<_>, _>>()?;
    if formats.is_empty() {
        formats.extend(Format::ALL.into_iter().filter(|&format| format != Format::F8E4m3));
    }
    println!("{}\n", cpu_model());
    let mut store = Store::new()?;
    print_rates(&mut store, &formats)?;
    Ok(print_latencies(&mut store, threads)?)
}
