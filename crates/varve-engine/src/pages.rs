//! Hands out KV pages. A page is free again when the last table that lists it is released.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

pub struct PagePool {
    /// The number of tables that list each page.
    references: Vec<u32>,
    /// Lowest first, so that memory which is committed on first use stays small.
    free: BinaryHeap<Reverse<u32>>,
}

impl PagePool {
    pub fn new(pages: usize) -> Self {
        PagePool { references: vec![0; pages], free: (0..pages as u32).map(Reverse).collect() }
    }

    pub fn free_pages(&self) -> usize {
        self.free.len()
    }

    /// A table of `len` pages that shares as many as it can with the start of `shared`; `None` if too few are free.
    pub fn table(&mut self, shared: &[u32], len: usize) -> Option<Arc<[u32]>> {
        let shared = &shared[..shared.len().min(len)];
        if len - shared.len() > self.free.len() {
            return None;
        }
        let fresh = std::iter::from_fn(|| self.free.pop().map(|Reverse(page)| page));
        let table: Arc<[u32]> = shared.iter().copied().chain(fresh).take(len).collect();
        table.iter().for_each(|&page| self.references[page as usize] += 1);
        Some(table)
    }

    pub fn release(&mut self, table: &[u32]) {
        for &page in table {
            self.references[page as usize] -= 1;
            if self.references[page as usize] == 0 {
                self.free.push(Reverse(page));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_page_stays_until_its_last_table_goes() {
        let mut pool = PagePool::new(5);
        let first = pool.table(&[], 3).unwrap();
        let second = pool.table(&first[..2], 4).unwrap();
        assert_eq!((&*first, &*second), (&[0, 1, 2][..], &[0, 1, 3, 4][..]));
        assert_eq!(pool.table(&[], 1), None);
        pool.release(&first);
        assert_eq!(pool.free_pages(), 1);
        pool.release(&second);
        assert_eq!(pool.free_pages(), 5);
    }
}
