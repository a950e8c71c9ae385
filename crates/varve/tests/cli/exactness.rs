//! Logits depend only on the tokens and their phases.

use tempfile::TempDir;
use varve_model::testing::Blueprint;
use varve_quant::Format;

use crate::harness::{Backend, some_tokens};

on_every_backend!(
    threads_and_chunks_change_no_bit,
    the_size_of_a_step_changes_no_bit,
    layout_and_shards_change_no_bit
);

/// More than two KV pages, and far more than the indexer's budget.
const TOKENS: usize = 150;

/// Both architectures, and a model whose counts are odd and whose rows are shorter than a block.
pub fn blueprints() -> [Blueprint; 3] {
    let awkward = Blueprint {
        vocabulary: 261,
        hidden: 96,
        layers: 3,
        heads: 3,
        kv_heads: 1,
        experts: 7,
        expert_width: 48,
        shared_width: 16,
        low_rank: 16,
        key_heads: 1,
        value_heads: 3,
        indexer_heads: 3,
        ngram_layer: Some(0),
        heads_per_ngram: 3,
        ngram_row: 16,
        ..Blueprint::qwen4exp()
    };
    [Blueprint { table_format: Format::F8E4m3, ..Blueprint::qwen4exp() }, Blueprint::granitemoe(), awkward]
}

/// Checks that each of the `variants` of `varve logits` gives the bits of `baseline`, and counts every expert use.
pub fn check_variants(backend: Backend, baseline: &[&str], variants: &[&[&str]]) {
    let folder = TempDir::new().unwrap();
    let tokens = some_tokens(TOKENS, 0);
    for blueprint in blueprints() {
        let model = blueprint.file().write(folder.path());
        let (expected, _) = backend.logits(&model, &tokens, baseline);
        for variant in variants {
            let (got, stats) = backend.logits(&model, &tokens, variant);
            got.assert_equal(&expected, &format!("{:?} with {variant:?}", blueprint.architecture));
            let uses: u64 =
                stats["experts"].as_object().unwrap().values().map(|uses| uses.as_u64().unwrap()).sum();
            assert_eq!(uses as usize, TOKENS * blueprint.layers * blueprint.experts_used);
        }
    }
}

fn threads_and_chunks_change_no_bit(backend: Backend) {
    let variants: [&[&str]; 4] = [
        &["--threads", "2"],
        &["--threads", "3", "--prefill", "64"],
        &["--threads", "1", "--prefill", "7"],
        &["--threads", "1", "--prefill", "1"],
    ];
    check_variants(backend, &["--threads", "1"], &variants);
}

fn the_size_of_a_step_changes_no_bit(backend: Backend) {
    let variants: [&[&str]; 2] = [&["--step", "7", "--threads", "3"], &["--step", "32", "--threads", "2"]];
    check_variants(backend, &["--step", "1", "--threads", "1"], &variants);
}

fn layout_and_shards_change_no_bit(backend: Backend) {
    let tokens = some_tokens(40, 0);
    for blueprint in blueprints() {
        let plain = TempDir::new().unwrap();
        let split = TempDir::new().unwrap();
        let (expected, _) = backend.logits(&blueprint.file().write(plain.path()), &tokens, &[]);
        let shards = Blueprint { merged: true, ..blueprint }.file().write_shards(split.path(), 3);
        backend.logits(&shards[2], &tokens, &[]).0.assert_equal(&expected, "merged, from the last shard");
        let (last, _) = backend.logits(split.path(), &tokens, &["--last", "3"]);
        assert_eq!(last.rows.len(), 3);
        last.assert_ends(&expected, "the last rows, from the folder");
    }
}
