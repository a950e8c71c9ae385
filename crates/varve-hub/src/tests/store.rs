//! Several models in one store.

use std::fs;
use std::path::Path;

use varve_gguf::Gguf;

use super::mock_hub::{Answer, Files, MockHub, describe, entry};
use super::quiet;
use crate::testing::SafetensorsModel;
use crate::{Hub, Store};

const SHARED: &[u8] = b"the table that both sizes have";

/// Two sizes of two shards each.
fn sizes() -> Files {
    let shards = |quant: &str| {
        [(1, quant.as_bytes()), (2, SHARED)]
            .map(|(shard, bytes)| (format!("{quant}/m-{quant}-0000{shard}-of-00002.gguf"), bytes.to_vec()))
    };
    ["Q2_0", "IQ2_XS"].into_iter().flat_map(shards).collect()
}

fn second_shard(first: &Path) -> Vec<u8> {
    fs::read(first.to_str().unwrap().replace("00001-of", "00002-of")).unwrap()
}

fn names(store: &Store) -> Vec<(String, bool)> {
    store.list().into_iter().map(|held| (held.entry.name, held.path.is_some())).collect()
}

#[test]
fn pulls_at_once_download_once_and_leave_only_the_model() {
    let home = tempfile::tempdir().unwrap();
    let server = MockHub::start(SafetensorsModel::default().files(), Vec::new());
    let pull = || {
        Store::new(home.path().into()).pull(&"owner/tiny".parse().unwrap(), &server.client(), &quiet).unwrap()
    };
    let models =
        std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(pull)).map(|thread| thread.join().unwrap()));
    assert_eq!(models, [(); 3].map(|()| pull()));
    assert_eq!(server.seen().len(), 1);
    assert_eq!(Gguf::open(&models[0]).unwrap().metadata().get::<&str>("general.name").unwrap(), "tiny");
    assert_eq!(
        fs::read_dir(models[0].parent().unwrap()).unwrap().count(),
        3,
        "the model, its checksum and its manifest"
    );
}

#[test]
fn a_shared_shard_is_fetched_once_and_outlives_either_model() {
    let home = tempfile::tempdir().unwrap();
    let server = MockHub::start(sizes(), Vec::new());
    let store = Store::new(home.path().into());
    let pull = |name: &str, hub: &Hub| store.pull(&name.parse().unwrap(), hub, &quiet).unwrap();
    let [small, large] = std::thread::scope(|scope| {
        let threads =
            ["owner/tiny:q2_0", "owner/tiny:IQ2_XS"].map(|name| scope.spawn(|| pull(name, &server.client())));
        threads.map(|thread| thread.join().unwrap())
    });
    assert_eq!(server.seen().len(), 3);
    assert_eq!(pull("Owner/Tiny:Q2_0", &Hub::new("no hub is needed", None)), small);

    let own = small.with_file_name("my notes.gguf");
    fs::write(&own, "mine").unwrap();
    store.remove("owner/tiny:Q2_0").unwrap();
    assert_eq!(crate::import::files(own.parent().unwrap()).unwrap(), std::slice::from_ref(&own));
    assert_eq!(second_shard(&large), SHARED);
    assert_eq!(names(&store), [("owner/tiny:IQ2_XS".into(), true)]);
    for name in ["owner/tiny:Q2_0", "granite", own.to_str().unwrap(), ".."] {
        assert!(store.remove(name).unwrap_err().to_string().contains("has been pulled"));
    }
    assert!(own.exists());
}

#[test]
fn a_begun_download_is_listed_and_can_be_removed() {
    let files = Files::from([("m.gguf".into(), SHARED.to_vec())]);
    let home = tempfile::tempdir().unwrap();
    let server = MockHub::start(files.clone(), vec![Answer::Cut(7), Answer::Status(403)]);
    let store = Store::new(home.path().into());
    store.pull_entry(&entry("t", &files), &server.client(), &quiet).unwrap_err();
    assert_eq!((names(&store), store.list()[0].bytes), (vec![("t".into(), false)], 7));
    store.remove("t").unwrap();
    assert_eq!(names(&store), []);
    let left = crate::import::files(&home.path().join(".transfers")).unwrap();
    assert!(left.iter().all(|path| path.extension().unwrap() == "lock"), "{left:?}");
}

#[test]
fn a_store_of_version_1_opens() {
    let manifest = r#"{"version": 1, "name": "owner/tiny:Q2_0", "summary": "", "repository": "owner/tiny",
        "revision": "abc", "quant": null, "mtp": null, "mmproj": null, "is_extra": false,
        "files": [{"name": "Q2_0/m.gguf", "size": 5, "sha256": null}]}"#;
    let home = tempfile::tempdir().unwrap();
    let store = Store::new(home.path().into());
    let folder = home.path().join("owner--tiny--q2_0");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("manifest.json"), manifest).unwrap();
    fs::write(folder.join("m.gguf"), "model").unwrap();
    assert_eq!(store.held(&"owner/tiny:Q2_0".parse().unwrap()), Some(folder.join("m.gguf")));
}

#[test]
fn a_model_with_a_manifest_of_another_version_is_left_alone() {
    let home = tempfile::tempdir().unwrap();
    let server = MockHub::start(sizes(), Vec::new());
    let store = Store::new(home.path().into());
    let model = store.pull(&"owner/tiny:Q2_0".parse().unwrap(), &server.client(), &quiet).unwrap();
    let manifest = model.with_file_name("manifest.json");
    let later = fs::read_to_string(&manifest).unwrap().replace(r#""version": 1"#, r#""version": 2"#);
    fs::write(manifest, later).unwrap();
    assert!(names(&store).is_empty() && store.remove("owner/tiny:Q2_0").is_err() && model.exists());
}

#[test]
fn hugging_faces_cache_is_used_where_it_is_intact_and_is_never_changed() {
    for (cached, requests) in [(SHARED.to_vec(), 1), (SHARED.to_ascii_uppercase(), 2)] {
        let home = tempfile::tempdir().unwrap();
        let server = MockHub::start(sizes(), Vec::new());
        let blob =
            home.path().join("hf/models--some--other/blobs").join(describe("", SHARED).sha256.unwrap());
        fs::create_dir_all(blob.parent().unwrap()).unwrap();
        fs::write(&blob, &cached).unwrap();
        let store = Store::new(home.path().join("models"));
        let mut hub = server.client();
        hub.cache = Some(home.path().join("hf"));
        let model = store.pull(&"owner/tiny:Q2_0".parse().unwrap(), &hub, &quiet).unwrap();
        assert_eq!((second_shard(&model), server.seen().len()), (SHARED.to_vec(), requests));
        store.remove("owner/tiny:Q2_0").unwrap();
        assert_eq!(fs::read(blob).unwrap(), cached);
    }
}

#[test]
fn a_hash_is_given_only_while_the_file_is_untouched() {
    let home = tempfile::tempdir().unwrap();
    let server = MockHub::start(sizes(), Vec::new());
    let store = Store::new(home.path().into());
    let model = store.pull(&"owner/tiny:Q2_0".parse().unwrap(), &server.client(), &quiet).unwrap();
    let hash = crate::checksums::verified(&model).unwrap();
    assert_eq!(Some(hash), describe("", b"Q2_0").sha256);

    // The same size and the same modification time, as `cp -p` leaves them.
    let modified = fs::metadata(&model).unwrap().modified().unwrap();
    // File times advance in ticks of up to 10 ms.
    std::thread::sleep(std::time::Duration::from_millis(20));
    fs::write(&model, "Q2_1").unwrap();
    if cfg!(unix) {
        fs::File::options().write(true).open(&model).unwrap().set_modified(modified).unwrap();
    }
    assert_eq!(crate::checksums::verified(&model), None);
}
