//! Runs one measurement: all prompts, and then all clients generating together.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Serialize;
use varve_engine::{DecodeReads, Engine, KernelTime, Request, Sampling, Script, Stats, Summary};

/// The size of one measurement.
#[derive(Clone, Copy, Serialize)]
pub struct BenchCase {
    pub prompt: usize,
    pub generate: usize,
    pub clients: usize,
    /// Rows that each client brings to every step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window: Option<usize>,
    /// The probability with which each draft is forced to be accepted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accept: Option<f64>,
}

/// The time and the counters of prefill or of decode.
#[derive(Default)]
pub struct PhaseResult {
    pub time: Duration,
    pub stats: Stats,
    pub reads: DecodeReads,
    /// Of all stages; empty unless the engine is profiling.
    pub kernels: Vec<KernelTime>,
}

pub struct Measurement {
    pub prompt: PhaseResult,
    pub decode: PhaseResult,
}

/// A source of requests in which no run of tokens comes twice.
pub struct Workload<'a> {
    engine: &'a Engine,
    token_source: Random,
    /// A stream of its own, so that a seed gives the same texts with and without forced acceptance.
    draft_source: Random,
}

impl<'a> Workload<'a> {
    pub fn new(engine: &'a Engine, seed: u64) -> Self {
        Workload { engine, token_source: Random(seed), draft_source: Random(!seed) }
    }

    /// More clients than the engine has slots take their turns in groups.
    pub fn measure(
        &mut self,
        BenchCase { prompt, generate, clients, window, accept }: BenchCase,
    ) -> Result<Measurement> {
        let mut measurement = Measurement { prompt: PhaseResult::default(), decode: PhaseResult::default() };
        let slots = self.engine.spec().sequences;
        for first in (0..clients).step_by(slots) {
            let texts: Vec<_> =
                (first..clients.min(first + slots)).map(|_| self.tokens(prompt + generate)).collect();
            self.run(&texts, prompt, 1, None, None, &mut measurement.prompt)?;
            if generate > 0 {
                // Each answer is taken up after its first token, so every step of this phase is a decode step.
                let summaries =
                    self.run(&texts, prompt + 1, generate, window, accept, &mut measurement.decode)?;
                let resumed = summaries.iter().all(|summary| summary.reused_tokens == prompt);
                ensure!(resumed, "the KV cache cannot hold {} clients at once", texts.len());
            }
        }
        Ok(measurement)
    }

    /// Samples `count` tokens after the first `given` of each text, but feeds the text's own tokens back.
    fn run(
        &mut self,
        texts: &[Vec<u32>],
        given: usize,
        count: usize,
        window: Option<usize>,
        accept: Option<f64>,
        phase: &mut PhaseResult,
    ) -> Result<Vec<Summary>> {
        let vocabulary = self.engine.model().program.vocabulary() as u32;
        // Every draft differs from the token that is fed, and no step sees the drafts of the one before.
        let script = |text: &[u32], window: usize| Script {
            window,
            answer: text.iter().map(|token| (token + 1) % vocabulary).collect(),
        };
        let request = |text: &Vec<u32>| Request {
            sampling: Sampling::from(self.engine.model().sampling),
            forced: text[given..].to_vec(),
            forced_drafts: accept
                .map_or_else(Vec::new, |chance| self.draft_source.drafts(&text[given..], chance, vocabulary)),
            script: window.map(|window| script(&text[given..], window)),
            ..Request::new(text[..given].to_vec(), count)
        };
        let requests: Vec<_> = texts.iter().map(request).collect();
        let started = Instant::now();
        let mut summaries = Vec::new();
        for response in self.engine.generate_all(requests)? {
            summaries.push(response.wait()?.1);
        }
        phase.time += started.elapsed();
        summaries.iter().for_each(|summary| phase.stats += &summary.stats);
        phase.reads += &self.engine.take_decode_reads();
        phase.kernels.extend(self.engine.take_profile().into_iter().flatten());
        Ok(summaries)
    }

    /// Uniform over the vocabulary.
    fn tokens(&mut self, count: usize) -> Vec<u32> {
        let vocabulary = self.engine.model().program.vocabulary() as u64;
        (0..count).map(|_| ((u64::from(self.token_source.next()) * vocabulary) >> 32) as u32).collect()
    }
}

/// A linear congruential generator, of which only the high bits are used.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 32) as u32
    }

    /// A draft for each token of `answer`, which is right with probability `chance` whatever the others are.
    fn drafts(&mut self, answer: &[u32], chance: f64, vocabulary: u32) -> Vec<u32> {
        let threshold = chance * 2f64.powi(32);
        let draft =
            |&token: &u32| if f64::from(self.next()) < threshold { token } else { (token + 1) % vocabulary };
        answer.iter().map(draft).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forced_drafts_are_right_as_often_as_asked_and_follow_the_seed() {
        let answer: Vec<u32> = (0..10_000).map(|index| index % 7).collect();
        let drafts = |seed, chance| Random(seed).drafts(&answer, chance, 7);
        let right =
            |chance| drafts(1, chance).iter().zip(&answer).filter(|(draft, token)| draft == token).count();
        assert_eq!([right(0.0), right(1.0)], [0, 10_000]);
        assert!(right(0.7).abs_diff(7000) < 150, "{}", right(0.7));
        assert!(drafts(1, 0.0).iter().all(|&draft| draft < 7));
        assert_eq!(drafts(1, 0.5), drafts(1, 0.5));
        assert_ne!(drafts(1, 0.5), drafts(2, 0.5));
    }
}
