//! Stores the cached nodes, and each subscriber's unread changes. This module performs no I/O.

#[cfg(test)]
mod tests;

use std::borrow::Borrow;
use std::cell::Cell;
use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, HashMap, btree_map};
use std::ops::Bound;
use std::task::{Context, Poll};

use zk_curator::path;

use super::backlog::{Backlog, LoadState, RemovedNode};
use super::{CacheEvent, ChildData};

/// Orders nodes by path, so that the map needs no second copy of the path as its key.
struct NodeByPath(ChildData);

impl Borrow<str> for NodeByPath {
    fn borrow(&self) -> &str {
        self.0.path()
    }
}

impl Ord for NodeByPath {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.path().cmp(other.0.path())
    }
}

impl PartialOrd for NodeByPath {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for NodeByPath {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for NodeByPath {}

#[derive(Default)]
pub(super) struct Store {
    /// Maps each node to whether a query has returned it.
    nodes: BTreeMap<NodeByPath, Cell<bool>>,
    /// The number of cached children of each parent that has at least one cached child.
    child_counts: BTreeMap<Box<str>, usize>,
    subscribers: HashMap<u64, Backlog>,
    last_subscriber_id: u64,
    load_state: LoadState,
    is_stopped: bool,
}

impl Store {
    pub fn get(&self, path: &str) -> Option<&ChildData> {
        self.nodes.get_key_value(path).map(|(node, _)| &node.0)
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Clones `node` for a query's caller, which may act on `node` and so must be notified of the
    /// node's deletion.
    fn mark_node_returned((node, was_returned): (&NodeByPath, &Cell<bool>)) -> ChildData {
        was_returned.set(true);
        node.0.clone()
    }

    pub fn query_node(&self, path: &str) -> Option<ChildData> {
        self.nodes.get_key_value(path).map(Self::mark_node_returned)
    }

    pub fn query_children(&self, parent: &str) -> Vec<ChildData> {
        let mut children = Vec::with_capacity(self.child_count(parent));
        let (_, end_path) = compute_subtree_bounds(parent);
        let mut descendants = self.get_descendant_range(parent);
        while let Some((node, was_returned)) = descendants.next() {
            if path::split(node.0.path()).0 == parent {
                children.push(Self::mark_node_returned((node, was_returned)));
            } else {
                // Skip the remaining nodes of the subtree at `child_path`, which can be of any
                // size.
                let child_path = path::join(parent, get_child_name(parent, &node.0));
                let (_, start_path) = compute_subtree_bounds(&child_path);
                descendants = self
                    .nodes
                    .range::<str, _>((Bound::Included(&*start_path), Bound::Excluded(&*end_path)));
            }
        }
        children
    }

    pub fn query_all_nodes(&self) -> Vec<ChildData> {
        self.nodes.iter().map(Self::mark_node_returned).collect()
    }

    fn nodes(&self) -> impl Iterator<Item = &ChildData> {
        self.nodes.keys().map(|node| &node.0)
    }

    /// Returns the first node after `cursor`, wrapping around to the first node of the store.
    pub fn find_next_node(&self, cursor: &str) -> Option<&ChildData> {
        let mut later_nodes = self
            .nodes
            .range::<str, _>((Bound::Excluded(cursor), Bound::Unbounded));
        later_nodes
            .next()
            .or(self.nodes.first_key_value())
            .map(|(node, _)| &node.0)
    }

    /// Returns the first parent of a cached node after `cursor`, wrapping around like
    /// `find_next_node`. Only `root` and its descendants are considered.
    pub fn find_next_parent(&self, cursor: &str, root: &str) -> Option<String> {
        let find_first_parent_from = |start_bound| {
            self.child_counts
                .range::<str, _>((start_bound, Bound::Unbounded))
                .next()
        };
        let later_entry = if cursor < root {
            None
        } else {
            find_first_parent_from(Bound::Excluded(cursor))
        };
        later_entry
            .or_else(|| find_first_parent_from(Bound::Included(root)))
            .map(|(parent, _)| parent.to_string())
    }

    pub fn child_count(&self, parent: &str) -> usize {
        self.child_counts.get(parent).copied().unwrap_or(0)
    }

    fn get_descendant_range(&self, path: &str) -> btree_map::Range<'_, NodeByPath, Cell<bool>> {
        let (start_path, end_path) = compute_subtree_bounds(path);
        self.nodes
            .range::<str, _>((Bound::Excluded(&*start_path), Bound::Excluded(&*end_path)))
    }

    /// Iterates over the cached descendants of `path`, parents first.
    fn iterate_descendants(
        &self,
        path: &str,
    ) -> impl DoubleEndedIterator<Item = &ChildData> + use<'_> {
        self.get_descendant_range(path).map(|(node, _)| &node.0)
    }

    /// Returns the names of the children of `path` that are cached or have a cached descendant.
    pub fn list_child_names(&self, path: &str) -> Vec<String> {
        let names: BTreeSet<_> = self
            .iterate_descendants(path)
            .map(|node| get_child_name(path, node))
            .collect();
        names.into_iter().map(String::from).collect()
    }

    pub fn insert_node(&mut self, node: ChildData) {
        // The synchronizer is cancelled asynchronously, so the synchronizer can still call
        // `insert_node` after `stop_caching`.
        if self.is_stopped {
            return;
        }
        if self
            .get(node.path())
            .is_some_and(|cached_node| !cached_node.is_same_node(&node))
        {
            self.remove_node(node.path());
        }
        // The key contains the node's data, and `BTreeMap::insert` would keep the previous key.
        let (previous_node, was_returned) = self.nodes.remove_entry(node.path()).unzip();
        let previous_node = previous_node.map(|previous_node| previous_node.0);
        if previous_node
            .as_ref()
            .is_none_or(|previous_node| !previous_node.is_same_version(&node))
        {
            self.subscribers
                .values_mut()
                .for_each(|backlog| backlog.push_update(previous_node.as_ref(), &node));
        }
        if previous_node.is_none() {
            self.update_child_count(node.path(), 1);
        }
        self.nodes
            .insert(NodeByPath(node), was_returned.unwrap_or_default());
    }

    pub fn remove_node(&mut self, path: &str) {
        if let Some((NodeByPath(node), was_returned)) = self.nodes.remove_entry(path) {
            let removed_node = RemovedNode {
                node,
                was_returned: was_returned.get(),
            };
            self.subscribers
                .values_mut()
                .for_each(|backlog| backlog.push_removal(&removed_node));
            self.update_child_count(path, -1);
        }
    }

    fn update_child_count(&mut self, child_path: &str, count_delta: isize) {
        let (parent, name) = path::split(child_path);
        match self.child_counts.get_mut(parent) {
            // The root has no parent.
            _ if name.is_empty() => {}
            Some(1) if count_delta < 0 => _ = self.child_counts.remove(parent),
            Some(child_count) => *child_count = child_count.saturating_add_signed(count_delta),
            None => _ = self.child_counts.insert(parent.into(), 1),
        }
    }

    /// Removes the descendants of `path`, children first, except the subtrees of the children whose
    /// names satisfy `is_retained`.
    pub fn prune_descendants(&mut self, path: &str, is_retained: impl Fn(&str) -> bool) {
        let is_stale = |node: &&ChildData| !is_retained(get_child_name(path, node));
        for node in self
            .iterate_descendants(path)
            .rev()
            .filter(is_stale)
            .cloned()
            .collect::<Vec<_>>()
        {
            self.remove_node(node.path());
        }
    }

    pub fn mark_load_complete(&mut self) {
        if !self.is_stopped
            && std::mem::replace(&mut self.load_state, LoadState::Loaded) == LoadState::Loading
        {
            self.subscribers
                .values_mut()
                .for_each(Backlog::push_initialized_event);
        }
    }

    pub fn is_loaded(&self) -> bool {
        self.load_state == LoadState::Loaded
    }

    /// Discards the cached nodes, which would become stale. The nodes still exist on the server, so
    /// the subscribers receive no `Deleted` events.
    pub fn stop_caching(&mut self) {
        self.is_stopped = true;
        self.nodes.clear();
        self.child_counts.clear();
        self.subscribers
            .values_mut()
            .for_each(Backlog::wake_subscriber);
    }

    pub fn add_subscriber(&mut self) -> u64 {
        let mut backlog = Backlog::default();
        self.nodes()
            .for_each(|node| backlog.push_update(None, node));
        if self.is_loaded() && !self.is_stopped {
            backlog.push_initialized_event();
        }
        self.last_subscriber_id += 1;
        self.subscribers.insert(self.last_subscriber_id, backlog);
        self.last_subscriber_id
    }

    pub fn remove_subscriber(&mut self, subscriber_id: u64) {
        self.subscribers.remove(&subscriber_id);
    }

    pub fn poll_event(&mut self, subscriber_id: u64, cx: &Context<'_>) -> Poll<Option<CacheEvent>> {
        let Some(backlog) = self.subscribers.get_mut(&subscriber_id) else {
            return Poll::Ready(None);
        };
        let event = backlog.pop(self.load_state);
        if event.is_none() && !self.is_stopped {
            backlog.set_waker(cx.waker());
            return Poll::Pending;
        }
        Poll::Ready(event)
    }
}

/// Returns the exclusive bounds of the paths under `path`. '0' follows '/', so the bounds enclose
/// exactly the paths that start with `path` and a slash.
fn compute_subtree_bounds(path: &str) -> (String, String) {
    ['/', '0']
        .map(|suffix| format!("{}{suffix}", path.trim_end_matches('/')))
        .into()
}

/// Returns the name of the child of `ancestor` whose subtree contains `node`.
fn get_child_name<'a>(ancestor: &str, node: &'a ChildData) -> &'a str {
    let relative_path = &node.path()[ancestor.trim_end_matches('/').len() + 1..];
    relative_path
        .split_once('/')
        .map_or(relative_path, |(child_name, _)| child_name)
}
