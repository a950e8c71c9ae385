//! One request on its way through the engine.

use std::borrow::Cow;
use std::ops::Range;
use std::time::Instant;

use varve_device::{
    Counters, DraftCounts, LogitsResult, LogitsSelection, MAX_DECODE_ROWS, Phase, Run, Stats,
};

use crate::answer::Answer;
use crate::cache::Origin;
use crate::drafts::Guesser;
use crate::error::require;
use crate::images::Images;
use crate::request::Limits;
use crate::response::Client;
use crate::{
    CacheSalt, Error, Event, Feed, Finish, Request, Response, Result, ScoreRequest, SlotStatus, Summary,
};

enum Task {
    Generate(Box<Answer>),
    Score { first_row: usize, with_drafts: bool },
}

pub struct Sequence {
    /// The given tokens, then the generated ones.
    pub tokens: Vec<u32>,
    pub images: Images,
    /// Guesses at the tokens after those, while a step checks them.
    pub drafts: Vec<u32>,
    /// Rows that have been handed to the stages.
    pub issued: usize,
    /// Tokens that have left the last stage.
    pub completed: usize,
    /// Tokens whose residual the draft head has taken in.
    pub drafted: usize,
    /// Tokens before this go as prefill rows, the others as decode rows.
    pub prompt_end: usize,
    /// Where a later prompt may depart from this one; `None` if the prefix cache is not used.
    pub hints: Option<Vec<usize>>,
    pub cache_salt: CacheSalt,
    pub stats: Stats,
    /// Its number in the order in which the scheduler got the requests.
    pub arrival: u64,
    /// The most tokens that will ever be read.
    pub capacity: usize,
    given: usize,
    reused: usize,
    /// The most known tokens in a run of decode rows.
    step: usize,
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
    pub fn generating(mut request: Request, limits: Limits) -> Result<(Self, Response)> {
        limits.check_request(&request)?;
        let hints = request.cache.then_some(std::mem::take(&mut request.checkpoints));
        let mut images =
            Images::new(std::mem::take(&mut request.images), &request.prompt, limits.vision_encoder)?;
        images.cache_salt = request.cache_salt;
        let cache_salt = request.cache_salt;
        let (answer, prompt) = Answer::new(request, limits);
        // The last token is sampled but never fed.
        let capacity = prompt.len().saturating_add(answer.max_tokens.saturating_sub(1)).min(limits.context);
        let (sequence, response) = Self::new(prompt, Task::Generate(Box::new(answer)), limits);
        Ok((Sequence { capacity, hints, cache_salt, images, ..sequence }, response))
    }

    pub fn scoring(request: ScoreRequest, limits: Limits) -> Result<(Self, Response)> {
        let ScoreRequest { tokens, images, feed, first_row, with_drafts } = request;
        limits.check_prompt(&tokens)?;
        require(limits.has_draft_head || !with_drafts, || {
            "the model has no draft head; --mtp gives it one".to_owned()
        })?;
        require(images.is_empty() || !with_drafts, || {
            "the draft head's logits are given for text only".to_owned()
        })?;
        let images = Images::new(images, &tokens, limits.vision_encoder)?;
        let (mut sequence, response) = Self::new(tokens, Task::Score { first_row, with_drafts }, limits);
        sequence.images = images;
        if let Feed::Decode(rows) = feed {
            let most = limits.window.min(MAX_DECODE_ROWS);
            require((1..=most).contains(&rows), || {
                format!("a step holds 1 to {most} decode rows, not {rows}")
            })?;
            (sequence.prompt_end, sequence.step) = (0, rows);
        }
        Ok((sequence, response))
    }

    fn new(tokens: Vec<u32>, task: Task, limits: Limits) -> (Self, Response) {
        let (client, response) = Client::connect();
        let given = tokens.len();
        let sequence = Sequence {
            tokens,
            images: Images::default(),
            drafts: Vec::new(),
            issued: 0,
            completed: 0,
            drafted: 0,
            prompt_end: given,
            hints: None,
            cache_salt: CacheSalt::default(),
            stats: Stats::default(),
            arrival: 0,
            capacity: given,
            given,
            reused: 0,
            step: 1,
            window: limits.window,
            task,
            outcome: None,
            client,
            queued_at: Instant::now(),
            started_at: None,
            prompt_read_at: None,
        };
        (sequence, response)
    }

    pub fn start(&mut self, Origin { reused, resumes_answer }: Origin) {
        (self.issued, self.completed, self.drafted, self.reused) = (reused, reused, reused, reused);
        // Taking up an answer where it was cut gives the same tokens as if it had not been.
        if resumes_answer {
            self.prompt_end = reused;
        }
        self.started_at = Some(Instant::now());
        self.report_progress();
        if let Task::Generate(answer) = &mut self.task {
            self.outcome = answer.constrain(None).err().map(Err);
        }
    }

    /// The tokens that need pages: those of the next step, and of the draft head's passes after it.
    pub fn reach(&self) -> usize {
        (self.tokens.len() + 2 * (self.window - 1)).min(self.capacity)
    }

    /// The known rows that can be issued now: the rest of the prompt, or one run of decode rows.
    pub fn ready_rows(&self) -> Option<(Phase, Range<usize>)> {
        if self.outcome.is_some() || self.issued >= self.tokens.len() {
            return None;
        }
        let is_prompt = self.issued < self.prompt_end;
        let mut end =
            if is_prompt { self.prompt_end } else { self.tokens.len().min(self.issued + self.step) };
        if let Some(first_row) = self.first_draft_row() {
            // The last stage keeps only a window of residuals for the draft head.
            if self.issued > self.completed {
                return None;
            }
            end = end.min(if self.issued < first_row { first_row } else { self.issued + self.window });
        }
        Some((if is_prompt { Phase::Prefill } else { Phase::Decode }, self.issued..end))
    }

    /// From where on the request wants the draft head's logits.
    pub fn first_draft_row(&self) -> Option<usize> {
        if let Task::Score { first_row, with_drafts: true } = self.task { Some(first_row) } else { None }
    }

    pub fn is_past_prompt(&self) -> bool {
        self.completed >= self.prompt_end
    }

    /// The sources of drafts and the most drafts in the next step, if that step is one of a running answer.
    pub fn guesser(&self) -> Option<(&Guesser, usize)> {
        let Task::Generate(answer) = &self.task else { return None };
        let room = (self.window - 1).min(self.capacity.saturating_sub(self.tokens.len()));
        answer.guesser.as_ref().filter(|_| self.outcome.is_none() && self.is_past_prompt()).zip(Some(room))
    }

    /// Gives the draft head's guesses at the next tokens.
    pub fn set_chain(&mut self, chain: Vec<u32>) {
        if let Task::Generate(answer) = &mut self.task
            && let Some(guesser) = &mut answer.guesser
        {
            (guesser.chain, guesser.unasked) = (chain, 0);
        }
    }

    /// What the last stage should return for the last of `rows` and the drafts after them, in order.
    pub fn wants(&self, rows: &Range<usize>) -> Vec<LogitsSelection> {
        match &self.task {
            Task::Generate(answer) if rows.end == self.tokens.len() && answer.max_tokens > 0 => {
                answer.wants(&self.tokens, &self.drafts)
            }
            Task::Generate(_) => Vec::new(),
            Task::Score { first_row, .. } => {
                vec![LogitsSelection::Logits; (rows.start.max(*first_row)..rows.end).len()]
            }
        }
    }

    /// Acts on a run that has left the last stage, with the answers to [`Self::wants`]. A draft stays if it is
    /// the token that was sampled before it. Returns the counts of the drafts.
    pub fn complete(&mut self, run: &Run, logits_results: Vec<LogitsResult>) -> Counters {
        self.completed += run.rows - run.drafts;
        if self.completed <= self.given && self.outcome.is_none() {
            self.report_progress();
        }
        if self.completed == self.given {
            self.prompt_read_at = Some(Instant::now());
        }
        let certain = self.completed;
        for (position, reading) in (run.start + run.rows - logits_results.len()..).zip(logits_results) {
            if self.outcome.is_some() {
                break;
            }
            if position >= certain {
                let can_use = matches!(&self.task, Task::Generate(answer) if answer.can_use(&reading));
                if !can_use || self.tokens[position] != self.drafts[position - certain] {
                    break;
                }
                self.completed += 1;
            }
            self.outcome = self.emit(position, reading).transpose();
        }
        let drafts = DraftCounts { proposed: run.drafts as u64, accepted: (self.completed - certain) as u64 };
        self.issued -= (drafts.proposed - drafts.accepted) as usize;
        self.drafts.clear();
        Counters { drafts, ..Counters::default() }
    }

    fn emit(&mut self, position: usize, reading: LogitsResult) -> Result<Option<Finish>> {
        let is_finite = match &reading {
            LogitsResult::Logits(logits) => logits.iter().all(|logit| logit.is_finite()),
            LogitsResult::Candidates(candidates) => candidates.log_total.is_finite(),
        };
        if !is_finite {
            return Err(Error::NonFiniteLogits { position });
        }
        let Task::Generate(answer) = &mut self.task else {
            if let LogitsResult::Logits(logits) = reading {
                self.send(Event::Logits(logits));
            }
            return Ok(None);
        };
        let (token, logprobs) = answer.extend(&mut self.tokens, reading)?;
        if answer.stop_tokens.contains(&token) {
            return Ok(Some(Finish::Stop(token)));
        }
        self.client.send(Ok(Event::Token { token, logprobs }));
        if answer.sampled == answer.max_tokens {
            return Ok(Some(Finish::Length));
        }
        if self.tokens.len() > self.capacity {
            return Ok(Some(Finish::ContextFull));
        }
        answer.constrain(Some(token)).map(|()| None)
    }

    pub fn send(&self, event: Event) {
        self.client.send(Ok(event));
    }

    /// Gives up. A failed step leaves the state unusable, so this overrides any other outcome.
    pub fn fail(&mut self, error: Error) {
        if !self.has_failed() {
            self.outcome = Some(Err(error));
        }
    }

    pub fn error(&self) -> Option<&Error> {
        self.outcome.as_ref()?.as_ref().err()
    }

    pub fn has_failed(&self) -> bool {
        self.error().is_some()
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

    /// Whether a later request may build on what has been read.
    pub fn is_reusable(&self) -> bool {
        self.hints.is_some() && self.completed > 0 && !self.has_failed()
    }

    /// What the prefix cache knows its first `length` tokens by.
    pub fn identity(&self, length: usize) -> Cow<'_, [u32]> {
        self.images.identity(&self.tokens[..length])
    }

    /// The last token of the answer, which was sampled but not read.
    pub fn unread(&self) -> Option<u32> {
        self.tokens.get(self.completed).copied().filter(|_| self.completed >= self.given)
    }

    pub fn status(&self) -> SlotStatus {
        SlotStatus {
            prompt_tokens: self.given,
            read_tokens: self.completed.min(self.given),
            reused_tokens: self.reused,
            generated_tokens: self.tokens.len() - self.given,
        }
    }

    /// Sends the last event.
    pub fn close(self) {
        let end = Instant::now();
        let (started_at, prompt_read_at) =
            (self.started_at.unwrap_or(end), self.prompt_read_at.unwrap_or(end));
        self.client.send(self.outcome.unwrap_or(Err(Error::Stopped)).map(|finish| {
            Event::Finished(Summary {
                finish,
                prompt_tokens: self.given,
                reused_tokens: self.reused,
                encoded_images: self.images.encoded,
                generated_tokens: self.tokens.len() - self.given,
                queue_time: started_at - self.queued_at,
                prompt_time: prompt_read_at - started_at,
                decode_time: end - prompt_read_at,
                stats: self.stats,
            })
        }));
    }

    fn report_progress(&self) {
        self.send(Event::Prompt { done: self.completed, total: self.given });
    }
}
