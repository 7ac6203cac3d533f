//! Implements the watchdog process, which runs the command and exits when the command and all its
//! descendants, except for daemons, have exited.
//!
//! If zklock is killed, the watchdog kills every process that the command started. The watchdog
//! also detects whether a signal was sent to the process group, which the kernel does not report: a
//! signal that reaches both zklock and the watchdog was sent to the group, so the command has
//! already received the signal.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::Result;
use libc::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, WaitOptions, WaitStatus, getpid, getppid, wait};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

use super::command::execute_command;
use super::descendants::{adopt_orphans, kill_descendants, list_descendants};
use super::fork::fork_paused_child;
use super::membership::{is_in_other_session, is_in_own_group};
use super::reaper::Reaper;
use super::signals::{ignore_terminal_access_signals, list_caught_signals, send_signal};
use super::{Exit, SignalSet, WatchdogRequest};
use crate::{LOCK_LOST_CODE, print_diagnostic};

/// The timeout for the watchdog to directly receive a signal that zklock has forwarded. After
/// `GROUP_SIGNAL_TIMEOUT`, the signal is classified as sent to zklock only. systemd signals a
/// unit's processes one at a time.
const GROUP_SIGNAL_TIMEOUT: Duration = Duration::from_millis(50);
/// The maximum age at which an entry of `group_signals` can match a `Forward` request. An older
/// signal did not reach zklock.
const MAX_GROUP_SIGNAL_AGE: Duration = Duration::from_secs(2);
/// The interval between listings of the remaining processes. Polling is necessary because no event
/// reports a call to `setsid`.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
struct Delivery {
    signal: i32,
    /// Whether the sender has signalled every member of zklock's process group.
    has_reached_group: bool,
}

struct GroupSignal {
    signal: i32,
    received_at: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum JobState {
    Running,
    /// The command has received SIGTSTP. Some programs handle SIGTSTP and then stop themselves with
    /// SIGSTOP.
    StopRequested,
    /// Job control has stopped the job. The job is killed at `deadline`, which a `KillIfStoppedFor`
    /// request sets.
    Stopped {
        deadline: Option<Instant>,
    },
}

struct Watchdog {
    zklock_pid: Option<Pid>,
    socket: UnixStream,
    signals: SignalDelivery<UnixStream, SignalOnly>,
    /// Signals that the watchdog has received and that no `Forward` request has matched yet.
    group_signals: Vec<GroupSignal>,
    command_pid: Pid,
    command_status: Option<ExitStatus>,
    last_delivery: Option<Delivery>,
    /// Whether the command was sent a termination signal or was killed by a signal. The watchdog
    /// then waits for detached processes too, because those processes may not be intended as
    /// daemons.
    is_terminating: bool,
    /// A termination signal that arrived after the command had exited, and so interrupted its
    /// remaining processes.
    late_signal: Option<i32>,
    job_state: JobState,
    /// Whether the watchdog has received a `KillIfStoppedFor` request and no later `Resumed`.
    may_zklock_be_stopped: bool,
    /// The timeout in the last `KillIfStoppedFor` request, for the diagnostic message.
    stop_timeout: Duration,
}

/// Forks into the reaper and the watchdog, which runs and supervises `command_line`.
/// `socket_descriptor` is the socket that [`WatchdogHandle`](super::WatchdogHandle) passed to this
/// process, and `blocked_signals` are the signals that zklock blocked.
pub fn run_watchdog(
    socket_descriptor: RawFd,
    blocked_signals: SignalSet,
    command_line: &[OsString],
) -> Result<Exit> {
    // SAFETY: zklock opened `socket_descriptor` for the watchdog, and no other code in this process
    // uses the descriptor.
    let mut socket = unsafe { UnixStream::from_raw_fd(socket_descriptor) };
    fcntl_setfd(&socket, FdFlags::CLOEXEC)?;
    let zklock_pid = getppid();
    if let Some(reaper) = Reaper::fork_watchdog()? {
        drop(socket);
        return Ok(reaper.wait_for_watchdog()?);
    }
    let watchdog_pid = getpid();
    socket.write_all(&watchdog_pid.as_raw_pid().to_be_bytes())?;
    adopt_orphans()?;
    // Fork before any disposition changes, so that the command inherits the dispositions of
    // zklock's parent.
    let Some(command_process) = fork_paused_child()? else {
        return Ok(execute_command(command_line, watchdog_pid, blocked_signals));
    };
    ignore_terminal_access_signals();
    let (reader, writer) = UnixStream::pair()?;
    let signals = SignalDelivery::with_pipe(reader, writer, SignalOnly, list_caught_signals())?;
    blocked_signals.unblock_signals();
    // An inherited mask may block SIGCHLD, without which the watchdog does not detect the command's
    // exit.
    SignalSet::from_iter([SIGCHLD]).unblock_signals();
    let watchdog = Watchdog {
        zklock_pid,
        socket,
        signals,
        group_signals: Vec::new(),
        command_pid: command_process.resume_process(),
        command_status: None,
        last_delivery: None,
        is_terminating: false,
        late_signal: None,
        job_state: JobState::Running,
        may_zklock_be_stopped: false,
        stop_timeout: Duration::ZERO,
    };
    Ok(watchdog.supervise_command())
}

impl Watchdog {
    fn supervise_command(mut self) -> Exit {
        let mut command_exited_at = None;
        let mut has_reported_wait = false;
        loop {
            self.record_signals();
            let has_children = self.reap_children();
            if let Some(status) = self.command_status {
                if !has_children || self.has_only_daemons() {
                    return self
                        .late_signal
                        .filter(|_| status.success())
                        .map_or(status.into(), Exit::from_signal);
                }
                let wait_time = command_exited_at.get_or_insert_with(Instant::now).elapsed();
                if wait_time >= POLL_INTERVAL && !std::mem::replace(&mut has_reported_wait, true) {
                    let remaining_pids: Vec<_> = list_descendants()
                        .iter()
                        .map(|descendant| descendant.pid.as_raw_pid())
                        .collect();
                    print_diagnostic(format_args!(
                        "the command has exited; the lock is held until its remaining processes \
                         {remaining_pids:?} exit"
                    ));
                }
            }
            if self.time_until_stop_deadline() == Some(Duration::ZERO) {
                // A shell resumes the command directly, so the command would otherwise run
                // concurrently with the next holder.
                kill_descendants();
                print_diagnostic(format_args!(
                    "the command was killed after the stop timeout ({:?}), because a stopped job \
                     cannot renew its session (see --session-timeout)",
                    self.stop_timeout
                ));
                self.continue_zklock();
                return Exit::Code(LOCK_LOST_CODE);
            }
            if self.may_zklock_be_stopped && !self.is_job_stopped() {
                // A stopped zklock sends no heartbeats. One SIGCONT is insufficient, because the
                // signal can arrive before zklock has stopped itself.
                self.continue_zklock();
            }
            if self.wait_for_request() {
                let mut request_bytes = [0; 4];
                if self.socket.read_exact(&mut request_bytes).is_err() {
                    // zklock was killed, so its session is about to expire.
                    kill_descendants();
                    return Exit::Code(1);
                }
                self.handle_request(WatchdogRequest::from_bytes(request_bytes));
            }
        }
    }

    fn time_until_stop_deadline(&self) -> Option<Duration> {
        let JobState::Stopped { deadline } = self.job_state else {
            return None;
        };
        Some(deadline?.saturating_duration_since(Instant::now()))
    }

    /// Blocks until the socket to zklock is readable. Returns false if a signal or a timeout ended
    /// the wait first.
    fn wait_for_request(&self) -> bool {
        let mut descriptors = [&self.socket, self.signals.get_read()]
            .map(|socket| PollFd::new(socket, PollFlags::IN));
        let timeouts = [
            self.command_status.map(|_| POLL_INTERVAL),
            self.may_zklock_be_stopped.then_some(POLL_INTERVAL),
            self.time_until_stop_deadline(),
        ];
        let timeout = timeouts
            .into_iter()
            .flatten()
            .min()
            .and_then(|timeout| Timespec::try_from(timeout).ok());
        poll(&mut descriptors, timeout.as_ref()).is_ok() && !descriptors[0].revents().is_empty()
    }

    fn record_signals(&mut self) {
        self.group_signals
            .retain(|group_signal| group_signal.received_at.elapsed() < MAX_GROUP_SIGNAL_AGE);
        for signal in self.signals.pending().filter(|&signal| signal != SIGCHLD) {
            self.group_signals.push(GroupSignal {
                signal,
                received_at: Instant::now(),
            });
            self.update_state_for_signal(signal);
        }
    }

    fn update_state_for_signal(&mut self, signal: i32) {
        match signal {
            SIGHUP | SIGINT | SIGQUIT | SIGTERM => {
                self.is_terminating = true;
                self.late_signal = self.command_status.map(|_| signal);
            }
            SIGTSTP if self.job_state == JobState::Running => {
                self.job_state = JobState::StopRequested
            }
            _ => {}
        }
    }

    /// Removes one occurrence of `signal` from `group_signals`, and returns whether an occurrence
    /// existed.
    fn take_group_signal(&mut self, signal: i32) -> bool {
        self.record_signals();
        self.group_signals
            .extract_if(.., |group_signal| group_signal.signal == signal)
            .next()
            .is_some()
    }

    fn handle_request(&mut self, request: WatchdogRequest) {
        let delivery = match request {
            WatchdogRequest::Resumed => {
                self.may_zklock_be_stopped = false;
                return;
            }
            WatchdogRequest::KillIfStoppedFor(timeout) => {
                self.may_zklock_be_stopped = true;
                if let JobState::Stopped { deadline } = &mut self.job_state {
                    *deadline = Some(Instant::now() + timeout);
                    self.stop_timeout = timeout;
                }
                return;
            }
            WatchdogRequest::Revoke => Delivery {
                signal: SIGTERM,
                has_reached_group: false,
            },
            WatchdogRequest::Forward(signal) => {
                let has_reached_group = self.take_group_signal(signal) || {
                    std::thread::sleep(GROUP_SIGNAL_TIMEOUT);
                    self.take_group_signal(signal)
                };
                Delivery {
                    signal,
                    has_reached_group,
                }
            }
        };
        // The command may have exited since the last check, in which case its remaining processes
        // receive the signal instead.
        let has_children = self.reap_children();
        if has_children && !delivery.has_reached_group {
            self.update_state_for_signal(delivery.signal);
        }
        self.last_delivery = Some(delivery);
        self.deliver_signal(delivery);
    }

    /// Sends `delivery.signal` to the command or, once the command has exited, to its remaining
    /// processes.
    fn deliver_signal(&self, delivery: Delivery) {
        let target_pids = match self.command_status {
            None => vec![self.command_pid],
            Some(_) => list_descendants()
                .iter()
                .map(|descendant| descendant.pid)
                .collect(),
        };
        for pid in target_pids {
            // A group signal does not reach a program that has moved to its own process group, as
            // `timeout(1)` does.
            if !delivery.has_reached_group || !is_in_own_group(pid) {
                send_signal(pid, delivery.signal);
            }
        }
    }

    /// Handles all pending status changes of child processes. Returns whether any child remains.
    fn reap_children(&mut self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED) {
                Ok(Some((pid, status))) => self.handle_child_status(pid, status),
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    fn handle_child_status(&mut self, pid: Pid, status: WaitStatus) {
        if let Some(signal) = status.stopping_signal() {
            // Without a terminal, no shell waits for a job that SIGSTOP has stopped, so zklock
            // continues to hold the lock.
            let is_job_control = signal != SIGSTOP
                || self.job_state == JobState::StopRequested
                || File::open("/dev/tty").is_ok();
            if is_job_control && !self.is_job_stopped() {
                self.job_state = JobState::Stopped { deadline: None };
                let _ = self.socket.write_all(&[signal as u8]);
            }
            return;
        }
        if self.is_job_stopped() {
            // The child may have been continued or killed individually, and zklock must not stay
            // stopped.
            self.job_state = JobState::Running;
            self.continue_zklock();
        }
        if pid == self.command_pid && !status.continued() {
            let status = ExitStatus::from_raw(status.as_raw());
            self.command_status = Some(status);
            self.is_terminating |= status.signal().is_some();
            // A command that was killed by the signal of `last_delivery` cannot forward that
            // signal, so the watchdog sends the signal to the remaining processes.
            if let Some(delivery) = self
                .last_delivery
                .filter(|delivery| status.signal() == Some(delivery.signal))
            {
                self.deliver_signal(delivery);
            }
        }
    }

    fn is_job_stopped(&self) -> bool {
        matches!(self.job_state, JobState::Stopped { .. })
    }

    fn continue_zklock(&self) {
        self.zklock_pid
            .into_iter()
            .for_each(|pid| send_signal(pid, SIGCONT));
    }

    /// Whether every remaining process has detached itself with `setsid`. The lock is not held for
    /// such daemons.
    fn has_only_daemons(&self) -> bool {
        let descendants = if self.is_terminating {
            Vec::new()
        } else {
            list_descendants()
        };
        !descendants.is_empty()
            && descendants
                .iter()
                .all(|descendant| is_in_other_session(descendant.pid))
    }
}
