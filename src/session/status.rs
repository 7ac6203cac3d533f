//! Tracks whether a session is connected, disconnected or ended.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::FutureExt;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use crate::clock;
use crate::error::{Error, ErrorKind, Result};
use crate::types::{SessionId, SessionInfo};

/// The range of the random retry delay after a rejected request.
const RETRY_DELAY_MILLIS: Range<u64> = 10..50;

/// The values that are fixed when a session is opened.
pub(crate) struct SessionParameters {
    pub credentials: SessionInfo,
    pub timeout: Duration,
    /// The number of bytes that the servers store for one `auth` ACL entry of this session.
    pub auth_entry_size: usize,
    /// A lower bound on the time at which the connect request was sent.
    pub connect_sent_at: Duration,
}

impl SessionParameters {
    pub fn id(&self) -> SessionId {
        self.credentials.id()
    }

    pub fn is_read_only(&self) -> bool {
        self.credentials.is_readonly()
    }
}

/// A change of a session's status, from which the client's connection states are derived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SessionEvent {
    Connected { is_read_only: bool },
    Disconnected,
    Ended,
}

/// A callback that runs on the thread that changes the status, immediately after the change.
pub(crate) type StatusObserver = Box<dyn Fn(&StatusTracker, SessionEvent) + Send + Sync>;

/// The status of a session that has not ended, in the order of a reconnect.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SessionStatus {
    Disconnected,
    /// Every write of an earlier connection has been applied, has been discarded, or is delayed on
    /// another server. Of the callers' requests, only deletes are sent until the watches are
    /// restored.
    RestoringWatches,
    Connected,
}

pub(crate) struct StatusTracker {
    parameters: SessionParameters,
    /// The current status, or an error with the reason why the session has ended.
    status: RwLock<Result<SessionStatus>>,
    status_notify: Notify,
    observer: StatusObserver,
    last_disconnect_at: Mutex<Duration>,
    is_expiry_confirmed: AtomicBool,
}

impl StatusTracker {
    pub(super) fn new(parameters: SessionParameters, observer: StatusObserver) -> Self {
        Self {
            last_disconnect_at: Mutex::new(parameters.connect_sent_at),
            parameters,
            status: RwLock::new(Ok(SessionStatus::Connected)),
            status_notify: Notify::new(),
            observer,
            is_expiry_confirmed: AtomicBool::new(false),
        }
    }

    pub fn parameters(&self) -> &SessionParameters {
        &self.parameters
    }

    /// Returns `None` if the session has ended.
    pub(super) fn current_status(&self) -> Option<SessionStatus> {
        self.status.read().as_ref().ok().copied()
    }

    pub fn is_connected(&self) -> bool {
        self.current_status() == Some(SessionStatus::Connected)
    }

    pub(super) fn accepts_deletes(&self) -> bool {
        self.current_status() >= Some(SessionStatus::RestoringWatches)
    }

    /// Returns the time of the last disconnect. The initial value is `connect_sent_at`, which
    /// represents the previous session's disconnect.
    pub(super) fn last_disconnect_at(&self) -> Duration {
        *self.last_disconnect_at.lock()
    }

    /// Returns whether a server reported that the session has expired. A standalone server then
    /// commits none of the session's requests.
    pub fn is_expiry_confirmed(&self) -> bool {
        self.is_expiry_confirmed.load(Relaxed)
    }

    pub(super) fn confirm_expiry(&self) {
        self.is_expiry_confirmed.store(true, Relaxed);
    }

    /// An error in `new_status` ends the session. After the session has ended, the status never
    /// changes.
    pub(super) fn set_status(&self, new_status: Result<SessionStatus>) {
        let event = match new_status {
            Ok(SessionStatus::Connected) => SessionEvent::Connected {
                is_read_only: self.parameters.is_read_only(),
            },
            Ok(SessionStatus::RestoringWatches) => SessionEvent::Disconnected,
            Ok(SessionStatus::Disconnected) => {
                *self.last_disconnect_at.lock() = clock::now();
                SessionEvent::Disconnected
            }
            Err(_) => SessionEvent::Ended,
        };
        match &mut *self.status.write() {
            Err(_) => return,
            status => *status = new_status,
        }
        self.status_notify.notify_waiters();
        (self.observer)(self, event);
    }

    /// Returns the error for a request that cannot be sent or received no response.
    pub(super) fn create_interruption_error(&self) -> Error {
        match &*self.status.read() {
            Err(reason) => reason.clone(),
            Ok(_) => Error::without_path(ErrorKind::ConnectionLoss, "the connection was lost"),
        }
    }

    /// Waits until the status satisfies `predicate`. Returns an error if the session ends first.
    #[expect(
        clippy::manual_async_fn,
        reason = "an `async fn` would store its arguments twice"
    )]
    pub(super) fn wait_for_status(
        &self,
        predicate: impl Fn(SessionStatus) -> bool,
    ) -> impl Future<Output = Result<()>> {
        async move {
            loop {
                let status_change = self.status_notify.notified();
                if predicate(self.status.read().clone()?) {
                    return Ok(());
                }
                status_change.await;
            }
        }
    }

    pub fn wait_until_connected(&self) -> impl Future<Output = Result<()>> {
        self.wait_for_status(|status| status == SessionStatus::Connected)
    }

    /// Waits until the status is not `Connected`, or the session ends.
    pub fn wait_until_disconnected(&self) -> impl Future<Output = ()> {
        self.wait_for_status(|status| status != SessionStatus::Connected)
            .map(drop)
    }

    pub fn wait_until_ended(&self) -> impl Future<Output = Error> {
        self.wait_for_status(|_| false)
            .map(|_| self.create_interruption_error())
    }

    /// Repeats `send_request`, which must be safe to repeat, until its result is not a transient
    /// error or the session ends.
    pub(super) async fn retry_transient_errors<T, F>(
        &self,
        mut send_request: impl FnMut() -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        loop {
            match send_request().await {
                Err(error) if error.kind().is_transient() => {}
                result => return result,
            }
            // The future of `wait_before_retry` is boxed, because retries are rare and that future
            // would otherwise be most of the enclosing future's size.
            Box::pin(self.wait_before_retry()).await?;
        }
    }

    /// Waits until a request can be retried after a transient error.
    pub(super) async fn wait_before_retry(&self) -> Result<()> {
        if self.is_connected() {
            sleep_after_rejection().await;
        }
        self.wait_until_connected().await
    }
}

/// Sleeps for a random delay in `RETRY_DELAY_MILLIS`, before a request that the server has
/// throttled is sent again.
pub(super) async fn sleep_after_rejection() {
    clock::sleep(Duration::from_millis(fastrand::u64(RETRY_DELAY_MILLIS))).await;
}
