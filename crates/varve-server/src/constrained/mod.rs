//! Constrained decoding: token masks that end the reasoning at its budget, and then make the reply follow a grammar.

mod grammars;
mod lark;
mod schemas;
mod spec;

use std::collections::VecDeque;
use std::sync::Arc;

use llguidance::Matcher;
use varve_engine::Constraint;
use varve_text::{THINK_END, Tokenizer};

use crate::error::ApiResult;
use crate::grammar_limits;
pub use grammars::Grammars;
pub use spec::GrammarSpec;

/// Bytes kept to find a tag that spans tokens; more than any tag has.
const RECENT_BYTES: usize = 16;

enum Mode {
    /// The model is reasoning, and has this many tokens of its budget left.
    Thinking(usize),
    /// These tokens are forced, to end the reasoning.
    Closing(VecDeque<u32>),
    Free,
    Matching,
}

/// The token masks of one request. The engine asks for a mask before each token, and reports the one it sampled.
pub struct ConstrainedDecoder {
    tokenizer: Arc<Tokenizer>,
    stop_tokens: Vec<u32>,
    /// What starts a call, if there are tools.
    opener: Option<&'static str>,
    matcher: Option<Matcher>,
    is_forced: bool,
    mode: Mode,
    recent: Vec<u8>,
    mask: Vec<u32>,
}

impl ConstrainedDecoder {
    /// `None` if there is nothing to enforce.
    pub async fn new(
        grammars: &Grammars,
        spec: Option<GrammarSpec>,
        is_thinking: bool,
        budget: Option<usize>,
        opener: Option<&'static str>,
    ) -> ApiResult<Option<Self>> {
        if spec.is_none() && !(is_thinking && budget.is_some()) {
            return Ok(None);
        }
        let is_forced = spec.as_ref().is_some_and(|spec| spec.is_forced);
        let matcher = match spec {
            Some(spec) => Some(grammars.compile(spec).await?),
            None => None,
        };
        let mut decoder = ConstrainedDecoder {
            tokenizer: Arc::clone(&grammars.compiler.tokenizer),
            stop_tokens: grammars.compiler.stop_tokens.clone(),
            opener,
            is_forced,
            matcher,
            mode: Mode::Free,
            recent: Vec::new(),
            mask: vec![0; grammars.compiler.vocabulary.div_ceil(32)],
        };
        decoder.mode =
            if is_thinking { decoder.thinking(budget.unwrap_or(usize::MAX)) } else { decoder.replying() };
        Ok(Some(decoder))
    }

    fn thinking(&self, tokens_left: usize) -> Mode {
        match tokens_left {
            0 => Mode::Closing(self.tokenizer.encode(&format!("\n{THINK_END}")).into()),
            _ => Mode::Thinking(tokens_left),
        }
    }

    fn replying(&self) -> Mode {
        if self.is_forced { Mode::Matching } else { Mode::Free }
    }

    /// If the latest token completed `tag`, returns the text of that token after the tag.
    fn take_after(&mut self, tag: &str) -> Option<String> {
        let at = self.recent.windows(tag.len()).position(|window| window == tag.as_bytes())?;
        let rest = String::from_utf8_lossy(&self.recent[at + tag.len()..]).into_owned();
        self.recent.clear();
        Some(rest)
    }

    /// Scans unconstrained output for the tags that change the mode: the end of reasoning, and the start of a tool
    /// call.
    fn scan_for_tags(&mut self, token: u32) -> Result<(), String> {
        self.recent.drain(..self.recent.len().saturating_sub(RECENT_BYTES));
        self.recent.extend(self.tokenizer.bytes(token));
        if let Mode::Thinking(tokens_left) = self.mode {
            self.mode = self.thinking(tokens_left - 1);
            if let Some(rest) = self.take_after(THINK_END) {
                self.mode = self.replying();
                return if self.is_forced {
                    self.advance_grammar(&self.tokenizer.encode(rest.trim_start()))
                } else {
                    Ok(())
                };
            }
        }
        // A call ends the reasoning too, so the budget never cuts into one.
        if let Some(opener) = self.opener.filter(|_| !self.is_forced)
            && let Some(rest) = self.take_after(opener)
        {
            self.mode = if self.matcher.is_some() { Mode::Matching } else { Mode::Free };
            self.advance_grammar(&self.tokenizer.encode(&format!("{opener}{rest}")))?;
        }
        Ok(())
    }

    fn advance_grammar(&mut self, tokens: &[u32]) -> Result<(), String> {
        self.matcher
            .as_mut()
            .map_or(Ok(()), |matcher| matcher.consume_tokens(tokens).map_err(grammar_limits::explain))
    }

    fn set_allowed(mask: &mut [u32], token: u32, is_allowed: bool) {
        if let Some(word) = mask.get_mut(token as usize / 32) {
            *word = *word & !(1 << (token % 32)) | u32::from(is_allowed) << (token % 32);
        }
    }
}

impl Constraint for ConstrainedDecoder {
    fn mask(&mut self) -> Result<Option<&[u32]>, String> {
        match (&self.mode, &mut self.matcher) {
            (Mode::Closing(tokens), _) => {
                self.mask.fill(0);
                tokens.iter().take(1).for_each(|&token| Self::set_allowed(&mut self.mask, token, true));
            }
            // The reply must follow the grammar, so the model may neither stop nor call a tool while it is reasoning.
            (Mode::Thinking(_), _) if self.is_forced => {
                self.mask.fill(u32::MAX);
                let opener = self.opener.and_then(|opener| self.tokenizer.special_token(opener));
                self.stop_tokens
                    .iter()
                    .chain(&opener)
                    .for_each(|&token| Self::set_allowed(&mut self.mask, token, false));
            }
            (Mode::Matching, Some(matcher)) => {
                let allowed = matcher.compute_mask_or_eos().map_err(grammar_limits::explain)?;
                self.mask.iter_mut().zip(allowed.as_slice()).for_each(|(word, bits)| *word = *bits);
                let may_stop = self.stop_tokens.first().is_some_and(|&token| allowed.is_allowed(token));
                self.stop_tokens.iter().for_each(|&token| Self::set_allowed(&mut self.mask, token, may_stop));
            }
            _ => return Ok(None),
        }
        Ok(Some(&self.mask))
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        match &mut self.mode {
            _ if self.stop_tokens.contains(&token) => {}
            Mode::Closing(tokens) if tokens.len() > 1 => drop(tokens.pop_front()),
            Mode::Closing(_) => self.mode = self.replying(),
            Mode::Matching => self.advance_grammar(&[token])?,
            Mode::Thinking(_) | Mode::Free => self.scan_for_tags(token)?,
        }
        Ok(())
    }
}
