//! Tests the action that `QueueOrder` selects, and the entries that it stores, for specific queues.

use zk_curator::LockKind::{Lease, Lock, Read, Write};
use zk_curator::{LockKind, LockName};

use super::super::NextAction::{Grant, List, Watch, WatchChildren};
use super::super::predecessors::MAX_WATCHED_PREDECESSORS;
use super::super::{ContenderId, Entry, HOLDER_COUNT_THRESHOLD, NextAction, QueueOrder};
use super::create_entry;

const LOCAL_ID: ContenderId = 1000;
const OTHER_LOCAL_ID: ContenderId = 1001;
/// The `permit_limit` for a waiter that is not a permit.
const NO_PERMITS: usize = 0;

/// Returns one entry for each element of `kinds`. The rank of an entry equals its index.
fn create_queue(kinds: &[LockKind]) -> Vec<Entry> {
    (0..)
        .zip(kinds)
        .map(|(rank, kind)| create_entry(*kind, rank))
        .collect()
}

fn apply_queue_listing(order: &mut QueueOrder, queue: &[Entry]) {
    assert!(order.start_listing());
    order.apply_listing(queue.to_vec(), 0);
}

/// Returns a `QueueOrder` that has listed `queue`. The last entry of `queue` is the node of
/// `LOCAL_ID`.
fn create_order(queue: &[Entry]) -> QueueOrder {
    let mut order = QueueOrder::default();
    order.insert_local(LOCAL_ID, queue.last().unwrap().clone());
    apply_queue_listing(&mut order, queue);
    order
}

/// Returns a `QueueOrder` that has granted each entry of `queue` to a local contender.
fn create_order_with_holders(queue: &[Entry]) -> QueueOrder {
    let mut order = QueueOrder::default();
    for (id, entry) in (1..).zip(queue) {
        order.insert_local(id, entry.clone());
        order.mark_granted(id);
    }
    order
}

/// Returns the action that watches `predecessors`, nearest first.
fn create_watch_action(predecessors: &[Entry]) -> NextAction {
    Watch(predecessors.iter().rev().cloned().collect())
}

#[test]
fn overflowed_names_rank_last_in_creation_order() {
    let create_overflowed_entry = |czxid| {
        let name = LockName::parse(format!("{}{}", Lock.marker(), i32::MAX)).unwrap();
        Entry::new(name, czxid)
    };
    let last_sequence = u64::try_from(i32::MAX - 1).unwrap();
    let ranks = [
        create_entry(Lock, last_sequence),
        create_overflowed_entry(1),
        create_overflowed_entry(2),
        // The upper 32 bits of a zxid are the leader's epoch.
        create_overflowed_entry(1000 << 32),
    ]
    .map(|entry| entry.rank);
    assert!(
        ranks.is_sorted_by(u64::lt),
        "ranks are not strictly increasing: {ranks:?}"
    );
}

#[test]
fn first_child_is_granted_without_listing() {
    let mut order = create_order(&create_queue(&[Lock; 3])[1..]);
    order.remove_local(LOCAL_ID);
    // The parent has been recreated, so the remote entry of rank 1 is stale.
    order.insert_local(OTHER_LOCAL_ID, create_entry(Lock, 0));
    assert_eq!(order.select_next_action(NO_PERMITS), Grant(OTHER_LOCAL_ID));
}

#[test]
fn downgraded_holder_is_listed_and_not_waiting() {
    let mut order = create_order(&[create_entry(Write, 5)]);
    order.insert_local(OTHER_LOCAL_ID, create_entry(Read, 6));
    assert_eq!(order.waiter_count(), 2);
    order.mark_granted(LOCAL_ID);
    order.downgrade_local(LOCAL_ID, create_entry(Read, 5).name);
    assert_eq!(order.waiter_count(), 1);
    assert_eq!(order.is_listed(LOCAL_ID), Some(true));
    assert_eq!(order.is_listed(OTHER_LOCAL_ID), Some(false));
}

#[test]
fn listing_reports_missing_node_as_deleted_only_if_created_earlier() {
    let queue = create_queue(&[Lock; 3]);
    let mut order = QueueOrder::default();
    order.insert_local(1, queue[0].clone());
    order.insert_local(2, queue[1].clone());
    order.start_listing();
    order.insert_local(3, queue[2].clone());
    let result = order.apply_listing(queue[..1].to_vec(), 0);
    assert_eq!(result.present_ids, [1]);
    assert_eq!(result.deleted_ids, [2]);
}

#[test]
fn listing_stores_neither_deleted_nor_later_nodes() {
    let queue = create_queue(&[Lock; 4]);
    let mut order = create_order(&queue[..3]);
    order.start_listing();
    order.handle_remote_deleted(queue[0].clone());
    order.apply_listing(queue.clone(), 0);
    assert_eq!(order.remote_entries, queue[1..2]);
}

#[test]
fn listing_starts_only_if_none_is_in_flight() {
    let mut order = QueueOrder::default();
    assert!(order.start_listing());
    assert!(!order.start_listing());
    order.cancel_listing();
    assert!(order.start_listing());
}

#[test]
fn writer_needs_listing_sent_after_deletion_of_remote_writer() {
    let queue = create_queue(&[Write; 2]);
    let mut order = create_order(&queue);
    // The listing in flight may precede a downgrade of `queue[0]`.
    order.start_listing();
    order.handle_remote_deleted(queue[0].clone());
    order.apply_listing(queue.clone(), 0);
    assert_eq!(order.select_next_action(NO_PERMITS), List);
    apply_queue_listing(&mut order, &queue[1..]);
    assert_eq!(order.select_next_action(NO_PERMITS), Grant(LOCAL_ID));
}

#[test]
fn waiter_stores_only_two_exclusive_predecessors_and_lists_after_first_deletion() {
    let queue = create_queue(&[Lock; 5]);
    let mut order = create_order(&queue);
    assert_eq!(order.remote_entries, queue[2..4]);
    assert_eq!(
        order.select_next_action(NO_PERMITS),
        create_watch_action(&queue[2..4])
    );
    order.handle_remote_deleted(queue[2].clone());
    assert_eq!(order.select_next_action(NO_PERMITS), List);
}

#[test]
fn waiter_lists_after_deletion_of_nearest_predecessor_only_if_entries_were_removed() {
    for (kinds, expected_action) in [(&[Lock; 2][..], Grant(LOCAL_ID)), (&[Lock; 3], List)] {
        let queue = create_queue(kinds);
        let nearest_entry = &queue[queue.len() - 2];
        let mut order = create_order(&queue);
        order.remove_entries_before(nearest_entry);
        assert_eq!(
            order.select_next_action(NO_PERMITS),
            Watch(vec![nearest_entry.clone()])
        );
        order.handle_remote_deleted(nearest_entry.clone());
        assert_eq!(order.select_next_action(NO_PERMITS), expected_action);
    }
}

#[test]
fn grant_discards_remote_entries_unless_local_waiter_needs_them() {
    let queue = create_queue(&[Read; 3]);
    let mut order = create_order(&queue[..2]);
    order.insert_local(OTHER_LOCAL_ID, queue[2].clone());
    order.mark_granted(LOCAL_ID);
    assert_eq!(order.remote_entries, queue[..1]);
    order.mark_granted(OTHER_LOCAL_ID);
    assert_eq!(order.remote_entries, []);
}

#[test]
fn reader_watches_second_writer_only_if_near_first_writer() {
    for (reader_count, first_watched_index) in [
        (MAX_WATCHED_PREDECESSORS, 0),
        (MAX_WATCHED_PREDECESSORS + 1, 1),
    ] {
        let queue = create_queue(&[vec![Write; 2], vec![Read; reader_count]].concat());
        assert_eq!(
            create_order(&queue).select_next_action(NO_PERMITS),
            create_watch_action(&queue[first_watched_index..2])
        );
    }
}

#[test]
fn writer_watches_bounded_number_of_readers() {
    let queue = create_queue(&[vec![Read; MAX_WATCHED_PREDECESSORS + 1], vec![Write]].concat());
    assert_eq!(
        create_order(&queue).select_next_action(NO_PERMITS),
        create_watch_action(&queue[1..=MAX_WATCHED_PREDECESSORS])
    );
}

#[test]
fn permit_watches_parent_only_if_limit_is_high_and_queue_is_short() {
    let select_permit_action = |earlier_node_count: usize, permit_limit| {
        create_order(&create_queue(&vec![Lease; earlier_node_count + 1]))
            .select_next_action(permit_limit)
    };
    let queue = create_queue(&[Lease; 20]);
    assert_eq!(select_permit_action(8, 8), create_watch_action(&queue[..8]));
    assert_eq!(select_permit_action(19, 10), WatchChildren);
    assert_eq!(
        select_permit_action(20, 10),
        create_watch_action(&queue[9..])
    );
}

#[test]
fn permit_lists_after_deletion_only_if_earlier_nodes_are_unwatched() {
    let queue = create_queue(&[Lease; 5]);
    for (first_index, expected_action) in [(0, List), (1, create_watch_action(&queue[2..4]))] {
        let mut order = create_order(&queue[first_index..]);
        order.handle_remote_deleted(queue[first_index].clone());
        assert_eq!(order.select_next_action(1), expected_action);
    }
}

#[test]
fn permit_counts_foreign_nodes_and_watches_parent() {
    let queue = create_queue(&[Lease; 2]);
    let mut order = create_order(&queue);
    order.start_listing();
    order.apply_listing(queue, 2);
    assert_eq!(order.select_next_action(3), WatchChildren);
    assert_eq!(order.select_next_action(4), Grant(LOCAL_ID));
}

#[test]
fn permit_watches_parent_if_predecessor_is_unreadable() {
    let mut order = create_order(&create_queue(&[Lease; 2]));
    order.mark_unreadable();
    assert_eq!(order.select_next_action(1), WatchChildren);
}

#[test]
fn listing_is_skipped_only_for_next_rank_after_many_holders() {
    let holder_threshold = HOLDER_COUNT_THRESHOLD as usize;
    for (holder_count, rank, is_skipped) in [
        (holder_threshold, holder_threshold, true),
        (holder_threshold, holder_threshold + 1, false),
        (holder_threshold - 1, holder_threshold - 1, false),
    ] {
        let mut order = create_order_with_holders(&create_queue(&vec![Read; holder_count]));
        assert_eq!(order.is_long(), holder_count == holder_threshold);
        order.insert_local(LOCAL_ID, create_entry(Read, rank as u64));
        assert_eq!(order.skip_listing_if_adjacent(NO_PERMITS), is_skipped);
        assert_eq!(order.is_listed(LOCAL_ID), Some(is_skipped));
    }
}

#[test]
fn listing_is_skipped_only_if_last_listing_stored_all_earlier_nodes() {
    let queue = create_queue(&[Read; HOLDER_COUNT_THRESHOLD as usize + 3]);
    let (next_entry, earlier_entries) = queue.split_last().unwrap();
    // A listing stores no node that ranks after the last local node.
    for (released_holder_count, is_skipped) in [(0, true), (1, false)] {
        let mut order = create_order_with_holders(earlier_entries);
        let holder_count = earlier_entries.len() - released_holder_count;
        if released_holder_count > 0 {
            order.remove_local(earlier_entries.len() as ContenderId);
        }
        apply_queue_listing(&mut order, &queue[..holder_count]);
        order.insert_local(LOCAL_ID, next_entry.clone());
        assert_eq!(order.skip_listing_if_adjacent(NO_PERMITS), is_skipped);
    }
}

#[test]
fn contender_defers_listing_until_exclusive_node_near_end_of_long_queue_is_deleted() {
    let queue = create_queue(&[Lock; 32]);
    let select_action_at_rank = |listing: &[Entry], rank| {
        let mut order = QueueOrder::default();
        apply_queue_listing(&mut order, listing);
        order.insert_local(LOCAL_ID, create_entry(Lock, rank));
        order.select_next_action(NO_PERMITS)
    };
    assert_eq!(
        select_action_at_rank(&queue, 32),
        create_watch_action(&queue[29..30])
    );
    assert_eq!(
        select_action_at_rank(&queue, 39),
        create_watch_action(&queue[31..])
    );
    assert_eq!(select_action_at_rank(&queue, 40), List);
    assert_eq!(select_action_at_rank(&queue[1..], 32), List);
    let queue_with_readers = create_queue(&[&[Write; 29][..], &[Read; 3]].concat());
    assert_eq!(select_action_at_rank(&queue_with_readers, 32), List);
}

#[test]
fn queue_is_long_until_node_near_its_end_is_deleted() {
    let queue = create_queue(&[vec![Read; 31], vec![Write]].concat());
    let mut order = QueueOrder::default();
    apply_queue_listing(&mut order, &queue);
    order.handle_remote_deleted(queue[0].clone());
    assert!(order.is_long());
    order.handle_remote_deleted(queue[31].clone());
    assert!(!order.is_long());
}
