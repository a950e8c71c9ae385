//! Turns the readings of a request into its tokens.

use std::sync::Arc;

use varve_device::{Candidates, LogitsResult, LogitsSelection};

use crate::constraint::next_mask;
use crate::drafts::Guesser;
use crate::request::Limits;
use crate::sampler::Sampler;
use crate::{Constraint, Logprobs, Request, Result};

pub struct Answer {
    pub max_tokens: usize,
    pub stop_tokens: Vec<u32>,
    /// Absent if a step has no room for drafts.
    pub guesser: Option<Guesser>,
    pub sampled: usize,
    sampler: Sampler,
    forced: Vec<u32>,
    logprobs: Option<usize>,
    constraint: Option<Box<dyn Constraint>>,
    /// For the next token.
    mask: Option<Arc<[u32]>>,
    vocabulary: usize,
}

impl Answer {
    /// Also gives back the prompt.
    pub fn new(request: Request, limits: Limits) -> (Self, Vec<u32>) {
        let Request {
            prompt, sampling, max_tokens, stop_tokens, forced, constraint, logprobs, script, ..
        } = request;
        let answer = Answer {
            max_tokens,
            stop_tokens,
            guesser: (limits.window > 1).then(|| Guesser::new(script)),
            sampled: 0,
            sampler: Sampler::new(sampling, &prompt),
            forced,
            logprobs,
            constraint,
            mask: None,
            vocabulary: limits.vocabulary,
        };
        (answer, prompt)
    }

    /// Tells the constraint of the `last` token, if there is one yet, and asks what may follow.
    pub fn constrain(&mut self, last: Option<u32>) -> Result<()> {
        if let Some(constraint) = &mut self.constraint {
            self.mask = next_mask(constraint.as_mut(), last, self.vocabulary)?;
        }
        Ok(())
    }

    /// What to read after the last of `tokens`, and after each of the `drafts`.
    pub fn wants(&self, tokens: &[u32], drafts: &[u32]) -> Vec<LogitsSelection> {
        if self.logprobs.is_some() {
            return vec![LogitsSelection::Logits; 1 + drafts.len()];
        }
        let mut wants = vec![self.sampler.selection(self.mask.clone())];
        match self.mask {
            // Their masks are not known before the drafts are accepted, so the host picks.
            Some(_) => wants.resize(1 + drafts.len(), LogitsSelection::Logits),
            None => wants.extend(self.sampler.wants_after(tokens, drafts)),
        }
        wants
    }

    /// Whether a draft's reading can serve: candidates were picked without a mask.
    pub fn can_use(&self, reading: &LogitsResult) -> bool {
        self.mask.is_none() || matches!(reading, LogitsResult::Logits(_))
    }

    /// Samples the token after `tokens`, and appends what is fed back.
    pub fn extend(
        &mut self,
        tokens: &mut Vec<u32>,
        reading: LogitsResult,
    ) -> Result<(u32, Option<Logprobs>)> {
        let scored = match (&reading, self.logprobs) {
            (LogitsResult::Logits(logits), Some(count)) => {
                Some((logits, Candidates::pick(logits, count, &[], None)))
            }
            _ => None,
        };
        let token = self.sampler.sample(&reading, self.mask.clone(), tokens.len() - 1)?;
        let logprobs = scored.map(|(logits, Candidates { best, log_total })| Logprobs {
            chosen: logits[token as usize] - log_total,
            best: best.iter().map(|candidate| (candidate.token, candidate.logit - log_total)).collect(),
        });
        tokens.push(self.forced.get(self.sampled).copied().unwrap_or(token));
        self.sampled += 1;
        self.sampler.observe(tokens, &[]);
        self.guesser.iter_mut().for_each(|guesser| guesser.observe(tokens));
        Ok((token, logprobs))
    }
}
