//! Speculative decoding: proposes a sequence's next tokens, and chooses how many to verify.
//!
//! Drafts decide only how many rows a step has, never which tokens come out.

mod choose;
mod controller;
mod draft;
mod lookup;

pub use choose::choose_draft_head;
pub use controller::DraftController;
pub use draft::Draft;
use lookup::Lookup;

use crate::Script;

/// How often the draft head is taken to be right, at first.
const PRIOR_HEAD_RATE: f32 = 0.7;
/// The weight of one draft in that rate's moving average.
const LEARNING_RATE: f32 = 0.08;

/// One sequence's sources of drafts.
pub struct Drafter {
    lookup: Lookup,
    script: Option<Script>,
    /// For each of the answer's first tokens, what replaces the draft head's guess at it.
    forced: Vec<u32>,
    /// The draft head's guesses at the next tokens, for as long as it has been right.
    chain: Vec<u32>,
    head_rate: f32,
    /// Tokens of the answer so far.
    sampled: usize,
    /// Tokens since the draft head was last asked.
    pub tokens_since_pass: usize,
}

impl Drafter {
    pub fn new(script: Option<Script>, forced: Vec<u32>) -> Self {
        Drafter {
            lookup: Lookup::new(),
            script,
            forced,
            chain: Vec::new(),
            head_rate: PRIOR_HEAD_RATE,
            sampled: 0,
            tokens_since_pass: 0,
        }
    }

    /// Takes note that the sequence has grown by the last of `tokens`.
    pub fn observe(&mut self, tokens: &[u32]) {
        self.sampled += 1;
        self.tokens_since_pass += 1;
        self.lookup.observe(tokens);
        if !self.chain.is_empty() {
            let is_right = tokens.last() == Some(&self.chain.remove(0));
            self.head_rate += LEARNING_RATE * (f32::from(is_right) - self.head_rate);
            if !is_right {
                self.chain.clear();
            }
        }
    }

    /// Stores the drafts that the draft head has just made, or as many forced ones.
    pub fn set_chain(&mut self, chain: Vec<u32>) {
        self.chain = chain;
        self.tokens_since_pass = 0;
        for (draft, &forced) in self.chain.iter_mut().zip(self.forced.iter().skip(self.sampled)) {
            *draft = forced;
        }
    }

    /// Whether a script or forced drafts stand in for real ones. The text is then no guide to the head's vocabulary.
    pub fn is_synthetic(&self) -> bool {
        self.script.is_some() || !self.forced.is_empty()
    }

    /// The number of drafts that the request asks for, whatever they cost.
    pub fn fixed_width(&self) -> Option<usize> {
        self.script.as_ref().map(|script| script.window - 1)
    }

    /// The chances of `count` drafts from the head; none if lookup is likelier anyway.
    pub fn head_chances(&self, tokens: &[u32], count: usize) -> Vec<f32> {
        let is_beaten =
            self.lookup.propose(tokens, 1).first().is_some_and(|guess| guess.chance > self.head_rate);
        vec![self.head_rate; if is_beaten { 0 } else { count }]
    }

    /// Up to `count` drafts from the source that is likelier to be right.
    pub fn propose(&self, tokens: &[u32], count: usize) -> Vec<Draft> {
        if let Some(Script { window, answer }) = &self.script {
            let scripted = answer.get(self.sampled..).unwrap_or(&self.chain);
            return scripted
                .iter()
                .take(count.min(window - 1))
                .map(|&token| Draft { token, chance: 1.0 })
                .collect();
        }
        let from_lookup = self.lookup.propose(tokens, count);
        let mut from_head: Vec<_> =
            self.chain.iter().take(count).map(|&token| Draft { token, chance: self.head_rate }).collect();
        let agree = from_head.iter().zip(&from_lookup).all(|(head, lookup)| head.token == lookup.token);
        if !agree {
            return if from_lookup[0].chance > self.head_rate { from_lookup } else { from_head };
        }
        for (head, lookup) in from_head.iter_mut().zip(&from_lookup) {
            head.chance = head.chance.max(lookup.chance);
        }
        // Lookup continues where the head's drafts end.
        from_head.extend(from_lookup.iter().skip(from_head.len()));
        from_head
    }
}
