//! Implements `zklock run`: acquires the lock, supervises the command, and releases the lock.

use std::io::IsTerminal;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures::FutureExt;
use libc::{SIGCONT, SIGTSTP, SIGWINCH};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::sleep;
use zk_curator_recipes::session::Session;
use zk_curator_recipes::{
    Curator, Guard, InterProcessLock, InterProcessMutex, InterProcessReadWriteLock,
    InterProcessSemaphore, path,
};

use crate::arguments::RunOptions;
use crate::process::signals::{self, InheritedDispositions, ReceivedSignal};
use crate::process::{Exit, WatchdogEvent, WatchdogHandle, WatchdogRequest, descendants};
use crate::{UsageError, display, print_diagnostic, queue};

/// The delay from the start of the acquisition to the first report of the queue position.
const FIRST_REPORT_DELAY: Duration = Duration::from_millis(200);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run_command(client: &Curator, options: &RunOptions) -> Result<Exit> {
    let path = path::normalize(&options.path)?;
    // "/job " and "/job" are different locks, so unintended whitespace would break mutual
    // exclusion.
    ensure!(
        path.split('/').all(|segment| segment == segment.trim()),
        UsageError(anyhow!(
            "a segment of the path {path:?} starts or ends with whitespace"
        ))
    );
    let lock: Box<dyn InterProcessLock> = match options {
        RunOptions { read: true, .. } => {
            Box::new(InterProcessReadWriteLock::new(client, path)?.read_lock())
        }
        RunOptions { write: true, .. } => {
            Box::new(InterProcessReadWriteLock::new(client, path)?.write_lock())
        }
        RunOptions {
            permits: Some(permit_count),
            ..
        } => Box::new(InterProcessSemaphore::new(
            client,
            path,
            *permit_count as usize,
        )?),
        _ => Box::new(InterProcessMutex::new(client, path)?),
    };
    let dispositions = InheritedDispositions::capture_dispositions();
    let mut signal_receiver =
        signals::catch_signals().context("cannot install the signal handlers")?;
    let acquire_timeout = options.no_wait.then_some(Duration::ZERO).or(options.wait);
    let is_stderr_terminal = std::io::stderr().is_terminal();
    let guard = tokio::select! {
        biased;
        signal = wait_for_termination_signal(&mut signal_receiver, &dispositions) => {
            return Ok(Exit::from_signal(signal));
        }
        guard = lock.acquire_within(acquire_timeout) => guard?,
        never = report_queue_position(client, path), if is_stderr_terminal => match never {},
    };
    let session = client.session().await?;
    guard.ensure_held()?;
    let token = guard.fencing_token().to_string();
    let environment = [("ZK_LOCK_PATH", path), ("ZK_LOCK_TOKEN", &token)];
    let watchdog = WatchdogHandle::spawn_watchdog(&options.command, &environment, &dispositions)
        .await
        .context("cannot start the watchdog process")?;
    let exit = supervise_command(options, watchdog, &guard, &session, &mut signal_receiver).await?;
    // The command has completed, so its exit status is returned even if the release fails.
    guard.release().await.unwrap_or_else(|error| {
        print_diagnostic(format_args!(
            "the release of {path:?} failed, so the lock is held until the session expires: {error}"
        ))
    });
    Ok(exit)
}

/// Applies the action in `dispositions` to each signal from `signal_receiver`. Returns the first
/// signal whose action would terminate the process.
async fn wait_for_termination_signal(
    signal_receiver: &mut UnboundedReceiver<ReceivedSignal>,
    dispositions: &InheritedDispositions,
) -> i32 {
    while let Some(ReceivedSignal { signal, .. }) = signal_receiver.recv().await {
        match signal {
            _ if dispositions.is_ignored(signal) => {}
            SIGCONT | SIGWINCH => {}
            SIGTSTP => signals::raise_with_default_action(signal),
            _ => return signal,
        }
    }
    std::future::pending().await
}

/// Forwards signals and revocation requests to `watchdog` until the command exits. If the lock is
/// lost first, terminates the command's processes and returns the `LockLost` error.
async fn supervise_command(
    options: &RunOptions,
    mut watchdog: WatchdogHandle,
    guard: &Guard,
    session: &Session,
    signal_receiver: &mut UnboundedReceiver<ReceivedSignal>,
) -> Result<Exit> {
    let mut lock_loss = pin!(guard.lost());
    let mut revocation_request = pin!(guard.revocation_requested().fuse());
    loop {
        tokio::select! {
            biased;
            _ = &mut lock_loss => {
                // Early loss notification leaves a fifth of the session timeout before the next
                // grant. The grace period, `session.timeout() / 10`, is half of that margin.
                descendants::terminate_descendants(&watchdog.pids, session.timeout() / 10);
                guard.ensure_held()?;
            }
            event = watchdog.receive_event() => match event? {
                WatchdogEvent::Exited(exit) => return Ok(exit),
                WatchdogEvent::Stopped(signal) => {
                    suspend_job(&mut watchdog, signal, guard, session).await?;
                }
            },
            Some(ReceivedSignal { signal, sender_pid }) = signal_receiver.recv() => {
                // Do not forward a signal from the watchdog, which sends SIGCONT to resume zklock.
                if sender_pid.is_none_or(|pid| !watchdog.pids.contains(&pid)) {
                    watchdog.send_request(WatchdogRequest::Forward(signal)).await;
                }
            }
            () = &mut revocation_request, if !options.ignore_revoke => {
                watchdog.send_request(WatchdogRequest::Revoke).await;
                print_diagnostic(format_args!(
                    "revocation of {:?} was requested, so the command was sent TERM",
                    options.path
                ));
            }
        }
    }
}

/// Stops zklock with the `signal` that stopped the command, so that the shell reports a stopped
/// job.
///
/// A stopped zklock does not renew its session, so the command's other processes are stopped first.
async fn suspend_job(
    watchdog: &mut WatchdogHandle,
    signal: i32,
    guard: &Guard,
    session: &Session,
) -> Result<()> {
    // The command may have been continued since the watchdog reported the stop.
    if descendants::list_descendants()
        .iter()
        .any(|descendant| descendant.is_stopped)
    {
        let stopped_pids = descendants::stop_descendants(&watchdog.pids);
        // A session lease that allows a grant has half of the session timeout remaining. Without
        // such a lease, only the margin of early loss notification is guaranteed, so `stop_timeout`
        // is a tenth of the session timeout.
        let stop_timeout = session.timeout() / if session.lease().is_some() { 2 } else { 10 };
        guard
            .ensure_held()
            .inspect_err(|_| descendants::kill_descendants())?;
        watchdog
            .send_request(WatchdogRequest::KillIfStoppedFor(stop_timeout))
            .await;
        signals::raise_with_default_action(signal);
        // If the lock was lost, kill the descendants without a grace period, because the next
        // holder may already be running.
        guard
            .ensure_held()
            .inspect_err(|_| descendants::kill_descendants())?;
        watchdog.send_request(WatchdogRequest::Resumed).await;
        stopped_pids
            .into_iter()
            .for_each(|pid| signals::send_signal(pid, SIGCONT));
    }
    Ok(())
}

/// Prints the holders of the lock at `path` and the queue position of `client`, whenever the
/// holders or the position change.
async fn report_queue_position(client: &Curator, path: &str) -> std::convert::Infallible {
    let mut last_message = String::new();
    loop {
        let report_delay = if last_message.is_empty() {
            FIRST_REPORT_DELAY
        } else {
            REPORT_INTERVAL
        };
        sleep(report_delay).await;
        let queue = queue::read_queue(client, path).await.unwrap_or_default();
        let (holders, waiters): (Vec<_>, Vec<_>) =
            queue.iter().partition(|participant| participant.is_holder);
        let Some(waiter_index) = waiters
            .iter()
            .position(|participant| Some(participant.session_id) == client.session_id())
        else {
            continue;
        };
        let holder_names: Vec<_> = holders
            .iter()
            .map(|participant| display::escape_data(&participant.data))
            .collect();
        let message = format!(
            "waiting for {path:?}, held by {}; position {} of {} in the queue",
            holder_names.join(", "),
            waiter_index + 1,
            waiters.len()
        );
        if message != last_message {
            print_diagnostic(&message);
            last_message = message;
        }
    }
}
