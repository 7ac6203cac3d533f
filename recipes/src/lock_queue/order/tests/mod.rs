//! Tests `QueueOrder` against a model of the server, with delayed responses and events.

mod actions;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use proptest::prelude::{ProptestConfig, prop, proptest};
use proptest::test_runner::RngSeed;
use zk_curator::LockKind::{Lease, Lock, Read, Write};
use zk_curator::{LockKind, LockName};

use super::predecessors::MAX_WATCHED_PREDECESSORS;
use super::{ContenderId, Entry, HOLDER_COUNT_THRESHOLD, NextAction, QueueOrder, is_blocking};

/// More messages than `MAX_MESSAGES_UNTIL_IDLE` without a change on the server indicate a livelock.
const MAX_MESSAGES_UNTIL_IDLE: usize = 1000;

/// The session that creates a node: the session of the `QueueOrder`, or another session.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Local,
    Remote,
}

#[derive(Debug)]
enum ServerMessage {
    Created(ContenderId, Entry),
    Listing(Vec<Entry>),
    Deleted(Entry),
    ChildrenChanged,
}

#[derive(Default)]
struct QueueModel {
    order: QueueOrder,
    /// Each node on the server, with its contender id if it is local.
    server_nodes: BTreeMap<Entry, Option<ContenderId>>,
    sequence: u64,
    in_flight_messages: VecDeque<ServerMessage>,
    watched_names: BTreeSet<LockName>,
    granted_ids: BTreeSet<ContenderId>,
    permit_limit: usize,
    watches_only_nearest: bool,
    /// Whether the server has a watch on the parent's children.
    has_children_watch: bool,
    /// Whether the children watch has been requested, and its event has not been delivered.
    is_awaiting_children_change: bool,
}

fn create_entry(kind: LockKind, sequence: u64) -> Entry {
    Entry::new(
        LockName::parse(format!("{}{sequence:010}", kind.marker())).unwrap(),
        0,
    )
}

impl QueueModel {
    fn is_grantable(&self, entry: &Entry) -> bool {
        if entry.kind() == Lease {
            return self.server_nodes.range(..entry).count() < self.permit_limit;
        }
        !self.server_nodes.keys().any(|other_node| {
            other_node.rank < entry.rank && is_blocking(other_node.kind(), entry.kind())
        })
    }

    fn create_node(&mut self, kind: LockKind, origin: Origin) {
        let is_local = origin == Origin::Local;
        self.sequence += 1;
        let id = self.sequence;
        let node = create_entry(kind, self.sequence);
        self.server_nodes
            .insert(node.clone(), is_local.then_some(id));
        self.fire_children_watch();
        if is_local {
            self.in_flight_messages
                .push_back(ServerMessage::Created(id, node));
        }
    }

    fn fire_children_watch(&mut self) {
        if std::mem::take(&mut self.has_children_watch) {
            self.in_flight_messages
                .push_back(ServerMessage::ChildrenChanged);
        }
    }

    /// Returns false if a listing is already in flight.
    fn send_listing(&mut self) -> bool {
        let is_sent = self.order.start_listing();
        let listing = ServerMessage::Listing(self.server_nodes.keys().cloned().collect());
        self.in_flight_messages.extend(is_sent.then_some(listing));
        is_sent
    }

    /// Deletes the nodes in order. Before each delete, asserts that exactly the unblocked local
    /// contenders have been granted.
    fn drain_queue(&mut self) {
        while let Some(first_node) = self.server_nodes.keys().next().cloned() {
            self.run_until_idle();
            let nodes = self.server_nodes.iter();
            for (node, id) in nodes.filter_map(|(node, owner)| Some((node, (*owner)?))) {
                assert_eq!(
                    self.granted_ids.contains(&id),
                    self.is_grantable(node),
                    "the grant state of {node:?} (left) differs from is_grantable (right)"
                );
            }
            self.delete_node(&first_node);
            assert!(
                !self.server_nodes.contains_key(&first_node),
                "`order` has no entry for {first_node:?}"
            );
        }
    }

    fn delete_node(&mut self, node: &Entry) {
        match self.server_nodes[node] {
            Some(id) if self.order.remove_local(id).is_none() => return,
            None if self.watched_names.contains(&node.name) => self
                .in_flight_messages
                .push_back(ServerMessage::Deleted(node.clone())),
            _ => {}
        }
        self.server_nodes.remove(node);
        self.fire_children_watch();
    }

    fn downgrade_node(&mut self, node: &Entry) {
        let owner = self.server_nodes[node];
        let read_node = create_entry(Read, node.rank);
        let is_holding = owner.map_or_else(
            || self.is_grantable(node),
            |id| self.granted_ids.contains(&id),
        );
        if node.kind() != Write || !is_holding {
            return;
        }
        self.server_nodes.insert(read_node.clone(), owner);
        match owner {
            Some(id) => {
                self.server_nodes.remove(node);
                self.order.downgrade_local(id, read_node.name);
            }
            None => self.delete_node(node),
        }
    }

    fn deliver_message(&mut self) {
        match self.in_flight_messages.pop_front() {
            Some(ServerMessage::Created(id, node)) => self.order.insert_local(id, node),
            Some(ServerMessage::Listing(entries)) => {
                assert_eq!(self.order.apply_listing(entries, 0).deleted_ids, [])
            }
            Some(ServerMessage::Deleted(node)) => {
                self.watched_names.remove(&node.name);
                self.order.handle_remote_deleted(node);
            }
            Some(ServerMessage::ChildrenChanged) => self.is_awaiting_children_change = false,
            None => {}
        }
    }

    fn run_until_idle(&mut self) {
        self.run_next_action();
        for _ in 0..MAX_MESSAGES_UNTIL_IDLE {
            if self.in_flight_messages.is_empty() {
                return;
            }
            self.deliver_message();
            self.run_next_action();
        }
        panic!("`order` still sends requests after {MAX_MESSAGES_UNTIL_IDLE} messages");
    }

    fn run_next_action(&mut self) {
        match self.order.select_next_action(self.permit_limit) {
            NextAction::Idle => {}
            NextAction::List if self.order.skip_listing_if_adjacent(self.permit_limit) => {
                self.run_next_action()
            }
            NextAction::List => _ = self.send_listing(),
            NextAction::WatchChildren => {
                if !self.is_awaiting_children_change && self.send_listing() {
                    self.has_children_watch = true;
                    self.is_awaiting_children_change = true;
                }
            }
            NextAction::Watch(mut entries) => {
                if self.watches_only_nearest {
                    entries.truncate(1);
                    entries
                        .iter()
                        .for_each(|nearest_entry| self.order.remove_entries_before(nearest_entry));
                }
                assert!(entries.len() <= MAX_WATCHED_PREDECESSORS.max(self.permit_limit + 1));
                for entry in &entries {
                    if !self.watched_names.contains(&entry.name)
                        && !self.server_nodes.contains_key(entry)
                    {
                        self.in_flight_messages
                            .push_back(ServerMessage::Deleted(entry.clone()));
                    }
                }
                self.watched_names = entries.into_iter().map(|entry| entry.name).collect();
            }
            NextAction::Grant(id) => {
                let (node, _) = self
                    .server_nodes
                    .iter()
                    .find(|(_, owner)| **owner == Some(id))
                    .unwrap();
                assert!(
                    self.is_grantable(node),
                    "{node:?} was granted although it has a predecessor in {:?}",
                    self.server_nodes
                );
                self.order.mark_granted(id);
                self.granted_ids.insert(id);
                self.run_next_action();
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        ..Default::default()
    })]

    #[test]
    fn order_grants_exactly_unblocked_contenders(
        initial_node_count in prop::sample::select(&[0, 0, 40][..]),
        watches_only_nearest in prop::bool::ANY,
        operations in prop::collection::vec((0..10u8, 0..12usize), 0..80),
    ) {
        let mut model = QueueModel { watches_only_nearest, ..QueueModel::default() };
        (0..initial_node_count).for_each(|_| model.create_node(Lock, Origin::Remote));
        for (operation, index) in operations {
            let nodes: Vec<_> = model.server_nodes.keys().cloned().collect();
            let kind = [Lock, Read, Write][index % 3];
            match (operation, nodes.first(), nodes.get(index)) {
                (0, ..) => model.create_node(kind, Origin::Local),
                (1 | 2, ..) => model.create_node(kind, Origin::Remote),
                (3, Some(node), _) | (4, _, Some(node)) => model.delete_node(node),
                (5, Some(node), _) => model.downgrade_node(node),
                _ => model.deliver_message(),
            }
            model.run_next_action();
        }
        model.drain_queue();
    }

    #[test]
    fn order_grants_exactly_permits_within_limit(
        permit_limit in prop::sample::select(&[1, 3, 10, 40][..]),
        majority_origin_flags in prop::collection::vec(prop::bool::weighted(0.9), 0..50),
        operations in prop::collection::vec((0..8u8, 0..50usize), 0..80),
    ) {
        let mut model = QueueModel { permit_limit, ..QueueModel::default() };
        for has_majority_origin in majority_origin_flags {
            // A high `permit_limit` tests many local holders, and a low `permit_limit` tests a long
            // queue of remote waiters.
            let is_local = has_majority_origin == (permit_limit > HOLDER_COUNT_THRESHOLD as usize);
            model.create_node(Lease, if is_local { Origin::Local } else { Origin::Remote });
            model.run_until_idle();
        }
        for (operation, index) in operations {
            let nodes: Vec<_> = model.server_nodes.keys().cloned().collect();
            match (operation, nodes.first(), nodes.get(index)) {
                (0, ..) => model.create_node(Lease, Origin::Local),
                (1, ..) => model.create_node(Lease, Origin::Remote),
                (2, Some(node), _) | (3, _, Some(node)) => model.delete_node(node),
                _ => model.deliver_message(),
            }
            model.run_next_action();
        }
        model.drain_queue();
    }
}

#[test]
fn reader_among_many_holders_lists_only_after_gap() {
    let mut model = QueueModel::default();
    for _ in 0..1000 {
        model.create_node(Read, Origin::Local);
        model.run_until_idle();
    }
    assert_eq!(model.granted_ids.len(), 1000);
    assert_eq!(model.order.listing_count, HOLDER_COUNT_THRESHOLD.into());

    model.create_node(Write, Origin::Remote);
    model.create_node(Read, Origin::Local);
    model.run_until_idle();
    assert_eq!(model.granted_ids.len(), 1000);
}

#[test]
fn contender_lists_once_per_grant_in_long_queue() {
    let mut model = QueueModel::default();
    (0..99).for_each(|_| model.create_node(Lock, Origin::Remote));
    model.create_node(Lock, Origin::Local);
    for _ in 0..1000 {
        model.run_until_idle();
        let (first_node, owner) = model
            .server_nodes
            .first_key_value()
            .map(|(node, owner)| (node.clone(), *owner))
            .unwrap();
        assert!(owner.is_none_or(|id| model.granted_ids.contains(&id)));
        model.delete_node(&first_node);
        model.create_node(Lock, owner.map_or(Origin::Remote, |_| Origin::Local));
    }
    assert_eq!(
        (model.granted_ids.len(), model.order.listing_count),
        (10, 11)
    );
}

#[test]
fn mutex_grant_needs_no_listing_after_release() {
    let queue: Vec<_> = (0..4)
        .map(|sequence| create_entry(Lock, sequence))
        .collect();
    let mut order = QueueOrder::default();
    order.start_listing();
    order.insert_local(7, queue[3].clone());
    order.apply_listing(queue.clone(), 0);
    assert_eq!(
        order.select_next_action(0),
        NextAction::Watch(vec![queue[2].clone(), queue[1].clone()])
    );
    order.handle_remote_deleted(queue[1].clone());
    order.start_listing();
    order.apply_listing(queue[2..].to_vec(), 0);
    order.handle_remote_deleted(queue[2].clone());
    assert_eq!(order.select_next_action(0), NextAction::Grant(7));
}

#[test]
fn first_node_ignores_stale_entries_after_parent_is_recreated() {
    let mut order = QueueOrder::default();
    order.insert_local(1, create_entry(Read, 1));
    order.start_listing();
    order.apply_listing(vec![create_entry(Read, 0), create_entry(Read, 1)], 0);
    order.remove_local(1);
    order.insert_local(2, create_entry(Write, 0));
    assert_eq!(order.select_next_action(0), NextAction::List);
}
