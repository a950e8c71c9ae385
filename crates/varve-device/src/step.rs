//! A step is one forward pass over a batch. Each token in it is a row, and the rows may come from several sequences.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use crate::Counters;

/// Decode rows that one step may hold, over all its sequences.
pub const MAX_DECODE_ROWS: usize = 32;

/// The most candidates that a device picks for a row.
pub const MAX_CANDIDATES: usize = 64;

/// Whether a row is prefill or decode. This decides its arithmetic, and the rest of the batch does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// A token of a prompt.
    Prefill,
    /// A token that was generated or drafted.
    Decode,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug)]
pub struct Run {
    /// Which of the stage's sequence slots holds the recurrent state. At most one run per slot in a step.
    pub slot: usize,
    /// The phase of all its rows.
    pub phase: Phase,
    /// Tokens of the sequence before this run. At 0 the slot's state starts afresh.
    pub start: usize,
    /// Rows in the run; at most [`StageSpec::window`](crate::StageSpec::window) in decode.
    pub rows: usize,
    /// How many of the last rows are draft tokens, which may be rejected. The sequence's next run starts at the first
    /// rejected one, or after them all.
    pub drafts: usize,
    /// The block table, which covers `start + rows` tokens. Token `t` is cell `t % PAGE_TOKENS` of page `pages[t /
    /// PAGE_TOKENS]`.
    pub pages: Arc<[u32]>,
}

/// The rows of all runs, one run after the other, decode runs first.
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// The sequences that the rows belong to.
    pub runs: Vec<Run>,
    /// Each row's rope position: time, row, column. For text all three are the token's index.
    pub positions: Vec<[u32; 3]>,
    /// For the first stage `[rows][hidden]` embeddings; for a later one the `[rows][streams][hidden]` residual.
    pub input: Vec<f32>,
    /// `[rows][NgramTable::width]`; empty if the model has no table.
    pub ngram: Vec<f32>,
    /// `[prefill rows][hidden]`: the embedding of the token after each row, which the draft head needs. It is empty if
    /// there is no draft head.
    pub next_embeddings: Vec<f32>,
    /// The rows whose logits matter, in rising order. Only the last stage looks at these.
    pub logits_requests: Vec<LogitsRequest>,
}

impl Step {
    /// Rows in the step.
    pub fn rows(&self) -> usize {
        self.positions.len()
    }

    /// Each run with the rows that it takes in the step.
    pub fn spans(&self) -> impl Iterator<Item = (&Run, Range<usize>)> {
        self.runs.iter().scan(0, |next_row, run| {
            let rows = *next_row..*next_row + run.rows;
            *next_row = rows.end;
            Some((run, rows))
        })
    }
}

/// A request for one row's logits.
#[derive(Clone, Debug)]
pub struct LogitsRequest {
    /// Row of the step.
    pub row: usize,
    /// The form in which they come back.
    pub selection: LogitsSelection,
}

/// The form in which a row's logits come back.
#[derive(Clone, Debug)]
pub enum LogitsSelection {
    /// All of them, unadjusted.
    Logits,
    /// Only the top k, selected on the device.
    Candidates {
        /// From 1 to [`MAX_CANDIDATES`].
        count: usize,
        /// Applied first; at most one per token.
        adjustments: Vec<Adjustment>,
        /// Bit `t % 32` of word `t / 32` is set if token `t` may be picked.
        allowed: Option<Arc<[u32]>>,
    },
}

/// Penalties and bias of one token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adjustment {
    /// Whose logit changes.
    pub token: u32,
    /// Divides a positive logit and multiplies a negative one.
    pub repeat_penalty: f32,
    /// Added afterwards; minus infinity bans the token.
    pub bias: f32,
}

impl Adjustment {
    /// The adjusted logit.
    pub fn apply(&self, logit: f32) -> f32 {
        (if logit > 0.0 { logit / self.repeat_penalty } else { logit * self.repeat_penalty }) + self.bias
    }
}

/// A token and its adjusted logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    /// The token.
    pub token: u32,
    /// Its logit.
    pub logit: f32,
}

impl Candidate {
    /// Whether the token may be sampled: its logit is not minus infinity, and the mask `allowed` has its bit.
    pub fn is_open(&self, allowed: Option<&[u32]>) -> bool {
        let has_bit = |word: &u32| word >> (self.token % 32) & 1 == 1;
        self.logit > f32::NEG_INFINITY
            && allowed.is_none_or(|words| words.get(self.token as usize / 32).is_some_and(has_bit))
    }
}

/// The best tokens of a row.
#[derive(Clone, Debug, PartialEq)]
pub struct Candidates {
    /// Highest logit first, the lower token on a tie. Banned tokens are left out, so there may be fewer than asked.
    pub best: Vec<Candidate>,
    /// `ln Σ exp(logit)` over the unadjusted logits; NaN if any of them is not finite.
    pub log_total: f32,
}

impl Candidates {
    /// Selects the top `count` from a whole row of logits. Every device's own selection must equal this.
    pub fn pick(logits: &[f32], count: usize, adjustments: &[Adjustment], allowed: Option<&[u32]>) -> Self {
        if !logits.iter().fold(true, |all, logit| all & logit.is_finite()) {
            return Candidates { best: Vec::new(), log_total: f32::NAN };
        }
        let largest = Self::best_of(logits, 1, &[], None).first().map_or(f32::MIN, |best| best.logit);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
        let best = Self::best_of(logits, count, adjustments, allowed);
        Candidates { best, log_total: largest + total.ln() as f32 }
    }

    /// The [`best`](Self::best) of finite logits, without the total, which costs far more.
    pub fn best_of(
        logits: &[f32],
        count: usize,
        adjustments: &[Adjustment],
        allowed: Option<&[u32]>,
    ) -> Vec<Candidate> {
        /// Logits that are compared with the floor at once, in vectors.
        const BLOCK: usize = 32;
        let mut logits = Cow::Borrowed(logits);
        for adjustment in adjustments {
            if let Some(logit) = logits.to_mut().get_mut(adjustment.token as usize) {
                *logit = adjustment.apply(*logit);
            }
        }
        let order = |a: &Candidate, b: &Candidate| {
            b.logit.partial_cmp(&a.logit).unwrap_or(Ordering::Equal).then(a.token.cmp(&b.token))
        };
        let mut best = Vec::new();
        // No later token with this logit or less can be among the best.
        let mut floor = f32::NEG_INFINITY;
        for (first, block) in (0..).step_by(BLOCK).zip(logits.chunks(BLOCK)) {
            if !block.iter().fold(false, |any, &logit| any | (logit > floor)) {
                continue;
            }
            let all = (first..).zip(block).map(|(token, &logit)| Candidate { token, logit });
            best.extend(all.filter(|candidate| candidate.logit > floor && candidate.is_open(allowed)));
            if best.len() / 2 > count {
                floor = best.select_nth_unstable_by(count, order).1.logit;
                best.truncate(count);
            }
        }
        best.sort_unstable_by(order);
        best.truncate(count);
        // Callers keep these for every row of a long text.
        best.shrink_to_fit();
        best
    }
}

/// The answer to a [`LogitsRequest`].
#[derive(Clone, Debug, PartialEq)]
pub enum LogitsResult {
    /// For [`LogitsSelection::Logits`].
    Logits(Vec<f32>),
    /// For [`LogitsSelection::Candidates`].
    Candidates(Candidates),
}

/// What a stage makes of a step.
#[derive(Clone, Debug, Default)]
pub struct StepOutput {
    /// The next stage's [`Step::input`]; empty from the last stage.
    pub residual: Vec<f32>,
    /// One per logits request, from the last stage.
    pub logits_results: Vec<LogitsResult>,
    /// One per run.
    pub counters: Vec<Counters>,
    /// For each of the stage's layers, the experts that each row used, best first.
    pub routing: Vec<Vec<u16>>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(candidates: &Candidates) -> Vec<u32> {
        candidates.best.iter().map(|candidate| candidate.token).collect()
    }

    #[test]
    fn ties_go_to_the_lower_token() {
        assert_eq!(tokens(&Candidates::pick(&[1.0, 3.0, 3.0, 2.0], 3, &[], None)), [1, 2, 3]);
    }

    #[test]
    fn the_pick_is_the_start_of_a_whole_sort() {
        let scattered = |token: u32| token.wrapping_mul(2_654_435_761) >> 24;
        let mask: Vec<u32> = (0..30).map(|word| scattered(word) * 0x0101_0101).collect();
        let rows: [&dyn Fn(u32) -> u32; 3] = [&scattered, &|token| token / 3, &|_| 7];
        for (row, allowed) in rows.into_iter().flat_map(|row| [(row, None), (row, Some(&mask[..]))]) {
            let logits: Vec<f32> = (0..1001).map(|token| row(token) as f32 - 100.0).collect();
            let all = (0..).zip(&logits).map(|(token, &logit)| Candidate { token, logit });
            let mut sorted: Vec<_> = all.filter(|candidate| candidate.is_open(allowed)).collect();
            sorted.sort_by(|a, b| b.logit.total_cmp(&a.logit));
            for count in [0, 1, 20, 64, 400, usize::MAX] {
                assert_eq!(
                    Candidates::pick(&logits, count, &[], allowed).best,
                    sorted[..count.min(sorted.len())]
                );
            }
        }
    }

    #[test]
    fn candidates_keep_no_room_for_the_vocabulary() {
        assert_eq!(Candidates::pick(&[0.0; 1000], 3, &[], None).best.capacity(), 3);
    }

    #[test]
    fn adjustments_and_masks_change_the_pick_but_not_the_total() {
        let logits = [4.0, 3.0, -1.0, 2.5];
        let adjustments = [
            Adjustment { token: 0, repeat_penalty: 2.0, bias: 0.0 },
            Adjustment { token: 2, repeat_penalty: 1.0, bias: f32::NEG_INFINITY },
        ];
        let picked = Candidates::pick(&logits, 4, &adjustments, Some(&[0b1101]));
        assert_eq!(tokens(&picked), [3, 0]);
        assert_eq!(picked.log_total, Candidates::pick(&logits, 1, &[], None).log_total);
    }

    #[test]
    fn one_infinite_logit_spoils_the_total() {
        assert!(Candidates::pick(&[0.0, f32::NEG_INFINITY], 1, &[], None).log_total.is_nan());
    }
}
