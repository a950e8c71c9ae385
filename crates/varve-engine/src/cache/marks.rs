//! Where a prompt leaves checkpoints.

use std::ops::Range;

/// Checkpoints that a long prompt spreads over its length.
const SPREAD: usize = 8;
/// A system prompt gets a checkpoint from this many times the least gain on.
const SYSTEM_PROMPT_GAINS: usize = 4;

/// A state can be saved only between steps, and a further step may cost as much as a whole chunk. So a prompt
/// is cut only at its first and last message border; other checkpoints fall where chunks end anyway.
#[derive(Clone, Debug, Default)]
pub struct Marks {
    borders: Vec<usize>,
    cuts: Vec<usize>,
    /// The last checkpoint, or where reading began.
    last: usize,
    end: usize,
    least_gain: usize,
    spacing: usize,
}

impl Marks {
    /// For a model that can go on from any length.
    pub fn at_end(start: usize, end: usize) -> Self {
        Marks { last: start, end, least_gain: 1, spacing: usize::MAX, ..Marks::default() }
    }

    pub fn new(hints: &[usize], start: usize, end: usize, least_gain: usize) -> Self {
        let mut borders: Vec<_> = hints.iter().copied().filter(|border| (1..end).contains(border)).collect();
        borders.sort_unstable();
        let first = borders.first().filter(|&&border| border >= start + SYSTEM_PROMPT_GAINS * least_gain);
        let last = borders.last().filter(|&&border| border >= first.unwrap_or(&start) + least_gain);
        let cuts = first.into_iter().chain(last).copied().collect();
        Marks { borders, cuts, last: start, end, least_gain, spacing: (end / SPREAD).max(least_gain) }
    }

    /// Ends `rows` at the next cut.
    pub fn clip(&self, rows: Range<usize>) -> Range<usize> {
        let cut = self.cuts.iter().find(|&&cut| cut > rows.start);
        rows.start..cut.map_or(rows.end, |&cut| cut.min(rows.end))
    }

    /// Where a chunk that must end by `rows.end` does: at a message border, if that loses little.
    pub fn snap(&self, rows: &Range<usize>) -> usize {
        let border = self.borders.iter().rfind(|&&border| border <= rows.end);
        let is_good = |&&border: &&usize| {
            border >= rows.end - rows.len() / 8 && border > rows.start && border - self.last >= self.spacing
        };
        *border.filter(is_good).unwrap_or(&rows.end)
    }

    /// Whether a checkpoint is due after `tokens` tokens; if so it counts as made.
    pub fn take(&mut self, tokens: usize) -> bool {
        let gain = tokens - self.last.min(tokens);
        let needed = if tokens == self.end { self.least_gain } else { self.spacing };
        let is_due = gain > 0 && tokens <= self.end && (gain >= needed || self.cuts.contains(&tokens));
        if is_due {
            self.last = tokens;
        }
        is_due
    }
}
