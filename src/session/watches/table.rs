//! Stores a session's watches, independently of the connection on which the watches are set.
//!
//! The table owns the connection's watchers, so that the watchers can be dropped at a disconnect. A
//! one-time watch keeps its entry, and is [restored](super::restore) on the next connection.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::mpsc::UnboundedSender;
use futures::future::{join, join_all};
use parking_lot::Mutex;

use super::one_time::{ConcurrentEvents, WatchInterest, WatchPhase};
use super::persistent::{PersistentWatch, ReadyPaths, Subscriber};
use crate::clock;
use crate::driver::{Client, OneTimeWatcher, PersistentWatcher, WatchDepth, WatchEvent};
use crate::error::ErrorKind;
use crate::session::requests::{Request, RequestKind, RequestOutcome, RequestQueue};
use crate::types::Stat;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WatchKey {
    pub server_path: Arc<str>,
    id: u64,
}

/// The source that reports the next change to a one-time watch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum EventSource {
    OwnWatcher,
    PersistentWatch,
}

/// The parameters with which a persistent watch must be requested.
pub(super) struct AddWatchPlan {
    pub server_depth: WatchDepth,
    pub has_one_time_watch: bool,
}

pub(super) struct WatchToRestore {
    pub key: WatchKey,
    pub interest: WatchInterest,
    pub event_source: EventSource,
}

pub(crate) struct WatchTable {
    request_queue: Arc<RequestQueue>,
    state: Mutex<TableState>,
    ready_paths: ReadyPaths,
}

#[derive(Default)]
struct TableState {
    last_watch_id: u64,
    /// The values are boxed, because approximately half of a B-tree node's slots are unused.
    one_time_watches: BTreeMap<WatchKey, Box<OneTimeWatch>>,
    persistent_watches: HashMap<Arc<str>, PersistentWatch>,
    /// The one-time watches that have no event source and no request for an event source.
    restore_queue: VecDeque<WatchKey>,
    /// The watches whose restore requests have no response yet, oldest first.
    restores_in_flight: VecDeque<WatchKey>,
    /// The first entry of `restores_in_flight` at the previous disconnect.
    interrupted_restore: Option<WatchKey>,
    /// The paths whose persistent watches the queued removal request examines.
    removal_candidates: Vec<Arc<str>>,
    is_removal_queued: bool,
    /// The time until which removals are postponed after a throttled removal.
    removal_allowed_at: Duration,
}

struct OneTimeWatch {
    interest: WatchInterest,
    phase: WatchPhase,
    watcher: Option<OneTimeWatcher>,
    waker: Option<Waker>,
}

impl OneTimeWatch {
    fn set_phase(&mut self, phase: WatchPhase) {
        self.phase = phase;
        if matches!(phase, WatchPhase::Fired(_)) {
            self.waker.take().into_iter().for_each(Waker::wake);
        }
    }

    /// Fires the watch if its watcher has an event. Otherwise the event will wake the watch's task.
    fn poll_watcher(&mut self) {
        let mut cx = Context::from_waker(self.waker.as_ref().unwrap_or(Waker::noop()));
        if self.phase.is_waiting()
            && let Some(watcher) = &mut self.watcher
            && let Poll::Ready(event) = watcher.poll_unpin(&mut cx)
        {
            self.watcher = None;
            self.set_phase(WatchPhase::Fired(event));
        }
    }
}

fn create_key_range(server_path: &Arc<str>) -> RangeInclusive<WatchKey> {
    let [first_key, last_key] = [0, u64::MAX].map(|id| WatchKey {
        server_path: server_path.clone(),
        id,
    });
    first_key..=last_key
}

impl TableState {
    fn create_key(&mut self, server_path: Arc<str>) -> WatchKey {
        self.last_watch_id += 1;
        WatchKey {
            server_path,
            id: self.last_watch_id,
        }
    }

    fn select_event_source(&self, server_path: &str) -> EventSource {
        match self.persistent_watches.contains_key(server_path) {
            true => EventSource::PersistentWatch,
            false => EventSource::OwnWatcher,
        }
    }

    fn has_one_time_watch(&self, server_path: &Arc<str>) -> bool {
        self.one_time_watches
            .range(create_key_range(server_path))
            .next()
            .is_some()
    }

    fn is_persistent_watch_unused(&self, server_path: &Arc<str>) -> bool {
        let watch = self.persistent_watches.get(server_path);
        watch.is_some_and(|watch| watch.subscribers.is_empty())
            && !self.has_one_time_watch(server_path)
    }

    /// Deletes the unused persistent watches among `removal_candidates`, and returns their
    /// watchers.
    fn take_unused_watchers(&mut self) -> Vec<PersistentWatcher> {
        self.is_removal_queued = false;
        let mut watchers = Vec::new();
        for server_path in std::mem::take(&mut self.removal_candidates) {
            if self.is_persistent_watch_unused(&server_path)
                && let Some(watch) = self.persistent_watches.remove(&server_path)
            {
                watchers.extend(watch.watcher.map(|(watcher, _)| watcher));
            }
        }
        watchers
    }

    /// Dropping a watcher queues its removal. The drop happens under the table's lock, so that the
    /// removal cannot follow the request for a persistent watch on `server_path`.
    fn discard_watcher(&mut self, server_path: &str, watcher: Option<OneTimeWatcher>) {
        if let Some(watch) = self.persistent_watches.get_mut(server_path) {
            watch.unused_watchers.extend(watcher);
        }
    }

    /// Fires a children watch whose listing was the next response at two consecutive disconnects. A
    /// listing that cannot be transferred would otherwise keep the session suspended forever.
    fn fail_repeated_restore(&mut self) {
        let next_key = self.restores_in_flight.front().cloned();
        if next_key == self.interrupted_restore
            && let Some(key) = &next_key
            && let Some(watch) = self.one_time_watches.get_mut(key)
            && watch.interest == WatchInterest::Children
        {
            watch.set_phase(WatchPhase::Fired(WatchEvent::ChildrenChanged));
        }
        self.interrupted_restore = next_key;
    }

    /// Orders the watches of owned nodes first. Within each class, the watches that were not
    /// restored on the lost connection are ordered first, so that repeated disconnects starve no
    /// watch.
    fn rebuild_restore_queue(&mut self) {
        let mut keys: Vec<_> = self
            .restores_in_flight
            .drain(..)
            .chain(self.restore_queue.drain(..))
            .collect();
        let unrestored_keys: BTreeSet<_> = keys.iter().cloned().collect();
        keys.extend(
            self.one_time_watches
                .keys()
                .filter(|key| !unrestored_keys.contains(key))
                .cloned(),
        );
        keys.retain(|key| {
            self.one_time_watches
                .get(key)
                .is_some_and(|watch| watch.phase.is_waiting())
        });
        keys.sort_by_cached_key(|key| {
            self.one_time_watches[key].interest != WatchInterest::OwnNode
        });
        self.restore_queue = keys.into();
    }

    fn dispatch_events(&mut self, server_path: &Arc<str>) {
        if let Some(persistent_watch) = self.persistent_watches.get_mut(server_path) {
            persistent_watch.dispatch_events(server_path, |event| {
                for (_, watch) in self
                    .one_time_watches
                    .range_mut(create_key_range(server_path))
                {
                    watch.set_phase(watch.phase.apply_event(watch.interest, event));
                }
            });
        }
    }
}

impl WatchTable {
    pub fn new(request_queue: Arc<RequestQueue>) -> Self {
        Self {
            request_queue,
            state: Mutex::default(),
            ready_paths: ReadyPaths::default(),
        }
    }

    pub fn request_queue(&self) -> &Arc<RequestQueue> {
        &self.request_queue
    }

    pub fn watch_count(&self) -> usize {
        let state = self.state.lock();
        state.one_time_watches.len() + state.persistent_watches.len()
    }

    /// Adds a one-time watch whose read is about to be sent.
    pub(super) fn insert_one_time_watch(
        &self,
        server_path: Arc<str>,
        interest: WatchInterest,
    ) -> (WatchKey, EventSource) {
        let mut state = self.state.lock();
        let event_source = state.select_event_source(&server_path);
        let key = state.create_key(server_path);
        let phase = WatchPhase::Reading(ConcurrentEvents::default());
        let watch = OneTimeWatch {
            interest,
            phase,
            watcher: None,
            waker: None,
        };
        state.one_time_watches.insert(key.clone(), Box::new(watch));
        (key, event_source)
    }

    /// Records the response to a read that sets or restores a one-time watch.
    pub(super) fn complete_read(
        &self,
        key: &WatchKey,
        stat: Option<&Stat>,
        watcher: Option<OneTimeWatcher>,
    ) {
        let state = &mut *self.state.lock();
        let event_source = state.select_event_source(&key.server_path);
        let Some(watch) = state.one_time_watches.get_mut(key) else {
            return state.discard_watcher(&key.server_path, watcher);
        };
        watch.set_phase(watch.phase.apply_read(watch.interest, stat));
        if !watch.phase.is_waiting() || watch.watcher.is_some() {
            state.discard_watcher(&key.server_path, watcher);
        } else if watcher.is_some() {
            watch.watcher = watcher;
            watch.poll_watcher();
        } else if event_source == EventSource::OwnWatcher {
            // The server has rejected the persistent watch that the read relied on.
            state.restore_queue.push_back(key.clone());
        }
    }

    pub(super) fn poll_one_time_watch(&self, key: &WatchKey, cx: &Context<'_>) -> Poll<WatchEvent> {
        let mut state = self.state.lock();
        let Some(watch) = state.one_time_watches.get_mut(key) else {
            return Poll::Ready(WatchEvent::SessionEnded);
        };
        if let Some(watcher) = watch.watcher.as_mut().filter(|_| watch.phase.is_waiting()) {
            watch.waker = Some(cx.waker().clone());
            let event = ready!(watcher.poll_unpin(&mut Context::from_waker(cx.waker())));
            watch.watcher = None;
            watch.phase = WatchPhase::Fired(event);
        }
        if let WatchPhase::Fired(event) = watch.phase {
            return Poll::Ready(event);
        }
        watch.waker = Some(cx.waker().clone());
        Poll::Pending
    }

    pub(super) fn remove_one_time_watch(self: &Arc<Self>, key: &WatchKey) {
        let mut state = self.state.lock();
        if let Some(watch) = state.one_time_watches.remove(key) {
            state.discard_watcher(&key.server_path, watch.watcher);
            self.schedule_removal(&mut state, &key.server_path);
        }
    }

    /// Returns the next one-time watch to restore.
    pub(super) fn take_watch_to_restore(&self) -> Option<WatchToRestore> {
        let mut state = self.state.lock();
        loop {
            let key = state.restore_queue.pop_front()?;
            if let Some(watch) = state.one_time_watches.get(&key) {
                let event_source = state.select_event_source(&key.server_path);
                let interest = watch.interest;
                state.restores_in_flight.push_back(key.clone());
                return Some(WatchToRestore {
                    key,
                    interest,
                    event_source,
                });
            }
        }
    }

    pub(super) fn finish_restore_request(&self) {
        self.state.lock().restores_in_flight.pop_front();
    }

    pub(super) fn retry_restore(&self, key: WatchKey) {
        self.state.lock().restore_queue.push_back(key);
    }

    /// Fires the watch `key`, which cannot be restored, so that the watch's owner reads again and
    /// receives the error.
    pub(super) fn fail_restore(&self, key: &WatchKey) {
        if let Some(watch) = self.state.lock().one_time_watches.get_mut(key) {
            watch.set_phase(WatchPhase::Fired(watch.interest.change_event()));
        }
    }

    /// Adds a subscriber whose request for a persistent watch is about to be sent.
    pub(super) fn add_subscriber(
        &self,
        server_path: Arc<str>,
        depth: WatchDepth,
        sender: UnboundedSender<(WatchEvent, String)>,
    ) -> (WatchKey, AddWatchPlan) {
        let mut state = self.state.lock();
        let has_one_time_watch = state.has_one_time_watch(&server_path);
        let key = state.create_key(server_path.clone());
        let watch = state
            .persistent_watches
            .entry(server_path)
            .or_insert_with_key(|path| {
                PersistentWatch::new(path.clone(), self.ready_paths.clone())
            });
        if depth > watch.requested_depth {
            // The existing subscribers' streams end, because events can be missed or repeated while
            // the mode changes.
            watch.subscribers.clear();
            watch.requested_depth = depth;
        }
        let server_depth = watch.requested_depth;
        let subscriber = Subscriber {
            depth,
            server_depth,
            sender,
        };
        watch.subscribers.insert(key.id, subscriber);
        (
            key,
            AddWatchPlan {
                server_depth,
                has_one_time_watch,
            },
        )
    }

    /// Keeps `watcher` unless `server_path` already has a watcher of at least `depth`. Dropping
    /// either of two watchers on a path removes nothing from the server.
    pub(super) fn complete_add_watch(
        &self,
        server_path: &Arc<str>,
        watcher: PersistentWatcher,
        depth: WatchDepth,
    ) {
        let mut state = self.state.lock();
        if let Some(watch) = state.persistent_watches.get_mut(server_path)
            && watch
                .watcher
                .as_ref()
                .is_none_or(|(_, previous_depth)| depth > *previous_depth)
        {
            watch.watcher = Some((watcher, depth));
            state.dispatch_events(server_path);
        }
    }

    pub(super) fn remove_subscriber(self: &Arc<Self>, key: &WatchKey) {
        let state = &mut *self.state.lock();
        let Some(watch) = state.persistent_watches.get_mut(&key.server_path) else {
            return;
        };
        watch.subscribers.remove(&key.id);
        if watch.watcher.is_some() || !watch.subscribers.is_empty() {
            return self.schedule_removal(state, &key.server_path);
        }
        // Every request for the persistent watch has failed, so that watch serves no one-time
        // watch.
        state.persistent_watches.remove(&key.server_path);
        for (key, watch) in state
            .one_time_watches
            .range(create_key_range(&key.server_path))
        {
            if watch.phase.is_waiting() && watch.watcher.is_none() {
                state.restore_queue.push_back(key.clone());
            }
        }
    }

    /// Schedules the removal of the persistent watch on `server_path`, if that watch is unused. An
    /// event that arrives after its watcher was dropped can corrupt `zookeeper-client`'s memory if
    /// a watch request for its path is in flight. The removal is therefore a
    /// `RequestKind::Exclusive` request.
    fn schedule_removal(self: &Arc<Self>, state: &mut TableState, server_path: &Arc<str>) {
        if !state.is_persistent_watch_unused(server_path) {
            return;
        }
        state.removal_candidates.push(server_path.clone());
        self.queue_removal(state);
    }

    /// Queues the removals that `removal_allowed_at` has postponed. Call this method periodically.
    pub fn queue_postponed_removal(self: &Arc<Self>) {
        self.queue_removal(&mut self.state.lock());
    }

    fn queue_removal(self: &Arc<Self>, state: &mut TableState) {
        if !state.removal_candidates.is_empty()
            && clock::now() >= state.removal_allowed_at
            && !std::mem::replace(&mut state.is_removal_queued, true)
        {
            let table = self.clone();
            let start_request = Box::new(move |client| table.remove_unused_watches(client).boxed());
            self.request_queue.unsent_requests().push(Request {
                kind: RequestKind::Exclusive,
                size: 0,
                paths: Vec::new(),
                start_request,
            });
        }
    }

    async fn remove_unused_watches(self: Arc<Self>, client: Client) -> RequestOutcome {
        let watchers = self.state.lock().take_unused_watchers();
        let removals = join_all(watchers.into_iter().map(PersistentWatcher::remove_watch));
        // The response to `get_stat` ends this request even if no removal is sent.
        let (results, _) = join(removals, client.get_stat("/")).await;
        let mut errors = results.into_iter().filter_map(Result::err);
        if !errors.any(|error| error.kind() == ErrorKind::Throttled) {
            // `Failed` prevents the unchecked response from being recorded for the session lease.
            return RequestOutcome::Failed;
        }
        // A throttled removal cannot be repeated, because `zookeeper-client` has discarded the
        // watcher. The server would send that watch's events until the connection ends. The next
        // connection must last long enough to renew the session lease, even if throttling
        // continues.
        let session_timeout = self.request_queue.parameters().timeout;
        self.state.lock().removal_allowed_at = clock::now() + session_timeout / 4;
        RequestOutcome::NeedsReconnect
    }

    /// Delivers the persistent watches' events. Call this method after I/O and before handling the
    /// responses, so that no event from before a read reaches the watch that the read sets.
    pub fn dispatch_persistent_events(&self) {
        let ready_paths = std::mem::take(&mut *self.ready_paths.lock());
        for server_path in ready_paths {
            self.state.lock().dispatch_events(&server_path);
        }
    }

    /// Delivers the events that have arrived, drops all watchers, and ends the persistent watches.
    pub fn handle_disconnect(&self) {
        self.dispatch_persistent_events();
        let state = &mut *self.state.lock();
        state.persistent_watches.clear();
        state.removal_candidates.clear();
        state.is_removal_queued = false;
        for watch in state.one_time_watches.values_mut() {
            watch.poll_watcher();
            watch.watcher = None;
        }
        state.fail_repeated_restore();
        state.rebuild_restore_queue();
    }

    /// Ends every watch. The return value owns the watchers, whose removals are queued when that
    /// value is dropped.
    pub fn end_all_watches(&self) -> impl Send + use<> {
        let mut state = std::mem::take(&mut *self.state.lock());
        for watch in state.one_time_watches.values_mut() {
            watch.set_phase(WatchPhase::Fired(WatchEvent::SessionEnded));
        }
        state
            .persistent_watches
            .values_mut()
            .for_each(|watch| watch.subscribers.clear());
        state
    }
}
