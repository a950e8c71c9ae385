//! The folder of models: a subfolder each, and one for locks and partial files.
//!
//! A file that several models share has a name in each of their folders, as links to one copy. A manifest
//! in each folder tells the store which files it made there, and it removes no other.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use varve_os::WholeFile;

use crate::files::{create_folder, link, lock, require_space, sha256, short_hash, write_whole};
use crate::hub::parse_url;
use crate::{Entry, Error, Hub, Name, Progress, RemoteFile, Result, catalogue, checksums, import, pieces};

const MANIFEST: &str = "manifest.json";
const MANIFEST_VERSION: u32 = 1;
const TRANSFERS: &str = ".transfers";

#[derive(Deserialize, Serialize)]
struct Manifest {
    version: u32,
    #[serde(flatten)]
    entry: Entry,
}

impl Manifest {
    /// `None` if the file is absent, damaged or of another version.
    fn read(folder: &Path) -> Option<Entry> {
        let Manifest { version, entry } =
            serde_json::from_slice(&fs::read(folder.join(MANIFEST)).ok()?).ok()?;
        (version == MANIFEST_VERSION).then_some(entry)
    }
}

/// Models that are ready to run. Several processes may use one store at once.
#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
}

/// A model of which the store has all or a part.
#[derive(Clone, Debug)]
pub struct Held {
    /// What it is.
    pub entry: Entry,
    /// Its GGUF, once that is complete.
    pub path: Option<PathBuf>,
    /// The bytes of its files, shared ones included.
    pub bytes: u64,
}

impl Store {
    /// The store in `root`, which is created when it is first written to.
    pub fn new(root: PathBuf) -> Self {
        Store { root }
    }

    /// The GGUF of a named model. The hub is asked only for what the store lacks.
    pub fn pull(&self, name: &Name, hub: &Hub, progress: Progress) -> Result<PathBuf> {
        let entry = match name {
            Name::Listed(entry) => (*entry).clone(),
            Name::Repository { repository, quant } => match self.find(&name.to_string()) {
                Some(entry) => entry,
                None => hub.look_up(name.to_string(), repository, quant.as_deref())?,
            },
        };
        self.pull_entry(&entry, hub, progress)
    }

    /// The GGUF of a named model, if the store has all of it.
    pub fn held(&self, name: &Name) -> Option<PathBuf> {
        self.complete(&self.find(&name.to_string())?)
    }

    /// The SHA-256 of a file in the store, if it was verified and the file has not been touched since.
    pub fn verified_sha256(&self, file: &Path) -> Option<[u8; 32]> {
        let hash = checksums::verified(file)?;
        let mut bytes = [0; 32];
        for (index, byte) in bytes.iter_mut().enumerate() {
            *byte = u8::from_str_radix(&hash[2 * index..][..2], 16).ok()?;
        }
        Some(bytes)
    }

    pub(crate) fn pull_entry(&self, entry: &Entry, hub: &Hub, progress: Progress) -> Result<PathBuf> {
        self.provide(entry, |model| {
            let absent = entry.files.iter().filter(|file| !self.target(entry, file).exists());
            let completed = |file: &RemoteFile| match file.sha256 {
                Some(_) => Ok(file.clone()),
                None => hub.describe(entry, &file.name),
            };
            let absent = absent.map(completed).collect::<Result<Vec<_>>>()?;
            let is_remote =
                |file: &&RemoteFile| self.twin(file).is_none() && hub.cached(entry, file).is_empty();
            let lacking =
                |file: &RemoteFile| file.size.saturating_sub(pieces::held_in(&self.partial(entry, file)));
            let remote: Vec<_> = absent.iter().filter(is_remote).collect();
            // Before the space, so that nobody clears a disk for a download that cannot start.
            remote.iter().try_for_each(|file| parse_url(&hub.file_url(entry, &file.name)).map(drop))?;
            let remote = remote.into_iter().map(lacking).fold(0, u64::saturating_add);
            // Q8_0 takes 34 bytes where a checkpoint takes 64.
            let converted = if entry.is_checkpoint() { entry.download_bytes() / 64 * 35 } else { 0 };
            require_space(&self.root, remote.saturating_add(converted))?;

            let (gigabytes, folder) = (remote as f64 / 1e9, self.folder(entry));
            tracing::info!("pulling {} into {}: {gigabytes:.1} GB to download", entry.name, folder.display());
            create_folder(&self.download_folder(entry))?;
            self.write_manifest(entry)?;
            absent.iter().try_for_each(|file| self.fetch(entry, file, hub, progress))?;
            if entry.is_checkpoint() {
                let checkpoint = self.download_folder(entry);
                write_whole(model, |partial| import::convert(&checkpoint, entry.title(), partial, progress))?;
                // Only now, so that an interrupted import costs no second download.
                let _ = fs::remove_dir_all(checkpoint);
            }
            Ok(())
        })
    }

    /// The GGUF of a folder of safetensors, imported again whenever a file there has changed.
    pub fn import(&self, checkpoint: &Path, progress: Progress) -> Result<PathBuf> {
        let checkpoint = &checkpoint.canonicalize().map_err(Error::file("read", checkpoint))?;
        let entry = Entry {
            name: format!("imported-{}", fingerprint(checkpoint)?),
            summary: checkpoint.display().to_string(),
            repository: checkpoint.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            ..Entry::default()
        };
        self.provide(&entry, |model| {
            tracing::info!("importing {} into {}", checkpoint.display(), self.folder(&entry).display());
            create_folder(&self.folder(&entry))?;
            // First, so that whatever an interrupted import leaves can be listed and removed.
            self.write_manifest(&entry)?;
            write_whole(model, |partial| import::convert(checkpoint, entry.title(), partial, progress))
                .inspect_err(|_| drop(fs::remove_file(self.folder(&entry).join(MANIFEST))))
        })
    }

    /// Every model that has been pulled or begun.
    pub fn list(&self) -> Vec<Held> {
        let describe = |entry: Entry| {
            let whole =
                self.own_files(&entry).into_iter().filter_map(|path| Some(fs::metadata(path).ok()?.len()));
            let begun = entry.files.iter().map(|file| pieces::held_in(&self.partial(&entry, file)));
            let (path, bytes) = (self.complete(&entry), whole.chain(begun).sum());
            Held { entry, path, bytes }
        };
        self.entries().into_iter().map(describe).collect()
    }

    /// Removes the files that the store made for a model. Those of other models and of the user stay.
    pub fn remove(&self, name: &str) -> Result<()> {
        let name = name.parse().map_or(name.to_owned(), |name: Name| name.to_string());
        let entry = self.find(&name).ok_or(Error::NotHeld(name))?;
        let _lock = self.lock_model(&entry)?;
        let mut files = self.own_files(&entry);
        files.extend(self.model_files(&entry).iter().map(|file| checksums::record_path(file)));
        for path in files.iter().filter(|path| path.symlink_metadata().is_ok()) {
            fs::remove_file(path).map_err(Error::file("remove", path))?;
        }
        let entries = self.entries();
        let others = entries.iter().filter(|other| other.name != entry.name);
        let wanted: Vec<_> = others.flat_map(|other| self.partials(other)).collect();
        self.partials(&entry)
            .filter(|partial| !wanted.contains(partial))
            .for_each(|partial| pieces::discard(&partial));
        // Last, so that an interrupted removal can be repeated.
        let _ = fs::remove_file(self.folder(&entry).join(MANIFEST));
        // A folder that still holds something refuses.
        let _ = [self.download_folder(&entry), self.folder(&entry)].map(fs::remove_dir);
        Ok(())
    }

    /// The path of a model. If it is absent, one process at a time may `write` it.
    fn provide(&self, entry: &Entry, write: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        if self.complete(entry).is_none() {
            let _lock = self.lock_model(entry)?;
            if self.complete(entry).is_none() {
                write(&self.model_files(entry)[0])?;
            }
        }
        Ok(self.model_files(entry).swap_remove(0))
    }

    fn fetch(&self, entry: &Entry, file: &RemoteFile, hub: &Hub, progress: Progress) -> Result<()> {
        let (partial, target) = (self.partial(entry, file), self.target(entry, file));
        let _lock = lock(&partial.with_extension("lock"))?;
        let is_intact = |path: &PathBuf| sha256(path, progress).ok() == file.sha256;
        match self.twin(file).or_else(|| hub.cached(entry, file).into_iter().find(is_intact)) {
            Some(twin) => link(&twin, &target).map(|()| pieces::discard(&partial)),
            None => {
                let hash = file.sha256.as_ref().filter(|_| !entry.is_checkpoint());
                hash.map_or(Ok(()), |hash| checksums::record(&target, hash))?;
                hub.download(&hub.file_url(entry, &file.name), file, [&partial, &target], progress)?;
                let state = fs::metadata(&target).map_err(Error::file("read", &target))?;
                hash.map_or(Ok(()), |_| checksums::mark_verified(&target, &state))
            }
        }
    }

    /// Another model's copy of a file.
    fn twin(&self, file: &RemoteFile) -> Option<PathBuf> {
        self.entries().iter().find_map(|entry| {
            let twin =
                entry.files.iter().find(|other| other.sha256.is_some() && other.sha256 == file.sha256)?;
            Some(self.target(entry, twin))
                .filter(|path| fs::metadata(path).is_ok_and(|found| found.len() == file.size))
        })
    }

    fn entries(&self) -> Vec<Entry> {
        let mut folders: Vec<_> =
            fs::read_dir(&self.root).into_iter().flatten().flatten().map(|found| found.path()).collect();
        folders.sort();
        let entry_in = |folder: PathBuf| {
            let is_here = |entry: &Entry| self.folder(entry) == folder;
            let listed =
                || catalogue().iter().find(|entry| is_here(entry) && self.complete(entry).is_some()).cloned();
            Manifest::read(&folder).filter(is_here).or_else(listed)
        };
        folders.into_iter().filter_map(entry_in).collect()
    }

    fn find(&self, name: &str) -> Option<Entry> {
        self.entries().into_iter().find(|entry| entry.name.eq_ignore_ascii_case(name))
    }

    fn write_manifest(&self, entry: &Entry) -> Result<()> {
        let manifest = Manifest { version: MANIFEST_VERSION, entry: entry.clone() };
        let json = serde_json::to_vec_pretty(&manifest).expect("an entry is plain data");
        let path = self.folder(entry).join(MANIFEST);
        WholeFile::save(&path, json).map_err(Error::file("write", &path))
    }

    fn lock_model(&self, entry: &Entry) -> Result<File> {
        lock(&self.root.join(TRANSFERS).join(format!("{}.lock", short_hash(&entry.name.to_lowercase()))))
    }

    fn complete(&self, entry: &Entry) -> Option<PathBuf> {
        let mut files = self.model_files(entry);
        files.iter().all(|path| path.exists()).then(|| files.swap_remove(0))
    }

    fn folder(&self, entry: &Entry) -> PathBuf {
        self.root.join(entry.name.to_lowercase().replace(['/', ':'], "--"))
    }

    fn download_folder(&self, entry: &Entry) -> PathBuf {
        if entry.is_checkpoint() {
            self.folder(entry).join(format!("download-{}", entry.revision))
        } else {
            self.folder(entry)
        }
    }

    fn target(&self, entry: &Entry, file: &RemoteFile) -> PathBuf {
        self.download_folder(entry).join(file.base_name())
    }

    /// Never empty.
    fn model_files(&self, entry: &Entry) -> Vec<PathBuf> {
        if entry.is_checkpoint() {
            return vec![self.folder(entry).join(format!("{}-Q8_0.gguf", entry.title()))];
        }
        entry.files.iter().map(|file| self.target(entry, file)).collect()
    }

    fn own_files(&self, entry: &Entry) -> Vec<PathBuf> {
        let mut files = self.model_files(entry);
        if entry.is_checkpoint() {
            files.push(files[0].with_added_extension("part"));
            files.extend(entry.files.iter().map(|file| self.target(entry, file)));
        }
        files
    }

    /// Models that share a file share its download too. Only a pinned hash is known without the hub.
    fn partial(&self, entry: &Entry, file: &RemoteFile) -> PathBuf {
        let pinned = entry.files.iter().find(|own| own.name == file.name).and_then(|own| own.sha256.clone());
        let key = pinned
            .unwrap_or_else(|| short_hash(&format!("{} {} {}", entry.repository, entry.revision, file.name)));
        self.root.join(TRANSFERS).join(format!("{key}.part"))
    }

    fn partials(&self, entry: &Entry) -> impl Iterator<Item = PathBuf> {
        entry.files.iter().map(|file| self.partial(entry, file))
    }
}

/// A short hash of the paths, sizes and dates of a folder's files.
fn fingerprint(folder: &Path) -> Result<String> {
    let describe = |path: &PathBuf| {
        let file = fs::metadata(path).map_err(Error::file("read", path))?;
        Ok(format!("{path:?} {} {:?}\n", file.len(), file.modified().ok()))
    };
    Ok(short_hash(&import::files(folder)?.iter().map(describe).collect::<Result<String>>()?))
}
