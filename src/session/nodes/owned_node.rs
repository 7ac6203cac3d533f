//! Implements ephemeral nodes that are deleted when their handle or their create future is dropped.

use std::fmt;
use std::sync::Arc;

use futures::TryFutureExt;
use parking_lot::Mutex;

use super::NodeFactory;
use crate::clock::timeout;
use crate::driver::{MultiOp, NewNode, OpOutput};
use crate::error::{Error, ErrorKind, Result};
use crate::exit::ExitDelay;
use crate::lock_name::{LockKind, LockName};
use crate::path::NodePath;
use crate::session::context::{DeleteTarget, PendingDelete};
use crate::session::lease::LeaseRenewal;
use crate::session::requests::{self, Reply, RequestQueue};
use crate::session::watches::{self, Watch};
use crate::types::{CreateMode, Stat};

/// An ephemeral node with a name that is never used again, from [`Session::create_contender`].
///
/// Dropping an `OwnedNode` sends the delete immediately, without blocking and without a runtime. If
/// the delete fails, the client retries in the background, on later sessions too. While a session
/// has an `OwnedNode`, its [lease] is renewed.
///
/// [`Session::create_contender`]: crate::session::Session::create_contender
/// [lease]: crate::session::SessionLease
#[must_use = "dropping an `OwnedNode` deletes its node"]
pub struct OwnedNode {
    factory: Arc<NodeFactory>,
    _lease_renewal: LeaseRenewal,
    path: NodePath,
    czxid: i64,
    data_size: u32,
    pending_delete: Mutex<Option<PendingDelete>>,
}

impl OwnedNode {
    /// The node's path, without the chroot or the namespace.
    pub fn path(&self) -> &str {
        self.path.client_path()
    }

    /// The last segment of the path.
    pub fn name(&self) -> &str {
        self.path.name()
    }

    /// The zxid of the node's creation. A node that was created later has a greater czxid, under
    /// any parent.
    pub fn czxid(&self) -> i64 {
        self.czxid
    }

    /// Reads and watches the node.
    pub fn watch(&self) -> Reply<((Vec<u8>, Stat), Watch)> {
        watches::watch_own_node(self.factory.watches(), &self.path, self.data_size as usize)
    }

    /// Creates a node of `kind` with this node's sequence number, so that both nodes have the same
    /// position in the queue. The request is sent like the request of
    /// [`create_contender`](crate::session::Session::create_contender), and fails with
    /// [`ErrorKind::NoNode`] unless this node still exists.
    pub fn create_twin(
        &self,
        kind: LockKind,
        data: Arc<[u8]>,
    ) -> impl Future<Output = Result<Self>> + Send + use<> {
        let sequence = LockName::parse(self.name()).map_or(0, |name| name.sequence());
        let name = format!("{}{sequence:010}", kind.unique_prefix());
        let path = self.path.parent().join_child(&name);
        let check_op = MultiOp::Check(self.path.clone(), None);
        self.factory
            .create_in_multi(check_op, path, data, CreateMode::Ephemeral)
    }

    /// Deletes this node and creates a sequential node at `path`, in one transaction.
    pub(crate) fn replace_node(
        self: Arc<Self>,
        path: NodePath,
        data: Arc<[u8]>,
    ) -> impl Future<Output = Result<Self>> + Send + use<> {
        let delete_op = MultiOp::Delete(self.path.clone(), None);
        self.factory
            .create_in_multi(delete_op, path, data, CreateMode::EphemeralSequential)
            .inspect_ok(move |_| {
                if let Some(pending_delete) = self.pending_delete.lock().take() {
                    pending_delete.cancel_delete();
                }
            })
    }

    /// Sends the delete immediately. The future resolves when the node has been deleted or the
    /// session has ended. A second call does nothing.
    ///
    /// # Errors
    /// [`ErrorKind::ConnectionLoss`] after the connection timeout, in which case the client retries
    /// in the background, or [`ErrorKind::NoAuth`].
    pub fn delete(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let result_receiver = self
            .pending_delete
            .lock()
            .as_mut()
            .map(PendingDelete::subscribe_result);
        self.send_delete();
        let queue = self.factory.queue().clone();
        let path = self.path.clone();
        async move {
            let Some(result_receiver) = result_receiver else {
                return Ok(());
            };
            let wait_until_deleted = async {
                tokio::select! {
                    biased;
                    Ok(result) = result_receiver => result,
                    _ = queue.status().wait_until_ended() => Ok(()),
                }
            };
            let connection_timeout = queue.config().connection_timeout;
            timeout(connection_timeout, wait_until_deleted)
                .await
                .unwrap_or_else(|_| {
                    let cause = format!(
                        "no server responded within connection_timeout ({connection_timeout:?}); \
                         the client retries the delete in the background"
                    );
                    Err(Error::new(
                        ErrorKind::ConnectionLoss,
                        "delete",
                        path.client_path(),
                        cause,
                    ))
                })
        }
    }

    fn send_delete(&self) {
        // Unless the node's full name is known and the session accepts deletes, `pending_delete` is
        // dropped and so queued. The queued delete waits for a connection, and finds a node whose
        // full name is unknown.
        if let Some(mut pending_delete) = self.pending_delete.lock().take()
            && matches!(pending_delete.target_mut(), Some(DeleteTarget::Unique(_)))
            && self.factory.queue().status().accepts_deletes()
        {
            pending_delete.set_exit_delay(Some(ExitDelay::start()));
            self.factory.release_node(&self.path, pending_delete);
        }
    }

    /// Returns the path that a fenced transaction checks. Fails unless `queue` belongs to this
    /// node's session.
    pub(crate) fn resolve_fence_path(&self, queue: &RequestQueue) -> Result<NodePath> {
        let reject_fence = |kind, cause| {
            Err(Error::new(
                kind,
                "fence a transaction with",
                self.path(),
                cause,
            ))
        };
        let own_queue = self.factory.queue();
        if !Arc::ptr_eq(own_queue.client_context(), queue.client_context()) {
            reject_fence(
                ErrorKind::InvalidInput,
                "the node belongs to another client",
            )
        } else if !std::ptr::eq(&**own_queue, queue) {
            reject_fence(ErrorKind::LockLost, "the node's session has ended")
        } else {
            Ok(self.path.clone())
        }
    }
}

impl Drop for OwnedNode {
    fn drop(&mut self) {
        self.send_delete();
    }
}

impl fmt::Debug for OwnedNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OwnedNode").field(&self.path()).finish()
    }
}

/// An owned node whose create has not completed. A `PendingNode` is constructed before the create
/// is sent, so that dropping it at any point deletes the node that the create produced.
pub(super) struct PendingNode(OwnedNode);

struct CreatedNode {
    path: NodePath,
    czxid: i64,
}

impl PendingNode {
    pub fn new(factory: &Arc<NodeFactory>, node: &mut NewNode) -> Self {
        let cleanup_queue = &factory.queue().client_context().cleanup_queue;
        let pending_delete = Some(PendingDelete::for_create(cleanup_queue, node)).into();
        Self(OwnedNode {
            factory: factory.clone(),
            _lease_renewal: LeaseRenewal::new(factory.lease()),
            path: node.path.clone(),
            czxid: -1,
            data_size: node.data.len() as u32,
            pending_delete,
        })
    }

    pub fn queue(&self) -> &Arc<RequestQueue> {
        self.0.factory.queue()
    }

    pub async fn resolve_create(mut self, response: Result<OpOutput>) -> Result<OwnedNode> {
        let response = match response {
            Ok((path, Some(stat))) => Ok(CreatedNode {
                path,
                czxid: stat.czxid,
            }),
            // Servers before 3.7.2, 3.8.2 and 3.9.0 send no stat for a create in a transaction.
            Ok((path, None)) => {
                let create_deleted_error = || {
                    Error::new(
                        ErrorKind::LockLost,
                        "create",
                        path.client_path(),
                        "the node was deleted before its stat could be read",
                    )
                };
                Box::pin(self.find_created_node())
                    .await?
                    .ok_or_else(create_deleted_error)
            }
            Err(error) if error.is_unacknowledged() => {
                Box::pin(self.find_created_node()).await?.ok_or(error)
            }
            Err(error) => Err(error),
        };
        match response {
            Ok(CreatedNode { path, czxid }) => {
                if let Some(target) = self
                    .0
                    .pending_delete
                    .get_mut()
                    .as_mut()
                    .and_then(PendingDelete::target_mut)
                {
                    *target = DeleteTarget::Unique(path.clone());
                }
                self.0.path = path;
                self.0.czxid = czxid;
                Ok(self.0)
            }
            Err(error) => {
                // An unacknowledged create may still be applied, so its pending delete is not
                // cancelled.
                if let Some(pending_delete) = self
                    .0
                    .pending_delete
                    .get_mut()
                    .take_if(|_| !error.is_unacknowledged())
                {
                    pending_delete.cancel_delete();
                }
                Err(error.clear_unacknowledged())
            }
        }
    }

    async fn find_created_node(&self) -> Result<Option<CreatedNode>> {
        let queue = self.queue();
        let status = queue.status();
        let find_path = || requests::find_node_by_prefix(queue, &self.0.path);
        let Some(path) = status.retry_transient_errors(find_path).await? else {
            return Ok(None);
        };
        let get_stat = || requests::get_stat(queue, &path);
        let Some(stat) = status.retry_transient_errors(get_stat).await? else {
            return Ok(None);
        };
        queue.ephemerals().record_node(&path, stat.czxid);
        Ok(Some(CreatedNode {
            path,
            czxid: stat.czxid,
        }))
    }
}
