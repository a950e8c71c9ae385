//! Tells whether other programs are competing for the CPU.

use std::time::{Duration, Instant};
use std::{io, thread};

/// Several of the scheduler's time slices.
const SAMPLE: Duration = Duration::from_millis(20);
/// A longer gap between two readings of the clock means that the thread was not running.
const MAX_GAP: Duration = Duration::from_micros(200);
/// The CPU is busy if this process gets less than this share of it.
const MIN_SHARE: f64 = 0.75;

/// Spins on every hardware thread for a moment, and sees how much of that time it is given. A system's load average
/// would lag, and in a container it would count the whole host.
pub(super) fn is_cpu_busy() -> io::Result<bool> {
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let deadline = Instant::now() + SAMPLE;
    let given = thread::scope(|scope| -> io::Result<Duration> {
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, || time_given_until(deadline));
        let spinners = (0..threads).map(spawn).collect::<io::Result<Vec<_>>>()?;
        Ok(spinners.into_iter().filter_map(|spinner| spinner.join().ok()).sum())
    })?;
    Ok(given < SAMPLE.mul_f64(MIN_SHARE * threads as f64))
}

fn time_given_until(deadline: Instant) -> Duration {
    let mut given = Duration::ZERO;
    let mut previous = Instant::now();
    while previous < deadline {
        let now = Instant::now();
        if now - previous < MAX_GAP {
            given += now - previous;
        }
        previous = now;
    }
    given
}
