//! Defines [`Curator`], the public client handle.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::Stream;

use super::listener::start_listener;
use super::{ConnectionStateListener, CuratorBuilder, ListenerHandle};
use crate::clock::timeout;
use crate::connection::{ClientHandle, Connection, ConnectionState};
use crate::driver::{Servers, SessionAccess};
use crate::error::{Error, ErrorKind, Result};
use crate::gzip;
use crate::ops::{Create, Delete, Read, SetAcl, SetData, Transaction, WatchableRead};
use crate::path::Root;
use crate::session::Session;
use crate::session::context::{Config, report_error};
use crate::session::requests::{self, size};
use crate::types::{Acl, SessionId, Stat};

/// A ZooKeeper client that retries failed calls and replaces an expired session.
///
/// Clones are reference-counted and share one session, so create one client per process. The
/// session runs on dedicated threads, so a busy caller's runtime cannot cause the session to
/// expire. Every future and stream of the client runs on any executor.
///
/// The session ends with [`close`](Self::close), or in the background once the last clone, recipe
/// and guard is dropped. A process that exits normally first waits up to 3 seconds for its pending
/// releases to be sent. The lock of a guard that was never dropped stays held for a session
/// timeout.
///
/// [`ops`](crate::ops) describes how the node operations retry.
#[derive(Clone)]
#[doc(alias = "CuratorFramework")]
pub struct Curator {
    pub(super) handle: ClientHandle,
}

impl Curator {
    /// Starts configuring a client for `servers`, such as `zk1:2181,zk2:2181/app`.
    ///
    /// The port defaults to 2181. A path after the last server is a chroot, which is created on
    /// demand.
    #[doc(alias = "newClient", alias = "connectString")]
    pub fn builder(servers: impl Into<String>) -> CuratorBuilder {
        CuratorBuilder::new(servers.into())
    }

    /// Returns a view of the same session that uses `namespace` instead of this client's namespace.
    /// An empty `namespace` means no namespace.
    pub fn using_namespace(&self, namespace: &str) -> Result<Self> {
        let root = Root::new(&self.config().chroot, namespace)?;
        Ok(Self {
            handle: self.handle.with_root(root),
        })
    }

    /// The namespace, without leading or trailing slashes.
    pub fn namespace(&self) -> &str {
        self.handle.root.namespace()
    }

    /// Returns the full path of `path` on the servers: the chroot, the namespace and `path`.
    pub fn server_path(&self, path: &str) -> Result<String> {
        Ok(self.handle.root.resolve_path(path)?.server_path().into())
    }

    /// Whether `other` is a clone or a view of this client, and so shares its sessions.
    pub fn shares_session_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(self.connection(), other.connection())
    }

    /// The data of nodes that are created without explicit data.
    pub fn default_data(&self) -> Arc<[u8]> {
        self.config().default_data.clone()
    }

    /// How long one attempt of a call waits for a connection.
    pub fn connection_timeout(&self) -> Duration {
        self.config().connection_timeout
    }

    /// The size, in bytes, of the largest request that the client sends.
    pub fn max_request_size(&self) -> usize {
        self.config().max_request_size
    }

    /// The maximum data size, in bytes, of a create at `path` in any mode, with the ACL provider's
    /// ACL.
    pub fn max_data_size(&self, path: &str) -> Result<usize> {
        let path = self.handle.root.resolve_path(path)?;
        let auth_entry_size = self
            .connection()
            .latest_session()
            .map_or(0, |session| session.status.parameters().auth_entry_size);
        let acl_size = size::measure_acl(&self.config().get_acl(&path), auth_entry_size);
        let overhead = size::measure_max_create_overhead(path.server_path(), acl_size);
        Ok(self.max_request_size().saturating_sub(overhead))
    }

    /// The id of the current session, if there is one.
    pub fn session_id(&self) -> Option<SessionId> {
        self.connection()
            .current_session()
            .map(|session| session.status.parameters().id())
    }

    /// The negotiated timeout of the current session, if there is one.
    pub fn session_timeout(&self) -> Option<Duration> {
        self.connection()
            .current_session()
            .map(|session| session.status.parameters().timeout)
    }

    /// Replaces the server list with `servers` for later sessions. The current session keeps its
    /// list and its locks.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if `servers` is malformed or has a different chroot. The chroot
    /// may be omitted.
    #[doc(alias = "EnsembleProvider", alias = "updateServerList")]
    pub fn set_servers(&self, servers: &str) -> Result<()> {
        let servers = Servers::parse(servers, self.config().connect_options.default_protocol())?;
        if !servers.chroot.is_empty() && servers.chroot != self.config().chroot {
            let cause = format!(
                "the chroot is fixed at start, and this client's chroot is {:?}",
                self.config().chroot
            );
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "change the chroot to",
                &servers.chroot,
                cause,
            ));
        }
        self.connection().set_servers(servers);
        Ok(())
    }

    /// The latest connection state, or `None` before the first session and after `close`.
    pub fn connection_state(&self) -> Option<ConnectionState> {
        self.connection().state()
    }

    /// Whether the client has a writable connection, and no response is overdue by 400 ms or more.
    ///
    /// Use `is_responsive` to distinguish a timeout on a contended lock from unresponsive servers,
    /// long before the state is `Suspended`. After a reconnect the result can remain false for 1/16
    /// of the session timeout, during which no lock is granted.
    pub fn is_responsive(&self) -> bool {
        let session = self
            .connection()
            .find_usable_session(SessionAccess::Writable);
        session.is_some_and(|session| {
            session.queue.stall_duration() < Some(Duration::from_millis(400))
                && session.lease.is_lease_obtainable()
        })
    }

    /// Returns a stream of every later change of the connection state, in order. The stream ends
    /// when the client closes.
    pub fn connection_states(&self) -> impl Stream<Item = ConnectionState> + Send + Unpin + use<> {
        self.connection().state_subscribers.subscribe()
    }

    /// Calls `listener` for every later change of the connection state, on the current tokio
    /// runtime or, without a runtime, on a dedicated thread.
    ///
    /// # Errors
    /// [`ErrorKind::Other`] if that thread cannot be started.
    #[doc(alias = "getConnectionStateListenable")]
    pub fn add_listener(&self, listener: impl ConnectionStateListener) -> Result<ListenerHandle> {
        start_listener(self, Box::new(listener))
    }

    /// Returns a stream of the errors that have no caller to return to: a rejected background
    /// delete, rejected credentials, a recipe that has stopped or keeps failing, or a panic in a
    /// callback. The stream does not report outages. The errors are also logged. The stream ends
    /// when the client closes.
    #[doc(alias = "UnhandledErrorListener")]
    pub fn background_errors(&self) -> impl Stream<Item = Error> + Send + Unpin + use<> {
        self.connection().context.error_subscribers.subscribe()
    }

    /// Logs `error` and publishes it to [`background_errors`](Self::background_errors). This method
    /// is intended for recipes.
    pub fn report_background_error(&self, error: Error) {
        report_error(&self.connection().context.error_subscribers, &error);
    }

    /// Runs a recipe's `task` on the client's background thread, across sessions and independently
    /// of the caller's runtime. `task` is dropped once the last clone of the client is dropped.
    ///
    /// `task` must not block, so call user code through [`threads::run_callback`]. The thread has
    /// no tokio runtime, so use the timers in [`clock`](crate::clock).
    ///
    /// # Errors
    /// [`ErrorKind::Other`] if the thread cannot be started.
    ///
    /// [`threads::run_callback`]: crate::threads::run_callback
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> Result<()> {
        self.handle.spawn_background_task(Box::pin(task))
    }

    /// Returns the value of type `T` that all of this client's callers share for the [server
    /// path](Self::server_path) of `path`. The value is created if no caller holds a reference to
    /// it.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] for an invalid `path`.
    pub fn get_path_local<T: Default + Send + Sync + 'static>(&self, path: &str) -> Result<Arc<T>> {
        let path = self.handle.root.resolve_path(path)?;
        Ok(self.connection().context.path_locals.get_or_create(&path))
    }

    /// Waits, without a timeout, until the client is connected.
    ///
    /// # Errors
    /// [`ErrorKind::Closed`] or [`ErrorKind::AuthFailed`].
    #[doc(alias = "blockUntilConnected")]
    pub async fn wait_until_connected(&self) -> Result<()> {
        self.connection()
            .wait_for_session(SessionAccess::Any)
            .await
            .map(drop)
    }

    /// Waits until the current session is connected, and returns that session. Use the session for
    /// work that must not continue on another session.
    ///
    /// # Errors
    /// [`ErrorKind::ConnectionLoss`] after [`connection_timeout`](Self::connection_timeout),
    /// [`ErrorKind::Closed`] or [`ErrorKind::AuthFailed`].
    #[doc(alias = "getZookeeperClient")]
    pub async fn session(&self) -> Result<Session> {
        self.handle.wait_for_session(SessionAccess::Any).await
    }

    /// Runs `attempt` on the current session, and repeats it under the retry policy after a
    /// transient error.
    ///
    /// A request that failed may still have been applied, so `attempt` must be safe to repeat.
    /// [`ErrorKind::OutcomeUnknown`], which the client's own operations return, is not transient.
    #[doc(alias = "callWithRetry")]
    pub async fn with_retries<T, F>(&self, attempt: impl FnMut(Session) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.handle.run_with_retries(attempt).await
    }

    /// Ends the session for every clone and view, which releases its locks immediately.
    ///
    /// Every grant is marked lost first, and pending calls fail with [`ErrorKind::Closed`]. `close`
    /// waits for the server's response only while there is a connection, and at most for
    /// [`connection_timeout`](Self::connection_timeout). If a grant was lost to an outage less than
    /// a quarter of the session timeout ago, the session ends only after that quarter has elapsed,
    /// so that no other holder starts before the previous holder's work has stopped.
    ///
    /// Pending guaranteed deletes are discarded, as is the pending delete of a cancelled protected
    /// create.
    pub async fn close(&self) {
        self.connection().close();
        let _ = timeout(
            self.connection_timeout(),
            self.connection().wait_for_shutdown(),
        )
        .await;
    }

    /// Resolves, with the reason, once the client has been closed or its credentials have been
    /// rejected.
    pub fn closed(&self) -> impl Future<Output = Error> + Send + use<> {
        let connection = self.connection().clone();
        async move { connection.wait_until_closed().await }
    }

    /// Creates a node at `path`. By default the node is persistent, has the client's default data,
    /// and requires an existing parent.
    pub fn create(&self, path: impl AsRef<str>) -> Create {
        Create::new(&self.handle, path.as_ref())
    }

    /// Reads the data and stat of the node at `path`.
    pub fn get_data(&self, path: impl AsRef<str>) -> WatchableRead<(Vec<u8>, Stat)> {
        Read::new(&self.handle, path.as_ref(), Session::get_data)
            .with_watch_request(Session::watch_data)
    }

    /// Replaces the data of the node at `path` with `data`.
    pub fn set_data(&self, path: impl AsRef<str>, data: impl AsRef<[u8]>) -> SetData {
        SetData::new(&self.handle, path.as_ref(), data.as_ref().into())
    }

    /// Reads the stat of the node at `path`, or `None` if the node does not exist.
    pub fn check_exists(&self, path: impl AsRef<str>) -> WatchableRead<Option<Stat>> {
        Read::new(&self.handle, path.as_ref(), Session::check_exists)
            .with_root_creation()
            .with_watch_request(Session::watch_exists)
    }

    /// Lists the names of the children of `path`, in unspecified order.
    pub fn get_children(&self, path: impl AsRef<str>) -> WatchableRead<Vec<String>> {
        Read::new(&self.handle, path.as_ref(), Session::get_children)
            .with_watch_request(Session::watch_children)
    }

    /// Deletes the node at `path`.
    pub fn delete(&self, path: impl AsRef<str>) -> Delete {
        Delete::new(&self.handle, path.as_ref())
    }

    /// Reads the ACL and stat of the node at `path`.
    pub fn get_acl(&self, path: impl AsRef<str>) -> Read<(Vec<Acl>, Stat)> {
        Read::new(&self.handle, path.as_ref(), |session, path| {
            session.submit_request(path, requests::get_acl)
        })
    }

    /// Replaces the ACL of the node at `path` with `acl`.
    pub fn set_acl(&self, path: impl AsRef<str>, acl: impl Into<Arc<[Acl]>>) -> SetAcl {
        SetAcl::new(&self.handle, path.as_ref(), acl.into())
    }

    /// Synchronizes the connected server with the leader that it follows.
    ///
    /// The next read then normally reflects every write that was committed before this call. `sync`
    /// involves no quorum, so that read can still be stale if the leader has been replaced and has
    /// not yet detected its replacement. For a strict barrier, commit a write first, such as
    /// `transaction().check(path, -1)`.
    pub fn sync(&self, path: impl AsRef<str>) -> Read<()> {
        Read::new(&self.handle, path.as_ref(), Session::sync)
    }

    /// Starts a transaction: several operations that are applied atomically.
    #[doc(alias = "inTransaction", alias = "multi")]
    pub fn transaction(&self) -> Transaction {
        Transaction::new(&self.handle)
    }

    /// Decompresses `data` that was written with `compressed()`, by this crate or by Java Curator.
    /// `path` is used only in errors.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidData`] unless `data` is exactly one complete gzip member, or
    /// [`ErrorKind::LimitExceeded`] if the result exceeds
    /// [`max_decompressed_size`](crate::CuratorBuilder::max_decompressed_size).
    #[doc(alias = "GzipCompressionProvider")]
    pub fn decompress(&self, path: &str, data: &[u8]) -> Result<Vec<u8>> {
        gzip::decompress_data(path, data, self.config().max_decompressed_size)
    }

    fn connection(&self) -> &Arc<Connection> {
        self.handle.connection()
    }

    fn config(&self) -> &Config {
        self.handle.config()
    }
}

impl fmt::Debug for Curator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle.fmt(f)
    }
}
