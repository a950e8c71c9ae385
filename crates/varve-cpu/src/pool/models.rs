//! The pool under loom, which tries every order of its threads and every value that a load may see.

use loom::cell::UnsafeCell;
use loom::model::Builder;

use super::*;

/// Plain memory, on which loom reports a race.
#[derive(Default)]
struct Count(UnsafeCell<usize>);

// SAFETY: loom runs one thread at a time, and fails on two accesses that nothing orders.
unsafe impl Sync for Count {}

impl Count {
    fn raise(&self) -> usize {
        // SAFETY: as above.
        self.0.with_mut(|count| unsafe {
            *count += 1;
            *count
        })
    }
}

fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(model);
}

/// The caller touches each task's memory before and after the job.
fn run_job(pool: &Pool, counts: &[Count]) {
    let before: Vec<_> = counts.iter().map(Count::raise).collect();
    pool.run(counts.len(), |task| assert_eq!(counts[task].raise(), before[task] + 1));
    assert!(counts.iter().zip(before).all(|(count, before)| count.raise() == before + 2));
}

#[test]
fn each_task_runs_once_and_only_while_its_job_is_open() {
    check(3, || {
        let pool = Pool::new(2).unwrap();
        let counts = <[Count; 3]>::default();
        run_job(&pool, &counts[..2]);
        run_job(&pool, &counts);
    });
}

#[test]
fn two_workers_share_a_job() {
    check(1, || run_job(&Pool::new(3).unwrap(), &<[Count; 3]>::default()));
}

#[test]
fn a_worker_never_sleeps_through_a_job() {
    for pauses in 0..4 {
        check(2, move || {
            let pool = Pool::new(2).unwrap();
            let has_helped = AtomicBool::new(false);
            // Loom resumes the worker only when others yield, and shows no stale value to a thread that has.
            (0..pauses).for_each(|_| thread::yield_now());
            let caller = thread::spawn(move || {
                // The caller starts on task 0, which waits for task 1.
                pool.run(2, |task| {
                    has_helped.fetch_or(task == 1, Relaxed);
                    while !has_helped.load(Relaxed) {
                        thread::yield_now();
                    }
                });
            });
            caller.join().unwrap();
        });
    }
}
