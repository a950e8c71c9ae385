//! The message for a single answer: the PROMPT argument, piped text, or both.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::text_file;

/// A pipe that stays open for longer than this may have been inherited by accident.
const EXPLAIN_WAIT_AFTER: Duration = Duration::from_secs(2);

/// The prompt followed by any piped text. A terminal is not read, so this is `None` for one without a prompt.
pub fn message(prompt: Option<&str>) -> Result<Option<String>> {
    if io::stdin().is_terminal() {
        return Ok(prompt.map(String::from));
    }
    let Some(prompt) = prompt else { return whole_input().map(Some) };
    let piped = read_pipe()?;
    let parts: Vec<&str> = [prompt, &piped].into_iter().filter(|part| !part.is_empty()).collect();
    Ok(Some(parts.join("\n\n")))
}

/// All of standard input, which must not be empty.
pub fn whole_input() -> Result<String> {
    let text = text_file::read(None)?;
    ensure!(
        !text.is_empty(),
        "standard input is empty; give a PROMPT after the model, or start a chat from a terminal"
    );
    Ok(text)
}

/// Waits for the pipe's end however long that takes, because a slow writer's text must not be dropped.
fn read_pipe() -> Result<String> {
    let (done, is_done) = mpsc::channel::<()>();
    thread::spawn(move || {
        if is_done.recv_timeout(EXPLAIN_WAIT_AFTER) == Err(RecvTimeoutError::Timeout) {
            let nothing = if cfg!(windows) { "NUL" } else { "/dev/null" };
            tracing::info!(
                "waiting for the end of the piped text; if there is none, add < {nothing} to the command"
            );
        }
    });
    let text = text_file::read(None);
    drop(done);
    text
}
