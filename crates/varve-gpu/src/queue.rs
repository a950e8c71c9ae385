//! Launches calls on a stage's main stream, and times them when a profile is being taken.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

use varve_device::{DeviceError, KernelTime};

use crate::Result;
use crate::driver::{Buffer, Context, Event, Graph, Launch, Stream};
use crate::kernels::{LoadedKernels, TooLarge};
use crate::lower::{Call, MAX_PROFILED_CALLS, Order};

/// The value of a time stamp that no kernel has written.
const UNSTAMPED: u64 = u64::MAX;

/// A stage's main stream with its kernels.
pub struct Queue {
    pub stream: Stream,
    pub profiling: bool,
    /// Stands for a graph's branch during its capture.
    branch: Stream,
    kernels: LoadedKernels,
    can_overlap: bool,
    /// When each call of the step began its work, in nanoseconds.
    stamps: Buffer,
    /// The calls that have been given a stamp, in the order of their stamps.
    stamped: Vec<KernelTime>,
    times: Vec<KernelTime>,
}

impl Queue {
    pub fn new(context: &Arc<Context>, kernels: LoadedKernels) -> Result<Self> {
        let queue = Queue {
            stream: Stream::new(context)?,
            profiling: false,
            branch: Stream::new(context)?,
            can_overlap: kernels.target.has_overlap(),
            kernels,
            stamps: Buffer::new(context, MAX_PROFILED_CALLS * size_of::<u64>())?,
            stamped: Vec::new(),
            times: Vec::new(),
        };
        queue.clear_stamps(MAX_PROFILED_CALLS)?;
        Ok(queue)
    }

    /// Launches a call that starts once everything before it on `stream` has ended.
    pub fn launch_on(&self, stream: &Stream, call: &Call) -> Result<()> {
        self.launch(stream, call, false)
    }

    /// Launches a call that may start early, on a GPU which can. The kernel then waits for its inputs by itself.
    fn launch_overlapped(&self, call: &Call) -> Result<()> {
        self.launch(&self.stream, call, self.can_overlap)
    }

    fn launch(&self, stream: &Stream, call: &Call, overlap: bool) -> Result<()> {
        let too_large =
            |error: TooLarge| DeviceError::Unsupported(format!("kernel {}: {error}", call.kernel));
        let narrow = |number: usize| TooLarge::check(number).map_err(too_large);
        let [x, y, z] = call.grid;
        let spreading_bytes = if overlap && call.is_spread { self.spreading_bytes(x * y * z) } else { 0 };
        let launch = Launch {
            grid: [narrow(x)?, narrow(y)?, narrow(z)?],
            threads: narrow(call.threads)?,
            shared_bytes: narrow(call.shared_bytes.max(spreading_bytes))?,
            overlap,
        };
        let args = call.args.as_ref().map_err(|&error| too_large(error))?;
        Ok(stream.launch(self.kernels.get(&call.variant, call.kernel)?, launch, args)?)
    }

    /// The blocks of a kernel that starts early are packed onto as few SMs as can hold them. With this much shared
    /// memory each, no SM can hold more than its share of them.
    fn spreading_bytes(&self, blocks: usize) -> usize {
        let gpu = self.stream.context().info();
        gpu.max_shared_bytes as usize / (blocks.div_ceil(gpu.sm_count as usize) + 1)
    }

    /// Turns the calls into a CUDA graph, with the dependencies that their [`Order`] states. A graph ends only when its
    /// branch has, so a call need not wait for a branch in an earlier graph.
    pub fn capture(&self, calls: &[Call]) -> Result<Graph> {
        let context = self.stream.context();
        let fork = Event::new(context)?;
        // For each kernel on the branch, the end of its latest call, and whether the chain has yet to wait for that.
        let mut branch_ends = HashMap::new();
        for call in calls.iter().filter(|call| call.order == Order::Branch) {
            if !branch_ends.contains_key(call.kernel) {
                branch_ends.insert(call.kernel, (Event::new(context)?, Cell::new(false)));
            }
        }
        let join = |kernel: &str| match branch_ends.get(kernel) {
            Some((end, is_open)) if is_open.replace(false) => self.stream.wait(end),
            _ => Ok(()),
        };
        let launch = |call: &Call| match call.order {
            Order::Main => self.launch_overlapped(call),
            Order::Branch => {
                self.stream.record(&fork)?;
                self.branch.wait(&fork)?;
                self.launch_on(&self.branch, call)?;
                let (end, is_open) = &branch_ends[call.kernel];
                is_open.set(true);
                Ok(self.branch.record(end)?)
            }
            Order::AfterBranch(kernel) => {
                join(kernel)?;
                self.launch_overlapped(call)
            }
        };
        self.stream.capture(|| {
            calls.iter().try_for_each(launch)?;
            Ok(branch_ends.keys().try_for_each(|kernel| join(kernel))?)
        })
    }

    /// Gives each call a place for its time stamp, if a profile is being taken.
    pub fn stamp(&mut self, calls: &mut [Call]) {
        if !self.profiling {
            return;
        }
        for call in calls.iter_mut().take(MAX_PROFILED_CALLS - self.stamped.len()) {
            let Ok(args) = &mut call.args else { continue };
            // Every argument struct starts with this pointer.
            let address = self.stamps.address() + (self.stamped.len() * size_of::<u64>()) as u64;
            args[..size_of_val(&address)].copy_from_slice(&address.to_ne_bytes());
            let name = match call.label {
                "" => call.kernel.to_owned(),
                label => format!("{}: {label}", call.kernel),
            };
            self.stamped.push(KernelTime {
                name,
                calls: 1,
                seconds: 0.0,
                weight_bytes: call.weight_bytes as u64,
            });
        }
    }

    /// Launches the calls one after the other.
    pub fn submit(&mut self, mut calls: Vec<Call>) -> Result<()> {
        self.stamp(&mut calls);
        for call in &calls {
            self.launch_on(&self.stream, call)?;
            // The watchdog times a whole batch of launches, so each is handed over by itself.
            if self.stream.context().info().has_watchdog {
                self.stream.flush()?;
            }
        }
        Ok(())
    }

    /// Waits for the stream, and charges each stamped call with the time until the next one began.
    pub fn finish(&mut self) -> Result<()> {
        self.stream.synchronize()?;
        if self.stamped.is_empty() {
            return Ok(());
        }
        let mut stamps = vec![0u64; self.stamped.len()];
        self.stream.download(self.stamps.address(), bytemuck::cast_slice_mut(&mut stamps))?;
        self.clear_stamps(stamps.len())?;
        let begun: Vec<_> =
            self.stamped.drain(..).zip(stamps).filter(|(_, stamp)| *stamp != UNSTAMPED).collect();
        for [(call, start), (_, next_start)] in begun.array_windows() {
            let seconds = next_start.saturating_sub(*start) as f64 * 1e-9;
            KernelTime { seconds, ..call.clone() }.add_to(&mut self.times);
        }
        Ok(())
    }

    fn clear_stamps(&self, count: usize) -> Result<()> {
        Ok(self.stream.fill(self.stamps.address(), UNSTAMPED as u32, 2 * count)?)
    }

    pub fn take_profile(&mut self) -> Vec<KernelTime> {
        std::mem::take(&mut self.times)
    }
}
