//! The queue of contenders that all locks and elections are built on.
//!
//! A caller creates its node and passes it to the session's [`queue`] for the node's parent. The
//! queue tracks the known nodes in an [`order`], and grants the lock to each contender that has no
//! predecessor: no earlier node that blocks it. A semaphore's permit is blocked only by as many
//! earlier nodes as its `permit_limit`. The caller holds a [`QueueHandle`]. Dropping the handle at
//! any time deletes the node and removes the contender from the queue.

mod contender;
mod contender_map;
mod dispatcher;
mod enqueue;
mod event;
mod listing;
mod loss;
mod message;
mod order;
mod queue;

pub(crate) use self::contender::{ContenderNode, REVOCATION_DATA, WATCH_DELAY};
pub(crate) use self::dispatcher::MAX_EAGERLY_WATCHING_QUEUES;
pub(crate) use self::enqueue::{
    QueueGrant, QueueHandle, enqueue_contender, enqueue_permit, notify_limit_change,
};
pub(crate) use self::listing::{QueueFamily, read_queue};
pub use self::loss::{FencingToken, Loss};
pub(crate) use self::order::{Entry, is_blocking, is_exclusive};
