//! The mailbox through which a GPU hands expert misses to the CPU, without the driver.
//!
//! It lies in host memory that the GPU has mapped. The GPU writes a layer's misses and their inputs, then
//! a new number to `request`. The CPU writes the outputs, then the same number to `response`. So each side
//! touches the buffers only in its turn. The GPU's half is varve-gpu's `mailbox.cuh`.
//!
//! A request is *accepted* once all its weights are in RAM. Where misses may come from the file, the host launches the
//! kernel that waits for the response only then, so that no kernel ever waits for a disk.
//!
//! With some drivers a running kernel does not see the host's writes. There nobody polls: the host waits for the kernel
//! that posts a request to end, and [answers](MissServer::answering) before it launches the one that reads the outputs.

#[cfg(all(test, loom))]
mod models;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};
#[cfg(not(loom))]
use std::{hint, sync, thread};
use std::{io, slice};

#[cfg(loom)]
use loom::{hint, sync, thread};
use sync::Mutex;
use sync::atomic::{AtomicU8, AtomicU32, Ordering};

use crate::{ExpertMiss, ExpertSetId};

/// The part of an [`ExpertHost`](crate::ExpertHost) that answers a mailbox.
pub trait MissHandler: Send + Sync {
    /// Computes the unweighted outputs on the CPU. Misses of one expert are next to each other, and miss `i` writes
    /// output row `i`. Experts that are not in RAM are read from the file, and stay in RAM if it has a free slot.
    ///
    /// It calls `on_read` as soon as no more waiting for the disk lies ahead, with whether there was any.
    fn compute(
        &self,
        set: ExpertSetId,
        misses: &[ExpertMiss],
        inputs: &[f32],
        outputs: &mut [f32],
        on_read: &mut dyn FnMut(bool),
    ) -> io::Result<()>;

    /// Runs `work` with the CPU workers awake, so that a [`compute`](Self::compute) in it starts at once.
    fn while_awake(&self, work: &mut dyn FnMut());
}

/// What the CPU has computed from RAM, and how long that took.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuWork {
    /// Distinct experts, counted for each request.
    pub experts: usize,
    /// Their uses.
    pub uses: usize,
    /// The time for all of them.
    pub time: Duration,
}

/// The start of a mailbox. The two sides write different cache lines.
#[repr(C)]
#[derive(Debug, Default)]
pub struct Header {
    /// The number of the GPU's latest request.
    pub request: AtomicU32,
    /// The [`ExpertSetId`] of its experts.
    pub expert_set: AtomicU32,
    /// How many misses it has. The CPU resets this to 0, so that the GPU need not write it for an empty request.
    pub misses: AtomicU32,
    /// Set by the GPU when it has given up waiting.
    pub expired: AtomicU32,
    padding: [u32; 28],
    /// The number of the latest request that the CPU has answered.
    pub response: AtomicU32,
}

/// Where the parts of a mailbox lie, in bytes from its start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MailboxLayout {
    /// The list of [`ExpertMiss`]es.
    pub misses: usize,
    /// Rows of f32 inputs.
    pub inputs: usize,
    /// Rows of f32 outputs, one per miss.
    pub outputs: usize,
    /// The size of the mailbox.
    pub bytes: usize,
    /// Misses that it holds.
    pub capacity: usize,
}

impl MailboxLayout {
    /// For `rows` inputs of `hidden` values and `capacity` misses.
    pub fn new(hidden: usize, rows: usize, capacity: usize) -> Self {
        let misses = size_of::<Header>().next_multiple_of(128);
        let inputs = (misses + capacity * size_of::<ExpertMiss>()).next_multiple_of(128);
        let outputs = (inputs + rows * hidden * size_of::<f32>()).next_multiple_of(128);
        MailboxLayout {
            misses,
            inputs,
            outputs,
            bytes: outputs + capacity * hidden * size_of::<f32>(),
            capacity,
        }
    }
}

/// The CPU's view of a mailbox.
#[derive(Clone, Copy, Debug)]
pub struct Mailbox {
    start: *mut u8,
    layout: MailboxLayout,
}

// SAFETY: the memory belongs to no thread; the protocol decides who may touch it.
unsafe impl Send for Mailbox {}

impl Mailbox {
    /// # Safety
    /// `start` must point to `layout.bytes` zeroed bytes, aligned to 128, that outlive every copy of the
    /// mailbox and that others touch only as the protocol allows.
    pub unsafe fn new(start: *mut u8, layout: MailboxLayout) -> Self {
        Mailbox { start, layout }
    }

    fn header(&self) -> &Header {
        // SAFETY: the header is at the start, and all that is ever written there is atomic.
        unsafe { &*self.start.cast() }
    }

    /// Whether the GPU gave up waiting for an answer.
    pub fn has_expired(&self) -> bool {
        self.header().expired.load(Ordering::Acquire) != 0
    }

    /// Computes misses from the mailbox's inputs into its outputs.
    ///
    /// # Safety
    /// Nobody else may use the inputs or the outputs meanwhile.
    pub unsafe fn compute(
        &self,
        host: &dyn MissHandler,
        set: ExpertSetId,
        misses: &[ExpertMiss],
        on_read: &mut dyn FnMut(bool),
    ) -> io::Result<()> {
        let MailboxLayout { inputs, outputs, bytes, .. } = self.layout;
        // SAFETY: the two parts are disjoint, aligned and inside the mailbox, and the caller has them to itself.
        let (inputs, outputs) = unsafe {
            (
                slice::from_raw_parts(self.start.add(inputs).cast(), (outputs - inputs) / size_of::<f32>()),
                slice::from_raw_parts_mut(
                    self.start.add(outputs).cast(),
                    (bytes - outputs) / size_of::<f32>(),
                ),
            )
        };
        host.compute(set, misses, inputs, outputs, on_read)
    }

    /// Answers the open request, and returns whether there was one. It responds even if computing the misses failed, so
    /// that the GPU stops waiting and the step can end.
    fn answer(&self, host: &dyn MissHandler, shared: &Shared) -> bool {
        let header = self.header();
        let request = header.request.load(Ordering::Acquire);
        if request == header.response.load(Ordering::Relaxed) {
            return false;
        }
        let count = (header.misses.swap(0, Ordering::Relaxed) as usize).min(self.layout.capacity);
        let set = ExpertSetId(header.expert_set.load(Ordering::Relaxed) as usize);
        // SAFETY: an open request makes it the CPU's turn, and the list has room for `capacity` misses.
        let misses: &[ExpertMiss] =
            unsafe { slice::from_raw_parts(self.start.add(self.layout.misses).cast(), count) };
        let experts = misses.chunk_by(|a, b| a.expert == b.expert).count();
        let accepted = shared.accepted.load(Ordering::Relaxed).wrapping_add(1);
        let mut is_from_ram = false;
        let mut on_read = |has_read: bool| {
            is_from_ram = !has_read;
            shared.accepted.store(accepted, Ordering::Release);
        };
        let start = Instant::now();
        // SAFETY: it is the CPU's turn.
        let compute = || unsafe { self.compute(host, set, misses, &mut on_read) };
        let outcome = catch_unwind(AssertUnwindSafe(compute));
        {
            let mut report = shared.report.lock().unwrap_or_else(PoisonError::into_inner);
            if !matches!(outcome, Ok(Ok(()))) {
                report.failure = Some(outcome);
            } else if is_from_ram && count > 0 {
                report.work.experts += experts;
                report.work.uses += count;
                report.work.time += start.elapsed();
            }
        }
        shared.accepted.store(accepted, Ordering::Release);
        header.response.store(request, Ordering::Release);
        true
    }
}

const IDLE: u8 = 0;
const STEP_RUNNING: u8 = 1;
const STOPPING: u8 = 2;

/// How long the server keeps polling after a step, since the next one usually follows at once. Under loom it is zero,
/// because loom does not model time.
const LINGER: Duration = Duration::from_millis(if cfg!(loom) { 0 } else { 2 });
/// How often the server polls the mailbox before it yields the processor.
const POLLS_PER_YIELD: u32 = if cfg!(loom) { 1 } else { 512 };

#[derive(Debug)]
struct Shared {
    state: AtomicU8,
    /// Counts the requests that have been accepted.
    accepted: AtomicU32,
    report: Mutex<Report>,
}

#[derive(Debug, Default)]
struct Report {
    failure: Option<std::thread::Result<io::Result<()>>>,
    work: CpuWork,
}

/// The thread that answers a mailbox. It never calls the driver, so a GPU that waits for it cannot deadlock.
pub struct MissServer {
    shared: Arc<Shared>,
    mailbox: Mailbox,
    host: Arc<dyn MissHandler>,
    thread: Option<thread::JoinHandle<()>>,
}

impl MissServer {
    /// Starts the thread, asleep.
    pub fn start(mailbox: Mailbox, host: Arc<dyn MissHandler>) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            state: AtomicU8::new(IDLE),
            accepted: AtomicU32::new(0),
            report: Mutex::default(),
        });
        let own = Arc::clone(&shared);
        let own_host = Arc::clone(&host);
        let thread = thread::Builder::new().name("varve-misses".into()).spawn(move || {
            loop {
                match own.state.load(Ordering::Acquire) {
                    IDLE => thread::park(),
                    STEP_RUNNING => own_host.while_awake(&mut || serve(&mailbox, &*own_host, &own)),
                    _ => return,
                }
            }
        })?;
        Ok(MissServer { shared, mailbox, host, thread: Some(thread) })
    }

    /// Runs `step` while the server thread polls the mailbox.
    pub fn during<T>(&self, step: impl FnOnce() -> T) -> T {
        self.signal(STEP_RUNNING);
        let result = catch_unwind(AssertUnwindSafe(step));
        self.shared.state.store(IDLE, Ordering::Release);
        result.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Runs `step` with a function that answers the open request, if there is one, on the calling thread. A server is
    /// used either in this way or with [`during`](Self::during), whose thread goes on polling for a moment.
    pub fn answering<T>(&mut self, step: impl FnOnce(&dyn Fn()) -> T) -> T {
        let answer = || {
            self.mailbox.answer(&*self.host, &self.shared);
        };
        let mut step = Some(step);
        let mut result = None;
        self.host.while_awake(&mut || result = step.take().map(|step| step(&answer)));
        result.expect("`while_awake` runs its work once")
    }

    /// The number of requests that have been accepted so far. It wraps around.
    pub fn accepted(&self) -> u32 {
        self.shared.accepted.load(Ordering::Acquire)
    }

    /// Returns the work since the last call, or the error of an answer that failed. If the [`MissHandler`] panicked,
    /// this resumes that panic.
    pub fn take_work(&self) -> io::Result<CpuWork> {
        let Report { failure, work } =
            std::mem::take(&mut *self.shared.report.lock().unwrap_or_else(PoisonError::into_inner));
        failure.map_or(Ok(()), |failure| failure.unwrap_or_else(|panic| resume_unwind(panic))).map(|()| work)
    }

    fn signal(&self, state: u8) {
        self.shared.state.store(state, Ordering::Release);
        if let Some(thread) = &self.thread {
            thread.thread().unpark();
        }
    }
}

impl Drop for MissServer {
    fn drop(&mut self) {
        self.signal(STOPPING);
        if let Some(thread) = self.thread.take() {
            // Panics of the host have been caught and passed on.
            let _ = thread.join();
        }
    }
}

fn serve(mailbox: &Mailbox, host: &dyn MissHandler, shared: &Shared) {
    let mut last_running = Instant::now();
    loop {
        for _ in 0..POLLS_PER_YIELD {
            if !mailbox.answer(host, shared) {
                hint::spin_loop();
            }
        }
        // This matters when there are more busy threads than cores.
        thread::yield_now();
        match shared.state.load(Ordering::Acquire) {
            STEP_RUNNING => last_running = Instant::now(),
            IDLE if last_running.elapsed() < LINGER => {}
            _ => return,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Computes by calling this with the number of the expert set.
    pub struct Host<F>(pub F);

    impl<F: Fn(usize) -> io::Result<()> + Send + Sync> MissHandler for Host<F> {
        fn compute(
            &self,
            set: ExpertSetId,
            _: &[ExpertMiss],
            _: &[f32],
            _: &mut [f32],
            _: &mut dyn FnMut(bool),
        ) -> io::Result<()> {
            self.0(set.0)
        }

        fn while_awake(&self, work: &mut dyn FnMut()) {
            work();
        }
    }

    /// A mailbox with no room for misses.
    #[derive(Default)]
    #[repr(align(128))]
    pub struct Memory(Header);

    impl Memory {
        /// The server must be dropped first.
        pub fn serve(&self, host: impl MissHandler + 'static) -> MissServer {
            // SAFETY: the layout is the header alone, which is aligned and holds only atomics.
            let mailbox =
                unsafe { Mailbox::new((&raw const *self).cast_mut().cast(), MailboxLayout::new(0, 0, 0)) };
            MissServer::start(mailbox, Arc::new(host)).unwrap()
        }

        /// What `route.cu` and `mailbox.cuh` do for a layer.
        pub fn ask(&self, layer: u32) {
            let ticket = self.0.request.load(Ordering::Relaxed) + 1;
            self.0.expert_set.store(layer, Ordering::Relaxed);
            self.0.request.store(ticket, Ordering::Release);
            while self.0.response.load(Ordering::Acquire) != ticket {
                thread::yield_now();
            }
        }
    }

    #[test]
    #[cfg(not(loom))]
    fn a_panic_of_the_host_is_answered_and_reaches_only_its_own_step() {
        let memory = Memory::default();
        let server = memory.serve(Host(|layer| {
            assert_ne!(layer, 1);
            Ok(())
        }));
        let step = |layer| {
            server.during(|| memory.ask(layer));
            catch_unwind(AssertUnwindSafe(|| server.take_work().is_ok())).ok()
        };
        assert_eq!([1, 0].map(step), [None, Some(true)]);
        assert_eq!(server.accepted(), 2, "a step that waits for a failed request goes on");
    }
}
