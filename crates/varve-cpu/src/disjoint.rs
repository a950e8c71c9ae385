//! One slice that many threads write, each in its own places.

use std::marker::PhantomData;

/// A mutable slice whose parts are handed out through a shared reference.
#[derive(Clone, Copy)]
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing this only lets other threads take `&mut` to parts, which is what `T: Send` permits.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Disjoint { start: slice.as_mut_ptr(), length: slice.len(), borrow: PhantomData }
    }

    /// The `length` items from `first` on. Panics if they pass the end.
    ///
    /// # Safety
    /// No other part that overlaps this one may be in use while this one is.
    pub unsafe fn part(&self, first: usize, length: usize) -> &'a mut [T] {
        assert!(first <= self.length && length <= self.length - first, "a part passes the end of its slice");
        // SAFETY: the range is inside the borrowed slice, and the caller vouches that it is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(first), length) }
    }
}
