//! What users bring from other programs: their flags, their names for models, and the models in their folders. Also
//! where the saved settings apply.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use varve_hub::testing::{Files, answer_as_hub, serve};
use varve_model::testing::Blueprint;

use super::Pc;
use super::downloads::with_hub;
use crate::harness::{fails, succeeds};
use crate::images::seeing;
use crate::serve::client::Server;

const ON_CPU: [&str; 4] = ["--gpu", "none", "--threads", "1"];

fn put(path: PathBuf, contents: impl AsRef<[u8]>) -> PathBuf {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, contents).unwrap();
    path
}

/// What `varve run` writes to its standard output and error for one token.
fn run(mut command: Command) -> (String, String) {
    let output = command.args(ON_CPU).args(["--max-tokens", "1"]).output().unwrap();
    let [answer, log] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{log}");
    (answer, log)
}

fn offered(server: &Server) -> Vec<Value> {
    let models = server.get("/v1/models").json()["data"].take();
    models.as_array().unwrap().iter().map(|model| json!([model["id"], model["context_length"]])).collect()
}

#[test]
fn llama_servers_flags_get_advice_all_at_once() {
    let pc = Pc::new();
    let typed = ["-hf", "o/r", "-c", "8192", "--jinja"];
    for advice in ["as in `varve serve o/r`", "-c: write --max-context 8192", "--jinja: not needed"] {
        fails(&mut pc.varve(&[&["serve"], &typed[..]].concat()), 2, advice);
        fails(&mut pc.varve(&typed), 2, advice);
    }
}

#[test]
fn a_repositorys_own_vision_encoder_and_draft_head_are_fetched() {
    let mut head = Blueprint { draft_head: true, ..seeing() }.file();
    let block =
        head.tensors.iter().find_map(|(info, _)| info.name.split_once("nextn.")).unwrap().0.to_owned();
    head.tensors.retain(|(info, _)| info.name.starts_with(&block));
    let files = Files::from([
        ("m-Q8_0.gguf".into(), seeing().file().to_bytes()),
        ("mmproj-F16.gguf".into(), seeing().vision_encoder_file().to_bytes()),
        ("mmproj-F32.gguf".into(), b"not the usual one".to_vec()),
        ("MTP/mtp-m.gguf".into(), head.to_bytes()),
    ]);
    let pc = Pc::new();
    let hub = serve(move |request| answer_as_hub(request, "abc", &files));
    let model = "https://huggingface.co/o/r/blob/main/m-Q8_0.gguf";
    let (_, log) = run(with_hub(&pc, &hub, &["run", model, "Hi", "--vision", "--mtp", "hf.co/o/r"]));
    assert!(log.contains("pulling o/r:mtp") && log.contains("mmproj-F16.gguf"), "{log}");
    let paths = succeeds(&mut with_hub(&pc, &hub, &["pull", "hf.co/o/r:Q8_0", "--mtp", "--mmproj"]));
    let names: Vec<_> = paths.lines().map(|path| Path::new(path).file_name().unwrap()).collect();
    assert_eq!(names, ["mtp-m.gguf", "mmproj-F16.gguf", "m-Q8_0.gguf"]);

    // A bare `varve` offers what has been pulled, but for those two.
    put(pc.settings(), "model = '../model.gguf'\nmax-context = 512\n[models.'o/r:Q8_0']\nmax-context = 256");
    let mut server = pc.serve(&[]);
    server.await_log("ready");
    assert_eq!(
        offered(&server),
        [json!(["model", 512]), json!(["o/r:Q8_0", 256]), json!(["o/r:m-Q8_0", 512])]
    );
}

#[test]
fn models_in_other_programs_folders_are_listed_and_run_from_there() {
    let pc = Pc::new();
    let home = pc.folder.path();
    let model = fs::read(&pc.model).unwrap();
    let encoder = seeing().vision_encoder_file().to_bytes();
    let mut unheard = Blueprint::granitemoe().file();
    unheard.metadata.set("general.architecture", "unheard");

    let repository = home.join(".cache/huggingface/hub/models--hf--a");
    put(repository.join("refs/main"), "new");
    put(repository.join("snapshots/aged/a-Q4_0.gguf"), "an older commit's");
    put(repository.join("snapshots/new/mmproj-F16.gguf"), &encoder);
    symlink(put(repository.join("blobs/1"), &model), repository.join("snapshots/new/a-Q4_0.gguf")).unwrap();
    put(home.join(".cache/llama.cpp/ll_b_b-Q5_0.gguf"), &model);
    let studio = home.join(".lmstudio/models/lm/c");
    for (name, bytes) in [("c.Q8_0", &model[..]), ("c.Q4_0", &model[..999]), ("c.Q2_K", &unheard.to_bytes())]
    {
        put(studio.join(format!("{name}.gguf")), bytes);
    }
    let layer = |kind: &str, digit: &str, bytes: &[u8]| {
        put(home.join(format!("ollama/blobs/sha256-{}", digit.repeat(64))), bytes);
        json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{}", digit.repeat(64))})
    };
    let manifest =
        json!({"layers": [layer("projector", "2", &encoder), layer("model", "1", &model)]}).to_string();
    for name in ["registry.ollama.ai/library/d/latest", "hf.co/ol/e/Q6_K"] {
        put(home.join("ollama/manifests").join(name), &manifest);
    }
    // Neither a pipe nor a huge file is read as a manifest.
    let others = home.join("ollama/manifests/registry.ollama.ai/library/d");
    succeeds(Command::new("mkfifo").arg(others.join("pipe")));
    put(others.join("padded"), manifest + &" ".repeat(1 << 20));
    let snapshot = || {
        succeeds(Command::new("ls").current_dir(home).args([
            "-lR",
            "--full-time",
            ".cache",
            ".lmstudio",
            "ollama",
        ]))
    };
    let before = snapshot();

    let table = succeeds(&mut pc.varve(&["list"]));
    let found = table.lines().filter(|line| line.contains("  found  "));
    let found: Vec<_> =
        found.map(|line| (line.split(' ').next().unwrap(), line.rsplit(" of ").next().unwrap())).collect();
    let expected = [
        ("hf/a:Q4_0", "Hugging Face"),
        ("ll_b_b-Q5_0", "llama.cpp"),
        ("lm/c:Q8_0", "LM Studio"),
        ("hf.co/ol/e:Q6_K", "Ollama"),
        ("d:latest", "Ollama"),
    ];
    assert_eq!(found, expected, "{table}");
    // This PC has no hub.
    let other_spellings = [
        ("hf.co/hf/a", "Hugging Face"),
        ("ll/b:q5_0", "llama.cpp"),
        ("ol/e:Q6_K", "Ollama"),
        ("d", "Ollama"),
    ];
    for (name, program) in expected.into_iter().chain(other_spellings) {
        assert!(
            run(pc.varve(&["run", name, "Hi"])).1.contains(&format!("from the folder of {program}")),
            "{name}"
        );
    }
    for name in ["hf/a", "d"] {
        assert!(run(pc.varve(&["run", name, "Hi", "--vision"])).1.contains("images are read by"), "{name}");
    }
    assert_eq!(snapshot(), before);
    assert!(!home.join("home/models").exists());
}

#[test]
fn saved_settings_apply_without_a_model_and_the_start_says_when_they_do_not() {
    let pc = Pc::new();
    fails(&mut pc.varve(&["serve"]), 2, "<MODEL>");
    put(pc.settings(), "model = '../model.gguf'\nmax-context = 512\ntemperature = 0\nqueue = 3");
    let question = put(pc.folder.path().join("question"), "Hi");
    let mut command = pc.varve(&["run"]);
    command.stdin(fs::File::open(question).unwrap());
    let (answer, log) = run(command);
    assert!(log.contains("settings from") && log.contains("only for the server: queue"), "{log}");
    let (greedy, log) = run(pc.varve(&["run", "model.gguf", "Hi", "--temperature", "0"]));
    assert!(answer == greedy && log.contains("config.toml do not apply, since a model is named"), "{log}");
    assert_eq!(super::context_of(pc.serve(&["serve"])), 512);
    assert_eq!(super::context_of(pc.serve(&["serve", "model.gguf"])), 1024);
}

#[test]
fn sampling_defaults_are_each_models_own_and_a_request_overrides_them() {
    let pc = Pc::new();
    let settings = "top-k = 1\n[models.greedy]\nmodel = 'model.gguf'\n\
                    [models.wild]\nmodel = 'model.gguf'\ntop-k = 0\ntemperature = 50";
    put(pc.folder.path().join("two.toml"), settings);
    let mut server = pc.serve(&["serve", "--config", "two.toml", "--top-p", "1"]);
    server.await_log("ready");
    let answer = |mut request: Value| {
        for (key, value) in [
            ("prompt", json!("Hi")),
            ("max_tokens", json!(12)),
            ("seed", json!(1)),
            ("ignore_eos", json!(true)),
        ] {
            request[key] = value;
        }
        server.post("/v1/completions", &request).json()["choices"][0]["text"].as_str().unwrap().to_owned()
    };
    let [greedy, wild] = ["greedy", "wild"].map(|model| answer(json!({"model": model})));
    assert_ne!(greedy, wild);
    assert_eq!(answer(json!({"model": "wild", "temperature": 0})), greedy);
    assert_eq!(answer(json!({"model": "greedy", "top_k": 0, "temperature": 50})), wild);
    let params = server.get("/props?model=wild").json()["default_generation_settings"]["params"].take();
    assert_eq!([&params["temperature"], &params["top_p"]], [50.0, 1.0]);
    fails(&mut pc.varve(&["serve", "model.gguf", "--top-p", "2"]), 1, "top-p is 2");
}
