//! The mailbox through which a card hands expert misses to the CPU, without the driver.
//!
//! It lies in host memory that the card has mapped. The card writes a layer's misses and their inputs, then
//! a new number to `request`. The CPU writes the outputs, then the same number to `response`. So each side
//! touches the buffers only in its turn. The card's half is varve-cuda's `mailbox.cuh`.

use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, slice};

use crate::{ExpertHost, ExpertMiss};

/// The start of a mailbox. The two sides write different cache lines.
#[repr(C)]
#[derive(Debug, Default)]
struct Header {
    request: AtomicU32,
    layer: AtomicU32,
    misses: AtomicU32,
    /// Set by the card when it has given up waiting.
    expired: AtomicU32,
    padding: [u32; 28],
    response: AtomicU32,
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
    /// The whole.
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

    /// Whether the card gave up waiting for an answer.
    pub fn has_expired(&self) -> bool {
        self.header().expired.load(Ordering::Acquire) != 0
    }

    /// Computes misses from the mailbox's inputs into its outputs.
    ///
    /// # Safety
    /// Nobody else may use the inputs or the outputs meanwhile.
    pub unsafe fn compute(
        &self,
        host: &dyn ExpertHost,
        layer: usize,
        misses: &[ExpertMiss],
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
        host.compute(layer, misses, inputs, outputs)
    }

    /// Answers the open request, if there is one. It does so even after a failure, so that the card can drain.
    fn answer(&self, host: &dyn ExpertHost, shared: &Shared) -> bool {
        let header = self.header();
        let request = header.request.load(Ordering::Acquire);
        if request == header.response.load(Ordering::Relaxed) {
            return false;
        }
        let count = (header.misses.load(Ordering::Relaxed) as usize).min(self.layout.capacity);
        // SAFETY: an open request makes it the CPU's turn, and the list has room for `capacity` misses.
        unsafe {
            let misses = slice::from_raw_parts(self.start.add(self.layout.misses).cast(), count);
            if let Err(error) = self.compute(host, header.layer.load(Ordering::Relaxed) as usize, misses) {
                *shared.failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
            }
        }
        header.response.store(request, Ordering::Release);
        true
    }
}

const IDLE: u8 = 0;
const STEP_RUNNING: u8 = 1;
const STOPPING: u8 = 2;

/// How long the server stays awake after a step, since the next one usually follows at once.
const LINGER: Duration = Duration::from_millis(2);

#[derive(Debug)]
struct Shared {
    state: AtomicU8,
    failure: Mutex<Option<io::Error>>,
}

/// The thread that answers a mailbox. It never calls the driver, so a card that waits for it cannot deadlock.
#[derive(Debug)]
pub struct MissServer {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl MissServer {
    /// Starts the thread, asleep.
    pub fn start(mailbox: Mailbox, host: Arc<dyn ExpertHost>) -> io::Result<Self> {
        let shared = Arc::new(Shared { state: AtomicU8::new(IDLE), failure: Mutex::new(None) });
        let own = Arc::clone(&shared);
        let thread = thread::Builder::new().name("varve-misses".into()).spawn(move || {
            loop {
                match own.state.load(Ordering::Acquire) {
                    IDLE => thread::park(),
                    STEP_RUNNING => host.while_awake(&mut || serve(&mailbox, &*host, &own)),
                    _ => return,
                }
            }
        })?;
        Ok(MissServer { shared, thread: Some(thread) })
    }

    /// Has the mailbox watched while `step` runs.
    pub fn during<T>(&self, step: impl FnOnce() -> T) -> T {
        self.signal(STEP_RUNNING);
        let result = step();
        self.shared.state.store(IDLE, Ordering::Release);
        result
    }

    /// Why some answer since the last call was wrong, if one was.
    pub fn take_failure(&self) -> Option<io::Error> {
        self.shared.failure.lock().unwrap_or_else(PoisonError::into_inner).take()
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
            // A panic there has already shown as an expired wait.
            let _ = thread.join();
        }
    }
}

fn serve(mailbox: &Mailbox, host: &dyn ExpertHost, shared: &Shared) {
    let mut last_running = Instant::now();
    while last_running.elapsed() < LINGER {
        for _ in 0..512 {
            if !mailbox.answer(host, shared) {
                std::hint::spin_loop();
            }
        }
        // Gives way where there are fewer cores than busy threads.
        thread::yield_now();
        match shared.state.load(Ordering::Acquire) {
            STEP_RUNNING => last_running = Instant::now(),
            STOPPING => return,
            _ => {}
        }
    }
}
