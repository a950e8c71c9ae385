//! Decides what each step holds: continuous batching, with prompt pieces riding beside decode rows.

use std::ops::Range;

use varve_device::{MAX_DECODE_ROWS, Phase};

use crate::drafts::Controller;
use crate::seats::Seat;

/// A prompt is short if this many of it fit a chunk.
const SHORT_PROMPTS_IN_CHUNK: usize = 8;
/// Answers get a step to themselves for so many rows of long prompts, which is about a third of the time.
const PREFILL_ROWS_PER_STEP: usize = 32;
/// The oldest prompt gives way to shorter ones in so many chunks, and then leads one.
const PATIENCE_CHUNKS: usize = 3;

/// Known rows that one of the running sequences brings to a step.
pub struct Piece {
    /// Index into the running sequences.
    pub seat: usize,
    pub phase: Phase,
    pub rows: Range<usize>,
}

pub struct Batcher {
    /// The most steps with decode rows in flight.
    groups: usize,
    prefill_rows: usize,
    /// The seat at which the search for decode rows starts, so that all get their turn.
    next_turn: usize,
    /// Steps that answers may still take before long prompts go on.
    owed_steps: usize,
    /// Whether short prompts have just gone ahead of long ones, which they may not do twice in a row.
    has_overtaken: bool,
    /// Chunks in a row in which the oldest prompt has given way.
    ceded_chunks: usize,
}

fn ready(seats: &[Seat], seat: usize, wanted: Phase) -> Option<Piece> {
    let (phase, rows) = seats[seat].sequence.ready_rows()?;
    (phase == wanted).then(|| Piece { seat, phase, rows: seats[seat].marks.clip(rows) })
}

fn oldest_prompt(seats: &[Seat]) -> Option<usize> {
    (0..seats.len()).find(|&seat| ready(seats, seat, Phase::Prefill).is_some())
}

fn unread_prompt(seats: &[Seat], piece: &Piece) -> usize {
    seats[piece.seat].sequence.prompt_end - piece.rows.start
}

impl Batcher {
    pub fn new(groups: usize, prefill_rows: usize) -> Self {
        Batcher { groups, prefill_rows, next_turn: 0, owed_steps: 0, has_overtaken: false, ceded_chunks: 0 }
    }

    /// The generated pieces of the next step, whose drafts are put in their sequences, and its prompt pieces.
    pub fn next(
        &mut self,
        seats: &mut [Seat],
        controller: &Controller,
        groups_in_flight: usize,
    ) -> (Vec<Piece>, Vec<Piece>) {
        let generating = seats.iter().filter(|seat| seat.sequence.is_past_prompt()).count();
        let group_size = if groups_in_flight < self.groups { generating.div_ceil(self.groups) } else { 0 };
        let generated = self.decode_pieces(seats, group_size);
        add_drafts(seats, &generated, controller);

        let (short, long) = self.waiting_prompts(seats);
        if generating == 0 {
            self.owed_steps = 0;
        }
        let overtakes = !short.is_empty() && !long.is_empty() && !self.has_overtaken;
        if overtakes || self.owed_steps > 0 || long.is_empty() {
            self.has_overtaken |= overtakes;
            self.owed_steps = self.owed_steps.saturating_sub(usize::from(!generated.is_empty()));
            let prompts = if long.is_empty() { self.take_chunk(seats) } else { self.chunk(seats, short) };
            return (generated, prompts);
        }
        let prompts = self.take_chunk(seats);
        let rows: usize = prompts.iter().map(|piece| piece.rows.len()).sum();
        (self.has_overtaken, self.owed_steps) = (false, rows / PREFILL_ROWS_PER_STEP);
        (generated, prompts)
    }

    /// The next chunk that is open to all prompts, as things stand.
    pub fn later_prompts(&self, seats: &[Seat]) -> Vec<Piece> {
        let (short, long) = self.waiting_prompts(seats);
        let mut pieces: Vec<_> = short.into_iter().chain(long).collect();
        if self.ceded_chunks >= PATIENCE_CHUNKS {
            let oldest = oldest_prompt(seats);
            pieces.sort_by_key(|piece| Some(piece.seat) != oldest);
        }
        self.chunk(seats, pieces)
    }

    /// The same for the step at hand. What is left over behind others may be one row, so that counts as giving way.
    fn take_chunk(&mut self, seats: &[Seat]) -> Vec<Piece> {
        let pieces = self.later_prompts(seats);
        let has_ceded = oldest_prompt(seats).is_some_and(|oldest| {
            let end = seats[oldest].sequence.prompt_end;
            let mut served = pieces.iter().take(1).chain(pieces.iter().filter(|piece| piece.rows.end == end));
            served.all(|piece| piece.seat != oldest)
        });
        self.ceded_chunks = if has_ceded { self.ceded_chunks + 1 } else { 0 };
        pieces
    }

    /// The next group of sequences. Several groups keep several stages busy at once.
    fn decode_pieces(&mut self, seats: &[Seat], group_size: usize) -> Vec<Piece> {
        let order = (0..seats.len()).map(|offset| (self.next_turn + offset) % seats.len());
        let mut rows = 0;
        let fits = |piece: &Piece| {
            rows += piece.rows.len();
            rows <= MAX_DECODE_ROWS
        };
        let ready = order.filter_map(|seat| ready(seats, seat, Phase::Decode));
        let pieces: Vec<_> = ready.take(group_size).take_while(fits).collect();
        self.next_turn = pieces.last().map_or(self.next_turn, |last| last.seat + 1);
        pieces
    }

    /// The short ones and the long ones, each with the least left to read first.
    fn waiting_prompts(&self, seats: &[Seat]) -> (Vec<Piece>, Vec<Piece>) {
        let mut pieces: Vec<_> =
            (0..seats.len()).filter_map(|seat| ready(seats, seat, Phase::Prefill)).collect();
        pieces.sort_by_key(|piece| unread_prompt(seats, piece));
        pieces
            .into_iter()
            .partition(|piece| unread_prompt(seats, piece) <= self.prefill_rows / SHORT_PROMPTS_IN_CHUNK)
    }

    /// The first of the equal chunks that hold all `pieces`: a short last one would cost almost as much as a full one.
    fn chunk(&self, seats: &[Seat], mut pieces: Vec<Piece>) -> Vec<Piece> {
        let total: usize = pieces.iter().map(|piece| piece.rows.len()).sum();
        let mut room = total.div_ceil(total.div_ceil(self.prefill_rows).max(1));
        pieces.retain_mut(|Piece { seat, rows, .. }| {
            let taken = rows.len().min(room);
            room -= taken;
            if taken < rows.len() {
                rows.end = seats[*seat].marks.snap(&(rows.start..rows.start + taken));
            }
            taken > 0
        });
        pieces
    }
}

fn add_drafts(seats: &mut [Seat], pieces: &[Piece], controller: &Controller) {
    let mut room = MAX_DECODE_ROWS - pieces.iter().map(|piece| piece.rows.len()).sum::<usize>();
    let mut offers = Vec::new();
    for piece in pieces {
        let sequence = &mut seats[piece.seat].sequence;
        let (mut guesses, is_fixed) = sequence.guesser().map_or((Vec::new(), false), |(guesser, most)| {
            (guesser.guesses(&sequence.tokens, most), guesser.fixed_width().is_some())
        });
        if is_fixed {
            sequence.drafts = guesses.drain(..).take(room).map(|(token, _)| token).collect();
            room -= sequence.drafts.len();
        }
        offers.push(guesses);
    }
    let chances: Vec<Vec<f32>> =
        offers.iter().map(|guesses| guesses.iter().map(|guess| guess.1).collect()).collect();
    for ((piece, guesses), width) in pieces.iter().zip(offers).zip(controller.widths(&chances, room)) {
        seats[piece.seat].sequence.drafts.extend(guesses[..width].iter().map(|guess| guess.0));
    }
}
