//! A reference that keeps a client open, with the chroot and namespace of one `Curator`.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::future::BoxFuture;

use super::background::BackgroundThread;
use super::{Connection, ConnectionState, RetryState};
use crate::clock::timeout;
use crate::driver::SessionAccess;
use crate::error::{Error, ErrorKind, Result};
use crate::path::Root;
use crate::session::Session;
use crate::session::context::Config;

/// If `session_timeout` is below `SHORT_SESSION_TIMEOUT`, a connection error names the handshake's
/// timeout as a possible cause.
const SHORT_SESSION_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct ClientHandle {
    open_client: Arc<OpenClient>,
    pub root: Arc<Root>,
}

/// Dropping `OpenClient` closes the client.
struct OpenClient {
    connection: Arc<Connection>,
    background_thread: BackgroundThread,
}

impl Drop for OpenClient {
    fn drop(&mut self) {
        self.connection.close();
    }
}

/// A handle that does not keep the client open.
pub(crate) struct WeakClientHandle {
    open_client: Weak<OpenClient>,
    root: Arc<Root>,
}

impl WeakClientHandle {
    pub fn upgrade(&self) -> Option<ClientHandle> {
        Some(ClientHandle {
            open_client: self.open_client.upgrade()?,
            root: self.root.clone(),
        })
    }
}

impl ClientHandle {
    pub fn new(connection: Arc<Connection>, root: Root) -> Self {
        let open_client = OpenClient {
            connection,
            background_thread: BackgroundThread::default(),
        };
        Self {
            open_client: Arc::new(open_client),
            root: Arc::new(root),
        }
    }

    pub fn with_root(&self, root: Root) -> Self {
        Self {
            open_client: self.open_client.clone(),
            root: Arc::new(root),
        }
    }

    pub fn downgrade(&self) -> WeakClientHandle {
        WeakClientHandle {
            open_client: Arc::downgrade(&self.open_client),
            root: self.root.clone(),
        }
    }

    pub fn connection(&self) -> &Arc<Connection> {
        &self.open_client.connection
    }

    pub fn config(&self) -> &Config {
        &self.connection().context.config
    }

    pub fn spawn_background_task(&self, task: BoxFuture<'static, ()>) -> Result<()> {
        self.open_client.background_thread.spawn_task(task)
    }

    pub fn find_usable_session(&self, access: SessionAccess) -> Option<Session> {
        let parts = self.connection().find_usable_session(access)?;
        Some(Session {
            parts,
            root: self.root.clone(),
        })
    }

    /// Waits for a session that allows `access`, for at most `connection_timeout`.
    pub async fn wait_for_session(&self, access: SessionAccess) -> Result<Session> {
        let session_future = self.connection().wait_for_session(access);
        let parts = timeout(self.config().connection_timeout, session_future)
            .await
            .map_err(|_| self.create_connection_timeout_error())??;
        Ok(Session {
            parts,
            root: self.root.clone(),
        })
    }

    pub async fn run_with_retries<T, F>(&self, mut attempt: impl FnMut(Session) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut retry_state = RetryState::new(self);
        loop {
            let session = retry_state.wait_for_session(SessionAccess::Any).await?;
            match attempt(session).await {
                Ok(value) => return Ok(value),
                Err(error) => retry_state.wait_before_retry(error).await?,
            }
        }
    }

    pub(super) fn create_connection_timeout_error(&self) -> Error {
        let addresses = self.connection().addresses();
        let servers = addresses.servers();
        let connection_timeout = self.config().connection_timeout;
        let mut causes = self.config().connect_options.describe_possible_causes();
        if self.config().session_timeout < SHORT_SESSION_TIMEOUT {
            causes += &format!(
                "; a handshake times out after 0.4 times the session timeout ({:?})",
                self.config().session_timeout
            );
        }
        let message = match self.connection().state() {
            Some(ConnectionState::ReadOnly) => format!(
                "{servers} provided only a read-only session within connection_timeout \
                 ({connection_timeout:?})"
            ),
            _ => format!(
                "no connection to {servers} within connection_timeout \
                 ({connection_timeout:?}){causes}"
            ),
        };
        Error::without_path(ErrorKind::ConnectionLoss, message)
    }
}

impl fmt::Debug for ClientHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Curator")
            .field(
                "servers",
                &self.connection().addresses().servers().to_string(),
            )
            .field("namespace", &self.root.namespace())
            .field("state", &self.connection().state())
            .field(
                "background_tasks",
                &self.open_client.background_thread.task_count(),
            )
            .finish_non_exhaustive()
    }
}
