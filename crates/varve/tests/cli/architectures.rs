//! Exactness of the architectures besides Flash-Next, on their oracle models.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;
use tempfile::TempDir;
use varve_engine::{Event, Model, Request, Script};
use varve_gguf::Gguf;
use varve_model::testing::Blueprint;

use crate::generation::sampled;
use crate::harness::{Backend, some_tokens, succeeds};
use crate::oracle::case;

on_every_backend!(
    a_quantized_window_is_the_same_in_any_chunks,
    repeated_layers_share_their_experts_in_every_tier,
    placement_and_step_sizes_change_no_bit,
    drafts_and_other_clients_change_no_bit
);

/// One model for each set of ops.
fn models() -> Vec<PathBuf> {
    ["qwen35", "qwen35moe", "qwen3next", "qwen3moe", "gpt-oss"]
        .map(|name| case(name).join("model.gguf"))
        .into()
}

fn placement_and_step_sizes_change_no_bit(backend: Backend) {
    let moved = ["--layer-split", "1", "--threads", "2", "--expert-cache", "2", "--pcie-frac", "0.5"];
    for model in models() {
        for (count, flag, sizes) in [(70, "--prefill", ["70", "23"]), (10, "--step", ["1", "7"])] {
            let tokens = some_tokens(count, 0);
            let [whole, pieces] = sizes.map(|size| [flag, size]);
            let (expected, _) = backend.logits(&model, &tokens, &whole);
            let (got, _) = backend.split().logits(&model, &tokens, &[&pieces[..], &moved].concat());
            got.assert_equal(&expected, &format!("{} with {pieces:?}", model.display()));
        }
    }
}

fn drafts_and_other_clients_change_no_bit(backend: Backend) {
    for model in models() {
        let [plain, drafting] = [(1, 1), (3, 2)].map(|(window, batch)| {
            let engine = backend.engine(Model::load(&Gguf::open(&model).unwrap()).unwrap(), |options| {
                options.plan.window = Some(window);
                options.plan.batch = Some(batch);
                options.plan.max_context = Some(64);
            });
            // A model without a draft head is given its drafts.
            let answer = if engine.model().program.draft.is_some() { Vec::new() } else { some_tokens(8, 2) };
            let request = |seed: u32| Request {
                script: Some(Script { window, answer: answer.clone() }),
                logprobs: Some(2),
                ..sampled(some_tokens(9, seed), 8, 1)
            };
            let mut events: Vec<_> =
                engine.generate_all([0, 1].map(request)).unwrap().into_iter().flatten().collect();
            let Some(Ok(Event::Finished(summary))) = events.pop() else { panic!("the answer has no end") };
            assert_eq!(summary.stats.total.drafts.proposed > 0, window > 1);
            events
                .into_iter()
                .map(Result::unwrap)
                .filter(|event| matches!(event, Event::Token { .. }))
                .collect::<Vec<_>>()
        });
        assert_eq!((plain.len(), &plain), (16, &drafting), "{}", model.display());
    }
}

/// A chunk that is shorter than the window reads the ring buffer, and a longer one also passes it by.
fn a_quantized_window_is_the_same_in_any_chunks(backend: Backend) {
    let model = case("gpt-oss").join("model.gguf");
    let tokens = some_tokens(70, 0);
    let [whole, short, long] =
        ["70", "7", "33"].map(|rows| backend.logits(&model, &tokens, &["--kv", "k8v4", "--prefill", rows]).0);
    short.assert_equal(&whole, "short chunks");
    long.assert_equal(&whole, "long chunks");
}

fn repeated_layers_share_their_experts_in_every_tier(backend: Backend) {
    let folder = TempDir::new().unwrap();
    let blueprint = Blueprint::inkling2_loop();
    let model = blueprint.file().write(folder.path());
    let plan = succeeds(backend.command("plan", &model).arg("--json"));
    let slots = &serde_json::from_str::<Value>(&plan).unwrap()["stages"][0]["expert_slots"];
    assert_eq!(slots, if backend.gpu == "none" { 0 } else { blueprint.layers * blueprint.experts });

    let few = ["--expert-cache", "2", "--pcie-frac", "0.5", "--resident-budget-gib", "0"];
    // The cut lies between the two passes through the second layer.
    let split = ["--layer-split", "2", "--expert-cache", "3"];
    for (count, flag, [whole, pieces]) in [(50, "--prefill", ["50", "23"]), (10, "--step", ["1", "7"])] {
        let tokens = some_tokens(count, 0);
        let (expected, _) = backend.logits(&model, &tokens, &[flag, whole]);
        for (backend, options) in [(backend, &few[..]), (backend.split(), &split)] {
            let (got, _) = backend.logits(&model, &tokens, &[&[flag, pieces], options].concat());
            got.assert_equal(&expected, &format!("{flag} {pieces} with {options:?}"));
        }
    }
}

#[test]
fn a_separate_file_gives_the_same_draft_head() {
    let folder = TempDir::new().unwrap();
    let tokens = some_tokens(9, 0);
    let mut trunk = Blueprint { draft_head: true, ..Blueprint::qwen35moe() }.file();
    let expected = Backend::CPU.draft_logits(&trunk.write(folder.path()), &tokens, &[]);
    let mut head = trunk.clone();
    let path = folder.path().join("mtp.gguf");
    head.tensors = trunk.tensors.extract_if(.., |(info, _)| info.name.starts_with("blk.4.")).collect();
    fs::write(&path, head.to_bytes()).unwrap();
    let got =
        Backend::CPU.draft_logits(&trunk.write(folder.path()), &tokens, &["--mtp", path.to_str().unwrap()]);
    got.assert_equal(&expected, "a separate file");
}
