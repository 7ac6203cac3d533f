//! The results of a queue's requests, watches and timers.

use std::sync::Arc;

use futures::future::BoxFuture;
use zk_curator::session::OwnedNode;
use zk_curator::{ExitDelay, Result, Watch, WatchEvent};

use super::contender::{ContenderId, ContenderNode};
use super::listing::Listing;
use super::message::QueueKey;
use super::order::Entry;

/// A request, watch or timer that yields an event for a queue.
pub(super) type PendingEvent = BoxFuture<'static, (QueueKey, Event)>;

/// Identifies one of a contender's nodes: the original node, or the read node after a downgrade.
#[derive(Clone, Copy)]
pub(super) struct OwnNodeId {
    pub contender_id: ContenderId,
    pub is_downgraded: bool,
}

pub(super) enum Event {
    /// The result of a create. The event owns the contender node, whose exit delay must last until
    /// a cancelled create is handled.
    Created(Arc<ContenderNode>, Result<OwnedNode>),
    Downgraded(ContenderId, Result<OwnedNode>, ExitDelay),
    /// The result of a listing, or `None` if the listing was cancelled because the queue had no
    /// contenders.
    Listed(Option<Result<Listing>>),
    PredecessorDeleted(Entry, Result<()>),
    ChildrenChanged,
    OwnNodeRead(OwnNodeId, Result<Option<Watch>>),
    OwnNodeChanged(OwnNodeId, WatchEvent),
    /// There is a session lease, or the caller has cancelled the waiter that needed the lease.
    LeaseWaitEnded(Result<()>),
    WatchDelayElapsed,
    /// A request or a watch is no longer needed, and has been dropped.
    Cancelled,
}
