//! Byte-pair merging: the neighbours with the lowest rank join first, the leftmost on a tie.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::ops::Range;

use crate::{Error, Result};

/// The keys are short, so the default hasher would take most of the time.
pub type FastMap<K, V> = HashMap<K, V, foldhash::fast::RandomState>;

/// The longest word that is remembered, so that it fills 16 bytes with its length.
const MAX_SEEN_WORD_BYTES: usize = 15;
const MAX_SEEN_WORDS: usize = 1 << 15;

/// The rank and the result of each pair of tokens that merges.
#[derive(Debug)]
pub struct Merges(FastMap<(u32, u32), (u32, u32)>);

/// One token of a word, in a list linked by position. A merge keeps the left position.
#[derive(Clone, Copy)]
struct Node {
    token: Option<u32>,
    previous: usize,
    next: usize,
}

/// Buffers that last from word to word.
#[derive(Default)]
pub struct Scratch {
    nodes: Vec<Node>,
    /// (rank, left position). A heap keeps a word of a million bytes from taking quadratic time.
    candidates: BinaryHeap<Reverse<(u32, usize)>>,
}

/// Where in one text's tokens its words first stand. Most words of a long text recur, and need no second merging.
#[derive(Default)]
pub struct SeenWords(FastMap<[u8; MAX_SEEN_WORD_BYTES + 1], Range<usize>>);

impl SeenWords {
    /// Appends the tokens of `word` to `out`, which must hold those of the earlier words. `merge` appends a new word's.
    pub fn append(&mut self, word: &[u8], out: &mut Vec<u32>, merge: impl FnOnce(&mut Vec<u32>)) {
        if !(2..=MAX_SEEN_WORD_BYTES).contains(&word.len()) {
            return merge(out);
        }
        // The padding is the length, so the last byte tells where the word ends.
        let mut key = [word.len() as u8; _];
        key[..word.len()].copy_from_slice(word);
        if let Some(tokens) = self.0.get(&key) {
            return out.extend_from_within(tokens.clone());
        }
        let start = out.len();
        merge(out);
        if self.0.len() < MAX_SEEN_WORDS {
            self.0.insert(key, start..out.len());
        }
    }
}

impl Merges {
    /// Reads lines of the form `left right`, best first.
    pub fn parse(lines: &[&str], ids: &FastMap<&str, u32>) -> Result<Self> {
        let mut merges = FastMap::with_capacity_and_hasher(lines.len(), Default::default());
        let mut joined = String::new();
        for (line, rank) in lines.iter().zip(0..) {
            let merge = line.split_once(' ').and_then(|(left, right)| {
                joined.clear();
                joined.extend([left, right]);
                Some(((*ids.get(left)?, *ids.get(right)?), *ids.get(joined.as_str())?))
            });
            let (pair, result) = merge.ok_or_else(|| {
                Error::Vocabulary(format!("merge {rank}, {line:?}, does not join two tokens into a third"))
            })?;
            merges.entry(pair).or_insert((rank, result));
        }
        Ok(Self(merges))
    }

    /// Appends what remains of one word's `tokens` when no pair merges any more.
    pub fn apply(&self, tokens: impl Iterator<Item = u32>, scratch: &mut Scratch, out: &mut Vec<u32>) {
        let Scratch { nodes, candidates } = scratch;
        nodes.clear();
        let node = |(at, token): (usize, u32)| Node {
            token: Some(token),
            previous: at.wrapping_sub(1),
            next: at + 1,
        };
        nodes.extend(tokens.enumerate().map(node));
        let candidate = |nodes: &[Node], at| Some(Reverse((self.merge_at(nodes, at)?.0, at)));
        candidates.extend((0..nodes.len()).filter_map(|at| candidate(nodes, at)));
        while let Some(Reverse((rank, at))) = candidates.pop() {
            // A merge nearby may have changed the pair since it was queued.
            let Some((_, merged)) = self.merge_at(nodes, at).filter(|merge| merge.0 == rank) else {
                continue;
            };
            let Node { previous, next: right, .. } = nodes[at];
            let next = nodes[right].next;
            nodes[right].token = None;
            nodes[at] = Node { token: Some(merged), previous, next };
            if let Some(follower) = nodes.get_mut(next) {
                follower.previous = at;
            }
            candidates.extend([previous, at].into_iter().filter_map(|at| candidate(nodes, at)));
        }
        out.extend(nodes.iter().filter_map(|node| node.token));
    }

    fn merge_at(&self, nodes: &[Node], at: usize) -> Option<(u32, u32)> {
        let left = nodes.get(at)?;
        self.0.get(&(left.token?, nodes.get(left.next)?.token?)).copied()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_heap_agrees_with_rescanning(
            pairs in prop::collection::vec((0..5u32, 0..5u32, 0..5u32), 0..12),
            word in prop::collection::vec(0..5u32, 0..30),
        ) {
            let merges = Merges(pairs.iter().zip(0..).map(|(&(a, b, c), rank)| ((a, b), (rank, c))).collect());
            let mut merged = Vec::new();
            merges.apply(word.iter().copied(), &mut Scratch::default(), &mut merged);

            let mut expected = word;
            let best = |word: &[u32]| {
                (1..word.len()).filter_map(|at| Some((*merges.0.get(&(word[at - 1], word[at]))?, at))).min()
            };
            while let Some(((_, token), at)) = best(&expected) {
                expected.splice(at - 1..=at, [token]);
            }
            prop_assert_eq!(merged, expected);
        }
    }
}
