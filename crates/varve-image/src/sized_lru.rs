//! An LRU cache that is bounded by the bytes of its values.

use std::hash::Hash;
use std::num::NonZero;
use std::sync::Arc;

use lru::LruCache;

/// Bounds the bookkeeping when values are tiny. It is far more than the images of a few conversations.
const MAX_ENTRIES: NonZero<usize> = NonZero::new(1024).unwrap();

struct Entry<T> {
    value: Arc<T>,
    bytes: usize,
}

/// Keeps the most recently used values that fit in a number of bytes. The newest value stays even if it is larger.
pub struct SizedLru<T, K = [u8; 32]> {
    entries: LruCache<K, Entry<T>>,
    max_bytes: usize,
}

impl<T, K: Hash + Eq> SizedLru<T, K> {
    /// Creates an empty cache.
    pub fn new(max_bytes: usize) -> Self {
        SizedLru { entries: LruCache::new(MAX_ENTRIES), max_bytes }
    }

    /// Returns the value, and marks it as the most recently used.
    pub fn get(&mut self, key: K) -> Option<Arc<T>> {
        self.entries.get(&key).map(|entry| Arc::clone(&entry.value))
    }

    /// Adds a value that takes `bytes`, evicts others until all fit, and returns the value.
    pub fn insert(&mut self, key: K, bytes: usize, value: T) -> Arc<T> {
        let value = Arc::new(value);
        self.entries.put(key, Entry { value: Arc::clone(&value), bytes });
        while self.entries.len() > 1 && self.total_bytes() > self.max_bytes {
            self.entries.pop_lru();
        }
        value
    }

    fn total_bytes(&self) -> usize {
        self.entries.iter().map(|(_, entry)| entry.bytes).sum()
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
