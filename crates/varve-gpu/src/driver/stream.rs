//! Queues of work: streams, the events that order them, and the graphs captured from them.

use std::cell::RefCell;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};

use super::api::Status;
use super::error::check;
use super::{Context, Error, Function, Module, Result, Vendor, cuda, hip};

/// The shape of one kernel launch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Launch {
    /// Blocks along x, y and z; none may be zero.
    pub grid: [u32; 3],
    /// Threads in a block.
    pub threads: u32,
    /// Dynamic shared memory of a block.
    pub shared_bytes: u32,
    /// From sm_90 on, lets the kernel start before the one ahead of it ends. It must then call
    /// `wait_for_inputs()` before it touches anything that one uses.
    pub overlap: bool,
}

thread_local! {
    /// The modules that this thread's open capture has launched from, for its graph to keep loaded.
    static CAPTURED: RefCell<Option<Vec<Module>>> = const { RefCell::new(None) };
}

/// An ordered queue of work that never waits for the default stream.
#[derive(Debug)]
pub struct Stream {
    context: Arc<Context>,
    raw: sys::CUstream,
}

// SAFETY: the driver lets any thread use a stream, and locks it internally.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    /// Creates an empty stream.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        context.bind()?;
        let mut raw = null_mut();
        // SAFETY: a context is bound and `raw` is writable.
        unsafe {
            call!(
                context.vendor(),
                cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)
            )?
        };
        Ok(Self { context: context.clone(), raw })
    }

    /// The context that the stream belongs to.
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// Queues a copy from the host to the GPU.
    ///
    /// # Safety
    /// `from` must stay readable for `len` bytes until the copy has run, at every replay if captured.
    pub unsafe fn copy_to_device(&self, to: u64, from: *const u8, len: usize) -> Result<()> {
        self.context.bind()?;
        // SAFETY: the caller vouches for the host range and the driver checks the other.
        unsafe { call!(self.context.vendor(), cuMemcpyHtoDAsync_v2(to, from.cast(), len, self.raw)) }
    }

    /// Queues a copy from the GPU to the host.
    ///
    /// # Safety
    /// `to` must stay writable for `len` bytes, and unused, until the copy has run, at every replay if
    /// captured.
    pub unsafe fn copy_to_host(&self, to: *mut u8, from: u64, len: usize) -> Result<()> {
        self.context.bind()?;
        // SAFETY: the caller vouches for the host range and the driver checks the other.
        unsafe { call!(self.context.vendor(), cuMemcpyDtoHAsync_v2(to.cast(), from, len, self.raw)) }
    }

    /// Queues a copy between two addresses as GPUs see them: VRAM of any GPU, or mapped host memory.
    pub fn copy(&self, to: u64, from: u64, len: usize) -> Result<()> {
        self.context.bind()?;
        // SAFETY: no Rust reference covers memory that a GPU may write.
        unsafe {
            match self.context.vendor() {
                Vendor::Nvidia => call!(Vendor::Nvidia, cuMemcpyAsync(to, from, len, self.raw)),
                Vendor::Amd => hip::copy(to, from, len, self.raw),
            }
        }
    }

    /// Copies `bytes` to the GPU after the queued work, and waits.
    pub fn upload(&self, to: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: `bytes` is borrowed until the wait ends; in a capture the wait fails and voids the graph.
        unsafe { self.copy_to_device(to, bytes.as_ptr(), bytes.len())? };
        self.synchronize()
    }

    /// Fills `bytes` from the GPU after the queued work, and waits.
    pub fn download(&self, from: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: `bytes` is borrowed until the wait ends; in a capture the wait fails and voids the graph.
        unsafe { self.copy_to_host(bytes.as_mut_ptr(), from, bytes.len())? };
        self.synchronize()
    }

    /// Queues a store of `value` to `words` consecutive 32-bit words.
    pub fn fill(&self, to: u64, value: u32, words: usize) -> Result<()> {
        self.context.bind()?;
        // SAFETY: no Rust reference covers memory that a GPU may write.
        unsafe { call!(self.context.vendor(), cuMemsetD32Async(to, value.cast_signed(), words, self.raw)) }
    }

    /// Queues a kernel. `args` holds the bytes of its one argument, padding included.
    pub fn launch(&self, kernel: &Function, launch: Launch, args: &[u8]) -> Result<()> {
        self.context.bind()?;
        CAPTURED.with_borrow_mut(|modules| modules.iter_mut().for_each(|m| m.push(kernel.module.clone())));
        let overlap = launch.overlap && self.context.info().architecture.target().has_overlap();
        // SAFETY: both handles are alive, and the context is bound.
        let launched = unsafe {
            match self.context.vendor() {
                Vendor::Nvidia => cuda::launch(kernel.raw, self.raw, Launch { overlap, ..launch }, args),
                Vendor::Amd => hip::launch(kernel.raw, self.raw, launch, args),
            }
        };
        launched.map_err(|error| error.for_kernel(kernel.name()))
    }

    /// Makes `event` stand for the work queued so far. Both must belong to one GPU.
    pub fn record(&self, event: &Event) -> Result<()> {
        self.context.bind()?;
        // SAFETY: both handles are alive.
        unsafe { call!(self.context.vendor(), cuEventRecord(event.raw, self.raw)) }
    }

    /// Holds later work back until what `event` stands for at this moment is done, on whichever GPU.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.context.bind()?;
        // SAFETY: both handles are alive.
        unsafe { call!(self.context.vendor(), cuStreamWaitEvent(self.raw, event.raw, 0)) }
    }

    /// Waits for the queued work.
    pub fn synchronize(&self) -> Result<()> {
        self.context.bind()?;
        // SAFETY: the handle is alive.
        unsafe { call!(self.context.vendor(), cuStreamSynchronize(self.raw)) }
    }

    /// Hands the queued work to the GPU without waiting for it. Under Windows the driver otherwise holds launches back
    /// until it has a batch of them, or until somebody waits.
    pub fn flush(&self) -> Result<()> {
        self.is_done().map(drop)
    }

    /// Whether the queued work is done.
    pub fn is_done(&self) -> Result<bool> {
        self.context.bind()?;
        // SAFETY: the handle is alive.
        is_ready(self.context.vendor(), unsafe { status!(self.context.vendor(), cuStreamQuery(self.raw)) }?)
    }

    /// Turns what `queue` puts on this stream into a graph, without running it.
    ///
    /// Another stream becomes a branch by waiting for an event recorded here, and must be joined the same
    /// way before `queue` returns. Meanwhile this thread may not allocate, free or wait.
    pub fn capture<E: From<Error>>(
        &self,
        queue: impl FnOnce() -> std::result::Result<(), E>,
    ) -> std::result::Result<Graph, E> {
        self.context.bind()?;
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the handle is alive.
        unsafe { call!(self.context.vendor(), cuStreamBeginCapture_v2(self.raw, mode))? };
        let outer = CAPTURED.replace(Some(Vec::new()));
        let queued = queue();
        let graph = self.end_capture(CAPTURED.replace(outer).unwrap_or_default());
        queued?;
        Ok(graph?)
    }

    fn end_capture(&self, modules: Vec<Module>) -> Result<Graph> {
        self.context.bind()?;
        let mut template = null_mut();
        let mut raw = null_mut();
        // SAFETY: this thread began the capture; an executable graph does not need its template.
        unsafe {
            call!(self.context.vendor(), cuStreamEndCapture(self.raw, &mut template))?;
            let instantiated =
                call!(self.context.vendor(), cuGraphInstantiateWithFlags(&mut raw, template, 0));
            call!(self.context.vendor(), cuGraphDestroy(template))?;
            instantiated?;
        }
        let graph = Graph { context: self.context.clone(), raw, _modules: modules };
        // SAFETY: both handles are alive. Uploading here keeps allocation out of the first launch.
        unsafe { call!(self.context.vendor(), cuGraphUpload(raw, self.raw))? };
        Ok(graph)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours; the driver finishes its work first.
        self.context.release(|| unsafe { call!(self.context.vendor(), cuStreamDestroy_v2(self.raw)) });
    }
}

/// Work that is pending is the usual answer to a poll, so no error is built for it.
fn is_ready(vendor: Vendor, (call, status): (&str, Status)) -> Result<bool> {
    if status == CUresult::CUDA_ERROR_NOT_READY as Status {
        return Ok(false);
    }
    check(vendor, (call, status)).map(|()| true)
}

/// A point in a stream. One that was never recorded counts as done.
#[derive(Debug)]
pub struct Event {
    context: Arc<Context>,
    raw: sys::CUevent,
}

// SAFETY: the driver lets any thread use an event, and locks it internally.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    /// An event for ordering only, which is the cheaper kind.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Self::create(context, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)
    }

    /// An event for which a thread sleeps rather than spins, so that it leaves its core to the CPU's workers.
    pub fn blocking(context: &Arc<Context>) -> Result<Self> {
        use sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
        Self::create(context, CU_EVENT_BLOCKING_SYNC as u32 | CU_EVENT_DISABLE_TIMING as u32)
    }

    /// An event that also notes when the GPU reached it.
    #[cfg(test)]
    pub fn timed(context: &Arc<Context>) -> Result<Self> {
        Self::create(context, sys::CUevent_flags::CU_EVENT_DEFAULT as u32)
    }

    fn create(context: &Arc<Context>, flags: u32) -> Result<Self> {
        context.bind()?;
        let mut raw = null_mut();
        // SAFETY: a context is bound and `raw` is writable.
        unsafe { call!(context.vendor(), cuEventCreate(&mut raw, flags))? };
        Ok(Self { context: context.clone(), raw })
    }

    /// Waits until the GPU has reached the event.
    pub fn synchronize(&self) -> Result<()> {
        self.context.bind()?;
        // SAFETY: the handle is alive.
        unsafe { call!(self.context.vendor(), cuEventSynchronize(self.raw)) }
    }

    /// Whether the GPU has reached the event.
    pub fn is_done(&self) -> Result<bool> {
        self.context.bind()?;
        // SAFETY: the handle is alive.
        is_ready(self.context.vendor(), unsafe { status!(self.context.vendor(), cuEventQuery(self.raw)) }?)
    }

    /// Waits for this event and gives the milliseconds since `start`. Both must be timed.
    #[cfg(test)]
    pub fn elapsed_ms(&self, start: &Event) -> Result<f32> {
        self.synchronize()?;
        let mut elapsed = 0.0;
        // SAFETY: both handles are alive and `elapsed` is writable.
        unsafe { call!(self.context.vendor(), cuEventElapsedTime(&mut elapsed, start.raw, self.raw))? };
        Ok(elapsed)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours; the driver keeps it until pending waits are over.
        self.context.release(|| unsafe { call!(self.context.vendor(), cuEventDestroy_v2(self.raw)) });
    }
}

/// Captured work, ready to replay. It keeps its kernels loaded, but not the buffers that they use.
#[derive(Debug)]
pub struct Graph {
    context: Arc<Context>,
    raw: sys::CUgraphExec,
    _modules: Vec<Module>,
}

// SAFETY: a graph may move between threads. The driver does not lock it, so it is not `Sync`.
unsafe impl Send for Graph {}

impl Graph {
    /// Queues one replay.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        self.context.bind()?;
        // SAFETY: both handles are alive.
        unsafe { call!(self.context.vendor(), cuGraphLaunch(self.raw, stream.raw)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours; the driver keeps it until pending replays are over.
        self.context.release(|| unsafe { call!(self.context.vendor(), cuGraphExecDestroy(self.raw)) });
    }
}
