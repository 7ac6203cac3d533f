//! The node and event types that a cache returns.

use std::fmt;
use std::sync::Arc;

use zk_curator::Stat;

/// A cached node: its path, data and stat. Cloning only increments a reference count.
#[derive(Clone, PartialEq, Eq)]
pub struct ChildData(Arc<Node>);

#[derive(PartialEq, Eq)]
struct Node {
    path: Box<str>,
    data: Box<[u8]>,
    stat: Stat,
}

impl ChildData {
    pub(super) fn new(path: &str, data: Vec<u8>, stat: Stat) -> Self {
        // `path` and `data` are copied, because shrinking the response's buffers in place would
        // fragment the heap between the nodes.
        Self(Arc::new(Node {
            path: path.into(),
            data: data.as_slice().into(),
            stat,
        }))
    }

    /// The node's path.
    pub fn path(&self) -> &str {
        &self.0.path
    }

    /// The node's data.
    pub fn data(&self) -> &[u8] {
        &self.0.data
    }

    /// The node's stat as of the last read of its data. A change to the node's children does not
    /// refresh the stat.
    pub fn stat(&self) -> &Stat {
        &self.0.stat
    }

    /// Whether `self` and `other_node` are versions of the same node. Compares `ctime` as well as
    /// `czxid`, because zxids repeat after the servers' data is erased or restored.
    pub(super) fn is_same_node(&self, other_node: &Self) -> bool {
        (self.stat().czxid, self.stat().ctime) == (other_node.stat().czxid, other_node.stat().ctime)
    }

    pub(super) fn is_same_version(&self, other_node: &Self) -> bool {
        self.is_same_node(other_node)
            && self.stat().mzxid == other_node.stat().mzxid
            && self.data() == other_node.data()
    }
}

impl fmt::Debug for ChildData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:?} ({} bytes, version {})",
            self.path(),
            self.data().len(),
            self.stat().version
        )
    }
}

/// A change in a cache.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(
    alias = "CuratorCacheListener",
    alias = "PathChildrenCacheEvent",
    alias = "TreeCacheEvent"
)]
pub enum CacheEvent {
    /// A node is delivered to this subscriber for the first time.
    Created(ChildData),
    /// A node's data was written.
    Changed {
        /// The node as it was last delivered to this subscriber.
        old: ChildData,
        /// The node's current state.
        new: ChildData,
    },
    /// A node was deleted. A node that was deleted and recreated yields this event and then
    /// `Created`.
    Deleted(ChildData),
    /// The subscriber has received all nodes of the first load.
    ///
    /// This event is repeated only for a subscriber whose backlog has overflowed; see
    /// [`CuratorCache::events`](super::CuratorCache::events).
    Initialized,
}
