//! The persistent node, which is recreated whenever it is deleted.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, stream};
use zk_curator::{CreateMode, Curator, Error, ErrorKind, Result};

use super::reconciler::{NodeSpec, NodeState, run_reconciler};
use crate::common::{BackgroundTask, Deadline, RecipeContext, TaskState};

/// A node that is recreated after a deletion or a session expiry, until this value is closed or
/// dropped.
///
/// ```no_run
/// use zk_curator_recipes::{Curator, PersistentNode, Result};
///
/// # async fn run_example(client: Curator) -> Result<()> {
/// let registration =
///     PersistentNode::builder(&client, "/services/api/host-1", "10.0.0.7:8080").start()?;
/// registration.wait_for_initial_create().await?;
/// // ... serve ...
/// registration.close().await
/// # }
/// ```
///
/// The node is recreated under the same name, with the latest data. The node may already exist, for
/// example when a process restarts before its previous session has expired. In that case the node's
/// data is overwritten, and the node is recreated after its deletion. Later writes by other clients
/// are not reverted.
#[must_use = "dropping a `PersistentNode` deletes its node"]
#[doc(alias = "PersistentEphemeralNode")]
pub struct PersistentNode {
    pub(super) task: BackgroundTask<NodeState>,
}

/// The settings of a [`PersistentNode`].
#[derive(Debug)]
#[must_use = "a builder does nothing until `start` is called"]
pub struct PersistentNodeBuilder(Result<NodeSpec>);

impl PersistentNodeBuilder {
    /// Sets the create mode to `mode`. The default is [`CreateMode::Ephemeral`]. A sequential
    /// `mode` requires [`with_protection`](Self::with_protection), and creates a child of the
    /// builder's `path` if `path` ends in a slash.
    pub fn mode(self, mode: CreateMode) -> Self {
        Self(self.0.map(|spec| NodeSpec { mode, ..spec }))
    }

    /// Prefixes the node's name with `_c_<uuid>-`.
    pub fn with_protection(self) -> Self {
        Self(self.0.map(|spec| NodeSpec {
            is_protected: true,
            ..spec
        }))
    }

    /// Sets the node's time to live to `ttl`. `ttl` applies to the persistent modes.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self(self.0.map(|spec| NodeSpec {
            ttl: Some(ttl),
            ..spec
        }))
    }

    /// Disables parent creation: the create fails if the parent is missing. By default, a missing
    /// parent is created as a container.
    #[doc(alias = "useParentCreation")]
    pub fn without_parents(self) -> Self {
        Self(self.0.map(|spec| NodeSpec {
            creates_parents: false,
            ..spec
        }))
    }

    pub(super) fn without_delete_on_close(self) -> Self {
        Self(self.0.map(|spec| NodeSpec {
            deletes_on_close: false,
            ..spec
        }))
    }

    /// Starts maintaining the node in the background.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if the builder's `path` is invalid, or if `mode` is sequential
    /// without [`with_protection`](Self::with_protection).
    pub fn start(self) -> Result<PersistentNode> {
        let spec = self.0?;
        if matches!(
            spec.mode,
            CreateMode::EphemeralSequential | CreateMode::PersistentSequential
        ) && !spec.is_protected
        {
            let cause = format!(
                "mode {:?} requires with_protection, because a retry after a lost response \
                 would create a second node",
                spec.mode
            );
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "maintain",
                &spec.context.path,
                cause,
            ));
        }
        let context = spec.context.clone();
        let state = TaskState::new(NodeState {
            desired_data: context.data.clone(),
            ..NodeState::default()
        });
        let task = BackgroundTask::spawn_with_cleanup(&context, state, |state, cancellation| {
            run_reconciler(spec, state, cancellation)
        })?;
        Ok(PersistentNode { task })
    }
}

impl PersistentNode {
    /// Returns a builder for a node at `path` that contains `data`.
    pub fn builder(
        client: &Curator,
        path: impl AsRef<str>,
        data: impl AsRef<[u8]>,
    ) -> PersistentNodeBuilder {
        PersistentNodeBuilder(
            RecipeContext::new(client, path.as_ref()).map(|context| NodeSpec {
                context: context.with_data(data),
                requested_path: path.as_ref().into(),
                mode: CreateMode::Ephemeral,
                is_protected: false,
                ttl: None,
                creates_parents: true,
                deletes_on_close: true,
            }),
        )
    }

    /// Waits until the node has been created, and returns its path. Neither an outage nor a
    /// quota ends the wait; see [background recipes](crate#background-recipes).
    ///
    /// # Errors
    /// The error that has stopped the node's maintenance, such as [`ErrorKind::NoAuth`] or
    /// [`ErrorKind::Closed`].
    pub async fn wait_for_initial_create(&self) -> Result<String> {
        self.task.ensure_running()?;
        self.task.state.wait_until(|state| state.path.clone()).await
    }

    /// The node's path, with any prefix and sequence number, or `None` until the node has been
    /// created.
    pub fn actual_path(&self) -> Option<String> {
        self.task.state.lock().path.clone()
    }

    /// Returns a stream that yields the node's path each time the node is created after this call.
    /// A consumer that lags receives one item for several creations.
    #[doc(alias = "PersistentNodeListener")]
    pub fn creations(&self) -> impl Stream<Item = String> + Send + Unpin + use<> {
        let subscription = (
            self.task.state.clone(),
            self.task.state.lock().creation_count,
        );
        Box::pin(stream::unfold(
            subscription,
            async |(state, delivered_creation_count)| {
                let find_creation = |node_state: &NodeState| match node_state.path.clone() {
                    Some(path) if node_state.creation_count > delivered_creation_count => {
                        Some(Some((path, node_state.creation_count)))
                    }
                    _ => state.ensure_running().is_err().then_some(None),
                };
                let (path, creation_count) = state.wait_ignoring_end(find_creation).await?;
                Some((path, (state, creation_count)))
            },
        ))
    }

    /// The data that the node is created with. The call performs no I/O.
    pub fn data(&self) -> Arc<[u8]> {
        self.task.state.lock().desired_data.clone()
    }

    /// Writes `data` to the node, and uses `data` whenever the node is recreated.
    ///
    /// # Errors
    /// [`ErrorKind::LimitExceeded`] if a request with `data` would exceed `max_request_size`, in
    /// which case no state changes, or if a quota rejects the write, in which case `data` is
    /// written once the quota has capacity. [`ErrorKind::ConnectionLoss`] after the client's
    /// `connection_timeout`, in which case `data` is written later.
    pub async fn set_data(&self, data: impl AsRef<[u8]>) -> Result<()> {
        let data = data.as_ref();

        let client = &self.task.context.client;
        let max_data_size = client.max_data_size(&self.task.context.path)?;
        if data.len() > max_data_size {
            let cause = format!(
                "data is {} bytes, but max_request_size ({}) allows at most {max_data_size}",
                data.len(),
                client.max_request_size()
            );
            return Err(Error::new(
                ErrorKind::LimitExceeded,
                "write",
                &self.task.context.path,
                cause,
            ));
        }
        let revision = self.task.state.update_and_notify(|state| {
            state.desired_data = data.into();
            state.revision += 1;
            state.revision
        });
        let find_write_result = |state: &NodeState| match &state.rejected_write {
            _ if state.written_revision >= Some(revision) => Some(Ok(())),
            Some((rejected_revision, error)) if *rejected_revision >= revision => {
                Some(Err(error.clone()))
            }
            _ => None,
        };
        let write_completion = async { self.task.state.wait_until(find_write_result).await? };
        Deadline::NoWait
            .run_operation(&self.task.context, "write", write_completion)
            .await
    }

    /// Deletes the node, in any create mode, unless another session owns the node. Dropping this
    /// value deletes the node in the background.
    ///
    /// Without [`with_protection`](PersistentNodeBuilder::with_protection), the node of a session
    /// that this client has abandoned remains until the servers expire that session.
    ///
    /// # Errors
    /// [`ErrorKind::ConnectionLoss`] after the client's `connection_timeout`, in which case the
    /// node is deleted later. [`ErrorKind::NoAuth`], or [`ErrorKind::Closed`] if the node remains
    /// because its client is closed.
    pub async fn close(self) -> Result<()> {
        let context = self.task.context.clone();
        let state = self.task.state.clone();
        drop(self);
        let close_completion = state.wait_ignoring_end(|state| state.close_result.clone());
        Deadline::NoWait
            .run_operation(&context, "delete", close_completion)
            .await
    }
}

impl fmt::Debug for PersistentNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PersistentNode")
            .field(&self.task.context)
            .finish()
    }
}
