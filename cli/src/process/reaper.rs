//! Implements the reaper: the process between zklock and the watchdog. A SIGKILL to zklock's
//! process group does not reach the reaper.
//!
//! Such a signal does not reach processes that have moved to another group, as `timeout(1)` does.
//! Without the reaper, those processes would continue to run after the session has expired.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use libc::SIGINT;
use rustix::process::{Pid, WaitOptions, setsid, waitpid};

use super::descendants::{adopt_orphans, kill_descendants};
use super::fork::fork_paused_child;
use super::signals::reset_sigchld_disposition;
use super::{Exit, SignalSet};

pub struct Reaper {
    watchdog_pid: Pid,
}

impl Reaper {
    /// Forks this process, which must have only one thread. Returns the reaper in the parent, and
    /// `None` in the watchdog.
    ///
    /// In the watchdog, the call returns only after the reaper has left the process group. An
    /// earlier signal to the group would terminate the reaper, and zklock would then kill the
    /// command.
    pub fn fork_watchdog() -> io::Result<Option<Self>> {
        adopt_orphans()?;
        let Some(watchdog) = fork_paused_child()? else {
            return Ok(None);
        };
        reset_sigchld_disposition();
        // Block all signals, because a service manager signals every process of a unit.
        SignalSet::get_all_signals().block_signals();
        // Start a new session. As a parent in another group of the same session, the reaper would
        // prevent the job's process group from becoming orphaned.
        setsid()?;
        Ok(Some(Self {
            watchdog_pid: watchdog.resume_process(),
        }))
    }

    /// Waits for the watchdog, and kills the command's processes if the watchdog was killed.
    pub fn wait_for_watchdog(self) -> io::Result<Exit> {
        let (_, status) = waitpid(Some(self.watchdog_pid), WaitOptions::empty())?
            .ok_or(io::ErrorKind::NotFound)?;
        let status = ExitStatus::from_raw(status.as_raw());
        // The watchdog reports the command's termination by any signal except SIGINT as an exit
        // code, so another signal here means that the watchdog itself was killed.
        match status.signal() {
            Some(SIGINT) => SignalSet::from_iter([SIGINT]).unblock_signals(),
            Some(_) => kill_descendants(),
            None => {}
        }
        Ok(status.into())
    }
}
