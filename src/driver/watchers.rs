//! Wraps the event receivers of one connection's watches.
//!
//! A watcher of `zookeeper-client` panics if it is polled after its [`Transport`] was dropped, so
//! the owner of a transport must drop the watchers first. Dropping a watcher removes its watch.
//!
//! [`Transport`]: super::Transport

use std::pin::pin;
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use futures::future::BoxFuture;
use zookeeper_client::{self as zk, EventType};

use super::errors::convert_error;
use crate::error::Result;

/// The event that ended a [`Watch`](crate::Watch).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "WatchedEvent")]
pub enum WatchEvent {
    /// The node was created.
    Created,
    /// The node was deleted.
    Deleted,
    /// The node was written to, or was replaced while the client was disconnected.
    DataChanged,
    /// A child was created or deleted.
    ChildrenChanged,
    /// The session has ended, so any change may have been missed.
    SessionEnded,
}

impl From<EventType> for WatchEvent {
    fn from(event_type: EventType) -> Self {
        match event_type {
            EventType::NodeCreated => Self::Created,
            EventType::NodeDeleted => Self::Deleted,
            EventType::NodeDataChanged => Self::DataChanged,
            EventType::NodeChildrenChanged => Self::ChildrenChanged,
            EventType::Session => Self::SessionEnded,
        }
    }
}

/// The nodes that a persistent watch covers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum WatchDepth {
    Node,
    Subtree,
}

pub(crate) type OneTimeWatcher = BoxFuture<'static, WatchEvent>;

pub(super) fn wrap_one_time_watcher(watcher: zk::OneshotWatcher) -> OneTimeWatcher {
    watcher
        .changed()
        .map(|event| event.event_type.into())
        .boxed()
}

pub(crate) struct PersistentWatcher {
    watcher: zk::PersistentWatcher,
    /// Set when the connection ends, because a poll after the last event panics.
    has_ended: bool,
}

impl PersistentWatcher {
    pub(super) fn new(watcher: zk::PersistentWatcher) -> Self {
        Self {
            watcher,
            has_ended: false,
        }
    }

    /// Removes the watch from the server, and unlike a drop, reports a rejection.
    #[expect(deprecated, reason = "a drop discards the response")]
    pub async fn remove_watch(self) -> Result<()> {
        self.watcher.remove().await.map_err(convert_error)
    }

    /// Returns the next event and the server path of its node.
    pub fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<(WatchEvent, String)> {
        if !self.has_ended {
            let event = ready!(pin!(self.watcher.changed()).poll(cx));
            if event.event_type != EventType::Session {
                return Poll::Ready((event.event_type.into(), event.path));
            }
            self.has_ended = true;
        }
        Poll::Pending
    }
}
