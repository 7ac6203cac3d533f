//! The messages between a contender's caller and its queue on the session thread.

use std::sync::Arc;

use arcstr::{ArcStr, Substr};
use futures::future::BoxFuture;
use tokio::sync::oneshot;
use zk_curator::session::{OwnedNode, Session, SessionLease};
use zk_curator::{ExitDelay, Result};

use super::contender::{ContenderId, ContenderNode};
use super::listing::QueueFamily;
use crate::common::{AttemptResult, WaitMode};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct QueueKey {
    pub server_path: ArcStr,
    pub family: QueueFamily,
}

/// Sends a grant to its caller. tokio's channel is 24 bytes smaller than that of `futures`.
pub(super) type GrantSender = oneshot::Sender<AttemptResult<GrantDetails>>;

/// The values that the queue sends to a contender's caller when it grants the lock.
pub(super) struct GrantDetails {
    pub lease: SessionLease,
    pub czxid: i64,
    pub has_waited: bool,
    pub has_local_successor: bool,
    pub earlier_node_count: u32,
}

pub(super) enum Message {
    Enqueue(EnqueueRequest),
    Dequeue(ContenderId),
    /// The guard may be dropped while the read node is created, so the `ExitDelay` delays the
    /// process exit until that create ends.
    Downgrade(ContenderId, Arc<[u8]>, ExitDelay),
    /// A contender's `permit_limit` has changed.
    LimitChanged,
}

pub(super) struct Creation {
    pub node_future: BoxFuture<'static, Result<OwnedNode>>,
    /// Whether the node will probably be its parent's first child, and so needs no listing.
    pub is_probably_first: bool,
}

pub(super) struct EnqueueRequest {
    pub session: Session,
    pub parent: Substr,
    pub contender_node: Arc<ContenderNode>,
    pub creation: Creation,
    pub grant_sender: GrantSender,
    pub wait_mode: WaitMode,
    pub caller: Option<Caller>,
}

/// The task that requested the lock, or the thread if the request was not made in a task.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    Task(tokio::task::Id),
    Thread(std::thread::ThreadId),
}

impl Caller {
    /// Returns `None` on the session thread, where the recipes' internal attempts run and cannot be
    /// distinguished.
    pub fn current() -> Option<Self> {
        let thread = std::thread::current();
        let caller = tokio::task::try_id().map_or(Self::Thread(thread.id()), Self::Task);
        (thread.name() != Some(Session::THREAD_NAME)).then_some(caller)
    }
}
