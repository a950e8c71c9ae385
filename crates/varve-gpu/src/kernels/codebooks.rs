//! The codebooks of the IQ formats, in the form that `formats.cuh` reads.

use std::fmt::Write;

use varve_quant::{Format, IQ4_LEVELS, codebooks};

/// Bytes of a format's codebook on the GPU.
pub fn codebook_bytes(format: Format) -> usize {
    4 * match format {
        Format::Iq1S | Format::Iq1M => codebooks::IQ1_GRID.len(),
        Format::Iq4Nl | Format::Iq4Xs => IQ4_LEVELS.len() / 4,
        Format::Iq2Xxs => codebooks::IQ2_XXS_GRID.len(),
        Format::Iq2Xs => codebooks::IQ2_XS_GRID.len(),
        Format::Iq2S => codebooks::IQ2_S_GRID.len(),
        Format::Iq3Xxs => codebooks::IQ3_XXS_GRID.len(),
        Format::Iq3S => codebooks::IQ3_S_GRID.len(),
        _ => 0,
    }
}

/// The text of `codebooks.cuh`. An entry of IQ1 or IQ2 has one of three levels in each byte, and is packed into nibbles.
pub(super) fn codebook_header() -> String {
    let nibbles = |grid: &[u64], levels: [i8; 3]| -> Vec<u32> {
        let level = |byte: u8| levels.iter().take_while(|&&level| level < byte as i8).count() as u32;
        grid.iter()
            .map(|entry| entry.to_be_bytes().into_iter().fold(0, |word, byte| word << 4 | level(byte)))
            .collect()
    };
    let iq2 = |grid: &[u64]| nibbles(grid, [8, 25, 43]);
    let books = [
        ("IQ1", nibbles(&codebooks::IQ1_GRID, [-1, 0, 1])),
        ("IQ2_XXS", iq2(&codebooks::IQ2_XXS_GRID)),
        ("IQ2_XS", iq2(&codebooks::IQ2_XS_GRID)),
        ("IQ2_S", iq2(&codebooks::IQ2_S_GRID)),
        ("IQ3_XXS", codebooks::IQ3_XXS_GRID.to_vec()),
        ("IQ4", bytemuck::pod_collect_to_vec(&IQ4_LEVELS)),
        ("IQ3_S", codebooks::IQ3_S_GRID.to_vec()),
    ];
    let list = |words: &[u32]| words.iter().map(|word| format!("{word}u")).collect::<Vec<_>>().join(",");
    let mut header = String::from("#pragma once\n");
    for (name, words) in books {
        let _ = writeln!(
            header,
            "__device__ const __align__(16) unsigned {name}_CODEBOOK[] = {{{}}};",
            list(&words)
        );
    }
    header
}
