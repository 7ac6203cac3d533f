//! Creates owned nodes with as few round trips and writes as possible.

use std::sync::Arc;

use futures::future::{BoxFuture, OptionFuture, join, join_all};
use futures::{FutureExt, TryFutureExt};

use super::Creating;
use super::owned_node::PendingNode;
use super::parents::{ParentMode, create_parent, create_with_parents, describe_parent};
use super::recent_parents::RecentParents;
use super::release::ReleaseBatcher;
use crate::driver::{MultiOp, NewNode, OpOutput};
use crate::error::{Error, ErrorKind, Result};
use crate::path::NodePath;
use crate::session::context::PendingDelete;
use crate::session::lease::LeaseTracker;
use crate::session::requests::{self, RequestQueue};
use crate::session::tasks::TaskSpawner;
use crate::session::watches::WatchTable;
use crate::types::CreateMode;

/// A session with fewer than `MIN_BUSY_NODE_COUNT` owned nodes does not create a node and its
/// parent in one transaction.
const MIN_BUSY_NODE_COUNT: usize = 8;
/// No caller can cancel the create of a prepared parent, so that create is skipped if at least
/// `MAX_BACKLOG_FOR_PREPARE` requests are unsent.
const MAX_BACKLOG_FOR_PREPARE: usize = 256;

/// Resolves to `None` if the create was part of a transaction that the server rejected.
type FirstAttempt = BoxFuture<'static, Result<Option<OpOutput>>>;

pub(crate) struct NodeFactory {
    watches: Arc<WatchTable>,
    lease: Arc<LeaseTracker>,
    spawner: Arc<TaskSpawner>,
    release_batcher: Arc<ReleaseBatcher>,
    recent_parents: RecentParents,
}

impl NodeFactory {
    pub fn new(
        watches: Arc<WatchTable>,
        lease: Arc<LeaseTracker>,
        spawner: Arc<TaskSpawner>,
    ) -> Self {
        Self {
            watches,
            lease,
            spawner,
            release_batcher: Arc::default(),
            recent_parents: RecentParents::default(),
        }
    }

    pub fn queue(&self) -> &Arc<RequestQueue> {
        self.watches.request_queue()
    }

    pub fn recent_parents(&self) -> &RecentParents {
        &self.recent_parents
    }

    pub(super) fn watches(&self) -> &Arc<WatchTable> {
        &self.watches
    }

    pub(super) fn lease(&self) -> &Arc<LeaseTracker> {
        &self.lease
    }

    pub(super) fn release_node(&self, path: &NodePath, pending_delete: PendingDelete) {
        self.release_batcher
            .release_node(self.queue(), path, pending_delete);
    }

    /// Creates an owned node at `path`. `path` must be a name, or the prefix of a sequential name,
    /// that is never used again.
    #[expect(
        clippy::async_yields_async,
        reason = "the outer future only sends the create"
    )]
    pub fn create_owned_node(
        self: &Arc<Self>,
        path: NodePath,
        data: Arc<[u8]>,
        mode: CreateMode,
    ) -> Creating {
        let factory = self.clone();
        Creating::start_create(async move {
            let queue = factory.queue();
            let mut node = requests::describe_node(queue, path, data, mode).await;
            let pending_node = PendingNode::new(&factory, &mut node);
            let parent = node.path.parent();
            if let Some(attempt) = factory
                .release_batcher
                .create_with_release(queue, None, &node)
            {
                finish_create(pending_node, node, attempt.boxed())
            } else if factory.expects_new_parent(&parent) {
                let container = describe_parent(queue, parent, ParentMode::Containers).await;
                let attempt = factory.create_with_new_parent(container, &node);
                finish_create(pending_node, node, attempt).with_new_parent()
            } else {
                let parent_creates = factory.create_parent_speculatively(&parent).await;
                let response = requests::create_node(queue, &node);
                let attempt = async {
                    OptionFuture::from(parent_creates).await;
                    response.await.map(|(path, stat)| Some((path, Some(stat))))
                };
                finish_create(pending_node, node, attempt.boxed())
            }
        })
    }

    /// Sends `first_op` and the create of an owned node as one transaction.
    #[expect(
        clippy::async_yields_async,
        reason = "the outer future only sends the create"
    )]
    pub(super) fn create_in_multi(
        self: &Arc<Self>,
        first_op: MultiOp,
        path: NodePath,
        data: Arc<[u8]>,
        mode: CreateMode,
    ) -> Creating {
        let factory = self.clone();
        Creating::start_create(async move {
            let mut node = requests::describe_node(factory.queue(), path, data, mode).await;
            let pending_node = PendingNode::new(&factory, &mut node);
            let response = requests::create_in_multi(factory.queue(), first_op, node);
            Creating::new(response.then(|result| pending_node.resolve_create(result)))
        })
    }

    /// Creates `parent` if it may be missing, without waiting for the response.
    pub fn prepare_parent(self: &Arc<Self>, parent: NodePath) {
        if self.queue().unsent_requests().len() >= MAX_BACKLOG_FOR_PREPARE {
            return;
        }
        let factory = self.clone();
        let mut create_future = Box::pin(async move {
            OptionFuture::from(factory.create_parent_speculatively(&parent).await).await;
        });
        if (&mut create_future).now_or_never().is_none() {
            self.spawner.spawn_task(create_future);
        }
    }

    /// Queues a create for `parent` unless it was used within `CONTAINER_IDLE_TIMEOUT`. If `parent`
    /// exists, the create fails without effect. Otherwise, the child's create that follows needs no
    /// second round trip. Ancestors that this client has deleted are created in the same way.
    ///
    /// Returns a future for the responses. Dropping that future cancels the unsent creates.
    async fn create_parent_speculatively(
        self: &Arc<Self>,
        parent: &NodePath,
    ) -> Option<BoxFuture<'static, ()>> {
        if self.recent_parents.mark_parent_used(parent) || parent.server_path() == "/" {
            return None;
        }
        let queue = self.queue();
        let mut ancestor_creates = Vec::new();
        for path in parent.parent().ancestors_and_self() {
            if self.recent_parents.take_deleted_mark(&path) {
                let ancestor =
                    describe_parent(queue, path, ParentMode::ContainersWithTemporaryChild).await;
                ancestor_creates.push(create_parent(queue, ancestor));
            }
        }
        let container = describe_parent(
            queue,
            parent.clone(),
            ParentMode::ContainersWithTemporaryChild,
        )
        .await;
        let factory = self.clone();
        let responses = join(join_all(ancestor_creates), create_parent(queue, container));
        Some(Box::pin(responses.map(move |(_, result)| match result {
            Ok(()) => factory.recent_parents.increment_new_parent_count(),
            Err(_) => factory.recent_parents.reset_new_parent_count(),
        })))
    }

    /// Whether the session has at least `MIN_BUSY_NODE_COUNT` owned nodes and a request in flight,
    /// its recent parents were all new, and `parent` is not a recent parent.
    fn expects_new_parent(&self, parent: &NodePath) -> bool {
        self.lease.renewal_count() >= MIN_BUSY_NODE_COUNT
            && self.queue().stall_duration().is_some()
            && self.recent_parents.are_all_parents_new()
            && !parent.is_in_root()
            && parent.server_path() != "/"
            && !self.recent_parents.mark_parent_used(parent)
    }

    /// Creates `node` and its `parent` in one transaction.
    ///
    /// A series of single-use locks then takes one request per lock instead of four. If `parent`
    /// exists, the transaction fails, which costs one round trip and resets `new_parent_count`.
    fn create_with_new_parent(self: &Arc<Self>, parent: NewNode, node: &NewNode) -> FirstAttempt {
        let queue = self.queue();
        let response = match self
            .release_batcher
            .create_with_release(queue, Some(&parent), node)
        {
            Some(response) => response.boxed(),
            None => requests::create_in_multi(queue, MultiOp::Create(parent), node.clone())
                .map_ok(Some)
                .boxed(),
        };
        let factory = self.clone();
        let attempt = response.map(move |result| match result {
            Ok(Some(output)) => Ok(Some(output)),
            Err(error) if error.is_unacknowledged() => Err(error),
            Ok(None) | Err(_) => {
                factory.recent_parents.reset_new_parent_count();
                Ok(None)
            }
        });
        attempt.boxed()
    }
}

fn finish_create(
    pending_node: PendingNode,
    node: NewNode,
    first_attempt: FirstAttempt,
) -> Creating {
    Creating::new(async move {
        let result = match first_attempt.await {
            Ok(Some(output)) => Ok(output),
            result => Box::pin(retry_create(pending_node.queue(), &node, result.err())).await,
        };
        pending_node.resolve_create(result).await
    })
}

/// Retries the create of `node` if necessary. `error` is the first attempt's error, or `None` if
/// that attempt was part of a rejected transaction.
async fn retry_create(
    queue: &Arc<RequestQueue>,
    node: &NewNode,
    error: Option<Error>,
) -> Result<OpOutput> {
    let mut result = match error {
        Some(error) => Err(error),
        None => requests::create_node(queue, node).await,
    };
    if result
        .as_ref()
        .is_err_and(|error| error.kind() == ErrorKind::LimitExceeded)
    {
        // A release that is in flight still counts towards a quota, and towards the
        // `max_request_size` bytes of ephemeral paths. The release has completed once any later
        // request has a response.
        let _ = requests::get_stat(queue, &NodePath::new("", "/")).await;
        result = requests::create_node(queue, node).await;
    }
    let (path, stat) = match result {
        Err(error) if error.kind() == ErrorKind::NoNode => {
            create_with_parents(queue, node, ParentMode::ContainersWithTemporaryChild, error)
                .await?
        }
        result => result?,
    };
    Ok((path, Some(stat)))
}
