//! Decides which rows each step holds: continuous batching, with chunked prefill beside the decode rows.

use std::ops::Range;

use varve_device::{MAX_DECODE_ROWS, Phase};

use crate::drafts::{Draft, DraftController};
use crate::queues::Running;

/// A prompt is short if this many of it fit in one chunk.
const SHORT_PROMPTS_IN_CHUNK: usize = 8;
/// After a chunk of long prompts, decode gets one step without them for each so many rows of the chunk. That gives it
/// about a third of the time.
const PREFILL_ROWS_PER_DECODE_STEP: usize = 32;
/// Shorter prompts go first, but after this many chunks in a row the oldest prompt does.
const MAX_DEFERRED_CHUNKS: usize = 3;

/// The rows that one running request brings to a step, without its drafts.
pub struct ScheduledRows {
    /// An index into the running queue.
    pub request: usize,
    pub phase: Phase,
    /// Positions in the request's sequence.
    pub rows: Range<usize>,
}

/// The contents of one step.
pub struct Batch {
    pub decode: Vec<ScheduledRows>,
    pub prefill: Vec<ScheduledRows>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.decode.is_empty() && self.prefill.is_empty()
    }

    /// In the order of the step's rows, which has decode first.
    pub fn iter(&self) -> impl Iterator<Item = &ScheduledRows> {
        self.decode.iter().chain(&self.prefill)
    }
}

/// The prompts that have rows ready. In each list, the one with the fewest tokens left comes first.
struct ReadyPrompts {
    short: Vec<ScheduledRows>,
    long: Vec<ScheduledRows>,
}

pub struct Batcher {
    /// The decoding requests are divided into this many groups, which keep different stages busy at once.
    decode_groups: usize,
    max_prefill_rows: usize,
    /// The request at which the search for decode rows starts, so that all get their turn.
    next_to_decode: usize,
    /// Decode steps that run before the next chunk of long prompts.
    decode_steps_owed: usize,
    /// Whether short prompts have just gone ahead of long ones, which they may not do twice in a row.
    short_went_first: bool,
    /// Chunks in a row in which the oldest prompt was deferred.
    deferred_chunks: usize,
}

impl Batcher {
    pub fn new(decode_groups: usize, max_prefill_rows: usize) -> Self {
        Batcher {
            decode_groups,
            max_prefill_rows,
            next_to_decode: 0,
            decode_steps_owed: 0,
            short_went_first: false,
            deferred_chunks: 0,
        }
    }

    /// Chooses the rows of the next step, and stores the drafts of its decode rows in their sequences.
    pub fn next_batch(
        &mut self,
        running: &mut [Running],
        controller: &DraftController,
        groups_in_flight: usize,
    ) -> Batch {
        let decoding = running.iter().filter(|request| request.sequence.is_past_prompt()).count();
        if decoding == 0 {
            self.decode_steps_owed = 0;
        }
        let group_size =
            if groups_in_flight < self.decode_groups { decoding.div_ceil(self.decode_groups) } else { 0 };
        let decode = self.schedule_decode(running, group_size);
        add_drafts(running, &decode, controller);
        let prefill = self.schedule_prefill(running, &decode);
        Batch { decode, prefill }
    }

    /// Takes up to `group_size` requests, round robin.
    fn schedule_decode(&mut self, running: &[Running], group_size: usize) -> Vec<ScheduledRows> {
        let round_robin = (0..running.len()).map(|offset| (self.next_to_decode + offset) % running.len());
        let ready = round_robin.filter_map(|request| ready_rows(running, request, Phase::Decode));
        let mut group = Vec::new();
        let mut rows = 0;
        for scheduled in ready.take(group_size) {
            rows += scheduled.rows.len();
            if rows > MAX_DECODE_ROWS {
                break;
            }
            group.push(scheduled);
        }
        if let Some(last) = group.last() {
            self.next_to_decode = last.request + 1;
        }
        group
    }

    /// A chunk with long prompts delays everything else in its step, so decode rows and short prompts get steps in
    /// between.
    fn schedule_prefill(&mut self, running: &[Running], decode: &[ScheduledRows]) -> Vec<ScheduledRows> {
        let ReadyPrompts { short, long } = self.ready_prompts(running);
        let short_go_first = !short.is_empty() && !long.is_empty() && !self.short_went_first;
        if !long.is_empty() && !short_go_first && self.decode_steps_owed == 0 {
            let chunk = self.take_chunk(running);
            self.short_went_first = false;
            self.decode_steps_owed = total_rows(&chunk) / PREFILL_ROWS_PER_DECODE_STEP;
            return chunk;
        }
        self.short_went_first |= short_go_first;
        if !decode.is_empty() {
            self.decode_steps_owed = self.decode_steps_owed.saturating_sub(1);
        }
        if long.is_empty() { self.take_chunk(running) } else { self.first_chunk(running, short) }
    }

    /// The next chunk that is open to short and long prompts alike, if no request comes or goes before it.
    pub fn peek_chunk(&self, running: &[Running]) -> Vec<ScheduledRows> {
        let ReadyPrompts { short, long } = self.ready_prompts(running);
        let mut prompts: Vec<_> = short.into_iter().chain(long).collect();
        if self.deferred_chunks >= MAX_DEFERRED_CHUNKS {
            // The sort is stable, so it only moves the oldest to the front.
            let oldest = oldest_prompt(running);
            prompts.sort_by_key(|prompt| Some(prompt.request) != oldest);
        }
        self.first_chunk(running, prompts)
    }

    /// As [`Self::peek_chunk`], and counts whether the oldest prompt is deferred. It is unless it leads the chunk or
    /// ends in it, because what other prompts leave of a chunk may be a single row.
    fn take_chunk(&mut self, running: &[Running]) -> Vec<ScheduledRows> {
        let chunk = self.peek_chunk(running);
        let is_deferred = oldest_prompt(running).is_some_and(|oldest| {
            let prompt_end = running[oldest].sequence.prompt_end;
            let leads = chunk.first().is_some_and(|first| first.request == oldest);
            let ends = chunk.iter().any(|prompt| prompt.request == oldest && prompt.rows.end == prompt_end);
            !leads && !ends
        });
        self.deferred_chunks = if is_deferred { self.deferred_chunks + 1 } else { 0 };
        chunk
    }

    fn ready_prompts(&self, running: &[Running]) -> ReadyPrompts {
        let tokens_left =
            |prompt: &ScheduledRows| running[prompt.request].sequence.prompt_end - prompt.rows.start;
        let mut prompts: Vec<_> =
            (0..running.len()).filter_map(|request| ready_rows(running, request, Phase::Prefill)).collect();
        prompts.sort_by_key(tokens_left);
        let max_short_tokens = self.max_prefill_rows / SHORT_PROMPTS_IN_CHUNK;
        let (short, long) = prompts.into_iter().partition(|prompt| tokens_left(prompt) <= max_short_tokens);
        ReadyPrompts { short, long }
    }

    /// Divides `prompts` into chunks of equal size, and returns the first. They are equal because a short last chunk
    /// would cost almost as much as a full one.
    fn first_chunk(&self, running: &[Running], prompts: Vec<ScheduledRows>) -> Vec<ScheduledRows> {
        let rows = total_rows(&prompts);
        let chunks = rows.div_ceil(self.max_prefill_rows).max(1);
        let mut rows_left = rows.div_ceil(chunks);
        let mut chunk = Vec::new();
        for mut prompt in prompts {
            let taken = prompt.rows.len().min(rows_left);
            if taken == 0 {
                continue;
            }
            rows_left -= taken;
            if taken < prompt.rows.len() {
                let longest = prompt.rows.start..prompt.rows.start + taken;
                prompt.rows.end = running[prompt.request].checkpoints.snap(&longest);
            }
            chunk.push(prompt);
        }
        chunk
    }
}

/// The rows that a request could run now, if they are of the `wanted` phase.
fn ready_rows(running: &[Running], request: usize, wanted: Phase) -> Option<ScheduledRows> {
    let Running { sequence, checkpoints, .. } = &running[request];
    let (phase, rows) = sequence.ready_rows()?;
    (phase == wanted).then(|| ScheduledRows { request, phase, rows: checkpoints.clip(rows) })
}

fn oldest_prompt(running: &[Running]) -> Option<usize> {
    (0..running.len()).find(|&request| ready_rows(running, request, Phase::Prefill).is_some())
}

fn total_rows(scheduled: &[ScheduledRows]) -> usize {
    scheduled.iter().map(|scheduled| scheduled.rows.len()).sum()
}

/// Gives the step's free rows to drafts: first to requests that fix their number of drafts, as benchmarks do, and then
/// to the drafts that the controller expects to save more time than they cost.
fn add_drafts(running: &mut [Running], decode: &[ScheduledRows], controller: &DraftController) {
    let mut free_rows = MAX_DECODE_ROWS - total_rows(decode);
    let mut proposals: Vec<Vec<Draft>> = Vec::new();
    for scheduled in decode {
        let sequence = &mut running[scheduled.request].sequence;
        let Some((drafter, max_drafts)) = sequence.drafter() else {
            proposals.push(Vec::new());
            continue;
        };
        let drafts = drafter.propose(&sequence.tokens, max_drafts);
        if drafter.fixed_width().is_some() {
            sequence.drafts = drafts.iter().take(free_rows).map(|draft| draft.token).collect();
            free_rows -= sequence.drafts.len();
            proposals.push(Vec::new());
        } else {
            proposals.push(drafts);
        }
    }
    let chances: Vec<Vec<f32>> =
        proposals.iter().map(|drafts| drafts.iter().map(|draft| draft.chance).collect()).collect();
    let widths = controller.widths(&chances, free_rows);
    for (index, scheduled) in decode.iter().enumerate() {
        let chosen = &proposals[index][..widths[index]];
        running[scheduled.request].sequence.drafts.extend(chosen.iter().map(|draft| draft.token));
    }
}
