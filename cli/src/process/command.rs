//! Executes the command in the watchdog's child process.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, getppid};

use super::Exit;
use super::mask::SignalSet;
use crate::print_diagnostic;

// The exit codes with which a shell reports a program that is not executable or not found.
const NOT_EXECUTABLE_CODE: u8 = 126;
const NOT_FOUND_CODE: u8 = 127;

/// Unblocks `blocked_signals` and replaces this process with `command_line`. Returns only on
/// failure.
///
/// A pending signal can stop this process before the `exec`. `Command::spawn` in the watchdog would
/// wait for the `exec`, so the watchdog could not report that stop.
pub fn execute_command(
    command_line: &[OsString],
    watchdog_pid: Pid,
    blocked_signals: SignalSet,
) -> Exit {
    let program = &command_line[0];
    let error = match bind_lifetime_to_watchdog(watchdog_pid) {
        Ok(()) => {
            blocked_signals.unblock_signals();
            Command::new(program).args(&command_line[1..]).exec()
        }
        Err(error) => error,
    };
    let is_shell_syntax = program.to_string_lossy().contains([' ', '=']);
    let hint = if is_shell_syntax {
        "; the command runs without a shell, so use sh -c for shell syntax"
    } else {
        ""
    };
    print_diagnostic(format_args!("cannot run {program:?}: {error}{hint}"));
    Exit::Code(match error.kind() {
        io::ErrorKind::NotFound => NOT_FOUND_CODE,
        _ => NOT_EXECUTABLE_CODE,
    })
}

/// Fails if the process `watchdog_pid` has exited. On Linux, also makes the kernel send SIGKILL to
/// this process when the watchdog exits.
fn bind_lifetime_to_watchdog(watchdog_pid: Pid) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    if getppid() == Some(watchdog_pid) {
        Ok(())
    } else {
        Err(io::Error::other(format!(
            "the watchdog process (pid {}) has exited",
            watchdog_pid.as_raw_pid()
        )))
    }
}
