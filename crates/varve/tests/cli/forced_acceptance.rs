//! `bench --accept`, and the forced drafts behind it.
//!
//! How many drafts the controller verifies depends on the clock, so these tests check only what holds for any number.
//! A new engine has measured nothing yet, and so always verifies its first drafts.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;
use varve_engine::Request;
use varve_model::testing::Blueprint;

use crate::harness::{Backend, fails, some_tokens, succeeds};

on_every_backend!(forced_drafts_are_verified_and_change_no_token, bench_reports_the_tokens_of_a_window);

fn with_head() -> Blueprint {
    Blueprint { draft_head: true, ..Blueprint::qwen4exp() }
}

fn forced_drafts_are_verified_and_change_no_token(backend: Backend) {
    let text = some_tokens(12, 5);
    let answer = |forced_drafts| {
        let engine = backend.engine(with_head().model(), |options| options.plan.window = Some(4));
        let request = Request { forced: text.clone(), forced_drafts, ..Request::new(some_tokens(9, 1), 12) };
        let (tokens, summary) = engine.generate(request).unwrap().wait().unwrap();
        (tokens, summary.stats.total.drafts)
    };
    let (after_right, right) = answer(text.clone());
    let (after_wrong, wrong) = answer(text.iter().map(|token| token + 1).collect());
    assert!(right.proposed > 0 && wrong.proposed > 0, "{right:?}, {wrong:?}");
    assert_eq!([right.accepted, wrong.accepted], [right.proposed, 0]);
    assert_eq!(after_right, after_wrong);
}

fn bench_reports_the_tokens_of_a_window(backend: Backend) {
    let folder = TempDir::new().unwrap();
    let mut command = backend.command("bench", &with_head().file().write(folder.path()));
    command.args(["--prompt", "8", "--generate", "12", "--warmup", "0", "--clients", "2", "--spec", "3"]);
    let text = succeeds(command.args(["--accept", "1,0", "--report"]).arg(folder.path()));
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    let reports = serde_json::from_str::<Value>(&read("report.json")).unwrap()["measurements"].take();
    let [always, never] = [&reports[0], &reports[1]];

    let drafts = &always["decode_stats"]["drafts"];
    let accepted = drafts["accepted"].as_f64().unwrap();
    let tokens = always["tokens_per_window"].as_f64().unwrap();
    assert_eq!(drafts["proposed"], drafts["accepted"]);
    assert!(tokens > 1.0 && tokens <= 3.0, "{always}");
    assert!((tokens - 24.0 / (24.0 - accepted)).abs() < 1e-9, "{always}");
    assert!((tokens - always["rows_per_window"].as_f64().unwrap()).abs() < 1e-9, "{always}");
    assert_eq!([&always["accept"], &never["accept"], &never["tokens_per_window"]], [1.0, 0.0, 1.0]);
    assert_eq!([&always["forced_acceptance"], &never["forced_acceptance"]], [true, true]);

    let line = format!("{tokens:.2} tokens  of {tokens:.2} rows, with acceptance forced to 1");
    assert!(text.contains(&line), "{text}");
    assert!(read("report.md").contains(&format!("forced 1: {tokens:.2} tokens per window")));
    assert!(read("report.svg").contains("forced 1"));
}

#[test]
fn acceptance_is_refused_without_drafts_or_outside_0_to_1() {
    let folder = TempDir::new().unwrap();
    let model = Blueprint::qwen4exp().file().write(folder.path());
    let cases: [(&[&str], _, _); 6] = [
        (&["1.5"], 2, "a probability from 0 to 1"),
        (&["-0.1"], 2, "a probability from 0 to 1"),
        (&["nan"], 2, "a probability from 0 to 1"),
        (&["0.5", "--window", "4"], 2, "cannot be used with"),
        (&["0.5", "--spec", "0"], 1, "a --spec below 2 turns them off"),
        (&["0.5"], 1, "--accept needs a draft head"),
    ];
    for (arguments, status, cause) in cases {
        fails(Backend::CPU.command("bench", &model).arg("--accept").args(arguments), status, cause);
    }
}
