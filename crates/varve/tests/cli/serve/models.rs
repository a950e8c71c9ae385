//! Several models behind one port, and the verbs that control them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use serde_json::{Value, json};
use tempfile::TempDir;
use varve_model::testing::Blueprint;

use super::client::Server;
use super::{CHAT, TEXT, chat, endless};
use crate::harness::{Backend, fails, some_tokens, succeeds, varve};

on_every_backend!(
    two_models_answer_alternating_clients_as_each_does_alone,
    a_conversation_survives_a_swap_but_not_an_unload
);

const NAMES: [&str; 2] = ["silt", "clay"];

/// `silt.gguf` and `clay.gguf`, which have different architectures.
struct Models {
    folder: TempDir,
    paths: [PathBuf; 2],
}

impl Models {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let write = |name: &str, blueprint: Blueprint| {
            let path = folder.path().join(format!("{name}.gguf"));
            let written = Blueprint { context_length: 1 << 16, ..blueprint }.file().write(folder.path());
            fs::rename(written, &path).unwrap();
            path
        };
        let paths = [write(NAMES[0], Blueprint::qwen4exp()), write(NAMES[1], Blueprint::granitemoe())];
        Models { folder, paths }
    }

    /// Offers both. The `arguments` may start with further models.
    fn serve(&self, backend: Backend, arguments: &[&str]) -> Server {
        Server::start(backend, &self.paths[0], &[&[self.paths[1].to_str().unwrap()], arguments].concat())
    }
}

/// The whole reply to the prompt with this seed.
fn complete(server: &Server, model: &str, seed: u32, prompt_tokens: usize) -> Value {
    let prompt = some_tokens(prompt_tokens, seed);
    let request = json!({
        "model": model, "prompt": prompt, "max_tokens": 3, "temperature": 0, "ignore_eos": true, "logprobs": 5,
    });
    let reply = server.post(TEXT, &request).json();
    assert!(reply["choices"][0]["logprobs"]["token_logprobs"][2].is_number(), "{reply}");
    reply
}

fn cached_tokens(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

/// Each model's state, in their order.
fn states(server: &Server) -> Vec<String> {
    let models = server.get("/v1/models").json()["data"].take();
    models.as_array().unwrap().iter().map(|model| model["status"]["value"].as_str().unwrap().into()).collect()
}

fn metric(server: &Server, name: &str) -> f64 {
    let text = server.get("/metrics").text();
    let value = text.lines().find_map(|line| line.strip_prefix(&format!("varve_{name} ")));
    value.unwrap_or_else(|| panic!("there is no {name} in {text}")).parse().unwrap()
}

/// `varve VERB` for this server.
fn client(verb: &str, server: &Server) -> Command {
    let mut command = varve(verb, Path::new("--url"));
    command.arg(&server.address).env_remove("VARVE_API_KEY");
    command
}

fn two_models_answer_alternating_clients_as_each_does_alone(backend: Backend) {
    const CLIENTS: u32 = 8;
    let models = Models::new();
    let options = ["--max-context", "128", "--batch", "4"];
    let alone = models.paths.each_ref().map(|path| {
        let server = Server::start(backend, path, &options);
        (0..CLIENTS).map(|seed| complete(&server, "", seed, 5)["choices"].take()).collect::<Vec<_>>()
    });
    assert_ne!(alone[0], alone[1]);
    for (room, loaded) in [("2", 2), ("1", 1)] {
        let server = models.serve(backend, &[&options[..], &["--models-max", room]].concat());
        let alternate = |client: u32| {
            for model in [client as usize % 2, 1 - client as usize % 2] {
                let reply = complete(&server, NAMES[model], client, 5);
                assert_eq!(reply["model"], NAMES[model]);
                assert_eq!(reply["choices"], alone[model][client as usize], "with room for {room}");
            }
        };
        thread::scope(|scope| (0..CLIENTS).for_each(|client| _ = scope.spawn(move || alternate(client))));
        assert_eq!(states(&server).iter().filter(|state| *state == "loaded").count(), loaded);
        assert_eq!(metric(&server, "loads_total") > 2.0, loaded == 1);
    }
}

fn a_conversation_survives_a_swap_but_not_an_unload(backend: Backend) {
    let models = Models::new();
    let server = models.serve(backend, &["--models-max", "1", "--max-context", "128", "--batch", "1"]);
    for name in NAMES {
        complete(&server, name, 1, 70);
    }
    let warm = NAMES.map(|name| complete(&server, name, 1, 75));
    assert_eq!(warm.each_ref().map(cached_tokens), [70, 70]);

    assert_eq!(server.post("/unload", &json!({})).status, 200);
    for (name, warm) in NAMES.iter().zip(warm) {
        let cold = complete(&server, name, 1, 75);
        assert_eq!((cached_tokens(&cold), &cold["choices"]), (0, &warm["choices"]));
    }
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn the_vram_limit_holds_for_all_models_together() {
    let models = Models::new();
    let serve = |limit: u64| {
        let limit = limit.to_string();
        let server =
            models.serve(Backend::GPU, &["--max-context", "128", "--batch", "1", "--vram-limit-mib", &limit]);
        assert_eq!(server.post("/models/load", &json!({"model": "clay"})).status, 200);
        server
    };
    let roomy = serve(1 << 20);
    assert_eq!(states(&roomy), ["loaded", "loaded"]);
    let report = roomy.get("/monitor").json();
    let parts = report["memory"][0]["parts"].as_array().unwrap().iter();
    let held: u64 = parts.map(|part| part["bytes"].as_u64().unwrap()).sum();
    let smaller =
        [0, 1].map(|model| report["models"][model]["vram_bytes"].as_u64().unwrap()).into_iter().min();
    drop(roomy);
    assert_eq!(states(&serve((held - smaller.unwrap() / 2) >> 20)), ["unloaded", "loaded"]);
}

#[test]
fn a_model_makes_room_if_the_ram_is_short() {
    const FEW_TOKENS: u64 = 1 << 18;
    let models = Models::new();
    let folder = models.folder.path();
    let serve = |kv_tokens: u64| {
        let settings = format!(
            "max-context = 128\n[models.large]\nmodel = 'clay.gguf'\nkv-tokens = {kv_tokens}\n[models.'clay.gguf']"
        );
        fs::write(folder.join("settings.toml"), settings).unwrap();
        let config = format!("--config={}/settings.toml", folder.display());
        let server = Server::start(Backend::CPU, config.as_ref(), &[]);
        complete(&server, "clay", 1, 5);
        server
    };
    let roomy = serve(FEW_TOKENS);
    assert_eq!(states(&roomy), ["loaded", "loaded"]);
    let token_bytes = roomy.get("/monitor").json()["models"][0]["ram_bytes"].as_u64().unwrap() / FEW_TOKENS;
    // KV pages count as taken from the start, but get their memory only when they are written.
    let all_ram = varve_os::available_ram_bytes().unwrap() / token_bytes;
    assert_eq!(states(&serve(all_ram + all_ram / 4)), ["unloaded", "loaded"]);
}

/// The third model, `sand`, is a copy of the second.
fn serve_three_with_room_for_two(models: &Models) -> Server {
    let third = models.folder.path().join("sand.gguf");
    fs::copy(&models.paths[1], &third).unwrap();
    models.serve(Backend::CPU, &[third.to_str().unwrap(), "--models-max", "2"])
}

#[test]
fn the_least_recently_used_idle_model_makes_room() {
    let models = Models::new();
    let server = serve_three_with_room_for_two(&models);
    for name in ["clay", "silt", "sand"] {
        complete(&server, name, 1, 5);
    }
    assert_eq!(states(&server), ["loaded", "unloaded", "loaded"]);

    // A model with a running request stays, however long ago that began.
    let _running = server.post(TEXT, &endless(true));
    server.await_state("/monitor", |report| report["models"][0]["running"] == 1);
    for name in ["sand", "clay"] {
        complete(&server, name, 1, 5);
    }
    assert_eq!(states(&server), ["loaded", "loaded", "unloaded"]);
}

#[test]
fn the_last_two_models_that_counted_tokens_stay_open_until_an_unload() {
    let models = Models::new();
    let path = |name: &str| models.folder.path().join(format!("{name}.gguf")).to_str().unwrap().to_owned();
    let others = ["clay", "sand", "loam"];
    for name in &others[1..] {
        fs::copy(&models.paths[1], path(name)).unwrap();
    }
    let server = models.serve(Backend::CPU, &[&path("sand"), &path("loam")]);
    let open = || {
        let mapped = fs::read_to_string(format!("/proc/{}/maps", server.pid())).unwrap();
        others.map(|name| mapped.contains(&path(name)))
    };
    server.await_state("/v1/models", |_| open() == [false; 3]);
    for name in ["clay", "sand", "clay", "loam"] {
        assert_eq!(server.post("/tokenize", &json!({"model": name, "content": "Hi"})).status, 200);
    }
    server.await_state("/v1/models", |_| !open()[1]);
    assert_eq!(open(), [true, false, true]);
    assert_eq!(states(&server), ["loaded", "unloaded", "unloaded", "unloaded"]);
    assert_eq!(server.post("/models/unload", &json!({"model": "clay"})).status, 200);
    assert_eq!(open(), [false, false, true]);
    assert_eq!(server.get("/props?model=clay").status, 200);
    server.await_state("/v1/models", |_| open() == [false, false, true]);
}

#[test]
fn a_swap_takes_the_place_of_whichever_busy_model_ends_first() {
    let models = Models::new();
    let server = serve_three_with_room_for_two(&models);
    let [_older, newer] = [0, 1].map(|model| {
        let mut request = endless(true);
        request["model"] = NAMES[model].into();
        let running = server.post(TEXT, &request);
        server.await_state("/monitor", |report| report["models"][model]["running"] == 1);
        running
    });
    let wanted = server.post(TEXT, &json!({"model": "sand", "prompt": "a", "max_tokens": 1, "stream": true}));
    server.await_state("/monitor", |report| report["models"][2]["waiting"] == 1);
    drop(newer);
    server.await_state("/monitor", |report| report["models"][2]["waiting"] == 0);
    assert!(wanted.text().ends_with("[DONE]\n\n"));
    assert_eq!(states(&server), ["loaded", "unloaded", "loaded"]);
    assert_eq!(server.get("/monitor").json()["models"][0]["running"], 1);
}

#[test]
fn a_swap_cuts_no_request_and_later_ones_do_not_overtake_it() {
    let models = Models::new();
    let server = models.serve(Backend::CPU, &["--models-max", "1", "--batch", "2"]);
    let waiting = |model: usize, count: u64| {
        server.await_state("/monitor", |report| report["models"][model]["waiting"] == count);
    };
    let short = |model: &str| json!({"model": model, "prompt": "a", "max_tokens": 1, "stream": true});
    let running = server.post(TEXT, &endless(true));
    server.await_state("/monitor", |report| report["models"][0]["running"] == 1);

    // When the request that wants the swap leaves, those that it has held back go on.
    let abandoned = server.post(TEXT, &short("clay"));
    waiting(1, 1);
    drop(abandoned);
    assert!(server.post(TEXT, &short("silt")).text().ends_with("[DONE]\n\n"));

    let other = server.post(TEXT, &short("clay"));
    waiting(1, 1);
    // Once the swap is planned, a request for the loaded model waits although a slot is free.
    let later = loop {
        let finished = metric(&server, "request_seconds_count");
        let later = server.post(TEXT, &short("silt"));
        let is_waiting = |report: &Value| report["models"][0]["waiting"] == 1;
        server.await_state("/monitor", |it| {
            is_waiting(it) || metric(&server, "request_seconds_count") > finished
        });
        thread::sleep(std::time::Duration::from_millis(100));
        if is_waiting(&server.get("/monitor").json()) {
            break later;
        }
    };
    assert_eq!(server.get("/monitor").json()["models"][0]["running"], 1);
    drop(running);
    assert!([other, later].map(|reply| reply.text().ends_with("[DONE]\n\n")) == [true; 2]);
    let recent = server.get("/monitor").json()["recent"].take();
    assert_eq!(
        [&recent[0]["model"], &recent[1]["model"], &recent[2]["finish"]],
        ["silt", "clay", "abandoned"]
    );
}

/// The server's threads, descriptors and resident MiB. The simulator's VRAM is a part of the last.
fn resources(server: &Server) -> [usize; 3] {
    let process = PathBuf::from(format!("/proc/{}", server.pid()));
    let count = |folder: &str| fs::read_dir(process.join(folder)).unwrap().count();
    let status = fs::read_to_string(process.join("status")).unwrap();
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    [count("task"), count("fd"), resident.trim_end_matches("kB").trim().parse::<usize>().unwrap() >> 10]
}

/// The allocator keeps a heap for each of many threads, and the first `warm_up` swaps bring those to their size.
fn swaps_leave_the_resources_level(backend: Backend, warm_up: usize) {
    let swaps = warm_up + 100;
    let models = Models::new();
    let conversations = models.folder.path().join("conversations");
    let options = ["--models-max", "1", "--max-context", "64", "--batch", "1", "--conversation-dir"];
    let server = models.serve(backend, &[&options[..], &[conversations.to_str().unwrap()]].concat());
    // The least of several readings leaves out the connections and the threads that are just ending.
    let least_over = |swaps: usize| {
        let readings = (0..swaps).map(|swap| {
            complete(&server, NAMES[1 - swap % 2], 1, 2);
            resources(&server)
        });
        readings.reduce(|least, reading| std::array::from_fn(|kind| least[kind].min(reading[kind]))).unwrap()
    };
    least_over(warm_up);
    let before = least_over(6);
    least_over(88);
    let after = least_over(6);
    assert_eq!(metric(&server, "loads_total"), 1.0 + swaps as f64);
    // Tokio starts up to 8 blocking threads as it needs them, and the last connection may still be open.
    let is_level = after[0] < before[0] + 8 && after[1] <= before[1] + 1 && after[2] <= before[2] + 4;
    assert!(is_level, "threads, descriptors and MiB went from {before:?} to {after:?}");
}

#[test]
fn a_hundred_swaps_leave_the_resources_level() {
    swaps_leave_the_resources_level(Backend::CPU, 4);
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn a_hundred_swaps_on_a_gpu_leave_the_resources_level() {
    swaps_leave_the_resources_level(Backend::GPU, 30);
}

#[test]
fn a_model_that_fails_to_load_does_not_disturb_the_other() {
    let models = Models::new();
    let folder = models.folder.path();
    fs::write(folder.join("cut.gguf"), &fs::read(&models.paths[1]).unwrap()[..5000]).unwrap();
    let settings =
        "models-max = 1\nmodel = ['cut.gguf', 'silt.gguf']\n[models.'clay.gguf']\nlayer-split = 99";
    fs::write(folder.join("settings.toml"), settings).unwrap();
    let server =
        Server::start(Backend::CPU, format!("--config={}/settings.toml", folder.display()).as_ref(), &[]);
    let before = complete(&server, "silt", 1, 70);
    for (name, cause) in [("cut", "cut.gguf"), ("clay", "--layer-split")] {
        let refusal = server.post(TEXT, &json!({"model": name, "prompt": "a"}));
        assert_eq!(refusal.status, 503);
        let message = refusal.text();
        assert!(message.contains(&format!("cannot load {name}")) && message.contains(cause), "{message}");
    }
    assert_eq!(states(&server), ["unloaded", "loaded", "unloaded"]);
    assert_eq!(server.get("/health").status, 200);
    assert_eq!(complete(&server, "silt", 1, 70)["choices"], before["choices"]);
    assert_eq!(metric(&server, "loads_total"), 1.0);

    // The file is read again for the next request.
    fs::copy(&models.paths[1], folder.join("cut.gguf")).unwrap();
    assert_eq!(complete(&server, "cut", 1, 5)["model"], "cut");

    let mut hopeless = Backend::CPU.command("serve", &folder.join("absent.gguf"));
    fails(
        hopeless.arg(folder.join("lost.gguf")).args(["--port", "0"]),
        1,
        "none of the models can be loaded",
    );
}

#[test]
fn an_overwritten_model_unloads_no_other_and_is_opened_anew() {
    let models = Models::new();
    let server = models.serve(Backend::CPU, &["--models-max", "1"]);
    complete(&server, "clay", 1, 5);
    let of_silt = complete(&server, "silt", 1, 5);
    fs::copy(&models.paths[0], &models.paths[1]).unwrap();
    let refusal = server.post(TEXT, &json!({"model": "clay", "prompt": "a"}));
    assert!(refusal.status == 503 && refusal.text().contains("overwritten"));
    assert_eq!(states(&server), ["loaded", "unloaded"]);
    assert_eq!(complete(&server, "clay", 1, 5)["choices"], of_silt["choices"]);
}

#[test]
fn a_reply_names_the_model_that_wrote_it() {
    let models = Models::new();
    let writer = |server: &Server, route: &str, name: Value| {
        let mut request = chat(&["Hi"]);
        request["model"] = name;
        request["input"] = "Hi".into();
        server.post(route, &request).json()["model"].take()
    };
    // An empty name, as from a script's unset variable, counts as none.
    let several = models.serve(Backend::CPU, &["--max-context", "512", "--model-name", ""]);
    let listed = several.get("/v1/models").json();
    for (index, name) in NAMES.iter().enumerate() {
        assert_eq!(
            [&listed["data"][index]["id"], &listed["data"][index]["context_length"]],
            [&json!(name), &json!(512)]
        );
    }
    for route in [CHAT, "/v1/messages", "/v1/responses"] {
        assert_eq!(writer(&several, route, "claude-haiku-4-5".into()), "silt");
        assert_eq!(writer(&several, route, "clay".into()), "clay");
    }
    for (name, expected) in
        [(Value::Null, "silt"), ("CLAY:latest".into(), "clay"), (json!(models.paths[1]), "clay")]
    {
        assert_eq!(writer(&several, CHAT, name), expected);
    }
    assert_eq!(several.get("/props?model=clay").json()["model_alias"], "clay");
    assert_eq!(several.get("/v1/models/clay").json()["id"], "clay");
    let refusal = several.post(TEXT, &json!({"model": "qwen3.6", "prompt": "a"}));
    assert_eq!([refusal.status, several.get("/v1/models/qwen3.6").status], [404, 404]);
    assert!(refusal.text().contains("run `varve pull qwen3.6`"));

    assert_eq!(metric(&several, "requests_total{finish=\"length\"}"), 9.0);
    assert_eq!(metric(&several, "model_requests_total{model=\"clay\",finish=\"length\"}"), 5.0);
    assert_eq!(metric(&several, "model_request_seconds_bucket{le=\"600\",model=\"silt\"}"), 4.0);
    let slots = NAMES.map(|name| metric(&several, &format!("model_slots{{model=\"{name}\"}}")));
    assert_eq!([metric(&several, "slots"), metric(&several, "loaded")], [slots[0] + slots[1], 1.0]);

    let one = Server::start(Backend::CPU, &models.paths[1], &["--model-name", "a\"1.0"]);
    assert_eq!(writer(&one, CHAT, "qwen3.6".into()), "a\"1.0");
    assert_eq!(metric(&one, "model_loaded{model=\"a\\\"1.0\"}"), 1.0);
}

#[test]
fn ps_unload_and_stop_control_the_server() {
    let models = Models::new();
    let mut server = models.serve(Backend::CPU, &["--max-context", "60000"]);
    let ps = |server: &Server| {
        let table = succeeds(&mut client("ps", server));
        let start = |line: &str| line.split_whitespace().take(3).collect::<Vec<_>>().join(" ");
        table.lines().map(start).collect::<Vec<_>>()
    };
    for route in ["/models/load", "/load", "/v1/load"] {
        assert_eq!(server.post(route, &json!({"model": "clay"})).json()["success"], true);
    }
    assert_eq!(ps(&server), ["NAME STATE CONTEXT", "silt loaded 60000", "clay loaded 60000"]);
    fails(client("unload", &server).arg("slit"), 1, "does not offer \"slit\", but silt, clay");
    assert_eq!(server.post("/models/unload", &json!({"name": "clay"})).status, 400);
    succeeds(client("unload", &server).arg("clay"));
    assert_eq!(ps(&server)[1..], ["silt loaded 60000", "clay unloaded 60000"]);

    // Strata's route refuses while a request runs, and `varve unload` waits for it.
    let running = server.post(TEXT, &endless(true));
    server.await_state("/monitor", |report| report["models"][0]["running"] == 1);
    assert_eq!(server.request("POST /v1/unload", &[], "").status, 409);
    let mut unload = client("unload", &server).spawn().unwrap();
    assert_eq!(states(&server), ["loaded", "unloaded"]);
    drop(running);
    assert!(unload.wait().unwrap().success());
    assert!(server.await_log("finish=").contains("finish=abandoned"));
    let mapped = fs::read_to_string(format!("/proc/{}/maps", server.pid())).unwrap();
    assert!(!mapped.contains(".gguf") && states(&server) == ["unloaded", "unloaded"], "{mapped}");
    assert_eq!(complete(&server, "clay", 1, 5)["model"], "clay");

    let elsewhere = TempDir::new().unwrap();
    fails(client("stop", &server).env("VARVE_HOME", elsewhere.path()), 1, "has no token for the server");
    succeeds(&mut client("stop", &server));
    fails(&mut client("ps", &server), 1, "no server answers");
    assert_eq!(server.finish().0, Some(0));
}

#[test]
fn stopping_needs_the_token_and_no_foreign_page_has_control() {
    let models = Models::new();
    let home = models.folder.path();
    let mut command = Backend::CPU.command("serve", &models.paths[0]);
    command.env("VARVE_HOME", home).args(["--allow-origin", "*", "--api-key", "k"]);
    let mut server = Server::spawn(command);
    server.await_log("ready");
    let file = home.join(format!("servers/{}.token", server.address.replace(':', "-")));
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let token = format!("X-Varve-Stop-Token: {}", fs::read_to_string(&file).unwrap());
    let key = "X-Api-Key: k";
    let status = |route: &str, headers: &[&str]| server.request(&format!("POST {route}"), headers, "").status;

    for route in ["/stop", "/load", "/v1/load", "/models/load", "/unload", "/v1/unload", "/models/unload"] {
        assert_eq!(status(route, &[key, &token, "Origin: https://app.test"]), 403, "{route}");
        assert_eq!(status(route, &[]), if route == "/stop" { 403 } else { 401 }, "{route}");
    }
    assert_eq!(status("/stop", &[key, "X-Varve-Stop-Token: 0"]), 403);
    assert_eq!(server.get("/health").json()["loaded"], true);
    assert_eq!(status("/stop", &[&token]), 200);
    assert_eq!(server.finish().0, Some(0));
    assert!(!file.exists());
}
