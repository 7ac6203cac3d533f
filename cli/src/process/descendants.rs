//! Lists, stops and terminates the descendants of this process.

use std::collections::HashSet;
use std::io;
use std::time::{Duration, Instant};

use libc::{SIGKILL, SIGSTOP, SIGTERM};
use rustix::process::Pid;
use sysinfo::{Process, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System};

use super::signals::send_signal;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct Descendant {
    pub pid: Pid,
    pub is_stopped: bool,
}

/// Makes this process the parent of its orphaned descendants, which init would otherwise adopt. The
/// call has an effect only on Linux.
pub fn adopt_orphans() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    Ok(())
}

/// Returns the descendants of this process, excluding zombies.
pub fn list_descendants() -> Vec<Descendant> {
    let Ok(mut system) = System::new() else {
        return Vec::new();
    };
    let refresh_kind = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, refresh_kind);
    let is_descendant = |process: &&Process| {
        let ancestor_pids = std::iter::successors(process.parent(), |parent_pid| {
            system.process(*parent_pid)?.parent()
        });
        process.status() != ProcessStatus::Zombie
            && ancestor_pids
                .take(system.processes().len())
                .any(|pid| pid.as_u32() == std::process::id())
    };
    let to_descendant = |process: &Process| {
        let pid = Pid::from_raw(process.pid().as_u32().cast_signed())?;
        Some(Descendant {
            pid,
            is_stopped: process.status() == ProcessStatus::Stop,
        })
    };
    system
        .processes()
        .values()
        .filter(is_descendant)
        .filter_map(to_descendant)
        .collect()
}

/// Sends SIGTERM to every descendant that is not in `excluded_pids`, and SIGKILL to all descendants
/// that remain after `grace_period`.
pub fn terminate_descendants(excluded_pids: &[Pid], grace_period: Duration) {
    let deadline = Instant::now() + grace_period;
    for descendant in list_descendants()
        .iter()
        .filter(|descendant| !excluded_pids.contains(&descendant.pid))
    {
        send_signal(descendant.pid, SIGTERM);
    }
    while Instant::now() < deadline && !list_descendants().is_empty() {
        std::thread::sleep(POLL_INTERVAL);
    }
    kill_descendants();
}

pub fn kill_descendants() {
    signal_descendants(SIGKILL, |_| true);
}

/// Sends SIGSTOP to every running descendant that is not in `excluded_pids`, and returns their
/// pids.
pub fn stop_descendants(excluded_pids: &[Pid]) -> HashSet<Pid> {
    signal_descendants(SIGSTOP, |descendant| {
        !excluded_pids.contains(&descendant.pid) && !descendant.is_stopped
    })
}

/// Sends `signal` to the descendants that match `filter`, and returns their pids. The listing is
/// repeated until it has no new match, because a process can fork before it is signalled.
fn signal_descendants(signal: i32, filter: impl Fn(&Descendant) -> bool) -> HashSet<Pid> {
    let mut signalled_pids = HashSet::new();
    loop {
        let previous_pid_count = signalled_pids.len();
        for descendant in list_descendants() {
            if filter(&descendant) && signalled_pids.insert(descendant.pid) {
                send_signal(descendant.pid, signal);
            }
        }
        if signalled_pids.len() == previous_pid_count {
            return signalled_pids;
        }
    }
}
