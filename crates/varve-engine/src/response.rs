//! The stream of events that answers a request.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use varve_device::Stats;

use crate::threads::lock;
use crate::{Error, Result};

/// One thing that happened to a request.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The request left the queue, or another chunk of its prompt has been prefilled.
    Prompt {
        /// Tokens prefilled so far, reused ones included.
        done: usize,
        /// Tokens in the prompt.
        total: usize,
    },
    /// The next token of the answer.
    Token {
        /// Its id.
        token: u32,
        /// Present if the request asked for them.
        logprobs: Option<Logprobs>,
    },
    /// The next row of a [`ScoreRequest`](crate::ScoreRequest).
    Logits(Vec<f32>),
    /// The draft head's next row, if that request asks for them.
    DraftLogits(Vec<f32>),
    /// The last event, unless an error takes its place.
    Finished(Summary),
}

/// The model's own log-probabilities at one position, before penalties, temperature and constraints.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// Of the token that was chosen.
    pub chosen: f32,
    /// The likeliest tokens, best first.
    pub best: Vec<(u32, f32)>,
}

/// Why a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// This stop token was sampled.
    Stop(u32),
    /// All that was asked for has been sent.
    Length,
    /// The sequence fills the context.
    ContextFull,
    /// It was cancelled.
    Cancelled,
}

/// What a finished request took.
#[derive(Clone, Debug, PartialEq)]
pub struct Summary {
    /// Why it ended.
    pub finish: Finish,
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// Those whose state an earlier request had left.
    pub reused_tokens: usize,
    /// Images that went through the vision encoder, because no earlier request had left their result.
    pub encoded_images: usize,
    /// Tokens sampled, a stop token included. The first comes with the prompt.
    pub generated_tokens: usize,
    /// Waiting for a slot.
    pub queue_time: Duration,
    /// From then until the end of prefill.
    pub prompt_time: Duration,
    /// From then until the end.
    pub decode_time: Duration,
    /// The counters of its own rows.
    pub stats: Stats,
}

impl Summary {
    /// The prompt's tokens that were prefilled; `None` if it was cancelled, perhaps before the end of prefill.
    pub fn read_tokens(&self) -> Option<usize> {
        let is_read = self.generated_tokens > 0 || self.finish != Finish::Cancelled;
        is_read.then_some(self.prompt_tokens - self.reused_tokens)
    }

    /// Prefill tokens per second; `None` if there were none.
    pub fn prompt_rate(&self) -> Option<f64> {
        rate(self.read_tokens()?, self.prompt_time)
    }

    /// Decode tokens per second. The first token comes from prefill, and does not count.
    pub fn decode_rate(&self) -> Option<f64> {
        rate(self.generated_tokens.saturating_sub(1), self.decode_time)
    }
}

fn rate(tokens: usize, time: Duration) -> Option<f64> {
    Some(tokens as f64 / time.as_secs_f64()).filter(|rate| rate.is_normal())
}

/// Cancels a request from any thread.
#[derive(Clone, Debug, Default)]
pub struct Canceller(Arc<AtomicBool>);

impl Canceller {
    /// Ends the request after the steps that are under way, with [`Finish::Cancelled`].
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// The events of one request; iterating waits for each. Dropping it cancels the request.
#[derive(Debug)]
pub struct Response {
    /// `None` once the last event has been taken.
    events: Option<Receiver<Result<Event>>>,
    canceller: Canceller,
    waker: Arc<Mutex<Option<Waker>>>,
}

impl Response {
    /// The next event without waiting, for asynchronous callers.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Event>>> {
        let Some(events) = &self.events else { return Poll::Ready(None) };
        *lock(&self.waker) = Some(context.waker().clone());
        match events.try_recv() {
            Err(TryRecvError::Empty) => Poll::Pending,
            received => Poll::Ready(Some(self.deliver(received.ok()))),
        }
    }

    fn deliver(&mut self, received: Option<Result<Event>>) -> Result<Event> {
        let event = received.unwrap_or(Err(Error::Stopped));
        if matches!(event, Ok(Event::Finished(_)) | Err(_)) {
            self.events = None;
        }
        event
    }

    /// A way to cancel that still delivers the [`Summary`].
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Waits for the end, and returns the tokens that have not been taken yet.
    pub fn wait(self) -> Result<(Vec<u32>, Summary)> {
        let mut tokens = Vec::new();
        for event in self {
            match event? {
                Event::Token { token, .. } => tokens.push(token),
                Event::Finished(summary) => return Ok((tokens, summary)),
                Event::Prompt { .. } | Event::Logits(_) | Event::DraftLogits(_) => {}
            }
        }
        Err(Error::Stopped)
    }
}

impl Iterator for Response {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Result<Event>> {
        let received = self.events.as_ref()?.recv().ok();
        Some(self.deliver(received))
    }
}

impl Drop for Response {
    fn drop(&mut self) {
        self.canceller.cancel();
    }
}

/// The engine's end of a [`Response`].
pub(crate) struct Client {
    events: Sender<Result<Event>>,
    canceller: Canceller,
    waker: Arc<Mutex<Option<Waker>>>,
}

impl Drop for Client {
    fn drop(&mut self) {
        // Wakes a response that never got its last event; any other has stopped listening.
        self.send(Err(Error::Stopped));
    }
}

impl Client {
    pub fn connect() -> (Client, Response) {
        let (sender, receiver) = mpsc::channel();
        let canceller = Canceller::default();
        let waker = Arc::default();
        (
            Client { events: sender, canceller: canceller.clone(), waker: Arc::clone(&waker) },
            Response { events: Some(receiver), canceller, waker },
        )
    }

    /// Never blocks, so a slow reader holds up nobody else.
    pub fn send(&self, event: Result<Event>) {
        // A response that is gone has cancelled its request.
        let _ = self.events.send(event);
        let waker = lock(&self.waker).take();
        waker.into_iter().for_each(Waker::wake);
    }

    pub fn has_cancelled(&self) -> bool {
        self.canceller.0.load(Ordering::Relaxed)
    }
}
