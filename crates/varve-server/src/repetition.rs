//! Notices that a model is caught in a loop.

/// A reply that has repeated itself for more tokens than this is ended.
pub const REPLY_TOKENS: usize = 2048;
/// Reasoning is closed sooner, since the model still answers.
pub const REASONING_TOKENS: usize = 1024;
const MAX_PERIOD: usize = 8192;
/// Tokens between two searches.
const INTERVAL: usize = 64;

/// Only an exact repetition counts, so the rows of a table or similar lines of code are no loop. Nor is a second copy
/// of a long text, as in an edit that quotes what it replaces: a loop has at least three.
pub struct LoopDetector {
    /// How many tokens may repeat earlier ones.
    limit: usize,
    tokens: Vec<u32>,
}

/// What the log says of a loop.
pub fn describe(period: usize) -> String {
    format!("it repeats the same {period} tokens over and over")
}

impl LoopDetector {
    /// `limit` is [`REPLY_TOKENS`] or [`REASONING_TOKENS`].
    pub fn new(limit: usize) -> Self {
        LoopDetector { limit, tokens: Vec::new() }
    }

    /// Takes the next token. Returns the period of the loop that the tokens end in, if it finds one.
    pub fn push(&mut self, token: u32) -> Option<usize> {
        self.tokens.push(token);
        let end = self.tokens.len();
        if !end.is_multiple_of(INTERVAL) {
            return None;
        }
        let longest = MAX_PERIOD.min(end / 3).min(end.saturating_sub(self.limit + 1));
        (1..=longest).find(|&period| {
            let start = end - (self.limit + 1).max(2 * period);
            self.tokens[start..] == self.tokens[start - period..end - period]
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The number of tokens after which a loop is found, and its period.
    fn first_loop(tokens: impl Iterator<Item = u32>) -> Option<(usize, usize)> {
        let mut detector = LoopDetector::new(REPLY_TOKENS);
        tokens.zip(1..).find_map(|(token, count)| Some((count, detector.push(token)?)))
    }

    #[test]
    fn a_loop_is_found_soon_after_the_limit_or_after_its_third_turn() {
        let looping = |period: u32| (9000..9100).chain((0..period).cycle().take(30_000));
        assert_eq!(first_loop(looping(1)), Some((2176, 1)));
        assert_eq!(first_loop(looping(700)), Some((2880, 700)));
        assert_eq!(first_loop(looping(8192)), Some((24_704, 8192)));
    }

    #[test]
    fn tables_and_second_copies_are_no_loops() {
        assert_eq!(
            first_loop((0..500).flat_map(|row| [100 + row].into_iter().chain([1, 2].repeat(10)))),
            None
        );
        assert_eq!(first_loop((0..4000).cycle().take(8000)), None);
        assert_eq!(first_loop([7; REPLY_TOKENS + 1].into_iter().chain(0..100)), None);
    }
}
