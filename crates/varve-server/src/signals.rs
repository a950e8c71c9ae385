//! The system's requests to stop.

#[cfg(unix)]
pub use unix::Signals;
#[cfg(windows)]
pub use windows::Signals;

#[cfg(unix)]
mod unix {
    use std::{io, mem, ptr};

    use tokio::signal::unix::{Signal, SignalKind, signal};

    /// Ctrl-C, SIGTERM, and SIGHUP, which comes when the terminal closes.
    pub struct Signals {
        interrupt: Signal,
        terminate: Signal,
        /// `None` under `nohup`, and after the first signal. A closing terminal sends SIGHUP more than once, which
        /// must not count as the user's second request to stop.
        hangup: Option<Signal>,
    }

    impl Signals {
        pub fn new() -> io::Result<Self> {
            // With a handler, a log that reaches the limit on file sizes fails to grow and does not end the process.
            drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
            Ok(Signals {
                interrupt: signal(SignalKind::interrupt())?,
                terminate: signal(SignalKind::terminate())?,
                hangup: (!is_ignored(libc::SIGHUP)).then(|| signal(SignalKind::hangup())).transpose()?,
            })
        }

        pub async fn next(&mut self) {
            let hangup = async { self.hangup.as_mut()?.recv().await };
            tokio::select! {
                _ = self.interrupt.recv() => {}
                _ = self.terminate.recv() => {}
                Some(()) = hangup => {}
            }
            self.hangup = None;
        }
    }

    fn is_ignored(signal: libc::c_int) -> bool {
        // SAFETY: all zeros are a valid `sigaction`. Without a new action, the call only writes the present one there.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
        }
    }
}

#[cfg(windows)]
mod windows {
    use std::io;

    use tokio::signal::windows::{CtrlBreak, CtrlC, CtrlClose, ctrl_break, ctrl_c, ctrl_close};

    /// Ctrl-C, Ctrl-Break, and the closing of the console, after which Windows grants five seconds.
    pub struct Signals(CtrlC, CtrlBreak, CtrlClose);

    impl Signals {
        pub fn new() -> io::Result<Self> {
            Ok(Signals(ctrl_c()?, ctrl_break()?, ctrl_close()?))
        }

        pub async fn next(&mut self) {
            tokio::select! {
                _ = self.0.recv() => {}
                _ = self.1.recv() => {}
                _ = self.2.recv() => {}
            }
        }
    }
}
