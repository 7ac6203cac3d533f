//! Lists, watches and grants for one session's contenders under one parent.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arcstr::Substr;
use futures::FutureExt;
use futures::future::{AbortHandle, abortable};
use zk_curator::clock::sleep;
use zk_curator::session::{OwnedNode, Session};
use zk_curator::{
    Error, ErrorKind, ExitDelay, LockKind, LockName, Result, Watch, WatchEvent, path,
};

use super::contender::{ContenderId, ContenderNode, WATCH_DELAY, log_watch_failure};
use super::contender_map::ContenderMap;
use super::event::{Event, OwnNodeId, PendingEvent};
use super::listing::{Listing, ListingMode, QueueFamily, read_listing};
use super::message::{Caller, EnqueueRequest, GrantDetails, GrantSender, Message, QueueKey};
use super::order::{Entry, EntryKey, ListingResult, NextAction, QueueOrder};
use super::{Loss, is_exclusive};
use crate::common::{
    AttemptError, WaitMode, catch_panic, create_lock_unavailable_error, wait_until_node_deleted,
};

/// Which nodes a blocked waiter watches.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WatchMode {
    /// The waiter watches its nearest predecessors and its own node, so that its grant after a
    /// release needs no request.
    Eager,
    /// The waiter watches only its nearest predecessor, which must be deleted before the grant
    /// anyway. After that deletion, the waiter reads its own node or lists again.
    Minimal,
}

pub(super) struct Queue {
    session: Session,
    parent: Substr,
    key: QueueKey,
    /// Futures that the dispatcher has not collected yet.
    pub new_pending_events: Vec<PendingEvent>,
    pub pending_event_count: u32,
    pub is_dirty: bool,
    /// Whether the queue watched a predecessor after its last actions.
    pub is_waiting: bool,
    /// The number of the current iteration. It wraps around, and is compared only for equality.
    pub iteration: u32,
    order: QueueOrder,
    contenders: ContenderMap<Contender>,
    /// The `NoWait` contenders, oldest first. Some contenders may already be removed.
    #[expect(
        clippy::box_collection,
        reason = "most queues have no deque, and save 24 bytes"
    )]
    no_wait_ids: Option<Box<VecDeque<ContenderId>>>,
    /// The contenders that may need a watch on their own node. Some contenders may already be
    /// removed.
    unwatched_ids: Vec<ContenderId>,
    /// The watches on predecessors or on the parent's children, sorted by key.
    predecessor_watches: Vec<(EntryKey, AbortHandle)>,
    listing_abort_handle: Option<AbortHandle>,
    enqueue_count_since_listing: u32,
    is_awaiting_lease: bool,
    is_watch_timer_running: bool,
    /// The latest holder, used to warn if its caller queues behind itself. The id is 0 before any
    /// grant.
    last_granted_id: ContenderId,
}

struct Contender {
    contender_node: Arc<ContenderNode>,
    /// The sender of the grant, or `None` once the contender is granted.
    grant_sender: Option<GrantSender>,
    wait_mode: WaitMode,
    caller: Option<Caller>,
    has_waited: bool,
    watch_state: OwnNodeWatchState,
    /// The last iteration in which a response showed that the node exists.
    last_confirmed_iteration: u32,
    /// Whether a read node has replaced the write node, whose events are then ignored.
    is_downgraded: bool,
}

/// How a contender detects the deletion of its own node.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OwnNodeWatchState {
    Unwatched,
    Reading,
    /// A watch is set, so a deletion would have been reported.
    Watched,
    /// The node's ACL denies the read, so only a listing shows that the node exists.
    Unreadable,
}

impl Queue {
    pub fn new(session: Session, parent: Substr, key: QueueKey) -> Box<Self> {
        Box::new(Self {
            session,
            parent,
            key,
            new_pending_events: Vec::new(),
            pending_event_count: 0,
            is_dirty: false,
            is_waiting: false,
            iteration: 1,
            order: QueueOrder::default(),
            contenders: ContenderMap::default(),
            no_wait_ids: None,
            unwatched_ids: Vec::with_capacity(1),
            predecessor_watches: Vec::new(),
            listing_abort_handle: None,
            enqueue_count_since_listing: 0,
            is_awaiting_lease: false,
            is_watch_timer_running: false,
            last_granted_id: 0,
        })
    }

    /// Whether the dispatcher can drop this queue. A holder with `ignores_loss` does not prevent
    /// the drop: a later queue treats its node as another session's.
    pub fn is_idle(&self) -> bool {
        self.pending_event_count == 0
            && self
                .contenders
                .values()
                .all(|contender| contender.contender_node.ignores_loss.load(Relaxed))
    }

    pub fn run_next_actions(&mut self, watch_mode: WatchMode) {
        // A listing that is sent directly after new creates saves a round trip. That listing is
        // deferred while `enqueue_count_since_listing` is less than half of the local waiter count,
        // so that a thousand enqueues do not cause a thousand long listings.
        let mut needs_listing = self.enqueue_count_since_listing as usize * 2
            >= self.order.waiter_count().max(1)
            && !self.order.is_long();
        let mut listing_mode = ListingMode::Unwatched;
        loop {
            let first_waiter = self
                .order
                .first_waiter_id()
                .and_then(|id| self.contenders.get(id));
            let permit_limit =
                first_waiter.map_or(0, |waiter| waiter.contender_node.permit_limit());
            match self.order.select_next_action(permit_limit) {
                NextAction::Idle => self.watch_predecessors(Vec::new()),
                NextAction::List
                    if self.has_watched_holder()
                        && self.order.skip_listing_if_adjacent(permit_limit) =>
                {
                    continue;
                }
                NextAction::List => needs_listing = true,
                NextAction::Grant(id) if self.try_grant(id) => continue,
                NextAction::Grant(id) => {
                    needs_listing |= !self.is_awaiting_lease
                        && self.contenders.get(id).is_some_and(|waiter| {
                            waiter.watch_state == OwnNodeWatchState::Unreadable
                        });
                }
                NextAction::Watch(_) | NextAction::WatchChildren
                    if self.fail_blocked_no_wait_contender() =>
                {
                    continue;
                }
                NextAction::Watch(mut predecessors) => {
                    // Any one of a permit's predecessors may be the first to be deleted.
                    if watch_mode == WatchMode::Minimal && self.key.family != QueueFamily::Permit {
                        predecessors.truncate(1);
                        predecessors.iter().for_each(|nearest_entry| {
                            self.order.remove_entries_before(nearest_entry)
                        });
                    }
                    self.watch_predecessors(predecessors);
                    self.watch_waiters(watch_mode);
                }
                NextAction::WatchChildren => {
                    self.retain_watches(|key| key == EntryKey::PARENT);
                    if self.predecessor_watches.is_empty() {
                        needs_listing = true;
                        listing_mode = ListingMode::Watched;
                    }
                    self.watch_waiters(watch_mode);
                }
            }
            break;
        }
        self.is_waiting = !self.predecessor_watches.is_empty();
        if self.unwatched_ids.len() > 2 * self.contenders.len() {
            self.unwatched_ids
                .retain(|&id| self.contenders.get(id).is_some());
        }
        needs_listing |= self
            .find_oldest_no_wait_id()
            .is_some_and(|id| self.order.is_listed(id) == Some(false));
        if self.contenders.len() == 0 {
            self.listing_abort_handle
                .iter()
                .for_each(AbortHandle::abort);
        } else if needs_listing && self.order.start_listing() {
            self.enqueue_count_since_listing = 0;
            let session = self.session.clone();
            let parent = self.parent.clone();
            let family = self.key.family;
            let (listing, abort_handle) = abortable(async move {
                let list_queue = || read_listing(&session, &parent, family, listing_mode);
                session.persist(list_queue).await
            });
            self.listing_abort_handle = Some(abort_handle);
            self.add_pending_event(listing.map(|result| Event::Listed(result.ok())));
        }
    }

    /// Whether the oldest contender is a holder whose deletion would have been reported. The parent
    /// has then not been recreated since that holder's grant.
    fn has_watched_holder(&self) -> bool {
        self.contenders.values().next().is_some_and(|contender| {
            contender.grant_sender.is_none() && contender.watch_state == OwnNodeWatchState::Watched
        })
    }

    /// Grants the lock to the contender `id`. Returns false if the grant must wait for a session
    /// lease, or for proof that the node still exists.
    fn try_grant(&mut self, id: ContenderId) -> bool {
        let Some(lease) = self.session.lease() else {
            if let Some(contender) = self.contenders.get(id)
                && !std::mem::replace(&mut self.is_awaiting_lease, true)
            {
                let session = self.session.clone();
                let contender_node = contender.contender_node.clone();
                // After the wait, the grant needs new proof that the node exists. A watch that is
                // set during the wait saves that round trip.
                if contender.watch_state == OwnNodeWatchState::Unwatched {
                    self.watch_own_node(id);
                }
                self.add_pending_event(async move {
                    let result = contender_node.run_until_released(session.leased()).await;
                    Event::LeaseWaitEnded(result.transpose().map(drop))
                });
            }
            return false;
        };
        let Some((node, contender)) = self
            .contenders
            .get_mut(id)
            .and_then(|contender| Some((contender.contender_node.node()?, contender)))
        else {
            // The caller has released the node, and its `Dequeue` message has not arrived yet.
            self.remove_contender(id);
            return true;
        };
        if contender.last_confirmed_iteration != self.iteration
            && contender.watch_state != OwnNodeWatchState::Watched
        {
            if contender.watch_state == OwnNodeWatchState::Unwatched {
                self.watch_own_node(id);
            }
            return false;
        }
        if let Some(grant_sender) = contender.grant_sender.take() {
            let _ = grant_sender.send(Ok(GrantDetails {
                lease,
                czxid: node.czxid(),
                has_waited: contender.has_waited,
                has_local_successor: self.order.waiter_count() > 1,
                earlier_node_count: self
                    .order
                    .count_earlier_nodes()
                    .try_into()
                    .unwrap_or(u32::MAX),
            }));
        }
        self.last_granted_id = id;
        self.order.mark_granted(id);
        if contender.watch_state == OwnNodeWatchState::Unwatched
            && !std::mem::replace(&mut self.is_watch_timer_running, true)
        {
            self.add_pending_event(sleep(WATCH_DELAY).map(|()| Event::WatchDelayElapsed));
        }
        true
    }

    fn find_oldest_no_wait_id(&mut self) -> Option<ContenderId> {
        let no_wait_ids = self.no_wait_ids.as_mut()?;
        while let Some(&id) = no_wait_ids.front() {
            if self
                .contenders
                .get(id)
                .is_some_and(|contender| contender.grant_sender.is_some())
            {
                return Some(id);
            }
            no_wait_ids.pop_front();
        }
        None
    }

    fn fail_blocked_no_wait_contender(&mut self) -> bool {
        let blocked_id = self
            .find_oldest_no_wait_id()
            .filter(|&id| self.order.is_listed(id) == Some(true));
        blocked_id
            .map(|id| self.fail_contender(id, create_lock_unavailable_error(&self.parent)))
            .is_some()
    }

    fn retain_watches(&mut self, is_needed: impl Fn(EntryKey) -> bool) {
        self.predecessor_watches
            .extract_if(.., |(key, _)| !is_needed(*key))
            .for_each(|(_, abort_handle)| abort_handle.abort());
    }

    fn watch_predecessors(&mut self, mut predecessors: Vec<Entry>) {
        predecessors.sort_by_key(Entry::key);
        self.retain_watches(|key| predecessors.binary_search_by_key(&key, Entry::key).is_ok());
        self.predecessor_watches.reserve_exact(
            predecessors
                .len()
                .saturating_sub(self.predecessor_watches.len()),
        );
        for entry in predecessors {
            let key = entry.key();
            if let Err(index) = self
                .predecessor_watches
                .binary_search_by_key(&key, |(key, _)| *key)
            {
                let parent = self.parent.clone();
                let get_path = move |entry: &Entry| path::join(&parent, entry.name.as_str());
                let (deletion, abort_handle) = abortable(wait_until_node_deleted(
                    self.session.clone(),
                    entry,
                    get_path,
                ));
                self.predecessor_watches.insert(index, (key, abort_handle));
                self.add_pending_event(deletion.map(|abortable_result| {
                    abortable_result.map_or(Event::Cancelled, |(entry, result)| {
                        Event::PredecessorDeleted(entry, result)
                    })
                }));
            }
        }
    }

    fn watch_children(&mut self, watch: Watch) {
        let (change, abort_handle) = abortable(watch);
        self.predecessor_watches
            .push((EntryKey::PARENT, abort_handle));
        self.add_pending_event(
            change.map(|result| result.map_or(Event::Cancelled, |_| Event::ChildrenChanged)),
        );
    }

    fn watch_waiters(&mut self, watch_mode: WatchMode) {
        if watch_mode == WatchMode::Eager {
            self.watch_own_nodes(|contender| {
                contender.grant_sender.is_some() && contender.wait_mode == WaitMode::Wait
            });
        }
    }

    fn watch_own_nodes(&mut self, needs_watch: impl Fn(&Contender) -> bool) {
        for id in std::mem::take(&mut self.unwatched_ids) {
            match self
                .contenders
                .get_mut(id)
                .filter(|contender| contender.watch_state == OwnNodeWatchState::Unwatched)
            {
                Some(contender) if needs_watch(contender) => {
                    contender.has_waited = true;
                    self.watch_own_node(id);
                }
                Some(_) => self.unwatched_ids.push(id),
                None => {}
            }
        }
    }

    fn watch_own_node(&mut self, id: ContenderId) {
        let Some(contender) = self.contenders.get_mut(id) else {
            return;
        };
        contender.watch_state = OwnNodeWatchState::Reading;
        let session = self.session.clone();
        let contender_node = contender.contender_node.clone();
        let node_id = OwnNodeId {
            contender_id: id,
            is_downgraded: contender.is_downgraded,
        };
        self.add_pending_event(async move {
            let result = contender_node
                .run_until_released(contender_node.watch_node(&session))
                .await;
            result.map_or(Event::Cancelled, |result| {
                Event::OwnNodeRead(node_id, result)
            })
        });
    }

    fn add_pending_event(&mut self, future: impl Future<Output = Event> + Send + 'static) {
        let key = self.key.clone();
        self.new_pending_events
            .push(future.map(|event| (key, event)).boxed());
        self.pending_event_count += 1;
    }

    fn remove_contender(&mut self, id: ContenderId) -> Option<Contender> {
        self.order.remove_local(id);
        self.contenders.remove(id)
    }

    fn fail_contender(&mut self, id: ContenderId, error: impl Into<AttemptError>) {
        let Some(contender) = self.remove_contender(id) else {
            return;
        };
        // The delete is sent before the error, so that the caller's next request finds the node
        // deleted.
        drop(contender.contender_node.node().map(|node| node.delete()));
        if let Some(grant_sender) = contender.grant_sender {
            let _ = grant_sender.send(Err(error.into()));
        }
    }

    pub fn handle_message(&mut self, message: Message) {
        match message {
            Message::Enqueue(request) => self.enqueue_contender(request),
            // A watch on the node stays set until it fires, which costs less than removing the
            // watch.
            Message::Dequeue(id) => drop(self.remove_contender(id)),
            Message::Downgrade(id, data, exit_delay) => {
                self.downgrade_contender(id, data, exit_delay)
            }
            // Each message is followed by `run_next_actions`, which reads `permit_limit`.
            Message::LimitChanged => {}
        }
    }

    fn enqueue_contender(
        &mut self,
        EnqueueRequest {
            contender_node,
            creation,
            grant_sender,
            wait_mode,
            caller,
            ..
        }: EnqueueRequest,
    ) {
        let id = contender_node.id;
        if wait_mode == WaitMode::NoWait {
            self.no_wait_ids.get_or_insert_default().push_back(id);
        }
        let contender = Contender {
            contender_node: contender_node.clone(),
            grant_sender: Some(grant_sender),
            wait_mode,
            caller,
            has_waited: false,
            watch_state: OwnNodeWatchState::Unwatched,
            last_confirmed_iteration: 0,
            is_downgraded: false,
        };
        self.contenders.insert(id, contender);
        self.enqueue_count_since_listing = self
            .enqueue_count_since_listing
            .saturating_add(u32::from(!creation.is_probably_first));
        // A create may call the user's ACL provider, whose panic must not end the other queues.
        let node = catch_panic(self.parent.clone(), creation.node_future);
        self.add_pending_event(async move {
            let result = contender_node.run_until_released(node).await;
            result.map_or(Event::Cancelled, |result| {
                Event::Created(contender_node, result)
            })
        });
    }

    fn downgrade_contender(&mut self, id: ContenderId, data: Arc<[u8]>, exit_delay: ExitDelay) {
        let node = self
            .contenders
            .get(id)
            .and_then(|contender| contender.contender_node.node());
        // After the sequence counter has overflowed, a read node would not get the write node's
        // rank. The write node then remains until the read guards are released.
        let Some(node) = node
            .filter(|node| LockName::parse(node.name()).is_some_and(|name| !name.is_overflowed()))
        else {
            return;
        };
        let session = self.session.clone();
        let creation = async move {
            session
                .persist(|| node.create_twin(LockKind::Read, data.clone()))
                .await
        };
        self.add_pending_event(
            catch_panic(self.parent.clone(), creation)
                .map(move |result| Event::Downgraded(id, result, exit_delay)),
        );
    }

    pub fn handle_event(&mut self, event: Event) {
        match event {
            Event::Created(contender_node, Ok(node)) => {
                let id = contender_node.id;
                if let Some(entry) = self.adopt_node(id, node) {
                    self.warn_on_self_deadlock(id, &entry);
                    self.order.insert_local(id, entry);
                    self.confirm_node_exists(id);
                    self.unwatched_ids.push(id);
                }
            }
            Event::Downgraded(id, Ok(node), _exit_delay) => {
                if let Some(entry) = self.adopt_node(id, node) {
                    self.order.downgrade_local(id, entry.name);
                    self.contenders
                        .get_mut(id)
                        .into_iter()
                        .for_each(|contender| contender.is_downgraded = true);
                    self.watch_own_node(id);
                }
            }
            Event::Downgraded(id, Err(error), _) if error.kind() == ErrorKind::NoNode => {
                self.handle_node_deleted(id)
            }
            Event::Downgraded(_, Err(error), _) => {
                tracing::debug!(
                    %error,
                    "downgrade failed; the write node remains until the read guards are released"
                );
            }
            Event::Listed(result) => self.handle_listing(result),
            Event::PredecessorDeleted(entry, result) => {
                self.retain_watches(|key| key != entry.key());
                match result {
                    Ok(()) => self.order.handle_remote_deleted(entry),
                    Err(error) if is_unreadable_permit(&self.key, &error) => {
                        self.order.mark_unreadable()
                    }
                    Err(error) => self.fail_waiters(&error),
                }
            }
            Event::ChildrenChanged => self.retain_watches(|key| key != EntryKey::PARENT),
            Event::OwnNodeRead(node_id, _) | Event::OwnNodeChanged(node_id, _)
                if !self.is_current_node(node_id) => {}
            Event::OwnNodeRead(node_id, result) => self.handle_own_node_read(node_id, result),
            Event::OwnNodeChanged(node_id, WatchEvent::Deleted) => {
                self.handle_node_deleted(node_id.contender_id)
            }
            Event::OwnNodeChanged(node_id, _) => self.watch_own_node(node_id.contender_id),
            Event::Created(contender_node, Err(error)) => {
                self.fail_contender(contender_node.id, AttemptError::from_create_error(error))
            }
            Event::LeaseWaitEnded(result) => {
                self.is_awaiting_lease = false;
                result.unwrap_or_else(|error| self.fail_waiters(&error));
            }
            Event::WatchDelayElapsed => {
                self.is_watch_timer_running = false;
                self.watch_own_nodes(|holder| {
                    holder.grant_sender.is_none()
                        && !holder.contender_node.ignores_loss.load(Relaxed)
                });
            }
            Event::Cancelled => {}
        }
    }

    /// Passes a created `node` to the contender `id` and returns its entry. Deletes the node if the
    /// contender has been removed.
    fn adopt_node(&mut self, id: ContenderId, node: OwnedNode) -> Option<Entry> {
        let entry = Entry::new(LockName::parse(node.name())?, node.czxid());
        if self
            .contenders
            .get(id)
            .is_some_and(|contender| contender.contender_node.adopt_node(node))
        {
            return Some(entry);
        }
        self.order.remove_deleted(entry);
        None
    }

    fn warn_on_self_deadlock(&self, id: ContenderId, entry: &Entry) {
        if let Some(holder) = self.contenders.get(self.last_granted_id)
            && let Some(caller) = holder.caller
            && is_exclusive(entry.kind())
            && !holder.contender_node.loss.initialized()
            && self.contenders.get(id).is_some_and(|waiter| {
                waiter.caller == Some(caller) && waiter.wait_mode == WaitMode::Wait
            })
        {
            tracing::warn!(
                path = ?self.parent,
                "possible deadlock: a task waits for a lock that it was granted and has not \
                 released"
            );
        }
    }

    /// Applies a listing's `result`, which is `None` if the listing was cancelled.
    fn handle_listing(&mut self, result: Option<Result<Listing>>) {
        self.listing_abort_handle = None;
        let Some(Ok(listing)) = result else {
            self.order.cancel_listing();
            if let Some(Err(error)) = result {
                self.fail_waiters(&error);
            }
            return;
        };
        if let Some(watch) = listing.watch {
            self.watch_children(watch);
        }
        let ListingResult {
            present_ids,
            deleted_ids,
        } = self
            .order
            .apply_listing(listing.entries, listing.foreign_node_count);
        present_ids
            .into_iter()
            .for_each(|id| self.confirm_node_exists(id));
        deleted_ids
            .into_iter()
            .for_each(|id| self.handle_node_deleted(id));
    }

    fn is_current_node(&self, node_id: OwnNodeId) -> bool {
        self.contenders
            .get(node_id.contender_id)
            .is_some_and(|contender| contender.is_downgraded == node_id.is_downgraded)
    }

    fn handle_own_node_read(&mut self, node_id: OwnNodeId, result: Result<Option<Watch>>) {
        let id = node_id.contender_id;
        let Some(contender) = self.contenders.get_mut(id) else {
            return;
        };
        match result {
            Ok(Some(watch)) => {
                contender.watch_state = OwnNodeWatchState::Watched;
                contender.last_confirmed_iteration = self.iteration;
                self.add_pending_event(
                    watch.map(move |event| Event::OwnNodeChanged(node_id, event)),
                );
            }
            Ok(None) => self.handle_node_deleted(id),
            Err(error) if error.kind() == ErrorKind::NoAuth => {
                contender.watch_state = OwnNodeWatchState::Unreadable;
                if self.key.family == QueueFamily::Permit {
                    self.order.mark_unreadable();
                }
                log_watch_failure(&error);
            }
            Err(error) if contender.grant_sender.is_some() => self.fail_contender(id, error),
            Err(error) => log_watch_failure(&error),
        }
    }

    fn confirm_node_exists(&mut self, id: ContenderId) {
        if let Some(contender) = self.contenders.get_mut(id) {
            contender.last_confirmed_iteration = self.iteration;
        }
    }

    /// Records the loss of the contender `id`. If the contender is a waiter, its caller queues
    /// again.
    fn handle_node_deleted(&mut self, id: ContenderId) {
        if let Some(contender) = self.contenders.get(id) {
            contender.contender_node.record_loss(Loss::NodeDeleted);
            self.fail_contender(id, AttemptError::Restart);
        }
    }

    fn fail_waiters(&mut self, error: &Error) {
        let waiters = self
            .contenders
            .values()
            .filter(|contender| contender.grant_sender.is_some());
        for id in waiters
            .map(|waiter| waiter.contender_node.id)
            .collect::<Vec<_>>()
        {
            self.fail_contender(id, error.clone());
        }
    }
}

/// As in Java Curator, a semaphore needs permission to read only the parent of its permit nodes.
fn is_unreadable_permit(key: &QueueKey, error: &Error) -> bool {
    key.family == QueueFamily::Permit && error.kind() == ErrorKind::NoAuth
}
