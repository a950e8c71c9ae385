//! The self-test of a model, which random weights must fail. `tools/check_self_test.py` has the trained ones.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use varve_model::testing::{Blueprint, ModelFile};

use super::Pc;
use crate::harness::fails;

/// The exit status, the standard output and the log.
fn outcome(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let [out, log] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    (output.status.code().unwrap(), out, log)
}

fn reports(pc: &Pc) -> Vec<PathBuf> {
    let files = fs::read_dir(pc.folder.path().join("home/self-tests")).into_iter().flatten();
    files.map(|file| file.unwrap().path()).collect()
}

/// Puts a model where a pull of `granite` would.
fn pull_as_granite(pc: &Pc, file: &ModelFile) {
    let folder = pc.folder.path().join("home/models/granite");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("granite-3.1-1b-a400m-instruct-Q8_0.gguf"), file.to_bytes()).unwrap();
}

fn small_granite() -> ModelFile {
    Blueprint { layers: 1, ..Blueprint::granitemoe() }.file()
}

#[test]
fn random_weights_fail_each_part_and_leave_a_report_to_post() {
    let pc = Pc::new();
    let blueprint = Blueprint {
        draft_head: true,
        layers: 2,
        attention_interval: 2,
        context_length: 2048,
        ..Blueprint::qwen4exp()
    };
    let doctor = |file: &ModelFile, more: &[&str]| {
        fs::write(pc.folder.path().join("m.gguf"), file.to_bytes()).unwrap();
        outcome(pc.varve(&["doctor", "--self-test", "m.gguf", "--gpu", "none"]).args(more))
    };
    let mut broken_head = blueprint.file();
    broken_head.tensor_mut("blk.2.nextn.eh_proj.weight").1.fill(0);
    let (status, out, log) = doctor(&broken_head, &[]);
    let faults: Vec<_> =
        out.lines().filter_map(|line| Some(line.strip_prefix("FAULT ")?[..12].trim())).collect();
    assert_eq!((status, faults), (1, vec!["text", "copy", "far copy", "drafts"]), "{out}{log}");
    let [path] = &reports(&pc)[..] else { panic!("{log}") };
    assert!(log.contains(&format!("please post {}", path.display())), "{log}");
    let report = fs::read_to_string(path).unwrap();
    assert!(
        report.contains("result: FAILED") && report.contains("qwen4exp") && !report.contains("my pc"),
        "{report}"
    );

    // A blueprint's own head mostly agrees with its model.
    let (_, out, _) = doctor(&blueprint.file(), &["--max-context", "1024"]);
    assert!(out.contains("ok    drafts") && out.contains("note  far copy    left out"), "{out}");
}

#[test]
fn a_model_that_knows_nothing_needs_the_bits_of_its_vocabulary() {
    let pc = Pc::new();
    let mut file = small_granite();
    file.tensor_mut("output_norm.weight").1.fill(0);
    pull_as_granite(&pc, &file);
    let doctor = || pc.varve(&["doctor", "--self-test", "granite", "--gpu", "none"]);
    // Each byte is one of 300 tokens.
    let (_, out, _) = outcome(&mut doctor());
    assert!(out.contains("8.23 bits per byte in a chat, 8.23 bits per byte as plain text"), "{out}");

    fails(doctor().args(["--max-context", "64"]), 1, "raise --max-context");
    fails(&mut pc.varve(&["doctor", "granite"]), 2, "--self-test");
    fails(&mut pc.varve(&["doctor", "--self-test", "--kv", "int8"]), 2, "<MODEL>");
}

#[test]
fn the_first_start_of_a_catalogue_model_warns_and_later_ones_recall_that() {
    let pc = Pc::new();
    pull_as_granite(&pc, &small_granite());
    let run = |model: &str, more: &[&str]| {
        let words = ["run", model, "Hi", "--gpu", "none", "--temperature", "0", "--max-tokens", "4"];
        let (status, answer, log) = outcome(pc.varve(&words).args(more));
        assert_eq!(status, 0, "{log}");
        (answer, log)
    };
    let (answer, untested) = run("granite", &["--no-self-test"]);
    for log in [untested, run("granite", &["--max-context", "64"]).1, run(pc.model.to_str().unwrap(), &[]).1]
    {
        assert!(!log.contains("self-test") && reports(&pc).is_empty(), "{log}");
    }
    for expected in
        ["warning: granite fails its self-test: text (", "warning: granite has failed its self-test"]
    {
        let (again, log) = run("granite", &[]);
        let to_post = format!("please post {}", reports(&pc)[0].display());
        assert!(again == answer && log.contains(expected) && log.contains(&to_post), "{log}");
    }

    // Other weights and other arithmetic are tested anew.
    assert!(run("granite", &["--kv", "int8"]).1.contains("fails its self-test"));
    pull_as_granite(&pc, &Blueprint { seed: 2, layers: 1, ..Blueprint::granitemoe() }.file());
    assert!(run("granite", &[]).1.contains("fails its self-test"));
}

#[test]
fn a_server_tests_its_model_before_it_is_ready_and_counts_none_of_that() {
    let pc = Pc::new();
    pull_as_granite(&pc, &small_granite());
    let metrics_after = |more: &[&str], is_tested: bool| {
        let mut server = pc.serve(&[&["serve", "granite"], more].concat());
        if is_tested {
            server.await_log("granite fails its self-test");
        }
        server.await_log("ready");
        let metrics = server.get("/metrics").text();
        server.terminate();
        assert_eq!(server.finish().0, Some(0));
        let counts = metrics.lines().filter(|line| line.contains("tokens") || line.contains("requests"));
        counts.map(String::from).collect::<Vec<_>>()
    };
    let tested = metrics_after(&[], true);
    assert!(!tested.is_empty() && !pc.folder.path().join("home/rankings").exists());
    assert_eq!(tested, metrics_after(&["--no-self-test"], false));
}
