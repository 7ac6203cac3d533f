//! Catches and sends signals, and preserves the signal dispositions that this process inherited.
#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{io, mem, ptr};

use libc::{
    SIG_DFL, SIG_IGN, SIGALRM, SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP,
    SIGTTIN, SIGTTOU, SIGUSR1, SIGUSR2, SIGWINCH,
};
use rustix::process::Pid;
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

/// zklock and the watchdog ignore these signals, so that they run for as long as the command does.
const TERMINAL_ACCESS_SIGNALS: [i32; 2] = [SIGTTIN, SIGTTOU];

/// Returns the signals that zklock and the watchdog catch. All signals except SIGCHLD are forwarded
/// to the command.
pub fn list_caught_signals() -> impl Iterator<Item = i32> {
    let standard_signals = [
        SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGTSTP, SIGCONT,
        SIGCHLD,
    ];
    let real_time_signals = cfg_select! {
        target_os = "linux" => libc::SIGRTMIN()..=libc::SIGRTMAX(),
        _ => [],
    };
    standard_signals.into_iter().chain(real_time_signals)
}

/// Returns the signals that zklock and the watchdog catch or ignore.
pub fn list_job_signals() -> impl Iterator<Item = i32> {
    list_caught_signals().chain(TERMINAL_ACCESS_SIGNALS)
}

pub fn ignore_terminal_access_signals() {
    for signal in TERMINAL_ACCESS_SIGNALS {
        set_disposition(signal, SIG_IGN);
    }
}

/// Restores the default action of SIGCHLD. While SIGCHLD is ignored, the kernel discards the exit
/// statuses of child processes.
pub fn reset_sigchld_disposition() {
    set_disposition(SIGCHLD, SIG_DFL);
}

/// The signal dispositions that this process started with, to restore in its children. `exec`
/// resets a caught signal to its default action, so SIGHUP would otherwise terminate a command
/// under `nohup`.
#[derive(Clone)]
pub struct InheritedDispositions(Vec<(i32, libc::sighandler_t)>);

impl InheritedDispositions {
    /// Records the dispositions, then ignores SIGTTIN and SIGTTOU. Call this function before
    /// installing any handler.
    pub fn capture_dispositions() -> Self {
        let dispositions = list_job_signals()
            .map(|signal| (signal, swap_action(signal, None).sa_sigaction))
            .collect();
        ignore_terminal_access_signals();
        Self(dispositions)
    }

    pub fn is_ignored(&self, signal: i32) -> bool {
        self.0.contains(&(signal, SIG_IGN))
    }

    pub fn apply_to_command(&self, command: &mut Command) {
        let dispositions = self.0.clone();
        let restore_dispositions = move || {
            for &(signal, disposition) in &dispositions {
                set_disposition(signal, disposition);
            }
            Ok(())
        };
        // SAFETY: between fork and exec, the closure only calls `sigaction`, which is
        // async-signal-safe.
        unsafe { command.pre_exec(restore_dispositions) };
    }
}

pub struct ReceivedSignal {
    pub signal: i32,
    pub sender_pid: Option<Pid>,
}

/// Catches the signals of [`list_caught_signals`], and yields each signal except SIGCHLD.
pub fn catch_signals() -> io::Result<UnboundedReceiver<ReceivedSignal>> {
    let mut signals = SignalsInfo::<WithOrigin>::new(list_caught_signals())?;
    let (sender, receiver) = unbounded_channel();
    std::thread::Builder::new().spawn(move || {
        for origin in signals.forever().filter(|origin| origin.signal != SIGCHLD) {
            let sender_pid = origin
                .process
                .and_then(|process| Pid::from_raw(process.pid));
            let _ = sender.send(ReceivedSignal {
                signal: origin.signal,
                sender_pid,
            });
        }
    })?;
    Ok(receiver)
}

/// Sends `signal` to the process `pid`. Errors are ignored, because the process may have just
/// exited.
pub fn send_signal(pid: Pid, signal: i32) {
    // SAFETY: `kill` takes no pointers, and a `Pid` is positive, so `pid` identifies one process.
    unsafe { libc::kill(pid.as_raw_pid(), signal) };
}

/// Terminates or stops this process with `signal`. After a stop, the call returns when the process
/// is continued.
pub fn raise_with_default_action(signal: i32) {
    let previous_action = set_disposition(signal, SIG_DFL);
    let _ = signal_hook::low_level::raise(signal);
    swap_action(signal, Some(&previous_action));
}

/// Sets the action of `signal` to `disposition`, which must be `SIG_DFL` or `SIG_IGN`. Returns the
/// previous action.
fn set_disposition(signal: i32, disposition: libc::sighandler_t) -> libc::sigaction {
    let mut action = create_empty_action();
    action.sa_sigaction = disposition;
    swap_action(signal, Some(&action))
}

fn swap_action(signal: i32, new_action: Option<&libc::sigaction>) -> libc::sigaction {
    let mut previous_action = create_empty_action();
    // SAFETY: the pointer to `new_action` is valid or null, the pointer to `previous_action` is
    // valid, and callers pass only a disposition or a previous action.
    unsafe {
        libc::sigaction(
            signal,
            new_action.map_or(ptr::null(), ptr::from_ref),
            &mut previous_action,
        )
    };
    previous_action
}

fn create_empty_action() -> libc::sigaction {
    // SAFETY: all-zero bytes are a valid `sigaction`.
    unsafe { mem::zeroed() }
}
