//! Tracks one session's view of a queue, and computes the next action from it. This module does no
//! I/O.
//!
//! Nodes ahead of a contender are deleted but never added, so one listing that contains the
//! contender also contains all of its predecessors. The exception is a downgrade, which adds a read
//! node with a write node's rank.
//!
//! Grants follow queue order, so only the first local waiter needs to watch predecessors.

mod entry;
mod long_queue_hint;
mod predecessors;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::num::NonZero;

use zk_curator::{LockKind, LockName};

pub(crate) use self::entry::{Entry, EntryKey, is_blocking, is_exclusive};
use self::long_queue_hint::LongQueueHint;
use self::predecessors::{select_lock_predecessors, select_permit_predecessors};
use super::contender::ContenderId;
use super::contender_map::ContenderMap;

/// With at least this many local shared holders, a listing is most of a new holder's cost.
const HOLDER_COUNT_THRESHOLD: u32 = 32;

/// The next action for the first local waiter.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum NextAction {
    /// There is no local waiter.
    Idle,
    /// The known entries are insufficient, so the queue must be listed.
    List,
    /// The waiter has a predecessor. The entries are the other sessions' nodes to watch.
    Watch(Vec<Entry>),
    /// The waiter is a permit that the deletion of any of many nodes can unblock.
    WatchChildren,
    Grant(ContenderId),
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub(super) struct QueueOrder {
    /// Other sessions' nodes, in order. Some of the nodes may already be deleted.
    remote_entries: Vec<Entry>,
    /// Whether the last listing had more nodes ahead of `remote_entries`, which were not stored.
    has_omitted_entries: bool,
    /// The nodes of a semaphore that have no rank. These nodes count as earlier nodes, because Java
    /// Curator counts them.
    foreign_node_count: u32,
    /// Whether an ACL has denied a watch on a permit node.
    has_unreadable_nodes: bool,
    /// The rank that directly follows the last grant's, while every node before it is known.
    adjacent_rank: Option<NonZero<u64>>,
    long_queue_hint: LongQueueHint,
    local_entries: ContenderMap<LocalEntry>,
    /// The local waiters, keyed by rank and id.
    waiters: ContenderMap<(), (u64, ContenderId)>,
    shared_holder_count: u32,
    exclusive_holder_count: u32,
    /// The number of listings sent. Listings are numbered from 1, and at most one is in flight.
    listing_count: u64,
    /// While a listing is in flight, the deleted nodes that it may still contain.
    #[expect(
        clippy::box_collection,
        reason = "a waiting queue has no set, and saves 24 bytes"
    )]
    names_deleted_since_listing: Option<Box<BTreeSet<LockName>>>,
    /// The number of the first listing after the deletion of a remote write node, until that
    /// listing is applied. That listing shows whether a downgrade has replaced the node.
    listing_after_writer: Option<NonZero<u64>>,
    /// Whether a watched node has been deleted since the last listing. If so, the earlier nodes
    /// have probably been deleted too.
    is_outdated: bool,
}

/// A local contender's node.
#[derive(Clone, Debug, PartialEq, Hash)]
struct LocalEntry {
    entry: Entry,
    /// The value of `listing_count` when the entry was inserted. Any listing with a greater number
    /// was sent after the node was created.
    listing_count_at_creation: u64,
    /// Whether all predecessors are known: from a listing, or because the node is its parent's
    /// first child.
    is_listed: bool,
    role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Role {
    Waiter,
    Holder,
}

/// The local contenders that a listing shows as present or deleted.
pub(super) struct ListingResult {
    /// The contenders whose nodes are in the listing.
    pub present_ids: Vec<ContenderId>,
    /// The contenders whose nodes were created before the listing and are missing from it.
    pub deleted_ids: Vec<ContenderId>,
}

impl QueueOrder {
    pub fn insert_local(&mut self, id: ContenderId, entry: Entry) {
        self.waiters.insert((entry.rank, id), ());
        self.insert_local_entry(id, entry, Role::Waiter);
    }

    /// Replaces the write node of the holder `id` by the read node `name`.
    pub fn downgrade_local(&mut self, id: ContenderId, name: LockName) {
        if let Some(rank) = self.remove_local(id) {
            self.shared_holder_count += 1;
            self.insert_local_entry(id, Entry { rank, name }, Role::Holder);
        }
    }

    fn insert_local_entry(&mut self, id: ContenderId, entry: Entry, role: Role) {
        // A listing may have recorded the node as remote before its create's response arrived.
        self.remove_remote(&entry);
        // A node of rank 0 has no predecessors. But a remote entry that also has rank 0 is from
        // before the parent was recreated, and only a listing removes it.
        let is_listed = role == Role::Holder
            || (entry.rank == 0
                && self
                    .remote_entries
                    .first()
                    .is_none_or(|other_entry| other_entry.rank > 0));
        self.local_entries.insert(
            id,
            LocalEntry {
                entry,
                listing_count_at_creation: self.listing_count,
                is_listed,
                role,
            },
        );
    }

    /// Removes a local node whose delete has been sent, and returns its rank.
    pub fn remove_local(&mut self, id: ContenderId) -> Option<u64> {
        let LocalEntry { entry, role, .. } = self.local_entries.remove(id)?;
        if role == Role::Holder {
            *self.holder_count_mut(entry.kind()) -= 1;
        }
        self.waiters.remove((entry.rank, id));
        let rank = entry.rank;
        self.remove_deleted(entry);
        Some(rank)
    }

    /// Removes `entry` from the remote entries and from the result of an in-flight listing. The
    /// node is deleted, or this session has sent its delete.
    pub fn remove_deleted(&mut self, entry: Entry) {
        self.remove_remote(&entry);
        if let Some(deleted_names) = &mut self.names_deleted_since_listing {
            deleted_names.insert(entry.name);
        }
    }

    fn remove_remote(&mut self, entry: &Entry) {
        if let Ok(index) = self.remote_entries.binary_search(entry) {
            self.remote_entries.remove(index);
        }
    }

    pub fn handle_remote_deleted(&mut self, entry: Entry) {
        if entry.kind() == LockKind::Write {
            self.listing_after_writer = NonZero::new(self.listing_count + 1);
        }
        self.is_outdated = true;
        self.long_queue_hint.handle_node_deleted(&entry.name);
        self.remove_deleted(entry);
    }

    pub fn mark_unreadable(&mut self) {
        self.has_unreadable_nodes = true;
    }

    pub fn mark_granted(&mut self, id: ContenderId) {
        if let Some(local_entry) = self.local_entries.get_mut(id) {
            local_entry.role = Role::Holder;
            let rank = local_entry.entry.rank;
            let kind = local_entry.entry.kind();
            self.waiters.remove((rank, id));
            *self.holder_count_mut(kind) += 1;
            self.adjacent_rank = NonZero::new(rank + 1);
            // The next local contender will list anyway, so a holder need not store
            // `remote_entries`.
            if self.waiters.len() == 0 && self.shared_holder_count < HOLDER_COUNT_THRESHOLD {
                self.remote_entries = Vec::new();
                self.adjacent_rank = None;
            }
        }
    }

    fn holder_count_mut(&mut self, kind: LockKind) -> &mut u32 {
        if is_exclusive(kind) {
            &mut self.exclusive_holder_count
        } else {
            &mut self.shared_holder_count
        }
    }

    /// Whether the predecessors of the contender `id` are known, or `None` if the contender has no
    /// node yet.
    pub fn is_listed(&self, id: ContenderId) -> Option<bool> {
        self.local_entries
            .get(id)
            .map(|local_entry| local_entry.is_listed)
    }

    pub fn waiter_count(&self) -> usize {
        self.waiters.len()
    }

    /// Whether a new contender can probably defer its listing.
    pub fn is_long(&self) -> bool {
        !self.long_queue_hint.is_empty() || self.shared_holder_count >= HOLDER_COUNT_THRESHOLD
    }

    pub fn first_waiter_id(&self) -> Option<ContenderId> {
        self.waiters.first_key().map(|(_, id)| id)
    }

    /// Marks the first waiter as listed if its node directly follows the last grant's, and the
    /// known nodes allow its grant. Readers or permits that arrive one by one would otherwise each
    /// list all holders.
    ///
    /// The parent must not have been recreated since the last grant, which would restart the ranks.
    pub fn skip_listing_if_adjacent(&mut self, permit_limit: usize) -> bool {
        let adjacent_rank = self.adjacent_rank.map(NonZero::get);
        let is_skippable = self.shared_holder_count >= HOLDER_COUNT_THRESHOLD
            && self.find_first_waiter().is_some_and(|(id, local_entry)| {
                Some(local_entry.entry.rank) == adjacent_rank
                    && self.select_listed_action(id, &local_entry.entry, permit_limit)
                        == NextAction::Grant(id)
            });
        if is_skippable
            && let Some(local_entry) = self
                .first_waiter_id()
                .and_then(|id| self.local_entries.get_mut(id))
        {
            local_entry.is_listed = true;
        }
        is_skippable
    }

    /// Records that a listing is sent. Returns false if a listing is already in flight.
    pub fn start_listing(&mut self) -> bool {
        if self.names_deleted_since_listing.is_some() {
            return false;
        }
        self.names_deleted_since_listing = Some(Box::default());
        self.listing_count += 1;
        true
    }

    pub fn cancel_listing(&mut self) {
        self.names_deleted_since_listing = None;
    }

    /// Replaces the remote entries with the `entries` of a listing, and reports which local nodes
    /// are present and which were deleted.
    pub fn apply_listing(
        &mut self,
        mut entries: Vec<Entry>,
        foreign_node_count: usize,
    ) -> ListingResult {
        self.foreign_node_count = foreign_node_count.try_into().unwrap_or(u32::MAX);
        let deleted_names = self.names_deleted_since_listing.take().unwrap_or_default();
        self.long_queue_hint = LongQueueHint::from_listing(&entries);
        // Entries behind the last local node are not stored: a contender that queues later needs a
        // later listing anyway.
        let last_rank = self
            .local_entries
            .values()
            .map(|local_entry| local_entry.entry.rank)
            .max()
            .unwrap_or(0);
        entries.retain(|entry| entry.rank <= last_rank && !deleted_names.contains(&entry.name));
        self.adjacent_rank
            .take_if(|rank| rank.get() > last_rank + 1);
        self.has_omitted_entries = self.remove_distant_entries(&mut entries);
        entries.sort_unstable();
        let mut present_ids = Vec::new();
        let mut deleted_ids = Vec::new();
        let mut local_flags = vec![false; entries.len()];
        for (id, local_entry) in self.local_entries.iter_mut() {
            if let Ok(index) = entries.binary_search(&local_entry.entry) {
                local_flags[index] = true;
                local_entry.is_listed = true;
                present_ids.push(id);
            } else if local_entry.listing_count_at_creation < self.listing_count {
                deleted_ids.push(id);
            }
        }
        let remote_entries = entries
            .into_iter()
            .zip(local_flags)
            .filter(|(_, is_local)| !is_local);
        self.remote_entries = remote_entries.map(|(entry, _)| entry).collect();
        self.remote_entries.shrink_to_fit();
        self.listing_after_writer
            .take_if(|listing_number| listing_number.get() <= self.listing_count);
        self.is_outdated = false;
        ListingResult {
            present_ids,
            deleted_ids,
        }
    }

    /// Removes the `entries` ahead of the two exclusive nodes that the first local contender will
    /// watch, because the contender lists again when either node is deleted. Returns whether any
    /// entry was removed.
    fn remove_distant_entries(&self, entries: &mut Vec<Entry>) -> bool {
        let first_rank = self
            .local_entries
            .values()
            .map(|local_entry| local_entry.entry.rank)
            .min()
            .unwrap_or(0);
        let find_exclusive_before = |rank| {
            let exclusive_entries = entries
                .iter()
                .filter(|other_entry| other_entry.rank < rank && is_exclusive(other_entry.kind()));
            exclusive_entries.map(|other_entry| other_entry.rank).max()
        };
        let min_rank = find_exclusive_before(first_rank).and_then(find_exclusive_before);
        let original_count = entries.len();
        entries.retain(|entry| Some(entry.rank) >= min_rank);
        entries.len() < original_count
    }

    /// Removes the remote entries ahead of `predecessor`, whose deletion then causes a listing.
    pub fn remove_entries_before(&mut self, predecessor: &Entry) {
        let earlier_count = self
            .remote_entries
            .partition_point(|entry| entry < predecessor);
        if earlier_count > 0 {
            self.remote_entries.drain(..earlier_count);
            self.remote_entries.shrink_to_fit();
            self.has_omitted_entries = true;
        }
    }

    fn find_first_waiter(&self) -> Option<(ContenderId, &LocalEntry)> {
        let id = self.first_waiter_id()?;
        Some((id, self.local_entries.get(id)?))
    }

    fn find_earlier_entries(&self, entry: &Entry) -> &[Entry] {
        let earlier_count = self
            .remote_entries
            .partition_point(|other_entry| other_entry.rank <= entry.rank);
        &self.remote_entries[..earlier_count]
    }

    /// An upper bound on the number of nodes ahead of the first waiter, if that waiter is a permit.
    pub fn count_earlier_nodes(&self) -> usize {
        let remote_count = self.find_first_waiter().map_or(0, |(_, local_entry)| {
            self.find_earlier_entries(&local_entry.entry).len()
        });
        remote_count + self.foreign_node_count as usize + self.shared_holder_count as usize
    }

    /// Returns the action for the first waiter. `permit_limit` is that waiter's limit, if the
    /// waiter is a permit.
    pub fn select_next_action(&self, permit_limit: usize) -> NextAction {
        match self.find_first_waiter() {
            None => NextAction::Idle,
            Some((id, local_entry)) if local_entry.is_listed => {
                self.select_listed_action(id, &local_entry.entry, permit_limit)
            }
            Some((_, local_entry)) => self
                .long_queue_hint
                .find_listing_trigger(&local_entry.entry)
                .map_or(NextAction::List, |trigger| NextAction::Watch(vec![trigger])),
        }
    }

    /// Returns the action for the first waiter `id`, whose node is `entry`, given that all of its
    /// predecessors are known.
    fn select_listed_action(
        &self,
        id: ContenderId,
        entry: &Entry,
        permit_limit: usize,
    ) -> NextAction {
        let kind = entry.kind();
        let earlier_entries = self.find_earlier_entries(entry);
        let (predecessors, is_blocked) = if kind != LockKind::Lease {
            let predecessors = select_lock_predecessors(earlier_entries, kind);
            let is_blocked = !predecessors.entries_to_watch.is_empty()
                || self.exclusive_holder_count > 0
                || (is_exclusive(kind) && self.shared_holder_count > 0);
            (predecessors, is_blocked)
        } else if self.count_earlier_nodes() < permit_limit {
            return NextAction::Grant(id);
        } else if self.foreign_node_count == 0
            && !self.has_unreadable_nodes
            && let Some(predecessors) = select_permit_predecessors(earlier_entries, permit_limit)
        {
            (predecessors, true)
        } else {
            return NextAction::WatchChildren;
        };

        let may_have_missed_downgrade = is_exclusive(kind) && self.listing_after_writer.is_some();
        let has_more_predecessors = self.has_omitted_entries || predecessors.has_more_entries;
        if (has_more_predecessors && (self.is_outdated || predecessors.entries_to_watch.is_empty()))
            || may_have_missed_downgrade
        {
            NextAction::List
        } else if is_blocked {
            NextAction::Watch(predecessors.entries_to_watch)
        } else {
            NextAction::Grant(id)
        }
    }
}
