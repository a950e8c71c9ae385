//! Pairs the text of a reply with the log-probabilities of the tokens that spell it.
//!
//! Tags, reasoning, calls and stop strings are cut out of what the model wrote, often in the middle of a token. A token
//! is listed with the part of it that the reply shows, so the tokens of every delta add up to that delta's text. All
//! offsets here count bytes of the whole decoded output, before anything is cut out.

use std::collections::VecDeque;
use std::sync::Arc;

use varve_engine::Logprobs;
use varve_text::Tokenizer;

use crate::reply::{LogprobEntry, TokenLogprob};

pub struct LogprobAlignment {
    tokenizer: Arc<Tokenizer>,
    /// The tokens that have been neither listed nor passed over.
    tokens: VecDeque<ScoredToken>,
    /// Reply text that waits for the rest of its last token.
    held: String,
    held_offset: usize,
}

pub struct ScoredToken {
    pub token: u32,
    pub logprobs: Logprobs,
    /// For each of the token's bytes, the offset of the character that it belongs to.
    pub offsets: Vec<usize>,
}

#[derive(Default)]
pub struct AlignedText {
    pub text: String,
    pub logprob_entries: Vec<LogprobEntry>,
}

impl LogprobAlignment {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Self {
        LogprobAlignment { tokenizer, tokens: VecDeque::new(), held: String::new(), held_offset: 0 }
    }

    pub fn add_token(&mut self, token: ScoredToken) {
        if !token.offsets.is_empty() {
            self.tokens.push_back(token);
        }
    }

    /// Takes reply text that starts at `offset`, and gives the part that whole tokens spell. The text must follow on
    /// the last one unless [`Self::flush`] was called in between.
    pub fn push(&mut self, text: &str, offset: usize) -> AlignedText {
        if self.held.is_empty() {
            self.held_offset = offset;
        }
        self.held += text;
        let mut end = self.held_offset + self.held.len();
        // Tokens that share a character go together, so this can step back over several.
        for token in self.tokens.iter().rev() {
            let first = token.offsets[0];
            if token.offsets.last().is_some_and(|&last| last >= end) {
                end = end.min(first);
            } else {
                break;
            }
        }
        self.take(end.max(self.held_offset))
    }

    /// Gives all that is held back, because the rest of its last token is no reply text.
    pub fn flush(&mut self) -> AlignedText {
        self.take(self.held_offset + self.held.len())
    }

    fn take(&mut self, end: usize) -> AlignedText {
        let shown = self.held_offset..end;
        if shown.is_empty() {
            return AlignedText::default();
        }
        let text: String = self.held.drain(..shown.len()).collect();
        self.held_offset = end;
        let mut logprob_entries = Vec::new();
        let mut start = 0;
        while let Some(scored) = self.tokens.pop_front_if(|scored| scored.offsets[0] < end) {
            let bytes = self.tokenizer.bytes(scored.token).iter().zip(&scored.offsets);
            let bytes: Vec<u8> =
                bytes.filter(|(_, offset)| shown.contains(offset)).map(|(&byte, _)| byte).collect();
            if bytes.is_empty() {
                continue;
            }
            // A token's text runs up to the next token's first character, so a split character goes to its last token.
            let next = self.tokens.front().map_or(end, |next| next.offsets[0].min(end)) - shown.start;
            let alternative = |(token, logprob)| TokenLogprob {
                token,
                bytes: self.tokenizer.bytes(token).to_vec(),
                logprob,
            };
            logprob_entries.push(LogprobEntry {
                text: text[start..next].to_owned(),
                chosen: TokenLogprob { token: scored.token, bytes, logprob: scored.logprobs.chosen },
                best: scored.logprobs.best.into_iter().map(alternative).collect(),
            });
            start = next;
        }
        AlignedText { text, logprob_entries }
    }
}
