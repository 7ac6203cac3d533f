//! Barriers, which block processes until a node is deleted or until `member_count` members
//! have entered.

mod double;
mod single;

pub use self::double::{BarrierMember, DistributedDoubleBarrier};
pub use self::single::DistributedBarrier;
