//! `kill -9`, or a full disk, in the middle of each kind of write.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use varve_hub::testing::{SafetensorsModel, answer_as_hub, serve};
use varve_model::testing::Blueprint;

use super::{Fault, Kind, output, sweep};
use crate::harness::{Backend, some_tokens, succeeds, varve};
use crate::oracle::case;
use crate::serve::client::{PATIENCE, Server};

type Files = BTreeMap<PathBuf, Vec<u8>>;

const KILL: Kind = ("kill", "");
const FULL: Kind = ("full", "os error 28");
const REPOSITORY: &str = "owner/tiny";
/// Extensions of files on their way to their names.
const UNFINISHED: [&str; 2] = ["part", "partial"];

fn read_all(folder: &Path) -> Files {
    let read = |path: PathBuf| {
        if path.is_dir() { read_all(&path) } else { [(path.clone(), fs::read(path).unwrap())].into() }
    };
    fs::read_dir(folder).unwrap().flat_map(|entry| read(entry.unwrap().path())).collect()
}

fn is_unfinished(path: &Path) -> bool {
    UNFINISHED.iter().any(|extension| path.extension().is_some_and(|own| own == *extension))
}

/// Whether a file is one of its `versions`, or complete if it holds measurements.
fn is_whole(path: &Path, bytes: &Vec<u8>, versions: [Option<&Vec<u8>>; 2]) -> bool {
    let lines = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'\n').count();
    versions.contains(&Some(bytes))
        || match path.file_name().unwrap().to_str().unwrap() {
            "rates.json" | "report.json" | "varve.hashes" => serde_json::from_slice::<Value>(bytes).is_ok(),
            "report.md" | "report.svg" => versions[1].is_some_and(|new| lines(new) == lines(bytes)),
            name if name.ends_with(".token") => bytes.len() == 32,
            // The numbers of a server's conversations depend on the order of its threads.
            name if name.ends_with(".index") || name.ends_with(".piece") => bytes
                .get(40..)
                .is_some_and(|contents| crc32fast::hash(contents).to_le_bytes() == bytes[12..16]),
            // A download's journal counts for nothing without its part.
            name if name.ends_with(".pieces") => true,
            // What a pull downloads for its import is gone at the end.
            name => SafetensorsModel::default().files().get(name) == Some(bytes),
        }
}

/// A model, and a folder that is both the working directory and `VARVE_HOME`.
struct Desk {
    inputs: TempDir,
    model: PathBuf,
    home: TempDir,
}

impl Desk {
    fn new() -> Self {
        let inputs = TempDir::new().unwrap();
        Desk {
            model: Blueprint::qwen4exp().file().write(inputs.path()),
            inputs,
            home: TempDir::new().unwrap(),
        }
    }

    fn command(&self, verb: &str, model: &Path, arguments: &str) -> Command {
        let mut command = varve(verb, model);
        command
            .args(arguments.split_whitespace())
            .current_dir(&self.home)
            .env("VARVE_HOME", self.home.path());
        command.env("HF_HOME", self.inputs.path()).env("HF_ENDPOINT", "no hub").env_remove("HF_TOKEN");
        command.env_remove("HF_TOKEN_PATH");
        command
    }

    fn pull(&self, hub: &str) -> Command {
        let mut command = self.command("pull", REPOSITORY.as_ref(), "");
        command.env("HF_ENDPOINT", hub).env("NO_PROXY", "*");
        command
    }

    fn interrupt(&self, samples: u64, command: impl Fn() -> Command) {
        self.interrupt_by(&[KILL, FULL], samples, command, output);
    }

    /// After a fault every file is the old or the new one, and another run ends as if nothing had happened.
    fn interrupt_by(
        &self,
        kinds: &[Kind],
        samples: u64,
        command: impl Fn() -> Command,
        run: fn(Command) -> Output,
    ) {
        let old = read_all(self.home.path());
        let mut expected: Option<(Output, Files)> = None;
        for &kind in kinds {
            sweep(kind, samples, |fault| {
                fs::remove_dir_all(&self.home).and_then(|()| fs::create_dir(&self.home)).unwrap();
                for (path, bytes) in &old {
                    fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
                }
                let (ended, left) = (run(fault.arm(command())), read_all(self.home.path()));
                let (good, new) = expected.get_or_insert_with(|| (ended.clone(), left.clone()));
                if fault.point == 0 {
                    return assert!(*new != old, "{ended:?}");
                }
                match kind.0 {
                    _ if fault.points_reached() < fault.point => assert_eq!(ended.status, good.status),
                    "kill" => assert_eq!(ended.status.signal(), Some(9)),
                    _ => fault.assert_named(&String::from_utf8_lossy(&ended.stderr)),
                }
                for (path, bytes) in left.iter().filter(|(path, _)| !is_unfinished(path)) {
                    assert!(
                        is_whole(path, bytes, [old.get(path), new.get(path)]),
                        "{path:?} is half-written"
                    );
                }
                assert!(
                    old.keys().all(|path| left.contains_key(path) || !new.contains_key(path)),
                    "a file is lost"
                );

                let (again, last) = (run(command()), read_all(self.home.path()));
                let log = String::from_utf8_lossy(&again.stderr);
                assert!(again.status == good.status && !log.contains("damaged"), "{log}");
                assert_eq!(last.keys().find(|path| is_unfinished(path)), None);
                // Conversations get other numbers, and a start that has its settings measures nothing.
                let is_optional =
                    |path: &Path| path.iter().any(|part| part == "talks" || part == "rates.json");
                assert_eq!(new.keys().find(|path| !last.contains_key(*path) && !is_optional(path)), None);
            });
        }
    }
}

#[test]
fn outputs_and_reports() {
    let desk = Desk::new();
    for (name, text) in [("ids.txt", "1 2 3"), ("out.npy", "old"), ("stats.json", "old")] {
        fs::write(desk.home.path().join(name), text).unwrap();
    }
    desk.interrupt(3, || {
        desk.command("logits", &desk.model, "--gpu none --tokens ids.txt --out out.npy --stats stats.json")
    });
    desk.interrupt(1, || {
        desk.command("bench", &desk.model, "--gpu none --threads 1 --prompt 2 --generate 2 --report .")
    });
}

#[test]
fn conversations_and_rankings() {
    let desk = Desk::new();
    let options =
        "--gpu none --threads 1 --max-context 256 --temperature 0 --max-tokens 1 --conversation-dir talks";
    let run = |prompt: &str| desk.command("run", &desk.model, &format!("{prompt} {options}"));
    succeeds(&mut run("Old"));
    desk.interrupt(4, || run(&"New".repeat(20)));
}

#[test]
fn settings_and_rates() {
    let desk = Desk::new();
    // The server that the guided start leads to is refused at once.
    desk.interrupt(1, || {
        let mut command = desk.command("--yes", &desk.model, "--gpu none --chat-template absent");
        // Measuring a simulated GPU takes a minute.
        command.env_remove("CUDA_SIM_GPUS");
        command
    });
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn compiled_kernels() {
    let desk = Desk::new();
    fs::write(desk.home.path().join("ids.txt"), "1").unwrap();
    let logits =
        || desk.command("logits", &desk.model, "--gpu 0 --threads 1 --tokens ids.txt --out /dev/null");
    // For the rates, which take a while to measure.
    succeeds(&mut logits());
    fs::remove_dir_all(desk.home.path().join("kernels")).unwrap();
    desk.interrupt(1, logits);
}

#[test]
fn imports() {
    let (desk, folder) = (Desk::new(), TempDir::new().unwrap());
    SafetensorsModel::default().write(folder.path());
    desk.interrupt(6, || desk.command("inspect", folder.path(), ""));
}

#[test]
fn downloads_and_manifests() {
    let (desk, hub) = (Desk::new(), hub_with(SafetensorsModel::default().files()));
    desk.interrupt(8, || desk.pull(&hub));
}

#[test]
fn removals() {
    let (desk, hub) = (Desk::new(), hub_with(SafetensorsModel::default().files()));
    // Each pull is killed a little later, until there are both whole files and a partial one.
    let is_midway = |files: Files| {
        files.keys().any(|path| path.ends_with("config.json")) && files.keys().any(|path| is_unfinished(path))
    };
    assert!((1..30).any(|point| {
        output(Fault::new(KILL, point).arm(desk.pull(&hub)));
        is_midway(read_all(desk.home.path()))
    }));
    desk.interrupt_by(&[KILL], 4, || desk.command("rm", REPOSITORY.as_ref(), ""), output);
}

/// Across disks, one model's file is a link to another's.
#[test]
fn a_removal_that_hands_a_file_to_another_model() {
    let model = Blueprint::granitemoe().file().to_bytes();
    let hub = hub_with([("m.gguf".to_owned(), model.clone())].into());
    sweep(KILL, 4, |fault| {
        let desk = Desk::new();
        succeeds(&mut desk.pull(&hub));
        let [own, shared] =
            ["owner--tiny", "other"].map(|name| desk.home.path().join("models").join(name).join("m.gguf"));
        fs::create_dir(shared.parent().unwrap()).and_then(|()| symlink(&own, &shared)).unwrap();
        let remove = || desk.command("rm", REPOSITORY.as_ref(), "");
        output(fault.arm(remove()));
        assert!(fs::read(&shared).unwrap() == model);
        output(remove());
        assert!(!own.exists() && fs::read(&shared).unwrap() == model);
        assert_eq!(read_all(desk.home.path()).keys().find(|path| is_unfinished(path)), None);
    });
}

#[test]
fn an_agent_s_settings() {
    let desk = Desk::new();
    let server = Server::start(Backend::CPU, &desk.model, &["--max-context", "64"]);
    let agent = desk.inputs.path().join("claude");
    fs::write(&agent, "#!/bin/sh\n").unwrap();
    fs::set_permissions(&agent, fs::Permissions::from_mode(0o755)).unwrap();
    desk.interrupt(2, || {
        let mut command =
            desk.command("launch", "claude-code".as_ref(), &format!("--url {}", server.address));
        command.env("PATH", desk.inputs.path());
        command
    });
}

/// A server writes its token for `varve stop` and its models' hashes, adopts the conversations of 0.1.0, and saves
/// conversations and a ranking when it swaps a model out.
#[test]
fn all_that_a_server_of_two_models_writes() {
    let desk = Desk::new();
    let talks = desk.home.path().join("talks");
    fs::create_dir(&talks).unwrap();
    let released = case("qwen35moe");
    for (path, bytes) in read_all(&released.join("../../../released/0.1.0/conversations")) {
        fs::write(talks.join(path.file_name().unwrap()), bytes).unwrap();
    }
    let second = desk.inputs.path().join("clay.gguf");
    fs::rename(&desk.model, &second).unwrap();
    let serve = || {
        let options =
            "--gpu none --threads 1 --port 0 --max-context 256 --models-max 1 --conversation-dir talks";
        let mut command = desk.command("serve", &released.join("model.gguf"), "");
        command.arg(&second).args(options.split(' ')).env_remove("VARVE_API_KEY");
        command
    };
    desk.interrupt_by(&[KILL, FULL], 4, serve, ask_both_and_stop);
}

/// Runs a server that may be killed at any moment. If it answers, the first model must still have its conversation.
fn ask_both_and_stop(mut command: Command) -> Output {
    let mut server = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(server.stderr.take().unwrap());
    let mut lines = String::new();
    while !lines.contains("ready: ") && log.read_line(&mut lines).unwrap() > 0 {}
    let address = lines.split_once("listening on http://").and_then(|(_, rest)| rest.lines().next());
    let ask = |model: &str| -> Option<Value> {
        let body = json!({"model": model, "prompt": some_tokens(41, 1), "max_tokens": 1}).to_string();
        let mut stream = TcpStream::connect(address?).ok()?;
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        write!(stream, "POST /v1/completions HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len())
            .ok()?;
        serde_json::from_str(io::read_to_string(stream).ok()?.split_once("\r\n\r\n")?.1).ok()
    };
    let [first, second] = ["", "clay"].map(ask);
    kill_process(Pid::from_child(&server), Signal::TERM).unwrap();
    let stderr = lines + &io::read_to_string(log).unwrap();
    let status = server.wait().unwrap();
    if status.signal().is_none() {
        let [first, second] = [first, second].map(Option::unwrap);
        assert_eq!(first["usage"]["prompt_tokens_details"]["cached_tokens"], 40, "{first} {stderr}");
        assert_eq!(second["model"], "clay", "{second} {stderr}");
    }
    Output { status, stdout: Vec::new(), stderr: stderr.into() }
}

#[test]
fn the_disk_probe() {
    let home = TempDir::new().unwrap();
    let doctor = || {
        let mut command = Command::new(env!("CARGO_BIN_EXE_varve"));
        command.arg("doctor").env("VARVE_HOME", home.path()).env("CUDA_VISIBLE_DEVICES", "");
        command
    };
    sweep(KILL, 3, |fault| {
        output(fault.arm(doctor()));
        assert!(read_all(home.path()).values().all(Vec::is_empty));
    });
    succeeds(&mut doctor());
    assert!(read_all(home.path()).is_empty());
}

/// The address of a hub on a local port, with one repository.
fn hub_with(files: BTreeMap<String, Vec<u8>>) -> String {
    serve(move |request| answer_as_hub(request, "abc", &files))
}
