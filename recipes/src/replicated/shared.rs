//! A shared value, of which every process keeps a local copy that a watch updates.

use std::fmt;
use std::sync::{Arc, Weak};

use futures::future::OptionFuture;
use futures::{Stream, stream};
use zk_curator::session::Session;
use zk_curator::{Curator, ErrorKind, Result, SessionId, Stat};

use super::NodeValue;
use super::codec::{decode_value, get_exact_version};
use crate::common::{
    self, BackgroundTask, Backoff, RecipeContext, RetryLimit, SessionAccess, TaskState,
    ignore_no_node,
};

/// Shared bytes.
pub type SharedValue = Shared<Vec<u8>>;
/// A shared `i32`, which can also be the [limit of a
/// semaphore](crate::InterProcessSemaphore::with_shared_limit).
pub type SharedCount = Shared<i32>;

/// A value in a persistent node, with a local copy that is updated in the background: a
/// [`SharedCount`] or a [`SharedValue`].
///
/// ```no_run
/// use zk_curator_recipes::{Curator, Result, SharedCount};
///
/// # async fn run(client: Curator) -> Result<()> {
/// let replicas = SharedCount::start(&client, "/config/replicas", 3).await?;
/// let previous_count = replicas.versioned()?;
/// if !replicas.try_set(&previous_count, previous_count.value + 1).await? {
///     println!("another writer changed the count to {}", replicas.get()?);
/// }
/// # Ok(())
/// # }
/// ```
///
/// The copy never reverts to an older value, and may skip intermediate values. The copy retains its
/// value during an outage, and while the node is deleted. Clones share one copy, whose updates stop
/// when the last clone is dropped; the node is not deleted. After a [permanent
/// failure](crate#background-recipes), [`get`](Self::get) returns that failure instead of the last
/// value.
#[derive(Clone)]
pub struct Shared<T> {
    task: Arc<BackgroundTask<LocalCopy<T>>>,
}

/// A value and the stat of the write that stored it, for [`Shared::try_set`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct VersionedValue<T> {
    /// The node's decoded data.
    pub value: T,
    /// The node's stat when it had this value.
    pub stat: Stat,
}

struct LocalCopy<T> {
    value: Result<T>,
    stat: Stat,
    /// The session on which `stat` was read.
    session_id: Option<SessionId>,
    /// How many times `value` has been replaced.
    revision: u64,
}

impl<T: NodeValue> LocalCopy<T> {
    /// Updates the copy with `data` and `stat`, the result of a write, or of a read after a `sync`,
    /// on the session `session_id`.
    ///
    /// Within a session, states are ordered by zxid, because versions wrap and restart. Between
    /// sessions, the servers' data may have been erased or restored, so the current session's state
    /// replaces any other session's state.
    fn update_from_session(
        &mut self,
        context: &RecipeContext,
        data: &[u8],
        stat: Stat,
        session_id: SessionId,
    ) {
        if context.client.session_id() != Some(session_id) {
            return;
        }
        if self.session_id.replace(session_id) == Some(session_id) {
            self.update_if_newer(context, data, stat);
        } else if !is_same_write(&stat, &self.stat) {
            self.replace_value(context, data, stat);
        }
    }

    fn update_if_newer(&mut self, context: &RecipeContext, data: &[u8], stat: Stat) {
        if stat.mzxid > self.stat.mzxid {
            self.replace_value(context, data, stat);
        }
    }

    fn replace_value(&mut self, context: &RecipeContext, data: &[u8], stat: Stat) {
        self.value = decode_value(&context.path, data);
        self.stat = stat;
        self.revision += 1;
    }
}

/// Whether `left_stat` and `right_stat` describe the same write. Compares `mtime` as well as
/// `mzxid`, because zxids repeat after the servers' data is erased or restored.
fn is_same_write(left_stat: &Stat, right_stat: &Stat) -> bool {
    (left_stat.mzxid, left_stat.mtime) == (right_stat.mzxid, right_stat.mtime)
}

/// The state of a [`Shared::changes`] stream.
struct Subscription<T> {
    local_copy: Arc<TaskState<LocalCopy<T>>>,
    task: Weak<BackgroundTask<LocalCopy<T>>>,
    /// The `LocalCopy::revision` that the stream last yielded.
    yielded_revision: Option<u64>,
}

/// Keeps `local_copy` up to date, until an attempt fails permanently.
async fn watch_node<T: NodeValue>(
    context: RecipeContext,
    local_copy: Arc<TaskState<LocalCopy<T>>>,
) -> Result<()> {
    let path = &context.path;
    let backoff = Backoff::new(SessionAccess::Read);
    let attempt = async |session: Session| {
        // Without the sync, a new session's lagging server could revert the copy to an older value.
        // A read-only server cannot sync, so its state applies only if that state is newer than the
        // copy.
        let is_synced = match session.sync(path).await {
            Err(error) if error.kind() == ErrorKind::ReadOnly => false,
            result => result.map(|()| true)?,
        };
        loop {
            if let Some(((data, stat), watch)) = ignore_no_node(session.watch_data(path).await)? {
                local_copy.update_and_notify(|copy| match is_synced {
                    true => copy.update_from_session(&context, &data, stat, session.id()),
                    false => copy.update_if_newer(&context, &data, stat),
                });
                backoff.reset_failures();
                watch.await;
            } else if let (None, creation_watch) = session.watch_exists(path).await? {
                backoff.reset_failures();
                creation_watch.await;
            }
        }
    };
    common::retry_across_sessions(&context, RetryLimit::Unlimited(&backoff), attempt).await
}

impl<T: NodeValue> Shared<T> {
    /// Reads the value at `path`, after creating the node with `seed` if the node is missing, and
    /// starts watching the node.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidData`] if the node's data is not a valid `T`, or the errors of a create
    /// and a read.
    pub async fn start(client: &Curator, path: impl AsRef<str>, seed: T) -> Result<Self> {
        let context = RecipeContext::new(client, path.as_ref())?;
        let (data, stat) = loop {
            if let Some(node) = ignore_no_node(client.get_data(&context.path).await)? {
                break node;
            }
            let create = client
                .create(&context.path)
                .data(seed.encode())
                .creating_parent_containers_if_needed();
            match create.idempotent().await {
                Err(error)
                    if !matches!(
                        error.kind(),
                        ErrorKind::NodeExists | ErrorKind::OutcomeUnknown
                    ) =>
                {
                    return Err(error);
                }
                _ => {}
            }
        };
        let local_copy = TaskState::new(LocalCopy {
            value: Ok(decode_value(&context.path, &data)?),
            stat,
            session_id: None,
            revision: 0,
        });
        let task = BackgroundTask::spawn(&context, local_copy, |local_copy| {
            watch_node(context.clone(), local_copy)
        })?;
        Ok(Self {
            task: Arc::new(task),
        })
    }

    /// The value of the local copy. The call performs no I/O.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidData`] while the node's data is not a valid `T`, or the error that has
    /// stopped the copy's updates.
    #[doc(alias = "getCount", alias = "getValue")]
    pub fn get(&self) -> Result<T> {
        self.versioned().map(|snapshot| snapshot.value)
    }

    /// The local copy with its version.
    #[doc(alias = "getVersionedValue")]
    pub fn versioned(&self) -> Result<VersionedValue<T>> {
        self.task.ensure_running()?;
        let state = self.task.state.lock();
        Ok(VersionedValue {
            value: state.value.clone()?,
            stat: state.stat,
        })
    }

    /// Returns a stream of the current value, and then each later value. A consumer that lags
    /// receives only the latest value. If the copy's updates stop, the stream ends with the error
    /// that stopped them.
    #[doc(alias = "SharedCountListener", alias = "SharedValueListener")]
    pub fn changes(&self) -> impl Stream<Item = Result<T>> + Send + Unpin + use<T> {
        let subscription = Subscription {
            local_copy: self.task.state.clone(),
            task: Arc::downgrade(&self.task),
            yielded_revision: None,
        };
        Box::pin(stream::unfold(Some(subscription), async |subscription| {
            let Subscription {
                local_copy,
                task,
                yielded_revision,
            } = subscription?;
            let find_change = |copy: &LocalCopy<T>| {
                let change = (yielded_revision != Some(copy.revision))
                    .then(|| Ok(Some((copy.value.clone(), copy.revision))));
                match local_copy.ensure_running() {
                    Ok(()) => change,
                    // Dropping the last clone ends the stream without an error.
                    Err(_) if task.strong_count() == 0 => change.or(Some(Ok(None))),
                    Err(reason) => Some(Err(reason)),
                }
            };
            match local_copy.wait_ignoring_end(find_change).await {
                Ok(change) => change.map(|(value, revision)| {
                    let subscription = Subscription {
                        local_copy,
                        task,
                        yielded_revision: Some(revision),
                    };
                    (value, Some(subscription))
                }),
                Err(reason) => Some((Err(reason), None)),
            }
        }))
    }

    /// Writes `value` unconditionally, and creates the node if it is missing.
    ///
    /// # Errors
    /// [`ErrorKind::OutcomeUnknown`] if the write was in flight when its server failed. The write
    /// is not retried, because a first attempt that commits late would overwrite later writes.
    /// Retry the call if such an overwrite is acceptable.
    #[doc(alias = "setCount", alias = "setValue")]
    pub async fn set(&self, value: T) -> Result<()> {
        let context = &self.task.context;
        let data = value.encode();
        let write = async {
            if let Some(stat) = ignore_no_node(context.client.set_data(&context.path, &data).await)?
            {
                return Ok(stat);
            }
            let create = context
                .client
                .create(&context.path)
                .data(&data)
                .creating_parent_containers_if_needed();
            Ok(create.or_set_data().await?.stat)
        };
        self.apply_write(&data, write).await
    }

    /// Writes `value` unless the node has changed since `previous`. If the node has changed,
    /// refreshes the local copy and returns false.
    ///
    /// The call reads the node, and then writes at that version. As with any versioned write, a
    /// node that is deleted, recreated and updated to the same version between the read and the
    /// write is treated as unchanged.
    ///
    /// # Errors
    /// The errors of [`get`](Self::get). [`ErrorKind::OutcomeUnknown`] if the write was in flight
    /// when its server failed; a retry may then return false because that same write was applied.
    #[doc(alias = "trySetCount", alias = "trySetValue")]
    pub async fn try_set(&self, previous: &VersionedValue<T>, value: T) -> Result<bool> {
        let version = get_exact_version(&self.task.context.path, &previous.stat)?;
        let is_unchanged =
            |snapshot: VersionedValue<T>| is_same_write(&snapshot.stat, &previous.stat);
        // The node is read again, because the copy may have missed the changes during an outage,
        // and a recreated node can have the same version.
        if !is_unchanged(self.versioned()?) || !is_unchanged(self.refresh_local_copy().await?) {
            return Ok(false);
        }
        let context = &self.task.context;
        let data = value.encode();
        match self
            .apply_write(
                &data,
                context
                    .client
                    .set_data(&context.path, &data)
                    .version(version),
            )
            .await
        {
            Err(error) if error.kind() == ErrorKind::BadVersion => {
                self.refresh_local_copy().await.map(|_| false)
            }
            result => result.map(|()| true),
        }
    }

    /// Reads the node, and updates the local copy.
    pub(crate) async fn refresh_local_copy(&self) -> Result<VersionedValue<T>> {
        let context = &self.task.context;
        let read = context.client.with_retries(async |session| {
            // The copy may be from an earlier session, and this session's server may lag.
            let is_new_session = self.task.state.lock().session_id != Some(session.id());
            let sync_request =
                OptionFuture::from(is_new_session.then(|| session.sync(&context.path)));
            let data_read = session.get_data(&context.path);
            sync_request.await.transpose()?;
            Ok((data_read.await?, session.id()))
        });
        let ((data, stat), session_id) = read
            .await
            .map_err(|error| error.during("read", &context.path))?;
        self.task
            .state
            .update_and_notify(|copy| copy.update_from_session(context, &data, stat, session_id));
        Ok(VersionedValue {
            value: decode_value(&context.path, &data)?,
            stat,
        })
    }

    /// Resolves at the first change of the local copy after this call.
    pub(crate) fn wait_for_change(&self) -> impl Future<Output = ()> + use<T> {
        let local_copy = self.task.state.clone();
        let revision = local_copy.lock().revision;
        async move {
            let detect_change = |copy: &LocalCopy<T>| (copy.revision != revision).then_some(());
            let _ = local_copy.wait_until(detect_change).await;
        }
    }

    /// Awaits `write`, which stores `data`, and updates the copy.
    async fn apply_write(
        &self,
        data: &[u8],
        write: impl IntoFuture<Output = Result<Stat>>,
    ) -> Result<()> {
        let context = &self.task.context;
        let client = &context.client;
        let session_id = client.session_id();
        let stat = write.await?;
        match session_id.filter(|&id| client.session_id() == Some(id)) {
            Some(session_id) => self.task.state.update_and_notify(|copy| {
                copy.update_from_session(context, data, stat, session_id)
            }),
            // The session has changed, so the session of `stat` is unknown. The write has succeeded
            // regardless of this read's result.
            None => drop(self.refresh_local_copy().await),
        }
        Ok(())
    }
}

impl<T> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Shared").field(&self.task.context).finish()
    }
}
