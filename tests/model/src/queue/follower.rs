//! Models the follower that serves one session: its lagging copy of the queue, and its watches.
//!
//! The follower can lag by any number of transactions. A response is delivered immediately, because
//! a client cannot distinguish a delayed response from a follower that processes the request later.

use std::collections::VecDeque;

use super::Node;

/// A transaction that the leader has committed.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Transaction {
    Create(Node),
    Delete(Node),
}

impl Transaction {
    /// Applies the transaction to `nodes`, and preserves the sort order.
    pub fn apply_to(self, nodes: &mut Vec<Node>) {
        match self {
            Self::Create(node) => nodes.insert(
                nodes.partition_point(|existing_node| *existing_node < node),
                node,
            ),
            Self::Delete(node) => nodes.retain(|existing_node| *existing_node != node),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Request {
    /// A write, which completes when the follower applies the transaction.
    Write(Transaction),
    /// The search for a node whose create response was lost.
    FindNode(Node),
    List,
    ListAndWatch,
    Watch(Node),
}

/// A response or a watch event.
#[derive(Debug)]
pub enum Message {
    Created(Node),
    Listing(Vec<Node>),
    Deleted(Node),
    ChildrenChanged,
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Follower {
    nodes: Vec<Node>,
    /// The committed transactions that `nodes` does not reflect yet.
    pub transactions: VecDeque<Transaction>,
    /// The session's requests, which complete in order.
    pub requests: VecDeque<Request>,
    watched_nodes: Vec<Node>,
    has_children_watch: bool,
}

impl Follower {
    /// Applies the next transaction and returns the resulting messages. Returns `None` if there is
    /// no transaction, or if the transaction must wait for an earlier request of the session.
    pub fn apply_transaction(&mut self) -> Option<Vec<Message>> {
        let transaction = self.transactions.pop_front()?;
        let request = Request::Write(transaction);
        let is_own_write = self.requests.contains(&request);
        if is_own_write && self.requests.pop_front() != Some(request) {
            return None;
        }
        transaction.apply_to(&mut self.nodes);
        let mut messages = Vec::new();
        if std::mem::take(&mut self.has_children_watch) {
            messages.push(Message::ChildrenChanged);
        }
        match transaction {
            Transaction::Create(node) if is_own_write => messages.push(Message::Created(node)),
            Transaction::Delete(node) if self.watched_nodes.contains(&node) => {
                transaction.apply_to(&mut self.watched_nodes);
                messages.push(Message::Deleted(node));
            }
            _ => {}
        }
        Some(messages)
    }

    /// Executes the next request and returns the resulting messages, or returns `None` unless the
    /// next request is a read.
    pub fn execute_read(&mut self) -> Option<Vec<Message>> {
        let message = match self.requests.pop_front()? {
            Request::Write(_) => return None,
            Request::FindNode(node) => Message::Created(node),
            Request::List => Message::Listing(self.nodes.clone()),
            Request::ListAndWatch => {
                self.has_children_watch = true;
                Message::Listing(self.nodes.clone())
            }
            Request::Watch(node) if self.nodes.contains(&node) => {
                Transaction::Create(node).apply_to(&mut self.watched_nodes);
                return Some(Vec::new());
            }
            Request::Watch(node) => Message::Deleted(node),
        };
        Some(vec![message])
    }

    /// Removes the watches and the watch requests on the nodes that are not in `needed_nodes`, and
    /// requests a watch on each of `needed_nodes` that has no watch.
    pub fn update_watches(&mut self, needed_nodes: &[Node]) {
        self.watched_nodes
            .retain(|node| needed_nodes.contains(node));
        self.requests.retain(|request| match request {
            Request::Watch(node) => needed_nodes.contains(node),
            _ => true,
        });
        for &node in needed_nodes {
            let request = Request::Watch(node);
            if !self.watched_nodes.contains(&node) && !self.requests.contains(&request) {
                self.requests.push_back(request);
            }
        }
    }

    pub fn is_watching_children(&self) -> bool {
        self.has_children_watch || self.requests.contains(&Request::ListAndWatch)
    }

    /// Connects the session to another follower. The watches, the pending events and the responses
    /// to writes are lost, and reads are sent again. The client's first write on the new connection
    /// causes the follower to apply every committed transaction.
    pub fn reconnect(&mut self) {
        for transaction in self.transactions.drain(..) {
            transaction.apply_to(&mut self.nodes);
        }
        self.watched_nodes.clear();
        self.has_children_watch = false;
        let mut find_requests = Vec::new();
        self.requests.retain(|request| {
            if let Request::Write(Transaction::Create(node)) = request {
                find_requests.push(Request::FindNode(*node));
            }
            !matches!(request, Request::Write(_))
        });
        self.requests.extend(find_requests);
    }
}
