//! Measures a GPU's memory and its PCIe link with plain copies, which need no kernel.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Buffer, Context, HostBuffer, Result, Stream};

const PCIE_BYTES: usize = 32 << 20;
/// Well above any GPU's L2 cache.
const VRAM_BYTES: u64 = 256 << 20;
/// An idle GPU and its PCIe link run at lower clocks, and get this long to wake.
const WARM_UP: Duration = Duration::from_millis(60);

/// Bytes a second from pinned RAM to the GPU.
pub fn pcie_rate(context: &Arc<Context>) -> Result<f64> {
    let (from, to) = (HostBuffer::new(context, PCIE_BYTES)?, Buffer::new(context, PCIE_BYTES)?);
    best_rate(context, to.address(), from.address(), PCIE_BYTES)
}

/// Bytes a second that a copy within VRAM reads and writes.
pub fn vram_rate(context: &Arc<Context>) -> Result<f64> {
    let bytes = VRAM_BYTES.min(context.memory()?.0 / 4) as usize;
    let (from, to) = (Buffer::new(context, bytes)?, Buffer::new(context, bytes)?);
    Ok(2.0 * best_rate(context, to.address(), from.address(), bytes)?)
}

fn best_rate(context: &Arc<Context>, to: u64, from: u64, bytes: usize) -> Result<f64> {
    let (stream, begun, mut rates) = (Stream::new(context)?, Instant::now(), Vec::new());
    while rates.len() < 2 || begun.elapsed() < WARM_UP {
        let start = Instant::now();
        stream.copy(to, from, bytes)?;
        stream.synchronize()?;
        rates.push(bytes as f64 / start.elapsed().as_secs_f64());
    }
    Ok(rates.into_iter().fold(1.0, f64::max))
}
