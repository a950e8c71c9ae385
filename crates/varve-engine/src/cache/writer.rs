//! The thread that writes and deletes the prefix cache's files, so that the scheduler does not wait for the disk.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::{fs, io};

use super::file::FileName;
use crate::Result;
use crate::snapshot::Snapshot;
use crate::threads::JoinOnDrop;

/// Work for the thread. It deletes first, since that may be what makes room for the new files.
pub struct WriteJob {
    pub deletions: Vec<FileName>,
    pub files: Vec<(FileName, Arc<Snapshot>)>,
}

/// What came of a [`WriteJob`]. The thread stops at the first file that it cannot write.
pub struct WriteReport {
    pub written: Vec<FileName>,
    pub error: Option<io::Error>,
}

/// Carries out one job at a time.
pub struct Writer {
    // Fields drop in order: closing the channel ends the thread after its last job, and it is then waited for.
    jobs: Sender<WriteJob>,
    _thread: JoinOnDrop,
    reports: Receiver<WriteReport>,
    is_busy: bool,
}

impl Writer {
    pub fn start(folder: PathBuf) -> Result<Self> {
        let (jobs, queued_jobs) = mpsc::channel();
        let (report, reports) = mpsc::channel();
        let _thread = JoinOnDrop::spawn("varve-save", move || {
            for job in queued_jobs {
                // The receiver outlives this thread.
                let _ = report.send(run(job, &folder));
            }
        })?;
        Ok(Writer { jobs, _thread, reports, is_busy: false })
    }

    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    pub fn submit(&mut self, job: WriteJob) {
        self.is_busy = self.jobs.send(job).is_ok();
    }

    /// The report of the job under way, if that has finished.
    pub fn poll(&mut self) -> Option<WriteReport> {
        let report = self.reports.try_recv();
        self.is_busy &= matches!(report, Err(mpsc::TryRecvError::Empty));
        report.ok()
    }
}

fn run(job: WriteJob, folder: &Path) -> WriteReport {
    for name in job.deletions {
        // A file that stays is found again at the next start.
        let _ = fs::remove_file(folder.join(name.to_string()));
    }
    let mut written = Vec::new();
    for (name, snapshot) in job.files {
        let parts = snapshot.parts().ok_or_else(|| io::Error::other("a copy from a device is incomplete"));
        if let Err(error) = parts.and_then(|parts| name.write(folder, &parts)) {
            return WriteReport { written, error: Some(error) };
        }
        written.push(name);
    }
    WriteReport { written, error: None }
}
