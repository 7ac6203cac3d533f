//! Assembles the parts of one session.

use std::sync::Arc;

use super::context::ClientContext;
use super::lease::LeaseTracker;
use super::nodes::NodeFactory;
use super::requests::RequestQueue;
use super::status::{SessionParameters, StatusObserver, StatusTracker};
use super::tasks::TaskSpawner;
use super::watches::WatchTable;

/// A part refers only to the parts that are declared before it.
pub(crate) struct SessionParts {
    pub status: Arc<StatusTracker>,
    pub lease: Arc<LeaseTracker>,
    pub(super) spawner: Arc<TaskSpawner>,
    pub queue: Arc<RequestQueue>,
    pub(super) watches: Arc<WatchTable>,
    pub(super) nodes: Arc<NodeFactory>,
}

impl SessionParts {
    pub(super) fn new(
        context: Arc<ClientContext>,
        parameters: SessionParameters,
        observer: StatusObserver,
        spawner: TaskSpawner,
    ) -> Self {
        let status = Arc::new(StatusTracker::new(parameters, observer));
        let lease = Arc::new(LeaseTracker::new(status.clone()));
        let spawner = Arc::new(spawner);
        let queue = Arc::new(RequestQueue::new(context, status.clone()));
        let watches = Arc::new(WatchTable::new(queue.clone()));
        let nodes = Arc::new(NodeFactory::new(
            watches.clone(),
            lease.clone(),
            spawner.clone(),
        ));
        Self {
            status,
            lease,
            spawner,
            queue,
            watches,
            nodes,
        }
    }
}
