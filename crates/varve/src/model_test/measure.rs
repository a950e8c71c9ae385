//! Runs one task through the engine, past the prefix cache.

use std::time::Instant;

use varve_device::{Candidates, DraftCounts};
use varve_engine::{Engine, Error, Event, Feed, Finish, Request, Response, ScoreRequest, Script, Summary};

use super::tasks::{DRAFTED_TOKENS, Task};

/// Why a task has no score.
#[derive(Debug)]
pub enum Stop {
    Deadline,
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Stop::Failed(error)
    }
}

pub struct Scorer<'a> {
    pub engine: &'a Engine,
    pub deadline: Option<Instant>,
}

impl Scorer<'_> {
    /// The cross-entropy of the task's words, read as prefill. Per byte, it does not depend on the tokenizer.
    pub fn bits_per_byte(&self, task: &Task) -> Result<f64, Stop> {
        let expected = task.pieces.concat();
        // The last token is read too, so that the engine checks that it is in the vocabulary.
        let tokens = [&task.prompt[..], &expected].concat();
        let first_row = task.prompt.len().saturating_sub(1);
        let request = ScoreRequest { first_row, ..ScoreRequest::new(tokens, Feed::Prefill) };
        let mut expected = expected.into_iter();
        let mut nats = 0.0;
        self.follow(
            || self.engine.logits(request),
            |event| {
                if let Event::Logits(logits) = event
                    && let Some(next) = expected.next()
                {
                    nats +=
                        f64::from(Candidates::pick(&logits, 1, &[], None).log_total - logits[next as usize]);
                }
            },
        )?;
        Ok(nats / std::f64::consts::LN_2 / task.bytes as f64)
    }

    /// How many of the task's words greedy decode gets right, each after the right ones before it.
    pub fn copied_words(&self, task: &Task) -> Result<usize, Stop> {
        let forced = task.pieces.concat();
        let request = Request { cache: false, ..Request::new(task.prompt.clone(), forced.len()) };
        let mut sampled = Vec::new();
        self.follow(
            || self.engine.generate(Request { forced, ..request }),
            |event| {
                if let Event::Token { token, .. } = event {
                    sampled.push(token);
                }
            },
        )?;
        let mut rest = &sampled[..];
        Ok(task.pieces.iter().filter(|word| rest.split_off(..word.len()) == Some(word)).count())
    }

    /// The draft head's drafts in a free answer. It makes one in every step, whatever that costs, and lookup makes none.
    pub fn head_drafts(&self, task: &Task) -> Result<DraftCounts, Stop> {
        self.drafts(task, DRAFTED_TOKENS, Some(Script { window: 2, answer: Vec::new() }))
    }

    /// The drafts in a free answer of the task's own length. Forced tokens would accept them whatever the model says.
    pub fn lookup_drafts(&self, task: &Task) -> Result<DraftCounts, Stop> {
        self.drafts(task, task.pieces.concat().len(), None)
    }

    fn drafts(&self, task: &Task, tokens: usize, script: Option<Script>) -> Result<DraftCounts, Stop> {
        let request = Request { cache: false, script, ..Request::new(task.prompt.clone(), tokens) };
        Ok(self.follow(|| self.engine.generate(request), drop)?.stats.total.drafts)
    }

    /// Waits for the request's last event even after the deadline, so that none of its steps is recorded.
    fn follow(
        &self,
        submit: impl FnOnce() -> varve_engine::Result<Response>,
        mut on_event: impl FnMut(Event),
    ) -> Result<Summary, Stop> {
        let is_late = || self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        if is_late() {
            return Err(Stop::Deadline);
        }
        let response = submit()?;
        let canceller = response.canceller();
        for event in response {
            match event? {
                Event::Finished(Summary { finish: Finish::Cancelled, .. }) => return Err(Stop::Deadline),
                Event::Finished(summary) => return Ok(summary),
                event => on_event(event),
            }
            if is_late() {
                canceller.cancel();
            }
        }
        Err(Error::Stopped.into())
    }
}
