//! `run`, `tokenize` and `pull`: the verbs that take text or a model's name.

use std::fs::{self, File};
use std::path::Path;

use tempfile::TempDir;
use varve_engine::Request;
use varve_model::testing::Blueprint;
use varve_text::Tokenizer;

use crate::harness::{Backend, fails, succeeds, varve};

on_every_backend!(run_prints_what_the_engine_answers_to_the_templates_prompt);

fn run_prints_what_the_engine_answers_to_the_templates_prompt(backend: Backend) {
    let (folder, file) = (TempDir::new().unwrap(), Blueprint::qwen4exp().file());
    let (path, tokenizer) = (file.write(folder.path()), Tokenizer::load(&file.metadata).unwrap());
    let prompt = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nHé<|im_end|>\n<|im_start|>assistant\n";
    let engine = backend.engine(file.load().unwrap(), |_| {});
    // Qwen's chat without thinking has a presence penalty.
    let [raw, expected] = [0.0, 1.5].map(|presence_penalty| {
        let mut request = Request::new(tokenizer.encode(prompt), 8);
        request.stop_tokens.clone_from(&engine.model().stop_tokens);
        request.sampling.presence_penalty = presence_penalty;
        let (tokens, _) = engine.generate(request).unwrap().wait().unwrap();
        assert_eq!(tokens.len(), 8);
        tokenizer.decode(&tokens) + "\n"
    });

    let run = || {
        let mut command = backend.command("run", &path);
        command.args(["--temperature", "0", "--max-tokens", "8"]);
        command
    };
    assert_eq!(succeeds(run().args(["--raw", prompt])), raw);
    fs::write(folder.path().join("message"), "Hé").unwrap();
    let output = run()
        .args(["--system", "S"])
        .stdin(File::open(folder.path().join("message")).unwrap())
        .output()
        .unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
    let log = String::from_utf8(output.stderr).unwrap();
    let rates = log.lines().last().unwrap();
    assert!(
        ["answer: 8 tokens", "tok/s", "% | streamed KV: n/a"].iter().all(|part| rates.contains(part)),
        "{log}"
    );
}

#[test]
fn piped_text_follows_the_prompt() {
    let folder = TempDir::new().unwrap();
    let mut file = Blueprint::granitemoe().file();
    file.metadata.set(
        "tokenizer.chat_template",
        "{{ raise_exception(messages[0].content | tojson) if 'Sum' in messages[0].content }}",
    );
    let path = file.write(folder.path());
    let notes = folder.path().join("notes");
    for (piped, expected) in [("\u{feff} a\r\nb", r#""Sum up\n\n a\nb""#), ("", r#""Sum up""#)] {
        fs::write(&notes, piped).unwrap();
        fails(
            Backend::CPU.command("run", &path).arg("Sum up").stdin(File::open(&notes).unwrap()),
            1,
            expected,
        );
    }
}

#[test]
fn a_loop_closes_the_reasoning_and_then_ends_the_answer() {
    let folder = TempDir::new().unwrap();
    let mut file = Blueprint { layers: 1, context_length: 4096, ..Blueprint::granitemoe() }.file();
    // All logits are 0, so the model repeats the first token for ever.
    file.tensor_mut("output_norm.weight").1.fill(0);
    file.metadata.set("tokenizer.chat_template", "{{ messages[0].content }}<think>\n");
    let mut run = Backend::CPU.command("run", &file.write(folder.path()));
    let output = run.args(["Hi", "--temperature", "0"]).output().unwrap();
    let [answer, log] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(
        log.contains("reasoning is closed") && log.contains("the answer is ended, because it repeats"),
        "{log}"
    );
    let (reasoning, reply) = answer.split_once("</think>").unwrap();
    assert_eq!([reasoning, reply].map(|text| text.matches('\0').count()), [1088, 2112]);
}

#[test]
fn a_seed_repeats_an_answer() {
    let folder = TempDir::new().unwrap();
    let path = Blueprint::granitemoe().file().write(folder.path());
    let answer = |seed| {
        succeeds(Backend::CPU.command("run", &path).args([
            "Hi",
            "--max-tokens",
            "20",
            "--temperature",
            "5",
            "--seed",
            seed,
        ]))
    };
    assert_eq!(answer("1"), answer("1"));
    assert_ne!(answer("1"), answer("2"));
}

#[test]
fn run_names_what_it_refuses() {
    let (folder, mut file) = (TempDir::new().unwrap(), Blueprint::granitemoe().file());
    let path = file.write(folder.path());
    let run = || Backend::CPU.command("run", &path);
    fails(&mut run(), 1, "standard input is empty");
    for cause in ["the first argument is the model", "has no model \"Say hi\""] {
        fails(&mut Backend::CPU.command("run", "Say hi".as_ref()), 1, cause);
    }
    fails(run().args(["Hi", "--top-p", "2"]), 1, "top-p is 2");
    fails(run().args(["Hi", "--max-context", "4"]), 1, "prompt is too long");
    fails(run().args(["Hi", "--raw", "--no-think"]), 2, "--no-think");
    let template = "{{ raise_exception('unknown') if reasoning_effort == 'high' }}\
                    {{ raise_exception(reasoning_effort ~ enable_thinking) if messages[0].content == 'Hi' }}";
    file.metadata.set("tokenizer.chat_template", template);
    file.write(folder.path());
    fails(run().args(["Hi", "--reasoning-effort", "low"]), 1, "refuses this conversation: low");
    fails(run().args(["Hi", "--reasoning-effort", "high"]), 1, "refuses this conversation: xhigh");
    fails(run().args(["Hi", "--no-think"]), 1, "refuses this conversation: False");
    file.metadata.set("tokenizer.chat_template", "{{ m.content");
    file.write(folder.path());
    fails(run().arg("Hi"), 1, "chat template");
    succeeds(run().args(["Hi", "--raw", "--max-tokens", "1"]));
}

#[test]
fn tokenize_needs_no_weights() {
    let folder = TempDir::new().unwrap();
    let (model, text) = (folder.path().join("cut.gguf"), folder.path().join("text"));
    let bytes = Blueprint::qwen4exp().file().to_bytes();
    fs::write(&model, &bytes[..bytes.len() / 2]).unwrap();
    fs::write(&text, "a<|im_end|>é\n").unwrap();
    assert_eq!(succeeds(varve("tokenize", &model).arg("--file").arg(&text)), "97 258 195 169 10\n");
    assert_eq!(succeeds(varve("tokenize", &model).stdin(File::open(&text).unwrap())), "97 258 195 169 10\n");
    fs::write(&text, b"\xFF").unwrap();
    fails(varve("tokenize", &model).arg("--file").arg(&text), 1, "UTF-8");
}

#[test]
fn a_catalogue_name_stands_for_the_pulled_file() {
    let home = TempDir::new().unwrap();
    let command = |verb, name| {
        let mut command = varve(verb, Path::new(name));
        command.env("VARVE_HOME", home.path()).env("HF_ENDPOINT", "no hub");
        command
    };
    fails(&mut command("pull", "granit"), 1, "no model \"granit\"; it has ");
    fails(&mut command("inspect", "granit"), 1, "no model \"granit\"; it has ");
    fails(&mut command("inspect", "granite"), 1, "HF_ENDPOINT");
    let path = home.path().join("models/granite/granite-3.1-1b-a400m-instruct-Q8_0.gguf");
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, Blueprint::granitemoe().file().to_bytes()).unwrap();
    assert_eq!(Path::new(succeeds(&mut command("pull", "granite")).trim_end()), path);
    assert!(succeeds(&mut command("inspect", "granite")).contains("granitemoe"));
}
