//! What the engine tells of itself, `/monitor`, `varve monitor`, and what reaches a terminal.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::{Child, Command};

use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use serde_json::{Value, json};
use tempfile::TempDir;
use varve_device::ExpertLayout;
use varve_engine::{Event, Request, Script, Tier, Work};
use varve_model::testing::Blueprint;
use varve_quant::Format;

use crate::harness::{Backend, fails, succeeds, varve};
use crate::serve::client::Server;

const KEY: &str = "Authorization: Bearer k";

on_every_backend!(watching_counts_what_the_log_counts_and_changes_no_token);

fn watching_counts_what_the_log_counts_and_changes_no_token(backend: Backend) {
    let blueprint = Blueprint { layers: 2, ..Blueprint::granitemoe() };
    let is_gpu = backend.gpu != "none";
    let engine = backend.split().engine(blueprint.model(), |options| {
        options.plan.layer_split = vec![1];
        options.plan.expert_cache = is_gpu.then_some(3);
        options.plan.window = Some(1);
    });
    let answer = |watch: &dyn Fn()| {
        let request = Request { cache: false, ..Request::new((1..=9).collect(), 6) };
        let events = engine.generate(request).unwrap().map(Result::unwrap).inspect(|_| watch());
        let mut events: Vec<_> = events.collect();
        let Some(Event::Finished(summary)) = events.pop() else { panic!("{events:?}") };
        (events, summary)
    };
    let (watched, summary) = answer(&|| drop(engine.observe()));

    let observation = engine.observe();
    let mut decode = Work::default();
    let mut prompt = Work::default();
    for interval in &observation.intervals {
        decode += &interval.decode;
        prompt += &interval.prompt;
    }
    // The first token comes with the prompt.
    assert_eq!((prompt.tokens, decode.tokens), (9, 5));
    assert_eq!(prompt.time, summary.prompt_time);
    prompt += &decode;
    assert_eq!(prompt.stats, summary.stats);
    for (stage, counters) in observation.stages.iter().zip(&decode.stats.stages) {
        assert_eq!(stage.heat.concat().iter().sum::<f32>(), counters.experts.total() as f32);
        let cached = |tiers: Vec<Tier>| tiers.iter().filter(|&&tier| tier == Tier::Vram).count();
        let cached = stage.residency.as_ref().map(|residency| cached(residency.tiers.concat()));
        // A slot may be in the middle of a background copy.
        assert!(if is_gpu { matches!(cached, Some(1..=3)) } else { cached.is_none() }, "{stage:?}");
    }
    assert_eq!((observation.stages.len(), observation.gpus.len()), (2, usize::from(is_gpu)));
    assert_eq!(answer(&|| ()).0, watched);
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn the_traffic_has_each_miss_that_crosses_pcie_and_the_wrong_prefetches() {
    let model =
        || Blueprint { layers: 3, gate_up_formats: vec![Format::Iq4Nl], ..Blueprint::granitemoe() }.model();
    let expert_bytes = ExpertLayout::of(model().program.layers[0].moe().unwrap()).bytes as u64;
    let [plain, prefetching] = [0, 16].map(|prefetch| {
        let engine = Backend::GPU.engine(model(), |options| {
            options.plan.expert_cache = Some(9);
            options.plan.pcie_frac = Some(1.0);
            options.plan.prefetch = Some(prefetch);
            options.plan.window = Some(1);
        });
        let request = Request { forced: (1..=12).collect(), ..Request::new(vec![9], 12) };
        engine.generate(request).unwrap().wait().unwrap();
        let mut decode = Work::default();
        engine.observe().intervals.iter().for_each(|interval| decode += &interval.decode);
        // A step has one row, so no expert has two uses in it.
        (decode.of_all_stages().tiers.to_vram_bytes, decode.stats.total.experts.pcie * expert_bytes)
    });
    assert!(plain.0 == plain.1 && plain.1 > 0, "{plain:?}");
    assert!(prefetching.0 > prefetching.1, "{prefetching:?}");
}

#[test]
fn accepted_drafts_count_as_tokens_of_decode() {
    let engine =
        Backend::CPU.engine(Blueprint::granitemoe().model(), |options| options.plan.window = Some(4));
    // The first step's last draft is wrong, and the second step ends the answer.
    let forced = (1..=8).collect();
    let script = Some(Script { window: 4, answer: vec![1, 2, 3, 0, 5, 6, 7, 8] });
    let request = Request { forced, script, ..Request::new(vec![9], 8) };
    let (_, summary) = engine.generate(request).unwrap().wait().unwrap();
    let mut decode = Work::default();
    engine.observe().intervals.iter().for_each(|interval| decode += &interval.decode);
    let drafts = decode.stats.total.drafts;
    assert_eq!((drafts.proposed, drafts.accepted, decode.tokens), (6, 5, 7));
    assert_eq!(drafts, summary.stats.total.drafts);
}

/// Starts a command on a pseudo-terminal, and gives the other end.
fn on_a_terminal(mut command: Command) -> (Child, File) {
    let screen = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    unlockpt(&screen).unwrap();
    let name = ptsname(&screen, Vec::new()).unwrap();
    let line = || File::options().read(true).write(true).open(OsStr::from_bytes(name.as_bytes())).unwrap();
    (command.stdin(line()).stdout(line()).spawn().unwrap(), screen.into())
}

/// All that it shows, once it has succeeded.
fn shown((mut process, mut screen): (Child, File)) -> String {
    let mut bytes = Vec::new();
    // A pseudo-terminal ends with an error.
    drop(screen.read_to_end(&mut bytes));
    assert!(process.wait().unwrap().success());
    String::from_utf8(bytes).unwrap().replace("\r\n", "\n")
}

#[test]
fn the_monitor_needs_the_key_and_holds_no_text() {
    let folder = TempDir::new().unwrap();
    let model = Blueprint::qwen4exp().file().write(folder.path());
    let arguments = ["--api-key", "k", "--model-name", "Mi\x1b]0;title\x07ne", "--idle-unload", "1"];
    let mut server = Server::start(Backend::CPU, &model, &arguments);
    for route in [
        "GET /monitor",
        "GET /web/abilities",
        "POST /web/markdown",
        "POST /web/markdown/batch",
        "POST /web/models",
        "POST /web/connect",
        "GET /codex/models",
        "GET /page/x",
    ] {
        assert_eq!(server.request(route, &[], "").status, 401, "{route}");
    }
    let page = server.get("/");
    assert!(page.status == 200 && page.head.contains("default-src 'none'") && !page.head.contains("unsafe"));

    let request = json!({"prompt": "a secret", "max_tokens": 4, "ignore_eos": true});
    let reply = server.request("POST /v1/completions", &[KEY], &request.to_string()).json();
    let report = || server.request("GET /monitor", &[KEY], "").json();
    let after = report();
    assert_eq!(
        (&after["stats"], &after["recent"][0]["generated_tokens"]),
        (&reply["stats"], &Value::from(4))
    );
    assert!(!after.to_string().contains("secret"));
    // Watching does not keep the model loaded.
    server.await_state_with("/monitor", &[KEY], |report| report["models"][0]["state"] == "unloaded");
    assert!(report()["bottleneck"]["sentence"].as_str().unwrap().contains("is unloaded"));
    server.await_log("unloaded");

    let monitor = |key: &str| {
        let mut command = varve("monitor", format!("--url=http://{}/v1", server.address).as_ref());
        command.env("VARVE_API_KEY", key);
        command
    };
    fails(&mut monitor("wrong"), 1, "--api-key");
    let frame = succeeds(&mut monitor("k"));
    assert!(
        ["varve Mine: unloaded", "is unloaded", "completions"].iter().all(|words| frame.contains(words)),
        "{frame}"
    );
    let (process, mut screen) = on_a_terminal(monitor("k"));
    // The first byte shows that the keyboard is raw.
    screen.read_exact(&mut [0]).and_then(|()| screen.write_all(b"q")).unwrap();
    assert!(shown((process, screen)).contains("\x1b[?1049l"), "the screen is given back");
}

#[test]
fn a_terminal_gets_no_control_characters_from_a_model_and_a_pipe_gets_them_all() {
    let folder = TempDir::new().unwrap();
    let mut file = Blueprint::granitemoe().file();
    file.metadata.set("general.name", "Mi\x1b[2Jne");
    let model = file.write(folder.path());
    let run = || {
        let mut command = Backend::CPU.command("run", &model);
        command.args(["Hi", "--max-tokens", "100", "--temperature", "50", "--top-k", "0", "--seed", "1"]);
        command
    };
    let inspect = || varve("inspect", &model);
    let has_controls = |text: &str| text.replace(['\n', '\t'], "").contains(char::is_control);
    for command in [&run as &dyn Fn() -> Command, &inspect] {
        assert!(has_controls(&succeeds(&mut command())));
        let text = shown(on_a_terminal(command()));
        assert!(text.len() > 20 && !has_controls(&text), "{text:?}");
    }
}
