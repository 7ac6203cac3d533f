//! Starts the watchdog from zklock, and exchanges messages with it over a socket.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

use libc::SIGINT;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Child;

use super::signals::{InheritedDispositions, list_job_signals};
use super::{Exit, SignalSet, WatchdogRequest, descendants};
use crate::arguments::PASSWORD_VARIABLE;

pub struct WatchdogHandle {
    /// The pids of the reaper and the watchdog, which are not processes of the command.
    pub pids: Vec<Pid>,
    reaper: Child,
    socket: tokio::net::UnixStream,
}

pub enum WatchdogEvent {
    /// Job control has stopped the command with this signal.
    Stopped(i32),
    /// The command and all its descendants have exited, except for any daemons.
    Exited(Exit),
}

impl WatchdogHandle {
    /// Starts a watchdog that runs `command_line` with the additional `environment` variables.
    pub async fn spawn_watchdog(
        command_line: &[OsString],
        environment: &[(&str, &str)],
        dispositions: &InheritedDispositions,
    ) -> io::Result<Self> {
        descendants::adopt_orphans()?;
        let (socket, watchdog_socket) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let mut socket = tokio::net::UnixStream::from_std(socket)?;
        // On Linux, `/proc/self/exe` stays valid if the program is upgraded during the wait for the
        // lock.
        let program = if cfg!(target_os = "linux") {
            "/proc/self/exe".into()
        } else {
            std::env::current_exe()?
        };
        // The reaper inherits the signal mask. Without that mask, a signal to the group would stop
        // or terminate the reaper instead of the command.
        let blocked_signals = SignalSet::from_iter(list_job_signals()).block_signals();
        let mut command = Command::new(program);
        // `arg0` must not contain "zklock", or a kill by name would signal the watchdog too. A
        // signal that reaches both processes is classified as a group signal and is not forwarded.
        command
            .arg0("lock")
            .args(["watchdog", &watchdog_socket.as_raw_fd().to_string()])
            .args([&blocked_signals.0.to_string(), "--"]);
        command
            .args(command_line)
            .envs(environment.iter().copied())
            .env_remove(PASSWORD_VARIABLE);
        dispositions.apply_to_command(&mut command);
        // SAFETY: between fork and exec, the closure only calls `fcntl`, which is
        // async-signal-safe.
        unsafe { command.pre_exec(move || Ok(fcntl_setfd(&watchdog_socket, FdFlags::empty())?)) };
        let spawn_result = tokio::process::Command::from(command).spawn();
        blocked_signals.unblock_signals();
        let reaper = spawn_result?;
        // If the watchdog has failed to start, `receive_event` reports the failure.
        let raw_pids = [
            reaper.id().map(u32::cast_signed),
            socket.read_i32().await.ok(),
        ];
        let pids = raw_pids
            .into_iter()
            .flatten()
            .filter_map(Pid::from_raw)
            .collect();
        Ok(Self {
            pids,
            reaper,
            socket,
        })
    }

    pub async fn send_request(&mut self, request: WatchdogRequest) {
        // The write fails only if the watchdog has exited, which `receive_event` reports.
        let _ = self.socket.write_all(&request.to_bytes()).await;
    }

    pub async fn receive_event(&mut self) -> io::Result<WatchdogEvent> {
        if let Ok(signal) = self.socket.read_u8().await {
            return Ok(WatchdogEvent::Stopped(signal.into()));
        }
        let status = self.reaper.wait().await?;
        // The reaper reports the command's termination by any signal except SIGINT as an exit code,
        // so another signal here means that the reaper itself was killed.
        if status.signal().is_some_and(|signal| signal != SIGINT) {
            descendants::kill_descendants();
        }
        Ok(WatchdogEvent::Exited(status.into()))
    }
}
