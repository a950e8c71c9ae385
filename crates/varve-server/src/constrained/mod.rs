//! Constrained decoding: token masks that close the reasoning, and then make the reply follow a grammar.

mod grammars;
mod lark;
mod passed_trials;
mod schemas;
mod spec;

use std::collections::VecDeque;
use std::sync::Arc;

use llguidance::Matcher;
use varve_engine::{Constraint, Model};
use varve_text::{AnswerOptions, AnswerParser, Markers, TokenKind, Tokenizer, Utf8Stream};

use crate::error::{ApiError, ApiResult};
use crate::grammar_limits;
use crate::repetition::{self, LoopDetector, REASONING_TOKENS};
use grammars::Compiler;
pub use grammars::Grammars;
pub use spec::GrammarSpec;

/// Bytes kept to find a tag that spans tokens; more than any tag has.
const RECENT_BYTES: usize = 16;

/// What closes the reasoning before the model does.
pub struct ReasoningLimits {
    pub budget: Option<usize>,
    pub ends_loops: bool,
    /// The client's own, which end the answer even inside the reasoning. The model's only close that.
    pub stop_tokens: Vec<u32>,
}

enum Mode {
    Free,
    /// These tokens are forced, to open or to close the reasoning.
    Spelling(VecDeque<u32>),
    Matching(Box<Matcher>),
}

/// The token masks of one request. The engine asks for a mask before each token, and reports the one it sampled.
pub struct ConstrainedDecoder {
    tokenizer: Arc<Tokenizer>,
    stop_tokens: Vec<u32>,
    /// The grammar at its start: of the whole reply if that `is_forced`, and otherwise of each call.
    grammar: Option<Matcher>,
    is_forced: bool,
    markers: Markers,
    /// Reads the answer as the client will get it, so that a quoted tag changes no mode.
    parser: AnswerParser,
    characters: Utf8Stream,
    limits: ReasoningLimits,
    loops: LoopDetector,
    reasoning_tokens: usize,
    /// Whether the reasoning is to be closed whatever it holds.
    must_close: bool,
    mode: Mode,
    recent: Vec<u8>,
    mask: Vec<u32>,
}

/// For an answer outside the server: closes reasoning that loops, or in which the model ends its turn. `None` if the
/// answer has no reasoning.
pub fn reasoning_guard(
    tokenizer: &Arc<Tokenizer>,
    model: &Model,
    options: &AnswerOptions,
) -> Option<Box<dyn Constraint>> {
    let limits = ReasoningLimits { budget: None, ends_loops: true, stop_tokens: Vec::new() };
    let vocabulary = model.program.vocabulary();
    let decoder =
        ConstrainedDecoder::without_grammar(tokenizer, &model.stop_tokens, vocabulary, options, limits);
    (options.starts_thinking || options.may_think).then(|| Box::new(decoder) as _)
}

impl ConstrainedDecoder {
    /// `None` if the answer has neither a grammar nor reasoning.
    pub async fn new(
        grammars: &Grammars,
        spec: Option<GrammarSpec>,
        options: &AnswerOptions,
        limits: ReasoningLimits,
    ) -> ApiResult<Option<Self>> {
        let grammar = match spec {
            Some(spec) => Some(grammars.compile(spec).await?),
            None if options.starts_thinking || options.may_think => None,
            None => return Ok(None),
        };
        let Compiler { tokenizer, stop_tokens, vocabulary, .. } = &*grammars.compiler;
        let mut decoder = Self::without_grammar(tokenizer, stop_tokens, *vocabulary, options, limits);
        decoder.grammar = grammar;
        // The grammar would leave no room for reasoning that the model opens itself.
        if options.is_forced && options.may_think {
            decoder.mode = Mode::Spelling(decoder.tokenizer.encode(decoder.markers.reasoning_start).into());
        } else {
            decoder.choose_mode().map_err(ApiError::internal)?;
        }
        Ok(Some(decoder))
    }

    fn without_grammar(
        tokenizer: &Arc<Tokenizer>,
        stop_tokens: &[u32],
        vocabulary: usize,
        options: &AnswerOptions,
        limits: ReasoningLimits,
    ) -> Self {
        ConstrainedDecoder {
            tokenizer: Arc::clone(tokenizer),
            stop_tokens: stop_tokens.to_vec(),
            grammar: None,
            is_forced: options.is_forced,
            markers: options.style.markers(),
            parser: AnswerParser::new(options.clone()),
            characters: Utf8Stream::default(),
            limits,
            loops: LoopDetector::new(REASONING_TOKENS),
            reasoning_tokens: 0,
            must_close: false,
            mode: Mode::Free,
            recent: Vec::new(),
            mask: vec![0; vocabulary.div_ceil(32)],
        }
    }

    fn read(&mut self, token: u32) {
        let bytes = self.tokenizer.bytes(token);
        if self.parser.push_marker(&self.tokenizer, token).is_some() {
            self.recent.clear();
            return self.recent.extend(if bytes == self.markers.call_start.as_bytes() { bytes } else { &[] });
        }
        if self.tokenizer.kind(token) == TokenKind::Control && bytes != self.markers.call_start.as_bytes() {
            return;
        }
        self.recent.drain(..self.recent.len().saturating_sub(RECENT_BYTES));
        self.recent.extend(bytes);
        self.parser.push(&self.characters.push(bytes));
    }

    fn count_reasoning(&mut self, token: u32) {
        self.reasoning_tokens += 1;
        if self.limits.ends_loops
            && !self.must_close
            && let Some(period) = self.loops.push(token)
        {
            tracing::warn!("reasoning is closed, because {}", repetition::describe(period));
            self.must_close = true;
        }
    }

    /// If the latest tokens hold `tag`, forgets them and returns their text after it.
    fn take_after(&mut self, tag: &str) -> Option<String> {
        let at = self.recent.windows(tag.len()).rposition(|window| window == tag.as_bytes())?;
        let rest = String::from_utf8_lossy(&self.recent[at + tag.len()..]).into_owned();
        self.recent.clear();
        Some(rest)
    }

    /// Decides what follows text that no grammar or forced marker has under way.
    fn choose_mode(&mut self) -> Result<(), String> {
        self.mode = Mode::Free;
        let is_thinking = self.parser.is_thinking();
        let is_in_call = self.parser.is_in_call();
        // The budget never cuts into a call, which may be how the reasoning ends.
        let is_spent =
            !is_in_call && self.limits.budget.is_some_and(|budget| self.reasoning_tokens >= budget);
        if is_thinking && (self.must_close || is_spent) {
            self.mode = Mode::Spelling(self.tokenizer.encode(&self.parser.reasoning_end()).into());
        } else if self.is_forced && !is_thinking {
            let rest = self.take_after(self.markers.reasoning_end).unwrap_or_default();
            self.start_grammar(rest.trim_start())?;
        } else if !self.is_forced
            && let Some(rest) = self.take_after(self.markers.call_start).filter(|_| is_in_call)
        {
            self.start_grammar(&format!("{}{rest}", self.markers.call_start))?;
        }
        Ok(())
    }

    /// `text` is what the model has already written of it.
    fn start_grammar(&mut self, text: &str) -> Result<(), String> {
        let Some(mut matcher) = self.grammar.clone() else { return Ok(()) };
        matcher.consume_tokens(&self.tokenizer.encode(text)).map_err(grammar_limits::explain)?;
        self.mode = Mode::Matching(Box::new(matcher));
        Ok(())
    }

    fn set_allowed(mask: &mut [u32], token: u32, is_allowed: bool) {
        if let Some(word) = mask.get_mut(token as usize / 32) {
            *word = *word & !(1 << (token % 32)) | u32::from(is_allowed) << (token % 32);
        }
    }
}

impl Constraint for ConstrainedDecoder {
    fn mask(&mut self) -> Result<Option<&[u32]>, String> {
        match &mut self.mode {
            Mode::Free => return Ok(None),
            Mode::Spelling(tokens) => {
                self.mask.fill(0);
                tokens.iter().take(1).for_each(|&token| Self::set_allowed(&mut self.mask, token, true));
            }
            Mode::Matching(matcher) => {
                let allowed = matcher.compute_mask_or_eos().map_err(grammar_limits::explain)?;
                self.mask.iter_mut().zip(allowed.as_slice()).for_each(|(word, bits)| *word = *bits);
                let may_stop = self.stop_tokens.first().is_some_and(|&token| allowed.is_allowed(token));
                self.stop_tokens.iter().for_each(|&token| Self::set_allowed(&mut self.mask, token, may_stop));
            }
        }
        Ok(Some(&self.mask))
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        if self.parser.is_thinking() {
            self.count_reasoning(token);
        }
        self.read(token);
        let goes_on = match &mut self.mode {
            Mode::Free => false,
            Mode::Spelling(tokens) => tokens.pop_front().is_some() && !tokens.is_empty(),
            Mode::Matching(matcher) => {
                matcher.consume_token(token).map_err(grammar_limits::explain)?;
                self.recent.clear();
                self.is_forced || !matcher.is_accepting().map_err(grammar_limits::explain)?
            }
        };
        if goes_on { Ok(()) } else { self.choose_mode() }
    }

    /// A model that ends its turn inside the reasoning has not answered yet, so only the reasoning ends.
    fn replace_stop(&mut self, stop_token: u32) -> Option<u32> {
        if !self.parser.is_only_thinking() || self.limits.stop_tokens.contains(&stop_token) {
            return None;
        }
        let closing: VecDeque<_> = self.tokenizer.encode(&self.parser.reasoning_end()).into();
        let first = closing.front().copied();
        self.mode = Mode::Spelling(closing);
        first
    }
}
