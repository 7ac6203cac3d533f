//! Tracks a client's current session, and publishes its connection states.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{SetOnce, watch};

use super::state::{ConnectionState, StateMachine};
use crate::driver::{AddressCache, Servers, SessionAccess};
use crate::error::{Error, ErrorKind, Result};
use crate::exit::ExitDelay;
use crate::session::context::{ClientContext, Config, Subscribers};
use crate::session::parts::SessionParts;
use crate::session::status::{SessionEvent, StatusTracker};

pub(crate) struct Connection {
    pub context: Arc<ClientContext>,
    pub state_subscribers: Subscribers<ConnectionState>,
    addresses: Mutex<Arc<AddressCache>>,
    status: watch::Sender<ConnectionStatus>,
    close_reason: SetOnce<Error>,
    /// Set between the start and the end of the shutdown.
    exit_delay: Mutex<Option<ExitDelay>>,
    /// Set once a closed client has closed its session on the server, or that request has failed.
    shutdown_signal: SetOnce<()>,
}

#[derive(Default)]
struct ConnectionStatus {
    state_machine: StateMachine,
    session: Option<Arc<SessionParts>>,
    /// The last session, from its end until the next session is installed.
    ended_session: Option<Arc<SessionParts>>,
}

impl Connection {
    pub fn new(config: Config, servers: Servers) -> Self {
        Self {
            context: Arc::new(ClientContext::new(config)),
            state_subscribers: Subscribers::new(),
            addresses: Mutex::new(AddressCache::new(servers)),
            status: watch::Sender::default(),
            close_reason: SetOnce::new(),
            exit_delay: Mutex::default(),
            shutdown_signal: SetOnce::new(),
        }
    }

    /// The addresses for the next session.
    pub fn addresses(&self) -> Arc<AddressCache> {
        self.addresses.lock().clone()
    }

    pub fn set_servers(&self, servers: Servers) {
        *self.addresses.lock() = AddressCache::new(servers);
    }

    pub fn state(&self) -> Option<ConnectionState> {
        self.status.borrow().state_machine.state
    }

    pub fn current_session(&self) -> Option<Arc<SessionParts>> {
        self.status.borrow().session.clone()
    }

    /// Returns the current session or, between two sessions, the previous session.
    pub fn latest_session(&self) -> Option<Arc<SessionParts>> {
        let status = self.status.borrow();
        status
            .session
            .clone()
            .or_else(|| status.ended_session.clone())
    }

    /// Returns the current session if it is connected and allows `access`.
    pub fn find_usable_session(&self, access: SessionAccess) -> Option<Arc<SessionParts>> {
        self.current_session().filter(|session| {
            let is_writable = !session.status.parameters().is_read_only();
            session.status.is_connected() && (is_writable || access == SessionAccess::Any)
        })
    }

    pub async fn wait_for_session(&self, access: SessionAccess) -> Result<Arc<SessionParts>> {
        let mut status_receiver = self.status.subscribe();
        loop {
            if let Some(reason) = self.close_reason.get() {
                return Err(reason.clone());
            }
            if let Some(session) = self.find_usable_session(access) {
                return Ok(session);
            }
            let _ = status_receiver.changed().await;
        }
    }

    pub async fn wait_until_closed(&self) -> Error {
        self.close_reason.wait().await.clone()
    }

    /// Makes `session` the current session, or ends `session` if the client has been closed. The
    /// event loop of `session` must not be running yet.
    pub(super) fn install_session(&self, session: &Arc<SessionParts>) {
        // `_previous_session` prevents the previous session from being dropped under the `status`
        // lock, because dropping a session may drop users' values.
        let _previous_session = self.latest_session();
        let is_installed = self.status.send_if_modified(|status| {
            let is_open = !self.close_reason.initialized();
            if is_open {
                status.session = Some(session.clone());
                status.ended_session = None;
                let is_read_only = session.status.parameters().is_read_only();
                self.apply_event(
                    status,
                    &session.status,
                    SessionEvent::Connected { is_read_only },
                );
            }
            is_open
        });
        if !is_installed {
            session.lease.end_session(create_closed_error());
        }
    }

    /// Publishes the state change for `event`, if `source` belongs to the current session and the
    /// client is open.
    pub(super) fn handle_session_event(&self, source: &StatusTracker, event: SessionEvent) {
        self.status.send_modify(|status| {
            let is_event_source = |session: &SessionParts| std::ptr::eq(&*session.status, source);
            if status.session.as_deref().is_some_and(is_event_source)
                && !self.close_reason.initialized()
            {
                self.apply_event(status, source, event);
            }
        });
    }

    fn apply_event(
        &self,
        status: &mut ConnectionStatus,
        source: &StatusTracker,
        event: SessionEvent,
    ) {
        if event == SessionEvent::Ended {
            status.ended_session = status.session.take();
        }
        if let Some(state) = status.state_machine.apply_event(event) {
            let session_id = source.parameters().id();
            tracing::info!(?state, session = %session_id, "connection state changed");
            #[cfg(feature = "metrics")]
            metrics::counter!("zk_curator_state_changes_total", "state" => format!("{state:?}"))
                .increment(1);
            self.state_subscribers.publish_event(&state);
        }
    }

    pub fn close(&self) {
        self.shut_down(create_closed_error());
    }

    pub(super) fn shut_down(&self, reason: Error) {
        // The `exit_delay` lock orders `ExitDelay::start` before `complete_shutdown`.
        let mut exit_delay = self.exit_delay.lock();
        if self.close_reason.set(reason.clone()).is_err() {
            return;
        }
        *exit_delay = Some(ExitDelay::start());
        drop(exit_delay);
        if let Some(session) = self
            .status
            .send_replace(ConnectionStatus::default())
            .session
        {
            session.lease.end_session(reason);
        }
        self.context.cleanup_queue.close();
        self.state_subscribers.close();
        self.context.error_subscribers.close();
    }

    pub(super) fn complete_shutdown(&self) {
        self.exit_delay.lock().take();
        let _ = self.shutdown_signal.set(());
    }

    pub async fn wait_for_shutdown(&self) {
        self.shutdown_signal.wait().await;
    }
}

fn create_closed_error() -> Error {
    Error::without_path(ErrorKind::Closed, "the client is closed")
}
