//! The budgets that Windows' video memory manager gives this process on a GPU.
//!
//! They are the numbers of DXGI's `QueryVideoMemoryInfo`, read through the plain C functions beneath it. WSL has those
//! functions too, and has no DXGI.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::LazyLock;

use libloading::Library;

use super::api::open_driver_library;

const LIBRARY: &str = if cfg!(windows) { "gdi32.dll" } else { "libdxcore.so" };
/// The values of `D3DKMT_MEMORY_SEGMENT_GROUP`.
const LOCAL: u32 = 0;
const NON_LOCAL: u32 = 1;

/// The number by which Windows knows an adapter.
pub(super) type Luid = [u32; 2];

/// `D3DKMT_OPENADAPTERFROMLUID`.
#[repr(C)]
struct OpenAdapter {
    luid: Luid,
    adapter: u32,
}

/// `D3DKMT_QUERYVIDEOMEMORYINFO`.
#[repr(C)]
struct Query {
    /// Null for the calling process.
    process: *mut c_void,
    adapter: u32,
    segment_group: u32,
    budget: u64,
    usage: u64,
    reservations: [u64; 2],
    physical_adapter: u32,
}

/// Each returns an `NTSTATUS`, which is 0 on success.
struct Functions {
    open: unsafe extern "system" fn(*mut OpenAdapter) -> i32,
    query: unsafe extern "system" fn(*mut Query) -> i32,
    close: unsafe extern "system" fn(*const u32) -> i32,
    _library: Library,
}

static FUNCTIONS: LazyLock<Option<Functions>> = LazyLock::new(|| {
    let library = open_driver_library(LIBRARY).ok()?;
    // SAFETY: the fields have the signatures of `d3dkmthk.h`, and the library stays loaded beside them.
    unsafe {
        Some(Functions {
            open: *library.get("D3DKMTOpenAdapterFromLuid").ok()?,
            query: *library.get("D3DKMTQueryVideoMemoryInfo").ok()?,
            close: *library.get("D3DKMTCloseAdapter").ok()?,
            _library: library,
        })
    }
});

/// What the process may have of one kind of memory, and what it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Segment {
    pub budget_bytes: u64,
    pub used_bytes: u64,
}

/// The process's memory on one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct VideoMemory {
    pub vram: Segment,
    /// RAM that the GPU can address: what is pinned, and what has spilled from VRAM.
    pub shared: Segment,
}

/// Whether this is Windows or WSL, which have that manager.
pub(super) fn is_present() -> bool {
    FUNCTIONS.is_some()
}

/// `None` on a system without that manager.
pub(super) fn video_memory(luid: Luid) -> Option<VideoMemory> {
    let functions = FUNCTIONS.as_ref()?;
    let mut opened = OpenAdapter { luid, adapter: 0 };
    // SAFETY: the structure is writable.
    if unsafe { (functions.open)(&mut opened) } != 0 {
        return None;
    }
    let segment = |segment_group| {
        let mut query = Query {
            process: null_mut(),
            adapter: opened.adapter,
            segment_group,
            budget: 0,
            usage: 0,
            reservations: [0; 2],
            physical_adapter: 0,
        };
        // SAFETY: the adapter is open, and the structure is writable.
        let is_known = unsafe { (functions.query)(&mut query) } == 0 && query.budget > 0;
        is_known.then_some(Segment { budget_bytes: query.budget, used_bytes: query.usage })
    };
    let segments = segment(LOCAL).zip(segment(NON_LOCAL));
    // SAFETY: the adapter is open, and `D3DKMT_CLOSEADAPTER` holds nothing but its handle.
    unsafe { (functions.close)(&opened.adapter) };
    segments.map(|(vram, shared)| VideoMemory { vram, shared })
}
