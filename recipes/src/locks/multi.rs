//! The multi-lock, which acquires several locks as one.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use zk_curator::clock::{sleep, timeout};
use zk_curator::{Curator, Error, ErrorKind, Result};

use super::interface::impl_lock_methods;
use crate::common::{Deadline, create_connection_timeout_error};
use crate::{Guard, InterProcessLock, InterProcessMutex};

/// A set of locks that are acquired together: either all of them or none.
///
/// ```no_run
/// use zk_curator_recipes::{Curator, InterProcessMultiLock, Result};
///
/// # async fn run_example(client: Curator) -> Result<()> {
/// let accounts = InterProcessMultiLock::new(&client, ["/accounts/bob", "/accounts/alice"])?;
/// let guard = accounts.acquire().await?;
/// let token = guard.fencing_token_of("/accounts/bob");
/// # Ok(())
/// # }
/// ```
///
/// Members are acquired in the order of their paths, regardless of the order of the arguments, so
/// two multi-locks cannot deadlock. Java Curator's multi-lock acquires in argument order, so pass
/// sorted paths to it. One deadline covers all members. The first failure releases the members that
/// are already acquired, and the loss of one member is a loss of the multi-lock.
#[derive(Clone)]
pub struct InterProcessMultiLock {
    /// The member locks, sorted by key and never empty.
    locks: Arc<[Arc<dyn InterProcessLock>]>,
}

impl InterProcessMultiLock {
    /// Creates a multi-lock with an [`InterProcessMutex`] for each of `paths`. Duplicate paths are
    /// ignored.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if a path is invalid or `paths` is empty.
    pub fn new(client: &Curator, paths: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let mutexes = paths
            .into_iter()
            .map(|path| InterProcessMutex::new(client, path));
        let mut mutexes = mutexes.collect::<Result<Vec<_>>>()?;
        mutexes.sort_by(|left_lock, right_lock| left_lock.key().cmp(right_lock.key()));
        mutexes.dedup_by(|left_lock, right_lock| left_lock.key() == right_lock.key());
        Self::from_locks(
            mutexes
                .into_iter()
                .map(|mutex| Box::new(mutex) as _)
                .collect(),
        )
    }

    /// Creates a multi-lock from locks of any types:
    /// `from_locks(vec![Box::new(mutex), Box::new(catalog.read_lock())])`.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if `locks` is empty, or if two locks have the same path, because
    /// one of those locks could wait for the other lock.
    pub fn from_locks(locks: Vec<Box<dyn InterProcessLock>>) -> Result<Self> {
        let flatten_lock = |lock: Box<dyn InterProcessLock>| match lock.members() {
            [] => vec![Arc::from(lock)],
            members => members.to_vec(),
        };
        let mut locks: Vec<_> = locks.into_iter().flat_map(flatten_lock).collect();
        locks.sort_by(|left_lock, right_lock| left_lock.key().cmp(right_lock.key()));
        let create_invalid_input_error = |path, cause| {
            Err(Error::new(
                ErrorKind::InvalidInput,
                "create a multi-lock of",
                path,
                cause,
            ))
        };
        match locks.windows(2).find(|pair| pair[0].key() == pair[1].key()) {
            Some(pair) => create_invalid_input_error(
                pair[0].key(),
                "two member locks have this path, but paths must be distinct",
            ),
            None if locks.is_empty() => {
                create_invalid_input_error("", "the member count is 0, but must be at least 1")
            }
            None => Ok(Self {
                locks: locks.into(),
            }),
        }
    }

    async fn acquire_with_deadline(&self, deadline: Deadline) -> Result<Guard> {
        // Without this shared timeout, each member of a `NoWait` acquire could use a whole
        // connection timeout.
        let connection_timeout = (deadline == Deadline::NoWait)
            .then(|| self.connection_timeout())
            .flatten();
        match connection_timeout {
            Some(connection_timeout) => {
                Box::pin(timeout(connection_timeout, self.acquire_members(deadline)))
                    .await
                    .map_err(|_| {
                        create_connection_timeout_error("acquire", self.key(), connection_timeout)
                    })?
            }
            None => self.acquire_members(deadline).await,
        }
    }

    async fn acquire_members(&self, deadline: Deadline) -> Result<Guard> {
        'restart: loop {
            tokio::task::coop::consume_budget().await;
            let mut guards: Vec<Guard> = Vec::with_capacity(self.locks.len());
            let mut losses = FuturesUnordered::new();
            for lock in self.locks.iter() {
                if guards.last().is_some_and(Guard::blocks_local_waiter)
                    && deadline.is_nearly_expired()
                {
                    drop((losses, guards));
                    return Err(Box::pin(self.wait_for_timeout(deadline)).await);
                }
                tokio::select! {
                    biased;
                    guard = lock.acquire_within(deadline.remaining_timeout()) => {
                        let guard = guard?;
                        losses.push(guard.lost());
                        guards.push(guard);
                    }
                    // A member that was lost during the wait protects nothing but still blocks
                    // other contenders, so release all members and restart.
                    Some(_) = losses.next() => continue 'restart,
                }
            }
            let merged_guard = Guard::from_guards(guards);
            return merged_guard.ensure_held().map(|()| merged_guard);
        }
    }

    async fn wait_for_timeout(&self, deadline: Deadline) -> Error {
        sleep(deadline.remaining_timeout().unwrap_or_default()).await;
        let cause = format!("timed out after {:?}", deadline.timeout());
        Error::new(ErrorKind::TimedOut, "acquire", self.key(), cause)
    }

    impl_lock_methods!(acquire_with_deadline);
}

#[async_trait]
impl InterProcessLock for InterProcessMultiLock {
    fn key(&self) -> &str {
        self.locks[0].key()
    }

    fn connection_timeout(&self) -> Option<Duration> {
        self.locks
            .iter()
            .filter_map(|lock| lock.connection_timeout())
            .max()
    }

    fn members(&self) -> &[Arc<dyn InterProcessLock>] {
        &self.locks
    }

    async fn acquire_within(&self, timeout: Option<Duration>) -> Result<Guard> {
        self.acquire_with_deadline(Deadline::from_timeout(timeout))
            .await
    }

    // The default method would keep a second boxed future during the wait.
    async fn acquire(&self) -> Result<Guard> {
        self.acquire_with_deadline(Deadline::Unbounded).await
    }
}

impl fmt::Debug for InterProcessMultiLock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.locks.iter().map(|lock| lock.key()))
            .finish()
    }
}
