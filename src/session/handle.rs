//! Defines [`Session`], which delegates to the parts of a session.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::lease::SessionLease;
use super::nodes::{Creating, OwnedNode};
use super::parts::SessionParts;
use super::requests::{self, Reply, RequestQueue, SizedPath};
use super::status::SessionParameters;
use super::watches::{self, StandingWatch, Watch, WatchTable};
use crate::driver::WatchDepth;
use crate::error::{Error, Result};
use crate::lock_name::LockKind;
use crate::path::{NodePath, Root};
use crate::types::{CreateMode, NodeData, SessionId, SessionInfo, Stat};

/// One ZooKeeper session, with the namespace of the client that returned it.
///
/// A request is queued when its method is called, not when its future is awaited, and the server
/// responds in that order, except that a release is [sent before](crate::ops#order) a backlog of
/// reads. Each request has one attempt: without a connection it fails immediately with a
/// [transient](crate::ErrorKind::is_transient) error. A `Session` does not keep the client open.
#[derive(Clone)]
pub struct Session {
    pub(crate) parts: Arc<SessionParts>,
    pub(crate) root: Arc<Root>,
}

impl Session {
    /// The name of the thread that a session and its [tasks](Self::spawn) run on.
    pub const THREAD_NAME: &str = "zk-session";

    /// The session's id, which is the `ephemeral_owner` of its ephemeral nodes.
    pub fn id(&self) -> SessionId {
        self.parameters().id()
    }

    /// The negotiated session timeout.
    pub fn timeout(&self) -> Duration {
        self.parameters().timeout
    }

    /// The id and password with which another connection can take over this session. The test kit
    /// uses these credentials to end sessions.
    pub fn credentials(&self) -> SessionInfo {
        self.parameters().credentials.clone()
    }

    /// Waits until requests can be sent. Reads then reflect every earlier write, except a write
    /// that a server of an ensemble has [delayed](crate::ops#retries).
    ///
    /// # Errors
    /// The reason why the session ended.
    pub async fn connected(&self) -> Result<()> {
        self.parts.status.wait_until_connected().await
    }

    /// Resolves, with the reason, when the session ends.
    pub fn ended(&self) -> impl Future<Output = Error> {
        // This method is not an `async fn`, whose state would enlarge every waiter's future.
        self.parts.status.wait_until_ended()
    }

    /// Returns the current session lease, if the session is connected and writable and enough of
    /// the lease remains for a grant. A recipe must not grant a lock without a lease.
    pub fn lease(&self) -> Option<SessionLease> {
        self.parts.lease.current_lease()
    }

    /// Waits for a [`lease`](Self::lease). A lease is guaranteed to become available only while the
    /// session has an [`OwnedNode`].
    ///
    /// # Errors
    /// The reason why the session ended.
    pub async fn leased(&self) -> Result<SessionLease> {
        self.parts.lease.wait_for_lease().await
    }

    /// Prevents [`Curator::close`](crate::Curator::close) from ending this session, and so from
    /// deleting its nodes, for `delay`. The close is delayed automatically for the
    /// [margin](SessionLease::remaining_margin) of this session's own lease.
    pub fn delay_close(&self, delay: Duration) {
        self.parts.lease.delay_close(delay);
    }

    /// Calls `request` again after each transient error, until it succeeds, fails with a
    /// non-transient error, or the session ends.
    pub async fn persist<T, F>(&self, request: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.parts.status.retry_transient_errors(request).await
    }

    /// Runs `task` on the session thread, and drops it when the session ends. `task` must not
    /// block.
    ///
    /// `task` can use tokio's timers and channels, but is not a tokio task.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.parts.spawner.spawn_task(task);
    }

    /// Returns the session's single value of the type parameter `T`, created on first use. The
    /// value holds the state that a recipe's objects share.
    pub fn local<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        self.parts.spawner.get_local()
    }

    /// Runs `read`, or shares the result of another caller's `read` for the same `path` and result
    /// type. The result is never from a `read` that started before this call.
    ///
    /// At most one such read runs at a time, so a burst of callers costs two reads. `read` must not
    /// send a request before it is polled.
    ///
    /// # Cancel safety
    /// A read is dropped once no caller waits for it or for the next read, so `read` must be able
    /// to complete without its own caller.
    ///
    /// # Panics
    /// A panic in `read` also panics the callers that wait for it or for the next read.
    pub fn share_read<T, F>(
        &self,
        path: &str,
        read: F,
    ) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Clone + Send + Sync + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let result = self
            .root
            .resolve_path(path)
            .map(|path| self.queue().share_read(&path, read));
        async { result?.await }
    }

    /// Creates the ephemeral node `parent/_c_<uuid>-<kind><sequence>`, and missing ancestors as
    /// containers.
    ///
    /// If the response is lost, the future waits for the next connection and searches for the node.
    /// The future returns a transient error only if no node was created or the session has ended.
    ///
    /// On one of the client's own threads, an [`AclProvider`](crate::AclProvider) runs in a thread
    /// pool. The create is then sent while the future is polled, possibly after later requests.
    ///
    /// # Cancel safety
    /// Dropping the future at any point leaves no node.
    pub fn create_contender(&self, parent: &str, kind: LockKind, data: Arc<[u8]>) -> Creating {
        let path = self
            .root
            .resolve_path(parent)
            .map(|parent| parent.join_child(&kind.unique_prefix()));
        path.map_or_else(Creating::from_error, |path| {
            self.parts
                .nodes
                .create_owned_node(path, data, CreateMode::EphemeralSequential)
        })
    }

    /// Like [`create_contender`](Self::create_contender), but also deletes `old_node` in the same
    /// transaction.
    ///
    /// If the transaction fails, `old_node` is not deleted. This method creates no ancestors, so a
    /// missing `parent` results in [`NoNode`](crate::ErrorKind::NoNode), as does a missing
    /// `old_node`.
    pub fn trade_for_contender(
        &self,
        old_node: Arc<OwnedNode>,
        parent: &str,
        kind: LockKind,
        data: Arc<[u8]>,
    ) -> impl Future<Output = Result<OwnedNode>> + Send + use<> {
        let path = self
            .root
            .resolve_path(parent)
            .map(|parent| parent.join_child(&kind.unique_prefix()));
        let create_result = path.map(|path| old_node.replace_node(path, data));
        async move { create_result?.await }
    }

    /// Like [`create_contender`](Self::create_contender), for an ephemeral node at exactly `path`.
    ///
    /// Each call needs a unique name, such as a new UUID, because a delayed background delete
    /// removes any node with that name.
    pub fn create_unique(&self, path: &str, data: Arc<[u8]>) -> Creating {
        self.root
            .resolve_path(path)
            .map_or_else(Creating::from_error, |path| {
                self.parts
                    .nodes
                    .create_owned_node(path, data, CreateMode::Ephemeral)
            })
    }

    /// Creates `parent` as a container if it may be missing, without waiting for the response.
    ///
    /// `create_contender` already sends such a create for its own `parent`. Call this method for
    /// the parent of that path, to save a round trip.
    pub fn prepare_directory(&self, parent: &str) -> Result<()> {
        self.root
            .resolve_path(parent)
            .map(|parent| self.parts.nodes.prepare_parent(parent))
    }

    /// Synchronizes the connected server with the leader before the server responds to later
    /// requests. The sync involves no quorum; see [`Curator::sync`](crate::Curator::sync).
    ///
    /// Dropping the [`Reply`] without awaiting it does not cancel the request, because later reads
    /// depend on the sync.
    pub fn sync(&self, path: &str) -> Reply<()> {
        self.submit_request(path, requests::sync_path)
            .detach_request()
    }

    /// Reads the stat of the node at `path`. The result is `None` if the node does not exist.
    pub fn check_exists(&self, path: &str) -> Reply<Option<Stat>> {
        self.submit_request(path, requests::get_stat)
    }

    /// Reads the data and stat of the node at `path`.
    pub fn get_data(&self, path: &str) -> Reply<(Vec<u8>, Stat)> {
        self.submit_request(path, requests::get_data)
    }

    /// Like [`get_data`](Self::get_data) for each of `paths`, with one result per path. All reads
    /// are sent immediately, up to 80 per request. For nodes that may be large, use
    /// [`get_data_in_bulk`](Self::get_data_in_bulk).
    pub fn get_data_of_each<P: AsRef<str>>(
        &self,
        paths: &[P],
    ) -> impl Future<Output = Result<Vec<Result<NodeData>>>> + Send + use<P> {
        let nodes: Result<Vec<_>> = paths
            .iter()
            .map(|path| {
                Ok(SizedPath {
                    path: self.root.resolve_path(path.as_ref())?,
                    data_size: None,
                })
            })
            .collect();
        let responses = nodes.map(|nodes| requests::get_data_of_each(self.queue(), &nodes));
        async { responses?.await }
    }

    /// Like [`get_data_of_each`](Self::get_data_of_each), for any amount of data on a connection of
    /// any bandwidth.
    ///
    /// This method reads the nodes' sizes first, unless the connection's measured bandwidth
    /// suffices for nodes of the maximum size. The requests are sent while the future is polled.
    pub async fn get_data_in_bulk(&self, paths: &[String]) -> Result<Vec<Result<NodeData>>> {
        requests::read_nodes_in_bulk(
            self.queue(),
            paths
                .iter()
                .map(|path| self.root.resolve_path(path))
                .collect::<Result<_>>()?,
        )
        .await
    }

    /// Lists the children of `path`, a recipe's parent, without the [`OwnedNode`]s that this client
    /// has dropped.
    ///
    /// After an outage or on a new session, the deletes of those nodes may still be pending. This
    /// method completes those deletes, so use it wherever children count as participants. A missing
    /// parent has no children.
    pub fn get_live_children(
        &self,
        path: &str,
    ) -> impl Future<Output = Result<Vec<String>>> + Send + use<> {
        let listing = self
            .root
            .resolve_path(path)
            .map(|path| requests::list_live_children(self.queue(), &path));
        async { listing?.await }
    }

    /// Lists the names of the children of `path`, in unspecified order.
    pub fn get_children(&self, path: &str) -> Reply<Vec<String>> {
        self.submit_request(path, requests::get_children)
    }

    /// Like [`check_exists`](Self::check_exists), and sets a watch even if the node is missing.
    pub fn watch_exists(&self, path: &str) -> Reply<(Option<Stat>, Watch)> {
        self.submit_watch_request(path, watches::watch_stat)
    }

    /// Like [`get_data`](Self::get_data), and sets a watch. No watch is set on a missing node, so
    /// use this method for predecessors.
    pub fn watch_data(&self, path: &str) -> Reply<((Vec<u8>, Stat), Watch)> {
        self.submit_watch_request(path, watches::watch_data)
    }

    /// Like [`get_children`](Self::get_children), and sets a watch.
    pub fn watch_children(&self, path: &str) -> Reply<(Vec<String>, Watch)> {
        self.submit_watch_request(path, watches::watch_children)
    }

    /// Sets a persistent watch on the node at `path`, or with `recursive` on its whole subtree. The
    /// watch ends at the next disconnect.
    pub fn watch_persistently(&self, path: &str, recursive: bool) -> Reply<StandingWatch> {
        let depth = if recursive {
            WatchDepth::Subtree
        } else {
            WatchDepth::Node
        };
        self.submit_watch_request(path, |table, path| {
            watches::add_persistent_watch(table, path, depth)
        })
    }

    pub(crate) fn submit_request<T>(
        &self,
        path: &str,
        request: impl FnOnce(&Arc<RequestQueue>, &NodePath) -> Reply<T>,
    ) -> Reply<T> {
        Reply::from_fallible(|| Ok(request(self.queue(), &self.root.resolve_path(path)?)))
    }

    fn submit_watch_request<T>(
        &self,
        path: &str,
        request: impl FnOnce(&Arc<WatchTable>, &NodePath) -> Reply<T>,
    ) -> Reply<T> {
        self.submit_request(path, |_, path| request(&self.parts.watches, path))
    }

    pub(crate) fn queue(&self) -> &Arc<RequestQueue> {
        &self.parts.queue
    }

    fn parameters(&self) -> &SessionParameters {
        self.parts.status.parameters()
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("id", &self.id())
            .field("watches", &self.parts.watches.watch_count())
            .field("tasks", &self.parts.spawner.task_count())
            .finish()
    }
}
