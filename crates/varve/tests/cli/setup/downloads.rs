//! What the command line checks before a download, and how it reaches the hub.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;
use std::{fs, io, thread};

use varve_hub::testing::{Files, SafetensorsModel, answer_as_hub, message, serve};
use varve_model::testing::Blueprint;

use super::Pc;
use crate::harness::{fails, succeeds};
use crate::images::seeing;

fn one_file(name: &str, bytes: Vec<u8>) -> Files {
    Files::from([(name.into(), bytes)])
}

pub fn with_hub(pc: &Pc, endpoint: &str, arguments: &[&str]) -> Command {
    let mut command = pc.varve(arguments);
    command.env("HF_ENDPOINT", endpoint).env("HF_HOME", pc.folder.path()).env("HF_TOKEN", "");
    for name in ["http_proxy", "https_proxy", "all_proxy", "no_proxy"] {
        command.env_remove(name).env_remove(name.to_uppercase());
    }
    command
}

#[test]
fn what_cannot_run_is_refused_from_its_header() {
    let mut unheard = Blueprint::granitemoe().file();
    unheard.metadata.set("general.architecture", "unheard");
    let sound = Blueprint::granitemoe().file().to_bytes();
    let mut other_type = SafetensorsModel::default().files();
    let weights = other_type.get_mut("model.safetensors").unwrap();
    let at = weights.windows(4).position(|word| word == b"BF16").unwrap();
    // The same size of value and of header, so that the file stays valid.
    weights[at..at + 5].copy_from_slice(b"I16\" ");
    let repositories = [
        (one_file("m.gguf", unheard.to_bytes()), "`unheard` is not supported"),
        (one_file("m.gguf", sound[..sound.len() - 4096].to_vec()), "truncated"),
        (other_type, "is I16"),
    ];
    for (files, cause) in repositories {
        let pc = Pc::new();
        let hub = serve(move |request| answer_as_hub(request, "abc", &files));
        for verb in [&["pull", "o/r"][..], &["run", "o/r", "Hi"], &["serve", "o/r", "--port", "0"]] {
            fails(&mut with_hub(&pc, &hub, verb), 1, cause);
            assert!(!pc.folder.path().join("home/models/o--r").exists());
        }
    }
}

#[test]
fn a_vision_encoder_and_a_draft_head_can_be_pulled_but_not_run() {
    let mut head = Blueprint { draft_head: true, ..Blueprint::qwen4exp() }.file();
    let name = head.tensors.iter().find_map(|(info, _)| info.name.split_once("nextn.")).unwrap().0.to_owned();
    head.tensors.retain(|(info, _)| info.name.starts_with(&name));
    let files = Files::from([
        ("mmproj-F16.gguf".into(), seeing().vision_encoder_file().to_bytes()),
        ("mtp-m.gguf".into(), head.to_bytes()),
    ]);
    let pc = Pc::new();
    let hub = serve(move |request| answer_as_hub(request, "abc", &files));
    for (name, file) in [("o/r:mmproj", "mmproj-F16.gguf\n"), ("o/r:mtp", "mtp-m.gguf\n")] {
        fails(&mut with_hub(&pc, &hub, &["run", name, "Hi"]), 1, "is not downloaded");
        assert!(succeeds(&mut with_hub(&pc, &hub, &["pull", name])).ends_with(file));
    }
}

#[test]
fn a_mirror_without_ranges_or_hashes_works_with_a_warning() {
    let pc = Pc::new();
    let files = one_file("m.gguf", Blueprint::granitemoe().file().to_bytes());
    let hub = serve(move |request| match request.path.contains("/api/") {
        true => answer_as_hub(request, "abc", &files),
        false => message(200, "", &files["m.gguf"]),
    });
    let output = with_hub(&pc, hub.trim_start_matches("http://"), &["pull", "o/r"]).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && log.contains("warning: the hub gives no SHA-256 for m.gguf"), "{log}");
}

/// A SOCKS5 proxy that connects every client to `server`, and reports the host names that they asked for.
fn socks_proxy(server: String, hosts: mpsc::Sender<Vec<u8>>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("socks5h://{}", listener.local_addr().unwrap());
    let relay = move |mut client: TcpStream| -> io::Result<u64> {
        client.read_exact(&mut [0; 3])?;
        client.write_all(&[5, 0])?;
        let mut head = [0; 5];
        client.read_exact(&mut head)?;
        let mut host = vec![0; head[4].into()];
        client.read_exact(&mut host)?;
        client.read_exact(&mut [0; 2])?;
        hosts.send(host).unwrap();
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
        let mut server = TcpStream::connect(&server)?;
        let [mut from, mut to] = [client.try_clone()?, server.try_clone()?];
        thread::spawn(move || io::copy(&mut from, &mut to));
        io::copy(&mut server, &mut client)
    };
    thread::spawn(move || listener.incoming().flatten().for_each(|client| drop(relay(client))));
    url
}

#[test]
fn a_socks_proxy_is_used_and_bad_variables_are_named() {
    let pc = Pc::new();
    let files = one_file("m.gguf", Blueprint::granitemoe().file().to_bytes());
    let hub = serve(move |request| answer_as_hub(request, "abc", &files));
    let (sender, hosts) = mpsc::channel();
    let proxy = socks_proxy(hub.replace("http://", ""), sender);
    let pull = || with_hub(&pc, "http://hub.localhost", &["pull", "o/r"]);
    fails(pull().env("ALL_PROXY", "socks://127.0.0.1:1"), 1, "ALL_PROXY must be");
    fails(
        pull().env("ALL_PROXY", &proxy).env("HF_TOKEN", "hf_a\u{200b}"),
        1,
        "HF_TOKEN holds the character U+200B",
    );
    succeeds(pull().env("ALL_PROXY", "").env("all_proxy", &proxy));
    assert_eq!(hosts.try_recv().unwrap(), b"hub.localhost");
}

#[test]
fn a_saved_token_is_the_last_choice_and_goes_to_no_mirror() {
    let pc = Pc::new();
    let (sender, tokens) = mpsc::channel();
    let recording = |answer: Vec<u8>| {
        let sender = sender.clone();
        serve(move |request| {
            sender.send(request.header("authorization").unwrap_or("none").to_owned()).unwrap();
            answer.clone()
        })
    };
    let refusing = recording(message(401, "", &[]));
    let pull = |endpoint: &str| {
        let mut command = with_hub(&pc, endpoint, &["pull", "o/r"]);
        command.env_remove("HF_HUB_DISABLE_IMPLICIT_TOKEN");
        command
    };
    let sent = |command: &mut Command, cause: &str| {
        fails(command, 1, cause);
        tokens.try_iter().collect::<BTreeSet<_>>().into_iter().collect::<Vec<_>>()
    };
    let [saved, other] = ["token", "other"].map(|name| pc.folder.path().join(name));
    fs::write(&saved, "hf_saved\n").unwrap();
    assert_eq!(sent(&mut pull(&refusing), "401"), ["none"]);
    assert_eq!(sent(pull(&refusing).env("HF_TOKEN", "hf_given"), "401"), ["Bearer hf_given"]);

    // A damaged token is refused before any request, which shows the one that Hugging Face would get.
    fs::write(&saved, "hf saved").unwrap();
    fs::write(&other, "hf other").unwrap();
    let from_hugging_face = || {
        let mut command = pull("");
        command.env("HTTPS_PROXY", &refusing).env_remove("NO_PROXY").env_remove("no_proxy");
        command
    };
    let is_damaged = |file: &Path| format!("{} holds the character", file.display());
    fails(&mut from_hugging_face(), 1, &is_damaged(&saved));
    fails(from_hugging_face().env("HF_TOKEN_PATH", &other), 1, &is_damaged(&other));
    fails(from_hugging_face().env("HF_TOKEN", "hf given"), 1, "HF_TOKEN holds the character");
    let ignoring = from_hugging_face().env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "True").output().unwrap();
    assert!(!String::from_utf8_lossy(&ignoring.stderr).contains("holds the character"));

    let redirecting = recording(message(302, &format!("location: {refusing}/x\r\n"), &[]));
    assert_eq!(
        sent(pull(&redirecting).env("HF_TOKEN", "hf_given"), "is sent no token"),
        ["Bearer hf_given", "none"]
    );
}

#[test]
fn no_message_quotes_the_secrets_of_a_url() {
    let pc = Pc::new();
    let url = serve(|_| Vec::new()).replace("://", "://me:SECRET@") + "/m.gguf?key=SECRET";
    for words in [
        &["connect", "--url", &url][..],
        &["monitor", "--url", &url],
        &["pull", &url],
        &["run", &url, "Hi"],
        &["rm", &url],
        &["connect", &url],
        &["monitor", &url],
        &["serve", "m", "--host", &url],
    ] {
        let log = String::from_utf8(pc.varve(words).output().unwrap().stderr).unwrap();
        assert!(log.contains("http://127.0.0.1:") && !log.contains("SECRET"), "{log}");
    }
}
