//! Values that are updated by compare-and-set, with an optional fallback to a lock.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use zk_curator::clock::sleep;
use zk_curator::retry::{BoundedExponentialBackoffRetry, RetryPolicy};
use zk_curator::{Curator, Error, ErrorKind, Result};

use super::batch::{AtomicValue, UpdateBatcher};
use super::value_node::{ValueNode, VersionedRead};
use crate::InterProcessMutex;
use crate::common::RecipeContext;
use crate::replicated::{NodeNumber, NodeValue};

/// Atomic bytes.
pub type DistributedAtomicValue = DistributedAtomic<Vec<u8>>;
/// An atomic `i32`.
pub type DistributedAtomicInteger = DistributedAtomic<i32>;
/// An atomic `i64`.
pub type DistributedAtomicLong = DistributedAtomic<i64>;

/// A value in a persistent node that many processes update without losing an update: a
/// [`DistributedAtomicLong`], a [`DistributedAtomicInteger`] or a [`DistributedAtomicValue`].
///
/// ```no_run
/// use zk_curator_recipes::{Curator, DistributedAtomicLong, Result};
///
/// # async fn run(client: Curator) -> Result<()> {
/// let invoices = DistributedAtomicLong::new(&client, "/counters/invoice")?;
/// println!("invoice number {}", invoices.increment().await?.post);
/// # Ok(())
/// # }
/// ```
///
/// A missing or empty node reads as zero, or as empty bytes. Updates compare the node's version. A
/// node that is deleted, recreated and updated to the same version between an update's read and its
/// write is therefore treated as unchanged.
///
/// A client's concurrent updates of one path share a write, even through different objects, so they
/// never conflict with each other. Each update still returns its own [`AtomicValue`]. Watchers
/// observe only the last value of such a batch.
///
/// # Errors
/// An update is applied at most once. The update fails with [`ErrorKind::BadVersion`] if it
/// conflicts with other clients until its retry policy is exhausted. The update fails with
/// [`ErrorKind::InvalidData`] if `T` is a number and the node's data is neither empty nor
/// `size_of::<T>()` bytes, or if the node exists only as the parent of other nodes.
///
/// Any write that is in flight when its server fails can end with [`ErrorKind::OutcomeUnknown`],
/// even with no other writer. All updates that share the write return that error. Retry the call if
/// applying it twice is harmless, as it is for ids that may have gaps.
///
/// Under continuous contention, a client with a longer round trip than the other clients can fail
/// the version check on every attempt.
///
/// # Cancel safety
/// A dropped update is still applied if it was already part of a batch's write.
#[derive(Clone)]
pub struct DistributedAtomic<T> {
    node: ValueNode,
    create_contention_policy: Arc<dyn Fn() -> Box<dyn RetryPolicy> + Send + Sync>,
    fallback_lock: Option<(InterProcessMutex, Duration)>,
    batcher: Arc<UpdateBatcher<T>>,
}

impl<T: NodeValue> DistributedAtomic<T> {
    /// Creates a handle to the value at `path`. The call does no I/O.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if `path` is invalid.
    pub fn new(client: &Curator, path: impl AsRef<str>) -> Result<Self> {
        // The default policy retries for 60 seconds, because a caller's only remedy for a conflict
        // is to retry. `retry_count` is capped at 5, where the retry delay's range has reached its
        // maximum, so `max_retries` (29) is never reached and only `elapsed` ends the retries.
        let create_default_policy = || -> Box<dyn RetryPolicy> {
            let mut backoff = BoundedExponentialBackoffRetry::new(
                Duration::from_millis(1),
                Duration::from_millis(50),
                29,
            );
            Box::new(move |retry_count: u32, elapsed, error: &Error| {
                backoff
                    .retry_after(retry_count.min(5), elapsed, error)
                    .filter(|_| elapsed < Duration::from_secs(60))
            })
        };
        let context = RecipeContext::new(client, path.as_ref())?;
        Ok(Self {
            batcher: client.get_path_local(&context.path)?,
            node: ValueNode(context),
            create_contention_policy: Arc::new(create_default_policy),
            fallback_lock: None,
        })
    }

    /// Sets the `policy` for retrying an update that conflicts with another writer. The default
    /// policy retries for a minute, with a random retry delay of up to 50 ms. Connection errors use
    /// the client's retry policy.
    #[must_use]
    pub fn with_retry_policy(self, policy: impl RetryPolicy + Clone) -> Self {
        let policy_template = Mutex::new(policy);
        Self {
            create_contention_policy: Arc::new(move || Box::new(policy_template.lock().clone())),
            ..self
        }
    }

    /// Adds a fallback for when the retry policy is exhausted: the update waits up to `timeout` for
    /// a mutex at `lock_path`, and then retries under that mutex for up to `timeout` more. Updates
    /// from processes that do not use the mutex remain safe.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if `lock_path` is invalid.
    #[doc(alias = "PromotedToLock")]
    pub fn promoted_to_lock(self, lock_path: impl AsRef<str>, timeout: Duration) -> Result<Self> {
        Ok(Self {
            fallback_lock: Some((
                InterProcessMutex::new(&self.node.0.client, lock_path)?,
                timeout,
            )),
            ..self
        })
    }

    /// Reads the value. The read creates no node.
    pub async fn get(&self) -> Result<T> {
        Ok(self.node.read_value().await?.value)
    }

    /// Replaces the value with the result of `update_value`, which is called again after each
    /// conflict. The argument of `update_value` may be the result of a concurrent update that has
    /// not been written yet.
    pub async fn update(&self, mut update_value: impl FnMut(&T) -> T) -> Result<AtomicValue<T>> {
        let started_at = Instant::now();
        let mut policy = None;
        let mut retry_count = 0;
        let conflict = loop {
            match self
                .batcher
                .attempt_update(&self.node, &mut update_value)
                .await
            {
                Err(conflict) if conflict.kind() == ErrorKind::BadVersion => {
                    let policy = policy.get_or_insert_with(&*self.create_contention_policy);
                    let Some(delay) =
                        policy.retry_after(retry_count, started_at.elapsed(), &conflict)
                    else {
                        break conflict;
                    };
                    retry_count = retry_count.saturating_add(1);
                    if !delay.is_zero() {
                        sleep(delay).await;
                    }
                }
                result => return result,
            }
        };
        let Some((mutex, timeout)) = &self.fallback_lock else {
            return Err(conflict);
        };
        // `with_lock` is not used: the version check already protects the write, and cancelling the
        // write on a lock loss would hide its outcome.
        let _guard = mutex.acquire_timeout(*timeout).await?;
        let locked_at = Instant::now();
        loop {
            match self
                .batcher
                .attempt_update(&self.node, &mut update_value)
                .await
            {
                Err(conflict)
                    if conflict.kind() == ErrorKind::BadVersion
                        && locked_at.elapsed() < *timeout => {}
                result => return result,
            }
        }
    }

    /// Sets the value to `value`, and returns the previous and the new value.
    pub async fn try_set(&self, value: T) -> Result<AtomicValue<T>> {
        self.update(|_| value.clone()).await
    }

    /// Sets the value to `value` if it equals `expected`, and returns whether `value` was written.
    pub async fn compare_and_set(&self, expected: T, value: T) -> Result<bool> {
        // Without the sync, a stale read from a lagging server could report a false mismatch.
        self.node.0.client.sync(self.path()).await?;
        let node = self.node.clone();
        let write = async move {
            loop {
                let VersionedRead {
                    value: current_value,
                    stat,
                } = node.read_value::<T>().await?;
                if current_value != expected {
                    return Ok(false);
                } else if node.try_write_value(stat, &value).await? {
                    return Ok(true);
                }
            }
        };
        self.batcher.run_write_between_batches(write).await
    }

    /// Creates the node with `value`, and returns false if the node exists.
    pub async fn initialize(&self, value: T) -> Result<bool> {
        let node = self.node.clone();
        let write = async move { node.try_write_value(None, &value).await };
        self.batcher.run_write_between_batches(write).await
    }

    /// Sets the value to `value` unconditionally.
    pub async fn force_set(&self, value: T) -> Result<()> {
        let node = self.node.clone();
        let write = async move {
            node.write_value_unconditionally(&value)
                .await
                .map(|()| true)
        };
        self.batcher
            .run_write_between_batches(write)
            .await
            .map(drop)
    }

    pub(super) fn path(&self) -> &str {
        &self.node.0.path
    }
}

impl<T: NodeNumber> DistributedAtomic<T> {
    /// Adds one.
    pub async fn increment(&self) -> Result<AtomicValue<T>> {
        self.add(1.into()).await
    }

    /// Subtracts one.
    pub async fn decrement(&self) -> Result<AtomicValue<T>> {
        self.subtract(1.into()).await
    }

    /// Adds `amount`.
    pub async fn add(&self, amount: T) -> Result<AtomicValue<T>> {
        self.update(|value| value.plus(amount)).await
    }

    /// Subtracts `amount`.
    pub async fn subtract(&self, amount: T) -> Result<AtomicValue<T>> {
        self.update(|value| value.minus(amount)).await
    }
}

impl<T> fmt::Debug for DistributedAtomic<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DistributedAtomic")
            .field(&self.node.0)
            .finish()
    }
}
