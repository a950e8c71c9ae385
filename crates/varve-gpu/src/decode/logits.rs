//! Tells the GPU which candidates a row wants, and turns its answer into a [`LogitsResult`].

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use varve_device::{Candidate, Candidates, LogitsResult, LogitsSelection, MAX_CANDIDATES};

use crate::Result;
use crate::driver::Stream;
use crate::kernels::candidates::{Adjustment, CandidateRequest, PickedCandidates};
use crate::lower::{LogitsBuffers, MAX_ADJUSTMENTS};

/// Uploads a row's penalties and grammar mask. The request is empty if the host will download the whole logits.
pub fn prepare_request(
    stream: &Stream,
    buffers: &LogitsBuffers,
    row: usize,
    selection: &LogitsSelection,
) -> Result<CandidateRequest> {
    let LogitsSelection::Candidates { count, adjustments, allowed } = selection else {
        return Ok(CandidateRequest::zeroed());
    };
    if adjustments.len() > MAX_ADJUSTMENTS {
        return Ok(CandidateRequest::zeroed());
    }
    if !adjustments.is_empty() {
        let for_kernel = |&varve_device::Adjustment { token, repeat_penalty, bias }| Adjustment {
            token,
            repeat_penalty,
            bias,
        };
        let adjustments: Vec<_> = adjustments.iter().map(for_kernel).collect();
        stream.upload(buffers.adjustments(row), cast_slice(&adjustments))?;
    }
    if let Some(allowed) = allowed {
        let mut mask = allowed.to_vec();
        mask.resize(buffers.mask_words(), 0);
        stream.upload(buffers.mask(row), cast_slice(&mask))?;
    }
    Ok(CandidateRequest {
        count: (*count).clamp(1, MAX_CANDIDATES) as u32,
        adjustments: adjustments.len() as u32,
        masked: allowed.is_some().into(),
    })
}

/// The result for a row, once the step has run.
pub fn read_result(
    stream: &Stream,
    buffers: &LogitsBuffers,
    row: usize,
    selection: &LogitsSelection,
    picked: &PickedCandidates,
) -> Result<LogitsResult> {
    let download_logits = || {
        let mut logits = vec![0.0; buffers.vocabulary];
        stream.download(buffers.logits(row), cast_slice_mut(&mut logits))?;
        Result::Ok(logits)
    };
    Ok(match selection {
        LogitsSelection::Logits => LogitsResult::Logits(download_logits()?),
        LogitsSelection::Candidates { count, adjustments, allowed }
            if adjustments.len() > MAX_ADJUSTMENTS =>
        {
            LogitsResult::Candidates(Candidates::pick(
                &download_logits()?,
                *count,
                adjustments,
                allowed.as_deref(),
            ))
        }
        LogitsSelection::Candidates { count, .. } => LogitsResult::Candidates(best_first(picked, *count)),
    })
}

/// Leaves out masked tokens, and all tokens if a logit was not a number.
fn best_first(picked: &PickedCandidates, count: usize) -> Candidates {
    let all = picked
        .tokens
        .into_iter()
        .zip(picked.logits)
        .take(count)
        .map(|(token, logit)| Candidate { token, logit });
    let mut best: Vec<_> =
        all.filter(|candidate| candidate.logit > f32::NEG_INFINITY && !picked.log_total.is_nan()).collect();
    // The sort is stable, so ties stay in the order of their tokens.
    best.sort_by(|a, b| b.logit.total_cmp(&a.logit));
    Candidates { best, log_total: picked.log_total }
}
