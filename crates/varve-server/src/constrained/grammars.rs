//! Compiles grammars for one vocabulary with llguidance.

use std::sync::{Arc, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use varve_engine::Model;
use varve_text::{CallStyle, TokenKind, Tokenizer};

use super::lark;
use super::passed_trials::PassedTrials;
use super::schemas::Strictness;
use super::spec::GrammarSpec;
use crate::error::{ApiError, ApiResult};
use crate::grammar_limits::{self, COMPILER_STACK_BYTES, explain};
use crate::sandbox::{self, Subject};
use crate::workers::{Cancellation, RequestLimit, Workers};

const MAX_COMPILERS: usize = 2;

pub struct Grammars {
    pub(super) compiler: Arc<Compiler>,
    request_limit: RequestLimit,
    workers: Workers,
}

pub(super) struct Compiler {
    pub tokenizer: Arc<Tokenizer>,
    pub stop_tokens: Vec<u32>,
    pub vocabulary: usize,
    /// Built for the first request that needs it.
    factory: OnceLock<Result<ParserFactory, String>>,
    passed_trials: PassedTrials,
}

impl Grammars {
    pub fn new(tokenizer: Arc<Tokenizer>, model: &Model) -> Self {
        let stop_tokens = model.stop_tokens.clone();
        let vocabulary = model.program.vocabulary();
        Grammars {
            compiler: Arc::new(Compiler {
                tokenizer,
                stop_tokens,
                vocabulary,
                factory: OnceLock::new(),
                passed_trials: PassedTrials::default(),
            }),
            request_limit: RequestLimit::new("schemas"),
            workers: Workers::new("varve-grammar", MAX_COMPILERS).with_stack(COMPILER_STACK_BYTES),
        }
    }

    pub(super) async fn compile(&self, spec: GrammarSpec) -> ApiResult<Matcher> {
        let _permit = self.request_limit.enter()?;
        let compiler = Arc::clone(&self.compiler);
        self.workers.run(move |cancellation| compiler.strictest(&spec, &cancellation)).await
    }
}

impl Compiler {
    /// Compiles the strictest grammar that works. An output schema and strict tools are enforced in full, or the
    /// request is refused. For other tools, a required call falls back to ever looser schemas, and an optional call may
    /// have any object as its arguments.
    fn strictest(&self, spec: &GrammarSpec, cancellation: &Cancellation) -> ApiResult<Matcher> {
        let refusal =
            |param, cause| ApiError::invalid(param, format!("the schema cannot be enforced: {cause}"));
        if let Some(schema) = &spec.schema {
            let alone = self.attempt(
                &GrammarSpec { tools: Vec::new(), ..spec.clone() },
                Strictness::Full,
                cancellation,
            )?;
            let alone = alone.map_err(|cause| refusal(&schema.param, cause))?;
            if spec.tools.is_empty() {
                return Ok(alone);
            }
        }
        // Strict tools have the same grammar at every strictness, so a costly one is tried only once.
        if spec.needs_call && spec.tools.iter().any(|tool| !tool.is_strict) {
            for strictness in [Strictness::Full, Strictness::NoPatterns] {
                if let Ok(matcher) = self.attempt(spec, strictness, cancellation)? {
                    return Ok(matcher);
                }
            }
        }
        self.attempt(spec, Strictness::AnyObject, cancellation)?.map_err(|cause| refusal("tools", cause))
    }

    /// The outer error ends the request, and the inner one says why this grammar cannot be used. Arguments in JSON may
    /// come in any order, unless only that is too much.
    fn attempt(
        &self,
        spec: &GrammarSpec,
        strictness: Strictness,
        cancellation: &Cancellation,
    ) -> ApiResult<Result<Matcher, String>> {
        match self.attempt_as_it_is(spec, strictness, cancellation)? {
            Err(_) if spec.style != CallStyle::Xml && !spec.tools.is_empty() => self.attempt_as_it_is(
                &GrammarSpec { keeps_order: true, ..spec.clone() },
                strictness,
                cancellation,
            ),
            outcome => Ok(outcome),
        }
    }

    fn attempt_as_it_is(
        &self,
        spec: &GrammarSpec,
        strictness: Strictness,
        cancellation: &Cancellation,
    ) -> ApiResult<Result<Matcher, String>> {
        let factory = self.factory.get_or_init(|| self.build_factory());
        let factory = factory
            .as_ref()
            .map_err(|cause| ApiError::bad_request(format!("no grammar can be used: {cause}")))?;
        // The sandbox has no vocabulary, so its grammar has the spelling of each control token in place of the token.
        let verdict = match lark::grammar(spec, strictness, &|_| None) {
            Ok(grammar) => {
                self.passed_trials.verdict(spec.caller, grammar, |it| try_in_sandbox(it, cancellation))?
            }
            Err(cause) => Err(cause),
        };
        let control_token = |spelling: &str| {
            self.tokenizer
                .special_token(spelling)
                .filter(|&token| self.tokenizer.kind(token) == TokenKind::Control)
        };
        Ok(verdict.and_then(|()| {
            let grammar = TopLevelGrammar::from_lark(lark::grammar(spec, strictness, &control_token)?);
            let mut matcher = Matcher::new(factory.create_parser(grammar));
            matcher.compute_mask().map_err(explain)?;
            Ok(matcher)
        }))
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
        let mut factory = ParserFactory::new_simple(&environment).map_err(explain)?;
        *factory.quiet().limits_mut() = grammar_limits::for_decoding();
        Ok(factory)
    }
}

/// The outer error ends the request, and the inner one says why the grammar cannot be used.
fn try_in_sandbox(grammar: String, cancellation: &Cancellation) -> ApiResult<Result<(), String>> {
    sandbox::check(Subject::Grammar, grammar, &|| cancellation.is_cancelled())
        .map_err(|cause| ApiError::unavailable(format!("cannot try the schema out: {cause}")))
}
