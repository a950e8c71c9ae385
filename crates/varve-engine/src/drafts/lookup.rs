//! Prompt lookup: guesses that the text goes on as it did after an earlier occurrence of its last tokens.

use std::collections::HashMap;

use super::draft::Draft;

/// Tokens that must match for a guess.
const KEY_TOKENS: usize = 3;
/// Earlier occurrences that are compared, newest first.
const SEARCH_DEPTH: usize = 16;
/// A longer match counts as this long.
const MAX_MATCH_TOKENS: usize = 32;
/// For matches of 3, 4-7, 8-15, 16-31 and 32 tokens: how often the next token is taken to match too, at first.
const PRIOR_RATES: [f32; 5] = [0.3, 0.45, 0.7, 0.85, 0.93];
/// The weight of one token in a rate's moving average.
const LEARNING_RATE: f32 = 0.06;

/// An earlier occurrence of the sequence's last `length` tokens.
#[derive(Clone, Copy)]
struct Match {
    /// The position after that occurrence, where the drafts start.
    next: usize,
    length: usize,
}

pub struct Lookup {
    /// For each n-gram, the position after its newest occurrence.
    newest: HashMap<[u32; KEY_TOKENS], u32>,
    /// For each position, the previous one that follows the same n-gram, or 0.
    earlier: Vec<u32>,
    best: Option<Match>,
    /// Acceptance rates by the length of the match. Every token updates them, drafted or not, which costs no row.
    rates: [f32; PRIOR_RATES.len()],
}

fn bucket(length: usize) -> usize {
    length.min(MAX_MATCH_TOKENS).ilog2() as usize - 1
}

impl Lookup {
    pub fn new() -> Self {
        Lookup { newest: HashMap::new(), earlier: vec![0; KEY_TOKENS], best: None, rates: PRIOR_RATES }
    }

    /// Takes note that the sequence has grown by the last of `tokens`.
    pub fn observe(&mut self, tokens: &[u32]) {
        let end = tokens.len();
        if let Some(Match { next, length }) = self.best {
            let rate = &mut self.rates[bucket(length)];
            *rate += LEARNING_RATE * (f32::from(tokens[next] == tokens[end - 1]) - *rate);
        }
        for place in self.earlier.len()..=end {
            let key = std::array::from_fn(|index| tokens[place - KEY_TOKENS + index]);
            self.earlier.push(self.newest.insert(key, place as u32).unwrap_or(0));
        }
        let before = |&place: &usize| Some(self.earlier[place] as usize).filter(|&earlier| earlier > 0);
        let occurrences = std::iter::successors(before(&end), before).take(SEARCH_DEPTH);
        let measure = |next: usize| {
            let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev()).take(MAX_MATCH_TOKENS);
            Match { next, length: pairs.take_while(|(earlier, last)| earlier == last).count() }
        };
        // The passage that is being repeated stays the source unless another is better.
        let matches = self.best.map(|best| best.next + 1).into_iter().chain(occurrences).map(measure);
        let best = matches.reduce(|best, other| if other.length > best.length { other } else { best });
        self.best = best.filter(|best| best.length >= KEY_TOKENS);
    }

    /// Up to `count` drafts: the tokens that followed the best match.
    pub fn propose(&self, tokens: &[u32], count: usize) -> Vec<Draft> {
        let Some(Match { next, length }) = self.best else { return Vec::new() };
        // If the matched text runs up to the end of the sequence, the text is periodic, so it is repeated.
        let source = tokens[next..].iter().cycle().take(count);
        (length..)
            .zip(source)
            .map(|(length, &token)| Draft { token, chance: self.rates[bucket(length)] })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(tokens: &[u32]) -> Lookup {
        let mut lookup = Lookup::new();
        (1..=tokens.len()).for_each(|end| lookup.observe(&tokens[..end]));
        lookup
    }

    fn guessed(tokens: &[u32]) -> Vec<u32> {
        after(tokens).propose(tokens, 3).into_iter().map(|draft| draft.token).collect()
    }

    #[test]
    fn the_longest_match_is_continued() {
        assert_eq!(guessed(&[1, 2, 3, 4, 5, 6, 7, 0, 2, 3, 4, 8, 9, 1, 2, 3, 4]), [5, 6, 7]);
        assert_eq!(guessed(&[1, 2, 1, 2, 1]), [2, 1, 2]);
        assert!(guessed(&[1, 2, 3, 4, 2, 3]).is_empty());
    }

    #[test]
    fn matches_that_never_go_on_lose_their_credit() {
        let tokens: Vec<u32> = (10..60).flat_map(|other| [other, 1, 2, 3]).collect();
        assert!(after(&tokens).propose(&tokens, 1)[0].chance < 0.05);
    }
}
