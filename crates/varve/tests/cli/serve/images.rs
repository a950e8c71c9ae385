//! Images through the server's socket.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::client::Server;
use super::{CHAT, chat};
use crate::harness::Backend;
use crate::images::{file, write_model};

const VISION: [&str; 3] = ["--vision", "--image-min-tokens", "6"];

pub fn data_url(name: &str) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(fs::read(file(name)).unwrap()))
}

/// The log-probabilities of the answer to an image and how many tokens were reused, or the message of a 400.
fn ask(server: &Server, url: &str) -> Result<(Value, u64), String> {
    let content =
        json!([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]);
    let request = json!({"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 2, "logprobs": true});
    let response = server.post(CHAT, &request);
    match (response.status, response.json()) {
        (400, reply) => Err(reply["error"]["message"].as_str().unwrap().to_owned()),
        (_, reply) => {
            let cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
            Ok((reply["choices"][0]["logprobs"].clone(), cached))
        }
    }
}

#[test]
fn a_image_decides_the_answer_and_is_cached_by_its_content() {
    let (_folder, model) = write_model();
    let server = Server::start(Backend::CPU, &model, &VISION);
    assert_eq!(server.get("/props").json()["modalities"]["vision"], true);
    // Both have six tokens.
    let [first, other, again] =
        ["deep.png", "palette.png", "deep.png"].map(|name| ask(&server, &data_url(name)).unwrap());
    assert!(first.0 != other.0 && other.1 == 0, "{other:?}");
    assert!(first.0 == again.0 && again.1 > 12, "{again:?}");

    let blind = Server::start(Backend::CPU, &model, &[]);
    assert_eq!(blind.get("/props").json()["modalities"]["vision"], false);
    assert!(ask(&blind, &data_url("deep.png")).unwrap_err().contains("--vision"));
}

#[test]
fn a_url_is_fetched_only_from_an_allowed_host() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    // It serves the image, sends a client to itself under another name, and then has nothing.
    let host = thread::spawn(move || {
        let heads = [
            "200 OK".to_owned(),
            format!("302 Found\r\nLocation: http://localhost:{port}/moved?SECRET"),
            "404 Not Found".to_owned(),
        ];
        heads.map(|head| {
            let mut stream = listener.accept().unwrap().0;
            let lines: Vec<_> = BufReader::new(&stream)
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect();
            let body = fs::read(file("deep.png")).unwrap();
            stream.write_all(&[format!("HTTP/1.0 {head}\r\n\r\n").as_bytes(), &body].concat()).unwrap();
            lines[0].split(' ').nth(1).unwrap().to_owned()
        })
    });
    let (_folder, model) = write_model();
    let closed = Server::start(Backend::CPU, &model, &VISION);
    let mut command = Backend::CPU.command("serve", &model);
    command.env("NO_PROXY", "*").args(VISION).args(["--allow-image-host", "127.0.0.1"]);
    let mut open = Server::spawn(command);
    open.await_log("ready");

    let url = |path: &str| format!("http://me:SECRET@127.0.0.1:{port}/{path}?SECRET#SECRET");
    assert!(ask(&closed, &url("refused")).unwrap_err().contains("--allow-image-host"));
    assert_eq!(ask(&open, &url("a")), ask(&closed, &data_url("deep.png")));
    assert!(ask(&open, &url("b")).unwrap_err().contains("redirects to a host"));
    assert!(ask(&open, &url("c")).unwrap_err().contains("404"));
    assert!(
        ask(&open, &format!("file://{}", file("deep.png").display())).unwrap_err().contains("never read")
    );
    assert_eq!(host.join().unwrap(), ["/a?SECRET", "/b?SECRET", "/c?SECRET"]);
    // The port is closed by now.
    assert!(ask(&open, &url("d")).unwrap_err().contains("cannot fetch"));
    for server in [open, closed] {
        server.terminate();
        let log = server.finish().1;
        assert!(
            log.contains("400 messages[0]") && !log.contains("SECRET") && !log.contains("localhost"),
            "{log}"
        );
    }
}

#[test]
fn stalled_downloads_hold_up_no_other_request_and_a_hang_up_ends_them() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (_folder, model) = write_model();
    let mut command = Backend::CPU.command("serve", &model);
    command.env("NO_PROXY", "*").args(VISION).args([
        "--allow-image-host",
        "127.0.0.1",
        "--batch",
        "1",
        "--queue",
        "0",
    ]);
    let mut server = Server::spawn(command);
    server.await_log("ready");

    let part = json!({"type": "image_url", "image_url": {"url": format!("http://{}/", listener.local_addr().unwrap())}});
    let body = json!({"messages": [{"role": "user", "content": [part]}]}).to_string();
    // There are more of them than threads that prepare text requests.
    let start = |_| (server.send(&format!("POST {CHAT}"), &[], &body), listener.accept().unwrap().0);
    let stalled: Vec<_> = (0..10).map(start).collect();
    assert_eq!(server.post(CHAT, &chat(&["Hi"])).status, 200);
    assert!(ask(&server, &data_url("deep.png")).unwrap().0.is_object());
    for (client, download) in stalled {
        drop(client);
        // This returns when the server closes the connection.
        io::read_to_string(download).unwrap();
    }
    assert!(!server.get("/metrics").text().contains("refusals_total{"), "a download ran into its deadline");
}
