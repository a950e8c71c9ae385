//! The folder of models: one subfolder each, with its GGUF and a lock.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::download::hex;
use crate::{Entry, Error, Hub, Progress, Result, import};

/// Models that are ready to run. Several processes may use one store at once.
#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    /// The store in `root`, which is created when it is first written to.
    pub fn new(root: PathBuf) -> Self {
        Store { root }
    }

    /// The GGUF of a catalogue entry, downloaded and imported first if it is absent.
    pub fn pull(&self, entry: &Entry, hub: &Hub, progress: Progress) -> Result<PathBuf> {
        let folder = self.root.join(&entry.name);
        let checkpoint = folder.join(format!("download-{}", entry.revision));
        let model = provide(&folder, entry.title(), |partial| {
            let gigabytes = entry.files.iter().map(|file| file.size).sum::<u64>() as f64 / 1e9;
            tracing::info!("pulling {} ({gigabytes:.1} GB) into {}", entry.repository, folder.display());
            fs::create_dir_all(&checkpoint).map_err(Error::file("create", &checkpoint))?;
            entry.files.iter().try_for_each(|file| hub.download(entry, file, &checkpoint, progress))?;
            import::convert(&checkpoint, entry.title(), partial, progress)
        })?;
        // Only now, so that an interrupted import costs no second download. Usually it is gone already.
        let _ = fs::remove_dir_all(&checkpoint);
        Ok(model)
    }

    /// The GGUF of a folder of safetensors, imported again whenever a file there has changed.
    pub fn import(&self, checkpoint: &Path, progress: Progress) -> Result<PathBuf> {
        let checkpoint = &checkpoint.canonicalize().map_err(Error::file("read", checkpoint))?;
        let title = checkpoint.file_name().unwrap_or_default().to_string_lossy();
        let folder = self.root.join(format!("imported-{}", fingerprint(checkpoint)?));
        provide(&folder, &title, |partial| {
            tracing::info!("importing {} into {}", checkpoint.display(), folder.display());
            import::convert(checkpoint, &title, partial, progress)
        })
    }
}

/// The path of a model in `folder`. If it is absent, one process at a time may `write` it.
fn provide(folder: &Path, title: &str, write: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let model = folder.join(format!("{title}-Q8_0.gguf"));
    if model.exists() {
        return Ok(model);
    }
    let _lock = lock(folder)?;
    if !model.exists() {
        let partial = model.with_added_extension("part");
        write(&partial).inspect_err(|_| drop(fs::remove_file(&partial)))?;
        fs::rename(&partial, &model).map_err(Error::file("create", &model))?;
    }
    Ok(model)
}

/// The system releases the lock when its holder ends, however that happens.
fn lock(folder: &Path) -> Result<File> {
    fs::create_dir_all(folder).map_err(Error::file("create", folder))?;
    let path = folder.join("lock");
    let file = File::create(&path).map_err(Error::file("create", &path))?;
    let locked = match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            tracing::info!("waiting for another process that is writing to {}", folder.display());
            file.lock()
        }
        attempt => attempt.map_err(Into::into),
    };
    locked.map_err(Error::file("lock", &path))?;
    Ok(file)
}

/// A short hash of the paths, sizes and dates of a folder's files.
fn fingerprint(folder: &Path) -> Result<String> {
    let mut hash = Sha256::new();
    for path in import::files(folder)? {
        let file = fs::metadata(&path).map_err(Error::file("read", &path))?;
        hash.update(format!("{path:?} {} {:?}\n", file.len(), file.modified().ok()));
    }
    Ok(hex(&hash.finalize()[..8]))
}
