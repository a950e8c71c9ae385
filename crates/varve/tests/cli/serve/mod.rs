//! `varve serve` as a process: its guards, its queue, its cache and its life.

pub mod client;
pub mod images;
mod isolation;
mod models;
mod sandbox;

use std::fs;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;
use varve_model::testing::Blueprint;

use crate::damaged::spoiled;
use crate::harness::{Backend, fails};
use client::Server;

const CHAT: &str = "/v1/chat/completions";
const TEXT: &str = "/v1/completions";

on_every_backend!(
    a_warm_follow_up_equals_a_cold_one_also_after_a_restart,
    an_idle_model_is_unloaded_and_comes_back
);

fn model() -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = Blueprint { context_length: 1 << 16, ..Blueprint::qwen4exp() }.file().write(folder.path());
    (folder, path)
}

/// Turns of the user and the assistant.
fn chat(turns: &[&str]) -> Value {
    let message = |(role, text)| json!({"role": role, "content": text});
    let messages: Value = ["user", "assistant"].into_iter().cycle().zip(turns).map(message).collect();
    json!({"messages": messages, "temperature": 0, "max_tokens": 6, "ignore_eos": true, "logprobs": true, "top_logprobs": 5})
}

/// Goes on for far longer than any test.
fn endless(is_streamed: bool) -> Value {
    json!({"prompt": "a", "ignore_eos": true, "stream": is_streamed})
}

fn a_warm_follow_up_equals_a_cold_one_also_after_a_restart(backend: Backend) {
    let (folder, model) = model();
    let conversations = folder.path().join("conversations");
    let arguments = ["--conversation-dir", conversations.to_str().unwrap(), "--batch", "1"];
    let long = "Layers of silt. ".repeat(40);
    let other = "Rings of wood. ".repeat(40);
    let ask = |server: &Server, request: &Value| {
        let mut reply = server.post(CHAT, request).json();
        (
            reply["choices"][0]["logprobs"].take(),
            reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap(),
        )
    };
    let check = |server: &Server, turns: &[&str], least_cached: usize| {
        let mut request = chat(turns);
        let (warm, cached) = ask(server, &request);
        assert!(cached >= least_cached as u64, "{cached} tokens were cached");
        assert!(warm["content"][0]["logprob"].is_number(), "{warm}");
        request["cache_prompt"] = false.into();
        assert_eq!(ask(server, &request), (warm, 0));
    };

    let server = Server::start(backend, &model, &arguments);
    check(&server, &[&long], 0);
    check(&server, &[&other], 0);
    check(&server, &[&long, "Yes.", &other, "No.", "Why?"], long.len());
    check(&server, &[&long, "Yes.", "Edited.", "No.", "Why?"], long.len());
    server.terminate();
    assert_eq!(server.finish().0, Some(0));
    check(&Server::start(backend, &model, &arguments), &[&other, "Yes.", "And?"], other.len());
}

fn an_idle_model_is_unloaded_and_comes_back(backend: Backend) {
    let (_folder, model) = model();
    let server = Server::start(backend, &model, &["--idle-unload", "1"]);
    let answer = || server.post(CHAT, &chat(&["Hi"])).json()["choices"].take();
    let before = answer();
    server.await_state("/health", |health| health["status"] == "ok" && health["loaded"] == false);
    assert!(before.is_array() && answer() == before);
}

#[test]
fn the_port_is_open_while_the_model_loads() {
    // Asking a hub that accepts and never answers keeps it loading, and needs no room on the disk.
    let hub = TcpListener::bind("127.0.0.1:0").unwrap();
    let home = TempDir::new().unwrap();
    let mut command = Backend::CPU.command("serve", "owner/model".as_ref());
    command
        .env("VARVE_HOME", home.path())
        .env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap()));
    command.env("NO_PROXY", "*").env_remove("HF_TOKEN").env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
    let server = Server::spawn(command);
    let health = server.get("/health");
    let refusal = server.post("/v1/messages", &chat(&["Hi"]));
    assert_eq!([health.status, refusal.status], [503, 503]);
    assert!(refusal.head.contains("retry-after"));
    assert!(health.json()["progress"]["task"].is_string());
    assert_eq!(refusal.json()["error"]["type"], "overloaded_error");
    server.terminate();
    assert_eq!(server.finish().0, Some(0));
}

#[test]
fn what_cannot_be_served_exits_with_its_cause() {
    let (folder, model) = model();
    let template = folder.path().join("broken.jinja");
    fs::write(&template, "{% for").unwrap();
    let serve = |model: &Path, arguments: &[&str], cause| {
        let mut command = Backend::CPU.command("serve", model);
        fails(command.env_remove("VARVE_API_KEY").args(["--port", "0"]).args(arguments), 1, cause);
    };
    serve(&model, &["--host", "0.0.0.0"], "--no-api-key");
    serve(&model, &["--api-key", ""], "an API key must");
    serve(&model, &["--chat-template", template.to_str().unwrap()], "chat template failed");
    serve(&folder.path().join("absent.gguf"), &[], "absent.gguf");
}

#[test]
fn keys_hosts_and_origins_are_checked() {
    let (_folder, model) = model();
    let arguments =
        ["--api-key", "secret-1,secret-2", "--allow-host", "box.test", "--allow-origin", "https://app.test"];
    let server = Server::start(Backend::CPU, &model, &arguments);
    let key = "Authorization: Bearer secret-2";
    let cases: [(&[&str], u16); 10] = [
        (&[], 401),
        (&["Authorization: Bearer secret-"], 401),
        (&[key], 200),
        (&["Authorization: Bearer other", "X-Api-Key: secret-1"], 200),
        (&[key, "Host: box.test:80"], 200),
        (&[key, "Host: [::1]:80", "Origin: http://[::1]:80"], 200),
        (&[key, "Host: evil.test", "Origin: http://evil.test"], 403),
        (&[key, "Host: localhost", "Origin: http://localhost:3000"], 403),
        (&[key, "Origin: null"], 403),
        (&[key, "Origin: https://app.test"], 200),
    ];
    for (headers, status) in cases {
        assert_eq!(server.request("GET /v1/models?key=secret-1", headers, "").status, status, "{headers:?}");
    }
    assert_eq!([server.get("/health").status, server.get("/metrics").status], [200, 401]);
    let preflight = server.request("OPTIONS /v1/messages", &["Origin: https://app.test"], "");
    assert!(preflight.status == 204 && preflight.head.contains("allow-origin: https://app.test"));
    let huge = server.request("POST /v1/messages", &[key, "Content-Length: 40000000"], "");
    assert_eq!((huge.status, huge.json()["error"]["type"].take()), (413, "request_too_large".into()));
    server.terminate();
    assert!(!server.finish().1.contains("secret"));
}

#[test]
fn a_client_that_is_still_sending_hears_why_it_is_refused() {
    let (_folder, model) = model();
    let server = Server::start(Backend::CPU, &model, &["--api-key", "secret"]);
    // More than the sockets' buffers hold.
    let key = ["X-Api-Key: secret"];
    let body = " ".repeat(33 << 20);
    let cases =
        [(CHAT, &key[..0], 401), (CHAT, &key, 413), ("/web/markdown", &key, 413), ("/absent", &key, 404)];
    for (path, headers, status) in cases {
        let response = server.request(&format!("POST {path}"), headers, &body);
        assert!(response.status == status && response.json()["error"]["message"].is_string(), "{path}");
    }
}

#[test]
fn the_queue_is_bounded_and_a_hang_up_frees_its_place() {
    let (_folder, model) = model();
    let mut server = Server::start(Backend::CPU, &model, &["--batch", "1", "--queue", "1"]);
    let running = server.send(&format!("POST {TEXT}"), &[], &endless(false).to_string());
    server.await_state("/slots", |slots| slots[0]["is_processing"] == true);
    let queued = server.post(TEXT, &endless(true));
    let refused = server.post(TEXT, &endless(true));
    assert_eq!([queued.status, refused.status], [200, 429]);
    assert!(refused.head.contains("retry-after"));
    drop(queued);
    assert!(server.await_log("finish=abandoned").contains("generated=0"));
    drop(running);
    server.await_log("finish=abandoned");
    assert_eq!(server.post(CHAT, &chat(&["Hi"])).status, 200);
    let metrics = server.get("/metrics").text();
    for sample in [
        "requests_total{finish=\"abandoned\"} 2",
        "refusals_total{status=\"429\"} 1",
        "request_seconds_count 3",
    ] {
        assert!(metrics.contains(&format!("\nvarve_{sample}\n")), "{sample}: {metrics}");
    }
}

#[test]
fn a_signal_lets_requests_finish_and_a_second_ends_them() {
    let (_folder, model) = model();
    let mut server = Server::start(Backend::CPU, &model, &["--batch", "2", "--drain", "600"]);
    let mut short = endless(true);
    short["max_tokens"] = 100.into();
    let long = server.post(TEXT, &endless(true));
    let short = server.post(TEXT, &short);
    server.terminate();
    server.await_log("stopping");
    assert!(short.text().ends_with("data: [DONE]\n\n"));
    server.terminate();
    assert!(long.text().trim_end().lines().last().unwrap().contains("shutting down"));
    assert_eq!(server.finish().0, Some(0));
}

#[test]
fn an_unloaded_model_comes_back_for_a_request_that_is_open_at_a_signal() {
    let (_folder, model) = model();
    let mut server = Server::start(Backend::CPU, &model, &["--idle-unload", "1"]);
    server.await_log("unloaded");
    let mut stream = TcpStream::connect(&server.address).unwrap();
    let body = chat(&["Hi"]).to_string();
    let length = body.len();
    write!(stream, "POST {CHAT} HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {length}\r\n\r\n")
        .unwrap();
    // The request is open once the server asks for its body.
    stream.read_exact(&mut [0]).unwrap();
    server.terminate();
    server.await_log("stopping");
    stream.write_all(body.as_bytes()).unwrap();
    let response = io::read_to_string(stream).unwrap();
    assert!(response.contains("200 OK") && response.contains("finish_reason"), "{response}");
    assert_eq!(server.finish().0, Some(0));
}

#[test]
fn a_non_finite_result_costs_one_request() {
    let folder = TempDir::new().unwrap();
    let blueprint = Blueprint::qwen4exp();
    let server =
        Server::start(Backend::CPU, &spoiled(&blueprint, "token_embd.weight").write(folder.path()), &[]);
    let ask = |token: usize| server.post(TEXT, &json!({"prompt": [token], "max_tokens": 1}));
    let failed = ask(blueprint.vocabulary - 1);
    assert_eq!([failed.status, ask(1).status], [500, 200]);
    assert!(failed.text().contains("NaN or infinite"));
}

#[test]
fn a_limit_of_no_tokens_fills_the_cache_for_the_next_message() {
    let (_folder, model) = model();
    let server = Server::start(Backend::CPU, &model, &[]);
    let ask = |limit: usize| {
        let system = "Layers of silt. ".repeat(20);
        let messages = json!([{"role": "user", "content": limit.to_string()}]);
        server
            .post("/v1/messages", &json!({"system": system, "messages": messages, "max_tokens": limit}))
            .json()
    };
    let empty = ask(0);
    let next = ask(1);
    assert_eq!((&empty["content"], &empty["stop_reason"]), (&json!([]), &json!("max_tokens")));
    assert_eq!(empty["timings"]["prompt_n"], empty["usage"]["input_tokens"]);
    assert!(next["usage"]["cache_read_input_tokens"].as_u64() > Some(320), "{next}");
    let ram = server.get("/monitor").json()["memory"][0]["parts"].take();
    assert!(ram.as_array().unwrap().iter().any(|part| part["name"] == "KV"), "{ram}");
}

#[test]
fn llama_cpp_routes_describe_the_model_and_its_tokens() {
    let (_folder, model) = model();
    let server = Server::start(
        Backend::CPU,
        &model,
        &["--max-context", "512", "--batch", "2", "--model-name", "silt"],
    );
    let listed = server.get("/v1/models").json()["data"][0].take();
    let props = server.get("/props").json();
    assert_eq!(listed["id"], "silt");
    assert_eq!(
        [&listed["context_length"], &props["default_generation_settings"]["n_ctx"], &props["total_slots"]],
        [512, 512, 2]
    );
    let tokens = server.post("/tokenize", &json!({"content": "é<|im_end|>"})).json();
    assert_eq!(tokens["tokens"], json!([0xC3, 0xA9, 258]));
    assert_eq!(server.post("/detokenize", &tokens).json()["content"], "é<|im_end|>");
    let rendered = server.post("/apply-template", &chat(&["Hi"])).json()["prompt"].take();
    let counted =
        server.post("/tokenize", &json!({"content": rendered})).json()["tokens"].as_array().unwrap().len();
    assert!(rendered.as_str().unwrap().contains("user\nHi<|im_end|>"), "{rendered}");
    assert_eq!(server.post(CHAT, &chat(&["Hi"])).json()["usage"]["prompt_tokens"], counted);
    assert_eq!(server.post("/infill", &json!({"input_prefix": "a", "input_suffix": "b"})).status, 400);
    let request = json!({"prompt": "abc", "max_tokens": 1, "stream": true, "return_progress": true});
    assert!(
        server
            .post(TEXT, &request)
            .text()
            .contains(r#""prompt_progress":{"total":3,"cache":0,"processed":3,"#)
    );
    assert_eq!([server.get("/absent").status, server.get(CHAT).status], [404, 405]);
}

#[test]
fn tokenize_takes_the_tokens_that_its_refusal_names() {
    let (_folder, model) = model();
    let server = Server::start(Backend::CPU, &model, &["--max-context", "512"]);
    let tokenize = |letters| server.post("/tokenize", &json!({"content": "a".repeat(letters)})).json();
    assert_eq!(tokenize(1 << 20)["tokens"].as_array().unwrap().len(), 1 << 20);
    let refusal = tokenize((1 << 20) + 1);
    assert_eq!(refusal["error"]["message"], "prompt is too long: 1048577 tokens > 1048576 maximum");
}

#[test]
fn routes_answer_under_their_other_names() {
    let (_folder, model) = model();
    let server = Server::start(Backend::CPU, &model, &["--api-key", "k"]);
    assert_eq!(server.get("/v1/health").json()["status"], "ok");
    let body = chat(&["Hi"]).to_string();
    for (route, body) in
        [("GET /models", ""), ("GET /metrics/prometheus", ""), ("POST /chat/completions", &body)]
    {
        let status = |headers| server.request(route, headers, body).status;
        assert_eq!([status(&[]), status(&["x-api-key: k"])], [401, 200], "{route}");
    }
}
