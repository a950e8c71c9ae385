//! Hashes, credentials and reasons on the way from a mirror through the hub to its storage.

use std::fs;
use std::path::PathBuf;
use std::sync::mpsc;

use super::mock_hub::{client, describe};
use super::quiet;
use crate::testing::{Files, Request, answer_as_hub, message, serve};
use crate::{Result, Store};

const WEIGHTS: &[u8] = b"weights";

fn as_hub(request: &Request) -> Vec<u8> {
    answer_as_hub(request, "abc", &Files::from([("m.gguf".into(), WEIGHTS.into())]))
}

fn redirect(status: u16, location: &str, headers: &str) -> Vec<u8> {
    message(status, &format!("location: {location}\r\n{headers}"), &[])
}

/// The pulled file's bytes, and whether they were verified.
fn pull(endpoint: &str) -> Result<(Vec<u8>, bool)> {
    let home = tempfile::tempdir().unwrap();
    let store = Store::new(home.path().into());
    let path: PathBuf = store.pull(&"owner/tiny".parse().unwrap(), &client(endpoint), &quiet)?;
    Ok((fs::read(&path).unwrap(), crate::checksums::verified(&path).is_some()))
}

#[test]
fn the_hash_is_the_hubs_and_credentials_stay_with_the_endpoint() {
    let hash = describe("", WEIGHTS).sha256.unwrap();
    for linked in [format!("x-linked-etag: \"{hash}\"\r\n"), String::new()] {
        let has_hash = !linked.is_empty();
        let (seen, elsewhere) = mpsc::channel();
        // The hub redirects to itself twice: for the name's letter case, and to its storage.
        let hub = serve(move |request| {
            seen.send(format!("{} {:?}", request.path, request.header("authorization"))).unwrap();
            match request.path.as_str() {
                path if path.contains("owner/tiny") => {
                    redirect(307, &path.replace("owner/tiny", "Owner/Tiny"), "")
                }
                path if path.contains("/resolve/") => redirect(302, "/storage", &linked),
                "/storage" => message(200, &format!("etag: \"{}\"\r\n", "f".repeat(64)), WEIGHTS),
                _ => as_hub(request),
            }
        });
        let mirror = serve(move |request| match request.path.strip_suffix("?key=k") {
            Some(path) if request.header("authorization") == Some("Basic bWU6cHc=") => {
                redirect(308, &format!("{hub}{path}"), "")
            }
            _ => message(401, "", &[]),
        });
        let endpoint = mirror.replace("://", "://me:pw@") + "?key=k";
        assert_eq!(pull(&endpoint).unwrap(), (WEIGHTS.to_vec(), has_hash));
        let elsewhere: Vec<String> = elsewhere.try_iter().collect();
        assert!(elsewhere.len() > 5 && elsewhere.iter().all(|line| line.ends_with(" None")), "{elsewhere:?}");
    }
}

#[test]
fn a_refusal_gives_the_hubs_reason_and_no_secret() {
    let storage =
        serve(|_| message(403, "x-error-message: https://s.test/m?signature=SECRET expired\r\n", &[]));
    let answers = [
        (
            message(403, "x-error-code: GatedRepo\r\nx-error-message: Access is restricted.\r\n", &[]),
            "GatedRepo: Access is restricted; ask for access",
        ),
        (message(429, "x-error-message: Quota of secret used up\r\n", &[]), "Quota of HF_TOKEN used up"),
        (redirect(302, &format!("{storage}/m?signature=SECRET"), ""), "https://s.test/m expired"),
        (redirect(302, "/again?signature=SECRET", ""), "more than 10 times"),
        (redirect(302, "ftp://me:SECRET@s.test", ""), "without an address"),
    ];
    for (answer, cause) in answers {
        let hub = serve(
            move |request| if request.path.contains("/api/") { as_hub(request) } else { answer.clone() },
        );
        let error = pull(&(hub.replace("://", "://me:SECRET@") + "?key=SECRET")).unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("SECRET"), "{error}");
    }
}
