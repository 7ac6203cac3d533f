//! Counters and other values that are updated atomically, and are not watched.

mod atomic;
mod batch;
mod cached;
mod value_node;

pub use self::atomic::{
    DistributedAtomic, DistributedAtomicInteger, DistributedAtomicLong, DistributedAtomicValue,
};
pub use self::batch::AtomicValue;
pub use self::cached::CachedAtomic;
