//! Anonymous memory on huge pages, which the CPU reads with fewer TLB misses and a GPU pins faster.

use std::io;
use std::ops::{Deref, DerefMut, Range};

use memmap2::MmapMut;

const HUGE_PAGE: usize = 2 << 20;
const PAGE: usize = 4 << 10;

/// Zeroed, and a whole number of pages.
pub struct HugePages {
    map: MmapMut,
    used: Range<usize>,
}

impl HugePages {
    pub fn new(bytes: usize) -> io::Result<Self> {
        let length = bytes.next_multiple_of(if bytes < 8 * HUGE_PAGE { PAGE } else { HUGE_PAGE });
        let mut map = MmapMut::map_anon(length + HUGE_PAGE)?;
        varve_cpu::spread_over_nodes(&mut map);
        varve_os::prefer_huge_pages(&mut map);
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        Ok(HugePages { map, used: start..start + length })
    }
}

impl Deref for HugePages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map[self.used.clone()]
    }
}

impl DerefMut for HugePages {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map[self.used.clone()]
    }
}
