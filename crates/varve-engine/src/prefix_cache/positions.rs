//! Where a prompt leaves checkpoints.

use std::ops::Range;

/// A long prompt leaves at most this many checkpoints at the ends of its chunks.
const SPREAD: usize = 8;
/// A system prompt gets a checkpoint if it has at least this many times `min_gain` tokens.
const SYSTEM_PROMPT_GAINS: usize = 4;

/// A state can be saved only between steps, and a further step may cost as much as a whole chunk. So a prompt
/// is cut only at its first and last message border; other checkpoints fall where chunks end anyway.
#[derive(Clone, Debug, Default)]
pub struct CheckpointPositions {
    /// Where messages end, in rising order.
    borders: Vec<usize>,
    /// The borders at which a chunk must end.
    cuts: Vec<usize>,
    /// The last checkpoint, or where prefill began.
    last: usize,
    /// The length of the prompt.
    end: usize,
    /// The fewest tokens since the last checkpoint that are worth one at the prompt's end.
    min_gain: usize,
    /// The same for a checkpoint at the end of a chunk.
    spacing: usize,
}

impl CheckpointPositions {
    /// For a model that can go on from any length.
    pub fn at_end(start: usize, end: usize) -> Self {
        CheckpointPositions {
            last: start,
            end,
            min_gain: 1,
            spacing: usize::MAX,
            ..CheckpointPositions::default()
        }
    }

    pub fn new(checkpoint_hints: &[usize], start: usize, end: usize, min_gain: usize) -> Self {
        let mut borders: Vec<_> =
            checkpoint_hints.iter().copied().filter(|border| (1..end).contains(border)).collect();
        borders.sort_unstable();
        let first = borders.first().filter(|&&border| border >= start + SYSTEM_PROMPT_GAINS * min_gain);
        let last = borders.last().filter(|&&border| border >= first.unwrap_or(&start) + min_gain);
        let cuts = first.into_iter().chain(last).copied().collect();
        CheckpointPositions {
            borders,
            cuts,
            last: start,
            end,
            min_gain,
            spacing: (end / SPREAD).max(min_gain),
        }
    }

    /// Ends `rows` at the next cut.
    pub fn clip(&self, rows: Range<usize>) -> Range<usize> {
        let cut = self.cuts.iter().find(|&&cut| cut > rows.start);
        rows.start..cut.map_or(rows.end, |&cut| cut.min(rows.end))
    }

    /// The end for a chunk of at most `rows`: a message border within its last eighth, or else `rows.end`.
    pub fn snap(&self, rows: &Range<usize>) -> usize {
        let border = self.borders.iter().rfind(|&&border| border <= rows.end);
        let is_good = |&&border: &&usize| {
            border >= rows.end - rows.len() / 8 && border > rows.start && border - self.last >= self.spacing
        };
        *border.filter(is_good).unwrap_or(&rows.end)
    }

    /// Whether a checkpoint is due after `tokens` tokens; if so it counts as made.
    pub fn take_if_due(&mut self, tokens: usize) -> bool {
        let gain = tokens - self.last.min(tokens);
        let needed = if tokens == self.end { self.min_gain } else { self.spacing };
        let is_due = gain > 0 && tokens <= self.end && (gain >= needed || self.cuts.contains(&tokens));
        if is_due {
            self.last = tokens;
        }
        is_due
    }
}
