//! Survives the SIGBUS that reading a mapped file raises if the file has shrunk or its disk fails.
//!
//! The handler replaces the whole mapping by zero pages and counts the fault, and the read continues. A signal handler
//! may not take a lock, so it finds the mapping in a linked list that only grows, and whose entries are reused.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{io, iter, mem, ptr, thread};

#[derive(Default)]
struct Entry {
    /// Null while the entry is vacant. It is set last.
    end: AtomicPtr<u8>,
    start: AtomicPtr<u8>,
    /// The handler increments `begun` before it maps the zeros, and `ended` afterwards.
    begun: AtomicU64,
    ended: AtomicU64,
    next: OnceLock<Box<Entry>>,
}

static FIRST: OnceLock<Box<Entry>> = OnceLock::new();
/// The SIGBUS action that was installed before this one.
static PREVIOUS_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

/// Keeps a mapping in the handler's list.
pub struct Watch {
    entry: &'static Entry,
    /// The value of `ended` when the file was last mapped again.
    remapped: Mutex<u64>,
}

impl Watch {
    /// # Safety
    /// `map` must be a read-only mapping of a file from its start, and outlive the watch.
    pub unsafe fn new(map: &[u8]) -> Self {
        static REGISTERING: Mutex<()> = Mutex::new(());
        let _turn = REGISTERING.lock().unwrap_or_else(PoisonError::into_inner);
        PREVIOUS_ACTION.get_or_init(install);
        let mut entry = FIRST.get_or_init(Box::default);
        while !entry.end.load(SeqCst).is_null() {
            entry = entry.next.get_or_init(Box::default);
        }
        entry.start.store(map.as_ptr().cast_mut(), SeqCst);
        entry.end.store(map.as_ptr_range().end.cast_mut(), SeqCst);
        Watch { entry, remapped: Mutex::new(entry.ended.load(SeqCst)) }
    }

    /// Maps the file again if the handler has replaced it by zeros. Returns a counter that rises with each fault.
    pub fn remap_after_fault(&self, file: &File) -> io::Result<u64> {
        let mut remapped = self.remapped.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            let ended = self.entry.ended.load(SeqCst);
            if *remapped != ended {
                self.entry.replace(libc::MAP_SHARED, file.as_raw_fd())?;
                *remapped = ended;
            }
            if self.entry.begun.load(SeqCst) == ended {
                return Ok(ended);
            }
            thread::yield_now();
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.entry.end.store(ptr::null_mut(), SeqCst);
    }
}

impl Entry {
    fn holds(&self, address: *mut u8) -> bool {
        let end = self.end.load(SeqCst);
        // Reading `end` again detects that the entry was reused between the two loads.
        (self.start.load(SeqCst)..end).contains(&address) && self.end.load(SeqCst) == end
    }

    fn replace(&self, flags: c_int, file: c_int) -> io::Result<()> {
        let start = self.start.load(SeqCst);
        let len = self.end.load(SeqCst).addr() - start.addr();
        // SAFETY: the caller has the watch or is reading the mapping, so the range is that mapping and no other
        // memory. It stays readable throughout.
        let mapped =
            unsafe { libc::mmap(start.cast(), len, libc::PROT_READ, flags | libc::MAP_FIXED, file, 0) };
        if mapped == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

fn install() -> libc::sigaction {
    // SAFETY: zeros are a valid action, and the handler has the signature that `SA_SIGINFO` calls for.
    unsafe {
        let [mut action, mut earlier]: [libc::sigaction; 2] = mem::zeroed();
        action.sa_sigaction = (on_bus_error as *const ()).expose_provenance();
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut earlier);
        earlier
    }
}

extern "C" fn on_bus_error(signal: c_int, info: &libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: the address is plain data, whoever raised the signal.
    let address = unsafe { info.si_addr() }.cast();
    if let Some(entry) =
        iter::successors(FIRST.get(), |entry| entry.next.get()).find(|entry| entry.holds(address))
    {
        entry.begun.fetch_add(1, SeqCst);
        let replaced = entry.replace(libc::MAP_PRIVATE | libc::MAP_ANON, -1);
        entry.ended.fetch_add(1, SeqCst);
        if replaced.is_ok() {
            return;
        }
    }
    if let Some(earlier) = PREVIOUS_ACTION.get() {
        // SAFETY: the action came from the system. The faulting instruction runs again, and meets it.
        unsafe { libc::sigaction(signal, earlier, ptr::null_mut()) };
    }
}
