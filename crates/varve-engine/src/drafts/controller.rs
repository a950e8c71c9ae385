//! Decides how many drafts are worth their rows, from what steps have cost.

use std::time::Duration;

/// What a further row is taken to cost at first, as a share of a one-row step.
const PRIOR_ROW_SHARE: f32 = 0.3;
/// The weight of one step in an estimate.
const LEARNING_RATE: f32 = 0.1;
/// How fast the estimate of a row returns to the prior while no step tests it, so that a bad moment is forgotten.
const FORGETTING_RATE: f32 = 0.004;
/// The share of the time that goes to finding out whether an idle draft head has become useful.
const PROBE_SHARE: f32 = 0.005;
/// A draft must promise this much more than the step's other rows give.
const MARGIN: f32 = 1.05;

/// A step of `n` generated rows takes `base · (1 + row_share · (n - 1))` seconds. It is fitted to whole steps,
/// so the experts that further rows miss are in it.
pub struct Controller {
    base: Option<f32>,
    row_share: f32,
    /// Seconds in a pass of the draft head.
    pass: f32,
}

impl Controller {
    pub fn new() -> Self {
        Controller { base: None, row_share: PRIOR_ROW_SHARE, pass: 0.0 }
    }

    /// In one-row steps.
    fn cost(&self, rows: usize) -> f32 {
        1.0 + self.row_share * (rows - 1) as f32
    }

    /// Learns from a step that had only generated rows.
    pub fn observe_step(&mut self, rows: usize, time: Duration) {
        let cost = self.cost(rows);
        let base = self.base.get_or_insert((time.as_secs_f32() / cost).max(f32::MIN_POSITIVE));
        // One stall must not count for much.
        let measured = (time.as_secs_f32() / *base).min(2.0 * cost);
        let row_share = if rows > 1 { (measured - 1.0) / (rows - 1) as f32 } else { 0.0 };
        if rows == 1 {
            *base *= 1.0 + LEARNING_RATE * (measured - 1.0);
            self.row_share += FORGETTING_RATE * (PRIOR_ROW_SHARE - self.row_share).min(0.0);
        } else if row_share < 0.0 {
            *base *= 1.0 + LEARNING_RATE * (measured / cost - 1.0);
        } else {
            self.row_share += LEARNING_RATE * (row_share.min(1.0) - self.row_share);
        }
    }

    pub fn observe_pass(&mut self, time: Duration) {
        let seconds = time.as_secs_f32();
        self.pass = if self.pass == 0.0 {
            seconds
        } else {
            self.pass + LEARNING_RATE * (seconds.min(2.0 * self.pass) - self.pass)
        };
    }

    /// Tokens between two passes that only measure the draft head.
    pub fn probe_interval(&self) -> usize {
        self.base.map_or(0, |base| (self.pass / base / PROBE_SHARE) as usize)
    }

    /// How many of its drafts each sequence of a step brings, at most `room` in all. `chances` has for each draft
    /// the chance that it is right if those before it are.
    pub fn widths(&self, chances: &[Vec<f32>], room: usize) -> Vec<usize> {
        self.choose(chances, room, 0.0)
    }

    /// The same for drafts that the draft head has yet to make, one pass for all sequences at each depth.
    pub fn depths(&self, chances: &[Vec<f32>], room: usize) -> Vec<usize> {
        self.choose(chances, room, self.base.map_or(0.0, |base| self.pass / base))
    }

    /// Adds the likeliest draft for as long as that raises the expected tokens per second. A larger batch
    /// gives more of those by itself, so fewer drafts pass.
    fn choose(&self, chances: &[Vec<f32>], room: usize, pass_cost: f32) -> Vec<usize> {
        let (mut widths, mut reached) = (vec![0; chances.len()], vec![1.0; chances.len()]);
        let (mut tokens, mut cost) = (chances.len() as f32, self.cost(chances.len().max(1)));
        for _ in 0..room {
            let offers =
                (0..chances.len()).filter_map(|at| Some((at, reached[at] * chances[at].get(widths[at])?)));
            let Some((at, gain)) = offers.max_by(|a, b| a.1.total_cmp(&b.1)) else { break };
            let is_deepest = widths.iter().all(|&width| width <= widths[at]);
            let price = self.row_share + if is_deepest { pass_cost } else { 0.0 };
            if gain * cost <= MARGIN * price * tokens {
                break;
            }
            (widths[at], reached[at], tokens, cost) = (widths[at] + 1, gain, tokens + gain, cost + price);
        }
        widths
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trained(row_micros: u64) -> Controller {
        let mut controller = Controller::new();
        for rows in [1, 4].repeat(100) {
            controller.observe_step(rows as usize, Duration::from_micros(1000 + (rows - 1) * row_micros));
        }
        controller
    }

    #[test]
    fn dearer_rows_unlikelier_drafts_and_larger_batches_get_fewer() {
        let width =
            |row_micros, chance, batch| trained(row_micros).widths(&vec![vec![chance; 7]; batch], 99)[0];
        assert_eq!([width(20, 0.8, 1), width(200, 0.8, 1), width(900, 0.8, 1)], [7, 4, 0]);
        assert_eq!([width(200, 0.5, 1), width(200, 0.1, 1)], [1, 0]);
        assert_eq!([width(200, 0.8, 4), width(200, 0.8, 24)], [2, 0]);
    }

    #[test]
    fn a_dear_draft_head_drafts_less_deep() {
        let (mut controller, chances) = (trained(100), [vec![0.8; 7]]);
        controller.observe_pass(Duration::from_micros(400));
        assert_eq!((controller.widths(&chances, 7), controller.depths(&chances, 7)), (vec![6], vec![2]));
    }
}
