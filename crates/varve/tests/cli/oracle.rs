//! Small models against the logits that transformers gives for exactly their weights.

use std::path::{Path, PathBuf};
use std::{env, fs};

use tempfile::TempDir;
use varve_engine::{Model, image_reader};
use varve_gguf::Gguf;

use crate::harness::{Backend, Logits, fails, read_json, succeeds};

on_every_backend!(as_a_prompt, one_row_a_step, seven_rows_a_step, with_an_image);

fn as_a_prompt(backend: Backend) {
    check_cases(backend, &[]);
}

fn one_row_a_step(backend: Backend) {
    check_cases(backend, &["--step", "1"]);
}

fn seven_rows_a_step(backend: Backend) {
    check_cases(backend, &["--step", "7"]);
}

/// One case is dense, and the other has experts and a sliding window.
#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn on_gpu_after_a_stage_on_the_cpu() {
    check_case(&case("qwen35"), Backend::GPU, &["--cpu-layers", "1", "--prefill", "32"]);
    check_case(&case("gpt-oss"), Backend::GPU, &["--cpu-layers", "1", "--step", "7"]);
}

/// A real GPU would need NVRTC 12.
#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn the_simulator_runs_volta_s_products_and_refuses_a_later_gpu_s() {
    let case = case("i-quants");
    check_case(&case, Backend::GPU, &["--kernel-generation", "70"]);
    let mut run = Backend::GPU.command("run", &Case::read(&case).model);
    fails(run.args(["Hi", "--kernel-generation", "90"]), 1, "this GPU runs those from 60 to 86");
}

/// The simulated GPU has Pascal's 48 KiB of shared memory, and refuses a launch with more.
#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn the_simulator_runs_pascal_s_smaller_tiles() {
    for case in cases().iter().filter(|case| case.to_string_lossy().ends_with("-quants")) {
        check_case_in(&[("CUDA_SIM_CAPABILITY", "61")], case, &[]);
    }
}

/// Checks a case's logits on the simulated GPU that `settings` describe.
pub fn check_case_in(settings: &[(&str, &str)], case: &Path, arguments: &[&str]) {
    let Case { model, tolerance, outliers } = Case::read(case);
    let folder = TempDir::new().unwrap();
    let mut command = Backend::GPU.logits_command(&model, &read_tokens(&case.join("tokens.txt")), &folder);
    succeeds(command.args(arguments).envs(settings.iter().copied()));
    let got = Logits::read(&folder.path().join("out.npy"));
    let verdict = compare(&Logits::read(&case.join("logits.npy")), &got, tolerance, outliers);
    assert_eq!(verdict, Ok(()), "{} with {settings:?} {arguments:?}", case.display());
}

fn with_an_image(backend: Backend) {
    check_images(&cases(), backend);
}

fn check_images(cases: &[PathBuf], backend: Backend) {
    let with_images: Vec<_> = cases.iter().filter(|case| case.join("image.png").exists()).collect();
    assert!(!with_images.is_empty(), "no case has an image");
    for case in with_images {
        let (Case { model, tolerance, outliers }, image) = (Case::read(case), case.join("image.png"));
        let tokens = read_tokens(&case.join("vision_tokens.txt"));
        for feed in [["--prefill", "13"], ["--step", "7"]] {
            let (got, _) =
                backend.logits(&model, &tokens, &[&feed[..], &["--image", image.to_str().unwrap()]].concat());
            let verdict = compare(&Logits::read(&case.join("vision_logits.npy")), &got, tolerance, outliers);
            assert_eq!(verdict, Ok(()), "{} with {feed:?}", case.display());
        }

        let loaded = Model::load(&Gguf::open(model).unwrap()).unwrap();
        let engine = backend.engine(loaded, |options| {
            options.model.vision = true;
            options.model.image_min_tokens = Some(1);
            options.plan.window = Some(1);
        });
        let program = &engine.model().program;
        let file = fs::read(image).unwrap();
        let image = image_reader(program.vision_encoder.as_ref().unwrap()).read(&file).unwrap();
        let rows = engine.encode(&image).unwrap().chunks(program.hidden).map(<[f32]>::to_vec).collect();
        let expected = Logits::read(&case.join("vision_embeddings.npy"));
        // A few products in halves, and no choice that could fall the other way.
        assert_eq!(
            compare(&expected, &Logits { rows }, 2e-3, 0.0),
            Ok(()),
            "the vision encoder of {}",
            case.display()
        );
    }
}

pub struct Case {
    pub model: PathBuf,
    pub tolerance: f64,
    pub outliers: f64,
}

impl Case {
    pub fn read(folder: &Path) -> Self {
        let settings = read_json(&folder.join("case.json"));
        let [tolerance, outliers] = ["tolerance", "outliers"].map(|key| settings[key].as_f64().unwrap());
        Case { model: folder.join(settings["model"].as_str().unwrap()), tolerance, outliers }
    }
}

pub fn read_tokens(path: &Path) -> Vec<u32> {
    fs::read_to_string(path).unwrap().split_whitespace().map(|id| id.parse().unwrap()).collect()
}

/// The committed cases.
pub fn cases() -> Vec<PathBuf> {
    cases_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data"))
}

/// The folder of one of them.
pub fn case(name: &str) -> PathBuf {
    cases().into_iter().find(|case| case.ends_with(name)).unwrap()
}

fn cases_in(root: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(root.join("oracle/cases")).unwrap();
    let mut cases: Vec<_> = entries.map(|entry| entry.unwrap().path().canonicalize().unwrap()).collect();
    assert!(!cases.is_empty(), "{} has no oracle cases", root.display());
    cases.sort();
    cases
}

/// Runs every case with further `arguments`.
pub fn check_cases(backend: Backend, arguments: &[&str]) {
    cases().iter().for_each(|case| check_case(case, backend, arguments));
}

fn check_case(case: &Path, backend: Backend, arguments: &[&str]) {
    let Case { model, tolerance, outliers } = Case::read(case);
    let tokens = read_tokens(&case.join("tokens.txt"));
    let (got, _) = backend.logits(&model, &tokens, arguments);
    let verdict = compare(&Logits::read(&case.join("logits.npy")), &got, tolerance, outliers);
    assert_eq!(verdict, Ok(()), "{} with {arguments:?}", case.display());

    if case.join("mtp_logits.npy").exists() {
        let head = case.join("mtp.gguf");
        let separate = if head.exists() { vec!["--mtp", head.to_str().unwrap()] } else { Vec::new() };
        let got = backend.draft_logits(&model, &tokens, &[arguments, &separate].concat());
        let verdict = compare(&Logits::read(&case.join("mtp_logits.npy")), &got, tolerance, outliers);
        assert_eq!(verdict, Ok(()), "the draft head of {} with {arguments:?}", case.display());
    }
}

/// A row's error is `|got - expected| / |expected|`. All must be finite, the median at most `tolerance`, and at
/// most a share `outliers` above three times that: a near-tie in a router may fall the other way.
pub fn compare(expected: &Logits, got: &Logits, tolerance: f64, outliers: f64) -> Result<(), String> {
    let shape = |logits: &Logits| (logits.rows.len(), logits.rows[0].len());
    if shape(expected) != shape(got) {
        return Err(format!("the shape is {:?}, not {:?}", shape(got), shape(expected)));
    }
    let row_error = |(expected, got): (&Vec<f32>, &Vec<f32>)| {
        let difference: f64 =
            expected.iter().zip(got).map(|(&e, &g)| (f64::from(g) - f64::from(e)).powi(2)).sum();
        (difference / expected.iter().map(|&e| f64::from(e).powi(2)).sum::<f64>()).sqrt()
    };
    let mut errors: Vec<f64> = expected.rows.iter().zip(&got.rows).map(row_error).collect();
    if !errors.iter().all(|error| error.is_finite()) {
        return Err("a row is not finite".to_owned());
    }
    errors.sort_by(f64::total_cmp);
    let median = errors[(errors.len() - 1) / 2].midpoint(errors[errors.len() / 2]);
    let share = errors.iter().filter(|&&error| error > 3.0 * tolerance).count() as f64 / errors.len() as f64;
    if median > tolerance || share > outliers {
        return Err(format!(
            "median {median:.2e} (limit {tolerance}), outliers {share:.2} (limit {outliers})"
        ));
    }
    Ok(())
}

#[test]
fn the_comparison_can_fail() {
    let passes = |values: [f32; 4]| {
        let column = |values: [f32; 4]| Logits { rows: values.map(|value| vec![value]).to_vec() };
        compare(&column([1.0; 4]), &column(values), 0.1, 0.25).is_ok()
    };
    assert!(passes([1.0, 1.05, 0.9, 9.0]));
    assert!(!passes([1.2; 4]));
    assert!(!passes([1.0, 1.0, 1.0, f32::NAN]));
    assert!(!passes([1.0, 1.0, 2.0, 2.0]));
}

/// The same checks on cases that are too large for the repository.
mod with_test_data {
    use super::*;

    /// Leaves out the cases that are also committed.
    fn further_cases() -> Vec<PathBuf> {
        let root = env::var_os("VARVE_TEST_DATA").expect("VARVE_TEST_DATA names the folder of test data");
        let committed = cases();
        let mut further = cases_in(Path::new(&root));
        further.retain(|case| committed.iter().all(|other| other.file_name() != case.file_name()));
        assert!(!further.is_empty(), "VARVE_TEST_DATA has no cases besides the committed ones");
        further
    }

    fn check_further_cases(backend: Backend, arguments: &[&str]) {
        for case in further_cases() {
            check_case(&case, backend, arguments);
        }
    }

    #[test]
    #[ignore = "needs VARVE_TEST_DATA"]
    fn on_the_cpu() {
        check_further_cases(Backend::CPU, &[]);
        check_further_cases(Backend::CPU, &["--step", "1"]);
        check_further_cases(Backend::CPU, &["--step", "7"]);
        check_images(&further_cases(), Backend::CPU);
    }

    #[test]
    #[ignore = "needs VARVE_TEST_DATA, and a GPU or tools/cuda-sim/run"]
    fn prefill_on_gpu() {
        check_further_cases(Backend::GPU, &[]);
        check_images(&further_cases(), Backend::GPU);
    }

    #[test]
    #[ignore = "needs VARVE_TEST_DATA, and a GPU or tools/cuda-sim/run"]
    fn decode_on_gpu() {
        check_further_cases(Backend::GPU, &["--step", "7"]);
    }
}
