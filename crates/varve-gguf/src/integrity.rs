//! Looks for the zeros that an interrupted download leaves, with a few small reads per tensor.
//!
//! Zeros that fill whole matrices exactly are a layer or an expert that was switched off. A download's hole knows
//! nothing of matrices, so it starts or ends inside one, or covers a norm's weights.

use std::ops::Range;

use crate::{Error, Gguf, Result, Tensor};

/// Probes spread over the large tensors of a model, on top of one per tensor.
const PROBES: usize = 1024;
const PROBE_BYTES: usize = 64;
/// A run of zeros is suspect if it has this many bytes, or fills half of its tensor. Shorter runs can be padding rows.
const LONG_RUN: usize = 4 << 20;
/// Smaller tensors may be all zero by design.
const SMALLEST_SAMPLED: usize = 16 << 10;

impl Gguf {
    /// Finds the zeros that an interrupted download leaves. It reads a few thousand small pieces
    /// of even the largest model, so a hole much shorter than a thousandth of it can escape.
    pub fn check_weights(&self) -> Result<()> {
        let tensors = self.tensors();
        let total: usize = tensors.iter().map(|tensor| tensor.data.len()).sum();
        let stride = LONG_RUN.max(total / PROBES);
        // Matrices before this one are skipped: a run of zeros that reaches up to it has been found to be harmless.
        let mut unchecked = MatrixIndex { tensor: 0, index: 0 };
        for (position, tensor) in tensors.iter().enumerate() {
            let len = tensor.data.len();
            if tensor.data.is_outline() || len < SMALLEST_SAMPLED || tensor.info.shape.len() < 2 {
                continue;
            }
            let limit = LONG_RUN.min(len / 2);
            // A run over half of a tensor covers its middle.
            let last = if limit < LONG_RUN { len / 2 } else { len - PROBE_BYTES };
            for at in (last % stride..=last).step_by(stride) {
                let matrix = MatrixIndex { tensor: position, index: at / matrix_bytes(tensor) };
                if matrix < unchecked || zero_run(tensor, at, limit)? < limit {
                    continue;
                }
                unchecked = end_of_whole_zero_matrices(tensors, matrix)?.ok_or_else(|| Error::Weights {
                    tensor: tensor.info.name.clone(),
                    problem: format!(
                        "has {limit} or more zero bytes in a row, as an incomplete download does"
                    ),
                })?;
            }
        }
        Ok(())
    }
}

/// The length of the run of zeros around the probe at `at`, looking `reach` bytes to each side.
fn zero_run(tensor: &Tensor, at: usize, reach: usize) -> Result<usize> {
    if !is_zero(tensor, at..at + PROBE_BYTES)? {
        return Ok(0);
    }
    let start = at.saturating_sub(reach);
    let mut around = vec![0; tensor.data.len().min(at + reach) - start];
    tensor.read_at(start, &mut around)?;
    let (before, after) = around.split_at(at - start);
    let is_zero = |byte: &&u8| **byte == 0;
    Ok(before.iter().rev().take_while(is_zero).count() + after.iter().take_while(is_zero).count())
}

fn is_zero(tensor: &Tensor, range: Range<usize>) -> Result<bool> {
    let mut buffer = vec![0; range.len().min(LONG_RUN)];
    for start in range.clone().step_by(LONG_RUN) {
        let chunk = &mut buffer[..LONG_RUN.min(range.end - start)];
        tensor.read_at(start, chunk)?;
        if chunk.iter().any(|&byte| byte != 0) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// A tensor with three dimensions is a stack of matrices, one for each expert. Any other counts as one matrix.
fn matrix_bytes(tensor: &Tensor) -> usize {
    let stacked = if let [_, _, count] = tensor.info.shape[..] { count } else { 1 };
    (tensor.data.len() / stacked.max(1)).max(1)
}

/// One matrix of a model. They are ordered as in the file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct MatrixIndex {
    tensor: usize,
    index: usize,
}

/// How much of a matrix is zero.
struct Zeros {
    at_start: bool,
    at_end: bool,
    throughout: bool,
}

impl MatrixIndex {
    fn count_in(tensor: &Tensor) -> usize {
        (tensor.data.len() / matrix_bytes(tensor)).max(1)
    }

    fn previous(self, tensors: &[Tensor]) -> Option<Self> {
        if self.index > 0 {
            return Some(MatrixIndex { index: self.index - 1, ..self });
        }
        let tensor = self.tensor.checked_sub(1)?;
        Some(MatrixIndex { tensor, index: Self::count_in(&tensors[tensor]) - 1 })
    }

    /// After the last matrix comes one whose tensor does not exist.
    fn next(self, tensors: &[Tensor]) -> Self {
        if self.index + 1 < Self::count_in(&tensors[self.tensor]) {
            MatrixIndex { index: self.index + 1, ..self }
        } else {
            MatrixIndex { tensor: self.tensor + 1, index: 0 }
        }
    }

    fn zeros(self, tensors: &[Tensor]) -> Result<Zeros> {
        let tensor = &tensors[self.tensor];
        let bytes = matrix_bytes(tensor).min(tensor.data.len());
        let start = self.index * bytes;
        let end = start + bytes;
        let edge = PROBE_BYTES.min(bytes);
        let at_start = is_zero(tensor, start..start + edge)?;
        let at_end = is_zero(tensor, end - edge..end)?;
        Ok(Zeros { at_start, at_end, throughout: at_start && at_end && is_zero(tensor, start..end)? })
    }

    fn is_norm(self, tensors: &[Tensor]) -> bool {
        let name = &tensors[self.tensor].info.name;
        // The vision encoder calls them `ln1`, `ln2` and `post_ln`.
        name.ends_with(".weight") && ["norm", ".ln", "_ln"].iter().any(|word| name.contains(word))
    }
}

/// If the run of zeros through `matrix` fills whole matrices and covers no norm, the first matrix after it.
fn end_of_whole_zero_matrices(tensors: &[Tensor], matrix: MatrixIndex) -> Result<Option<MatrixIndex>> {
    let mut end = matrix;
    while end.tensor < tensors.len() {
        let zeros = end.zeros(tensors)?;
        if !zeros.at_start && end != matrix {
            break;
        }
        if !zeros.throughout || end.is_norm(tensors) {
            return Ok(None);
        }
        end = end.next(tensors);
    }
    let mut start = matrix;
    while let Some(before) = start.previous(tensors) {
        let zeros = before.zeros(tensors)?;
        if !zeros.at_end {
            break;
        }
        if !zeros.throughout || before.is_norm(tensors) {
            return Ok(None);
        }
        start = before;
    }
    Ok(Some(end))
}
