//! The token without which nobody can stop a server over HTTP. It lies in a file that only the server's user can read.
//!
//! The file is named after the server's address, and holds nothing else. The server has a shared lock on it until its
//! last conversation is saved, so a client can wait for that.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use varve_os::WholeFile;

/// The header of `/stop` that carries the token.
pub const HEADER: &str = "x-varve-stop-token";

fn path(folder: &Path, address: SocketAddr) -> PathBuf {
    // Windows allows no colon in a name.
    folder.join(format!("{}-{}.token", address.ip(), address.port()).replace(':', "_"))
}

/// The server's side: the file exists for as long as this does.
pub(crate) struct TokenFile {
    pub token: String,
    path: PathBuf,
    _lock: File,
}

impl TokenFile {
    pub fn create(folder: &Path, address: SocketAddr) -> io::Result<Self> {
        let random = || getrandom::u64().map_err(|error| io::Error::other(error.to_string()));
        let token = format!("{:016x}{:016x}", random()?, random()?);
        let path = path(folder, address);
        varve_os::create_private_folder(folder)?;
        // A server that was killed may have had another port.
        WholeFile::remove_abandoned_parts(folder, |name| name.ends_with(".token"));
        let mut new = WholeFile::create_with(&path, varve_os::private_file())?;
        new.write_all(token.as_bytes())?;
        new.finish()?;
        let lock = File::open(&path)?;
        lock.lock_shared()?;
        Ok(TokenFile { token, path, _lock: lock })
    }
}

impl Drop for TokenFile {
    fn drop(&mut self) {
        // The port is free while requests drain, so the file may be a new server's by now.
        if fs::read_to_string(&self.path).is_ok_and(|token| token == self.token) {
            let _ = varve_os::remove_file(&self.path);
        }
    }
}

/// The client's side: the token of a server that is running.
pub struct StopToken {
    /// The value for [`HEADER`].
    pub token: String,
    file: File,
}

impl StopToken {
    /// `None` if no server of this user listens on exactly this address.
    pub fn read(folder: &Path, address: SocketAddr) -> Option<Self> {
        let mut file = File::open(path(folder, address)).ok()?;
        // A server that was killed leaves its file behind, but no lock.
        if file.try_lock().is_ok() {
            return None;
        }
        let mut token = String::new();
        file.read_to_string(&mut token).ok()?;
        Some(StopToken { token, file })
    }

    /// Blocks until the server has stopped.
    pub fn await_exit(self) -> io::Result<()> {
        self.file.lock()
    }
}
