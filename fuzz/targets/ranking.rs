//! An expert ranking, varve's or Strata's, both as it is and with a right checksum added.
#![no_main]

use std::fs;
use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use varve_engine::{ExpertProfile, Model, Ranking};
use varve_fuzz::{scratch, shrunk, write_seeds};
use varve_model::testing::Blueprint;

static MODEL: LazyLock<Model> = LazyLock::new(|| shrunk(Blueprint::qwen4exp()).model());

fn sealed(bytes: &[u8]) -> Vec<u8> {
    let step = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    [bytes, &bytes.iter().fold(0xcbf2_9ce4_8422_2325, step).to_le_bytes()].concat()
}

fn assert_finite(ranking: &Ranking) {
    assert!(ranking.layers().flatten().all(|uses| (0.0..f32::MAX).contains(uses)), "{ranking:?}");
}

/// Whether the file is accepted.
fn check(file: &[u8]) -> bool {
    let path = scratch("ranking").join("ranking.bin");
    fs::write(&path, file).unwrap();
    let mut ranking = match varve::strata_files::expert_profile(&path) {
        Some(ExpertProfile::Imported { ranking, .. }) => {
            assert_finite(&ranking);
            return true;
        }
        Some(ExpertProfile::File(path)) => match Ranking::read(&path, &MODEL.program) {
            Ok(ranking) => ranking,
            Err(_) => return false,
        },
        None => return false,
    };
    ranking.count(1, &[2, 0]);
    assert_finite(&ranking);
    ranking.write(&path).unwrap();
    assert_eq!(Ranking::read(&path, &MODEL.program).unwrap(), ranking);
    true
}

fn init() {
    let file = |magic: &[u8], words: &[u32]| {
        magic.iter().copied().chain(words.iter().flat_map(|word| word.to_le_bytes())).collect::<Vec<_>>()
    };
    let own = file(b"VRNK", &[1, 2, 3, 0, 0, 5f32.to_bits(), 0, 0, 0]);
    let stratas = file(b"STRP", &[1, 2, 3, 0, 2, 0x2_0001, 0x1_0000]);
    assert!(check(&sealed(&own)) && check(&stratas));
    write_seeds("ranking", [own, stratas]);
}

fuzz_target!(init: init(), |data: &[u8]| {
    check(data);
    check(&sealed(data));
});
