//! One client can neither stall another nor learn of its prompts.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;

use rustix::process::{Resource, Rlimit, setrlimit};
use serde_json::json;

use super::client::{PATIENCE, Server};
use super::{CHAT, TEXT, chat, model};
use crate::harness::Backend;

const HALF_HEADERS: &str = "GET /health HTTP/1.1\r\n";
const HALF_BODY: &str = "POST /v1/completions HTTP/1.1\r\nContent-Length: 100\r\n\r\n{";

fn stalled(server: &Server, start: &str) -> TcpStream {
    let mut stream = TcpStream::connect(&server.address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(start.as_bytes()).unwrap();
    stream
}

#[test]
fn one_key_gets_no_cached_tokens_from_another() {
    let (_folder, model) = model();
    let server = Server::start(Backend::CPU, &model, &["--api-key", "alice,bob"]);
    let routes = [
        (CHAT, "/usage/prompt_tokens_details/cached_tokens"),
        (TEXT, "/usage/prompt_tokens_details/cached_tokens"),
        ("/v1/responses", "/usage/input_tokens_details/cached_tokens"),
        ("/v1/messages", "/usage/cache_read_input_tokens"),
    ];
    for (route, pointer) in routes {
        let text = format!("{route}: my PIN is 4821. Keep it.");
        let messages = json!([{"role": "user", "content": text}]);
        // Recurrent state cannot be rewound, so a plain prompt is reused only by one that goes on from it.
        let cached = |header: &str, more: &str| {
            let prompt = text.clone() + more;
            let body = json!({"messages": messages, "prompt": prompt, "input": text, "max_tokens": 1});
            let reply = server.request(&format!("POST {route}"), &[header], &body.to_string()).json();
            reply.pointer(pointer).unwrap().as_u64().unwrap() as usize
        };
        cached("Authorization: Bearer alice", "");
        assert!(cached("Authorization: Bearer bob", " More.") < text.len() / 2, "{route}");
        assert!(cached("X-Api-Key: alice", " More.") >= text.len(), "{route}");
    }
}

#[test]
fn stalled_connections_neither_fill_the_queue_nor_lock_others_out_nor_hold_up_the_exit() {
    let (_folder, model) = model();
    let mut command = Backend::CPU.command("serve", &model);
    command.args(["--batch", "1", "--queue", "0", "--drain", "600"]);
    let limit = Rlimit { current: Some(64), maximum: Some(128) };
    // SAFETY: the closure makes one system call, and neither locks nor allocates.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, limit)?)) };
    let mut server = Server::spawn(command);
    server.await_log("ready");

    let mut streams: Vec<_> =
        ["", HALF_HEADERS, HALF_BODY].repeat(50).iter().map(|start| stalled(&server, start)).collect();
    assert_eq!(server.post(CHAT, &chat(&["Hi"])).status, 200);
    assert_eq!(streams[0].read(&mut [0]).unwrap(), 0);
    // With the soft limit raised, half of the 128 descriptors are for connections, so this one is still open.
    let survivor = &mut streams[100];
    survivor.write_all(b"Connection: close\r\n\r\n").unwrap();
    assert!(std::io::read_to_string(survivor).unwrap().starts_with("HTTP/1.1 200"));

    server.terminate();
    let (status, log) = server.finish();
    assert!(status == Some(0) && !log.contains("408"), "{log}");
}

#[test]
fn unread_responses_do_not_pile_up_and_one_that_is_read_late_is_whole() {
    let (_folder, model) = model();
    let mut server = Server::start(Backend::CPU, &model, &["--queue", "0"]);
    // The answer has several megabytes.
    let body = json!({"content": "a".repeat(200_000), "with_pieces": true});
    let first = server.post("/tokenize", &body);
    let second = server.post("/tokenize", &body);
    server.await_log("its client read nothing");
    assert!(!first.text().ends_with("]}"));
    assert_eq!(second.json()["tokens"].as_array().unwrap().len(), 200_000);
}

#[test]
fn no_secret_in_a_requests_url_is_logged() {
    let (_folder, model) = model();
    let server = Server::start(Backend::CPU, &model, &["--api-key", "secret"]);
    for target in [
        "/secret/v1/models",
        "/v1/models%3Fkey=secret",
        "/v1/models&key=secret",
        "http://me:secret@localhost/a",
    ] {
        assert_eq!(server.get(target).status, 401);
    }
    server.terminate();
    let log = server.finish().1;
    assert!(log.contains("/***/v1/models: 401") && !log.contains("secret"), "{log}");
}
