//! Holds the deletes that the client must still complete, across disconnects and sessions.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{NodeIdentity, Subscribers, report_error};
use crate::driver::{CreateTracker, NewNode};
use crate::error::{Error, Result};
use crate::exit::ExitDelay;
use crate::lock_name::list_create_prefixes;
use crate::path::{self, NodePath};
use crate::types::{SessionId, Stat};

pub(crate) enum DeleteTarget {
    /// A node whose name is never used again.
    Unique(NodePath),
    /// The node that a create with the tracker's unique `prefix` may have produced, with or without
    /// a sequence number.
    Prefixed(Arc<CreateTracker>),
    Named(Box<NamedNode>),
}

/// A node whose path any client may create again.
pub(crate) struct NamedNode {
    pub path: NodePath,
    pub version: Option<i32>,
    pub is_recursive: bool,
    /// `identity` is set once the node has been identified, so that a later node at `path` is not
    /// deleted.
    pub identity: Option<NodeIdentity>,
    /// `session_snapshot` is set if the session had an ephemeral node at `path`.
    pub session_snapshot: Option<SessionSnapshot>,
}

/// The session's state when a delete was requested. If a disconnect precedes the first read, a node
/// with a czxid above `newest_zxid` is treated as a replacement, and is not deleted.
#[derive(Clone, Copy)]
pub(crate) struct SessionSnapshot {
    pub requested_at: Duration,
    pub newest_zxid: i64,
    pub session_id: SessionId,
}

impl SessionSnapshot {
    /// Whether `stat` describes the node whose delete was requested. If `session_id` is a later
    /// session, only `ephemeral_owner` identifies the node, because the zxids may have restarted.
    pub fn includes_node(self, stat: &Stat, session_id: SessionId) -> bool {
        stat.czxid <= self.newest_zxid
            && (self.session_id == session_id || stat.ephemeral_owner == self.session_id.0)
    }
}

impl DeleteTarget {
    /// Prevents a create that has not been sent, and returns whether there may be a node to delete.
    fn cancel_create(&self) -> bool {
        match self {
            Self::Prefixed(tracker) => tracker.cancel_create(),
            Self::Unique(_) | Self::Named(_) => true,
        }
    }

    fn unique_path(&self) -> Option<&NodePath> {
        match self {
            Self::Unique(path) => Some(path),
            Self::Prefixed(tracker) => Some(&tracker.prefix),
            Self::Named(_) => None,
        }
    }
}

struct DeleteJob {
    target: DeleteTarget,
    result_sender: Option<oneshot::Sender<Result<()>>>,
    /// `exit_delay` is set while the delete is due, so that the process sends the delete before
    /// exiting.
    exit_delay: Option<ExitDelay>,
}

/// The client's pending deletes. The queue outlives sessions, and the current session processes its
/// jobs.
pub(crate) struct CleanupQueue {
    /// `jobs` is `None` once the client is closed.
    jobs: Mutex<Option<VecDeque<DeleteJob>>>,
    job_notifier: Notify,
    /// The unique server paths of the deletes that were queued and are not finished. The path of an
    /// unacknowledged create lacks its sequence number.
    queued_paths: Mutex<HashSet<Arc<str>>>,
    error_subscribers: Arc<Subscribers<Error>>,
}

impl CleanupQueue {
    pub(super) fn new(error_subscribers: Arc<Subscribers<Error>>) -> Self {
        Self {
            jobs: Mutex::new(Some(VecDeque::new())),
            job_notifier: Notify::new(),
            queued_paths: Mutex::default(),
            error_subscribers,
        }
    }

    pub async fn take_next_delete(self: &Arc<Self>) -> PendingDelete {
        loop {
            let job_notification = self.job_notifier.notified();
            let job = self.jobs.lock().as_mut().and_then(VecDeque::pop_front);
            if job.is_some() {
                return PendingDelete {
                    queue: self.clone(),
                    job,
                };
            }
            job_notification.await;
        }
    }

    /// Removes from `names` the children of `parent` whose delete is queued, and returns their
    /// paths.
    pub fn extract_queued_children(
        &self,
        parent: &NodePath,
        names: &mut Vec<String>,
    ) -> Vec<NodePath> {
        let queued_paths = self.queued_paths.lock();
        if queued_paths.is_empty() {
            return Vec::new();
        }
        let is_queued = |name: &mut String| {
            let path = path::join(parent.server_path(), name);
            list_create_prefixes(&path).any(|prefix| queued_paths.contains(prefix))
        };
        let queued_names = names.extract_if(.., is_queued);
        queued_names.map(|name| parent.join_child(&name)).collect()
    }

    pub fn close(&self) {
        self.jobs.lock().take();
    }
}

/// A delete that is added to the client's [`CleanupQueue`] on drop, unless it was cancelled.
pub(crate) struct PendingDelete {
    queue: Arc<CleanupQueue>,
    job: Option<DeleteJob>,
}

impl PendingDelete {
    pub fn new(queue: &Arc<CleanupQueue>, target: DeleteTarget) -> Self {
        let job = DeleteJob {
            target,
            result_sender: None,
            exit_delay: None,
        };
        Self {
            queue: queue.clone(),
            job: Some(job),
        }
    }

    /// Returns the delete of the node that a create of `node` produces, and attaches a tracker to
    /// `node`. The name of `node` must be unique.
    pub fn for_create(queue: &Arc<CleanupQueue>, node: &mut NewNode) -> Self {
        let tracker = node
            .tracker
            .insert(CreateTracker::new(node.path.clone()))
            .clone();
        Self::new(queue, DeleteTarget::Prefixed(tracker))
    }

    pub fn target_mut(&mut self) -> Option<&mut DeleteTarget> {
        self.job.as_mut().map(|job| &mut job.target)
    }

    pub fn set_exit_delay(&mut self, exit_delay: Option<ExitDelay>) {
        if let Some(job) = &mut self.job {
            job.exit_delay = exit_delay;
        }
    }

    /// Returns a receiver that resolves when the delete has succeeded or has been rejected.
    pub fn subscribe_result(&mut self) -> oneshot::Receiver<Result<()>> {
        let (result_sender, result_receiver) = oneshot::channel();
        if let Some(job) = &mut self.job {
            job.result_sender = Some(result_sender);
        }
        result_receiver
    }

    pub fn cancel_delete(self) {
        self.finish_with_result(Ok(()));
    }

    fn remove_queued_path(&self) {
        if let Some(path) = self.job.as_ref().and_then(|job| job.target.unique_path()) {
            self.queue.queued_paths.lock().remove(path.server_path());
        }
    }

    /// Reports an error in `result` as a background error, unless a subscriber receives it.
    pub fn finish_with_result(mut self, result: Result<()>) {
        self.remove_queued_path();
        let undelivered_result = match self.job.take().and_then(|job| job.result_sender) {
            Some(result_sender) => result_sender.send(result).err(),
            None => Some(result),
        };
        if let Some(Err(error)) = undelivered_result {
            report_error(&self.queue.error_subscribers, &error);
        }
    }
}

impl Drop for PendingDelete {
    fn drop(&mut self) {
        if self
            .job
            .as_ref()
            .is_some_and(|job| !job.target.cancel_create())
        {
            self.remove_queued_path();
        } else if let Some(mut job) = self.job.take()
            && let Some(jobs) = &mut *self.queue.jobs.lock()
        {
            if let Some(path) = job.target.unique_path() {
                self.queue
                    .queued_paths
                    .lock()
                    .insert(path.shared_server_path());
            }
            job.exit_delay.get_or_insert_with(ExitDelay::start);
            jobs.push_back(job);
            self.queue.job_notifier.notify_waiters();
        }
    }
}
