//! The files of Strata that `--mtp` and `--expert-profile` may name. `settings/strata.rs` translates its settings.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use varve_engine::{ExpertProfile, Ranking};

/// The files that Strata's setup makes of a draft layer.
const PACKED_HEAD_FILES: [&str; 3] = ["dense.bin", "experts.bin", "mtp-q2_0.gguf"];
/// What to tell a user whose `--mtp` names one of those, or their folder.
pub const PACKED_HEAD_ADVICE: &str = "varve cannot read Strata's packed draft layer, and goes on without it; give \
    `--mtp flash-next-mtp`, or another MTP GGUF (mtp-*.gguf)";

/// How the names of Strata's profiles start.
const PROFILE_NAME: &str = "expert-profile";
const PROFILE_MAGIC: [u8; 4] = *b"STRP";
const PROFILE_VERSION: u32 = 1;
/// Experts in all layers together. Flash-Next has 24,576.
const MAX_PROFILE_EXPERTS: usize = 1 << 22;
const MAX_PROFILE_BYTES: usize = 64 + 8 * MAX_PROFILE_EXPERTS;
/// A profile has an order and no counts. Its first expert gets this many uses, and later ones evenly fewer.
const HOTTEST_USES: f32 = 100.0;

/// Whether `path` is Strata's packed draft layer, or the folder that holds it.
pub fn is_packed_draft_head(path: &Path) -> bool {
    PACKED_HEAD_FILES.iter().any(|name| path.join(name).exists() || path.ends_with(name))
}

/// Converts a profile of Strata, and leaves any other file to the engine. One of Strata's that cannot be used gives
/// `None` and a warning. That includes a missing one, because its settings name a file in its own folder, which
/// the user may have removed.
pub fn expert_profile(path: &Path) -> Option<ExpertProfile> {
    let has_stratas_name =
        path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(PROFILE_NAME));
    let is_stratas = if path.exists() { has_profile_magic(path) } else { has_stratas_name };
    if !is_stratas {
        return Some(ExpertProfile::File(path.to_owned()));
    }
    match read_profile(path) {
        Ok(ranking) => Some(ExpertProfile::Imported { path: path.to_owned(), ranking }),
        Err(error) => {
            tracing::warn!("the expert ranking {} is ignored: {error}", path.display());
            None
        }
    }
}

fn has_profile_magic(path: &Path) -> bool {
    let mut magic = [0; 4];
    // Looking into a pipe would take its first bytes away from the engine.
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == PROFILE_MAGIC
}

fn read_profile(path: &Path) -> Result<Ranking> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_PROFILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_PROFILE_BYTES, "it is too large to be a ranking of this model's experts");
    parse_profile(&bytes)
}

/// The header has six little-endian words of 32 bits. Each word after it holds a layer and an expert, 16 bits each,
/// hottest first.
fn parse_profile(bytes: &[u8]) -> Result<Ranking> {
    let words: Vec<u32> = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
    let &[_magic, version, layers, experts, _, count, ref entries @ ..] = &words[..] else {
        bail!("it is truncated");
    };
    ensure!(version == PROFILE_VERSION, "it has a version that this build cannot read");
    let layers = layers as usize;
    let experts = experts as usize;
    ensure!(layers.saturating_mul(experts) <= MAX_PROFILE_EXPERTS, "it ranks the experts of another model");
    let entries = entries.get(..count as usize).context("it is truncated")?;

    let mut uses = vec![0.0; layers * experts];
    for (rank, &entry) in entries.iter().enumerate() {
        let layer = (entry & 0xffff) as usize;
        let expert = (entry >> 16) as usize;
        ensure!(layer < layers && expert < experts, "it names an expert that does not exist");
        uses[layer * experts + expert] = HOTTEST_USES * (1.0 - rank as f32 / entries.len() as f32);
    }
    Ok(Ranking::from_uses(experts, uses))
}

#[cfg(test)]
mod tests {
    use varve_model::testing::Blueprint;

    use super::*;

    /// Four layers of eight experts, of which two are ranked.
    fn profile(entries: [u16; 4]) -> Vec<u8> {
        let header = [1u32, 4, 8, 2, 2].map(u32::to_le_bytes);
        [b"STRP", header.as_flattened(), entries.map(u16::to_le_bytes).as_flattened()].concat()
    }

    #[test]
    fn stratas_profile_is_read_as_a_ranking() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, profile([3, 7, 0, 2])).unwrap();
        let Some(ExpertProfile::Imported { ranking, .. }) = expert_profile(file.path()) else {
            panic!("the profile was not imported");
        };
        assert_eq!([ranking.uses(3, 7), ranking.uses(0, 2), ranking.uses(0, 0)], [100.0, 50.0, 0.0]);
        ranking.check_shape(&Blueprint::qwen4exp().model().program).unwrap();
        assert!(
            ranking.check_shape(&Blueprint { experts: 16, ..Blueprint::qwen4exp() }.model().program).is_err()
        );
    }

    #[test]
    fn a_damaged_profile_is_refused_with_the_cause() {
        assert!(parse_profile(&profile([3, 8, 0, 2])).unwrap_err().to_string().contains("does not exist"));
        let whole = profile([3, 7, 0, 2]);
        for length in 0..whole.len() {
            assert_eq!(parse_profile(&whole[..length]).unwrap_err().to_string(), "it is truncated");
        }
    }

    #[test]
    fn only_a_missing_profile_with_stratas_name_is_passed_over() {
        assert_eq!(expert_profile(Path::new("gone/expert-profile.bin")), None);
        assert_eq!(
            expert_profile(Path::new("gone/own.bin")),
            Some(ExpertProfile::File("gone/own.bin".into()))
        );
    }
}
