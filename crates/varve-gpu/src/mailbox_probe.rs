//! Finds out whether a running kernel and the host see each other's writes to mapped memory, which not every driver
//! promises. The answer chooses the stage's [`MissPath`](crate::lower::MissPath).

use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;

use varve_device::Program;
use varve_device::mailbox::Header;

use crate::Result;
use crate::driver::Mapped;
use crate::lower::probe_mailbox;
use crate::queue::Queue;

/// On a busy PC this thread may not get to run before the kernel gives up.
const TRIES: usize = 4;

pub fn can_kernels_wait(queue: &Queue, program: &Program) -> Result<bool> {
    let mut memory = Mapped::new(queue.stream.context(), size_of::<Header>())?;
    for _ in 0..TRIES {
        memory.write(0, &[0u8; size_of::<Header>()]);
        // SAFETY: the memory is page-aligned and outlives the reference, and the kernel accesses it atomically.
        let header: &Header = unsafe { &*memory.pointer(0, size_of::<Header>()).cast() };
        queue.launch_on(&queue.stream, &probe_mailbox(program, memory.address(0)))?;
        while !queue.stream.is_done()? {
            header.response.store(header.request.load(Acquire), Release);
            thread::yield_now();
        }
        if header.expired.load(Acquire) == 0 && header.response.load(Acquire) != 0 {
            return Ok(true);
        }
    }
    tracing::info!(
        "a running kernel does not see the host's writes, so the host waits for the CPU's experts"
    );
    Ok(false)
}
