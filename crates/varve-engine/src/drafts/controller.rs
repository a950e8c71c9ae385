//! Decides how many drafts are worth their rows, from what steps have cost.

use std::time::Duration;

use varve_device::MAX_DECODE_ROWS;

/// What a further row is taken to cost at first, as a share of a one-row step.
const PRIOR_ROW_SHARE: f32 = 0.3;
/// The weight of one step in an estimate, once there have been a few.
const LEARNING_RATE: f32 = 0.1;
/// How fast the estimate of a row returns to the prior while no step tests it, so that a bad moment is forgotten.
const FORGETTING_RATE: f32 = 0.004;
/// The share of the time that goes to finding out whether an idle draft head has become useful.
const PROBE_SHARE: f32 = 0.005;
/// Drafts must pay even if they cost this much more than estimated.
const MARGIN: f32 = 1.05;
/// Rows are priced in spans: row 2, rows 3 to 4, rows 5 to 8, and so on.
const SPANS: usize = MAX_DECODE_ROWS.ilog2() as usize;

/// A step takes `base` seconds, and a share of that for each further row. It is fitted to whole steps, so the
/// experts that further rows miss are in it. Each span of rows has its own share, since later rows find more of
/// their experts already read.
pub struct DraftController {
    base: Option<f32>,
    row_shares: [f32; SPANS],
    /// Steps that have ended in each span.
    steps: [u8; SPANS],
    /// Seconds in a pass of the draft head.
    pass: f32,
}

/// How many of a step's rows lie in each span.
fn rows_by_span(rows: usize) -> [f32; SPANS] {
    let length = |span: usize| if span + 1 < SPANS { 1 << span } else { rows };
    std::array::from_fn(|span| rows.saturating_sub(1 << span).min(length(span)) as f32)
}

impl DraftController {
    pub fn new() -> Self {
        DraftController { base: None, row_shares: [PRIOR_ROW_SHARE; SPANS], steps: [0; SPANS], pass: 0.0 }
    }

    /// The estimated time of a step with `rows` rows, as a multiple of a one-row step.
    fn cost(&self, rows: usize) -> f32 {
        1.0 + rows_by_span(rows).iter().zip(self.row_shares).map(|(rows, share)| rows * share).sum::<f32>()
    }

    /// Learns from a step that had only decode rows: `rows` in all, from `sequences` sequences.
    pub fn observe_step(&mut self, sequences: usize, rows: usize, time: Duration) {
        let cost = self.cost(rows);
        let base = self.base.get_or_insert((time.as_secs_f32() / cost).max(f32::MIN_POSITIVE));
        // One stall must not count for much.
        let measured = (time.as_secs_f32() / *base).min(2.0 * cost);
        if rows > 1 && measured >= 1.0 {
            self.correct_shares(rows, measured - cost);
            // A batch without drafts never measures larger steps, so their prices must fade by themselves.
            if rows == sequences {
                self.forget_from(rows.next_power_of_two().ilog2() as usize);
            }
        } else {
            *base *= 1.0 + LEARNING_RATE * (measured / cost - 1.0);
            self.forget_from(0);
        }
    }

    /// Moves the prices of `span` and the later ones a little towards the prior, if they are above it.
    fn forget_from(&mut self, span: usize) {
        for share in self.row_shares.iter_mut().skip(span) {
            *share += FORGETTING_RATE * (PRIOR_ROW_SHARE - *share).min(0.0);
        }
    }

    /// Spreads a step's `error` over its spans, by their rows.
    fn correct_shares(&mut self, rows: usize, error: f32) {
        let spans = rows_by_span(rows);
        let last = ((rows - 1).ilog2() as usize).min(SPANS - 1);
        self.steps[last] = self.steps[last].saturating_add(1);
        let rate = LEARNING_RATE.max(1.0 / (1.0 + f32::from(self.steps[last])));
        let per_row = rate * error / spans.iter().map(|rows| rows * rows).sum::<f32>();
        for (share, rows) in self.row_shares.iter_mut().zip(spans) {
            *share = (*share + per_row * rows).clamp(0.0, 1.0);
        }
        for span in (last + 1..SPANS).filter(|&span| self.steps[span] == 0) {
            self.row_shares[span] = self.row_shares[span - 1].min(PRIOR_ROW_SHARE);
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

    /// How many of its drafts each sequence of a step brings, at most `free_rows` in all. `chances` has for each draft
    /// the chance that it is right if those before it are.
    pub fn widths(&self, chances: &[Vec<f32>], free_rows: usize) -> Vec<usize> {
        self.choose(chances, free_rows, 0.0)
    }

    /// The same for drafts that the draft head has yet to make, one pass for all sequences at each depth.
    pub fn depths(&self, chances: &[Vec<f32>], free_rows: usize) -> Vec<usize> {
        self.choose(chances, free_rows, self.base.map_or(0.0, |base| self.pass / base))
    }

    /// Greedily adds the draft that is likeliest to be accepted, and returns the widths that gave the most expected
    /// tokens per second on the way. A larger batch has a higher rate without drafts, so fewer of them pay.
    fn choose(&self, chances: &[Vec<f32>], free_rows: usize, pass_cost: f32) -> Vec<usize> {
        let sequences = chances.len();
        let plain_cost = self.cost(sequences);
        let mut widths = vec![0; sequences];
        // For each sequence, the chance that all its drafts so far are accepted.
        let mut all_accepted = vec![1.0; sequences];
        let mut expected_tokens = sequences as f32;
        let mut depth = 0;
        let mut best = widths.clone();
        let mut best_rate = expected_tokens / plain_cost;
        for drafts in 1..=free_rows {
            let gains = (0..sequences).filter_map(|sequence| {
                let chance = chances[sequence].get(widths[sequence])?;
                Some((sequence, all_accepted[sequence] * chance))
            });
            let Some((sequence, gain)) = gains.max_by(|(_, a), (_, b)| a.total_cmp(b)) else { break };
            widths[sequence] += 1;
            all_accepted[sequence] = gain;
            expected_tokens += gain;
            depth = widths[sequence].max(depth);
            let extra_cost = self.cost(sequences + drafts) - plain_cost + depth as f32 * pass_cost;
            let rate = expected_tokens / (plain_cost + MARGIN * extra_cost);
            if rate > best_rate {
                best = widths.clone();
                best_rate = rate;
            }
        }
        best
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trained(row_micros: u64) -> DraftController {
        let mut controller = DraftController::new();
        for rows in [1, 2, 4, 8, 16, 32].repeat(300) {
            controller.observe_step(1, rows as usize, Duration::from_micros(1000 + (rows - 1) * row_micros));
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
    fn a_dear_second_row_does_not_hide_cheap_later_ones() {
        let mut controller = DraftController::new();
        let likely = [vec![0.95; 15]];
        let millis = |rows: usize| [19, 32, 42, 54, 60][rows.next_power_of_two().ilog2() as usize];
        for rows in [1, 2].repeat(50) {
            controller.observe_step(1, rows, Duration::from_millis(millis(rows)));
        }
        for _ in 0..20 {
            let rows = 1 + controller.widths(&likely, 15)[0];
            controller.observe_step(1, rows, Duration::from_millis(millis(rows)));
        }
        assert_eq!([&likely, &[vec![0.4; 15]]].map(|chances| controller.widths(chances, 15)[0]), [15, 0]);
    }

    #[test]
    fn a_bad_moment_is_forgotten_by_one_client_and_by_a_batch() {
        for (clients, row_micros) in [(1, 100), (2, 100), (8, 300)] {
            let mut controller = trained(row_micros);
            let likely = vec![vec![0.95; 3]; clients];
            let mut drafts_after = |steps, slowdown| {
                let step = |_| {
                    let drafts: usize = controller.widths(&likely, MAX_DECODE_ROWS - clients).iter().sum();
                    let micros = slowdown * (1000 + row_micros * (clients + drafts - 1) as u64);
                    controller.observe_step(clients, clients + drafts, Duration::from_micros(micros));
                    drafts
                };
                (0..steps).map(step).min()
            };
            assert_eq!(drafts_after(200, 20), Some(0), "{clients}");
            drafts_after(1000, 1);
            assert!(drafts_after(100, 1) > Some(0), "{clients}");
        }
    }

    #[test]
    fn a_dear_draft_head_drafts_less_deep() {
        let mut controller = trained(100);
        let chances = [vec![0.8; 7]];
        controller.observe_pass(Duration::from_micros(400));
        assert_eq!((controller.widths(&chances, 7), controller.depths(&chances, 7)), (vec![6], vec![2]));
    }
}
