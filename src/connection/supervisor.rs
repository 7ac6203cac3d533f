//! Opens successive sessions, and enforces each session's deadlines from outside the session
//! thread.

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use super::Connection;
use crate::driver::SessionAccess;
use crate::error::{Error, ErrorKind, Result};
use crate::session::Session;
use crate::session::context::report_error;
use crate::session::event_loop::{OpenedSession, SessionLoop, open_session};
use crate::session::parts::SessionParts;
use crate::threads::spawn_client_thread;

const THREAD_RETRY_DELAY: Duration = Duration::from_secs(1);

pub(crate) fn start_supervisor(connection: Arc<Connection>) -> Result<()> {
    spawn_client_thread("zk-supervisor", || {
        // The runtime provides tokio's timers to the tasks of `Session::spawn`. Without the I/O
        // driver, building the runtime requires no system resource that could fail.
        if let Ok(runtime) = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()
        {
            runtime.block_on(supervise_sessions(connection));
        }
    })
}

async fn supervise_sessions(connection: Arc<Connection>) {
    let (thread_guard, mut thread_guard_receiver) = mpsc::channel(1);
    let reason = run_sessions(&connection, thread_guard).await;
    if reason.kind() != ErrorKind::Closed {
        report_error(&connection.context.error_subscribers, &reason);
        connection.shut_down(reason);
    }
    connection.complete_shutdown();
    // Wait for the session threads to exit, because they use this runtime's timers.
    thread_guard_receiver.recv().await;
}

/// Opens successive sessions, and returns the error that stops the client. Each session thread
/// holds a clone of `thread_guard`.
async fn run_sessions(connection: &Arc<Connection>, thread_guard: mpsc::Sender<()>) -> Error {
    let context = &connection.context;
    let open_new_session = |access| open_session(context, || connection.addresses(), access);
    let mut writable_open_result = None;
    loop {
        let open_result = match writable_open_result.take() {
            Some(open_result) => open_result,
            None => tokio::select! {
                biased;
                reason = connection.wait_until_closed() => Err(reason),
                open_result = open_new_session(context.config.session_access) => open_result,
            },
        };
        let (session, completion_receiver) = match open_result {
            Ok(opened_session) => start_session(connection, opened_session, thread_guard.clone()),
            Err(reason) => return reason,
        };
        let is_read_only = session.status.parameters().is_read_only();
        let writable_session_future =
            OptionFuture::from(is_read_only.then(|| open_new_session(SessionAccess::Writable)));
        let reason = tokio::select! {
            biased;
            reason = enforce_deadlines(&session) => reason,
            Some(open_result) = writable_session_future => {
                writable_open_result = Some(open_result);
                let message = "the read-only session ended, because a writable server is available";
                session.lease.end_session(Error::without_path(ErrorKind::SessionExpired, message));
                continue;
            }
        };
        if reason.kind() == ErrorKind::Closed {
            let _ = completion_receiver.await;
        }
        if reason.kind() != ErrorKind::SessionExpired {
            return reason;
        }
    }
}

/// Installs `opened_session` in `connection`, and starts the session thread. The returned receiver
/// resolves when the session thread has stopped delaying `Curator::close`.
fn start_session(
    connection: &Arc<Connection>,
    opened_session: OpenedSession,
    thread_guard: mpsc::Sender<()>,
) -> (Arc<SessionParts>, oneshot::Receiver<()>) {
    let weak_connection = Arc::downgrade(connection);
    let session_loop = SessionLoop::new(
        connection.context.clone(),
        opened_session,
        Box::new(move |source, event| {
            if let Some(connection) = weak_connection.upgrade() {
                connection.handle_session_event(source, event);
            }
        }),
    );
    let session = session_loop.parts().clone();
    connection.install_session(&session);
    let (completion_sender, completion_receiver) = oneshot::channel();
    let runtime = Handle::current();
    let spawn_result = spawn_client_thread(Session::THREAD_NAME, move || {
        let _thread_guard = thread_guard;
        let _runtime_guard = runtime.enter();
        session_loop.run_session(completion_sender);
    });
    if let Err(error) = spawn_result {
        // The session has ended with `session_loop`. `THREAD_RETRY_DELAY` prevents a busy loop of
        // new sessions.
        tracing::warn!(
            %error,
            "cannot start the session thread; opening a new session in {THREAD_RETRY_DELAY:?}"
        );
        std::thread::sleep(THREAD_RETRY_DELAY);
    }
    (session, completion_receiver)
}

/// Ends `session.lease` when the lease expires, and abandons `session` once no response has arrived
/// for the session timeout. Returns the reason why the session has ended.
async fn enforce_deadlines(session: &SessionParts) -> Error {
    while let Some(check_delay) = session.lease.check_deadlines() {
        tokio::select! {
            () = sleep(check_delay) => {}
            reason = session.status.wait_until_ended() => return reason,
        }
    }
    let message = format!(
        "the session was abandoned: no server responded within the session timeout ({:?})",
        session.status.parameters().timeout
    );
    session
        .lease
        .end_session(Error::without_path(ErrorKind::SessionExpired, message));
    session.status.wait_until_ended().await
}
