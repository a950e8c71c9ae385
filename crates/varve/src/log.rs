//! The log: notes, warnings and errors on stderr. A stderr that is closed or full loses lines and does no other harm.

use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, mem, panic, thread};

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use crate::printable::printable;

/// The most text that waits for a stderr which nobody reads. Further lines are dropped, and counted.
const MAX_QUEUED_BYTES: usize = 1 << 20;
/// How long the exit waits for such a stderr.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

struct Queue {
    /// Whether lines go through the queue. Until then they are written at once, in step with other output.
    is_in_use: bool,
    text: Vec<u8>,
    dropped_lines: usize,
    /// Whether the log's thread has taken text that it has not written yet.
    is_writing: bool,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { is_in_use: false, text: Vec::new(), dropped_lines: 0, is_writing: false });
static CHANGED: Condvar = Condvar::new();

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Sends `tracing` events to stderr.
pub fn start() {
    tracing_subscriber::fmt().with_writer(|| Sink).event_format(LogLine).init();
}

/// From here on a thread of its own writes the log, so that no other waits for a paused terminal or an unread pipe.
pub fn write_in_background() -> io::Result<()> {
    thread::Builder::new().name("varve-log".to_owned()).spawn(write_queue)?;
    queue().is_in_use = true;
    // The default hook writes to stderr itself.
    panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    Ok(())
}

/// Gives the log's thread a moment to write what is left.
pub fn flush() {
    let has_work = |queue: &mut Queue| queue.is_writing || !queue.text.is_empty();
    drop(CHANGED.wait_timeout_while(queue(), FLUSH_TIMEOUT, has_work));
}

fn write_queue() {
    loop {
        let waited = CHANGED.wait_while(queue(), |queue| queue.text.is_empty());
        let mut locked = waited.unwrap_or_else(PoisonError::into_inner);
        let mut text = mem::take(&mut locked.text);
        let dropped = mem::take(&mut locked.dropped_lines);
        locked.is_writing = true;
        drop(locked);

        if dropped > 0 {
            text.extend(
                format!("warning: {dropped} lines were dropped, since the log was not read\n").bytes(),
            );
        }
        write_to_stderr(&text);
        queue().is_writing = false;
        CHANGED.notify_all();
    }
}

fn write_to_stderr(text: &[u8]) {
    // There is nowhere to report a failure.
    let _ = io::stderr().write_all(text);
}

/// Gets each line in one write, and never fails.
struct Sink;

impl Write for Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = queue();
        if !queue.is_in_use {
            write_to_stderr(line);
        } else if queue.text.len() < MAX_QUEUED_BYTES {
            queue.text.extend(line);
            CHANGED.notify_all();
        } else {
            queue.dropped_lines += 1;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct LogLine;

impl<S, F> FormatEvent<S, F> for LogLine
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    F: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, F>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        match *event.metadata().level() {
            Level::ERROR => line.write_str("error: ")?,
            Level::WARN => line.write_str("warning: ")?,
            _ => {}
        }
        // A line may quote a model's file.
        let mut text = String::new();
        context.format_fields(Writer::new(&mut text), event)?;
        writeln!(line, "{}", printable(&text))
    }
}
