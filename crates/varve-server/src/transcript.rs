//! Turns the engine's tokens into the events of a reply.

use std::mem;
use std::sync::Arc;

use varve_engine::{Finish, Logprobs, Summary};
use varve_text::{AnswerParser, AnswerShape, Piece, StopStrings, TokenKind, Tokenizer, Utf8Stream};

use crate::reply::{Candidate, Ending, Event, Kind, Outcome, Pick};

pub struct Transcript {
    tokenizer: Arc<Tokenizer>,
    /// The one control token that the parser must see.
    call_opener: Option<u32>,
    is_single_call: bool,
    characters: Utf8Stream,
    parser: AnswerParser,
    stops: StopStrings,
    /// Of the tokens whose text has not been given out yet.
    picks: Vec<Pick>,
    open: Option<Kind>,
    has_called: bool,
    /// Set when the text itself ends the reply; later tokens do not count.
    ending: Option<Ending>,
    output_tokens: usize,
    reasoning_tokens: usize,
}

impl Transcript {
    pub fn new(
        tokenizer: Arc<Tokenizer>,
        shape: AnswerShape,
        stops: Vec<String>,
        is_single_call: bool,
    ) -> Self {
        Transcript {
            call_opener: tokenizer.special_token(shape.style.opener()).filter(|_| !shape.tools.is_empty()),
            tokenizer,
            is_single_call,
            characters: Utf8Stream::default(),
            parser: AnswerParser::new(shape),
            stops: StopStrings::new(stops),
            picks: Vec::new(),
            open: None,
            has_called: false,
            ending: None,
            output_tokens: 0,
            reasoning_tokens: 0,
        }
    }

    /// Whether the reply has ended, so that the engine should stop.
    pub fn is_over(&self) -> bool {
        self.ending.is_some()
    }

    pub fn push(&mut self, token: u32, logprobs: Option<Logprobs>) -> Vec<Event> {
        if self.is_over() {
            return Vec::new();
        }
        self.output_tokens += 1;
        self.reasoning_tokens += usize::from(self.parser.is_thinking());
        if self.tokenizer.kind(token) == TokenKind::Control && Some(token) != self.call_opener {
            return Vec::new();
        }
        if let Some(Logprobs { chosen, best }) = logprobs.filter(|_| !self.parser.is_thinking()) {
            let candidate =
                |(token, logprob)| Candidate { bytes: self.tokenizer.bytes(token).to_vec(), logprob };
            self.picks.push(Pick {
                chosen: candidate((token, chosen)),
                best: best.into_iter().map(candidate).collect(),
            });
        }
        let pieces = self.parser.push(&self.characters.push(self.tokenizer.bytes(token)));
        self.events(pieces)
    }

    pub fn finish(mut self, summary: Summary) -> (Vec<Event>, Outcome) {
        let is_chosen = matches!(summary.finish, Finish::Stop(_));
        self.output_tokens += usize::from(is_chosen && !self.is_over());
        let mut pieces = self.parser.push(&mem::take(&mut self.characters).finish());
        pieces.extend(if is_chosen { self.parser.finish() } else { self.parser.cut() });
        let mut events = self.events(pieces);
        self.release_text(&mut events);
        let ending = self.ending.take().unwrap_or(match summary.finish {
            Finish::Stop(_) if self.has_called => Ending::Calls,
            Finish::Stop(_) => Ending::Natural,
            Finish::Length => Ending::TokenLimit,
            Finish::ContextFull => Ending::ContextFull,
            Finish::Cancelled => Ending::Abandoned,
        });
        events.extend(self.open.map(|_| Event::Close(!ending.is_cut())));
        let Transcript { output_tokens, reasoning_tokens, .. } = self;
        (events, Outcome { ending, output_tokens, reasoning_tokens, summary })
    }

    fn events(&mut self, pieces: Vec<Piece>) -> Vec<Event> {
        let mut events = Vec::new();
        for piece in pieces {
            match piece {
                _ if self.is_over() => break,
                Piece::Reasoning(text) => self.write(Kind::Reasoning, text, &mut events),
                Piece::Text(text) => {
                    let (text, stop) = self.stops.push(&text);
                    self.write(Kind::Text, text, &mut events);
                    self.ending = stop.map(Ending::StopString);
                }
                Piece::Call(_) if self.is_single_call && self.has_called => self.ending = Some(Ending::Calls),
                Piece::Call(name) => {
                    self.release_text(&mut events);
                    self.begin(Kind::Call(name), &mut events);
                }
                Piece::Arguments(text) => events.push(Event::Delta(text, Vec::new())),
                Piece::CallEnd => {
                    (self.open, self.has_called) = (None, true);
                    self.picks.clear();
                    events.push(Event::Close(true));
                }
            }
        }
        events
    }

    /// Gives out the text that might have been the start of a stop string.
    fn release_text(&mut self, events: &mut Vec<Event>) {
        let text = self.stops.flush();
        self.write(Kind::Text, text, events);
    }

    fn write(&mut self, kind: Kind, text: String, events: &mut Vec<Event>) {
        if text.is_empty() {
            return;
        }
        let picks = Some(mem::take(&mut self.picks)).filter(|_| kind == Kind::Text);
        if self.open.as_ref() != Some(&kind) {
            self.begin(kind, events);
        }
        events.push(Event::Delta(text, picks.unwrap_or_default()));
    }

    fn begin(&mut self, kind: Kind, events: &mut Vec<Event>) {
        events.extend(self.open.replace(kind.clone()).map(|_| Event::Close(true)));
        events.push(Event::Open(kind));
    }
}
