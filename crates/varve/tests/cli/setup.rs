//! From nothing to a server: the guided start, settings files, `connect`, `doctor`, `list` and `rm`.

mod downloads;
mod habits;
mod launch;
mod model_test;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{fails, succeeds};
use crate::images::seeing;
use crate::serve::client::Server;

/// An empty `VARVE_HOME`, with a small model beside it.
struct Pc {
    folder: TempDir,
    model: PathBuf,
}

impl Pc {
    fn new() -> Self {
        let folder = TempDir::with_prefix("my pc").unwrap();
        Pc { model: seeing().file().write(folder.path()), folder }
    }

    fn settings(&self) -> PathBuf {
        self.folder.path().join("home/config.toml")
    }

    fn varve(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_varve"));
        command.env("VARVE_HOME", self.folder.path().join("home")).env("HF_ENDPOINT", "no hub");
        command.env_remove("VARVE_API_KEY").env_remove("STRATA_API_KEY");
        // Other programs' models are looked for in this PC's folder alone.
        command.env("HOME", self.folder.path()).env("OLLAMA_MODELS", self.folder.path().join("ollama"));
        for name in ["XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH", "LLAMA_CACHE"] {
            command.env_remove(name);
        }
        command.current_dir(&self.folder).stdin(Stdio::null()).args(arguments);
        command
    }

    fn serve(&self, arguments: &[&str]) -> Server {
        Server::spawn(self.varve(&[arguments, &["--gpu", "none"]].concat()))
    }
}

fn context_of(mut server: Server) -> Value {
    server.await_log("ready");
    server.get("/health").json()["max_context"].take()
}

/// A process on a pseudo-terminal.
struct Terminal {
    process: Child,
    keyboard: File,
}

impl Terminal {
    fn start(mut command: Command) -> Self {
        let keyboard = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        unlockpt(&keyboard).unwrap();
        let name = ptsname(&keyboard, Vec::new()).unwrap();
        let line =
            || File::options().read(true).write(true).open(OsStr::from_bytes(name.as_bytes())).unwrap();
        let process = command.stdin(line()).stdout(line()).stderr(line()).spawn().unwrap();
        Terminal { process, keyboard: keyboard.into() }
    }

    /// What the screen shows up to `words`.
    fn await_text(&mut self, words: &str) -> String {
        let (mut screen, mut byte) = (Vec::new(), [0]);
        while !screen.ends_with(words.as_bytes()) {
            let read = self.keyboard.read_exact(&mut byte);
            assert!(read.is_ok(), "no {words:?} in: {}", String::from_utf8_lossy(&screen));
            screen.extend(byte);
        }
        String::from_utf8_lossy(&screen).into_owned()
    }

    fn answer(&mut self, question: &str, answer: &str) {
        self.await_text(question);
        writeln!(self.keyboard, "{answer}").unwrap();
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        drop(self.process.kill().and_then(|()| self.process.wait()));
    }
}

#[test]
fn the_guided_start_asks_once_and_serves() {
    let pc = Pc::new();
    fs::write(pc.folder.path().join("prompt.txt"), "Hi").unwrap();
    // The flag keeps the test on loopback, whatever the answers say.
    let mut command = pc.varve(&["--port", "0", "--host", "127.0.0.1", "--gpu", "none"]);
    command.env("CUDA_VISIBLE_DEVICES", "");
    let mut terminal = Terminal::start(command);
    let table = terminal.await_text("Recommended: granite");
    assert!(table.contains("GiB of RAM") && table.contains("iq2_xs"), "{table}");
    terminal.answer("Model", "granit");
    terminal.answer("the catalogue has no model", "'model.gguf'");
    terminal.answer("Context", "lots");
    terminal.answer("Answer auto, or", "1k");
    terminal.answer("without a request", "10");
    terminal.answer("Save conversations", "yes");
    terminal.answer("other computers", "Y");
    terminal.await_text("listening on ");
    let url = terminal.await_text("\n");
    terminal.await_text("ready");

    let saved = fs::read_to_string(pc.settings()).unwrap();
    let key = saved.lines().find_map(|line| line.strip_prefix("api-key = ")).unwrap().trim_matches('"');
    assert!(
        key.len() == 32 && saved.contains("host = \"0.0.0.0\"") && saved.contains(pc.model.to_str().unwrap())
    );
    assert!(saved.contains("idle-unload = \"600\""), "{saved}");
    assert_eq!(fs::metadata(pc.settings()).unwrap().permissions().mode() & 0o077, 0);
    assert!(pc.folder.path().join("home/conversations/varve.lock").exists());
    // `run` takes these settings too, but leaves the folder to the server.
    let mut run = pc.varve(&["run", "--gpu", "none", "--max-tokens", "1"]);
    succeeds(run.stdin(File::open(pc.folder.path().join("prompt.txt")).unwrap()));
    let mut connect = pc.varve(&["connect", "claude-code", "--url", url.trim()]);
    fails(&mut connect, 1, "wants its key");
    let claude = succeeds(connect.args(["--api-key", key]));
    assert!(claude.contains("CONTEXT_TOKENS='1024'") && claude.contains(key), "{claude}");
    drop(terminal);

    let server = pc.serve(&["--host", "127.0.0.1", "--max-context", "512"]);
    let status =
        |key: &str| server.request("GET /v1/models", &[&format!("Authorization: Bearer {key}")], "").status;
    assert!(status("wrong") == 401 && status(key) != 401);
    assert_eq!(context_of(server), 512);
    assert_eq!(fs::read_to_string(pc.settings()).unwrap(), saved);
}

#[test]
fn the_guided_start_estimates_a_catalogue_model_and_asks_about_images() {
    let pc = Pc::new();
    let mut command = pc.varve(&[]);
    command.env("CUDA_VISIBLE_DEVICES", "");
    let mut terminal = Terminal::start(command);
    for (question, answer) in [("Model", "qwen3.6"), ("read images", "yes"), ("Context", "64k")] {
        terminal.answer(question, answer);
    }
    assert!(terminal.await_text("tok/s without drafts").contains("Estimate: "));
    terminal.answer("without a request", "");
    terminal.answer("Save conversations", "");
    terminal.answer("other computers", "");
    terminal.await_text("HF_ENDPOINT must be");
    assert!(fs::read_to_string(pc.settings()).unwrap().contains("mmproj = \"qwen3.6-mmproj\""));
}

#[test]
fn without_a_terminal_nothing_waits_and_only_yes_starts() {
    let pc = Pc::new();
    fails(pc.varve(&[]).stdin(Stdio::piped()), 1, "varve --yes");
    fails(&mut pc.varve(&["--yes", "--prot", "1"]), 2, "--port");
    assert!(!pc.settings().exists());
    assert_eq!(context_of(pc.serve(&["--yes", "model.gguf"])), 1024);
    let saved = fs::read_to_string(pc.settings()).unwrap();
    assert!(saved.contains("host = \"127.0.0.1\"") && !saved.contains("conversation-dir"), "{saved}");
}

#[test]
fn stratas_file_and_command_line_serve_and_name_what_is_left_out() {
    let pc = Pc::new();
    let flags = "--pack packs/iq2_xs --native model.gguf --ple-gguf model.gguf --expert-profile data/expert-profile.bin \
                 --expert-cache auto --prefill auto:32768 --spec 4 --spec-min-p 0.5 --mtp mtp/rt --max-context 640 \
                 --kv int8 --kv-resident 32768 --vision --no-prefill-borrow --trim-stage-weights \
                 --yarn-beta-fast 32 --yarn-beta-slow 1";
    let flags: Vec<&str> = flags.split(' ').collect();
    let file = json!({
        "exe": "engine/strata", "cwd": "..", "log": "iq2_xs.log", "port": 8080, "model_name": "Mine", "args": flags,
        "tokenizer": "packs/iq2_xs/tokenizer", "gpu": [0, 1], "layer_split": "auto", "parallel": 2, "api_key": "k1,k2",
        "vision": {"mmproj": "mmproj.gguf", "gpu": false, "max_tokens": 1024}, "modelname": "typo",
    });
    let (path, text) = (pc.folder.path().join("configs/strata.json"), format!("{file:#}"));
    fs::create_dir(path.parent().unwrap()).unwrap();
    fs::write(&path, &text).unwrap();
    fs::write(pc.folder.path().join("mmproj.gguf"), seeing().vision_encoder_file().to_bytes()).unwrap();
    let config = ["--config", "configs/strata.json"];

    let mut server = pc.serve(&[&["serve"], &config[..]].concat());
    server.await_log("ready");
    let models = server.request("GET /v1/models", &["Authorization: Bearer k2"], "").json();
    assert_eq!((&models["data"][0]["id"], server.get("/v1/models").status), (&json!("Mine"), 401));
    assert_eq!(server.get("/health").json()["images"], true);
    let url = format!("http://{}", server.address);
    let opencode = succeeds(&mut pc.varve(&["connect", "opencode", "--url", &url, "--api-key", "k1"]));
    let opencode: Value = serde_json::from_str(opencode.split_once('\n').unwrap().1).unwrap();
    assert_eq!(opencode["provider"]["varve"]["models"]["Mine"]["limit"]["context"], 640);

    let bench = pc
        .varve(&["bench", "--gpu", "none", "--prompt", "4", "--generate", "2"])
        .args(config)
        .output()
        .unwrap();
    let log = String::from_utf8(bench.stderr).unwrap();
    assert!(bench.status.success(), "{log}");
    for words in [
        "--pack",
        "--trim-stage-weights",
        "tokenizer",
        "give `--mtp flash-next-mtp`",
        "did you mean model_name?",
    ] {
        assert_eq!(log.matches(words).count(), 1, "{words} in: {log}");
    }
    assert!(log.contains("--yarn-beta-slow, exe"), "{log}");
    assert!(log.contains("runs without: vision.gpu: false\n"), "{log}");
    assert_eq!(fs::read_to_string(path).unwrap(), text);
    assert_eq!(context_of(pc.serve(&[&["--serve"], &flags[..]].concat())), 640);
}

#[test]
fn the_store_is_listed_and_a_users_file_is_never_removed() {
    let pc = Pc::new();
    let granite = pc.folder.path().join("home/models/granite/granite-3.1-1b-a400m-instruct-Q8_0.gguf");
    fs::create_dir_all(granite.parent().unwrap()).unwrap();
    fs::write(&granite, "damaged").unwrap();
    let is_pulled = || {
        succeeds(&mut pc.varve(&["list"]))
            .lines()
            .any(|line| line.starts_with("granite") && line.contains("pulled"))
    };
    assert!(is_pulled());
    let doctor = pc.varve(&["doctor"]).env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
    assert!(
        doctor.status.code() == Some(1)
            && String::from_utf8_lossy(&doctor.stdout).contains("`varve rm granite`")
    );

    fails(&mut pc.varve(&["rm", "model.gguf"]), 1, "has been pulled");
    succeeds(&mut pc.varve(&["rm", "Granite"]));
    assert!(!is_pulled() && !granite.exists() && pc.model.exists());
    assert!(succeeds(pc.varve(&["doctor"]).env("CUDA_VISIBLE_DEVICES", "")).contains("GB free"));
    fails(&mut pc.varve(&["run", "flash-next-mtp", "Hi"]), 1, "is no model");
    // A name is fetched, whereas a path would be missing.
    fails(&mut pc.varve(&["run", "model.gguf", "Hi", "--mtp", "flash-next-mtp"]), 1, "HF_ENDPOINT must be");
}

#[test]
fn the_chat_keeps_pasted_lines_and_survives_any_bytes() {
    let pc = Pc::new();
    // The template shows each message by refusing it.
    let mut file = seeing().file();
    let template = "{{ raise_exception(messages[0].content | tojson) if '!' in messages[0].content }}Hi";
    file.metadata.set("tokenizer.chat_template", template);
    file.write(pc.folder.path());
    let run = |prompt: &[&str]| {
        let mut command =
            pc.varve(&[&["run", "model.gguf", "--gpu", "none", "--threads", "1"], prompt].concat());
        // The editor would otherwise use the terminal of whoever runs the tests.
        // SAFETY: `setsid` is a single system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        command.env("TERM", "xterm");
        Terminal::start(command)
    };
    run(&["silent terminal!"]).await_text(r#""silent terminal!""#);

    let mut terminal = run(&[]);
    terminal.await_text("> ");
    terminal.keyboard.write_all(b"caf\xe9 \xff\r").unwrap();
    terminal.await_text("not UTF-8");
    terminal.await_text("> ");
    terminal.keyboard.write_all(b"one!\r\t two!\rthree!\r").unwrap();
    for message in [r#""one!""#, r#""\t two!""#, r#""three!""#] {
        terminal.await_text(message);
    }
    // The template shows the first message, so these would show if they were sent.
    terminal
        .keyboard
        .write_all(b"/load it!\r/set top-p 7\r/set top_k 3\r/set\r/set system Brief!\rHi\r/set system\r")
        .unwrap();
    for answer in ["was not sent", "must be from 0 to 1", "top-k 3, top-p 0.8", r#""Brief!""#] {
        assert!(!terminal.await_text(answer).contains(r#""/load it!""#));
    }
    terminal.await_text("> ");
    // Each key that neither ends nor suspends the chat, after text and before a backspace.
    let keys = (0..128).filter(|key| ![3, 4, 26, 28].contains(key)).flat_map(|key| [b'!', key, b'\t', 127]);
    terminal.keyboard.write_all(&keys.chain(*b"\x05\x15last!\r").collect::<Vec<u8>>()).unwrap();
    terminal.await_text(r#""last!""#);
}

#[test]
fn empty_variables_are_unset_and_hosts_match_with_scheme_and_port() {
    let pc = Pc::new();
    let settings = "model = 'model.gguf'\napi-key = 'k'\nallow-host = 'http://pc.test:81/'\nallow-origin = 'https://a.test:443'";
    fs::write(pc.folder.path().join("a.toml"), settings).unwrap();
    let mut command = pc.varve(&["serve", "--config", "a.toml", "--gpu", "none", "--port", "0"]);
    command.env("VARVE_API_KEY", "");
    let mut terminal = Terminal::start(command);
    terminal.await_text("listening on http://");
    let address = terminal.await_text("\n").trim().to_owned();
    terminal.await_text("ready");
    let mut connect = pc.varve(&["connect", "openai", "--url", &address]);
    fails(connect.env("VARVE_API_KEY", ""), 1, "wants its key");
    fails(connect.args(["--api-key", ""]), 1, "cannot be empty");

    let client = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
    let request = client.get(format!("http://{address}/v1/models")).bearer_auth("k");
    assert_eq!(
        request.header("host", "pc.test:81").header("origin", "https://a.test").send().unwrap().status(),
        200
    );
}

#[test]
fn completions_know_the_verbs_and_their_flags() {
    let script = succeeds(&mut Pc::new().varve(&["completions", "bash"]));
    assert!(["doctor", "--config", "--pcie-frac"].iter().all(|word| script.contains(word)));
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn the_self_test_passes_on_a_gpu() {
    let report = succeeds(&mut Pc::new().varve(&["doctor", "--self-test"]));
    assert!(report.contains("GB/s from RAM") && report.contains("bit for bit"), "{report}");
}
