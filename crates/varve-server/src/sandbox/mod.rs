//! Tries a grammar or a chat template in a child process, which can be stopped at a limit of time or memory.
//!
//! A few hundred bytes of schema can keep llguidance busy for hours and take all memory, and a thread cannot be
//! stopped. What the child has compiled within the limits is safe to compile again in the server. The child is this
//! same program, started with [`ARGUMENT`]. It reads its input from stdin, and writes its objection, if any, to stdout.

mod grammar_trial;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use varve_text::{Chat, ChatTemplate};

use crate::grammar_limits::COMPILER_STACK_BYTES;
use grammar_trial::explore;

/// A program that calls [`serve`](crate::serve) must call [`main`] instead when this is its first argument.
pub const ARGUMENT: &str = "--sandbox";

const MAX_TIME: Duration = Duration::from_secs(2);
const MAX_BYTES: u64 = 256 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub(crate) enum Subject {
    Grammar,
    Template,
}

impl Subject {
    fn name(self) -> &'static str {
        match self {
            Subject::Grammar => "grammar",
            Subject::Template => "template",
        }
    }

    fn examine(self, input: String) -> Result<(), String> {
        match self {
            Subject::Grammar => explore(input),
            Subject::Template => {
                let mut chat = Chat::default();
                chat.push("user", "Hello.");
                // Only the cost matters here. The server reports other faults, with the model's own variables set.
                drop(ChatTemplate::parse(&input).and_then(|template| template.render(&chat)));
                Ok(())
            }
        }
    }
}

/// The outer error means that there is no verdict, and the inner one says what is wrong with the input.
pub(crate) fn check(
    subject: Subject,
    input: String,
    is_cancelled: &dyn Fn() -> bool,
) -> io::Result<Result<(), String>> {
    // The program of a test harness or a fuzzer does not know the argument.
    if cfg!(any(test, fuzzing)) {
        return Ok(subject.examine(input));
    }
    // On Linux this link still leads to the running program after an upgrade has replaced its file.
    let program =
        if cfg!(target_os = "linux") { PathBuf::from("/proc/self/exe") } else { env::current_exe()? };
    let mut command = Command::new(program);
    command
        .args([ARGUMENT, subject.name()])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut child = command.spawn()?;
    // If the child dies before it has read everything, its status shows that.
    drop(child.stdin.take().expect("stdin is a pipe").write_all(input.as_bytes()));
    while child.try_wait()?.is_none() {
        if is_cancelled() {
            child.kill()?;
            child.wait()?;
            return Err(io::Error::other("the request was cancelled"));
        }
        thread::sleep(POLL_INTERVAL);
    }
    let output = child.wait_with_output()?;
    Ok(if output.status.success() {
        Ok(())
    } else if output.stdout.is_empty() {
        Err(format!("it needs more memory or stack than there is ({})", output.status))
    } else {
        Err(String::from_utf8_lossy(&output.stdout).into_owned())
    })
}

/// The child's side. It keeps to the limits by itself, so it also ends when the server has been killed.
pub fn main() -> ExitCode {
    match watch() {
        Ok(()) => ExitCode::SUCCESS,
        Err(objection) => {
            drop(io::stdout().write_all(objection.as_bytes()));
            ExitCode::FAILURE
        }
    }
}

fn watch() -> Result<(), String> {
    let name = env::args_os().nth(2).unwrap_or_default();
    let subject = [Subject::Grammar, Subject::Template].into_iter().find(|subject| name == subject.name());
    let subject = subject.ok_or("this argument is for the server's own use")?;
    let input = io::read_to_string(io::stdin()).map_err(|cause| cause.to_string())?;
    let start = Instant::now();
    let worker =
        thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn(move || subject.examine(input));
    let worker = worker.map_err(|cause| format!("cannot start a thread: {cause}"))?;
    while !worker.is_finished() {
        if start.elapsed() > MAX_TIME {
            return Err(format!("it is too costly, and takes more than {} s to compile", MAX_TIME.as_secs()));
        }
        if varve_os::peak_resident_bytes() > Some(MAX_BYTES) {
            return Err(format!("it is too costly, and takes more than {} MiB to compile", MAX_BYTES >> 20));
        }
        thread::sleep(POLL_INTERVAL);
    }
    worker.join().unwrap_or_else(|_| Err("it cannot be compiled".to_owned()))
}
