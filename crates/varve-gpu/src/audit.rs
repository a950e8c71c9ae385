//! Checks the tables that the GPU keeps by itself: which expert, and which block of KV, each slot holds.

use bytemuck::cast_slice_mut;
use varve_device::{DeviceError, PAGE_TOKENS, Phase};

use crate::Result;
use crate::args::Address;
use crate::cache::NOWHERE;
use crate::driver::Stream;
use crate::gpu::Gpu;
use crate::memory::Bump;

/// The slots in use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Occupancy {
    /// Of the expert cache.
    pub experts: usize,
    /// Of each layer whose KV is streamed.
    pub kv_blocks: Vec<usize>,
}

pub fn audit(gpu: &mut Gpu) -> Result<Occupancy> {
    let Gpu { stage, queue, cache, .. } = gpu;
    cache.finish_admissions(stage, queue)?;
    let (stream, table) = (&queue.stream, stage.tables.cache);
    let owners = words(stream, table.owner, cache.slots())?;
    let experts = count_pairs("expert", &words(stream, table.slot_of, cache.experts.len())?, &owners)?;
    let taken = owners.iter().filter(|&&owner| owner != NOWHERE).count();
    if taken != experts {
        return Err(DeviceError::Failed(format!("{taken} slots are taken by {experts} experts")));
    }

    let (program, spec) = (stage.program.clone(), stage.spec.clone());
    let mut kv_blocks = Vec::new();
    for layer in spec.layers {
        let Some(attention) = program.layer(layer).attention() else { continue };
        let streaming = stage.lowering(Phase::Decode, 1, Bump::NO_GPU).streaming_of(layer, attention);
        let Some((streaming, indexer)) = streaming.zip(attention.indexer.as_ref()) else { continue };
        // Both tables count from 1, so that 0 becomes `NOWHERE`. `Clock` has four words, then two for each slot.
        let from_one = |word: &u32| word.wrapping_sub(1);
        let slot_of = words(stream, streaming.slot_of, spec.pages * PAGE_TOKENS / indexer.block_tokens)?;
        let clock = words(stream, streaming.clock, 4 + 2 * streaming.slots)?;
        let slot_of: Vec<_> = slot_of.iter().map(from_one).collect();
        let owners: Vec<_> = clock[4..].iter().step_by(2).map(from_one).collect();
        kv_blocks.push(count_pairs("KV block", &slot_of, &owners)?);
    }
    Ok(Occupancy { experts, kv_blocks })
}

/// The things that have a slot, each of which must name its thing in turn.
fn count_pairs(kind: &str, slot_of: &[u32], owners: &[u32]) -> Result<usize> {
    let mut placed = (0..).zip(slot_of).filter(|(_, slot)| **slot != NOWHERE);
    placed.try_fold(0, |count, (thing, &slot)| match owners.get(slot as usize) {
        Some(&owner) if owner == thing => Ok(count + 1),
        owner => {
            Err(DeviceError::Failed(format!("{kind} {thing} claims slot {slot}, which holds {owner:?}")))
        }
    })
}

fn words(stream: &Stream, address: Address, count: usize) -> Result<Vec<u32>> {
    let mut words = vec![0; count];
    stream.download(address, cast_slice_mut(&mut words))?;
    Ok(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_with_two_claims_is_found() {
        assert_eq!(count_pairs("expert", &[1, NOWHERE, 0], &[2, 0]).unwrap(), 2);
        let error = count_pairs("expert", &[1, 1, 0], &[2, 0]).unwrap_err();
        assert_eq!(error.to_string(), "expert 1 claims slot 1, which holds Some(0)");
    }
}
