//! Images, through the binary and through the engine's API.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::TempDir;
use varve_engine::{
    Engine, Error, Event, Grid, Image, Logprobs, Options, Request, Script, Summary, place_images,
};
use varve_model::testing::Blueprint;
use varve_quant::Format;

use crate::generation::sampled;
use crate::harness::{Backend, Logits, fails, some_tokens, succeeds};
use crate::oracle::compare;

on_every_backend!(
    chunks_splits_drafts_and_other_clients_change_no_bit,
    conversations_share_state_only_as_far_as_their_images_agree,
);

const PLACEHOLDER: u32 = 299;

pub fn seeing() -> Blueprint {
    Blueprint { images: true, ..Blueprint::qwen4exp() }
}

pub fn file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/images").join(name)
}

/// A model with its vision encoder beside it.
pub fn write_model() -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("mmproj-F16.gguf"), seeing().vision_encoder_file().to_bytes()).unwrap();
    let path = seeing().file().write(folder.path());
    (folder, path)
}

/// Images of one size differ only in their last byte.
pub fn image(rows: usize, columns: usize, last: u8) -> Arc<Image> {
    let rgb = (1..3 * 64 * rows * columns).map(|at| (at * at % 251) as u8).chain([last]);
    Arc::new(Image::new(Grid { rows, columns }, rgb.collect()))
}

/// Ten tokens of text before, between and after the images, with a checkpoint before the last two of each ten.
pub fn showing(images: &[&Arc<Image>]) -> Request {
    let texts: Vec<_> = (0..=images.len() as u32).map(|seed| some_tokens(10, seed)).collect();
    let mut prompt = texts.join(&PLACEHOLDER);
    let images: Vec<_> = images.iter().copied().cloned().collect();
    let images = place_images(&mut prompt, PLACEHOLDER, &images).unwrap();
    let checkpoints =
        images.iter().map(|placed| placed.start).chain([prompt.len()]).map(|end| end - 2).collect();
    Request { images, checkpoints, logprobs: Some(3), ..sampled(prompt, 5, 1) }
}

pub fn answers(
    engine: &Engine,
    requests: impl IntoIterator<Item = Request>,
) -> Vec<(Vec<Option<Logprobs>>, Summary)> {
    let collect = |response: varve_engine::Response| {
        let mut answer = Vec::new();
        for event in response {
            match event.unwrap() {
                Event::Token { logprobs, .. } => answer.push(logprobs),
                Event::Finished(summary) => return (answer, summary),
                _ => {}
            }
        }
        panic!("the answer has no end")
    };
    engine.generate_all(requests).unwrap().into_iter().map(collect).collect()
}

fn start(backend: Backend, blueprint: &Blueprint, choose: impl FnOnce(&mut Options)) -> Engine {
    backend.engine(blueprint.model(), |options| {
        options.plan.max_context = Some(128);
        options.plan.window = Some(2);
        choose(options);
    })
}

fn chunks_splits_drafts_and_other_clients_change_no_bit(backend: Backend) {
    let wide = image(2, 5, 0);
    let tall = image(4, 3, 0);
    let requests = || [showing(&[&wide, &tall]), showing(&[]), showing(&[&tall])];
    let blueprint = Blueprint { draft_head: true, ..seeing() };
    let plain = start(backend, &blueprint, |options| options.plan.window = Some(1));
    let expected =
        requests().map(|request| answers(&plain, [Request { cache: false, ..request }]).remove(0).0);

    let crowded = start(backend.split(), &blueprint, |options| {
        options.plan.layer_split = vec![1];
        options.plan.batch = Some(3);
        options.plan.prefill = Some(7);
        options.plan.threads = Some(2);
        options.plan.expert_cache = Some(5);
    });
    let drafting = |request| Request { script: Some(Script { window: 2, answer: Vec::new() }), ..request };
    for ((answer, summary), expected) in answers(&crowded, requests().map(drafting)).into_iter().zip(expected)
    {
        assert_eq!(answer, expected);
        assert!(summary.stats.total.drafts.proposed > 0);
    }
}

fn conversations_share_state_only_as_far_as_their_images_agree(backend: Backend) {
    let one = image(3, 4, 0);
    let twin = image(3, 4, 255);
    let other = image(1, 2, 0);
    let warm = start(backend, &seeing(), |_| {});
    let cold = start(backend, &seeing(), |_| {});
    let turn = |images: &[&Arc<Image>]| {
        let (answer, summary) = answers(&warm, [showing(images)]).remove(0);
        assert_eq!(answer, answers(&cold, [Request { cache: false, ..showing(images) }])[0].0);
        (answer, (summary.reused_tokens, summary.encoded_images))
    };
    let first = turn(&[&one]);
    let second = turn(&[&twin]);
    assert_ne!(first.0, second.0);
    assert_eq!(first.1, (0, 1));
    assert!(second.1.0 <= 10 && second.1.1 == 1, "only the text before the twin is shared: {:?}", second.1);
    assert_eq!(turn(&[&image(3, 4, 0), &other]).1, (32, 1), "a follow-up goes on after its equal");
    assert_eq!(turn(&[&other, &twin]).1.1, 0, "an image in a new place is not encoded again");
    let stranger = Request { cache_salt: varve_engine::CacheSalt::of_secret("other"), ..showing(&[&one]) };
    assert_eq!(answers(&warm, [stranger])[0].1.encoded_images, 1, "salts share no embeddings");
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn the_gpus_vision_encoder_agrees_with_the_cpus() {
    // The CPU rounds the activations of quantised weights to 8 bits.
    for (dense_format, tolerance) in [(Format::Bf16, 2e-3), (Format::Q8_0, 2e-2)] {
        let blueprint = Blueprint { dense_format, ..seeing() };
        let mut model = seeing().file().load().unwrap();
        model.load_vision_encoder(&blueprint.vision_encoder_file().to_gguf(), 1..=64).unwrap();
        let engines = [Backend::CPU, Backend::GPU].map(|backend| backend.engine(model.clone(), |_| {}));
        // One cell, and more than a tile of queries with a part of a tile of keys.
        for image in [image(1, 1, 0), image(5, 7, 0)] {
            let [expected, got] = engines.each_ref().map(|engine| Logits {
                rows: engine.encode(&image).unwrap().chunks(blueprint.hidden).map(<[f32]>::to_vec).collect(),
            });
            assert_eq!(compare(&expected, &got, tolerance, 0.0), Ok(()), "{dense_format} {image:?}");
        }
    }
}

#[test]
fn an_image_that_does_not_fit_its_request_is_refused() {
    let refusal = |engine: &Engine, request| match engine.generate(request) {
        Err(Error::InvalidRequest(rule)) => rule,
        _ => panic!("the request was accepted"),
    };
    let blind = start(Backend::CPU, &Blueprint::qwen4exp(), |_| {});
    let engine = start(Backend::CPU, &seeing(), |_| {});
    let request = || showing(&[&image(2, 2, 0)]);
    assert!(refusal(&blind, request()).contains("no vision encoder"));
    assert!(refusal(&engine, showing(&[&image(5, 13, 0)])).contains("not sized"));
    assert!(
        refusal(&engine, Request { prompt: vec![PLACEHOLDER; 12], ..request() }).contains("placeholders")
    );
    let twice = [request().images, request().images].concat();
    assert!(refusal(&engine, Request { images: twice, ..request() }).contains("image 2"));
}

#[test]
fn run_and_bench_find_the_vision_encoder_beside_the_model() {
    let (_folder, model) = write_model();
    let answer = |name: &str| {
        let mut run = Backend::CPU.command("run", &model);
        run.args(["Hi", "--max-tokens", "8", "--temperature", "0", "--image-min-tokens", "6"]);
        succeeds(run.arg("--image").arg(file(name)))
    };
    assert_ne!(answer("grey.png"), answer("lossy.webp"));
    let report = succeeds(Backend::CPU.command("bench", &model).args(["--picture-tokens", "6", "--json"]));
    assert!(report.starts_with("{\"picture_tokens\":6,\"picture_s\":"), "{report}");
}

#[test]
fn a_missing_or_unsuitable_file_is_named() {
    let (folder, model) = write_model();
    let run = |image: &Path| {
        let mut command = Backend::CPU.command("run", &model);
        command.arg("Hi").arg("--image").arg(image);
        command
    };
    let image = file("grey.png");
    let vision_encoder = folder.path().join("mmproj-F16.gguf");
    fails(&mut run(&model), 1, "model.gguf: this is no PNG");
    fails(run(&image).arg("--raw"), 1, "no placeholder (token 299) for image 1");
    fails(run(&image).arg("--mmproj").arg(&model), 1, "not an mmproj file");
    fails(run(&image).args(["--image-min-tokens", "9", "--image-max-tokens", "8"]), 1, "expected 1 to 8");
    fs::write(&vision_encoder, Blueprint { hidden: 64, ..seeing() }.vision_encoder_file().to_bytes())
        .unwrap();
    fails(&mut run(&image), 1, "for another model");
    fs::remove_file(vision_encoder).unwrap();
    fails(&mut run(&image), 1, "no mmproj GGUF beside the model");
}
