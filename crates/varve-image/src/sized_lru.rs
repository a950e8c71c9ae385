//! A few large values, kept by the hash of what they were made from.

use std::collections::VecDeque;
use std::sync::Arc;

/// Far more than the images of a few conversations, and few enough to search.
const MAX_ENTRIES: usize = 1024;

/// Keeps the values that were used last within a size. The very last stays whatever its size.
pub struct SizedLru<T, K = [u8; 32]> {
    /// Key, bytes and value, the last used first.
    entries: VecDeque<(K, usize, Arc<T>)>,
    max_bytes: usize,
}

impl<T, K: PartialEq> SizedLru<T, K> {
    /// Starts empty.
    pub fn new(max_bytes: usize) -> Self {
        SizedLru { entries: VecDeque::new(), max_bytes }
    }

    /// Counts as a use.
    pub fn get(&mut self, key: K) -> Option<Arc<T>> {
        let entry = self.entries.remove(self.entries.iter().position(|entry| entry.0 == key)?)?;
        Some(Arc::clone(&self.entries.push_front_mut(entry).2))
    }

    /// Adds a value that takes `bytes`, and gives it back.
    pub fn insert(&mut self, key: K, bytes: usize, value: T) -> Arc<T> {
        let (value, mut total) = (Arc::new(value), bytes);
        self.entries.truncate(MAX_ENTRIES - 1);
        self.entries.retain(|entry| {
            total += entry.1;
            total <= self.max_bytes
        });
        self.entries.push_front((key, bytes, Arc::clone(&value)));
        value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_value_unused_longest_goes_first_and_the_last_one_always_stays() {
        let mut recent = SizedLru::new(10);
        let held = |recent: &mut SizedLru<u8>| [1, 2, 3, 4].map(|key| recent.get([key; 32]).is_some());
        recent.insert([1; 32], 4, 1);
        recent.insert([2; 32], 4, 2);
        assert_eq!(recent.get([1; 32]).as_deref(), Some(&1));
        recent.insert([3; 32], 4, 3);
        assert_eq!(held(&mut recent), [true, false, true, false]);
        recent.insert([4; 32], 11, 4);
        assert_eq!(held(&mut recent), [false, false, false, true]);
    }
}
