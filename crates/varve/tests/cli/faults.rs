//! A fault at each point where one can occur ends in the right answer or a clear error, and never in a hang.
//!
//! Each test tries a few points, or all of them if `VARVE_TEST_SWEEP` is set.

mod gpu_start;
mod snippets;
mod swaps;
mod writes;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::{LazyLock, mpsc};
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};
use varve_model::testing::Blueprint;

use crate::harness::{Backend, succeeds};
use crate::images::seeing;
use crate::serve::client::{PATIENCE, Server};
use crate::serve::images::data_url;

on_every_backend!(a_server_survives_failed_reads_and_mappings, a_thread_that_cannot_start_is_named);

/// A kind of fault in `tools/cuda-sim/README.md`, and words of the error that it must give.
type Kind = (&'static str, &'static str);

static PRELOAD: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tools/cuda-sim/src/system_faults.cpp");
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("system_faults.so");
    let built = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,--as-needed", source, "-ldl", "-o"];
    succeeds(Command::new(env::var_os("CXX").unwrap_or("c++".into())).args(flags).arg(built.path()));
    built.persist(&library).unwrap();
    library
});

/// One point of one kind.
struct Fault {
    kind: Kind,
    /// From 1; 0 is none.
    point: u64,
    tally: NamedTempFile,
}

impl Fault {
    fn new(kind: Kind, point: u64) -> Self {
        Fault { kind, point, tally: NamedTempFile::new().unwrap() }
    }

    fn arm(&self, mut command: Command) -> Command {
        let order = format!("{}:{}:{}", self.kind.0, self.point, self.tally.path().display());
        command.env("FAULT_POINT", order).env("LD_PRELOAD", &*PRELOAD);
        command
    }

    /// The points that the run has passed. Threads and the network make their number vary a little.
    fn points_reached(&self) -> u64 {
        fs::metadata(&self.tally).unwrap().len()
    }

    fn assert_named(&self, message: &str) {
        assert!(
            self.point > 0 && message.contains(self.kind.1),
            "{:?} at {}: {message}",
            self.kind,
            self.point
        );
        assert!(!message.contains("damaged"), "a sound file is blamed: {message}");
    }

    fn assert_clear_exit(&self, status: Option<i32>, log: &str) {
        assert!(status == Some(1) && !log.contains("panicked"), "{status:?}: {log}");
        self.assert_named(log.split_once("error: ").unwrap_or_default().1);
    }
}

/// Runs `trial` without a fault, which counts the points, and then at `samples` of them, evenly spread.
fn sweep(kind: Kind, samples: u64, mut trial: impl FnMut(&Fault)) {
    let mut points_reached = |point| {
        eprintln!("== {} at point {point}", kind.0);
        let fault = Fault::new(kind, point);
        trial(&fault);
        fault.points_reached()
    };
    let points = points_reached(0);
    let samples = if env::var_os("VARVE_TEST_SWEEP").is_some() { points } else { samples.min(points) };
    let chosen = (0..samples).map(|sample| points - sample * points / samples);
    // A run that ends before its point is repeated with the last one that it reached.
    let inject = |mut point| loop {
        match points_reached(point) {
            0 => return None,
            reached if reached >= point => return Some(point),
            reached => point = reached,
        }
    };
    let injected = BTreeSet::from_iter(chosen.filter_map(inject)).len();
    println!("{}: injected at {injected} of {points} points", kind.0);
    assert!(injected > 0);
}

/// As `Command::output`, but a hang fails the test.
fn output(mut command: Command) -> Output {
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (process, (sender, ended)) = (Pid::from_child(&child), mpsc::channel());
    thread::spawn(move || sender.send(child.wait_with_output().unwrap()));
    ended.recv_timeout(PATIENCE).unwrap_or_else(|_| {
        kill_process(process, Signal::KILL).unwrap();
        panic!("{command:?} hangs")
    })
}

/// Drafts and images; on a GPU also two stages, streamed KV, and experts in every tier.
fn with_everything(backend: Backend, verb: &str) -> (TempDir, impl Fn() -> Command) {
    let (folder, blueprint) = (TempDir::new().unwrap(), Blueprint { draft_head: true, ..seeing() });
    let model = blueprint.file().write(folder.path());
    fs::write(folder.path().join("mmproj.gguf"), blueprint.vision_encoder_file().to_bytes()).unwrap();
    let command = move || {
        let mut command = backend.split().command(verb, &model);
        command.args("--vision --image-min-tokens 6 --max-context 128 --batch 1 --spec 2".split(' '));
        if backend.gpu != "none" {
            command.args("--layer-split 2 --kv-resident 32 --expert-cache 3 --pcie-frac 0.5".split(' '));
            command.args(["--prefetch", "1", "--resident-budget-gib", "0.0001"]);
        }
        command
    };
    (folder, command)
}

/// An image, another conversation, and the image again, which then comes from the prefix cache.
fn requests() -> [Value; 3] {
    let image = json!([{"type": "image_url", "image_url": {"url": data_url("deep.png")}}]);
    [image.clone(), "Hi".into(), image].map(request)
}

fn request(content: Value) -> Value {
    let messages = json!([{"role": "user", "content": content}]);
    json!({"messages": messages, "temperature": 0, "max_tokens": 3, "ignore_eos": true, "logprobs": true})
}

fn serve_through(backend: Backend, kind: Kind, samples: u64) {
    let (_folder, command) = with_everything(backend, "serve");
    answer_through(command, &requests(), kind, samples);
}

/// A fault ends the start, or costs one request. After a lost GPU the server starts again, on a port of its own here.
fn answer_through(command: impl Fn() -> Command, requests: &[Value], kind: Kind, samples: u64) {
    let mut expected = Vec::new();
    sweep(kind, samples, |fault| {
        let mut server = Server::spawn(fault.arm(command()));
        match server.find_log("ready: ") {
            Err(log) => return fault.assert_clear_exit(server.finish().0, &log),
            // A GPU that has never worked is not waited for, so the server gives up once it has tried its other models.
            Ok(line) if kind.0 == "loss" && line.contains("ready: loaded on request") => {
                let (status, log) = server.finish();
                return fault.assert_clear_exit(status, &log);
            }
            Ok(_) => {}
        }
        for (index, request) in requests.iter().enumerate() {
            let ask = |server: &Server| server.post("/v1/chat/completions", request).json();
            let mut reply = ask(&server);
            if let Some(message) = reply["error"]["message"].as_str() {
                fault.assert_named(message);
                if kind.0 == "loss" {
                    server.await_restart();
                }
                reply = ask(&server);
            }
            let answer = &reply["choices"][0]["logprobs"]["content"];
            expected.extend((fault.point == 0).then(|| answer.clone()));
            assert!(answer.is_array() && *answer == expected[index], "{reply}");
        }
        server.terminate();
        let (status, log) = server.finish();
        assert!(status == Some(0) && !log.contains("panicked"), "{status:?}: {log}");
    });
}

fn a_server_survives_failed_reads_and_mappings(backend: Backend) {
    serve_through(backend, ("read", "os error 5"), 2);
    serve_through(backend, ("map", "os error 12"), 2);
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn a_server_survives_failed_allocations_and_pins_in_the_simulator() {
    serve_through(Backend::GPU, ("allocation", "out of memory"), 3);
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn a_gpu_that_is_lost_in_the_simulator_costs_one_request() {
    serve_through(Backend::GPU, ("loss", "LAUNCH_FAILED"), 3);
}

fn a_thread_that_cannot_start_is_named(backend: Backend) {
    let ((_folder, command), mut expected) = (with_everything(backend, "run"), None);
    sweep(("thread", "os error 11"), 2, |fault| {
        let mut command = fault.arm(command());
        command.args("Hi --threads 2 --prefill 12 --max-tokens 3 --temperature 0".split(' '));
        let Output { status, stdout, stderr } = output(command);
        if status.success() {
            assert_eq!(stdout, *expected.get_or_insert(stdout.clone()));
        } else {
            fault.assert_clear_exit(status.code(), &String::from_utf8_lossy(&stderr));
        }
    });
}

#[test]
fn a_file_that_shrinks_under_a_stage_on_the_cpu_fails_requests_and_the_health_check() {
    let (folder, command) = with_everything(Backend::CPU, "serve");
    let mut server = Server::spawn(command());
    server.await_log("ready: ");
    let ask = || server.post("/v1/chat/completions", &requests()[1]).json();
    assert!(ask()["choices"].is_array());
    assert_eq!(server.get("/health").status, 200);
    let path = folder.path().join("model.gguf");
    let whole = fs::read(&path).unwrap();
    for kept in [whole.len() - 100, whole.len() / 2, 0] {
        fs::write(&path, &whole[..kept]).unwrap();
        let error = ask()["error"]["message"].to_string();
        assert!(
            error.contains(&format!("model.gguf has shrunk from {} to {kept} bytes", whole.len())),
            "{error}"
        );
    }
    // The experts that were read meanwhile may be wrong, so the old contents do not bring the model back.
    fs::write(&path, &whole).unwrap();
    assert!(ask()["error"]["message"].to_string().contains("overwritten while in use"));
    let health = server.get("/health");
    assert_eq!(health.status, 503);
    assert!(health.json()["error"]["message"].to_string().contains("overwritten while in use"));
}
