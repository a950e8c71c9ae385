//! Holds dense matrices of 16-bit floats as `Q8_0`, if the user asks for that.
//!
//! The program gets matrices of the new format at once, but their bytes are computed only when they are read. So a
//! plan quantizes nothing, and a GPU's upload leaves no copy in RAM.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;
use std::{fmt, io, panic, thread};

use varve_device::{Block, Body, Layer, Matrix, PostStep, PreNorm, Program, WeightId};
use varve_gguf::Bytes;
use varve_quant::{Format, GROUP_VALUES};

use crate::Model;

/// The blocks that a thread reads and encodes at a time. Fewer are not worth a thread.
const PIECE_BLOCKS: usize = 2048;

/// How the dense matrices that a file stores as BF16 or F16 are held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DenseQuant {
    /// As they are in the file.
    #[default]
    None,
    /// As `Q8_0`, which takes 8.5 bits for a value.
    Q8_0,
}

impl FromStr for DenseQuant {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "none" => Ok(DenseQuant::None),
            "q8_0" => Ok(DenseQuant::Q8_0),
            _ => Err("expected none or q8_0".to_owned()),
        }
    }
}

impl fmt::Display for DenseQuant {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(match self {
            DenseQuant::None => "none",
            DenseQuant::Q8_0 => "q8_0",
        })
    }
}

impl Model {
    /// Turns the BF16 and F16 dense matrices into `Q8_0`, also the draft head's, and returns the new matrices' bytes.
    /// Nothing is read here. Up to `threads` threads quantize the bytes when they are read or [loaded](Bytes::load).
    pub fn quantize_dense(&mut self, threads: usize) -> Vec<Bytes> {
        self.dense_quant = DenseQuant::Q8_0;
        // A matrix that several layers share stays one matrix.
        let mut quantized = HashMap::new();
        for matrix in roundable_matrices(Arc::make_mut(&mut self.program)) {
            if matches!(matrix.format, Format::Bf16 | Format::F16)
                && matrix.columns.is_multiple_of(GROUP_VALUES)
            {
                let bytes =
                    quantized.entry(WeightId::of_matrix(matrix)).or_insert_with(|| as_q8_0(matrix, threads));
                matrix.bytes = bytes.clone();
                matrix.format = Format::Q8_0;
            }
        }
        quantized.into_values().collect()
    }

    /// Whether [`Self::quantize_dense`] has been applied.
    pub fn dense_quant(&self) -> DenseQuant {
        self.dense_quant
    }
}

/// The dense matrices whose rounding moves the results only a little. That leaves out the routers and the indexers,
/// where it changes which experts and tokens are chosen, and DeltaNet's `alpha` and `beta`, whose errors add up in the
/// state. The shared expert's weight is one row, and would save nothing.
fn roundable_matrices(program: &mut Program) -> Vec<&mut Matrix> {
    let mut matrices = vec![&mut program.head.output];
    matrices.extend(of_pre_norm(&mut program.head.norm));
    matrices.extend(program.layers.iter_mut().flat_map(of_layer));
    if let Some(draft) = &mut program.draft {
        matrices.push(&mut draft.merge);
        matrices.extend(of_layer(&mut draft.layer));
        matrices.extend(of_pre_norm(&mut draft.head_norm));
    }
    matrices
}

fn of_layer(layer: &mut Layer) -> Vec<&mut Matrix> {
    let mut matrices: Vec<_> =
        layer.ngram.iter_mut().flat_map(|ngram| [&mut ngram.key, &mut ngram.value]).collect();
    for Block { pre_norm, body, post_step } in &mut layer.blocks {
        matrices.extend(of_pre_norm(pre_norm));
        match body {
            Body::DeltaNet(net) => matrices.extend([&mut net.qkv, &mut net.gate, &mut net.output]),
            Body::Attention(op) => {
                matrices.extend([&mut op.query, &mut op.key, &mut op.value, &mut op.output]);
                matrices.extend(op.relative.iter_mut().map(|relative| &mut relative.gate));
            }
            Body::FeedForward(mlp) => matrices.extend([&mut mlp.gate, &mut mlp.up, &mut mlp.down]),
            Body::Moe(moe) => {
                matrices.extend(
                    moe.shared.iter_mut().flat_map(|mlp| [&mut mlp.gate, &mut mlp.up, &mut mlp.down]),
                );
            }
        }
        // It keeps the format of the hyper-connection's `down`, so that the two remain one product.
        if let PostStep::Inject(matrix) = post_step {
            matrices.push(matrix);
        }
    }
    matrices
}

fn of_pre_norm(norm: &mut PreNorm) -> Vec<&mut Matrix> {
    match norm {
        PreNorm::Rms(_) | PreNorm::Depth(_) => Vec::new(),
        PreNorm::Hyper(hyper) => vec![&mut hyper.down, &mut hyper.up],
    }
}

/// Rows are whole blocks, so the matrix can be encoded as one run of blocks.
fn as_q8_0(matrix: &Matrix, threads: usize) -> Bytes {
    let source = matrix.clone();
    let block_bytes = Format::Q8_0.block_bytes();
    Bytes::computed(matrix.rows * matrix.columns / GROUP_VALUES * block_bytes, move |offset, out| {
        let skipped = offset % block_bytes;
        if skipped == 0 && out.len().is_multiple_of(block_bytes) {
            return encode_in_parallel(&source, offset / block_bytes, out, threads);
        }
        let mut blocks = vec![0; (skipped + out.len()).next_multiple_of(block_bytes)];
        encode_in_parallel(&source, offset / block_bytes, &mut blocks, threads)?;
        out.copy_from_slice(&blocks[skipped..][..out.len()]);
        Ok(())
    })
}

/// Fills `out` with the blocks from `first` on.
fn encode_in_parallel(source: &Matrix, first: usize, out: &mut [u8], threads: usize) -> io::Result<()> {
    let block_bytes = Format::Q8_0.block_bytes();
    let share = (out.len() / block_bytes).div_ceil(threads.max(1)).max(PIECE_BLOCKS);
    thread::scope(|scope| {
        let mut parts = out.chunks_mut(share * block_bytes).zip((first..).step_by(share));
        let own = parts.next();
        let mut workers = Vec::new();
        for (out, first) in parts {
            workers.push(thread::Builder::new().spawn_scoped(scope, move || encode(source, first, out))?);
        }
        own.map_or(Ok(()), |(out, first)| encode(source, first, out))?;
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
    })
}

/// As [`encode_in_parallel`], on this thread.
fn encode(source: &Matrix, first: usize, out: &mut [u8]) -> io::Result<()> {
    let block_bytes = Format::Q8_0.block_bytes();
    let value_bytes = source.format.block_bytes();
    let mut stored = Vec::new();
    let mut values = Vec::new();
    for (out, first) in out.chunks_mut(PIECE_BLOCKS * block_bytes).zip((first..).step_by(PIECE_BLOCKS)) {
        values.resize(out.len() / block_bytes * GROUP_VALUES, 0.0);
        stored.resize(values.len() * value_bytes, 0);
        source.bytes.read_at(first * GROUP_VALUES * value_bytes, &mut stored)?;
        varve_quant::decode(source.format, &stored, &mut values);
        varve_quant::encode_q8_0(&values, out);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Blueprint;

    #[test]
    fn dense_quant_gives_the_same_bytes_for_any_range_and_number_of_threads() {
        let [rows, columns] = [701, 320];
        let stored = varve_quant::random_blocks(Format::Bf16, rows * columns, 1, 0.1);
        let mut values = vec![0.0; rows * columns];
        varve_quant::decode(Format::Bf16, &stored, &mut values);
        let mut expected = vec![0; Format::Q8_0.row_bytes(values.len()).unwrap()];
        varve_quant::encode_q8_0(&values, &mut expected);

        let matrix = Matrix::new(Format::Bf16, rows, columns, stored.into());
        for threads in [1, 3, 16] {
            let bytes = as_q8_0(&matrix, threads);
            for range in [0..0, 5..7, 34..68, 33..200_001, 100_000..expected.len()] {
                let mut read = vec![0; range.len()];
                bytes.slice(range.start..bytes.len()).read_at(0, &mut read).unwrap();
                assert!(read == expected[range.clone()], "{range:?} on {threads} threads");
            }
            assert!(bytes[..] == expected, "{threads} threads");
        }
    }

    #[test]
    fn dense_quant_leaves_choices_tables_and_short_rows_alone() {
        let blueprint = Blueprint { dense_format: Format::F16, low_rank: 40, ..Blueprint::qwen4exp() };
        let mut model = Blueprint { draft_head: true, ..blueprint }.model();
        model.quantize_dense(1);
        let program = &model.program;
        let PreNorm::Hyper(hyper) = &program.head.norm else { panic!("the model has hyper-connections") };
        let net = program.layers[0].delta_net().unwrap();
        let attention = program.layers[1].attention().unwrap();
        let indexer = attention.indexer.as_ref().unwrap();
        let moe = program.layers[1].moe().unwrap();
        let draft_query = &program.draft.as_ref().unwrap().layer.attention().unwrap().query;

        let rounded = [&program.head.output, &hyper.down, &net.qkv, &attention.key, draft_query];
        assert_eq!(rounded.map(|matrix| matrix.format), [Format::Q8_0; 5]);
        let kept = [&hyper.up, &net.alpha, &net.beta, &indexer.query, &indexer.key, &moe.router];
        assert_eq!(kept.map(|matrix| matrix.format), [Format::Bf16; 6]);
        assert_eq!(program.embedding.table.format, Format::F16);
    }
}
