//! Defines the public one-time [`Watch`], and the reads that set a watch.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::one_time::WatchInterest;
use super::table::{EventSource, WatchKey, WatchTable};
use crate::driver::{Client, OneTimeWatcher, WatchEvent};
use crate::error::Result;
use crate::path::NodePath;
use crate::session::requests::{Reply, RequestContext, RequestKind, RequestSpec, measure_listing};
use crate::types::{NodeData, Stat};

/// A future that resolves at the next change to the stat, data or children that were read. Dropping
/// the future removes the watch from the server.
///
/// The watch survives reconnects, and a session can have any number of watches. Read the node again
/// after the event, because further changes may have occurred. If the session has a persistent
/// watch on the same path, a change that is concurrent with the read can fire the watch although
/// the read's response already includes that change.
#[must_use = "dropping a watch removes it"]
#[doc(alias = "Watcher", alias = "CuratorWatcher")]
pub struct Watch {
    table: Arc<WatchTable>,
    key: WatchKey,
    event: Option<WatchEvent>,
}

impl Watch {
    fn register_in_table(
        table: Arc<WatchTable>,
        path: &NodePath,
        interest: WatchInterest,
    ) -> (Self, EventSource) {
        let (key, event_source) = table.insert_one_time_watch(path.shared_server_path(), interest);
        (
            Self {
                table,
                key,
                event: None,
            },
            event_source,
        )
    }

    fn complete_read(
        self,
        context: &RequestContext,
        stat: Option<&Stat>,
        watcher: Option<OneTimeWatcher>,
    ) -> Self {
        stat.inspect(|stat| context.record_stat(stat));
        self.table.complete_read(&self.key, stat, watcher);
        self
    }
}

impl Future for Watch {
    type Output = WatchEvent;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<WatchEvent> {
        if let Some(event) = self.event {
            return Poll::Ready(event);
        }
        let event = ready!(self.table.poll_one_time_watch(&self.key, cx));
        self.table.remove_one_time_watch(&self.key);
        self.event = Some(event);
        Poll::Ready(event)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if self.event.is_none() {
            self.table.remove_one_time_watch(&self.key);
        }
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Watch").field(&self.key.server_path).finish()
    }
}

pub(crate) fn watch_stat(table: &Arc<WatchTable>, path: &NodePath) -> Reply<(Option<Stat>, Watch)> {
    let spec = RequestSpec::new("watch", path, RequestKind::SizedRead(0));
    let watch_table = table.clone();
    table.request_queue().queue_request(spec, async |context| {
        let (watch, event_source) =
            Watch::register_in_table(watch_table, &context.path, WatchInterest::Data);
        let (stat, watcher) =
            read_stat(&context.client, context.path.server_path(), event_source).await?;
        Ok((stat, watch.complete_read(&context, stat.as_ref(), watcher)))
    })
}

pub(crate) fn watch_data(table: &Arc<WatchTable>, path: &NodePath) -> Reply<(NodeData, Watch)> {
    submit_data_watch(
        table,
        path,
        WatchInterest::Data,
        RequestKind::UnsizedRead(1),
    )
}

pub(crate) fn watch_own_node(
    table: &Arc<WatchTable>,
    path: &NodePath,
    data_size: usize,
) -> Reply<(NodeData, Watch)> {
    submit_data_watch(
        table,
        path,
        WatchInterest::OwnNode,
        RequestKind::SizedRead(data_size),
    )
}

fn submit_data_watch(
    table: &Arc<WatchTable>,
    path: &NodePath,
    interest: WatchInterest,
    kind: RequestKind,
) -> Reply<(NodeData, Watch)> {
    let spec = RequestSpec::new("watch", path, kind);
    let measure_response = |((data, _), _): &(NodeData, Watch)| data.len();
    let watch_table = table.clone();
    table
        .request_queue()
        .queue_measured_request(spec, measure_response, async move |context| {
            let (watch, event_source) =
                Watch::register_in_table(watch_table, &context.path, interest);
            let ((data, stat), watcher) =
                read_data(&context.client, context.path.server_path(), event_source).await?;
            Ok((
                (data, stat),
                watch.complete_read(&context, Some(&stat), watcher),
            ))
        })
}

pub(crate) fn watch_children(
    table: &Arc<WatchTable>,
    path: &NodePath,
) -> Reply<(Vec<String>, Watch)> {
    let spec = RequestSpec::new("watch the children of", path, RequestKind::UnsizedRead(1));
    let measure_response = |(child_names, _): &(Vec<String>, Watch)| measure_listing(child_names);
    let watch_table = table.clone();
    table
        .request_queue()
        .queue_measured_request(spec, measure_response, async |context| {
            let (watch, event_source) =
                Watch::register_in_table(watch_table, &context.path, WatchInterest::Children);
            let ((child_names, stat), watcher) =
                read_children(&context.client, context.path.server_path(), event_source).await?;
            Ok((
                child_names,
                watch.complete_read(&context, Some(&stat), watcher),
            ))
        })
}

/// A read's response, with a watcher if the event source is [`EventSource::OwnWatcher`].
type WatchedRead<T> = Result<(T, Option<OneTimeWatcher>)>;

/// Awaits `plain_read` or `watching_read`, as `event_source` requires. The unselected read is never
/// sent.
async fn select_read<T>(
    event_source: EventSource,
    plain_read: impl Future<Output = Result<T>>,
    watching_read: impl Future<Output = Result<(T, OneTimeWatcher)>>,
) -> WatchedRead<T> {
    match event_source {
        EventSource::PersistentWatch => Ok((plain_read.await?, None)),
        EventSource::OwnWatcher => watching_read
            .await
            .map(|(response, watcher)| (response, Some(watcher))),
    }
}

pub(super) async fn read_stat(
    client: &Client,
    path: &str,
    event_source: EventSource,
) -> WatchedRead<Option<Stat>> {
    select_read(event_source, client.get_stat(path), client.watch_stat(path)).await
}

async fn read_data(
    client: &Client,
    path: &str,
    event_source: EventSource,
) -> WatchedRead<NodeData> {
    select_read(event_source, client.get_data(path), client.watch_data(path)).await
}

pub(super) async fn read_children(
    client: &Client,
    path: &str,
    event_source: EventSource,
) -> WatchedRead<(Vec<String>, Stat)> {
    select_read(
        event_source,
        client.get_children(path),
        client.watch_children(path),
    )
    .await
}
