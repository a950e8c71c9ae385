//! Drives the model's draft head on the last stage.
//!
//! The head's entry for token `p` comes from the residual at `p` and the embedding of token `p + 1`, and guesses
//! token `p + 2`. A prompt's step makes its entries itself. Those of generated tokens are made here once the
//! tokens are certain, in the pass that also makes the first draft. While drafts do not pay, they are made once in
//! a window of tokens, without the head's experts, and a rare pass keeps measuring how often the head is right.

use std::sync::Arc;
use std::time::Instant;

use varve_device::{
    DraftVocabulary, LogitsRequest, LogitsResult, LogitsSelection, MAX_DECODE_ROWS, Phase, Program, Run, Step,
};

use super::Controller;
use crate::inputs::embeddings;
use crate::seats::Seat;
use crate::sequence::Sequence;
use crate::stage::SharedStage;
use crate::threads::lock;
use crate::{Event, Result};

/// Text with more than one uncommon token in so many, such as that of another script, drafts from all tokens.
const UNCOMMON_ONE_IN: usize = 16;
const RECENT_TOKENS: usize = 128;

pub struct DraftHead {
    pub program: Arc<Program>,
    pub stage: SharedStage,
    pub window: usize,
    /// A chain ends before the first draft that the head finds less likely than this.
    pub min_probability: f32,
}

/// One sequence's part in the passes.
struct Chain {
    seat: usize,
    /// The entry that the next pass starts at, and the token after each of its rows.
    start: usize,
    following: Vec<u32>,
    /// Drafts that are worth making.
    depth: usize,
    is_fixed: bool,
    drafts: Vec<u32>,
}

impl Chain {
    /// For as many of the tokens that the head lacks as a pass takes.
    fn behind(seats: &mut [Seat], seat: usize, window: usize) -> Chain {
        let sequence = &mut seats[seat].sequence;
        let start = sequence.drafted;
        sequence.drafted += backlog(sequence).min(window);
        let following = sequence.tokens[start + 1..=sequence.drafted].to_vec();
        Chain { seat, start, following, depth: 0, is_fixed: false, drafts: Vec::new() }
    }
}

/// Entries that could be made and have not been.
fn backlog(sequence: &Sequence) -> usize {
    if sequence.has_failed() {
        0
    } else {
        sequence.completed.min(sequence.tokens.len() - 1).saturating_sub(sequence.drafted)
    }
}

impl DraftHead {
    /// Makes the drafts for the next step of the sequences that have just had these runs.
    pub fn after_step(&self, seats: &mut [Seat], stepped: &[(usize, &Run)], controller: &mut Controller) {
        let mut answering = Vec::new();
        for &(seat, run) in stepped {
            let sequence = &mut seats[seat].sequence;
            let wants_logits = sequence.first_draft_row().is_some_and(|first| run.start >= first);
            if run.phase == Phase::Prefill && !wants_logits {
                // Only the entry of a prompt's last token was made without knowing the next one.
                sequence.drafted = sequence.completed.min(sequence.prompt_end - 1);
            }
            if sequence.guesser().is_some() {
                answering.push(seat);
            } else if sequence.first_draft_row().is_some() {
                self.pass_backlog(seats, seat, 0, wants_logits.then_some(LogitsSelection::Logits));
            }
        }
        let mut chains = self.plan(seats, &answering, controller);
        if let Err(error) = self.extend(seats, &mut chains, controller) {
            answering.iter().for_each(|&seat| seats[seat].sequence.fail(error.clone()));
        }
        chains.into_iter().for_each(|chain| seats[chain.seat].sequence.set_chain(chain.drafts));
    }

    /// Makes all entries that a sequence which stops still lacks, if a later request may use them.
    pub fn catch_up(&self, seat: &mut Seat) {
        if seat.sequence.hints.is_some() || !seat.sequence.poll_over() {
            self.pass_backlog(std::slice::from_mut(seat), 0, 0, None);
        }
    }

    /// Passes over a sequence's backlog until at most `left` entries are missing.
    fn pass_backlog(&self, seats: &mut [Seat], seat: usize, left: usize, selection: Option<LogitsSelection>) {
        while let excess @ 1.. = backlog(&seats[seat].sequence).saturating_sub(left) {
            let chain = Chain::behind(seats, seat, excess.min(self.window));
            let rows = (0..chain.following.len())
                .filter_map(|row| Some(LogitsRequest { row, selection: selection.clone()? }));
            match self.pass(seats, &[&chain], rows.collect(), DraftVocabulary::Whole) {
                Ok(logits_results) => logits_results.into_iter().for_each(|reading| {
                    if let LogitsResult::Logits(logits) = reading {
                        seats[seat].sequence.send(Event::DraftLogits(logits));
                    }
                }),
                Err(error) => seats[seat].sequence.fail(error),
            }
        }
    }

    /// The sequences that take part in the first pass, each with the depth that pays.
    fn plan(&self, seats: &mut [Seat], answering: &[usize], controller: &Controller) -> Vec<Chain> {
        let offer = |&seat: &usize| {
            let sequence = &seats[seat].sequence;
            let (guesser, most) = sequence.guesser()?;
            Some((
                guesser.head_chances(&sequence.tokens, most),
                guesser.fixed_width().map(|width| width.min(most)),
            ))
        };
        let (chances, fixed): (Vec<_>, Vec<_>) = answering.iter().filter_map(offer).unzip();
        let depths = controller.depths(&chances, MAX_DECODE_ROWS.saturating_sub(answering.len()));
        let share = (MAX_DECODE_ROWS / answering.len().max(1)).clamp(1, self.window);
        let mut chains = Vec::new();
        for ((&seat, depth), fixed) in answering.iter().zip(depths).zip(fixed) {
            let (depth, sequence) = (fixed.unwrap_or(depth), &seats[seat].sequence);
            let interval = controller.probe_interval().max(self.window);
            let is_probed = sequence.guesser().is_some_and(|(guesser, _)| guesser.unasked >= interval);
            if depth == 0 && !is_probed {
                // The last stage keeps two windows of residuals, and the next step may bring one.
                if backlog(sequence) >= self.window {
                    self.pass_backlog(seats, seat, 0, None);
                }
                continue;
            }
            self.pass_backlog(seats, seat, if depth == 0 { 1 } else { share }, None);
            if backlog(&seats[seat].sequence) > 0 {
                chains.push(Chain { depth, is_fixed: fixed.is_some(), ..Chain::behind(seats, seat, share) });
            }
        }
        chains
    }

    fn extend(&self, seats: &[Seat], chains: &mut [Chain], controller: &mut Controller) -> Result<()> {
        let is_common = |chain: &Chain| {
            let recent = seats[chain.seat].sequence.tokens.iter().rev().take(RECENT_TOKENS);
            recent.filter(|&&token| token as usize >= DraftVocabulary::COMMON_TOKENS).count()
                <= RECENT_TOKENS / UNCOMMON_ONE_IN
        };
        let keeps_to_common = chains.iter().all(|chain| chain.is_fixed || is_common(chain));
        let vocabulary = if keeps_to_common { DraftVocabulary::Common } else { DraftVocabulary::Whole };
        for group in chains.chunks_mut(MAX_DECODE_ROWS) {
            let mut open: Vec<&mut Chain> = group.iter_mut().collect();
            while !open.is_empty() {
                let (started, mut rows) = (Instant::now(), 0);
                let last_row = |chain: &&mut Chain| {
                    rows += chain.following.len();
                    LogitsRequest {
                        row: rows - 1,
                        selection: LogitsSelection::Candidates {
                            count: 1,
                            adjustments: Vec::new(),
                            allowed: None,
                        },
                    }
                };
                let logits_requests = open.iter().map(last_row).collect();
                let parts: Vec<&Chain> = open.iter().map(|chain| &**chain).collect();
                let mut logits_results = self.pass(seats, &parts, logits_requests, vocabulary)?.into_iter();
                controller.observe_pass(started.elapsed());
                open.retain_mut(|chain| {
                    logits_results.next().is_some_and(|reading| self.take_draft(chain, reading))
                });
            }
        }
        Ok(())
    }

    /// Adds a pass's guess to its chain, and says whether the chain goes on.
    fn take_draft(&self, chain: &mut Chain, reading: LogitsResult) -> bool {
        let LogitsResult::Candidates(candidates) = reading else { return false };
        let is_likely =
            |logit: f32| chain.is_fixed || (logit - candidates.log_total).exp() >= self.min_probability;
        let Some(best) = candidates.best.first().filter(|best| is_likely(best.logit)) else { return false };
        chain.drafts.push(best.token);
        chain.start += chain.following.len();
        chain.following = vec![best.token];
        chain.drafts.len() < chain.depth
    }

    fn pass(
        &self,
        seats: &[Seat],
        chains: &[&Chain],
        logits_requests: Vec<LogitsRequest>,
        vocabulary: DraftVocabulary,
    ) -> Result<Vec<LogitsResult>> {
        let tokens = chains.iter().flat_map(|chain| &chain.following);
        let mut step = Step { input: embeddings(&self.program, tokens)?, logits_requests, ..Step::default() };
        for &&Chain { seat, start, ref following, .. } in chains {
            let (tenancy, rows) = (&seats[seat].tenancy, following.len());
            let pages = Arc::clone(&tenancy.table);
            step.runs.push(Run { slot: tenancy.slot, phase: Phase::Decode, start, rows, drafts: 0, pages });
            step.positions
                .extend((start..start + rows).map(|index| seats[seat].sequence.images.position(index)));
        }
        Ok(lock(&self.stage).draft(&step, vocabulary)?)
    }
}
