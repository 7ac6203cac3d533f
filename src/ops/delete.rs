//! Implements the delete builder, and resolves the outcome of an unacknowledged delete.

use std::time::Duration;

use super::impl_awaitable;
use super::resolution::UnacknowledgedDelete;
use super::write::{self, UnacknowledgedWrite, Write, WriteResolution};
use crate::clock;
use crate::connection::ClientHandle;
use crate::error::ignore_error_kind;
use crate::path::NodePath;
use crate::session::cleanup::delete_target;
use crate::session::context::{
    DeleteTarget, NamedNode, NodeIdentity, PendingDelete, SessionSnapshot,
};
use crate::session::{Session, nodes, requests};
use crate::{ErrorKind, Result, Stat};

/// A builder for a delete, from [`Curator::delete`](crate::Curator::delete).
#[must_use = "no request is sent until the builder is awaited"]
pub struct Delete {
    client: ClientHandle,
    path: String,
    version: Option<i32>,
    is_guaranteed: bool,
    /// The node to delete, if the caller has identified it with `guaranteed_for`.
    identity: Option<NodeIdentity>,
    is_recursive: bool,
    is_quiet: bool,
}

impl Delete {
    pub(crate) fn new(client: &ClientHandle, path: &str) -> Self {
        Self {
            client: client.clone(),
            path: path.into(),
            version: None,
            is_guaranteed: false,
            identity: None,
            is_recursive: false,
            is_quiet: false,
        }
    }

    /// Fails with [`ErrorKind::BadVersion`] unless the node is at `version`. As in ZooKeeper, -1
    /// matches any version.
    #[doc(alias = "withVersion")]
    pub fn version(self, version: i32) -> Self {
        Self {
            version: (version != -1).then_some(version),
            ..self
        }
    }

    /// Retries the delete in the background, until the client closes, if the call is dropped or the
    /// servers are unreachable. The call still returns its error.
    ///
    /// The delete targets one node: the first node that the client finds at the path or, if an
    /// outage precedes that read, the ephemeral node that the client's latest session owns at the
    /// path. A node that is created at the path later is not deleted. On a new session, the first
    /// node found may belong to another client, so delete this client's own nodes with
    /// [`guaranteed_for`](Self::guaranteed_for).
    pub fn guaranteed(self) -> Self {
        Self {
            is_guaranteed: true,
            ..self
        }
    }

    /// Behaves like [`guaranteed`](Self::guaranteed), but targets the node that `stat` was read
    /// from. If that node no longer exists, the call succeeds. The client needs permission to read
    /// the node.
    pub fn guaranteed_for(self, stat: &Stat) -> Self {
        Self {
            identity: Some(stat.into()),
            ..self.guaranteed()
        }
    }

    /// Deletes the node's descendants first. The recursive delete is not atomic: a retry does not
    /// delete a tree that has replaced the original tree, but a pass that is in progress does not
    /// detect the replacement.
    ///
    /// If other clients continually create descendants, the call fails with
    /// [`NotEmpty`](ErrorKind::NotEmpty) after 10 passes.
    #[doc(alias = "recursive")]
    pub fn deleting_children_if_needed(self) -> Self {
        Self {
            is_recursive: true,
            ..self
        }
    }

    /// Treats a missing node as success. After a lost response, resends the delete unless the node
    /// may have been created again.
    #[doc(alias = "idempotent")]
    pub fn quietly(self) -> Self {
        Self {
            is_quiet: true,
            ..self
        }
    }

    fn path(&self) -> &str {
        &self.path
    }

    async fn execute_operation(self) -> Result<()> {
        let Self {
            client,
            path,
            version,
            is_guaranteed,
            identity,
            is_recursive,
            is_quiet,
        } = self;
        let path = client.root.resolve_path(&path)?;
        let session_snapshot = client
            .connection()
            .latest_session()
            .filter(|_| is_guaranteed)
            .and_then(|session_parts| {
                Some(SessionSnapshot {
                    requested_at: if session_parts.status.is_connected() {
                        clock::now()
                    } else {
                        Duration::ZERO
                    },
                    newest_zxid: session_parts
                        .queue
                        .ephemerals()
                        .find_known_czxid(&path)?
                        .max(session_parts.queue.zxids().newest_zxid()),
                    session_id: session_parts.status.parameters().id(),
                })
            });
        let target = NamedNode {
            path: path.clone(),
            version,
            is_recursive,
            identity,
            session_snapshot,
        };
        let pending_delete = is_guaranteed.then(|| {
            PendingDelete::new(
                &client.connection().context.cleanup_queue,
                DeleteTarget::Named(target.into()),
            )
        });
        let mut delete_write = DeleteWrite {
            path: path.clone(),
            version,
            is_recursive,
            is_quiet,
            pending_delete,
            max_own_czxid: None,
            tree_identity: None,
        };
        let result = write::run_with_retries(&client, &path, &mut delete_write).await;
        let may_be_incomplete = result.as_ref().is_err_and(|error| {
            error.kind().is_transient() || error.kind() == ErrorKind::OutcomeUnknown
        });
        if let Some(pending_delete) = delete_write.pending_delete.filter(|_| !may_be_incomplete) {
            pending_delete.cancel_delete();
        }
        if is_quiet {
            ignore_error_kind(ErrorKind::NoNode, result).map(drop)
        } else {
            result
        }
    }
}

impl_awaitable!(Delete, "delete", ());

struct DeleteWrite {
    path: NodePath,
    version: Option<i32>,
    is_recursive: bool,
    is_quiet: bool,
    pending_delete: Option<PendingDelete>,
    /// An upper bound on the node's czxid, if the node is an ephemeral node of the sending session.
    /// Only a later node at `path` has a czxid greater than `max_own_czxid`.
    max_own_czxid: Option<i64>,
    /// The identity of the node at `path`, once a recursive delete has started to delete the node's
    /// children.
    tree_identity: Option<NodeIdentity>,
}

impl Write for DeleteWrite {
    type Output = ();
    const OPERATION: &'static str = "delete";

    async fn send_request(&mut self, session: &Session) -> Result<()> {
        // The caller may be targeting a replacement node that `session` has already observed, so
        // `max_own_czxid` includes the newest zxid.
        self.max_own_czxid = session
            .queue()
            .ephemerals()
            .find_known_czxid(&self.path)
            .map(|czxid| czxid.max(session.queue().zxids().newest_zxid()));
        match self
            .pending_delete
            .as_mut()
            .and_then(PendingDelete::target_mut)
        {
            Some(target) => delete_target(session.queue(), target).await.map(drop),
            None if self.is_recursive => {
                nodes::delete_tree(
                    session.queue(),
                    &self.path,
                    self.version,
                    &mut self.tree_identity,
                )
                .await
            }
            None => requests::delete_node(session.queue(), &self.path, self.version).await,
        }
    }

    async fn resolve_outcome(
        &mut self,
        session: &Session,
        unacknowledged_write: &UnacknowledgedWrite,
    ) -> Result<WriteResolution<()>> {
        let current_stat = requests::get_stat(session.queue(), &self.path).await?;
        if current_stat.is_none() {
            session.queue().ephemerals().remove_node(&self.path);
        }
        let evidence = UnacknowledgedDelete {
            is_quiet: self.is_quiet,
            is_guaranteed: self.pending_delete.is_some(),
            max_own_czxid: self.max_own_czxid,
            zxid_before_send: unacknowledged_write.zxid_before_send,
        }
        .assess_node(current_stat.as_ref());
        unacknowledged_write
            .resolve_evidence(session, &self.path, evidence)
            .await
    }
}
