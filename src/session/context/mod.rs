//! Holds the state that all sessions of a client share.

mod config;
mod created_containers;
mod identity;
mod path_locals;
mod pending_deletes;
mod subscribers;

use std::sync::Arc;

pub(crate) use self::config::Config;
pub(super) use self::created_containers::{CONTAINER_IDLE_TIMEOUT, Container, CreatedContainers};
pub(crate) use self::identity::NodeIdentity;
pub(crate) use self::path_locals::PathLocals;
pub(crate) use self::pending_deletes::{
    CleanupQueue, DeleteTarget, NamedNode, PendingDelete, SessionSnapshot,
};
pub(crate) use self::subscribers::{Subscribers, report_error};
use crate::error::Error;

pub(crate) struct ClientContext {
    pub config: Config,
    pub error_subscribers: Arc<Subscribers<Error>>,
    pub cleanup_queue: Arc<CleanupQueue>,
    pub path_locals: PathLocals,
    pub(super) containers: CreatedContainers,
}

impl ClientContext {
    pub fn new(config: Config) -> Self {
        let error_subscribers = Arc::new(Subscribers::new());
        Self {
            config,
            cleanup_queue: Arc::new(CleanupQueue::new(error_subscribers.clone())),
            error_subscribers,
            path_locals: PathLocals::default(),
            containers: CreatedContainers::default(),
        }
    }
}
