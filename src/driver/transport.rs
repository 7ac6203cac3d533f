//! Implements one TCP connection to one server.
//!
//! `zookeeper-client` would reconnect by itself, but it then fails under SASL, loses watches when
//! it is throttled or has many watches, uses excessive retry delays, and accepts a different
//! session. `Transport` therefore captures the client's socket task, polls the task, and stops at
//! the first disconnect.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures::FutureExt;
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use zookeeper_client::{self as zk, SessionState, StateWatcher};

use super::{Address, Client, ConnectOptions, SessionRequest};
use crate::clock;
use crate::error::{Error, ErrorKind, Result};
use crate::types::SessionInfo;

/// Dropping a `Transport` closes the socket, and leaves the session open on the servers.
pub(crate) struct Transport {
    // Never poll `task` after `client` was dropped, except in `close_session`: `task` would send
    // CloseSession, which releases every lock immediately, possibly before its holder has stopped.
    task: SocketTask,
    client: Client,
    address: Address,
}

type TaskFuture = Pin<Box<dyn Future<Output = ()> + Send>>;

struct SocketTask {
    /// `future` is not polled again once `has_ended` is set, because another poll would reconnect.
    future: Option<TaskFuture>,
    has_ended: bool,
    last_polled_at: Duration,
    /// After the process is suspended for longer than `max_poll_interval`, the task could miss its
    /// reconnect deadline and then busy-loop.
    max_poll_interval: Duration,
    wake_signal: Arc<WakeSignal>,
    state_watcher: StateWatcher,
    auth_failure_cause: &'static str,
}

/// Records the task's wake-ups, because each unnecessary poll costs a system call.
struct WakeSignal {
    is_woken: AtomicBool,
    owner_waker: AtomicWaker,
}

impl Wake for WakeSignal {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, SeqCst);
        self.owner_waker.wake();
    }
}

#[derive(Default)]
struct TaskCapture(Mutex<Option<TaskFuture>>);

impl spawns_core::Spawn for TaskCapture {
    fn spawn(&self, task: spawns_core::Task) {
        *self.0.lock() = Some(Box::into_pin(task.future));
    }
}

impl Transport {
    /// Makes one attempt to connect to `address`. The error kind is `SessionExpired` only if the
    /// server reported that the session expired.
    pub async fn connect(
        address: &Address,
        options: &ConnectOptions,
        request: SessionRequest<'_>,
        session_timeout: Duration,
    ) -> Result<Self> {
        let connect_string = address.to_string();
        let connector = options.build_connector(address, request, session_timeout);
        let mut connect_future = pin!(connector.connect(&connect_string));
        let task_capture = TaskCapture::default();
        let connect_with_capture = poll_fn(|cx| {
            // `zookeeper-client` passes its socket task to the spawner that is in scope.
            let _spawner_scope = spawns_core::enter(&task_capture);
            connect_future.as_mut().poll(cx)
        });
        let client = connect_with_capture.await.map_err(|error| {
            let (kind, cause) = match error {
                zk::Error::AuthFailed => (
                    ErrorKind::AuthFailed,
                    options.describe_auth_failure().into(),
                ),
                zk::Error::SessionExpired => return create_session_expired_error(),
                zk::Error::BadArguments(cause) => (ErrorKind::InvalidInput, (*cause).into()),
                zk::Error::NoHosts | zk::Error::Timeout => {
                    (ErrorKind::ConnectionLoss, "the handshake failed".into())
                }
                error => (ErrorKind::ConnectionLoss, error.to_string()),
            };
            Error::without_path(kind, format!("cannot connect to {address}: {cause}"))
        })?;
        let wake_signal = WakeSignal {
            is_woken: AtomicBool::new(true),
            owner_waker: AtomicWaker::new(),
        };
        Ok(Self {
            task: SocketTask {
                future: task_capture.0.into_inner(),
                has_ended: false,
                last_polled_at: clock::now(),
                max_poll_interval: client.session_timeout() * 7 / 8,
                wake_signal: Arc::new(wake_signal),
                state_watcher: client.state_watcher(),
                auth_failure_cause: options.describe_auth_failure(),
            },
            client: Client::new(client),
            address: address.clone(),
        })
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn session_info(&self) -> &SessionInfo {
        self.client.0.session()
    }

    /// The negotiated session timeout.
    pub fn session_timeout(&self) -> Duration {
        self.client.0.session_timeout()
    }

    /// Returns whether [`perform_io`](Self::perform_io) has work, and registers the waker of `cx`
    /// to be woken when new work arrives.
    pub fn is_ready(&self, cx: &Context<'_>) -> bool {
        self.task.wake_signal.owner_waker.register(cx.waker());
        self.task.wake_signal.is_woken.load(SeqCst)
    }

    /// Writes the requests, and completes the futures and watchers whose responses and events have
    /// arrived. An error ends the connection. An error whose kind is not `ConnectionLoss` also ends
    /// the session.
    pub fn perform_io(&mut self) -> Result<()> {
        self.task.perform_io()
    }

    /// Performs I/O until `future` completes or the connection ends.
    pub async fn perform_io_until<T>(&mut self, future: impl Future<Output = T>) -> Result<T> {
        self.task.perform_io_until(future).await
    }

    /// Closes the session on the server. No clone of the [`client`](Self::client) may remain.
    /// Returns false if the connection ended before the server's response.
    pub async fn close_session(self) -> bool {
        let Self {
            mut task, client, ..
        } = self;
        // `zookeeper-client` sends CloseSession when its last handle is dropped.
        drop(client);
        let io_result = task.perform_io_until(std::future::pending::<()>()).await;
        io_result.is_err_and(|error| error.kind() != ErrorKind::ConnectionLoss)
    }
}

impl SocketTask {
    fn perform_io(&mut self) -> Result<()> {
        self.wake_signal.is_woken.store(false, SeqCst);
        let waker = Waker::from(self.wake_signal.clone());
        let previous_poll_at = std::mem::replace(&mut self.last_polled_at, clock::now());
        let may_poll =
            !self.has_ended && self.last_polled_at - previous_poll_at < self.max_poll_interval;
        let is_running = (self.future.as_mut().filter(|_| may_poll)).is_some_and(|future| {
            future
                .poll_unpin(&mut Context::from_waker(&waker))
                .is_pending()
        });
        let error = match self.state_watcher.peek_state() {
            SessionState::SyncConnected | SessionState::ConnectedReadOnly if is_running => {
                return Ok(());
            }
            SessionState::Expired => create_session_expired_error(),
            SessionState::AuthFailed => {
                Error::without_path(ErrorKind::AuthFailed, self.auth_failure_cause)
            }
            SessionState::Closed => Error::without_path(ErrorKind::Closed, "the session is closed"),
            _ => Error::without_path(ErrorKind::ConnectionLoss, "the connection was lost"),
        };
        self.has_ended = true;
        Err(error)
    }

    async fn perform_io_until<T>(&mut self, future: impl Future<Output = T>) -> Result<T> {
        let mut future = pin!(future);
        poll_fn(|cx| {
            if let Poll::Ready(output) = future.as_mut().poll(cx) {
                return Poll::Ready(Ok(output));
            }
            self.wake_signal.owner_waker.register(cx.waker());
            self.perform_io()?;
            Poll::Pending
        })
        .await
    }
}

fn create_session_expired_error() -> Error {
    Error::without_path(ErrorKind::SessionExpired, "the session expired")
}
