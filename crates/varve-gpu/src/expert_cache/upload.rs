//! Copies experts to the GPU: straight from pinned RAM, or through a pinned staging buffer from anywhere else.

use std::io;
use std::sync::Arc;

use varve_device::{DeviceError, ExpertHost};

use super::expert::Expert;
use crate::Result;
use crate::driver::{Context, Event, Mapped, Stream};
use crate::kernels::Address;

pub fn read_failed(error: io::Error) -> DeviceError {
    DeviceError::Failed(format!("cannot read experts from the model file: {error}"))
}

struct StagingBuffer {
    memory: Mapped,
    /// Recorded after the last copy out of it.
    is_free: Event,
}

#[derive(Clone, Copy)]
struct Transfer {
    to: Address,
    from: Address,
}

pub struct ExpertUploader {
    /// One is filled while the other crosses PCIe.
    staging: [StagingBuffer; 2],
    staging_bytes: usize,
}

impl ExpertUploader {
    /// For some of `experts`. Its staging buffers have about `wanted_bytes` each, as far as those experts need them.
    pub fn new<'a>(
        context: &Arc<Context>,
        experts: impl IntoIterator<Item = &'a Expert>,
        wanted_bytes: usize,
    ) -> Result<Self> {
        let unpinned = experts.into_iter().filter(|expert| !expert.is_pinned());
        let sizes: Vec<_> = unpinned.map(|expert| expert.bytes).collect();
        let largest = sizes.iter().copied().max().unwrap_or(0);
        let staging_bytes = wanted_bytes.min(sizes.iter().sum()).max(largest);
        let buffer = || {
            Result::Ok(StagingBuffer {
                memory: Mapped::new(context, staging_bytes)?,
                is_free: Event::new(context)?,
            })
        };
        Ok(ExpertUploader { staging: [buffer()?, buffer()?], staging_bytes })
    }

    /// Starts the copies of some experts of one set, each to its address.
    pub fn upload(
        &mut self,
        stream: &Stream,
        host: &dyn ExpertHost,
        experts: &[(Expert, Address)],
    ) -> Result<()> {
        let Some(&(Expert { set, bytes, .. }, _)) = experts.first() else { return Ok(()) };
        let mut direct = Vec::new();
        let mut staged = Vec::new();
        for &(expert, to) in experts {
            if expert.is_pinned() {
                direct.push(Transfer { to, from: expert.host_address });
            } else {
                staged.push((expert.index, to));
            }
        }
        copy_joined(stream, bytes, &direct)?;

        for batch in staged.chunks((self.staging_bytes / bytes).max(1)) {
            self.staging.swap(0, 1);
            let StagingBuffer { memory, is_free } = &mut self.staging[0];
            is_free.synchronize()?;
            let indices: Vec<_> = batch.iter().map(|&(index, _)| index).collect();
            // SAFETY: only the copies below read this buffer, and the event has followed the last of them.
            let buffer = unsafe { memory.as_slice(batch.len() * bytes) };
            host.read(set, &indices, buffer).map_err(read_failed)?;
            let transfer = |(place, &(_, to)): (usize, &(usize, Address))| Transfer {
                to,
                from: memory.address(place * bytes),
            };
            let copied =
                copy_joined(stream, bytes, &batch.iter().enumerate().map(transfer).collect::<Vec<_>>());
            // Even if one copy has failed, those before it may be under way.
            stream.record(is_free)?;
            copied?;
        }
        Ok(())
    }
}

impl Drop for ExpertUploader {
    fn drop(&mut self) {
        // After a failed read, the other buffer may still be crossing PCIe.
        for buffer in &self.staging {
            let _ = buffer.is_free.synchronize();
        }
    }
}

/// Copies `bytes` for each transfer. Those that are adjacent on both sides become one.
fn copy_joined(stream: &Stream, bytes: usize, transfers: &[Transfer]) -> Result<()> {
    let are_adjacent =
        |a: &Transfer, b: &Transfer| a.to + bytes as u64 == b.to && a.from + bytes as u64 == b.from;
    for joined in transfers.chunk_by(are_adjacent) {
        stream.copy(joined[0].to, joined[0].from, joined.len() * bytes)?;
    }
    Ok(())
}
