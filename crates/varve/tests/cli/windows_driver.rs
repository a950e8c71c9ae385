//! The GPU path against the simulator's imitation of the driver under Windows.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;
use varve_model::testing::Blueprint;

use crate::harness::{Backend, Logits, fails, read_json, some_tokens, succeeds};
use crate::images::write_model;
use crate::serve::client::Server;
use crate::serve::images::data_url;

const RETRY: &str = "so the model is loaded with less";

/// A PC with a home of its own, and a model that has about 3 MiB of experts unless the test chooses another.
struct Pc {
    folder: TempDir,
    model: PathBuf,
}

/// What `varve logits` wrote.
struct Run {
    logits: Logits,
    stats: Value,
    log: String,
}

impl Pc {
    fn new() -> Self {
        Self::with(Blueprint { experts: 64, ..Blueprint::qwen4exp() })
    }

    fn with(blueprint: Blueprint) -> Self {
        let folder = TempDir::new().unwrap();
        let model = blueprint.file().write(folder.path());
        Pc { folder, model }
    }

    fn on_windows(&self, mut command: Command, arguments: &str, settings: &[(&str, u64)]) -> Command {
        command.env("VARVE_HOME", self.folder.path()).args(arguments.split_whitespace());
        // The budgets and counts of these tests are meant for the model's own allocations.
        if command.get_args().next().is_some_and(|verb| verb != "doctor") {
            command.arg("--no-self-test");
        }
        command.env("CUDA_SIM_WINDOWS", "1").env("CUDA_SIM_VRAM_MIB", "4096");
        command.envs(settings.iter().map(|(name, value)| (name, value.to_string())));
        command
    }

    fn logits_command(&self, arguments: &str, settings: &[(&str, u64)]) -> Command {
        let command = Backend::GPU.logits_command(&self.model, &some_tokens(12, 0), &self.folder);
        self.on_windows(command, &format!("--step 2 {arguments}"), settings)
    }

    fn run(&self, arguments: &str, settings: &[(&str, u64)]) -> Run {
        let Output { status, stderr, .. } = self.logits_command(arguments, settings).output().unwrap();
        let log = String::from_utf8(stderr).unwrap();
        assert!(status.success(), "{log}");
        let stats = read_json(&self.folder.path().join("stats.json"));
        Run { logits: Logits::read(&self.folder.path().join("out.npy")), stats, log }
    }

    fn plan(&self, arguments: &str, settings: &[(&str, u64)]) -> Value {
        let mut command = self.on_windows(Backend::GPU.command("plan", &self.model), arguments, settings);
        serde_json::from_str(&succeeds(command.arg("--json"))).unwrap()
    }
}

impl Run {
    fn uses(&self, route: &str) -> u64 {
        self.stats["experts"][route].as_u64().unwrap()
    }
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn pinning_stays_within_any_budget_and_changes_no_bit_in_the_simulator() {
    let pc = Pc::new();
    let options = "--expert-cache 12 --pcie-frac 1 --prefetch 0";
    let all = pc.run(options, &[]);
    assert!(all.uses("cpu") == 0 && !all.log.contains("can be pinned"), "{}", all.log);

    // Half of the shared budget may be pinned, and the buffers count as 256 MiB.
    let some = pc.run(options, &[("CUDA_SIM_SHARED_KIB", (2 * 257) << 10)]);
    assert!(some.uses("cpu") > 0 && some.uses("pcie") > 0, "{}", some.stats);
    let none = pc.run(options, &[("CUDA_SIM_SHARED_KIB", 64 << 10)]);
    assert_eq!(none.uses("pcie"), 0);
    for run in [some, none] {
        run.logits.assert_equal(&all.logits, "a pin budget");
        assert!(run.log.contains("can be pinned") && !run.log.contains(RETRY), "{}", run.log);
    }
    fails(
        &mut pc.logits_command("--kv-resident 32 --max-context 1024 --pin-limit-mib 0", &[]),
        1,
        "pinned RAM is",
    );

    // This driver refuses far below the budget that it states.
    let refused = pc.run(options, &[("CUDA_SIM_REGISTRATIONS", 1)]);
    refused.logits.assert_equal(&all.logits, "a refused pin");
    assert_eq!(refused.log.matches(RETRY).count(), 1, "{}", refused.log);
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn vram_follows_the_budget_and_a_refusal_shrinks_the_cache_in_the_simulator() {
    let pc = Pc::new();
    let gpu = &pc.plan("", &[])["hardware"]["cards"][0];
    assert_eq!((&gpu["free_bytes"], &gpu["drives_display"]), (&(3584u64 << 20).into(), &true.into()));

    let options = "--max-context 64 --prefill 8";
    let whole = pc.run(options, &[]);
    assert!(whole.uses("cpu") + whole.uses("pcie") == 0 && !whole.log.contains(RETRY));
    let refusals = |kib| pc.logits_command(options, &[("CUDA_SIM_COMMIT_KIB", kib)]);
    fails(&mut refusals(64), 1, "out of memory");
    let smaller = pc.run(options, &[("CUDA_SIM_COMMIT_KIB", 3800)]);
    assert!(smaller.log.contains(RETRY) && smaller.uses("cpu") + smaller.uses("pcie") > 0, "{}", smaller.log);
    smaller.logits.assert_equal(&whole.logits, "a smaller cache");
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn attention_is_cut_into_short_launches_and_changes_no_bit_in_the_simulator() {
    let clocks = [1_000_000, 1].map(|khz| [("CUDA_SIM_CLOCK_KHZ", khz)]);
    let pc = Pc::with(Blueprint { layers: 1, ..Blueprint::granitemoe() });
    let [whole, cut] = clocks.map(|clock| {
        let command = Backend::GPU.logits_command(&pc.model, &some_tokens(200, 0), &pc.folder);
        succeeds(&mut pc.on_windows(command, "--prefill 256", &clock));
        Logits::read(&pc.folder.path().join("out.npy"))
    });
    cut.assert_equal(&whole, "short launches");

    let (_folder, model) = write_model();
    let image = json!([{"type": "image_url", "image_url": {"url": data_url("deep.png")}}]);
    let request = json!({"messages": [{"role": "user", "content": image}], "max_tokens": 1, "temperature": 0, "logprobs": true});
    let [whole, cut] = clocks.map(|clock| {
        let options = "--vision --image-min-tokens 6 --max-context 64 --batch 1 --spec 1";
        let mut server = Server::spawn(pc.on_windows(Backend::GPU.command("serve", &model), options, &clock));
        server.await_log("ready");
        server.post("/v1/chat/completions", &request).json()["choices"][0]["logprobs"]["content"].take()
    });
    assert!(whole.is_array() && cut == whole, "{cut} against {whole}");
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn the_monitor_and_the_doctor_notice_a_spill_in_the_simulator() {
    let pc = Pc::with(Blueprint { layers: 1, ..Blueprint::granitemoe() });
    let game = pc.folder.path().join("game");
    let mut serve =
        pc.on_windows(Backend::GPU.command("serve", &pc.model), "--max-context 64 --batch 1", &[]);
    serve.env("CUDA_SIM_GAME_FILE", &game);
    let mut server = Server::spawn(serve);
    server.await_log("ready");
    let doctor = || {
        let arguments = format!("doctor --url {}", server.address);
        succeeds(&mut pc.on_windows(Command::new(env!("CARGO_BIN_EXE_varve")), &arguments, &[]))
    };
    let report = doctor();
    for fact in
        ["3.5 of 4.0 GiB free, drives a display", "12.0 GiB, by the system's budget", "nothing has spilled"]
    {
        assert!(report.contains(fact), "{report}");
    }
    fs::write(&game, "").unwrap();
    server.await_state("/monitor", |report| report["bottleneck"]["kind"] == "spill");
    assert!(doctor().contains("have spilled to shared memory"));
}

#[test]
#[ignore = "needs tools/cuda-sim/run"]
fn an_idle_server_comes_back_after_each_reset_of_the_driver_in_the_simulator() {
    let pc = Pc::with(Blueprint { layers: 1, ..Blueprint::granitemoe() });
    let [reset, absent] = ["reset", "absent"].map(|name| pc.folder.path().join(name));
    let start = |options: &str| {
        let options = format!("--max-context 64 --batch 1 {options}");
        let mut serve = pc.on_windows(Backend::GPU.command("serve", &pc.model), &options, &[]);
        serve.env("CUDA_SIM_RESET_FILE", &reset).env("CUDA_SIM_ABSENT_FILE", &absent);
        let mut server = Server::spawn(serve);
        server.await_log("ready");
        server
    };
    let mut server = start("");
    let request = json!({"prompt": "Hi", "max_tokens": 3, "temperature": 0});
    let ask = |server: &Server| server.post("/v1/completions", &request).json()["choices"][0]["text"].clone();
    let expected = ask(&server);
    for is_slow in [false, true] {
        if is_slow {
            fs::write(&absent, "").unwrap();
        }
        fs::write(&reset, "").unwrap();
        assert!(server.await_log("starts again").contains("LAUNCH_FAILED"));
        server.await_restart();
        assert!(expected.is_string() && ask(&server) == expected && !absent.exists());
    }
    server.terminate();
    assert_eq!(server.finish().0, Some(0));

    // With no model loaded nobody looks at the GPU, so it costs the next request.
    let mut server = start("--idle-unload 1");
    server.await_log("unloaded");
    fs::write(&reset, "").unwrap();
    assert!(ask(&server).is_null());
    server.await_restart();
    assert_eq!(ask(&server), expected);
}
