//! Collects a watch's events while the cache reads nodes. The cache's size bounds the memory usage.

use std::collections::HashSet;

use futures::StreamExt;
use zk_curator::WatchEvent;
use zk_curator::session::StandingWatch;

use super::store::Store;
use crate::common::TaskState;

/// Up to `MIN_PATH_CAPACITY` changed paths, plus two paths for each cached node, are read
/// individually. With more paths, reloading all nodes is more efficient.
const MIN_PATH_CAPACITY: usize = 8192;
/// `collect_changes` yields after `EVENTS_PER_ITERATION` events, so that the session's other tasks
/// run during a burst.
const EVENTS_PER_ITERATION: usize = 1024;

/// The paths that the cache must read because of the events since the last `take_refresh` call.
#[derive(Default)]
pub(super) struct ChangedPaths {
    /// The distinct changed paths, in the order of their first events.
    paths: Vec<String>,
    path_set: HashSet<String>,
    /// Whether `paths` exceeded its capacity and was discarded.
    has_overflowed: bool,
    has_watch_ended: bool,
}

pub(super) enum Refresh {
    Paths(Vec<String>),
    AllNodes,
    /// Events may have been missed, so the watch must be set again.
    WatchEnded,
}

impl ChangedPaths {
    pub fn is_empty(&self) -> bool {
        self.paths.is_empty() && !self.has_overflowed && !self.has_watch_ended
    }

    pub fn take_refresh(&mut self) -> Refresh {
        match std::mem::take(self) {
            Self {
                has_watch_ended: true,
                ..
            } => Refresh::WatchEnded,
            Self {
                has_overflowed: true,
                ..
            } => Refresh::AllNodes,
            Self { paths, .. } => Refresh::Paths(paths),
        }
    }

    fn insert_path(&mut self, path: String, cached_node_count: usize) {
        if !self.has_overflowed && self.path_set.insert(path.clone()) {
            self.paths.push(path);
        }
        if self.paths.len() > MIN_PATH_CAPACITY + 2 * cached_node_count {
            *self = Self {
                has_overflowed: true,
                ..Self::default()
            };
        }
    }
}

/// Records the events of `watch` in `changed_paths`, until `watch` ends.
pub(super) async fn collect_changes(
    watch: StandingWatch,
    store: &TaskState<Store>,
    changed_paths: &TaskState<ChangedPaths>,
) {
    let mut event_chunks = watch.ready_chunks(EVENTS_PER_ITERATION);
    while let Some(events) = event_chunks.next().await {
        let cached_node_count = store.lock().len();
        let is_burst = events.len() == EVENTS_PER_ITERATION;
        changed_paths.update_and_notify(|changed_paths| {
            for (event, path) in events {
                if event != WatchEvent::ChildrenChanged {
                    changed_paths.insert_path(path, cached_node_count);
                }
            }
        });
        if is_burst {
            tokio::task::yield_now().await;
        }
    }
    changed_paths.update_and_notify(|changed_paths| changed_paths.has_watch_ended = true);
}

#[cfg(test)]
mod tests {
    use super::{ChangedPaths, MIN_PATH_CAPACITY, Refresh};

    #[test]
    fn refresh_lists_paths_in_first_event_order_when_paths_repeat() {
        let mut changed_paths = ChangedPaths::default();
        for path in ["/b", "/a"].repeat(MIN_PATH_CAPACITY) {
            changed_paths.insert_path(path.into(), 0);
        }
        assert!(
            matches!(changed_paths.take_refresh(), Refresh::Paths(paths) if paths == ["/b", "/a"])
        );
        assert!(changed_paths.is_empty());
    }

    #[test]
    fn refresh_covers_all_nodes_when_paths_exceed_capacity() {
        let mut changed_paths = ChangedPaths::default();
        for index in 0..2 * MIN_PATH_CAPACITY {
            changed_paths.insert_path(format!("/{index}"), 10);
        }
        assert!(changed_paths.paths.is_empty());
        assert!(matches!(changed_paths.take_refresh(), Refresh::AllNodes));
    }
}
