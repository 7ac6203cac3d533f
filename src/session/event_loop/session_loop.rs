//! Serves a session on successive connections, and closes the session.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use async_executor::Executor;
use tokio::sync::oneshot;

use super::OpenedSession;
use super::connection_loop::ConnectionLoop;
use super::resume::{ResumeError, SessionResumer};
use super::timeouts::Timeouts;
use crate::clock::{sleep, timeout};
use crate::driver::Transport;
use crate::error::{Error, ErrorKind};
use crate::exit::ExitDelay;
use crate::session::cleanup::{ContainerCleaner, DeleteWorker};
use crate::session::context::ClientContext;
use crate::session::parts::SessionParts;
use crate::session::status::{SessionStatus, StatusObserver};
use crate::session::tasks::TaskSpawner;

/// Deleting containers delays the end of the session, and so the release of its locks, by at most
/// `FINAL_CLEANUP_TIMEOUT`.
const FINAL_CLEANUP_TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping a `SessionLoop` ends the session locally.
pub(crate) struct SessionLoop {
    parts: Arc<SessionParts>,
    executor: Option<Arc<Executor<'static>>>,
    transport: Option<Transport>,
    resumer: SessionResumer,
    timeouts: Timeouts,
}

impl SessionLoop {
    pub fn new(
        context: Arc<ClientContext>,
        session: OpenedSession,
        observer: StatusObserver,
    ) -> Self {
        let executor = Arc::new(Executor::new());
        let mut timeouts = Timeouts::new(session.parameters.timeout);
        timeouts.record_handshake(session.handshake_duration);
        let parts = SessionParts::new(
            context,
            session.parameters,
            observer,
            TaskSpawner::new(&executor),
        );
        Self {
            parts: Arc::new(parts),
            executor: Some(executor),
            transport: Some(session.transport),
            resumer: SessionResumer::new(session.address_cache),
            timeouts,
        }
    }

    pub fn parts(&self) -> &Arc<SessionParts> {
        &self.parts
    }

    /// Blocks until the session has ended. `completion_sender` is dropped when a closed session has
    /// been closed on the server, or when the close has to wait for the end of an outage.
    pub fn run_session(mut self, completion_sender: oneshot::Sender<()>) {
        let SessionParts {
            status,
            lease,
            spawner,
            queue,
            ..
        } = &*self.parts;
        if !status.parameters().is_read_only() {
            let worker = DeleteWorker {
                queue: queue.clone(),
                lease: lease.clone(),
                spawner: spawner.clone(),
            };
            spawner.spawn_task(Arc::new(worker).process_deletes());
        }
        if let Some(executor) = self.executor.take() {
            // As a task, the loop is polled only after a wakeup, and is scheduled fairly with the
            // executor's other tasks.
            let task = executor.spawn(self.run_until_closed(completion_sender));
            async_io::block_on(executor.run(task));
        }
    }

    async fn run_until_closed(mut self, completion_sender: oneshot::Sender<()>) {
        let parts = self.parts.clone();
        // The watchers are kept, because removing each watch would delay the close.
        let _watchers = {
            let mut serve_future = pin!(self.serve_connections());
            let reason = tokio::select! {
                biased;
                reason = parts.status.wait_until_ended() => reason,
                reason = &mut serve_future => reason,
            };
            parts.lease.end_session(reason);
            parts.watches.end_all_watches()
        };
        parts.queue.unsent_requests().close_queue();

        // An expired session is not closed: if it is still alive on the server, its nodes must
        // exist until their holders have released them.
        if parts.status.wait_until_ended().await.kind() == ErrorKind::Closed {
            let connection_timeout = parts.queue.config().connection_timeout;
            let close_timeout = connection_timeout.saturating_add(parts.lease.remaining_margin());
            let close_timeout = close_timeout.min(parts.lease.time_until_session_timeout());
            let _ = timeout(close_timeout, self.close_session(completion_sender)).await;
        }
    }

    /// Returns the reason why the session cannot continue.
    async fn serve_connections(&mut self) -> Error {
        let parts = &*self.parts;
        loop {
            if let Some(transport) = &mut self.transport {
                let cleaner = ContainerCleaner {
                    factory: &parts.nodes,
                    client: transport.client().clone(),
                };
                let address = transport.address().clone();
                let mut connection = ConnectionLoop::new(parts, transport, &mut self.timeouts);
                let reason = tokio::select! {
                    biased;
                    reason = poll_fn(|cx| connection.poll_until_disconnect(cx)) => reason,
                    never = cleaner.delete_idle_containers() => match never {},
                };
                tracing::debug!(%address, %reason, "the session's connection ended");
                // The status changes before the requests in flight fail, so that their callers do
                // not retry on this connection.
                if let Some(reason) = find_end_reason(parts, reason) {
                    parts.lease.end_session(reason.clone());
                    return reason;
                }
                parts.status.set_status(Ok(SessionStatus::Disconnected));
                parts.lease.record_disconnect();
                self.resumer.record_failure(&address);
            }
            self.transport = None;
            tokio::select! {
                biased;
                result = resume_or_end_session(parts, &mut self.resumer, &mut self.timeouts) => {
                    match result {
                        Ok(transport) => self.transport = Some(transport),
                        Err(reason) => return reason,
                    }
                }
                never = fail_unsent_requests(parts) => match never {},
            }
            parts.status.set_status(Ok(SessionStatus::RestoringWatches));
        }
    }

    async fn close_session(&mut self, completion_sender: oneshot::Sender<()>) {
        let parts = &*self.parts;
        // `Curator::close` does not wait for a reconnect, but a process exit waits for up to
        // `MAX_EXIT_DELAY`.
        let _exit_delay = ExitDelay::start();
        let mut completion_sender = Some(completion_sender);
        loop {
            if let Some(mut transport) = self.transport.take() {
                let cleaner = ContainerCleaner {
                    factory: &parts.nodes,
                    client: transport.client().clone(),
                };
                self.resumer.record_failure(transport.address());
                if transport
                    .perform_io_until(prepare_close(parts, cleaner))
                    .await
                    .is_ok()
                    && timeout(self.timeouts.read_timeout(), transport.close_session()).await
                        == Ok(true)
                {
                    return;
                }
            }
            completion_sender.take();
            if parts.status.parameters().is_read_only() {
                return;
            }
            match self.resumer.resume_session(parts, &mut self.timeouts).await {
                Ok(transport) => self.transport = Some(transport),
                Err(_) => return,
            }
        }
    }
}

impl Drop for SessionLoop {
    fn drop(&mut self) {
        // The session has already ended, unless its thread has panicked or could not be started.
        let reason = Error::without_path(ErrorKind::SessionExpired, "the session thread stopped");
        self.parts.lease.end_session(reason);
        drop(self.parts.watches.end_all_watches());
        self.parts.queue.unsent_requests().close_queue();
    }
}

/// Returns the session's end reason if a disconnect with `reason` ends the session, or `None` if
/// the session can be resumed.
fn find_end_reason(parts: &SessionParts, reason: Error) -> Option<Error> {
    match reason.kind() {
        ErrorKind::SessionExpired => {
            parts.status.confirm_expiry();
            Some(reason)
        }
        ErrorKind::AuthFailed => Some(reason),
        // A read-only session exists on only one server, which cannot resume it.
        _ => {
            parts.status.parameters().is_read_only().then(|| {
                Error::without_path(ErrorKind::SessionExpired, "the read-only session ended")
            })
        }
    }
}

/// Resumes the session on a new connection. An `Err` holds the reason why the session ends.
async fn resume_or_end_session(
    parts: &SessionParts,
    resumer: &mut SessionResumer,
    timeouts: &mut Timeouts,
) -> Result<Transport, Error> {
    match resumer.resume_session(parts, timeouts).await {
        Ok(transport) => Ok(transport),
        Err(ResumeError::Rejected(reason)) => {
            Err(find_end_reason(parts, reason.clone()).unwrap_or(reason))
        }
        Err(ResumeError::Diverged(cause)) => {
            let message = format!("the session was abandoned: {cause}");
            parts
                .lease
                .revoke_lease(Error::without_path(ErrorKind::ConnectionLoss, &message));
            // The next session could delete the holders' nodes before their work has stopped.
            if parts.lease.renewal_count() > 0 {
                sleep(parts.status.parameters().timeout / 4).await;
            }
            Err(Error::without_path(ErrorKind::SessionExpired, message))
        }
    }
}

async fn fail_unsent_requests(parts: &SessionParts) -> Infallible {
    poll_fn(|cx| {
        while parts.queue.unsent_requests().pop(cx, |_| true).is_some() {}
        Poll::Pending
    })
    .await
}

async fn prepare_close(parts: &SessionParts, cleaner: ContainerCleaner<'_>) {
    // Closing the session deletes the nodes of lost grants, which would let the next holder start
    // early.
    while let margin = parts.lease.remaining_margin()
        && !margin.is_zero()
    {
        sleep(margin).await;
    }
    let cleanup_timeout = FINAL_CLEANUP_TIMEOUT.min(parts.queue.config().connection_timeout / 4);
    let _ = timeout(cleanup_timeout, cleaner.delete_unused_containers()).await;
}
