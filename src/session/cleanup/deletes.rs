//! Completes the client's pending deletes on the current session.

use std::sync::Arc;

use futures::FutureExt;
use tokio::sync::Semaphore;

use super::late_writes::poll_for_late_create;
use crate::driver::CreateOutcome;
use crate::error::{Error, ErrorKind, NO_NODE_CAUSE, Result, ignore_error_kind};
use crate::session::context::{DeleteTarget, NamedNode, PendingDelete};
use crate::session::lease::LeaseTracker;
use crate::session::nodes::delete_tree;
use crate::session::requests::{
    RequestQueue, delete_node, delete_owned_node, find_node_by_prefix, get_stat,
    propagate_session_error, recount_ephemerals,
};
use crate::session::status::SessionStatus;
use crate::session::tasks::TaskSpawner;
use crate::types::Stat;

/// `MAX_CONCURRENT_DELETES` reserves in-flight capacity for other requests when thousands of
/// deletes are pending.
const MAX_CONCURRENT_DELETES: usize = 128;

pub(crate) struct DeleteWorker {
    pub queue: Arc<RequestQueue>,
    pub lease: Arc<LeaseTracker>,
    pub spawner: Arc<TaskSpawner>,
}

impl DeleteWorker {
    /// Processes the cleanup queue until the session ends.
    pub async fn process_deletes(self: Arc<Self>) {
        let cleanup_queue = &self.queue.client_context().cleanup_queue;
        let status = self.queue.status();
        let delete_semaphore = Arc::new(Semaphore::new(MAX_CONCURRENT_DELETES));
        let accepts_deletes = |status| status >= SessionStatus::RestoringWatches;
        while let Ok(permit) = delete_semaphore.clone().acquire_owned().await {
            let pending_delete = cleanup_queue.take_next_delete().await;
            if status.wait_for_status(accepts_deletes).await.is_err() {
                return;
            }
            let attempt = self.clone().attempt_delete(pending_delete);
            self.spawner.spawn_task(attempt.map(|()| drop(permit)));
        }
    }

    /// An unfinished delete returns to the cleanup queue when `pending_delete` is dropped.
    async fn attempt_delete(self: Arc<Self>, mut pending_delete: PendingDelete) {
        let status = self.queue.status();
        let Some(target) = pending_delete.target_mut() else {
            return;
        };
        let delete_result = delete_target(&self.queue, target).await;
        if let (Ok(false), DeleteTarget::Prefixed(tracker)) = (&delete_result, target)
            && status.last_disconnect_at() >= tracker.requested_at
        {
            let tracker = tracker.clone();
            let poll_task =
                poll_for_late_create(self.queue.clone(), &self.lease, tracker, pending_delete);
            return self.spawner.spawn_uncounted_task(poll_task);
        }
        match propagate_session_error(ignore_error_kind(ErrorKind::NoNode, delete_result)) {
            Ok(result) => pending_delete.finish_with_result(result.map(drop)),
            Err(_) => drop(status.wait_before_retry().await),
        }
    }
}

/// Returns false if a search for `target` found no matching node.
pub(crate) async fn delete_target(
    queue: &Arc<RequestQueue>,
    target: &mut DeleteTarget,
) -> Result<bool> {
    let delete_result = match target {
        DeleteTarget::Unique(path) => delete_owned_node(queue, path).await,
        DeleteTarget::Prefixed(tracker) => match tracker.wait_for_outcome().await {
            CreateOutcome::Absent => Ok(()),
            CreateOutcome::Created(path) => delete_owned_node(queue, &path).await,
            CreateOutcome::Unacknowledged => {
                match find_node_by_prefix(queue, &tracker.prefix).await? {
                    Some(path) => delete_owned_node(queue, &path).await,
                    None => return Ok(false),
                }
            }
        },
        DeleteTarget::Named(node) => return delete_named_node(queue, node).await,
    };
    delete_result.map(|()| true)
}

async fn delete_named_node(queue: &Arc<RequestQueue>, node: &mut NamedNode) -> Result<bool> {
    let NamedNode {
        path,
        version,
        is_recursive,
        identity,
        session_snapshot,
    } = node;
    let stat_result = get_stat(queue, path).await;
    let session_snapshot = session_snapshot.filter(|session_snapshot| {
        queue.status().last_disconnect_at() >= session_snapshot.requested_at
    });
    let is_target = |stat: &Stat| match *identity {
        Some(identity) => identity == stat.into(),
        None => session_snapshot.is_none_or(|session_snapshot| {
            session_snapshot.includes_node(stat, queue.parameters().id())
        }),
    };
    let matches_any_node = identity.is_none() && session_snapshot.is_none();
    match stat_result {
        Ok(Some(stat)) if is_target(&stat) => *identity = Some((&stat).into()),
        Ok(None) if matches_any_node => {
            return Err(Error::new(
                ErrorKind::NoNode,
                "delete",
                path.client_path(),
                NO_NODE_CAUSE,
            ));
        }
        Ok(_) => return Ok(false),
        // A client without permission to read a node can still have permission to delete it.
        Err(error) if error.kind() == ErrorKind::NoAuth => {
            if !matches_any_node {
                recount_ephemerals(queue).await?;
                let is_own_node = |&czxid: &i64| match *identity {
                    Some(identity) => identity.czxid == czxid,
                    None => session_snapshot.is_some_and(|session_snapshot| {
                        session_snapshot.session_id == queue.parameters().id()
                            && czxid <= session_snapshot.newest_zxid
                    }),
                };
                queue
                    .ephemerals()
                    .find_czxid(path)
                    .filter(is_own_node)
                    .ok_or(error)?;
            }
            return delete_node(queue, path, *version).await.map(|()| true);
        }
        Err(error) => return Err(error),
    }
    let delete_result = if *is_recursive {
        delete_tree(queue, path, *version, identity).await
    } else {
        delete_node(queue, path, *version).await
    };
    delete_result.map(|()| true)
}
