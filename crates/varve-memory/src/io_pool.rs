//! Threads that mostly wait for a disk. They are apart from the CPU's workers, which are pinned to cores and compute.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

/// A handle on some threads, which end when the last clone is dropped.
#[derive(Clone)]
pub struct IoPool(Arc<ThreadPool>);

impl IoPool {
    /// Starts `threads` threads with the given name.
    pub fn new(name: &'static str, threads: usize) -> io::Result<Self> {
        let builder = ThreadPoolBuilder::new().num_threads(threads).thread_name(move |_| name.to_owned());
        // Without a handler a job's panic would abort the process. Its owner sees it as a closed channel.
        let pool = builder.panic_handler(drop).build().map_err(io::Error::other)?;
        Ok(IoPool(Arc::new(pool)))
    }

    /// Runs `job` in the background. The channel gets its result, or is closed if it panics.
    pub fn spawn<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> Receiver<T> {
        let (sender, receiver) = mpsc::channel();
        self.0.spawn(move || {
            // The owner may no longer need the result.
            let _ = sender.send(job());
        });
        receiver
    }

    /// Runs `job` in the background, which reports its result by itself.
    pub(crate) fn detach(&self, job: impl FnOnce() + Send + 'static) {
        self.0.spawn(job);
    }

    /// Runs two jobs in parallel, and waits for both.
    pub fn join<A: Send, B: Send>(
        &self,
        first: impl FnOnce() -> A + Send,
        second: impl FnOnce() -> B + Send,
    ) -> (A, B) {
        self.0.join(first, second)
    }

    /// Runs `job` on all `items` in parallel, waits for them, and returns the first error.
    pub fn try_for_each<T: Send>(
        &self,
        items: Vec<T>,
        job: impl Fn(T) -> io::Result<()> + Sync,
    ) -> io::Result<()> {
        let mut results: Vec<io::Result<()>> = items.iter().map(|_| Ok(())).collect();
        let job = &job;
        self.0.in_place_scope(|scope| {
            for (item, result) in items.into_iter().zip(&mut results) {
                scope.spawn(move |_| *result = job(item));
            }
        });
        results.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_panics_closes_its_channel_and_leaves_the_thread_working() {
        let pool = IoPool::new("test", 1).unwrap();
        assert!(pool.spawn(|| panic!("on purpose")).recv().is_err());
        assert_eq!(pool.spawn(|| 7).recv(), Ok(7));
    }
}
