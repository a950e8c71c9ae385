//! Compiles grammars for one vocabulary with llguidance.

use std::fmt::Display;
use std::sync::{Arc, OnceLock};
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use varve_engine::Model;
use varve_text::{TokenKind, Tokenizer};

use super::schemas::Rigour;
use super::{Demand, lark};
use crate::error::{ApiError, ApiResult};

/// The compiler recurses along references, as deep as the limits on a schema allow. Only what it touches is memory.
const COMPILER_STACK: usize = 256 << 20;

pub struct Grammars {
    pub(super) tokenizer: Arc<Tokenizer>,
    pub(super) stop_tokens: Vec<u32>,
    pub(super) vocabulary: usize,
    /// Built for the first request that needs it.
    factory: OnceLock<Result<ParserFactory, String>>,
}

impl Grammars {
    pub fn new(tokenizer: Arc<Tokenizer>, model: &Model) -> Self {
        let (stop_tokens, vocabulary) = (model.stop_tokens.clone(), model.program.vocabulary());
        Grammars { tokenizer, stop_tokens, vocabulary, factory: OnceLock::new() }
    }

    pub(super) fn compile(&self, demand: &Demand) -> ApiResult<Matcher> {
        let factory = self.factory.get_or_init(|| self.build_factory());
        let factory = factory
            .as_ref()
            .map_err(|cause| ApiError::bad_request(format!("no grammar can be used: {cause}")))?;
        thread::scope(|scope| {
            let builder = thread::Builder::new().name("varve-grammar".to_owned()).stack_size(COMPILER_STACK);
            let compiler = builder.spawn_scoped(scope, || self.strictest(factory, demand));
            let compiler =
                compiler.map_err(|cause| ApiError::unavailable(format!("cannot start a thread: {cause}")))?;
            compiler.join().unwrap_or_else(|_| Err(ApiError::bad_request("the schema cannot be compiled")))
        })
    }

    /// An output schema and strict tools are enforced in full or refused. A call that is required gets as much
    /// as can be had, and one of the model's own choice keeps its freedom.
    fn strictest(&self, factory: &ParserFactory, demand: &Demand) -> ApiResult<Matcher> {
        let attempt = |demand: &Demand, rigour| -> Result<Matcher, String> {
            let grammar = TopLevelGrammar::from_lark(lark::grammar(demand, rigour, &self.tokenizer)?);
            let mut matcher = Matcher::new(factory.create_parser(grammar));
            matcher.compute_mask().map_err(first_line)?;
            Ok(matcher)
        };
        let refusal =
            |param, cause| ApiError::invalid(param, format!("the schema cannot be enforced: {cause}"));
        if let Some(schema) = demand.schema {
            let alone = attempt(&Demand { tools: &[], ..*demand }, Rigour::Full);
            let alone = alone.map_err(|cause| refusal(&schema.param, cause))?;
            if demand.tools.is_empty() {
                return Ok(alone);
            }
        }
        let ladder: &[_] = if demand.needs_call { &[Rigour::Full, Rigour::NoPatterns] } else { &[] };
        let fitting = ladder.iter().find_map(|&rigour| attempt(demand, rigour).ok());
        fitting
            .map_or_else(|| attempt(demand, Rigour::AnyObject), Ok)
            .map_err(|cause| refusal("tools", cause))
    }

    fn build_factory(&self) -> Result<ParserFactory, String> {
        let spelling = |token: u32| {
            let is_special =
                self.tokenizer.kind(token) == TokenKind::Control || self.stop_tokens.contains(&token);
            let marker = is_special.then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            // The marker's byte is never valid text, so the plain token for it has no use under a grammar.
            let bytes = Some(self.tokenizer.bytes(token))
                .filter(|bytes| !bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER));
            marker.into_iter().chain(bytes.unwrap_or_default().iter().copied()).collect()
        };
        let words: Vec<Vec<u8>> = (0..self.vocabulary as u32).map(spelling).collect();
        let stop = *self.stop_tokens.first().ok_or("the model has no stop token")?;
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, stop), &words);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(first_line)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

/// The cause alone: llguidance goes on to print the grammar and its state.
pub fn first_line(error: impl Display) -> String {
    match error.to_string().lines().next().unwrap_or_default() {
        // It asserts its limit, and reports the panic.
        line if line.contains("symbols.len()") => "its grammar has over 65,000 symbols".to_owned(),
        line => line.chars().take(300).collect(),
    }
}
