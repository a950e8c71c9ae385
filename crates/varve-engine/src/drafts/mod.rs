//! Guesses at a sequence's next tokens. They decide only how many rows a step has, never which tokens come out.

mod controller;
mod file;
mod head;
mod lookup;

pub use controller::Controller;
pub use file::choose_draft_head;
pub use head::DraftHead;
use lookup::Lookup;

use crate::Script;

/// How often the draft head is taken to be right, at first.
const PRIOR_HEAD_RATE: f32 = 0.7;
/// The weight of one draft in that rate.
const LEARNING_RATE: f32 = 0.08;

/// One sequence's sources of drafts.
pub struct Guesser {
    lookup: Lookup,
    script: Option<Script>,
    /// The draft head's guesses at the next tokens, for as long as it has been right.
    pub chain: Vec<u32>,
    head_rate: f32,
    /// Tokens of the answer so far.
    sampled: usize,
    /// Tokens since the draft head was last asked.
    pub unasked: usize,
}

impl Guesser {
    pub fn new(script: Option<Script>) -> Self {
        Guesser {
            lookup: Lookup::new(),
            script,
            chain: Vec::new(),
            head_rate: PRIOR_HEAD_RATE,
            sampled: 0,
            unasked: 0,
        }
    }

    /// Takes note that the sequence has grown by the last of `tokens`.
    pub fn observe(&mut self, tokens: &[u32]) {
        (self.sampled, self.unasked) = (self.sampled + 1, self.unasked + 1);
        self.lookup.observe(tokens);
        if !self.chain.is_empty() {
            let is_right = tokens.last() == Some(&self.chain.remove(0));
            self.head_rate += LEARNING_RATE * (f32::from(is_right) - self.head_rate);
            if !is_right {
                self.chain.clear();
            }
        }
    }

    /// The number of drafts that the request asks for, whatever they cost.
    pub fn fixed_width(&self) -> Option<usize> {
        self.script.as_ref().map(|script| script.window - 1)
    }

    /// The chances of `count` drafts from the head; none if lookup is likelier anyway.
    pub fn head_chances(&self, tokens: &[u32], count: usize) -> Vec<f32> {
        let is_beaten = self.lookup.guesses(tokens, 1).first().is_some_and(|guess| guess.1 > self.head_rate);
        vec![self.head_rate; if is_beaten { 0 } else { count }]
    }

    /// Up to `count` guesses from the likelier source, each with its chance of being right if those before it are.
    pub fn guesses(&self, tokens: &[u32], count: usize) -> Vec<(u32, f32)> {
        if let Some(Script { window, answer }) = &self.script {
            let scripted = answer.get(self.sampled..).unwrap_or(&self.chain);
            return scripted.iter().take(count.min(window - 1)).map(|&token| (token, 1.0)).collect();
        }
        let looked_up = self.lookup.guesses(tokens, count);
        let mut chain: Vec<_> = self.chain.iter().take(count).map(|&token| (token, self.head_rate)).collect();
        // Lookup goes on where the head, having agreed with it, stops.
        if chain.iter().zip(&looked_up).all(|(own, other)| own.0 == other.0) {
            chain.iter_mut().zip(&looked_up).for_each(|(own, other)| own.1 = own.1.max(other.1));
            chain.extend(looked_up.iter().skip(chain.len()));
            return chain;
        }
        if looked_up[0].1 > self.head_rate { looked_up } else { chain }
    }
}
