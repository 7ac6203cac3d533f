//! Nodes that are recreated automatically, and group membership based on those nodes.

mod group;
mod persistent;
mod reconciler;
mod ttl;

pub use self::group::GroupMember;
pub use self::persistent::{PersistentNode, PersistentNodeBuilder};
pub use self::ttl::PersistentTtlNode;
