//! The shapes and formats that the kernels can run.

use varve_device::{DeviceError, Matrix, Mix, Op, Program, StageSpec, VisionEncoder};
use varve_quant::Format;

use crate::Result;
use crate::lower::{MAX_SHARED_BYTES, STATIC_SHARED_BYTES};

fn require(holds: bool, need: impl FnOnce() -> String) -> Result<()> {
    if holds {
        return Ok(());
    }
    Err(DeviceError::Unsupported(format!(
        "the CUDA kernels need {}; --gpu none runs this model on the CPU",
        need()
    )))
}

fn multiple_of(what: &str, value: usize, unit: usize, most: usize) -> Result<()> {
    require(value.is_multiple_of(unit) && value <= most, || {
        format!("{what} to be a multiple of {unit} and at most {most}, but it is {value}")
    })
}

pub fn check_matrix(matrix: &Matrix) -> Result<()> {
    require(matrix.format != Format::F8E4m3, || format!("weights in another format than {}", matrix.format))?;
    multiple_of("a matrix's row length", matrix.columns, 8, 32768)
}

pub fn check_shared_memory((bytes, kernel): (usize, &str)) -> Result<()> {
    require(bytes + STATIC_SHARED_BYTES <= MAX_SHARED_BYTES, || {
        format!("shapes with which {kernel} fits 64 KiB of shared memory")
    })
}

fn check_mix(mix: &Mix, streams: usize) -> Result<()> {
    match mix {
        Mix::Norm { .. } => Ok(()),
        Mix::Hyper(hyper) => {
            // What `hyper_up` can hold in static shared memory.
            let most = (1536 - 64 * streams).min(1024);
            multiple_of("the hyper-connections' rank", hyper.down.rows, 8, most)
        }
    }
}

fn check_vision_encoder(vision_encoder: &VisionEncoder) -> Result<()> {
    multiple_of("the vision encoder's width", vision_encoder.width, 8, 8192)?;
    multiple_of("the vision encoder's head size", vision_encoder.head_size(), 4, 96)?;
    multiple_of("the side of a patch", vision_encoder.patch_side, 4, 64)?;
    let mut widths = vision_encoder.blocks.iter().map(|block| block.up.weights.rows);
    widths.try_for_each(|width| multiple_of("the width of the vision encoder's MLP", width, 8, 32768))
}

/// Dense matrices are checked as they are placed.
pub fn check_shapes(program: &Program, spec: &StageSpec) -> Result<()> {
    multiple_of("the hidden size", program.hidden, 32, 16384)?;
    multiple_of("the number of residual streams", program.streams, 1, 16)?;
    check_mix(&program.head.mix, program.streams)?;
    program.vision_encoder_of(&spec.layers).map_or(Ok(()), check_vision_encoder)?;
    program.draft_of(&spec.layers).map_or(Ok(()), |draft| check_mix(&draft.mix, program.streams))?;
    for op in program.with_draft_layer(&spec.layers).flat_map(|layer| &program.layer(layer).ops) {
        match op {
            Op::Ngram(_) | Op::FeedForward(_) => {}
            Op::Mix(mix) => check_mix(mix, program.streams)?,
            Op::DeltaNet(net) => multiple_of("DeltaNet's head size", net.head_size, 32, 128)?,
            Op::Attention(attention) => {
                multiple_of("the attention's head size", attention.head_size, 32, 256)?;
                if let Some(indexer) = &attention.indexer {
                    multiple_of("the indexer's head size", indexer.head_size, 32, 256)?;
                    multiple_of("the indexer's budget of blocks", indexer.budget_blocks, 1, 8192)?;
                    require(indexer.block_tokens == block_tokens(program), || {
                        "one size of indexer block".into()
                    })?;
                }
            }
            Op::Moe(moe) => {
                multiple_of("the number of experts", moe.experts(), 1, 1024)?;
                multiple_of("the number of experts in use", moe.experts_used, 1, 64)?;
                [&moe.gate, &moe.up, &moe.down].into_iter().try_for_each(|part| check_matrix(&part.stack))?;
            }
        }
    }
    Ok(())
}

/// Tokens in an indexer block; 1 if the model has no indexer.
pub fn block_tokens(program: &Program) -> usize {
    let mut indexers = program.layers.iter().filter_map(|layer| layer.attention()?.indexer.as_ref());
    indexers.next().map_or(1, |indexer| indexer.block_tokens)
}
