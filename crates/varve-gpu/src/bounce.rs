//! Copies experts to the GPU: straight from pinned RAM, or through a pinned buffer from anywhere else.

use std::io;
use std::sync::Arc;

use varve_device::{DeviceError, ExpertHost};

use crate::Result;
use crate::args::Address;
use crate::cache::Expert;
use crate::driver::{Context, Event, Stream};
use crate::memory::Mapped;

pub fn read_failed(error: io::Error) -> DeviceError {
    DeviceError::Failed(format!("cannot read experts from the model file: {error}"))
}

/// Two buffers, so that one is filled while the other crosses PCIe.
pub struct Bounce {
    buffers: [(Mapped, Event); 2],
    bytes: usize,
}

impl Bounce {
    /// With buffers of about `wanted` bytes, as far as some of `experts` need them.
    pub fn new<'a>(
        context: &Arc<Context>,
        experts: impl IntoIterator<Item = &'a Expert>,
        wanted: usize,
    ) -> Result<Self> {
        let sizes: Vec<_> = experts
            .into_iter()
            .filter(|expert| expert.host_address == 0)
            .map(|expert| expert.bytes)
            .collect();
        let bytes = sizes.iter().copied().fold(wanted.min(sizes.iter().sum()), usize::max);
        let buffer = || Result::Ok((Mapped::new(context, bytes)?, Event::new(context)?));
        Ok(Bounce { buffers: [buffer()?, buffer()?], bytes })
    }

    /// Starts the copies of some experts of one layer, each to its address.
    pub fn copy(
        &mut self,
        stream: &Stream,
        host: &dyn ExpertHost,
        experts: &[(Expert, Address)],
    ) -> Result<()> {
        let Some(&(Expert { layer, bytes, .. }, _)) = experts.first() else { return Ok(()) };
        let (pinned, others): (Vec<_>, Vec<_>) =
            experts.iter().partition(|(expert, _)| expert.host_address != 0);
        copy_joined(
            stream,
            bytes,
            pinned.iter().map(|(expert, to): &(Expert, Address)| [*to, expert.host_address]).collect(),
        )?;
        for batch in others.chunks((self.bytes / bytes).max(1)) {
            self.buffers.swap(0, 1);
            let (buffer, is_free) = &mut self.buffers[0];
            is_free.synchronize()?;
            let indices: Vec<_> = batch.iter().map(|(expert, _)| expert.index).collect();
            host.read(layer, &indices, buffer.slice(0, batch.len() * bytes)).map_err(read_failed)?;
            copy_joined(
                stream,
                bytes,
                batch.iter().enumerate().map(|(at, (_, to))| [*to, buffer.address(at * bytes)]).collect(),
            )?;
            stream.record(is_free)?;
        }
        Ok(())
    }
}

impl Drop for Bounce {
    fn drop(&mut self) {
        // After a failed read, the other buffer may still be crossing PCIe.
        self.buffers.iter().for_each(|(_, is_free)| drop(is_free.synchronize()));
    }
}

/// Copies `bytes` for each (to, from), with neighbours in one transfer.
fn copy_joined(stream: &Stream, bytes: usize, pairs: Vec<[Address; 2]>) -> Result<()> {
    let mut runs = pairs.chunk_by(|a, b| a.map(|address| address + bytes as u64) == *b);
    Ok(runs.try_for_each(|run| stream.copy(run[0][0], run[0][1], run.len() * bytes))?)
}
