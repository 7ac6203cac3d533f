//! Combines one client's concurrent updates of a value into one versioned write.
//!
//! A batch waits for the previous batch, reads the value, lets each of its callers update that
//! value sequentially, and writes the result. A client's updates therefore never conflict with each
//! other. Every step is a shared future that any caller advances, so a caller that is not polled
//! cannot block the other callers.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture, Shared, WeakShared, join_all};
use parking_lot::Mutex;
use tokio::sync::Notify;
use zk_curator::clock::timeout;
use zk_curator::{ErrorKind, Result, Stat};

use super::value_node::{ValueNode, VersionedRead};
use crate::common::push_and_prune;
use crate::replicated::NodeValue;

/// How long a batch waits for its callers to apply their updates. A later update joins the next
/// batch.
const COLLECT_TIMEOUT: Duration = Duration::from_millis(100);
/// The maximum age of a cached write. The constant must not exceed the age that a read's result can
/// have when the following write reaches the server.
const MAX_CACHED_VALUE_AGE: Duration = Duration::from_millis(5);
const MAX_SKIPPED_READS: u8 = 2;
/// A write below this version is not cached: a recreated node restarts at version 0, and must not
/// be mistaken for the node that was written.
const MIN_CACHED_VERSION: i32 = 32;

type SharedStep<T> = Shared<BoxFuture<'static, Result<T>>>;

/// The value before and after an update.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicValue<T> {
    /// The value before the update.
    pub pre: T,
    /// The value after the update.
    pub post: T,
}

/// One client's pending writes to one path.
#[derive(Default)]
pub(super) struct UpdateBatcher<T>(Mutex<BatcherState<T>>);

#[derive(Default)]
struct BatcherState<T> {
    /// A new update joins this batch, unless the batch is sealed.
    newest_batch: Weak<Batch<T>>,
    /// The newest batch whose read has started.
    running_batch: Weak<Batch<T>>,
    /// The writes that the next batch's read must follow.
    unbatched_writes: Vec<WeakShared<BoxFuture<'static, Result<bool>>>>,
    cached_write: Option<CachedWrite<T>>,
}

/// The last write. A batch that follows within `MAX_CACHED_VALUE_AGE` starts from `value`, and
/// skips the read.
struct CachedWrite<T> {
    value: T,
    stat: Stat,
    written_at: Instant,
    /// The number of consecutive batches that have skipped the read. `MAX_SKIPPED_READS` limits
    /// this count, because other writers can succeed only while a batch reads.
    skipped_read_count: u8,
}

struct Batch<T> {
    pending_value: Arc<PendingValue<T>>,
    read: SharedStep<ValueSource>,
    write: SharedStep<()>,
}

/// The source of a batch's initial value.
#[derive(Clone, Copy)]
struct ValueSource {
    stat: Option<Stat>,
    /// The count is zero if the value was read from the server.
    skipped_read_count: u8,
}

#[derive(Default)]
struct PendingValue<T> {
    state: Mutex<PendingValueState<T>>,
    last_caller_notifier: Notify,
}

#[derive(Default)]
struct PendingValueState<T> {
    value: T,
    is_modified: bool,
    /// The number of callers that have joined, and have neither applied their update nor been
    /// cancelled.
    awaited_caller_count: usize,
    /// Whether the batch has stopped accepting updates.
    is_sealed: bool,
}

/// Counts one caller in `awaited_caller_count` until this guard is dropped.
struct AwaitedCaller<T>(Arc<PendingValue<T>>);

impl<T> Drop for AwaitedCaller<T> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.awaited_caller_count -= 1;
        if state.awaited_caller_count == 0 {
            self.0.last_caller_notifier.notify_waiters();
        }
    }
}

impl<T: NodeValue> PendingValue<T> {
    fn try_register_caller(self: &Arc<Self>) -> Option<AwaitedCaller<T>> {
        let mut state = self.state.lock();
        state.awaited_caller_count += usize::from(!state.is_sealed);
        (!state.is_sealed).then(|| AwaitedCaller(self.clone()))
    }

    /// Applies one caller's `update_value`, or returns `None` if the batch is sealed.
    fn apply_update(
        &self,
        node: &ValueNode,
        update_value: &mut impl FnMut(&T) -> T,
    ) -> Option<Result<AtomicValue<T>>> {
        let mut state = self.state.lock();
        (!state.is_sealed).then(|| {
            let new_value = update_value(&state.value);
            // An oversize value would fail the other callers too.
            node.check_value_size(&new_value)?;
            state.is_modified = true;
            let old_value = std::mem::replace(&mut state.value, new_value.clone());
            Ok(AtomicValue {
                pre: old_value,
                post: new_value,
            })
        })
    }

    /// Waits up to `COLLECT_TIMEOUT` for the callers' updates, seals the batch, and returns the
    /// value to write if any update was applied.
    async fn seal_and_take_value(&self) -> Option<T> {
        let last_caller_notification = self.last_caller_notifier.notified();
        if self.state.lock().awaited_caller_count > 0 {
            let _ = timeout(COLLECT_TIMEOUT, last_caller_notification).await;
        }
        let mut state = self.state.lock();
        state.is_sealed = true;
        state.is_modified.then(|| std::mem::take(&mut state.value))
    }
}

impl<T: NodeValue> UpdateBatcher<T> {
    /// Runs one attempt of the update `update_value`. The attempt fails with `BadVersion` if
    /// another client has written the value since it was read.
    pub async fn attempt_update(
        self: &Arc<Self>,
        node: &ValueNode,
        update_value: &mut impl FnMut(&T) -> T,
    ) -> Result<AtomicValue<T>> {
        let mut is_first_batch = true;
        loop {
            let (batch, awaited_caller) = self.join_batch(node);
            let has_joined_late = std::mem::take(&mut is_first_batch)
                && Weak::ptr_eq(&self.0.lock().running_batch, &Arc::downgrade(&batch));
            let value_source = match batch.read.clone().await {
                // The read's error may predate this call, or the read may have consumed another
                // call's retries.
                Err(_) if has_joined_late => continue,
                result => result?,
            };
            let Some(value_change) = batch
                .pending_value
                .apply_update(node, update_value)
                .transpose()?
            else {
                continue;
            };
            drop(awaited_caller);
            match batch.write.clone().await {
                // A cached value may be stale, so its conflict does not consume a retry.
                Err(error)
                    if error.kind() == ErrorKind::BadVersion
                        && value_source.skipped_read_count > 0 => {}
                result => return result.map(|()| value_change),
            }
        }
    }

    /// Runs `write` between two batches, so that `write` conflicts with neither batch.
    pub fn run_write_between_batches(
        &self,
        write: impl Future<Output = Result<bool>> + Send + 'static,
    ) -> impl Future<Output = Result<bool>> {
        let mut state = self.0.lock();
        let running_batch = state.running_batch.upgrade();
        let write = async move {
            wait_for_batch(running_batch).await;
            write.await
        };
        let write = write.boxed().shared();
        if let Some(weak_write) = write.downgrade() {
            push_and_prune(&mut state.unbatched_writes, weak_write, |write| {
                write.upgrade().is_some()
            });
        }
        write
    }

    fn join_batch(self: &Arc<Self>, node: &ValueNode) -> (Arc<Batch<T>>, AwaitedCaller<T>) {
        let mut state = self.0.lock();
        // The newest batch is dropped if all its callers are cancelled.
        let mut newest_batch = state
            .newest_batch
            .upgrade()
            .or_else(|| state.running_batch.upgrade());
        loop {
            if let Some(batch) = &newest_batch
                && let Some(awaited_caller) = batch.pending_value.try_register_caller()
            {
                return (batch.clone(), awaited_caller);
            }
            let batch = Arc::new_cyclic(|batch| self.create_batch(node, batch, newest_batch));
            state.newest_batch = Arc::downgrade(&batch);
            newest_batch = Some(batch);
        }
    }

    fn create_batch(
        self: &Arc<Self>,
        node: &ValueNode,
        batch: &Weak<Batch<T>>,
        previous_batch: Option<Arc<Batch<T>>>,
    ) -> Batch<T> {
        let pending_value = Arc::<PendingValue<T>>::default();
        let read = self.clone().read_initial_value(
            node.clone(),
            pending_value.clone(),
            batch.clone(),
            previous_batch,
        );
        let read = read.boxed().shared();
        let write =
            self.clone()
                .write_pending_value(node.clone(), pending_value.clone(), read.clone());
        Batch {
            pending_value,
            read,
            write: write.boxed().shared(),
        }
    }

    async fn read_initial_value(
        self: Arc<Self>,
        node: ValueNode,
        pending_value: Arc<PendingValue<T>>,
        batch: Weak<Batch<T>>,
        previous_batch: Option<Arc<Batch<T>>>,
    ) -> Result<ValueSource> {
        wait_for_batch(previous_batch).await;
        let unbatched_writes = {
            let mut state = self.0.lock();
            state.running_batch = batch;
            std::mem::take(&mut state.unbatched_writes)
        };
        join_all(unbatched_writes.iter().filter_map(WeakShared::upgrade)).await;

        let cached_write = self.0.lock().cached_write.take().filter(|cached_write| {
            cached_write.written_at.elapsed() < MAX_CACHED_VALUE_AGE
                && cached_write.skipped_read_count < MAX_SKIPPED_READS
        });
        let skipped_read_count = cached_write
            .as_ref()
            .map_or(0, |write| write.skipped_read_count + 1);
        let read_result = match cached_write {
            Some(CachedWrite { value, stat, .. }) => Ok(VersionedRead {
                value,
                stat: Some(stat),
            }),
            None => node.read_value().await,
        };
        let mut state = pending_value.state.lock();
        state.is_sealed = read_result.is_err();
        let VersionedRead { value, stat } = read_result?;
        state.value = value;
        Ok(ValueSource {
            stat,
            skipped_read_count,
        })
    }

    async fn write_pending_value(
        self: Arc<Self>,
        node: ValueNode,
        pending_value: Arc<PendingValue<T>>,
        read: SharedStep<ValueSource>,
    ) -> Result<()> {
        let value_source = read.await?;
        let Some(value) = pending_value.seal_and_take_value().await else {
            return Ok(());
        };
        let written_at = Instant::now();
        let stat = node
            .write_value_if_unchanged(value_source.stat, &value)
            .await?;
        self.0.lock().cached_write = (stat.version >= MIN_CACHED_VERSION).then_some(CachedWrite {
            value,
            stat,
            written_at,
            skipped_read_count: value_source.skipped_read_count,
        });
        Ok(())
    }
}

async fn wait_for_batch<T>(batch: Option<Arc<Batch<T>>>) {
    OptionFuture::from(batch.as_ref().map(|batch| batch.write.clone())).await;
}
