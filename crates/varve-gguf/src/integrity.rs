//! Looks for zeroed weights by sampling, with a few small reads per tensor.

use crate::{Error, Gguf, Result, Tensor};

/// Probes spread over the large tensors of a model, on top of one per tensor.
const PROBES: usize = 1024;
const PROBE_BYTES: usize = 64;
/// A run of zeros is damage from this length on, or from half of its tensor. Shorter ones are
/// padding rows or a pruned expert.
const DAMAGING_RUN: usize = 4 << 20;
/// Smaller tensors may be all zero by design.
const SMALLEST_SAMPLED: usize = 16 << 10;

impl Gguf {
    /// Finds the zeros that an interrupted download leaves. It reads a few thousand small pieces
    /// of even the largest model, so a hole much shorter than a thousandth of it can escape.
    pub fn check_weights(&self) -> Result<()> {
        let total: usize = self.tensors().iter().map(|tensor| tensor.data.len()).sum();
        let stride = DAMAGING_RUN.max(total / PROBES);
        for tensor in self.tensors().iter().filter(|tensor| !tensor.data.is_outline()) {
            if let Some(problem) = find_damage(tensor, stride)? {
                return Err(Error::Weights { tensor: tensor.info.name.clone(), problem });
            }
        }
        Ok(())
    }
}

fn find_damage(tensor: &Tensor, stride: usize) -> Result<Option<String>> {
    let len = tensor.data.len();
    if len < SMALLEST_SAMPLED || tensor.info.shape.len() < 2 {
        return Ok(None);
    }
    let limit = DAMAGING_RUN.min(len / 2);
    // A run over half of a tensor covers its middle.
    let last = if limit < DAMAGING_RUN { len / 2 } else { len - PROBE_BYTES };
    for at in (0..=last).rev().step_by(stride) {
        if zero_run(tensor, at, limit)? >= limit {
            return Ok(Some(format!(
                "has {limit} or more zero bytes in a row, as an incomplete download does"
            )));
        }
    }
    Ok(None)
}

/// The length of the run of zeros around the probe at `at`, looking `reach` bytes to each side.
fn zero_run(tensor: &Tensor, at: usize, reach: usize) -> Result<usize> {
    let is_zero = |byte: &&u8| **byte == 0;
    let mut probe = [0; PROBE_BYTES];
    tensor.read_at(at, &mut probe)?;
    if probe != [0; PROBE_BYTES] {
        return Ok(0);
    }
    let start = at.saturating_sub(reach);
    let mut around = vec![0; tensor.data.len().min(at + reach) - start];
    tensor.read_at(start, &mut around)?;
    let (before, after) = around.split_at(at - start);
    Ok(before.iter().rev().take_while(is_zero).count() + after.iter().take_while(is_zero).count())
}
