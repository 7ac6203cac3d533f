//! Forks a child that inherits the pending signals of its parent.
//!
//! `fork` clears the child's pending signals. A signal that was sent to the process group before
//! the command's process existed would therefore never reach the command.
#![allow(unsafe_code)]

use std::io::{self, PipeWriter, Read, Write};

use libc::{SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU};
use rustix::process::{Pid, getpid};

use super::mask::SignalSet;
use super::signals::send_signal;

/// A child that waits in [`fork_paused_child`]. Dropping the `PausedChild` makes that call fail in
/// the child.
pub struct PausedChild {
    pid: Pid,
    pipe: PipeWriter,
    parent_signals: SignalSet,
}

impl PausedChild {
    pub fn resume_process(mut self) -> Pid {
        // The write fails only if the child was killed, which its wait status reports.
        let _ = self.pipe.write_all(&self.parent_signals.0.to_ne_bytes());
        self.pid
    }
}

/// Forks this process, which must have only one thread. Returns the child in the parent. Returns
/// `None` in the child after `resume_process`, with the parent's pending signals also pending in
/// the child.
pub fn fork_paused_child() -> io::Result<Option<PausedChild>> {
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: the process has one thread, so the child inherits no held lock.
    let child_pid = match unsafe { libc::fork() } {
        -1 => return Err(io::Error::last_os_error()),
        pid => Pid::from_raw(pid),
    };
    if let Some(pid) = child_pid {
        return Ok(Some(PausedChild {
            pid,
            pipe: writer,
            // A set that is read before the fork would miss a signal that arrives between the read
            // and the fork.
            parent_signals: SignalSet::get_pending_signals(),
        }));
    }
    drop(writer);
    let mut signal_set_bytes = [0; _];
    reader.read_exact(&mut signal_set_bytes)?;
    raise_missed_signals(SignalSet(u128::from_ne_bytes(signal_set_bytes)));
    Ok(None)
}

/// Raises each signal in `parent_signals` that this process has not received directly since the
/// fork.
fn raise_missed_signals(parent_signals: SignalSet) {
    let own_signals = SignalSet::get_pending_signals();
    let is_missed = |&signal: &i32| match signal {
        // SIGCONT and a stop signal discard each other, so the one in `parent_signals`, which is
        // older, must not be raised.
        SIGCONT => false,
        SIGTSTP | SIGTTIN | SIGTTOU if own_signals.contains(SIGCONT) => false,
        _ => !own_signals.contains(signal),
    };
    for signal in parent_signals.iter().filter(is_missed) {
        send_signal(getpid(), signal);
    }
}
