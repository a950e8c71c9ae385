//! The file that has the latest result of a self-test, for the next start and for the user to post.

use std::env::consts::{ARCH, OS};
use std::fs;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use varve_os::WholeFile;

/// How a self-test has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SelfTestResult {
    /// Every part has passed.
    Passed,
    /// A part has failed.
    Failed,
    /// None has failed, but not all have run.
    Unfinished,
}

/// The report of one setup, in a file that is named after the setup's hash.
#[derive(Debug)]
pub struct SelfTestReport {
    /// All that a result holds for. It starts the file.
    pub(super) setup: String,
    path: Option<PathBuf>,
}

impl SelfTestReport {
    /// `subject` is the lines that describe what is tested. `identity` tells setups apart that have the same lines, and
    /// is not shown. Without a folder, no result is kept.
    pub fn new(folder: Option<&Path>, name_prefix: &str, subject: &str, identity: &[u8]) -> Self {
        let setup = format!("varve: {}, {OS} on {ARCH}\n{subject}", env!("CARGO_PKG_VERSION"));
        let hash = Sha256::new_with_prefix(&setup).chain_update(identity).finalize();
        let hash: String = hash[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        SelfTestReport { setup, path: folder.map(|folder| folder.join(format!("{name_prefix}{hash}.txt"))) }
    }

    /// The result that was last saved for this setup.
    pub fn result(&self) -> Option<SelfTestResult> {
        let text = fs::read_to_string(self.path.as_ref()?).ok()?;
        let all = [SelfTestResult::Passed, SelfTestResult::Failed, SelfTestResult::Unfinished];
        all.into_iter().find(|&result| text.starts_with(&self.heading(result)))
    }

    /// The file, as a message names it.
    pub fn place(&self) -> String {
        self.path.as_ref().map(|path| path.display().to_string()).unwrap_or_default()
    }

    /// Writes the file, and returns what to post: its path, or its text if it cannot be written. That only makes the
    /// next start test again.
    pub fn save(&self, result: SelfTestResult, details: &str) -> String {
        let text = self.heading(result) + details;
        if let Some(path) = &self.path {
            match path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| WholeFile::save(path, &text))
            {
                Ok(()) => return self.place(),
                Err(error) => tracing::warn!("cannot write {}: {error}", path.display()),
            }
        }
        format!("this:\n{text}")
    }

    fn heading(&self, result: SelfTestResult) -> String {
        let word = match result {
            SelfTestResult::Passed => "passed",
            SelfTestResult::Failed => "FAILED",
            SelfTestResult::Unfinished => "unfinished",
        };
        format!("{}result: {word}\n", self.setup)
    }
}
