//! One request on its way through the engine: its tokens, how far it has come, and the events that it sends.

use std::borrow::Cow;
use std::ops::Range;
use std::time::Instant;

use varve_device::{
    Counters, DraftCounts, LogitsResult, LogitsSelection, MAX_DECODE_ROWS, Phase, Run, Stats,
};

use crate::drafts::Drafter;
use crate::error::require;
use crate::generation::Generation;
use crate::images::Images;
use crate::prefix_cache::CacheHit;
use crate::request::Limits;
use crate::response::Client;
use crate::{
    CacheSalt, Error, Event, Feed, Finish, Request, Response, Result, ScoreRequest, SlotStatus, Summary,
};

enum Task {
    Generate(Box<Generation>),
    Score { first_row: usize, with_drafts: bool },
}

pub struct Sequence {
    /// The prompt, then the generated ones.
    pub tokens: Vec<u32>,
    pub images: Images,
    /// The drafts that follow `tokens` in the step that is in flight.
    pub drafts: Vec<u32>,
    /// Rows that have been scheduled, including those that are still in flight.
    pub issued: usize,
    /// Tokens whose KV and state have been computed, which is vLLM's `num_computed_tokens`.
    pub completed: usize,
    /// Tokens that have an entry in the draft head's KV cache.
    pub drafted: usize,
    /// Tokens before this go as prefill rows, the others as decode rows.
    pub prompt_end: usize,
    /// Positions at which a later prompt may differ from this one, such as message borders;
    /// `None` if the prefix cache is not used.
    pub checkpoint_hints: Option<Vec<usize>>,
    pub cache_salt: CacheSalt,
    pub stats: Stats,
    /// Its number in the order in which the scheduler got the requests.
    pub arrival: u64,
    /// The most tokens that it will ever need KV for.
    pub capacity: usize,
    prompt_len: usize,
    /// Tokens that came from the prefix cache.
    reused: usize,
    /// The most decode rows in one step, without drafts. It is above 1 only when scoring.
    decode_rows: usize,
    /// The most decode rows in one step, with drafts.
    window: usize,
    task: Task,
    /// Once set, no more rows are issued.
    outcome: Option<Result<Finish>>,
    client: Client,
    queued_at: Instant,
    started_at: Option<Instant>,
    prefilled_at: Option<Instant>,
}

impl Sequence {
    pub fn for_generation(mut request: Request, limits: Limits) -> Result<(Self, Response)> {
        limits.check_request(&request)?;
        let checkpoint_hints = request.cache.then_some(std::mem::take(&mut request.checkpoints));
        let mut images =
            Images::new(std::mem::take(&mut request.images), &request.prompt, limits.vision_encoder)?;
        images.cache_salt = request.cache_salt;
        let cache_salt = request.cache_salt;
        let (generation, prompt) = Generation::new(request, limits);
        // The last token is sampled but never fed.
        let capacity =
            prompt.len().saturating_add(generation.max_tokens.saturating_sub(1)).min(limits.context);
        let (sequence, response) = Self::new(prompt, Task::Generate(Box::new(generation)), limits);
        Ok((Sequence { capacity, checkpoint_hints, cache_salt, images, ..sequence }, response))
    }

    pub fn for_scoring(request: ScoreRequest, limits: Limits) -> Result<(Self, Response)> {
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
            sequence.prompt_end = 0;
            sequence.decode_rows = rows;
        }
        Ok((sequence, response))
    }

    fn new(tokens: Vec<u32>, task: Task, limits: Limits) -> (Self, Response) {
        let (client, response) = Client::connect();
        let prompt_len = tokens.len();
        let sequence = Sequence {
            tokens,
            images: Images::default(),
            drafts: Vec::new(),
            issued: 0,
            completed: 0,
            drafted: 0,
            prompt_end: prompt_len,
            checkpoint_hints: None,
            cache_salt: CacheSalt::default(),
            stats: Stats::default(),
            arrival: 0,
            capacity: prompt_len,
            prompt_len,
            reused: 0,
            decode_rows: 1,
            window: limits.window,
            task,
            outcome: None,
            client,
            queued_at: Instant::now(),
            started_at: None,
            prefilled_at: None,
        };
        (sequence, response)
    }

    pub fn start(&mut self, CacheHit { reused, resumes_answer }: CacheHit) {
        self.issued = reused;
        self.completed = reused;
        self.drafted = reused;
        self.reused = reused;
        // An answer that was cut off goes on with a decode row, so that it gets the tokens that it would have had.
        if resumes_answer {
            self.prompt_end = reused;
        }
        self.started_at = Some(Instant::now());
        self.report_progress();
        if let Task::Generate(generation) = &mut self.task
            && let Err(error) = generation.constrain(None)
        {
            self.outcome = Some(Err(error));
        }
    }

    /// The tokens that need pages: those of the next step, and of the draft head's passes after it.
    pub fn tokens_needed(&self) -> usize {
        (self.tokens.len() + 2 * (self.window - 1)).min(self.capacity)
    }

    /// The rows, without drafts, that can be issued now: the rest of the prompt, or one run of decode rows.
    pub fn ready_rows(&self) -> Option<(Phase, Range<usize>)> {
        if self.outcome.is_some() || self.issued >= self.tokens.len() {
            return None;
        }
        let is_prompt = self.issued < self.prompt_end;
        let mut end =
            if is_prompt { self.prompt_end } else { self.tokens.len().min(self.issued + self.decode_rows) };
        if let Some(first_row) = self.first_draft_row() {
            // The last stage keeps only a window of residuals for the draft head.
            if self.issued > self.completed {
                return None;
            }
            end = end.min(if self.issued < first_row { first_row } else { self.issued + self.window });
        }
        Some((if is_prompt { Phase::Prefill } else { Phase::Decode }, self.issued..end))
    }

    /// The first row for which the request wants the draft head's logits.
    pub fn first_draft_row(&self) -> Option<usize> {
        if let Task::Score { first_row, with_drafts: true } = self.task { Some(first_row) } else { None }
    }

    pub fn is_past_prompt(&self) -> bool {
        self.completed >= self.prompt_end
    }

    /// Its phase and when that began, as its [`Summary`] will count them. `None` while it is in the queue.
    pub fn phase(&self) -> Option<(Phase, Instant)> {
        match self.prefilled_at {
            Some(prefilled_at) => Some((Phase::Decode, prefilled_at)),
            None => {
                Some((if self.is_past_prompt() { Phase::Decode } else { Phase::Prefill }, self.started_at?))
            }
        }
    }

    /// The tokens of its prompt that the prefix cache did not have.
    pub fn prefill_tokens(&self) -> usize {
        self.prompt_end.saturating_sub(self.reused)
    }

    /// The drafter, and the most drafts that the next step may have. `None` unless the request is decoding.
    pub fn drafter(&self) -> Option<(&Drafter, usize)> {
        let Task::Generate(generation) = &self.task else { return None };
        let room = (self.window - 1).min(self.capacity.saturating_sub(self.tokens.len()));
        generation
            .drafter
            .as_ref()
            .filter(|_| self.outcome.is_none() && self.is_past_prompt())
            .zip(Some(room))
    }

    /// Stores the drafts that the draft head has just made.
    pub fn set_chain(&mut self, chain: Vec<u32>) {
        if let Task::Generate(generation) = &mut self.task
            && let Some(drafter) = &mut generation.drafter
        {
            drafter.set_chain(chain);
        }
    }

    /// What the last stage should return for the last of `rows` and the drafts after them, in order.
    pub fn logits_selections(&self, rows: &Range<usize>) -> Vec<LogitsSelection> {
        match &self.task {
            Task::Generate(generation) if rows.end == self.tokens.len() && generation.max_tokens > 0 => {
                generation.logits_selections(&self.tokens, &self.drafts)
            }
            Task::Generate(_) => Vec::new(),
            Task::Score { first_row, .. } => {
                vec![LogitsSelection::Logits; (rows.start.max(*first_row)..rows.end).len()]
            }
        }
    }

    /// Takes in a finished run of rows, with the results that [`Self::logits_selections`] asked for. A draft is
    /// accepted if it equals the token that was sampled before it. Returns the counts of the drafts.
    pub fn complete(&mut self, run: &Run, logits_results: Vec<LogitsResult>, ended_at: Instant) -> Counters {
        self.completed += run.rows - run.drafts;
        if self.completed <= self.prompt_len && self.outcome.is_none() {
            self.report_progress();
        }
        if self.completed == self.prompt_len {
            self.prefilled_at = Some(ended_at);
        }
        let certain = self.completed;
        for (position, result) in (run.start + run.rows - logits_results.len()..).zip(logits_results) {
            if self.outcome.is_some() {
                break;
            }
            if position >= certain {
                let can_use = matches!(&self.task, Task::Generate(generation) if generation.can_use(&result));
                if !can_use || self.tokens[position] != self.drafts[position - certain] {
                    break;
                }
                self.completed += 1;
            }
            self.outcome = self.emit(position, result).transpose();
        }
        let drafts = DraftCounts { proposed: run.drafts as u64, accepted: (self.completed - certain) as u64 };
        self.issued -= (drafts.proposed - drafts.accepted) as usize;
        self.drafts.clear();
        Counters { drafts, ..Counters::default() }
    }

    /// Samples from the logits at `position`, or sends them as they are. Returns why the request ends, if it does.
    fn emit(&mut self, position: usize, result: LogitsResult) -> Result<Option<Finish>> {
        let is_finite = match &result {
            LogitsResult::Logits(logits) => logits.iter().all(|logit| logit.is_finite()),
            LogitsResult::Candidates(candidates) => candidates.log_total.is_finite(),
        };
        if !is_finite {
            return Err(Error::NonFiniteLogits { position });
        }
        let Task::Generate(generation) = &mut self.task else {
            if let LogitsResult::Logits(logits) = result {
                self.send(Event::Logits(logits));
            }
            return Ok(None);
        };
        let (token, logprobs) = generation.extend(&mut self.tokens, result)?;
        if generation.stop_tokens.contains(&token) {
            return Ok(Some(Finish::Stop(token)));
        }
        self.client.send(Ok(Event::Token { token, logprobs }));
        if generation.sampled == generation.max_tokens {
            return Ok(Some(Finish::Length));
        }
        if self.tokens.len() > self.capacity {
            return Ok(Some(Finish::ContextFull));
        }
        generation.constrain(Some(token)).map(|()| None)
    }

    pub fn send(&self, event: Event) {
        self.client.send(Ok(event));
    }

    /// Ends the request with an error, even if it had already finished well. Only the first error is kept.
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
    pub fn poll_finished(&mut self) -> bool {
        if self.completed == self.tokens.len() {
            self.outcome.get_or_insert(Ok(Finish::Length));
        } else if self.client.has_cancelled() {
            self.outcome.get_or_insert(Ok(Finish::Cancelled));
        }
        self.outcome.is_some() && self.completed == self.issued
    }

    /// Whether a later request may reuse its KV and state.
    pub fn is_reusable(&self) -> bool {
        self.checkpoint_hints.is_some() && self.completed > 0 && !self.has_failed()
    }

    /// Its first `length` tokens as the prefix cache compares them, with each image's hash in place of its
    /// placeholders.
    pub fn cache_key(&self, length: usize) -> Cow<'_, [u32]> {
        self.images.cache_key(&self.tokens[..length])
    }

    /// The last token of the answer, if it was sampled but has not been through the model.
    pub fn pending_token(&self) -> Option<u32> {
        self.tokens.get(self.completed).copied().filter(|_| self.completed >= self.prompt_len)
    }

    pub fn status(&self) -> SlotStatus {
        SlotStatus {
            prompt_tokens: self.prompt_len,
            read_tokens: self.completed.min(self.prompt_len),
            reused_tokens: self.reused,
            generated_tokens: self.tokens.len() - self.prompt_len,
        }
    }

    /// Sends the last event.
    pub fn close(self) {
        let end = Instant::now();
        let started_at = self.started_at.unwrap_or(end);
        let prefilled_at = self.prefilled_at.unwrap_or(end);
        self.client.send(self.outcome.unwrap_or(Err(Error::Stopped)).map(|finish| {
            Event::Finished(Summary {
                finish,
                prompt_tokens: self.prompt_len,
                reused_tokens: self.reused,
                encoded_images: self.images.encoded,
                generated_tokens: self.tokens.len() - self.prompt_len,
                queue_time: started_at - self.queued_at,
                prompt_time: prefilled_at - started_at,
                decode_time: end - prefilled_at,
                stats: self.stats,
            })
        }));
    }

    fn report_progress(&self) {
        self.send(Event::Prompt { done: self.completed, total: self.prompt_len });
    }
}
