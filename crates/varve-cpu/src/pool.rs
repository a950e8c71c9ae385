//! A pool of pinned worker threads.
//!
//! A job is a number of tasks. Each thread starts on its own contiguous share, so that it streams through memory and
//! can prefetch, and then steals what is left of the others' shares. The caller waits only for threads that have joined
//! the job, so a thread that is asleep or descheduled never holds a job up.

#[cfg(all(test, loom))]
mod models;

use std::any::Any;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};
#[cfg(not(loom))]
use std::{hint, sync, thread};

#[cfg(loom)]
use loom::{hint, sync, thread};
use sync::Mutex;
use sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};
use varve_os::{move_off, pin_to};

use crate::disjoint::Disjoint;
use crate::topology::{Topology, parallelism};

/// How long a worker spins for another job before it sleeps, unless the pool is kept hot. Under loom it is zero,
/// because loom does not model time.
const LINGER: Duration = Duration::from_micros(if cfg!(loom) { 0 } else { 200 });

/// How often a thread polls before it yields the processor. That takes some tens of microseconds.
const POLLS_PER_YIELD: u32 = 1024;

/// Threads that run the tasks of one job at a time. Callers on several threads take turns.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<thread::JoinHandle<()>>,
    /// The processors to which workers are pinned.
    pinned: Vec<usize>,
    turn: Mutex<()>,
}

/// Keeps a pool's workers from sleeping for as long as it lives.
#[must_use = "the workers stay awake only while this lives"]
pub struct HotGuard<'a>(&'a Shared);

struct Job<'a> {
    tasks: usize,
    /// Takes the task and the thread's number.
    work: &'a (dyn Fn(usize, usize) + Sync),
}

/// Alone in a pair of cache lines, which processors fetch together.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

#[derive(Default)]
struct ThreadState {
    /// Tasks taken from this thread's share.
    taken: AtomicUsize,
    /// Set while the thread may touch the job.
    joined: AtomicBool,
}

#[derive(Default)]
struct JobState {
    /// Rises when a job opens and when it closes, so it is odd while one is open.
    epoch: AtomicU64,
    /// The open [`Job`], on its caller's stack.
    job: AtomicPtr<()>,
    guards: AtomicUsize,
    sleepers: AtomicUsize,
    stopping: AtomicBool,
}

struct Shared {
    job_state: Padded<JobState>,
    /// Index 0 is the calling thread, and the rest are the workers.
    thread_states: Vec<Padded<ThreadState>>,
    polls_per_yield: u32,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Pool {
    /// A pool of `threads` threads (at least one), counting the caller of a job.
    ///
    /// Workers are pinned, physical cores first, unless there are more threads than processors. The first
    /// core is left to the caller, whose affinity is not touched.
    pub fn new(threads: usize) -> io::Result<Pool> {
        let is_oversubscribed = cfg!(loom) || threads > parallelism();
        let shared = Arc::new(Shared {
            job_state: Padded::default(),
            thread_states: (0..threads.max(1)).map(|_| Padded::default()).collect(),
            polls_per_yield: if is_oversubscribed { 1 } else { POLLS_PER_YIELD },
            panic: Mutex::new(None),
        });
        let processors = if is_oversubscribed { Vec::new() } else { Topology::detect().processors };
        let pinned = processors.into_iter().take(threads).skip(1).collect();
        let mut pool = Pool { shared, workers: Vec::new(), pinned, turn: Mutex::new(()) };
        for thread_index in 1..threads {
            let shared = pool.shared.clone();
            let processor = pool.pinned.get(thread_index - 1).copied();
            pool.workers.push(thread::Builder::new().name(format!("varve-cpu-{thread_index}")).spawn(
                move || {
                    if let Some(processor) = processor {
                        pin_to(processor);
                    }
                    shared.serve(thread_index);
                },
            )?);
        }
        Ok(pool)
    }

    /// Threads that work on a job, the caller included.
    pub fn threads(&self) -> usize {
        self.shared.thread_states.len()
    }

    /// Wakes the workers and keeps them polling, so that a job starts within about a microsecond.
    pub fn keep_hot(&self) -> HotGuard<'_> {
        // A caller that woke on a sleeping worker's processor would share it until the system noticed.
        move_off(&self.pinned);
        self.shared.job_state.0.guards.fetch_add(1, Relaxed);
        self.wake();
        HotGuard(&self.shared)
    }

    /// Calls `work` once for each of `0..tasks` and waits for all. A panic in a task resumes here.
    /// A task must not start another job on this pool.
    pub fn run(&self, tasks: usize, work: impl Fn(usize) + Sync) {
        self.dispatch(Job { tasks, work: &|task, _| work(task) });
    }

    /// Like [`run`](Self::run), lending each thread its own one of `states`, which has one per thread.
    pub fn run_with<S: Send>(&self, states: &mut [S], tasks: usize, work: impl Fn(usize, &mut S) + Sync) {
        let states = Disjoint::new(states);
        // SAFETY: a thread runs one task at a time, and no two threads in a job have the same number.
        let state = |thread| unsafe { &mut states.part(thread, 1)[0] };
        self.dispatch(Job { tasks, work: &|task, thread| work(task, state(thread)) });
    }

    /// Calls `work` with the number and the items of each whole chunk of `size` items.
    pub fn for_each_chunk<T: Send>(
        &self,
        items: &mut [T],
        size: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let chunks = items.len().checked_div(size).unwrap_or(0);
        let items = Disjoint::new(items);
        // SAFETY: each task runs once and takes only its own chunk.
        self.run(chunks, |chunk| work(chunk, unsafe { items.part(chunk * size, size) }));
    }

    fn dispatch(&self, job: Job) {
        if job.tasks <= 1 || self.workers.is_empty() {
            return (0..job.tasks).for_each(|task| (job.work)(task, 0));
        }
        let turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let shared = &*self.shared;
        let job_state = &self.shared.job_state.0;
        for state in &shared.thread_states {
            state.0.taken.store(0, Relaxed);
        }
        job_state.job.store((&raw const job).cast_mut().cast(), Relaxed);
        let epoch = job_state.epoch.load(Relaxed);
        job_state.epoch.store(epoch + 1, Release);
        self.wake();
        shared.work_on(&job, 0);
        job_state.epoch.store(epoch + 2, Relaxed);
        fence(SeqCst);
        for state in &shared.thread_states {
            while !shared.poll(|| !state.0.joined.load(Acquire)) {}
        }
        let panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        drop(turn);
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }

    fn wake(&self) {
        // A worker increments `sleepers` and then checks for a job. This thread publishes the job and then checks
        // `sleepers`. With a fence in between on both sides, at least one of them sees the other's write.
        fence(SeqCst);
        if self.shared.job_state.0.sleepers.load(Relaxed) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
    }
}

impl Shared {
    /// A worker's main loop.
    fn serve(&self, thread_index: usize) {
        let job_state = &self.job_state.0;
        let joined = &self.thread_states[thread_index].0.joined;
        let mut done = 0;
        while self.wait_for_job(done) {
            // The caller closes the job and then reads `joined`; this thread does the reverse. With a fence
            // between on each side, either it sees the job closed or the caller sees it joined.
            joined.store(true, Relaxed);
            fence(SeqCst);
            done = job_state.epoch.load(Acquire);
            if done % 2 == 1 {
                // SAFETY: the job was open after this thread joined, so its caller is still in `dispatch`
                // and stays there until `joined` is cleared.
                self.work_on(unsafe { &*job_state.job.load(Relaxed).cast::<Job>() }, thread_index);
            }
            joined.store(false, Release);
        }
    }

    /// Waits for an open job other than the one of epoch `done`; false once the pool stops.
    fn wait_for_job(&self, done: u64) -> bool {
        let job_state = &self.job_state.0;
        let is_called = || {
            let epoch = job_state.epoch.load(Relaxed);
            epoch % 2 == 1 && epoch != done || job_state.stopping.load(Relaxed)
        };
        let mut idle_since = None;
        while !self.poll(is_called) {
            if job_state.guards.load(Relaxed) > 0 {
                idle_since = None;
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() >= LINGER {
                job_state.sleepers.fetch_add(1, Relaxed);
                fence(SeqCst);
                if !is_called() && job_state.guards.load(Relaxed) == 0 {
                    thread::park();
                }
                job_state.sleepers.fetch_sub(1, Relaxed);
                idle_since = None;
            }
        }
        !job_state.stopping.load(Relaxed)
    }

    /// Spins for a while until `is_ready`; if that does not happen, lets other threads run and returns false.
    fn poll(&self, is_ready: impl Fn() -> bool) -> bool {
        for _ in 0..self.polls_per_yield {
            if is_ready() {
                return true;
            }
            hint::spin_loop();
        }
        thread::yield_now();
        false
    }

    /// Takes tasks until none is left, starting with the share of `thread_index`.
    fn work_on(&self, job: &Job, thread_index: usize) {
        let threads = self.thread_states.len();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for owner in (thread_index..threads).chain(0..thread_index) {
                let first = (job.tasks * owner).div_ceil(threads);
                let end = (job.tasks * (owner + 1)).div_ceil(threads);
                let taken = &self.thread_states[owner].0.taken;
                // Reading before the `fetch_add` keeps a finished share's cache line from bouncing between cores.
                while first + taken.load(Relaxed) < end {
                    let task = first + taken.fetch_add(1, Relaxed);
                    if task < end {
                        (job.work)(task, thread_index);
                    }
                }
            }
        }));
        if let Err(panic) = outcome {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.job_state.0.stopping.store(true, Relaxed);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Panics in tasks have been caught and passed on, so there is nothing to learn here.
            let _ = worker.join();
        }
    }
}

impl Drop for HotGuard<'_> {
    fn drop(&mut self) {
        self.0.job_state.0.guards.fetch_sub(1, Relaxed);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn each_task_runs_once_with_several_callers_and_more_threads_than_cores() {
        for threads in [0, 1, 2, 3 * parallelism()] {
            let pool = Pool::new(threads).unwrap();
            let call = || {
                for tasks in 0..200 {
                    let mut counts = vec![0; tasks];
                    pool.for_each_chunk(&mut counts, 1, |task, count| count[0] += task + 1);
                    assert!(counts.into_iter().eq(1..=tasks));
                }
            };
            thread::scope(|scope| {
                scope.spawn(call);
                let _hot = pool.keep_hot();
                call();
            });
        }
    }

    #[test]
    fn idle_workers_sleep_and_all_wake_for_a_job() {
        let pool = Pool::new(3).unwrap();
        drop(pool.keep_hot());
        while pool.shared.job_state.0.sleepers.load(SeqCst) < 2 {
            thread::sleep(LINGER);
        }
        let everyone = Barrier::new(3);
        let mut tasks_run = [0; 3];
        pool.run_with(&mut tasks_run, 3, |_, count| {
            everyone.wait();
            *count += 1;
        });
        assert_eq!(tasks_run, [1; 3]);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_leaves_the_pool_usable() {
        let pool = Pool::new(2).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, |task| assert_ne!(task, 6)))).is_err());
        let sum = AtomicUsize::new(0);
        pool.run(8, |task| _ = sum.fetch_add(task, Relaxed));
        assert_eq!(sum.into_inner(), 28);
    }
}
