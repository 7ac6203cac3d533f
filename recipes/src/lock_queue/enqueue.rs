//! Creates a contender's node, and adds the contender to the session's queue for its parent.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::task::coop::unconstrained;
use zk_curator::session::{OwnedNode, Session, SessionLease};
use zk_curator::{ExitDelay, LockKind, Result};

use super::ContenderNode;
use super::dispatcher::QueueAddress;
use super::message::{Caller, Creation, EnqueueRequest, GrantDetails, Message};
use crate::common::{AttemptResult, RecipeContext, WaitMode, create_task_ended_error};

/// A lock that the queue has granted to a contender.
pub(crate) struct QueueGrant {
    pub queue_handle: QueueHandle,
    pub session: Session,
    pub lease: SessionLease,
    pub czxid: i64,
    /// Whether the contender had to wait for a predecessor.
    pub has_waited: bool,
    /// Whether another contender of the same session was waiting at the time of the grant.
    pub has_local_successor: bool,
    /// An upper bound on the number of earlier nodes at the time of the grant.
    pub earlier_node_count: u32,
}

/// Creates a node of `kind` for a new `contender_node` on `session`, and returns a future for the
/// grant. The create is sent before this function returns.
///
/// With [`WaitMode::NoWait`], the future fails as soon as a predecessor is known to exist.
pub(crate) fn enqueue_contender(
    session: Session,
    context: &RecipeContext,
    kind: LockKind,
    wait_mode: WaitMode,
    contender_node: Arc<ContenderNode>,
) -> impl Future<Output = AttemptResult<QueueGrant>> + Send + use<> {
    let node = session.create_contender(&context.path, kind, context.data.clone());
    let creation = Creation {
        is_probably_first: node.expects_no_rival(),
        node_future: node.boxed(),
    };
    enqueue_creation(session, context, kind, wait_mode, contender_node, creation)
}

/// Like [`enqueue_contender`], for the permit node that `node_future` creates. `contender_node`
/// stores the `permit_limit`.
pub(crate) fn enqueue_permit(
    session: Session,
    context: &RecipeContext,
    wait_mode: WaitMode,
    contender_node: Arc<ContenderNode>,
    node_future: BoxFuture<'static, Result<OwnedNode>>,
) -> impl Future<Output = AttemptResult<QueueGrant>> + Send + use<> {
    let creation = Creation {
        node_future,
        is_probably_first: false,
    };
    enqueue_creation(
        session,
        context,
        LockKind::Lease,
        wait_mode,
        contender_node,
        creation,
    )
}

/// Makes the queue of the permits at `context` read each contender's `permit_limit` again.
pub(crate) fn notify_limit_change(session: &Session, context: &RecipeContext) {
    QueueAddress::new(session, context, LockKind::Lease).send_message(Message::LimitChanged);
}

fn enqueue_creation(
    session: Session,
    context: &RecipeContext,
    kind: LockKind,
    wait_mode: WaitMode,
    contender_node: Arc<ContenderNode>,
    creation: Creation,
) -> impl Future<Output = AttemptResult<QueueGrant>> + Send + use<> {
    let queue_address = QueueAddress::new(&session, context, kind);
    let (grant_sender, grant_receiver) = oneshot::channel();
    queue_address.send_message(Message::Enqueue(EnqueueRequest {
        session: session.clone(),
        parent: context.path.clone(),
        contender_node: contender_node.clone(),
        creation,
        grant_sender,
        wait_mode,
        caller: Caller::current(),
    }));

    let queue_handle = QueueHandle {
        contender_node,
        queue_address: Some(queue_address),
    };
    // An exhausted task budget must not make the caller time out after the grant has been sent.
    unconstrained(grant_receiver).map(move |receive_result| {
        let GrantDetails {
            lease,
            czxid,
            has_waited,
            has_local_successor,
            earlier_node_count,
        } = receive_result.unwrap_or_else(|_| {
            Err(create_task_ended_error(&session, queue_handle.parent_server_path()).into())
        })?;
        Ok(QueueGrant {
            queue_handle,
            session,
            lease,
            czxid,
            has_waited,
            has_local_successor,
            earlier_node_count,
        })
    })
}

/// The caller's handle to its contender. Dropping it deletes the node and removes the contender
/// from the queue.
pub(crate) struct QueueHandle {
    contender_node: Arc<ContenderNode>,
    queue_address: Option<QueueAddress>,
}

impl QueueHandle {
    /// Creates a handle for `contender_node`, which is in no queue.
    pub fn without_queue(contender_node: Arc<ContenderNode>) -> Self {
        Self {
            contender_node,
            queue_address: None,
        }
    }

    pub fn contender_node(&self) -> &Arc<ContenderNode> {
        &self.contender_node
    }

    /// Sends the delete before notifying the queue, so that the next local holder's requests are
    /// ordered after the delete.
    pub fn release_node(&self) -> Option<impl Future<Output = Result<()>> + Send + use<>> {
        let deletion = self
            .contender_node
            .mark_released()
            .map(|node| node.delete());
        self.send_message(Message::Dequeue(self.contender_node.id));
        deletion
    }

    /// Removes the contender from the queue, and returns the node for the caller to delete. The
    /// next local contender is granted without waiting for that delete.
    pub fn into_node(self) -> Option<Arc<OwnedNode>> {
        self.send_message(Message::Dequeue(self.contender_node.id));
        self.contender_node.mark_released()
    }

    /// Requests that the queue replace the write node by a read node with the same rank and with
    /// `data`.
    pub fn request_downgrade(&self, data: Arc<[u8]>) {
        self.send_message(Message::Downgrade(
            self.contender_node.id,
            data,
            ExitDelay::start(),
        ));
    }

    fn parent_server_path(&self) -> &str {
        self.queue_address
            .as_ref()
            .map_or("", QueueAddress::server_path)
    }

    fn send_message(&self, message: Message) {
        if let Some(queue_address) = &self.queue_address {
            queue_address.send_message(message);
        }
    }
}

impl Drop for QueueHandle {
    fn drop(&mut self) {
        if !self.contender_node.is_released() {
            drop(self.release_node());
        }
    }
}
