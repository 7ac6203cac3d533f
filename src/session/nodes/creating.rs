//! Defines [`Creating`], the future of an owned node's create.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::BoxFuture;

use super::OwnedNode;
use crate::error::{Error, Result};

/// An [`OwnedNode`] whose create is in flight. Dropping this future at any point leaves no node.
#[must_use = "dropping a `Creating` deletes its node"]
pub struct Creating {
    node_future: BoxFuture<'static, Result<OwnedNode>>,
    is_probably_first_child: bool,
}

impl Creating {
    pub(super) fn new(
        node_future: impl Future<Output = Result<OwnedNode>> + Send + 'static,
    ) -> Self {
        Self {
            node_future: node_future.boxed(),
            is_probably_first_child: false,
        }
    }

    pub(super) fn with_new_parent(self) -> Self {
        Self {
            is_probably_first_child: true,
            ..self
        }
    }

    pub(crate) fn from_error(error: Error) -> Self {
        Self::new(std::future::ready(Err(error)))
    }

    /// Polls `send_future` once, so that the create is sent before this call returns. Only an ACL
    /// provider that runs in the thread pool defers the create.
    pub(super) fn start_create(send_future: impl Future<Output = Self> + Send + 'static) -> Self {
        let mut send_future = Box::pin(send_future);
        (&mut send_future)
            .now_or_never()
            .unwrap_or_else(|| Self::new(send_future.flatten()))
    }

    /// Whether the node will probably be the first child of a new parent, which would make a
    /// listing unnecessary. A sequence number of 0 confirms that the node is the first child.
    pub fn expects_no_rival(&self) -> bool {
        self.is_probably_first_child
    }
}

impl Future for Creating {
    type Output = Result<OwnedNode>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.node_future.poll_unpin(cx)
    }
}

impl fmt::Debug for Creating {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Creating").finish_non_exhaustive()
    }
}
