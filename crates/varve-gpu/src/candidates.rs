//! Turns the logits on the GPU into what the engine asked for.

use bytemuck::{Pod, Zeroable};
use varve_device::{Candidate, Candidates, LogitsResult, LogitsSelection, MAX_CANDIDATES};

use crate::Result;
use crate::args::{Address, args, word};
use crate::driver::Stream;
use crate::lower::{Call, Lowering};
use crate::modules::variant;

/// Logits that a block of `scan_logits` takes.
const BLOCK_TOKENS: usize = 2048;
/// A row with more adjustments than this is picked on the host.
const MAX_ADJUSTMENTS: usize = 8192;

/// The twin of `Request` in `candidates.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Request {
    count: u32,
    adjustments: u32,
    masked: u32,
}

/// The twin of `Picked` in `candidates.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Picked {
    log_total: f32,
    tokens: [u32; MAX_CANDIDATES],
    logits: [f32; MAX_CANDIDATES],
}

/// The head's buffers on the GPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Picker {
    logits: Address,
    adjustments: Address,
    masks: Address,
    vocabulary: usize,
}

impl Picker {
    /// Reserves the buffers that the host fills before a step.
    pub fn reserve(lowering: &mut Lowering) -> Self {
        let vocabulary = lowering.output_head.output.rows;
        let adjustments = lowering.keep(12 * lowering.rows * MAX_ADJUSTMENTS);
        let masks = lowering.keep(lowering.rows * vocabulary.next_multiple_of(BLOCK_TOKENS) / 8);
        Picker { logits: 0, adjustments, masks, vocabulary }
    }

    /// Lowers the head and the pick, which reads a [`Request`] and writes a [`Picked`] for each row.
    pub fn lower(&mut self, lowering: &mut Lowering, requests: Address, picked: Address) {
        self.logits = lowering.head();
        let (rows, blocks) = (lowering.rows, self.vocabulary.div_ceil(BLOCK_TOKENS));
        let (slice_keys, totals) =
            (lowering.work.words(rows * blocks * 32), lowering.work.words(rows * blocks * 16));
        let arrays = [self.logits, requests, self.adjustments, self.masks, slice_keys, totals, picked];
        let args = args![arrays, self.vocabulary, MAX_ADJUSTMENTS, blocks];
        lowering.calls.push(Call::new(
            variant!("candidates.cu"),
            "scan_logits",
            [blocks, rows, 1],
            256,
            args.clone(),
        ));
        lowering.calls.push(Call::new(variant!("candidates.cu"), "pick_candidates", [rows, 1, 1], 512, args));
    }

    /// Sends a row's adjustments and mask to the GPU.
    pub fn request(&self, stream: &Stream, row: usize, selection: &LogitsSelection) -> Result<Request> {
        let LogitsSelection::Candidates { count, adjustments, allowed } = selection else {
            return Ok(Request::default());
        };
        if adjustments.len() > MAX_ADJUSTMENTS {
            return Ok(Request::default());
        }
        if !adjustments.is_empty() {
            let words: Vec<_> = adjustments
                .iter()
                .map(|one| [one.token, one.repeat_penalty.to_bits(), one.bias.to_bits()])
                .collect();
            stream.upload(word(self.adjustments, 3 * row * MAX_ADJUSTMENTS), bytemuck::cast_slice(&words))?;
        }
        if let Some(allowed) = allowed {
            let mut words = allowed.to_vec();
            words.resize(self.vocabulary.next_multiple_of(BLOCK_TOKENS) / 32, 0);
            stream.upload(word(self.masks, row * words.len()), bytemuck::cast_slice(&words))?;
        }
        let count = (*count).clamp(1, MAX_CANDIDATES) as u32;
        Ok(Request { count, adjustments: adjustments.len() as u32, masked: allowed.is_some().into() })
    }

    /// The answer for a row, once the step has run.
    pub fn read(
        &self,
        stream: &Stream,
        row: usize,
        selection: &LogitsSelection,
        picked: &Picked,
    ) -> Result<LogitsResult> {
        if let LogitsSelection::Candidates { count, adjustments, .. } = selection
            && adjustments.len() <= MAX_ADJUSTMENTS
        {
            let pairs = picked.tokens.into_iter().zip(picked.logits).take(*count);
            let usable = pairs.filter(|&(_, logit)| logit > f32::NEG_INFINITY && !picked.log_total.is_nan());
            let mut best: Vec<_> = usable.map(|(token, logit)| Candidate { token, logit }).collect();
            // Stable, so ties stay in the order of their tokens.
            best.sort_by(|a, b| b.logit.total_cmp(&a.logit));
            return Ok(LogitsResult::Candidates(Candidates { best, log_total: picked.log_total }));
        }
        let mut logits = vec![0.0; self.vocabulary];
        stream.download(word(self.logits, row * self.vocabulary), bytemuck::cast_slice_mut(&mut logits))?;
        Ok(match selection {
            LogitsSelection::Logits => LogitsResult::Logits(logits),
            LogitsSelection::Candidates { count, adjustments, allowed } => {
                LogitsResult::Candidates(Candidates::pick(&logits, *count, adjustments, allowed.as_deref()))
            }
        })
    }
}
