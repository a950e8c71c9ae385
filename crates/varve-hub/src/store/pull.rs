//! Fills the store from a hub.

use std::fs;
use std::path::PathBuf;

use super::{Store, is_whole, manifest};
use crate::files::{create_folder, link, move_file, require_reachable, require_space, sha256};
use crate::hub::MAIN_BRANCH;
use crate::{Entry, Error, Hub, Name, Progress, RemoteFile, Result, checksums, partial_file};

impl Store {
    /// The GGUF of a named model. The hub is asked only for what the store lacks.
    pub fn pull(&self, name: &Name, hub: &Hub, progress: Progress) -> Result<PathBuf> {
        let (repository, quant) = match name {
            Name::Listed(entry) => return self.pull_entry(entry, hub, progress),
            Name::Repository { repository, quant } => (repository, quant.as_deref()),
        };
        if let Some(path) = self.held(name) {
            return Ok(path);
        }
        let name = name.to_string();
        require_reachable(&self.folder(&name))?;
        let _lock = self.lock_model(&name)?;
        let look_up = || hub.look_up(name.clone(), repository, quant);
        let entry = match self.find(&name) {
            Some(begun) if self.complete(&begun)?.is_none() => self.update(&begun, hub, look_up)?,
            Some(finished) => finished,
            None => look_up()?,
        };
        if self.complete(&entry)?.is_none() {
            self.download_model(&entry, &entry.revision, hub, progress)?;
        }
        Ok(self.model_files(&entry).swap_remove(0))
    }

    /// Pulls a model whose files are pinned. If its commit is gone, the main branch serves where it has the same files.
    pub(crate) fn pull_entry(&self, entry: &Entry, hub: &Hub, progress: Progress) -> Result<PathBuf> {
        self.provide(entry, || match self.download_model(entry, &entry.revision, hub, progress) {
            Err(Error::NotFound { .. }) if main_branch_has(entry, hub) => {
                tracing::info!(
                    "{} no longer has commit {}; using its main branch",
                    entry.repository,
                    entry.revision
                );
                self.download_model(entry, MAIN_BRANCH, hub, progress)
            }
            outcome => outcome,
        })
    }

    /// Asks the hub again about what an unfinished pull lacks, and moves to the present commit if its own is gone.
    fn update(&self, begun: &Entry, hub: &Hub, look_up: impl Fn() -> Result<Entry>) -> Result<Entry> {
        let mut entry = begun.clone();
        for (index, file) in begun.files.iter().enumerate() {
            if is_whole(&self.target(begun, file), Some(file.size))? {
                continue;
            }
            match hub.describe(begun, &file.name) {
                // The manifest may hold the ETag of a CDN, with which no download could ever succeed.
                Ok(fresh) if file.sha256.is_some() && fresh.sha256.is_some() => entry.files[index] = fresh,
                Ok(_) => {}
                Err(missing @ Error::NotFound { .. }) => {
                    entry = look_up()?;
                    if entry.revision == begun.revision {
                        return Err(missing);
                    }
                    let Entry { repository, revision, .. } = begun;
                    tracing::warn!(
                        "{repository} no longer has commit {revision}; pulling {} instead",
                        entry.revision
                    );
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        if entry.revision != begun.revision || entry.files != begun.files {
            self.carry_over(begun, &entry)?;
        }
        Ok(entry)
    }

    /// Keeps the files of `old` that `new` has too, and removes the others, so that two commits are never mixed.
    fn carry_over(&self, old: &Entry, new: &Entry) -> Result<()> {
        let successor = |file: &RemoteFile| {
            new.files.iter().find(|other| match file.sha256 {
                Some(_) => other.sha256 == file.sha256,
                None => *other == file && old.revision == new.revision,
            })
        };
        for file in old.files.iter().filter(|file| successor(file).is_none()) {
            self.remove_download(old, file)?;
        }
        create_folder(&self.download_folder(new))?;
        for file in &old.files {
            let source = self.target(old, file);
            let target = successor(file).map(|successor| self.target(new, successor));
            if let Some(target) = target.filter(|target| *target != source && source.exists()) {
                self.detach_links_to(&source)?;
                move_file(&source, &target)?;
                self.remove_file(&source)?;
            }
        }
        if old.is_checkpoint() && old.revision != new.revision {
            // This fails, as it should, if the folder still holds something.
            let _ = fs::remove_dir(self.download_folder(old));
        }
        manifest::write(&self.folder(&new.name), new)
    }

    /// Gets what the store lacks of a model from `revision`. The caller holds the model's lock.
    fn download_model(&self, entry: &Entry, revision: &str, hub: &Hub, progress: Progress) -> Result<()> {
        let folder = self.folder(&entry.name);
        manifest::read(&folder, &entry.name)?;
        let mut source = Entry { revision: revision.to_owned(), ..entry.clone() };
        let mut absent = Vec::new();
        for (index, file) in entry.files.iter().enumerate() {
            if !is_whole(&self.target(entry, file), Some(file.size))? {
                if file.sha256.is_none() {
                    source.files[index] = hub.describe(&source, &file.name)?;
                }
                absent.push(source.files[index].clone());
            }
        }
        let is_remote =
            |file: &&RemoteFile| self.identical_files(file).is_empty() && hub.cached(entry, file).is_empty();
        let remote: Vec<_> = absent.iter().filter(is_remote).collect();
        // This is checked before the free space, so that nobody clears a disk for a download that cannot start.
        if !remote.is_empty() {
            hub.checked_endpoint()?;
            self.header_check.map_or(Ok(()), |check| hub.check_headers(&source, check))?;
        }
        let lacking = |file: &RemoteFile| {
            file.size.saturating_sub(partial_file::downloaded_bytes(&self.partial(entry, file)))
        };
        let remote_bytes = remote.into_iter().map(lacking).fold(0, u64::saturating_add);
        // Q8_0 takes 34 bytes where a checkpoint takes 64.
        let converted_bytes = if entry.is_checkpoint() { entry.download_bytes() / 64 * 35 } else { 0 };
        require_space(&folder, remote_bytes.saturating_add(converted_bytes))?;

        let gigabytes = remote_bytes as f64 / 1e9;
        tracing::info!("pulling {} into {}: {gigabytes:.1} GB to download", entry.name, folder.display());
        let unchecked: Vec<_> =
            absent.iter().filter(|file| file.sha256.is_none()).map(RemoteFile::base_name).collect();
        if !unchecked.is_empty() {
            tracing::warn!(
                "the hub gives no SHA-256 for {}, so the contents cannot be checked, only the size",
                unchecked.join(", ")
            );
        }
        create_folder(&self.download_folder(entry))?;
        manifest::write(&folder, entry)?;
        for file in &absent {
            self.fetch(entry, file, &hub.file_url(&source, &file.name), hub, progress)?;
        }
        if entry.is_checkpoint() {
            self.convert(entry, &self.download_folder(entry), progress)?;
            // Only now, so that an interrupted import costs no second download. `rm` removes what stays.
            for file in &entry.files {
                let _ = self.remove_download(entry, file);
            }
            let _ = fs::remove_dir(self.download_folder(entry));
        }
        Ok(())
    }

    /// Gets one file: from another model, from Hugging Face's cache, or from `url`.
    fn fetch(
        &self,
        entry: &Entry,
        file: &RemoteFile,
        url: &str,
        hub: &Hub,
        progress: Progress,
    ) -> Result<()> {
        let _lock = self.lock_file(entry, file)?;
        let partial = self.partial(entry, file);
        let target = self.target(entry, file);
        if target.exists() {
            tracing::warn!("{} is cut short; getting it again", target.display());
        }
        // A checkpoint's files are removed after the import, so their hashes are not worth keeping.
        let kept_hash = file.sha256.as_ref().filter(|_| !entry.is_checkpoint());
        kept_hash.map_or(Ok(()), |hash| checksums::record(&target, hash))?;

        let identical_files = self.identical_files(file);
        let mut verified: Vec<PathBuf> =
            identical_files.iter().filter(|copy| checksums::verified(copy) == file.sha256).cloned().collect();
        let is_intact = |path: &PathBuf| sha256(path, progress).ok() == file.sha256;
        let hash_others = || identical_files.into_iter().chain(hub.cached(entry, file)).find(is_intact);
        match verified.first().cloned().or_else(hash_others) {
            Some(copy) => {
                link(&copy, &target)?;
                partial_file::discard(&partial);
            }
            None => hub.download(url, file, &partial, &target, progress)?,
        }
        // A new hard link counts as a change of the file under each of its names.
        verified.extend(kept_hash.map(|_| target));
        verified.iter().for_each(|path| checksums::mark_verified(path, None));
        Ok(())
    }

    /// Other models' copies of a file, going by their manifests and sizes.
    fn identical_files(&self, file: &RemoteFile) -> Vec<PathBuf> {
        let copy_in = |entry: &Entry| {
            let copy =
                entry.files.iter().find(|other| other.sha256.is_some() && other.sha256 == file.sha256)?;
            Some(self.target(entry, copy))
                .filter(|path| fs::metadata(path).is_ok_and(|found| found.len() == file.size))
        };
        self.entries().iter().filter_map(copy_in).collect()
    }
}

/// Whether the repository's main branch has every file of a pinned model, as far as the hub tells.
fn main_branch_has(entry: &Entry, hub: &Hub) -> bool {
    let main = Entry { revision: MAIN_BRANCH.to_owned(), ..entry.clone() };
    let is_there = |file: &RemoteFile| {
        let is_same = |found: RemoteFile| {
            found.size == file.size && (found.sha256.is_none() || found.sha256 == file.sha256)
        };
        file.sha256.is_some() && hub.describe(&main, &file.name).is_ok_and(is_same)
    };
    entry.files.iter().all(is_there)
}
