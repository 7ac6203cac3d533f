//! Apache Curator's recipes for async Rust. The recipes interoperate with Java Curator on the same
//! paths.
//!
//! ```no_run
//! use zk_curator_recipes::{Curator, InterProcessMutex};
//!
//! # async fn run_example() -> zk_curator_recipes::Result<()> {
//! let client = Curator::builder("zk1:2181,zk2:2181/app").connect().await?;
//! let mutex = InterProcessMutex::new(&client, "/locks/orders")?;
//!
//! let guard = mutex.acquire().await?;
//! println!("acquired, with token {}", guard.fencing_token());
//! guard.release().await?;
//! # Ok(())
//! # }
//! ```
//!
//! # Choosing a recipe
//!
//! | Requirement | Recipe |
//! |---|---|
//! | one holder at a time | [`InterProcessMutex`] |
//! | one holder at a time, with re-entry | [`ReentrantMutex`] |
//! | many readers or one writer | [`InterProcessReadWriteLock`] |
//! | at most N holders | [`InterProcessSemaphore`] |
//! | to share a path with Java Curator's `InterProcessSemaphoreMutex` | [`InterProcessSemaphoreMutex`] |
//! | several locks, all-or-nothing | [`InterProcessMultiLock`] |
//! | code that works with any lock | [`InterProcessLock`] |
//! | one long-lived leader | [`LeaderLatch`] |
//! | leadership for the duration of a function | [`LeaderSelector`] |
//! | to observe the leader without being a candidate | [`LeaderObserver`] |
//! | to block all waiters until a signal | [`DistributedBarrier`] |
//! | to start and finish together | [`DistributedDoubleBarrier`] |
//! | a local copy of a node or a subtree | [`CuratorCache`] |
//! | change notifications without data | [`PersistentWatcher`] |
//! | a node that is recreated | [`PersistentNode`], or [`PersistentTtlNode`] to outlive sessions |
//! | group membership | [`GroupMember`] |
//! | one watched value | [`SharedCount`] or [`SharedValue`] |
//! | a counter | [`DistributedAtomicLong`], or [`CachedAtomic`] for many ids |
//!
//! Every lock returns a [`Guard`]. A distributed lock can be lost while it is held, and a paused
//! process cannot detect the loss in time. [`Held`] describes how to handle both cases.
//!
//! # Background recipes
//!
//! Latches, caches, persistent watchers, shared values, persistent nodes and groups run on the
//! client's own threads until they are dropped, even if the caller's runtime is blocked or shut
//! down. Recipes that only read also work on a read-only session.
//!
//! | Failure | Behaviour | [`Curator::background_errors`] |
//! |---|---|---|
//! | an outage, or an expired session | resumes when the client has reconnected | no error |
//! | a quota, or ephemeral paths that exceed `max_request_size` bytes in total | retries, with a retry delay of at most 1 s | one error, after 10 attempts |
//! | a request that closes each connection | retries, with a retry delay of at most 10 s | one error, after 5 attempts or more |
//! | a permanent cause, such as `NoAuth` or a panic in a callback | stops, and its methods return the error | one error |
//!
//! # Dependencies
//!
//! This crate re-exports the framework, `zk-curator`, and also `tokio` and `futures`, so an
//! application needs no other dependency.

mod barriers;
mod common;
mod counters;
mod election;
mod guard;
mod lock_queue;
mod locks;
mod replicated;

pub use barriers::{BarrierMember, DistributedBarrier, DistributedDoubleBarrier};
pub use counters::{
    AtomicValue, CachedAtomic, DistributedAtomic, DistributedAtomicInteger, DistributedAtomicLong,
    DistributedAtomicValue,
};
pub use election::{
    LeaderLatch, LeaderLatchListener, LeaderObserver, LeaderSelector, Leadership, Rejoin,
};
pub use guard::{Guard, GuardControl, Held, Owner};
pub use lock_queue::{FencingToken, Loss};
pub use locks::{
    InterProcessLock, InterProcessMultiLock, InterProcessMutex, InterProcessReadWriteLock,
    InterProcessSemaphore, InterProcessSemaphoreMutex, Participant, ReentrantLock, ReentrantMutex,
    request_revocation,
};
pub use replicated::{
    CacheEvent, ChildData, CuratorCache, CuratorCacheBuilder, GroupMember, NodeNumber, NodeValue,
    PersistentEvent, PersistentNode, PersistentNodeBuilder, PersistentTtlNode, PersistentWatcher,
    Shared, SharedCount, SharedValue, VersionedValue,
};
pub use zk_curator::*;
pub use {futures, tokio};

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/porting.md")]
mod guides {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/writing-a-recipe.md")]
mod writing_a_recipe {}
