//! Records the containers that the client created as parents, so that the client can delete the
//! empty containers.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::NodeIdentity;
use crate::clock;
use crate::error::Result;
use crate::path::NodePath;
use crate::types::Stat;

/// A container is kept for `CONTAINER_IDLE_TIMEOUT` after its last use, so that a frequently
/// acquired lock does not create the container for each grant.
pub(crate) const CONTAINER_IDLE_TIMEOUT: Duration = Duration::from_secs(2);
/// A container with other clients' nodes is checked `MAX_CHECK_COUNT` times, at doubling intervals,
/// and then removed from `CreatedContainers`, so that only the server deletes it.
const MAX_CHECK_COUNT: u32 = 5;
/// `MAX_CONTAINER_COUNT` bounds the memory of `CreatedContainers`. Further containers are not
/// recorded, so only the server deletes them.
const MAX_CONTAINER_COUNT: usize = 100_000;

/// Maps server paths to containers. A container outlives the session that created it.
#[derive(Default)]
pub(crate) struct CreatedContainers(Mutex<BTreeMap<Arc<str>, Container>>);

pub(crate) struct Container {
    identity: NodeIdentity,
    pub next_check_at: Duration,
    pub check_count: u32,
}

impl CreatedContainers {
    pub fn insert(&self, path: &NodePath, stat: &Stat) {
        let mut containers = self.0.lock();
        if containers.len() < MAX_CONTAINER_COUNT {
            let container = Container {
                identity: stat.into(),
                next_check_at: clock::now() + CONTAINER_IDLE_TIMEOUT,
                check_count: 0,
            };
            containers.insert(path.shared_server_path(), container);
        }
    }

    pub fn contains(&self, path: &str) -> bool {
        self.0.lock().contains_key(path)
    }

    pub fn remove(&self, path: &str) {
        self.0.lock().remove(path);
    }

    /// Returns the containers that satisfy `is_due` and have no recorded container as a descendant.
    pub fn select_leaves(&self, is_due: impl Fn(&str, &Container) -> bool) -> BTreeSet<Arc<str>> {
        let containers = self.0.lock();
        let has_descendant = |path: &str| {
            let prefix = format!("{path}/");
            let mut following_paths =
                containers.range::<str, _>((Bound::Included(&*prefix), Bound::Unbounded));
            following_paths
                .next()
                .is_some_and(|(next_path, _)| next_path.starts_with(&prefix))
        };
        containers
            .iter()
            .filter(|(path, container)| is_due(path, container) && !has_descendant(path))
            .map(|(path, _)| path.clone())
            .collect()
    }

    /// Records the `result` of reading `path`, and returns whether the container can be deleted.
    pub fn record_check(&self, path: &str, result: Result<Option<Stat>>) -> bool {
        let mut containers = self.0.lock();
        let Some(container) = containers.get_mut(path) else {
            return false;
        };
        container.check_count += 1;
        container.next_check_at =
            clock::now() + CONTAINER_IDLE_TIMEOUT * (1 << container.check_count);
        // Another client may have replaced the container, or stored data in it.
        let is_unchanged = |stat: &Stat| container.identity == stat.into() && stat.version == 0;
        let is_empty = match result {
            Ok(Some(stat)) if is_unchanged(&stat) => stat.num_children == 0,
            Ok(_) => {
                containers.remove(path);
                return false;
            }
            Err(_) => false,
        };
        if container.check_count >= MAX_CHECK_COUNT {
            containers.remove(path);
        }
        is_empty
    }
}
