//! Holds a session's single persistent watch on a path, and the subscribers of that watch.
//!
//! Before ZooKeeper 3.9, a server keeps one watch mode per path and session, and removing any watch
//! removes that mode. The client cannot query the server's version, so it never replaces a watch
//! with a watch of a lower `WatchDepth`. The watch with the greatest depth on a path serves all
//! other watches, and is removed last.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use futures::channel::mpsc::UnboundedSender;
use parking_lot::Mutex;

use crate::driver::{OneTimeWatcher, PersistentWatcher, WatchDepth, WatchEvent};
use crate::path;

/// The paths whose persistent watchers have events.
pub(super) type ReadyPaths = Arc<Mutex<Vec<Arc<str>>>>;

/// Adds `path` to `ready_paths`. No task is woken, because the event loop checks `ready_paths`
/// after the I/O that produces the events.
struct PathWaker {
    path: Arc<str>,
    ready_paths: ReadyPaths,
}

impl Wake for PathWaker {
    fn wake(self: Arc<Self>) {
        self.ready_paths.lock().push(self.path.clone());
    }
}

pub(super) struct Subscriber {
    pub depth: WatchDepth,
    /// The depth of the server watch that was requested for this subscriber.
    pub server_depth: WatchDepth,
    /// Receives each event with its server path.
    pub sender: UnboundedSender<(WatchEvent, String)>,
}

pub(super) struct PersistentWatch {
    /// The watchers of dropped one-time watches on the path. These watchers are dropped before
    /// `watcher`, because `zookeeper-client` removes a persistent watch only if it is the last
    /// watch on its path.
    pub unused_watchers: Vec<OneTimeWatcher>,
    /// The watcher and its depth, or `None` until an `add_watch` request has succeeded.
    pub watcher: Option<(PersistentWatcher, WatchDepth)>,
    pub requested_depth: WatchDepth,
    /// The subscribers, keyed by the id of their `WatchKey`.
    pub subscribers: BTreeMap<u64, Subscriber>,
    waker: Waker,
}

impl PersistentWatch {
    pub fn new(path: Arc<str>, ready_paths: ReadyPaths) -> Self {
        Self {
            unused_watchers: Vec::new(),
            watcher: None,
            requested_depth: WatchDepth::Node,
            subscribers: BTreeMap::new(),
            waker: Arc::new(PathWaker { path, ready_paths }).into(),
        }
    }

    /// Sends the events that have arrived to the subscribers. `handle_node_event` receives the
    /// events that a watch on only the node at `watched_path` would report.
    pub fn dispatch_events(
        &mut self,
        watched_path: &str,
        mut handle_node_event: impl FnMut(WatchEvent),
    ) {
        let Some((watcher, server_depth)) = &mut self.watcher else {
            return;
        };
        let mut cx = Context::from_waker(&self.waker);
        while let Poll::Ready((event, event_path)) = watcher.poll_event(&mut cx) {
            let node_event = if event_path == watched_path {
                Some(event)
            } else {
                let changes_children =
                    event != WatchEvent::DataChanged && path::split(&event_path).0 == watched_path;
                changes_children.then_some(WatchEvent::ChildrenChanged)
            };
            node_event.into_iter().for_each(&mut handle_node_event);
            for subscriber in self.subscribers.values() {
                let event_and_path = match (subscriber.depth, node_event) {
                    _ if subscriber.server_depth != *server_depth => continue,
                    (WatchDepth::Subtree, _) => (event, event_path.clone()),
                    (WatchDepth::Node, Some(node_event)) => (node_event, watched_path.into()),
                    (WatchDepth::Node, None) => continue,
                };
                let _ = subscriber.sender.unbounded_send(event_and_path);
            }
        }
    }
}
