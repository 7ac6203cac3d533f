//! Starts the command's processes, forwards signals to them, and terminates them.
//!
//! The process tree, from parent to child, is zklock, a reaper, a watchdog and the command. The
//! reaper and the watchdog run the zklock executable. All processes except the reaper share one
//! process group, so the command uses the terminal and receives the group's signals as if it had
//! been run directly.
//!
//! zklock blocks the job's signals before it starts the reaper, and each fork passes the pending
//! signals to the child. A signal to the group during startup thus takes effect in the command's
//! process.

mod command;
pub mod descendants;
mod fork;
mod mask;
mod membership;
mod message;
mod reaper;
pub mod signals;
pub mod watchdog;
mod watchdog_handle;

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use libc::SIGINT;

pub use self::mask::SignalSet;
pub use self::message::WatchdogRequest;
pub use self::watchdog_handle::{WatchdogEvent, WatchdogHandle};

/// As in a shell, termination by a signal is reported as `SIGNAL_CODE_OFFSET` plus the signal's
/// number.
const SIGNAL_CODE_OFFSET: u8 = 128;

/// The termination status of this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(u8),
    /// Termination by SIGINT. A shell aborts its script on Ctrl-C only if the child was terminated
    /// by that signal.
    Interrupted,
}

impl Exit {
    pub fn from_signal(signal: i32) -> Self {
        if signal == SIGINT {
            Self::Interrupted
        } else {
            Self::Code(SIGNAL_CODE_OFFSET + signal as u8)
        }
    }

    /// Returns the exit code. For `Interrupted`, raises SIGINT, and returns only if that signal is
    /// blocked.
    pub fn into_exit_code(self) -> ExitCode {
        match self {
            Self::Code(code) => code.into(),
            Self::Interrupted => {
                signals::raise_with_default_action(SIGINT);
                (SIGNAL_CODE_OFFSET + SIGINT as u8).into()
            }
        }
    }
}

impl From<ExitStatus> for Exit {
    fn from(status: ExitStatus) -> Self {
        match status.signal() {
            Some(signal) => Self::from_signal(signal),
            None => Self::Code(status.code().unwrap_or_default() as u8),
        }
    }
}
