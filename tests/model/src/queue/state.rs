//! The state and the transitions of the queue model. `QueueOrder` selects every client action.

use std::sync::Arc;

use zk_curator::{LockKind, LockName};

use super::follower::{Follower, Message, Request, Transaction};
use super::{Action, Fault, Mutation, Node, QueueModel, WatchMode};
use crate::contender::ContenderId;
use crate::order::{Entry, NextAction, QueueOrder};

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct State {
    /// The leader's nodes, sorted.
    nodes: Vec<Node>,
    next_sequence: u8,
    /// The clients, with `None` for an expired session.
    clients: Vec<Option<Client>>,
    /// The phase of each contender. A contender's index is its `ContenderId`.
    pub phases: Vec<Phase>,
    pub fault_count: u8,
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
struct Client {
    follower: Follower,
    /// States share `order` until a transition modifies the `QueueOrder`.
    order: Arc<QueueOrder>,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Phase {
    Idle,
    Creating,
    Waiting(Node),
    Holding(Node),
    /// The contender holds a read lock, and still owns the write node in the variant's field.
    Downgrading(Node),
    Finished,
}

impl Node {
    /// The entry's name encodes all fields of `Node`, so that `from_entry` can restore the node.
    fn to_entry(self) -> Entry {
        let marker = self.kind.marker();
        let name = format!("{}{marker}{:010}", self.contender_index, self.sequence);
        Entry::new(LockName::parse(name).unwrap(), 0)
    }

    fn from_entry(entry: &Entry) -> Self {
        Self {
            sequence: entry.rank as u8,
            kind: entry.kind(),
            contender_index: entry.name.as_str()[..1].parse().unwrap(),
        }
    }

    fn with_read_kind(self) -> Self {
        Self {
            kind: LockKind::Read,
            ..self
        }
    }
}

impl Client {
    fn order_mut(&mut self) -> &mut QueueOrder {
        Arc::make_mut(&mut self.order)
    }

    /// Sends the listing `request`, unless a listing is in flight.
    fn send_listing(&mut self, request: Request) {
        if self.order_mut().start_listing() {
            self.follower.requests.push_back(request);
        }
    }
}

impl State {
    pub fn new(model: &QueueModel) -> Self {
        Self {
            nodes: Vec::new(),
            next_sequence: 0,
            clients: vec![Some(Client::default()); model.count_clients()],
            phases: vec![Phase::Idle; model.contenders.len()],
            fault_count: 0,
        }
    }

    pub fn list_live_clients(&self) -> Vec<usize> {
        (0..self.clients.len())
            .filter(|&index| self.clients[index].is_some())
            .collect()
    }

    pub fn list_holder_kinds(&self) -> Vec<LockKind> {
        let get_held_kind = |phase: &Phase| match phase {
            Phase::Holding(node) => Some(node.kind),
            Phase::Downgrading(_) => Some(LockKind::Read),
            _ => None,
        };
        self.phases.iter().filter_map(get_held_kind).collect()
    }

    pub fn has_waiter(&self) -> bool {
        self.phases
            .iter()
            .any(|phase| matches!(phase, Phase::Waiting(_)))
    }

    /// Whether every contender has enqueued, and the contender that enqueued last is a holder.
    pub fn is_last_contender_holding(&self) -> bool {
        let last_sequence = self.phases.len() as u8 - 1;
        self.phases
            .iter()
            .any(|phase| matches!(phase, Phase::Holding(node) if node.sequence == last_sequence))
    }

    /// Whether no transaction or request is pending.
    pub fn is_quiescent(&self) -> bool {
        self.clients
            .iter()
            .flatten()
            .all(|Client { follower, .. }| {
                follower.transactions.is_empty() && follower.requests.is_empty()
            })
    }

    pub fn has_lost_create_response(&self) -> bool {
        let clients = self.clients.iter().flatten();
        clients
            .flat_map(|client| &client.follower.requests)
            .any(|request| matches!(request, Request::FindNode(_)))
    }

    /// Returns `None` if `action` is not possible in this state.
    pub fn apply_action(&mut self, model: &QueueModel, action: Action) -> Option<()> {
        match action {
            Action::Enqueue { contender_index } => self.enqueue_contender(model, contender_index),
            Action::Release { contender_index } => self.release_contender(model, contender_index),
            Action::Downgrade { contender_index } => {
                let Phase::Holding(node) = self.phases[contender_index] else {
                    return None;
                };
                self.phases[contender_index] = Phase::Downgrading(node);
                let client_index = model.contenders[contender_index].client_index;
                self.send_write(client_index, Transaction::Create(node.with_read_kind()));
            }
            Action::ApplyTransaction { client_index } => {
                let messages = self.client_mut(client_index).follower.apply_transaction()?;
                self.handle_messages(model, client_index, messages);
            }
            Action::ExecuteRead { client_index } => {
                let messages = self.client_mut(client_index).follower.execute_read()?;
                self.handle_messages(model, client_index, messages);
            }
            Action::Inject(fault) => self.inject_fault(model, fault),
        }
        Some(())
    }

    fn client_mut(&mut self, client_index: usize) -> &mut Client {
        self.clients[client_index].as_mut().unwrap()
    }

    fn commit_transaction(&mut self, transaction: Transaction) {
        transaction.apply_to(&mut self.nodes);
        for client in self.clients.iter_mut().flatten() {
            client.follower.transactions.push_back(transaction);
        }
    }

    fn send_write(&mut self, client_index: usize, transaction: Transaction) {
        let follower = &mut self.client_mut(client_index).follower;
        follower.requests.push_back(Request::Write(transaction));
        self.commit_transaction(transaction);
    }

    fn enqueue_contender(&mut self, model: &QueueModel, contender_index: usize) {
        let contender = model.contenders[contender_index];
        let node = Node {
            sequence: self.next_sequence,
            kind: contender.kind,
            contender_index,
        };
        self.next_sequence += 1;
        self.phases[contender_index] = Phase::Creating;
        self.send_write(contender.client_index, Transaction::Create(node));
        // `Queue` sends a listing directly after a create, unless the node is probably the first
        // node of the queue.
        if node.sequence > 0 {
            self.client_mut(contender.client_index)
                .send_listing(Request::List);
        }
    }

    fn release_contender(&mut self, model: &QueueModel, contender_index: usize) {
        let client_index = model.contenders[contender_index].client_index;
        let phase = std::mem::replace(&mut self.phases[contender_index], Phase::Finished);
        if let Phase::Waiting(node) | Phase::Holding(node) = phase {
            self.send_write(client_index, Transaction::Delete(node));
            let order = self.client_mut(client_index).order_mut();
            order.remove_local(contender_index as ContenderId);
            self.run_next_actions(model, client_index);
        }
    }

    fn inject_fault(&mut self, model: &QueueModel, fault: Fault) {
        self.fault_count += 1;
        match fault {
            Fault::Reconnect { client_index } => self.reconnect_client(model, client_index),
            Fault::ChangeLeader => {
                for client_index in self.list_live_clients() {
                    self.reconnect_client(model, client_index);
                }
            }
            Fault::ExpireSession { client_index } => {
                let is_owned_by_client =
                    |index: usize| model.contenders[index].client_index == client_index;
                self.clients[client_index] = None;
                for contender_index in
                    (0..self.phases.len()).filter(|&index| is_owned_by_client(index))
                {
                    self.phases[contender_index] = Phase::Finished;
                }
                for node in self.nodes.clone() {
                    if is_owned_by_client(node.contender_index) {
                        self.commit_transaction(Transaction::Delete(node));
                    }
                }
            }
        }
    }

    fn reconnect_client(&mut self, model: &QueueModel, client_index: usize) {
        self.client_mut(client_index).follower.reconnect();
        if model.mutation != Some(Mutation::DropWatchesAtReconnect) {
            self.run_next_actions(model, client_index);
        }
    }

    fn handle_messages(&mut self, model: &QueueModel, client_index: usize, messages: Vec<Message>) {
        for message in messages {
            match message {
                Message::Created(node) => self.handle_created_node(client_index, node),
                Message::Listing(nodes) => self.handle_listing(model, client_index, nodes),
                Message::Deleted(node) => {
                    let order = self.client_mut(client_index).order_mut();
                    match model.mutation {
                        Some(Mutation::SkipListingAfterWriter) => {
                            order.remove_deleted(node.to_entry())
                        }
                        _ => order.handle_remote_deleted(node.to_entry()),
                    }
                }
                Message::ChildrenChanged => {}
            }
            self.run_next_actions(model, client_index);
        }
    }

    fn handle_created_node(&mut self, client_index: usize, node: Node) {
        let contender_id = node.contender_index as ContenderId;
        if let Phase::Downgrading(write_node) = self.phases[node.contender_index] {
            self.phases[node.contender_index] = Phase::Holding(node);
            self.send_write(client_index, Transaction::Delete(write_node));
            let order = self.client_mut(client_index).order_mut();
            order.downgrade_local(contender_id, node.to_entry().name);
        } else {
            self.phases[node.contender_index] = Phase::Waiting(node);
            let order = self.client_mut(client_index).order_mut();
            order.insert_local(contender_id, node.to_entry());
        }
    }

    fn handle_listing(&mut self, model: &QueueModel, client_index: usize, nodes: Vec<Node>) {
        let entries = nodes.into_iter().map(|node| {
            let is_remote = model.contenders[node.contender_index].client_index != client_index;
            match model.mutation {
                Some(Mutation::TreatWriterAsReader) if is_remote => node.with_read_kind(),
                _ => node,
            }
            .to_entry()
        });
        let order = self.client_mut(client_index).order_mut();
        let listing_result = order.apply_listing(entries.collect(), 0);
        assert!(
            listing_result.deleted_ids.is_empty(),
            "apply_listing reported the existing nodes of contenders {:?} as deleted",
            listing_result.deleted_ids
        );
    }

    /// Executes the actions that `QueueOrder` selects for the client at `client_index`, as
    /// `Queue::run_next_actions` does.
    fn run_next_actions(&mut self, model: &QueueModel, client_index: usize) {
        let has_extra_permit = model.mutation == Some(Mutation::GrantExtraPermit);
        let permit_limit = model.permit_limit + usize::from(has_extra_permit);
        let client = self.client_mut(client_index);
        match client.order.select_next_action(permit_limit) {
            NextAction::Idle => client.follower.update_watches(&[]),
            NextAction::List => client.send_listing(Request::List),
            NextAction::WatchChildren => {
                client.follower.update_watches(&[]);
                if !client.follower.is_watching_children() {
                    client.send_listing(Request::ListAndWatch);
                }
            }
            NextAction::Watch(mut entries) => {
                if model.watch_mode == WatchMode::Minimal && !entries.is_empty() {
                    entries.truncate(1);
                    client.order_mut().remove_entries_before(&entries[0]);
                }
                let nodes: Vec<_> = entries.iter().map(Node::from_entry).collect();
                client.follower.update_watches(&nodes);
            }
            NextAction::Grant(contender_id) => {
                client.order_mut().mark_granted(contender_id);
                let phase = &mut self.phases[contender_id as usize];
                let Phase::Waiting(node) = *phase else {
                    panic!(
                        "contender {contender_id} was granted in phase {phase:?}, expected Waiting"
                    );
                };
                *phase = Phase::Holding(node);
                self.run_next_actions(model, client_index);
            }
        }
    }
}
