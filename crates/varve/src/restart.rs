//! Starts the server again after its GPU was lost, as by sleep or a reset of the driver.
//!
//! CUDA keeps such an error for the life of the process, so the process is replaced.

use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use anyhow::{Result, anyhow, ensure};
use varve_gpu::driver::{self, Context};

use crate::log;

/// Set for a process that has replaced one which lost its GPU.
const VARIABLE: &str = "VARVE_RESTARTED";
/// The program must call [`probe`] when this is its first argument.
pub const PROBE_ARGUMENT: &str = "--probe-gpus";
/// How long the driver may take to come back.
const PATIENCE: Duration = Duration::from_secs(120);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

pub fn is_restarted() -> bool {
    env::var_os(VARIABLE).is_some()
}

/// Runs the same command line in place of this process, and returns only if that fails.
pub fn restart(cause: &str) -> anyhow::Error {
    tracing::warn!("a GPU was lost, so the server starts again: {cause}");
    log::flush();
    let error = match this_program() {
        Ok(mut command) => varve_os::replace_process(command.args(env::args_os().skip(1)).env(VARIABLE, "1")),
        Err(error) => error,
    };
    anyhow!("cannot start the server again: {error}")
}

/// After a restart, waits until a GPU works, since the model would otherwise be loaded on the CPU. Each trial is a
/// process of its own, because a driver that has once failed to start never tries again.
pub fn await_gpu() -> Result<()> {
    let start = Instant::now();
    while is_restarted() && !this_program()?.arg(PROBE_ARGUMENT).stdin(Stdio::null()).status()?.success() {
        ensure!(
            start.elapsed() < PATIENCE,
            "the GPU has not come back in {} s; see what nvidia-smi or rocm-smi says",
            PATIENCE.as_secs()
        );
        thread::sleep(PROBE_INTERVAL);
    }
    Ok(())
}

/// Succeeds if some GPU can be opened.
pub fn probe() -> ExitCode {
    let works = driver::gpus().unwrap_or_default().iter().any(|gpu| Context::open(gpu.index).is_ok());
    if works { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// On Linux an upgrade may have replaced the program's file, which the name that started it still leads to.
fn this_program() -> io::Result<Command> {
    let existing = env::current_exe().ok().filter(|path| path.exists());
    let program = existing.or_else(|| env::args_os().next().map(Into::into));
    Ok(Command::new(program.ok_or(io::ErrorKind::NotFound)?))
}
