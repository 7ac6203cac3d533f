//! Defines the public persistent watch, whose stream ends at the next disconnect.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::channel::mpsc::{UnboundedReceiver, unbounded};
use futures::{Stream, StreamExt};

use super::table::{WatchKey, WatchTable};
use crate::driver::{WatchDepth, WatchEvent};
use crate::path::NodePath;
use crate::session::requests::{Reply, RequestKind, RequestSpec};

/// A persistent watch, from [`Session::watch_persistently`]: a stream of every change to a node or
/// a subtree, with the changed path.
///
/// The stream ends when events may have been missed: at a disconnect and, for a single node, when
/// the session adds a recursive watch on its path. After the stream ends, set the watch again, and
/// read the nodes again. The event queue is unbounded, so read events promptly.
///
/// [`Session::watch_persistently`]: crate::session::Session::watch_persistently
#[must_use = "dropping a watch removes it"]
pub struct StandingWatch {
    table: Arc<WatchTable>,
    key: WatchKey,
    path: NodePath,
    events: UnboundedReceiver<(WatchEvent, String)>,
}

pub(crate) fn add_persistent_watch(
    table: &Arc<WatchTable>,
    path: &NodePath,
    depth: WatchDepth,
) -> Reply<StandingWatch> {
    let spec = RequestSpec::new("watch", path, RequestKind::ReadBarrier);
    let watch_table = table.clone();
    table
        .request_queue()
        .queue_request(spec, async move |context| {
            let (sender, events) = unbounded();
            let (key, plan) =
                watch_table.add_subscriber(context.path.shared_server_path(), depth, sender);
            let watch = StandingWatch {
                table: watch_table,
                key,
                path: context.path,
                events,
            };
            let server_path = &watch.key.server_path;
            // If `plan.has_one_time_watch`, the request for the persistent watch is sent twice.
            // `zookeeper-client` defers the removal of a one-time watch until an earlier watch
            // request on the path has received its response. Before ZooKeeper 3.9, that removal
            // would undo the first of the two requests.
            let request_count = if plan.has_one_time_watch { 2 } else { 1 };
            for _ in 0..request_count {
                let watcher = context
                    .client
                    .add_watch(server_path, plan.server_depth)
                    .await?;
                watch
                    .table
                    .complete_add_watch(server_path, watcher, plan.server_depth);
            }
            Ok(watch)
        })
}

impl Stream for StandingWatch {
    type Item = (WatchEvent, String);

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let event_and_path = ready!(self.events.poll_next_unpin(cx));
        Poll::Ready(event_and_path.map(|(event, server_path)| {
            (
                event,
                self.path
                    .with_server_path(&server_path)
                    .client_path()
                    .into(),
            )
        }))
    }
}

impl Drop for StandingWatch {
    fn drop(&mut self) {
        self.table.remove_subscriber(&self.key);
    }
}

impl fmt::Debug for StandingWatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StandingWatch")
            .field(&self.path.client_path())
            .finish()
    }
}
