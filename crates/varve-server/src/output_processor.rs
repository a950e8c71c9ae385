//! Turns sampled tokens into reply events: detokenizes them, separates reasoning, text and tool calls, matches stop
//! strings, ends loops, and attaches log-probabilities.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use varve_engine::{Finish, Logprobs, Summary};
use varve_text::{AnswerDelta, AnswerOptions, AnswerParser, StopStrings, TokenKind, Tokenizer, Utf8Stream};

use crate::job::Job;
use crate::logprob_alignment::{AlignedText, LogprobAlignment, ScoredToken};
use crate::repetition::{self, LoopDetector, REPLY_TOKENS};
use crate::reply::{BlockKind, Event, FinishReason, Outcome};

const BROKEN_CALL: &str = "a tool call is unfinished, or its meaning is unclear";

pub struct OutputProcessor {
    tokenizer: Arc<Tokenizer>,
    /// The one control token that the parser must see.
    call_opener: Option<u32>,
    is_single_call: bool,
    /// The client's own, which end the answer as it wishes.
    stop_tokens: Vec<u32>,
    /// Sees the tokens outside the reasoning; `None` if loops may go on.
    loops: Option<LoopDetector>,
    characters: Utf8Stream,
    parser: AnswerParser,
    stops: StopStrings,
    alignment: LogprobAlignment,
    /// The number of bytes that `characters` has given out.
    decoded_bytes: usize,
    /// The range of the decoded bytes that `stops` holds back.
    held: Range<usize>,
    open: Option<BlockKind>,
    has_called: bool,
    /// Set when the text itself ends the reply; later tokens do not count.
    finish_reason: Option<FinishReason>,
    output_tokens: usize,
    reasoning_tokens: usize,
}

impl OutputProcessor {
    pub fn new(tokenizer: Arc<Tokenizer>, options: AnswerOptions, job: Job) -> Self {
        OutputProcessor {
            call_opener: tokenizer
                .special_token(options.style.opener())
                .filter(|_| !options.tools.is_empty()),
            alignment: LogprobAlignment::new(Arc::clone(&tokenizer)),
            tokenizer,
            is_single_call: job.is_single_call,
            stop_tokens: job.stop_tokens,
            loops: (!job.settings.ignores_stop_tokens).then(|| LoopDetector::new(REPLY_TOKENS)),
            characters: Utf8Stream::default(),
            parser: AnswerParser::new(options),
            stops: StopStrings::new(job.stops),
            decoded_bytes: 0,
            held: 0..0,
            open: None,
            has_called: false,
            finish_reason: None,
            output_tokens: 0,
            reasoning_tokens: 0,
        }
    }

    /// Whether the reply has ended, so that the engine should stop.
    pub fn is_over(&self) -> bool {
        self.finish_reason.is_some()
    }

    pub fn push(&mut self, token: u32, logprobs: Option<Logprobs>) -> Vec<Event> {
        if self.is_over() {
            return Vec::new();
        }
        self.output_tokens += 1;
        self.reasoning_tokens += usize::from(self.parser.is_thinking());
        let loops = self.loops.as_mut().filter(|_| !self.parser.is_only_thinking());
        let period = loops.and_then(|loops| loops.push(token));
        let mut events = self.read(token, logprobs);
        if !self.is_over() && self.parser.has_invented_result() {
            events.extend(self.flush(true));
            self.finish_reason.get_or_insert(FinishReason::Calls);
        }
        if !self.is_over() && (period.is_some() || self.parser.is_broken()) {
            events.extend(self.flush(false));
            let looping = period.map(repetition::describe);
            self.finish_reason.get_or_insert_with(|| cut_short(looping.as_deref().unwrap_or(BROKEN_CALL)));
        }
        events
    }

    fn read(&mut self, token: u32, logprobs: Option<Logprobs>) -> Vec<Event> {
        if let Some(deltas) = self.parser.push_marker(&self.tokenizer, token) {
            return self.events(deltas);
        }
        let mut events = Vec::new();
        // An argument keeps a control token's spelling, or a file would be written without it.
        if self.tokenizer.kind(token) == TokenKind::Control && !self.parser.is_in_argument() {
            let spelling = self.tokenizer.decode(&[token]);
            let opens_call = Some(token) == self.call_opener;
            if self.stops.contains(&spelling) || (!opens_call && self.stops.may_match(&spelling)) {
                events = self.match_control(&spelling);
            }
            if !opens_call {
                return events;
            }
        }
        let text = self.decode(token, logprobs);
        let deltas = self.parser.push(&text);
        events.extend(self.events(deltas));
        events
    }

    /// Gives the characters that the token completes, and notes where its bytes lie.
    fn decode(&mut self, token: u32, logprobs: Option<Logprobs>) -> String {
        let mut text = String::new();
        let mut offsets = Vec::new();
        for &byte in self.tokenizer.bytes(token) {
            text += &self.characters.push(&[byte]);
            let own_character = text.chars().next_back().filter(|_| !self.characters.is_inside_character());
            offsets.push(self.decoded_bytes + text.len() - own_character.map_or(0, char::len_utf8));
        }
        self.decoded_bytes += text.len();
        if let Some(logprobs) = logprobs {
            self.alignment.add_token(ScoredToken { token, logprobs, offsets });
        }
        text
    }

    /// Matches the stop strings against a control token, unless it stands in reasoning or in a call.
    fn match_control(&mut self, spelling: &str) -> Vec<Event> {
        let Some(deltas) = self.parser.release_text() else { return Vec::new() };
        let mut events = self.events(deltas);
        if !self.is_over() {
            let (text, stop) = self.stops.push_control(spelling);
            self.write_text(&text, &mut events);
            self.finish_reason = stop.map(FinishReason::StopString);
        }
        events
    }

    pub fn finish(mut self, summary: Summary) -> (Vec<Event>, Outcome) {
        let is_chosen = matches!(summary.finish, Finish::Stop(_));
        self.output_tokens += usize::from(is_chosen && !self.is_over());
        let deltas = self.parser.push(&mem::take(&mut self.characters).finish());
        let mut events = self.events(deltas);
        if let Finish::Stop(token) = summary.finish {
            let spelling = self.tokenizer.decode(&[token]);
            if self.stops.contains(&spelling) && !self.has_called {
                events.extend(self.match_control(&spelling));
            }
        }
        events.extend(self.flush(is_chosen));
        let is_only_reasoning = self.reasoning_tokens > 0
            && !self.has_called
            && matches!(self.open, None | Some(BlockKind::Reasoning));
        let finish_reason = self.finish_reason.take().unwrap_or_else(|| match summary.finish {
            Finish::Stop(_) if self.parser.is_broken() => cut_short(BROKEN_CALL),
            Finish::Stop(token) if is_only_reasoning && !self.stop_tokens.contains(&token) => {
                cut_short("the model wrote nothing but reasoning")
            }
            Finish::Stop(_) if self.has_called => FinishReason::Calls,
            Finish::Stop(_) => FinishReason::Natural,
            Finish::Length => FinishReason::TokenLimit,
            Finish::ContextFull => FinishReason::ContextFull,
            Finish::Cancelled => FinishReason::Abandoned,
        });
        events.extend(self.open.map(|_| Event::Close(!finish_reason.is_cut())));
        let OutputProcessor { output_tokens, reasoning_tokens, .. } = self;
        (events, Outcome { finish_reason, output_tokens, reasoning_tokens, summary })
    }

    /// Gives all that is held back, when the model has ended its answer by choice or not.
    fn flush(&mut self, is_chosen: bool) -> Vec<Event> {
        let deltas = if is_chosen { self.parser.finish() } else { self.parser.cut() };
        let mut events = self.events(deltas);
        self.release_text(&mut events);
        events
    }

    fn events(&mut self, deltas: Vec<AnswerDelta>) -> Vec<Event> {
        let mut events = Vec::new();
        let mut offsets = self.parser.text_offsets().to_vec().into_iter();
        for delta in deltas {
            match delta {
                _ if self.is_over() => break,
                AnswerDelta::Reasoning(text) => {
                    self.write(
                        BlockKind::Reasoning,
                        AlignedText { text, logprob_entries: Vec::new() },
                        &mut events,
                    );
                }
                AnswerDelta::Text(text) => {
                    let offset = offsets.next().expect("every text piece has an offset");
                    if offset != self.held.end {
                        self.release_text(&mut events);
                        self.held.start = offset;
                    }
                    self.held.end = offset + text.len();
                    let (text, stop) = self.stops.push(&text);
                    self.write_text(&text, &mut events);
                    self.finish_reason = stop.map(FinishReason::StopString);
                }
                AnswerDelta::Call(_) if self.is_single_call && self.has_called => {
                    self.finish_reason = Some(FinishReason::Calls)
                }
                AnswerDelta::Call(name) => {
                    self.release_text(&mut events);
                    self.begin(BlockKind::Call(name), &mut events);
                }
                AnswerDelta::Arguments(text) => events.push(Event::Delta(text, Vec::new())),
                AnswerDelta::CallEnd => {
                    self.open = None;
                    self.has_called = true;
                    events.push(Event::Close(true));
                }
            }
        }
        events
    }

    /// Gives out the text that might have been the start of a stop string, or that waits for the rest of its token.
    fn release_text(&mut self, events: &mut Vec<Event>) {
        let text = self.stops.flush();
        self.write_text(&text, events);
        let rest = self.alignment.flush();
        self.write(BlockKind::Text, rest, events);
    }

    /// Writes what `stops` has let through.
    fn write_text(&mut self, text: &str, events: &mut Vec<Event>) {
        let aligned = self.alignment.push(text, self.held.start);
        self.held.start += text.len();
        self.write(BlockKind::Text, aligned, events);
    }

    fn write(
        &mut self,
        kind: BlockKind,
        AlignedText { text, logprob_entries }: AlignedText,
        events: &mut Vec<Event>,
    ) {
        if text.is_empty() {
            return;
        }
        if self.open.as_ref() != Some(&kind) {
            self.begin(kind, events);
        }
        events.push(Event::Delta(text, logprob_entries));
    }

    fn begin(&mut self, kind: BlockKind, events: &mut Vec<Event>) {
        events.extend(self.open.replace(kind.clone()).map(|_| Event::Close(true)));
        events.push(Event::Open(kind));
    }
}

/// The APIs have no other way to say that a reply is not whole, so the log tells the cause.
fn cut_short(cause: &str) -> FinishReason {
    tracing::warn!("a reply ends as if by its length limit: {cause}");
    FinishReason::TokenLimit
}
