//! The kernel that finds out whether a GPU can wait for the CPU.

use varve_device::Program;

use super::call::Call;
use crate::kernels::mailbox::{PROBE_MAILBOX, ProbeArgs};
use crate::kernels::{Address, constants};

/// Far longer than a round trip, and far shorter than a display's watchdog allows.
const TIMEOUT_MS: usize = 250;

/// `header` is a zeroed mailbox header in mapped memory.
pub fn probe_mailbox(program: &Program, header: Address) -> Call {
    let args = ProbeArgs { header, timeout_ms: TIMEOUT_MS };
    Call::new(PROBE_MAILBOX, constants!(HIDDEN = program.hidden), [1, 1, 1], 32, args)
}
