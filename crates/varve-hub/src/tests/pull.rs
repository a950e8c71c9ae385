use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use sha2::{Digest, Sha256};
use tempfile::TempDir;
use varve_gguf::Gguf;

use super::checkpoint::Checkpoint;
use super::mock_hub::Answer::{self, *};
use super::mock_hub::{MockHub, Seen};
use super::quiet;
use crate::download::hex;
use crate::{Entry, Hub, RemoteFile, Result, Store, catalogue};

struct Setup {
    home: TempDir,
    server: MockHub,
}

impl Setup {
    fn new(script: Vec<Answer>) -> Self {
        Setup {
            home: tempfile::tempdir().unwrap(),
            server: MockHub::start(Checkpoint::new().files(), script),
        }
    }

    fn pull_from(&self, endpoint: &str) -> Result<PathBuf> {
        let describe = |(name, bytes): (_, Vec<u8>)| RemoteFile {
            name,
            size: bytes.len() as u64,
            sha256: hex(&Sha256::digest(bytes)),
        };
        let files = Checkpoint::new().files().into_iter().map(describe).collect();
        let entry =
            Entry { name: "t".into(), repository: "owner/tiny".into(), revision: "abc123".into(), files };
        let mut hub = Hub::new(endpoint, Some("secret".into()));
        hub.backoff = Duration::ZERO;
        Store::new(self.home.path().to_owned()).pull(&entry, &hub, &quiet)
    }

    fn pull(&self) -> Result<PathBuf> {
        self.pull_from(&format!("{}/", self.server.endpoint))
    }

    /// Where each request for the weights asked to start.
    fn starts(&self) -> Vec<usize> {
        self.server.seen().iter().map(|seen| seen.start).collect()
    }
}

#[test]
fn pulls_at_once_download_once_and_leave_only_the_model() {
    let setup = Setup::new(Vec::new());
    let models = std::thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(|| setup.pull().unwrap())).map(|thread| thread.join().unwrap())
    });
    assert_eq!(models, [(); 3].map(|()| setup.pull().unwrap()));
    assert_eq!(setup.starts(), [0]);
    assert_eq!(Gguf::open(&models[0]).unwrap().metadata().get::<&str>("general.name").unwrap(), "tiny");
    let folder = setup.home.path().join("t");
    assert_eq!(crate::import::files(&folder).unwrap(), [folder.join("lock"), folder.join("tiny-Q8_0.gguf")]);
    assert_eq!(fs::read_dir(folder).unwrap().count(), 2);
}

#[test]
fn a_download_outlasts_cuts_refusals_and_ignored_ranges() {
    let setup = Setup::new([vec![Status(429)], vec![Cut(100); 6], vec![Status(503), IgnoreRange]].concat());
    setup.pull().unwrap();
    assert_eq!(setup.starts(), [0, 0, 100, 200, 300, 400, 500, 600, 600]);
}

#[test]
fn a_later_run_resumes_and_starts_over_if_the_part_is_damaged() {
    for (damaged, later_starts) in [(false, &[100][..]), (true, &[100, 0])] {
        let setup = Setup::new([vec![Cut(100)], vec![Status(500); 4]].concat());
        let error = setup.pull().unwrap_err().to_string();
        assert!(error.contains("500") && error.contains("resume"), "{error}");
        if damaged {
            fs::write(setup.home.path().join("t/download-abc123/model.safetensors.part"), [0; 100]).unwrap();
        }
        setup.pull().unwrap();
        assert_eq!(setup.starts()[5..], *later_starts);
    }
}

#[test]
fn a_lasting_fault_is_named_at_once_and_spoils_nothing() {
    for (answer, cause) in
        [(Status(401), "HF_TOKEN"), (Status(404), "404"), (Corrupt, "SHA-256"), (WebPage, "6 bytes")]
    {
        let setup = Setup::new(vec![answer]);
        let error = setup.pull().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        setup.pull().unwrap();
        assert_eq!(setup.starts(), [0, 0]);
    }
    assert!(Setup::new(Vec::new()).pull_from("no address").unwrap_err().to_string().contains("HF_ENDPOINT"));
}

#[test]
fn a_redirect_keeps_the_range_and_drops_the_token() {
    let mirror = MockHub::start(Checkpoint::new().files(), Vec::new());
    let setup = Setup::new(vec![Cut(100), RedirectTo(mirror.endpoint.clone())]);
    setup.pull().unwrap();
    assert_eq!(setup.server.seen()[1].authorization.as_deref(), Some("Bearer secret"));
    assert_eq!(mirror.seen(), [Seen { start: 100, authorization: None }]);
}

#[test]
fn the_catalogue_is_pinned_and_searched_by_either_name() {
    for entry in catalogue() {
        assert!(entry.revision.len() == 40 && entry.files.iter().all(|file| file.sha256.len() == 64));
        assert_eq!(Entry::named(&entry.repository.to_uppercase()).unwrap().name, entry.name);
    }
    assert!(Entry::named("granit").unwrap_err().to_string().ends_with("it has: granite"));
}
