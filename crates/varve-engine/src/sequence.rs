//! One request on its way through the engine.

use std::ops::Range;
use std::time::Instant;

use varve_device::{MAX_GENERATED_ROWS, Reading, Role, Stats, Want};

use crate::error::require;
use crate::request::Limits;
use crate::response::Client;
use crate::sampler::Sampler;
use crate::{Error, Event, Feed, Finish, LogitsRequest, Request, Response, Result, Summary};

enum Task {
    Generate { sampler: Box<Sampler>, max_tokens: usize, stop_tokens: Vec<u32>, forced: Vec<u32> },
    Score { first_row: usize },
}

pub struct Sequence {
    /// The given tokens, then the generated ones.
    pub tokens: Vec<u32>,
    /// Tokens that have been handed to the stages.
    pub issued: usize,
    /// The most tokens that will ever be.
    pub capacity: usize,
    pub stats: Stats,
    /// Tokens that have left the last stage.
    completed: usize,
    given: usize,
    reused: usize,
    sampled: usize,
    /// Tokens before this go as prompt rows, the others as generated rows.
    prompt_end: usize,
    window: usize,
    task: Task,
    /// Once set, no more rows are issued.
    outcome: Option<Result<Finish>>,
    client: Client,
    queued_at: Instant,
    started_at: Option<Instant>,
    prompt_read_at: Option<Instant>,
}

impl Sequence {
    pub fn generating(request: Request, limits: Limits) -> Result<(Self, Response)> {
        let Request { prompt, sampling, max_tokens, stop_tokens, forced } = request;
        limits.check_prompt(&prompt)?;
        limits.check_tokens(
            sampling.logit_bias.iter().map(|&(token, _)| token).chain(forced.iter().copied()),
        )?;
        sampling.check()?;
        // The last token is sampled but never fed.
        let capacity = prompt.len().saturating_add(max_tokens.saturating_sub(1)).min(limits.context);
        let sampler = Box::new(Sampler::new(sampling, &prompt));
        let (sequence, response) =
            Self::new(prompt, Task::Generate { sampler, max_tokens, stop_tokens, forced });
        Ok((Sequence { capacity, ..sequence }, response))
    }

    pub fn scoring(request: LogitsRequest, limits: Limits) -> Result<(Self, Response)> {
        limits.check_prompt(&request.tokens)?;
        let (mut sequence, response) =
            Self::new(request.tokens, Task::Score { first_row: request.first_row });
        if let Feed::Generated(rows) = request.feed {
            let most = limits.window.min(MAX_GENERATED_ROWS);
            require((1..=most).contains(&rows), || {
                format!("a step holds 1 to {most} generated rows, not {rows}")
            })?;
            (sequence.prompt_end, sequence.window) = (0, rows);
        }
        Ok((sequence, response))
    }

    fn new(tokens: Vec<u32>, task: Task) -> (Self, Response) {
        let (client, response) = Client::connect();
        let given = tokens.len();
        let sequence = Sequence {
            tokens,
            issued: 0,
            capacity: given,
            stats: Stats::default(),
            completed: 0,
            given,
            reused: 0,
            sampled: 0,
            prompt_end: given,
            window: 1,
            task,
            outcome: None,
            client,
            queued_at: Instant::now(),
            started_at: None,
            prompt_read_at: None,
        };
        (sequence, response)
    }

    /// Whether this can go on from the state that `earlier` left. It needs one token more than that has read,
    /// for the logits; a request for logits needs every row.
    pub fn can_continue(&self, earlier: &History) -> bool {
        let extends = self.given > earlier.read && self.tokens.starts_with(&earlier.tokens[..earlier.read]);
        extends && matches!(self.task, Task::Generate { .. })
    }

    pub fn start(&mut self, earlier: Option<&History>) {
        if let Some(earlier) = earlier {
            (self.issued, self.completed, self.reused) = (earlier.read, earlier.read, earlier.read);
            // Taking up an answer where it was cut gives the same tokens as if it had not been.
            if earlier.ends_with_answer && self.tokens == earlier.tokens {
                self.prompt_end = earlier.read;
            }
        }
        self.started_at = Some(Instant::now());
        self.report_progress();
    }

    /// The rows that can be issued now: the rest of the prompt, or one window of generated rows.
    pub fn ready_rows(&self) -> Option<(Role, Range<usize>)> {
        if self.outcome.is_some() || self.issued == self.tokens.len() {
            None
        } else if self.issued < self.prompt_end {
            Some((Role::Prompt, self.issued..self.prompt_end))
        } else {
            Some((Role::Generated, self.issued..self.tokens.len().min(self.issued + self.window)))
        }
    }

    pub fn is_past_prompt(&self) -> bool {
        self.completed >= self.prompt_end
    }

    /// What the last stage should return for the token at `position`, if anything.
    pub fn want(&self, position: usize) -> Option<Want> {
        match &self.task {
            Task::Generate { sampler, max_tokens, .. } => {
                (position + 1 == self.tokens.len() && *max_tokens > 0).then(|| sampler.want())
            }
            Task::Score { first_row } => (position >= *first_row).then_some(Want::Logits),
        }
    }

    /// Takes note that `rows` more tokens have left the last stage; their readings follow.
    pub fn advance(&mut self, rows: usize) {
        self.completed += rows;
        if self.completed <= self.given && self.outcome.is_none() {
            self.report_progress();
        }
        if self.completed == self.given {
            self.prompt_read_at = Some(Instant::now());
        }
    }

    /// Acts on the answer to [`Self::want`].
    pub fn accept(&mut self, position: usize, reading: Reading) {
        if self.outcome.is_none() {
            self.outcome = self.emit(position, reading).transpose();
        }
    }

    fn emit(&mut self, position: usize, reading: Reading) -> Result<Option<Finish>> {
        let is_finite = match &reading {
            Reading::Logits(logits) => logits.iter().all(|logit| logit.is_finite()),
            Reading::Candidates(candidates) => candidates.log_total.is_finite(),
        };
        if !is_finite {
            return Err(Error::NonFiniteLogits { position });
        }
        let Task::Generate { sampler, max_tokens, stop_tokens, forced } = &mut self.task else {
            if let Reading::Logits(logits) = reading {
                self.client.send(Ok(Event::Logits(logits)));
            }
            return Ok(None);
        };
        let token = sampler.sample(reading, position)?;
        self.tokens.push(forced.get(self.sampled).copied().unwrap_or(token));
        sampler.observe(&self.tokens);
        self.sampled += 1;
        if stop_tokens.contains(&token) {
            return Ok(Some(Finish::Stop(token)));
        }
        self.client.send(Ok(Event::Token(token)));
        if self.sampled == *max_tokens {
            return Ok(Some(Finish::Length));
        }
        Ok((self.tokens.len() > self.capacity).then_some(Finish::ContextFull))
    }

    /// Gives up. A failed step leaves the state unusable, so this overrides any other outcome.
    pub fn fail(&mut self, error: Error) {
        if !matches!(self.outcome, Some(Err(_))) {
            self.outcome = Some(Err(error));
        }
    }

    /// Notices a cancellation or the end of the work, and says whether the sequence can be [closed](Self::close).
    pub fn poll_over(&mut self) -> bool {
        if self.completed == self.tokens.len() {
            self.outcome.get_or_insert(Ok(Finish::Length));
        } else if self.client.has_cancelled() {
            self.outcome.get_or_insert(Ok(Finish::Cancelled));
        }
        self.outcome.is_some() && self.completed == self.issued
    }

    /// Sends the last event. Returns what its slot's state holds, if a later request may build on that.
    pub fn close(self) -> Option<History> {
        let end = Instant::now();
        let (started_at, prompt_read_at) =
            (self.started_at.unwrap_or(end), self.prompt_read_at.unwrap_or(end));
        let outcome = self.outcome.unwrap_or(Err(Error::Stopped));
        let is_reusable = outcome.is_ok() && self.completed > 0 && matches!(self.task, Task::Generate { .. });
        self.client.send(outcome.map(|finish| {
            Event::Finished(Summary {
                finish,
                prompt_tokens: self.given,
                reused_tokens: self.reused,
                generated_tokens: self.sampled,
                queue_time: started_at - self.queued_at,
                prompt_time: prompt_read_at - started_at,
                decode_time: end - prompt_read_at,
                stats: self.stats,
            })
        }));
        is_reusable.then_some(History {
            tokens: self.tokens,
            read: self.completed,
            ends_with_answer: self.sampled > 0,
        })
    }

    fn report_progress(&self) {
        self.client.send(Ok(Event::Prompt { done: self.completed, total: self.given }));
    }
}

/// The tokens of a finished sequence.
pub struct History {
    tokens: Vec<u32>,
    /// How many of them the state has seen.
    pub read: usize,
    ends_with_answer: bool,
}
