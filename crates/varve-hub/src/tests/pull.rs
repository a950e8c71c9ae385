//! One file, from a server that misbehaves.

use std::fs;
use std::io::{Cursor, Write};

use tempfile::TempDir;
use zip::write::{SimpleFileOptions, ZipWriter};

use super::mock_hub::Answer::{self, *};
use super::mock_hub::{Files, MockHub, describe, entry};
use super::quiet;
use crate::{Entry, Hub, NvrtcWheel, Result, Store};

const SIZE: usize = 10_500;
const PIECE: u64 = 1000;

fn files() -> Files {
    Files::from([("m.gguf".into(), (0..SIZE).map(|at| (at * at / 7) as u8).collect())])
}

struct Setup {
    home: TempDir,
    server: MockHub,
    hub: Hub,
    entry: Entry,
}

impl Setup {
    fn new(script: Vec<Answer>) -> Self {
        let server = MockHub::start(files(), script);
        Setup {
            home: tempfile::tempdir().unwrap(),
            hub: server.client(),
            server,
            entry: entry("t", &files()),
        }
    }

    fn in_pieces(script: Vec<Answer>) -> Self {
        let mut setup = Self::new(script);
        setup.hub.chunk_bytes = PIECE;
        setup
    }

    /// Succeeds only with the right bytes, and fails only with no file under the final name.
    fn pull(&self) -> Result<()> {
        let outcome = Store::new(self.home.path().to_owned()).pull_entry(&self.entry, &self.hub, &quiet);
        let found = fs::read(self.home.path().join("t/m.gguf")).ok();
        assert!(found == outcome.as_ref().ok().and(files().remove("m.gguf")));
        outcome.map(drop)
    }

    fn fails(&self, cause: &str) {
        let error = self.pull().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }

    fn starts(&self) -> Vec<usize> {
        self.server.seen().iter().map(|seen| seen.range.start).collect()
    }
}

#[test]
fn a_download_outlasts_cuts_refusals_and_ignored_ranges() {
    let setup = Setup::new([vec![Status(429)], vec![Cut(100); 6], vec![Status(503), IgnoreRange]].concat());
    setup.pull().unwrap();
    assert_eq!(setup.starts(), [0, 0, 100, 200, 300, 400, 500, 600, 600]);
}

#[test]
fn pieces_that_are_cut_go_on_where_they_stopped() {
    let setup = Setup::in_pieces(vec![Cut(300), Correct, Cut(0), Cut(450)]);
    setup.pull().unwrap();
    let seen = setup.server.seen();
    let sent = 300 + seen[1].range.len() + 450 + seen[4..].iter().map(|seen| seen.range.len()).sum::<usize>();
    assert_eq!((sent, seen.len()), (SIZE, 14));
}

#[test]
fn a_server_without_ranges_is_read_in_one_go() {
    let setup = Setup::in_pieces([vec![Cut(300), Correct], vec![IgnoreRange; 20]].concat());
    setup.pull().unwrap();
    let seen = setup.server.seen();
    assert_eq!(seen.iter().filter(|seen| seen.range.len() > PIECE as usize).count(), 1, "{seen:?}");
}

#[test]
fn a_later_run_resumes_and_starts_over_if_the_part_is_damaged() {
    for (damaged, later_starts) in [(false, &[100][..]), (true, &[100, 0])] {
        let setup = Setup::new([vec![Cut(100)], vec![Status(500); 4]].concat());
        setup.fails("again to resume");
        if damaged {
            let hash = setup.entry.files[0].sha256.as_ref().unwrap();
            fs::write(setup.home.path().join(format!(".transfers/{hash}.part")), [9; 100]).unwrap();
        }
        setup.pull().unwrap();
        assert_eq!(setup.starts()[5..], *later_starts);
    }
}

#[test]
fn a_lasting_fault_is_named_at_once_and_spoils_nothing() {
    for (answer, cause) in
        [(Status(401), "HF_TOKEN"), (Status(400), "400"), (Corrupt, "SHA-256"), (WebPage, "6 bytes")]
    {
        let setup = Setup::new(vec![answer]);
        setup.fails(cause);
        setup.pull().unwrap();
        assert_eq!(setup.starts(), [0, 0]);
    }
}

#[test]
fn a_bad_endpoint_is_named_however_little_room_the_disk_has() {
    for size in [SIZE as u64, 1 << 60] {
        let mut setup = Setup { hub: Hub::new("no address", None), ..Setup::new(Vec::new()) };
        setup.entry.files[0].size = size;
        setup.fails("HF_ENDPOINT must be");
    }
}

#[test]
fn a_file_without_a_pinned_hash_is_checked_against_the_hubs() {
    let mut setup = Setup::new(vec![Corrupt]);
    setup.entry.files[0].sha256 = None;
    setup.fails("SHA-256");
    setup.pull().unwrap();
}

#[test]
fn a_disk_without_room_is_named_before_any_request() {
    let mut setup = Setup::new(Vec::new());
    setup.entry.files[0].size = 1 << 60;
    setup.fails("GB free");
    assert_eq!(setup.server.seen(), []);
}

#[test]
fn a_redirect_keeps_the_range_and_drops_the_token() {
    let mirror = MockHub::start(files(), Vec::new());
    let setup = Setup::new(vec![Cut(100), RedirectTo(mirror.endpoint.clone())]);
    setup.pull().unwrap();
    assert_eq!(setup.server.seen()[1].authorization.as_deref(), Some("Bearer secret"));
    let [seen] = &mirror.seen()[..] else { panic!("the mirror is asked once") };
    assert_eq!((&seen.range, &seen.authorization), (&(100..SIZE), &None));
}

#[test]
fn only_the_libraries_and_the_licence_come_out_of_a_wheel() {
    let kept = ["License.txt", "libnvrtc-builtins.so.13.0", "libnvrtc.so.13"];
    let mut wheel = ZipWriter::new(Cursor::new(Vec::new()));
    for name in kept.into_iter().rev().chain(["libnvrtc.alt.so.13", "nvrtc.h"]) {
        wheel.start_file(format!("nvidia/cu13/lib/{name}"), SimpleFileOptions::default()).unwrap();
        wheel.write_all(name.as_bytes()).unwrap();
    }
    let bytes = wheel.finish().unwrap().into_inner();
    let wheel = NvrtcWheel { major: 13, file: describe("ab/n.whl", &bytes) };
    let index = MockHub::start(Files::from([("ab/n.whl".into(), bytes)]), vec![Corrupt]).client();
    let folder = tempfile::tempdir().unwrap();
    assert!(wheel.install_from(&index, folder.path(), &quiet).unwrap_err().to_string().contains("SHA-256"));
    // Whoever finds the compiler fetches nothing more, so it must not be there until all else is.
    for name in &kept[..2] {
        let obstacle = folder.path().join(name);
        let _ = fs::remove_file(&obstacle);
        fs::create_dir(&obstacle).unwrap();
        assert!(
            wheel.install_from(&index, folder.path(), &quiet).is_err()
                && !folder.path().join(kept[2]).exists()
        );
        fs::remove_dir(obstacle).unwrap();
    }
    fs::write(folder.path().join("libnvrtc.so.13.part"), "what a kill has left").unwrap();
    wheel.install_from(&index, folder.path(), &quiet).unwrap();
    let contents = crate::import::files(folder.path()).unwrap().into_iter().flat_map(fs::read_to_string);
    assert_eq!(contents.filter(|text| !text.is_empty()).collect::<Vec<_>>(), kept);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn volta_and_older_drivers_get_nvrtc_12() {
    let major = |(driver, gpu)| NvrtcWheel::for_driver(driver, gpu).unwrap().major;
    assert_eq!([(13, 86), (14, 120), (13, 70), (12, 120)].map(major), [13, 13, 12, 12]);
}
