//! Recipes that synchronize a local copy with the server's nodes, in the background.

mod cache;
pub(crate) mod codec;
mod nodes;
mod shared;

pub use self::cache::{
    CacheEvent, ChildData, CuratorCache, CuratorCacheBuilder, PersistentEvent, PersistentWatcher,
};
pub use self::codec::{NodeNumber, NodeValue};
pub use self::nodes::{GroupMember, PersistentNode, PersistentNodeBuilder, PersistentTtlNode};
pub use self::shared::{Shared, SharedCount, SharedValue, VersionedValue};
