//! Chooses a sequence's tokens from what the device returns.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use varve_device::{Adjustment, Candidate, Candidates, LogitsResult, LogitsSelection, MAX_CANDIDATES};

use crate::{Error, Result, Sampling};

/// Why a token's logit is adjusted.
#[derive(Clone, Copy, Default, PartialEq)]
struct Tally {
    in_window: u32,
    in_answer: u32,
    bias: f32,
}

#[derive(Clone)]
pub struct Sampler {
    settings: Sampling,
    seed: u64,
    /// Kept up token by token, so that a step never scans the history.
    tallies: BTreeMap<u32, Tally>,
}

impl Sampler {
    pub fn new(mut settings: Sampling, prompt: &[u32]) -> Self {
        if settings.repeat_penalty == 1.0 {
            settings.repeat_window = 0;
        }
        let mut tallies = BTreeMap::<u32, Tally>::new();
        for &(token, bias) in &settings.logit_bias {
            tallies.entry(token).or_default().bias += bias;
        }
        for &token in prompt.iter().rev().take(settings.repeat_window) {
            tallies.entry(token).or_default().in_window += 1;
        }
        let seed = settings.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        Sampler { settings, seed, tallies }
    }

    /// Takes note that the sequence has grown by the last of `tokens` and `drafts` together.
    pub fn observe(&mut self, tokens: &[u32], drafts: &[u32]) {
        let Sampling { repeat_window, presence_penalty, frequency_penalty, .. } = self.settings;
        let back = |distance: usize| tokens.iter().chain(drafts).nth_back(distance).copied();
        let Some(token) = back(0) else { return };
        if presence_penalty != 0.0 || frequency_penalty != 0.0 {
            self.tallies.entry(token).or_default().in_answer += 1;
        }
        if repeat_window > 0 {
            self.tallies.entry(token).or_default().in_window += 1;
            if let Some(leaving) = back(repeat_window) {
                let tally = self.tallies.entry(leaving).or_default();
                tally.in_window -= 1;
                if *tally == Tally::default() {
                    self.tallies.remove(&leaving);
                }
            }
        }
    }

    /// What the device must return: a few top candidates if that is enough, or else the whole logits.
    pub fn selection(&self, allowed: Option<Arc<[u32]>>) -> LogitsSelection {
        let count = if self.settings.temperature == 0.0 { 1 } else { self.settings.top_k };
        match count {
            1..=MAX_CANDIDATES => {
                LogitsSelection::Candidates { count, adjustments: self.adjustments().collect(), allowed }
            }
            _ => LogitsSelection::Logits,
        }
    }

    /// The selection after each of the `drafts`, should they follow `tokens`.
    pub fn selections_after(&self, tokens: &[u32], drafts: &[u32]) -> Vec<LogitsSelection> {
        if drafts.is_empty() {
            return Vec::new();
        }
        let mut future = self.clone();
        let mut selections = Vec::new();
        for count in 1..=drafts.len() {
            future.observe(tokens, &drafts[..count]);
            selections.push(future.selection(None));
        }
        selections
    }

    /// The token that follows the one at `position`, from finite logits: whole, or in the form of [`Self::selection`].
    pub fn sample(&self, result: &LogitsResult, allowed: Option<Arc<[u32]>>, position: usize) -> Result<u32> {
        let noise = noise(self.seed, position);
        let token = match result {
            LogitsResult::Candidates(candidates) => self.draw(&candidates.best, noise),
            LogitsResult::Logits(logits) => match self.selection(None) {
                LogitsSelection::Logits => self.draw(&self.top_k(logits.clone(), allowed.as_deref()), noise),
                LogitsSelection::Candidates { count, adjustments, .. } => {
                    self.draw(&Candidates::best_of(logits, count, &adjustments, allowed.as_deref()), noise)
                }
            },
        };
        let cause =
            if allowed.is_some() { "the output constraint, with the logit bias," } else { "the logit bias" };
        token.ok_or_else(|| Error::InvalidRequest(format!("{cause} leaves no token to choose")))
    }

    fn adjustments(&self) -> impl Iterator<Item = Adjustment> {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        self.tallies.iter().map(move |(&token, tally)| {
            let presence = if tally.in_answer > 0 { presence_penalty } else { 0.0 };
            Adjustment {
                token,
                repeat_penalty: if tally.in_window > 0 { repeat_penalty } else { 1.0 },
                bias: tally.bias - presence - frequency_penalty * tally.in_answer as f32,
            }
        })
    }

    /// Applies the penalties and top-k on the host, for a k that the device cannot select. The result is not sorted,
    /// since that would cost the most.
    fn top_k(&self, mut logits: Vec<f32>, allowed: Option<&[u32]>) -> Vec<Candidate> {
        for adjustment in self.adjustments() {
            let logit = &mut logits[adjustment.token as usize];
            *logit = adjustment.apply(*logit);
        }
        let all = (0..).zip(logits).map(|(token, logit)| Candidate { token, logit });
        let mut candidates: Vec<_> = all.filter(|candidate| candidate.is_open(allowed)).collect();
        if (1..candidates.len()).contains(&self.settings.top_k) {
            let order =
                |a: &Candidate, b: &Candidate| b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token));
            candidates.select_nth_unstable_by(self.settings.top_k, order);
            candidates.truncate(self.settings.top_k);
        }
        candidates
    }

    /// Applies temperature, top-p and min-p, and samples by inverse CDF with the uniform `noise`.
    fn draw(&self, candidates: &[Candidate], noise: f64) -> Option<u32> {
        let Sampling { temperature, top_p, min_p, .. } = self.settings;
        let best = candidates.iter().map(|candidate| candidate.logit).reduce(f32::max)?;
        // The best token weighs exactly 1, whatever the temperature.
        let weigh =
            |logit: f32| if logit == best { 1.0 } else { f64::from(((logit - best) / temperature).exp()) };
        let mut weights: Vec<_> =
            candidates.iter().map(|candidate| (candidate.token, weigh(candidate.logit))).collect();
        if top_p < 1.0 {
            let total = sum(&weights);
            let top_p = f64::from(top_p);
            // All tokens below this weigh less together than what top-p cuts off, so they need no sorting.
            let negligible = ((1.0 - top_p) * total / weights.len() as f64).min(1.0);
            weights.retain(|&(_, weight)| weight >= negligible);
            weights.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
            weights.truncate(index_reaching(&weights, top_p * total) + 1);
        }
        weights.retain(|&(_, weight)| weight > 0.0 && weight >= f64::from(min_p));
        weights.get(index_reaching(&weights, noise * sum(&weights))).map(|&(token, _)| token)
    }
}

fn sum(weights: &[(u32, f64)]) -> f64 {
    weights.iter().map(|&(_, weight)| weight).sum()
}

/// The first entry at which the running sum reaches `target`, or else the last.
fn index_reaching(weights: &[(u32, f64)], target: f64) -> usize {
    let mut running = 0.0;
    for (index, &(_, weight)) in weights.iter().enumerate() {
        running += weight;
        if running >= target {
            return index;
        }
    }
    weights.len().saturating_sub(1)
}

/// Uniform in `[0, 1)`. It has no state, so batching and drafts cannot change what a position draws.
fn noise(seed: u64, position: usize) -> f64 {
    // SplitMix64's step and finaliser.
    let mix = |state: u64| {
        let state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        state ^ (state >> 31)
    };
    let bits = mix(mix(seed).wrapping_add((position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    (bits >> 11) as f64 / (1_u64 << 53) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 4] = [0.1, 0.4, 0.2, 0.3];
    const DRAWS: usize = 20_000;

    fn sample(sampler: &Sampler, logits: &[f32], position: usize) -> Result<u32> {
        let result = match sampler.selection(None) {
            LogitsSelection::Logits => LogitsResult::Logits(logits.to_vec()),
            LogitsSelection::Candidates { count, adjustments, .. } => {
                LogitsResult::Candidates(Candidates::pick(logits, count, &adjustments, None))
            }
        };
        sampler.sample(&result, None, position)
    }

    fn plain() -> Sampling {
        Sampling { temperature: 1.0, seed: Some(7), ..Sampling::GREEDY }
    }

    fn assert_shares(settings: Sampling, weights: [f64; 4]) {
        let sampler = Sampler::new(settings.clone(), &[]);
        let mut counts = [0; 4];
        for position in 0..DRAWS {
            counts[sample(&sampler, &PROBABILITIES.map(f32::ln), position).unwrap() as usize] += 1;
        }
        for (count, weight) in counts.into_iter().zip(weights) {
            let share = weight / weights.iter().sum::<f64>();
            let deviation = (share * (1.0 - share) * DRAWS as f64).sqrt();
            let error = (f64::from(count) - share * DRAWS as f64).abs();
            assert!(error <= 4.0 * deviation, "{counts:?} against {weights:?} with {settings:?}");
        }
    }

    #[test]
    fn tokens_follow_the_filtered_distribution_on_device_and_host() {
        for top_k in [0, 4, 100] {
            let plain = || Sampling { top_k, ..plain() };
            assert_shares(plain(), [1.0, 4.0, 2.0, 3.0]);
            assert_shares(Sampling { temperature: 0.5, ..plain() }, [1.0, 16.0, 4.0, 9.0]);
            assert_shares(Sampling { temperature: 0.0, ..plain() }, [0.0, 1.0, 0.0, 0.0]);
            assert_shares(Sampling { top_p: 0.75, ..plain() }, [0.0, 4.0, 2.0, 3.0]);
            assert_shares(Sampling { top_p: 0.0, ..plain() }, [0.0, 1.0, 0.0, 0.0]);
            assert_shares(Sampling { min_p: 0.6, ..plain() }, [0.0, 4.0, 0.0, 3.0]);
            let logit_bias = vec![(1, f32::NEG_INFINITY), (0, 5_f32.ln())];
            assert_shares(Sampling { logit_bias, ..plain() }, [5.0, 0.0, 2.0, 3.0]);
        }
        assert_shares(Sampling { top_k: 2, ..plain() }, [0.0, 4.0, 0.0, 3.0]);
    }

    #[test]
    fn a_top_k_beyond_the_device_s_limit_still_binds() {
        let sampler = Sampler::new(Sampling { top_k: 70, ..plain() }, &[]);
        let logits: Vec<f32> = (0..200_u8).map(|token| f32::from(token) * 1e-3).collect();
        let lowest = (0..2000).map(|position| sample(&sampler, &logits, position).unwrap()).min();
        assert_eq!(lowest, Some(130));
    }

    #[test]
    fn penalties_follow_the_window_and_the_answer() {
        let settings = Sampling {
            repeat_penalty: 2.0,
            repeat_window: 2,
            presence_penalty: 1.0,
            frequency_penalty: 0.25,
            ..plain()
        };
        let mut tokens = vec![0, 1, 2];
        let mut sampler = Sampler::new(settings, &tokens);
        let mut adjusted_after = |generation: &[u32]| {
            for &token in generation {
                tokens.push(token);
                sampler.observe(&tokens, &[]);
            }
            sampler
                .adjustments()
                .map(|adjustment| (adjustment.token, adjustment.apply(8.0)))
                .collect::<Vec<_>>()
        };
        assert_eq!(adjusted_after(&[]), [(1, 4.0), (2, 4.0)]);
        assert_eq!(adjusted_after(&[3]), [(2, 4.0), (3, 2.75)]);
        assert_eq!(adjusted_after(&[4, 4]), [(3, 6.75), (4, 2.5)]);
    }

    #[test]
    fn banning_every_token_is_an_error() {
        let sampler = Sampler::new(Sampling { logit_bias: vec![(0, f32::NEG_INFINITY)], ..plain() }, &[]);
        assert!(matches!(sample(&sampler, &[1.0], 0), Err(Error::InvalidRequest(_))));
    }
}
