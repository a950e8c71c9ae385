//! A store whose files, folders or repository have changed behind its back.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};

use tempfile::TempDir;

use super::mock_hub::{client, describe, entry};
use super::quiet;
use crate::testing::{Files, answer_as_hub, message, serve};
use crate::{Hub, Result, Store};

const FIRST: &str = "m-00001-of-00002.gguf";
const SECOND: &str = "m-00002-of-00002.gguf";

fn shards(first: &str, second: &str) -> Files {
    Files::from([(FIRST.into(), first.into()), (SECOND.into(), second.into())])
}

/// A hub, and the name and first byte of each download from it.
fn hub_at(commit: &'static str, files: Files) -> (Hub, Receiver<String>) {
    let (log, downloads) = mpsc::channel();
    let url = serve(move |request| {
        if let Some(range) = request.range() {
            let _ = log.send(format!("{}@{}", request.path.rsplit('/').next().unwrap(), range.start));
        }
        answer_as_hub(request, commit, &files)
    });
    (client(&url), downloads)
}

struct Home {
    folder: TempDir,
    store: Store,
}

impl Home {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        Home { store: Store::new(folder.path().into()), folder }
    }

    /// A copy of the store that release 0.1.0 wrote, with `owner/whole` and a third of `owner/tiny`.
    fn of_first_release() -> Self {
        let home = Home::new();
        let released = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/home-0.1.0/models");
        for folder in [".transfers", "owner--tiny", "owner--whole"] {
            fs::create_dir(home.path(folder)).unwrap();
            for file in crate::import::files(&released.join(folder)).unwrap() {
                fs::copy(&file, home.path(folder).join(file.file_name().unwrap())).unwrap();
            }
        }
        home
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn pull(&self, name: &str, hub: &Hub) -> Result<PathBuf> {
        self.store.pull(&name.parse().unwrap(), hub, &quiet)
    }
}

/// The file of which the released store holds the first 1000 bytes.
fn begun_file() -> Files {
    Files::from([("m.gguf".into(), (0..3000).map(|at| (at * at / 7) as u8).collect())])
}

#[test]
fn the_manifests_and_the_journal_of_the_first_release_open_whole() {
    let home = Home::of_first_release();
    let listed: Vec<_> = home.store.list().into_iter().map(|held| (held.entry.name, held.bytes)).collect();
    assert_eq!(listed, [("owner/tiny".into(), 1000), ("owner/whole".into(), 13)]);
    let whole = home.pull("owner/whole", &client("no hub")).unwrap();
    assert_eq!(crate::checksums::verified(&whole), None);
    home.store.verify(&"owner/whole".parse().unwrap(), &quiet).unwrap();
    let hash = crate::checksums::verified(&whole);
    assert_eq!(hash, describe("", b"a whole model").sha256);

    // The bytes are kept even if their commit is gone.
    for commit in ["abc123", "squashed"] {
        let home = Home::of_first_release();
        let (hub, downloads) = hub_at(commit, begun_file());
        assert_eq!(fs::read(home.pull("owner/tiny", &hub).unwrap()).unwrap(), begun_file()["m.gguf"]);
        assert_eq!(Vec::from_iter(downloads.try_iter()), ["m.gguf@1000"]);
    }
}

#[test]
fn a_wrong_hash_in_the_manifest_of_an_unfinished_pull_is_corrected() {
    let home = Home::of_first_release();
    let manifest = home.path("owner--tiny/manifest.json");
    let right = describe("", &begun_file()["m.gguf"]).sha256.unwrap();
    fs::write(&manifest, fs::read_to_string(&manifest).unwrap().replace(&right, &"f".repeat(64))).unwrap();
    let model = home.pull("owner/tiny", &hub_at("abc123", begun_file()).0).unwrap();
    assert_eq!(fs::read(model).unwrap(), begun_file()["m.gguf"]);
}

#[test]
fn files_of_another_version_are_neither_overwritten_nor_removed() {
    let home = Home::of_first_release();
    let (hub, _) = hub_at("abc123", begun_file());
    let manifest = home.path("owner--tiny/manifest.json");
    let own = fs::read_to_string(&manifest).unwrap();
    let later = own.replace(r#""version": 1"#, r#""version": 2"#);
    fs::write(&manifest, &later).unwrap();
    for outcome in [home.pull("owner/tiny", &hub).map(drop), home.store.remove("owner/tiny")] {
        assert!(outcome.unwrap_err().to_string().contains("it has version 2"));
    }
    assert_eq!(fs::read_to_string(&manifest).unwrap(), later);

    fs::write(&manifest, own).unwrap();
    let partial =
        home.path(&format!(".transfers/{}.part", describe("", &begun_file()["m.gguf"]).sha256.unwrap()));
    fs::write(partial.with_added_extension("pieces"), b"VRDL\x02\0\0\0").unwrap();
    assert_eq!(fs::read(home.pull("owner/tiny", &hub).unwrap()).unwrap(), begun_file()["m.gguf"]);
    assert_eq!(fs::read(partial).unwrap(), begun_file()["m.gguf"][..1000]);
}

#[test]
fn a_dropped_commit_is_never_mixed_with_the_next() {
    for (first, expected) in [("one", &[SECOND][..]), ("uno", &[FIRST, SECOND])] {
        let home = Home::new();
        let failing = serve(|request| match request.range() {
            Some(_) if request.path.ends_with(SECOND) => message(403, "", &[]),
            _ => answer_as_hub(request, "old", &shards("one", "two")),
        });
        home.pull("owner/tiny", &client(&failing)).unwrap_err();
        let (hub, downloads) = hub_at("new", shards(first, "dos"));
        let model = home.pull("owner/tiny", &hub).unwrap();
        assert_eq!(
            [&model, &model.with_file_name(SECOND)].map(|path| fs::read_to_string(path).unwrap()),
            [first, "dos"]
        );
        assert_eq!(
            Vec::from_iter(downloads.try_iter()),
            Vec::from_iter(expected.iter().map(|name| format!("{name}@0")))
        );
    }
}

#[test]
fn a_pinned_model_outlives_its_commit_only_with_the_same_files() {
    let pinned = entry("t", &shards("one", "two"));
    let pull =
        |second| Home::new().store.pull_entry(&pinned, &hub_at("new", shards("one", second)).0, &quiet);
    pull("two").unwrap();
    assert!(pull("dos").unwrap_err().to_string().contains("RevisionNotFound"));
}

#[test]
fn a_file_that_was_cut_short_is_fetched_again_and_a_changed_one_is_kept() {
    let home = Home::new();
    let (hub, _) = hub_at("abc", begun_file());
    let model = home.pull("owner/tiny", &hub).unwrap();
    fs::write(&model, "GGUF").unwrap();
    assert_eq!(home.store.list()[0].path, None);
    assert_eq!(fs::read(home.pull("owner/tiny", &hub).unwrap()).unwrap(), begun_file()["m.gguf"]);

    // File times advance in ticks of up to 10 ms.
    std::thread::sleep(std::time::Duration::from_millis(20));
    fs::write(&model, [7; 3000]).unwrap();
    let error = home.store.verify(&"owner/tiny".parse().unwrap(), &quiet).unwrap_err().to_string();
    assert!(error.contains("`varve rm owner/tiny`"), "{error}");
    assert_eq!(fs::read(&model).unwrap(), [7; 3000]);
    assert_eq!(fs::read(home.pull("owner/twin", &hub).unwrap()).unwrap(), begun_file()["m.gguf"]);
}

#[test]
fn a_name_is_stored_as_it_was_published() {
    let name = "Q8_0/My 模型 (50%) #1.GGUF";
    let home = Home::new();
    let (hub, _) = hub_at("abc", Files::from([(name.into(), b"weights".into())]));
    assert_eq!(
        home.pull("owner/tiny:q8_0", &hub).unwrap(),
        home.path("owner--tiny--q8_0/My 模型 (50%) #1.GGUF")
    );
}

#[cfg(unix)]
mod links {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_model_folder_may_be_a_link_to_another_disk() {
        // Where there is no second file system at hand, the link is still followed.
        let disk = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
        let home = Home::of_first_release();
        let (hub, _) = hub_at("abc123", begun_file());
        fs::copy(home.path("owner--tiny/manifest.json"), disk.path().join("manifest.json")).unwrap();
        fs::remove_dir_all(home.path("owner--tiny")).unwrap();
        symlink(&disk, home.path("owner--tiny")).unwrap();
        // First the download that was begun in the store, then one that starts on the other disk.
        for _ in 0..2 {
            home.pull("owner/tiny", &hub).unwrap();
            assert_eq!(fs::read(disk.path().join("m.gguf")).unwrap(), begun_file()["m.gguf"]);
            home.store.remove("owner/tiny").unwrap();
            assert_eq!(fs::read_dir(&disk).unwrap().count(), 0);
        }
        drop(disk);
        assert!(home.pull("owner/tiny", &hub).unwrap_err().to_string().contains("connect its disk"));
    }

    #[test]
    fn the_last_copy_goes_to_the_models_that_link_to_it() {
        let home = Home::new();
        let (hub, _) = hub_at("abc", begun_file());
        let [first, second, third] = ["o/a", "o/b", "o/c"].map(|name| home.pull(name, &hub).unwrap());
        for link in [&second, &third] {
            fs::remove_file(link).unwrap();
            symlink(&first, link).unwrap();
        }
        fs::write(third.with_file_name("manifest.json"), r#"{"version": 2}"#).unwrap();

        // A model on a disk that is unplugged may link to it too.
        symlink("/no such disk", home.path("o--d")).unwrap();
        assert!(home.store.remove("o/a").unwrap_err().to_string().contains("connect its disk"));
        assert!(first.exists());
        fs::remove_file(home.path("o--d")).unwrap();

        for (name, removed) in [("o/a", &first), ("o/b", &second)] {
            home.store.remove(name).unwrap();
            assert!(!removed.parent().unwrap().exists());
            assert_eq!(fs::read(&third).unwrap(), begun_file()["m.gguf"]);
        }
    }
}
