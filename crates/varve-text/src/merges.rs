//! Byte-pair merging: the neighbours with the lowest rank join first, the leftmost on a tie.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use crate::{Error, Result};

/// The rank and the result of each pair of tokens that merges.
#[derive(Debug)]
pub struct Merges(HashMap<(u32, u32), (u32, u32)>);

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

impl Merges {
    /// Reads lines of the form `left right`, best first.
    pub fn parse(lines: &[&str], ids: &HashMap<&str, u32>) -> Result<Self> {
        let mut merges = HashMap::with_capacity(lines.len());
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
