//! Stores the cache changes that one subscriber has not read yet.

use std::collections::{BTreeMap, HashMap};
use std::task::Waker;

use super::{CacheEvent, ChildData};

/// The memory limit for transient nodes, which are nodes that were created and deleted before the
/// subscriber read their creation.
const MAX_TRANSIENT_BYTES: usize = 8 << 20;
/// An upper bound on the memory of one transient node in bytes, excluding its path and data.
const TRANSIENT_OVERHEAD_BYTES: usize = 256;

/// A cached node that was deleted or replaced.
#[derive(Clone)]
pub(super) struct RemovedNode {
    pub node: ChildData,
    /// Whether a query has returned `node`. If true, the subscriber is notified of the deletion
    /// even if the subscriber has not read the node's creation.
    pub was_returned: bool,
}

/// Contains one entry for each path whose state differs from the state last delivered to the
/// subscriber, and one entry for each transient node.
#[derive(Default)]
pub(super) struct Backlog {
    entries: BTreeMap<u64, Entry>,
    /// The index of each path's `Entry::Difference`.
    index_by_path: HashMap<Box<str>, u64>,
    next_index: u64,
    transient_bytes: usize,
    /// `Initialized` is delivered before any entry whose index is `initialized_index` or greater.
    initialized_index: Option<u64>,
    /// Whether a transient node was discarded. `Initialized` is then delivered again once the
    /// backlog is empty.
    has_overflowed: bool,
    waker: Option<Waker>,
}

enum Entry {
    Difference {
        last_delivered_node: Option<ChildData>,
        current_node: Option<ChildData>,
    },
    /// Yields `Deleted` for `last_delivered_node`, if present, and then `Created` and `Deleted` for
    /// `node`.
    Transient {
        last_delivered_node: Option<ChildData>,
        node: ChildData,
    },
}

/// The state of the cache's first load.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum LoadState {
    #[default]
    Loading,
    Loaded,
}

fn estimate_transient_size(node: &ChildData) -> usize {
    TRANSIENT_OVERHEAD_BYTES + node.path().len() + node.data().len()
}

impl Backlog {
    /// Records that `node` was created, or that `node` was changed if `previous_node` contains an
    /// earlier version of the same node.
    pub fn push_update(&mut self, previous_node: Option<&ChildData>, node: &ChildData) {
        let index = self.get_or_insert_index(node.path(), previous_node);
        if let Some(Entry::Difference { current_node, .. }) = self.entries.get_mut(&index) {
            *current_node = Some(node.clone());
        }
        self.wake_subscriber();
    }

    pub fn push_removal(&mut self, removed_node: &RemovedNode) {
        let node = &removed_node.node;
        let index = self.get_or_insert_index(node.path(), Some(node));
        let Some(Entry::Difference {
            last_delivered_node,
            ..
        }) = self.entries.remove(&index)
        else {
            return;
        };
        let is_transient = removed_node.was_returned
            && last_delivered_node
                .as_ref()
                .is_none_or(|last_delivered_node| !last_delivered_node.is_same_node(node));
        let has_capacity =
            self.transient_bytes + estimate_transient_size(node) <= MAX_TRANSIENT_BYTES;
        self.has_overflowed |= is_transient && !has_capacity;
        if is_transient && has_capacity {
            self.transient_bytes += estimate_transient_size(node);
            self.index_by_path.remove(node.path());
            self.entries.insert(
                index,
                Entry::Transient {
                    last_delivered_node,
                    node: node.clone(),
                },
            );
        } else if last_delivered_node.is_some() {
            self.entries.insert(
                index,
                Entry::Difference {
                    last_delivered_node,
                    current_node: None,
                },
            );
        } else {
            self.index_by_path.remove(node.path());
        }
        self.wake_subscriber();
    }

    fn get_or_insert_index(&mut self, path: &str, last_delivered_node: Option<&ChildData>) -> u64 {
        *self.index_by_path.entry(path.into()).or_insert_with(|| {
            self.next_index += 1;
            self.entries.insert(
                self.next_index,
                Entry::Difference {
                    last_delivered_node: last_delivered_node.cloned(),
                    current_node: None,
                },
            );
            self.next_index
        })
    }

    pub fn push_initialized_event(&mut self) {
        self.initialized_index = Some(self.next_index + 1);
        self.wake_subscriber();
    }

    pub fn set_waker(&mut self, waker: &Waker) {
        self.waker = Some(waker.clone());
    }

    pub fn wake_subscriber(&mut self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    /// Removes and returns the next event. An overflow is reported only once `load_state` is
    /// `Loaded`, because `Initialized` must not precede the end of the first load.
    pub fn pop(&mut self, load_state: LoadState) -> Option<CacheEvent> {
        let first_index = self.entries.first_key_value().map(|(index, _)| *index);
        if self
            .initialized_index
            .take_if(|initialized_index| {
                first_index.is_none_or(|index| index >= *initialized_index)
            })
            .is_some()
        {
            return Some(CacheEvent::Initialized);
        }
        let Some((index, entry)) = self.entries.pop_first() else {
            return (load_state == LoadState::Loaded && std::mem::take(&mut self.has_overflowed))
                .then_some(CacheEvent::Initialized);
        };
        let (event, remaining_entry) = match entry {
            Entry::Transient {
                last_delivered_node: Some(last_delivered_node),
                node,
            } => (
                CacheEvent::Deleted(last_delivered_node),
                Some(Entry::Transient {
                    last_delivered_node: None,
                    node,
                }),
            ),
            Entry::Transient {
                last_delivered_node: None,
                node,
            } => {
                self.transient_bytes -= estimate_transient_size(&node);
                (
                    CacheEvent::Created(node.clone()),
                    Some(Entry::Difference {
                        last_delivered_node: Some(node),
                        current_node: None,
                    }),
                )
            }
            Entry::Difference {
                last_delivered_node: Some(old_node),
                current_node: Some(new_node),
            } if !old_node.is_same_node(&new_node) => (
                CacheEvent::Deleted(old_node),
                Some(Entry::Difference {
                    last_delivered_node: None,
                    current_node: Some(new_node),
                }),
            ),
            Entry::Difference {
                last_delivered_node,
                current_node,
            } => {
                let path = current_node
                    .as_ref()
                    .or(last_delivered_node.as_ref())?
                    .path();
                // If the path was created again after a transient node, `index_by_path` refers to
                // the newer entry, and that mapping must not be removed.
                if self.index_by_path.get(path) == Some(&index) {
                    self.index_by_path.remove(path);
                }
                match (last_delivered_node, current_node) {
                    (Some(old_node), Some(new_node)) => (
                        CacheEvent::Changed {
                            old: old_node,
                            new: new_node,
                        },
                        None,
                    ),
                    (Some(old_node), None) => (CacheEvent::Deleted(old_node), None),
                    (None, new_node) => (CacheEvent::Created(new_node?), None),
                }
            }
        };
        self.entries
            .extend(remaining_entry.map(|entry| (index, entry)));
        Some(event)
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.entries.len().max(self.index_by_path.len())
    }
}
