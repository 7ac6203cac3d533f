//! Multi-step operations on nodes: owned nodes, their parents, and recursive deletes.

mod creating;
mod factory;
mod owned_node;
mod parents;
mod recent_parents;
mod release;
mod tree;

pub use self::creating::Creating;
pub(super) use self::factory::NodeFactory;
pub use self::owned_node::OwnedNode;
pub(crate) use self::parents::{ParentMode, create_root, create_with_parents, try_create_root};
pub(crate) use self::tree::delete_tree;
