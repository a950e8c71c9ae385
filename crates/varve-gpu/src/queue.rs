//! Puts calls on a stream, and times them when asked to.

use std::collections::HashMap;
use std::sync::Arc;

use varve_device::KernelTime;

use crate::Result;
use crate::driver::{Buffer, Capability, Context, Event, Graph, Launch, Stream};
use crate::lower::{Call, Order};
use crate::modules::Kernels;

/// Calls of one step that a profile can hold.
const MAX_STAMPS: usize = 1 << 15;

/// A stage's main stream with its kernels.
pub struct Queue {
    pub stream: Stream,
    pub profiling: bool,
    kernels: Kernels,
    /// Whether the kernels wait for their inputs by themselves, so that one may start early.
    can_overlap: bool,
    /// When each call of the step began its work, in nanoseconds.
    stamps: Buffer,
    stamped: Vec<KernelTime>,
    times: Vec<KernelTime>,
}

impl Queue {
    pub const VRAM_BYTES: usize = 8 * MAX_STAMPS;

    pub fn new(context: &Arc<Context>, kernels: Kernels) -> Result<Self> {
        let (stream, stamps) = (Stream::new(context)?, Buffer::new(context, Self::VRAM_BYTES)?);
        stream.fill(stamps.address(), u32::MAX, Self::VRAM_BYTES / 4)?;
        let can_overlap = kernels.target.capability() >= Capability(90);
        Ok(Queue {
            stream,
            profiling: false,
            kernels,
            can_overlap,
            stamps,
            stamped: Vec::new(),
            times: Vec::new(),
        })
    }

    /// With `overlap`, a GPU that can will start the call before the one before it has ended.
    pub fn launch_on(&self, stream: &Stream, call: &Call, overlap: bool) -> Result<()> {
        let launch = Launch {
            grid: call.grid.map(|size| size as u32),
            threads: call.threads as u32,
            shared_bytes: call.shared_bytes as u32,
            overlap: overlap && self.can_overlap,
        };
        Ok(stream.launch(self.kernels.get(&call.variant, call.kernel)?, launch, &call.args)?)
    }

    /// Turns the calls into a graph, in which each may overlap the end of the one before. Their [`Order`] forks
    /// and joins one branch.
    pub fn capture(&self, calls: &[Call]) -> Result<Graph> {
        let context = self.stream.context();
        let (branch, fork, mut ends) = (Stream::new(context)?, Event::new(context)?, HashMap::new());
        for call in calls.iter().filter(|call| call.order == Order::Aside) {
            if !ends.contains_key(call.kernel) {
                ends.insert(call.kernel, Event::new(context)?);
            }
        }
        let launch = |call: &Call| match call.order {
            Order::InLine => self.launch_on(&self.stream, call, true),
            Order::Aside => {
                self.stream.record(&fork)?;
                branch.wait(&fork)?;
                self.launch_on(&branch, call, false)?;
                Ok(branch.record(&ends[call.kernel])?)
            }
            Order::After(kernel) => {
                self.stream.wait(&ends[kernel])?;
                self.launch_on(&self.stream, call, true)
            }
        };
        self.stream.capture(|| calls.iter().try_for_each(launch))
    }

    /// Gives each call a place for its time stamp, if a profile is being taken.
    pub fn stamp(&mut self, calls: &mut [Call]) {
        for call in calls.iter_mut().take(if self.profiling { MAX_STAMPS - self.stamped.len() } else { 0 }) {
            let address = self.stamps.address() + 8 * self.stamped.len() as u64;
            call.args[..8].copy_from_slice(&address.to_ne_bytes());
            let name = if call.label.is_empty() {
                call.kernel.to_owned()
            } else {
                format!("{}: {}", call.kernel, call.label)
            };
            self.stamped.push(KernelTime {
                name,
                calls: 1,
                seconds: 0.0,
                weight_bytes: call.weight_bytes as u64,
            });
        }
    }

    /// Launches the calls one after the other, and empties the list.
    pub fn submit(&mut self, calls: &mut Vec<Call>) -> Result<()> {
        self.stamp(calls);
        calls.drain(..).try_for_each(|call| self.launch_on(&self.stream, &call, false))
    }

    /// Waits for the stream, and charges each stamped call with the time until the next one began.
    pub fn finish(&mut self) -> Result<()> {
        self.stream.synchronize()?;
        if self.stamped.is_empty() {
            return Ok(());
        }
        let mut stamps = vec![0u64; self.stamped.len()];
        self.stream.download(self.stamps.address(), bytemuck::cast_slice_mut(&mut stamps))?;
        self.stream.fill(self.stamps.address(), u32::MAX, 2 * stamps.len())?;
        let begun: Vec<_> =
            self.stamped.drain(..).zip(stamps).filter(|(_, stamp)| *stamp != u64::MAX).collect();
        for pair in begun.windows(2) {
            let seconds = pair[1].1.saturating_sub(pair[0].1) as f64 * 1e-9;
            KernelTime { seconds, ..pair[0].0.clone() }.add_to(&mut self.times);
        }
        Ok(())
    }

    pub fn take_profile(&mut self) -> Vec<KernelTime> {
        std::mem::take(&mut self.times)
    }
}
