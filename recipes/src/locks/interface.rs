//! The interface that all locks share: as a trait, and as inherent methods that need no import.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use zk_curator::Result;

use crate::Guard;

/// The interface of every lock, for code that is generic over locks or holds a
/// `dyn InterProcessLock`.
///
/// This example implements a test double:
///
/// ```
/// use std::{sync::Arc, time::Duration};
/// use zk_curator_recipes::{Error, ErrorKind, Guard, InterProcessLock, Result, async_trait};
///
/// #[derive(Default)]
/// struct LocalLock(Arc<tokio::sync::Mutex<i64>>);
///
/// #[async_trait]
/// impl InterProcessLock for LocalLock {
///     fn key(&self) -> &str {
///         "local"
///     }
///
///     async fn acquire_within(&self, timeout: Option<Duration>) -> Result<Guard> {
///         let timeout = timeout.unwrap_or(Duration::MAX);
///         let mut grant_count = tokio::time::timeout(timeout, self.0.clone().lock_owned())
///             .await
///             .map_err(|error| Error::new(ErrorKind::TimedOut, "acquire", "local", error))?;
///         *grant_count += 1;
///         let (guard, _control) = Guard::custom(*grant_count, grant_count);
///         Ok(guard)
///     }
/// }
///
/// # tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
/// let lock: Box<dyn InterProcessLock> = Box::new(LocalLock::default());
/// let guard = lock.acquire().await?;
/// let token = guard.run(async |held_lock| Ok::<_, Error>(held_lock.fencing_token())).await?;
/// assert_eq!(token, 1.into());
/// # Ok::<_, Error>(()) }).unwrap();
/// ```
///
/// For the equivalent of `with_lock`, call [`Guard::run`] on the guard, as above.
#[async_trait]
pub trait InterProcessLock: Send + Sync {
    /// Identifies the lock identically in every process, so that a multi-lock can order its
    /// members. For this crate's locks, the key is the path of their nodes' parent, including the
    /// chroot and the namespace.
    fn key(&self) -> &str;

    /// Acquires the lock. A `timeout` of `None` waits indefinitely, and a zero `timeout` does not
    /// wait for other holders.
    async fn acquire_within(&self, timeout: Option<Duration>) -> Result<Guard>;

    /// Waits for the lock, with no timeout.
    async fn acquire(&self) -> Result<Guard> {
        self.acquire_within(None).await
    }

    /// Waits for the lock for at most `timeout`.
    async fn acquire_timeout(&self, timeout: Duration) -> Result<Guard> {
        self.acquire_within(Some(timeout)).await
    }

    /// Acquires the lock if it is available, without waiting for other holders.
    async fn try_acquire(&self) -> Result<Guard> {
        self.acquire_within(Some(Duration::ZERO)).await
    }

    /// The maximum time that `try_acquire` waits for the servers, or `None` if the lock has no such
    /// timeout. A multi-lock uses the longest of its members' timeouts.
    fn connection_timeout(&self) -> Option<Duration> {
        None
    }

    /// The locks that this lock consists of, if any. A multi-lock orders those members instead of
    /// this lock.
    fn members(&self) -> &[Arc<dyn InterProcessLock>] {
        &[]
    }
}

/// Emits a lock's five acquire methods into its `impl` block. The methods call the lock's
/// `acquire_with_deadline`, or `$enter_scope` to acquire the guard for a scope.
macro_rules! impl_lock_methods {
    ($enter_scope:ident) => {
        /// Waits for the lock, with no timeout.
        ///
        /// # Errors
        /// [`ConnectionLoss`] once the retry policy is exhausted, [`Closed`], [`NoAuth`],
        /// [`LimitExceeded`], or [`WouldDeadlock`] if an enclosing `with_lock` holds a
        /// conflicting lock.
        ///
        /// # Connection loss
        /// A waiter keeps its queue position across a disconnect, and queues again if its session
        /// expires. An outage consumes one retry per connection timeout.
        ///
        /// # Cancel safety
        /// Dropping the future at any point removes the waiter from the queue and deletes its node.
        ///
        /// [`ConnectionLoss`]: crate::ErrorKind::ConnectionLoss
        /// [`Closed`]: crate::ErrorKind::Closed
        /// [`NoAuth`]: crate::ErrorKind::NoAuth
        /// [`LimitExceeded`]: crate::ErrorKind::LimitExceeded
        /// [`WouldDeadlock`]: crate::ErrorKind::WouldDeadlock
        pub async fn acquire(&self) -> zk_curator::Result<$crate::Guard> {
            self.acquire_with_deadline($crate::common::Deadline::Unbounded)
                .await
        }

        /// Like [`acquire`](Self::acquire), but waits for at most `timeout`, which includes
        /// connecting and retrying. A zero `timeout` is equivalent to
        /// [`try_acquire`](Self::try_acquire), as in Java Curator.
        ///
        /// # Errors
        /// After `timeout`, [`TimedOut`](crate::ErrorKind::TimedOut) if the servers are
        /// responding, and otherwise [`ConnectionLoss`](crate::ErrorKind::ConnectionLoss).
        pub async fn acquire_timeout(
            &self,
            timeout: std::time::Duration,
        ) -> zk_curator::Result<$crate::Guard> {
            self.acquire_with_deadline($crate::common::Deadline::from_timeout(Some(timeout)))
                .await
        }

        /// Acquires the lock if no other contender blocks the caller. The call waits only for the
        /// servers, for at most the client's `connection_timeout`.
        ///
        /// # Errors
        /// [`TimedOut`](crate::ErrorKind::TimedOut) if the lock is unavailable, or the errors
        /// of [`acquire`](Self::acquire).
        pub async fn try_acquire(&self) -> zk_curator::Result<$crate::Guard> {
            self.acquire_with_deadline($crate::common::Deadline::NoWait)
                .await
        }

        /// Waits for the lock, runs `body`, and releases the lock by dropping its guard.
        ///
        /// `body` returns a `Result` whose error type converts from [`Error`](crate::Error). Rust
        /// cannot infer that type through `?`, so annotate the type: `Ok::<_, Error>(value)`, or
        /// `async |held_lock| -> Result<_, MyError> { .. }`.
        ///
        /// # Errors
        /// The error of `body`, the errors of [`acquire`](Self::acquire), or
        /// [`LockLost`](crate::ErrorKind::LockLost).
        ///
        /// # Connection loss
        /// `body` is dropped as soon as the lock is lost. Tasks that `body` spawned keep running;
        /// see [`Held`](crate::Held).
        pub async fn with_lock<T, E, F>(&self, body: impl FnOnce($crate::Held) -> F) -> Result<T, E>
        where
            F: Future<Output = Result<T, E>>,
            E: From<zk_curator::Error>,
        {
            self.$enter_scope($crate::common::Deadline::Unbounded)
                .await?
                .run(body)
                .await
        }

        /// Like [`with_lock`](Self::with_lock). `timeout` bounds the wait for the lock, not the
        /// execution of `body`.
        pub async fn with_lock_timeout<T, E, F>(
            &self,
            timeout: std::time::Duration,
            body: impl FnOnce($crate::Held) -> F,
        ) -> Result<T, E>
        where
            F: Future<Output = Result<T, E>>,
            E: From<zk_curator::Error>,
        {
            self.$enter_scope($crate::common::Deadline::from_timeout(Some(timeout)))
                .await?
                .run(body)
                .await
        }
    };
}

/// Implements [`InterProcessLock`] for `$lock`, whose field `$context` is the `RecipeContext` of
/// the lock nodes' parent.
macro_rules! impl_lock_trait {
    ($lock:ty, $($context:tt).+) => {
        #[async_trait::async_trait]
        impl $crate::InterProcessLock for $lock {
            fn key(&self) -> &str {
                &self.$($context).+.server_path
            }

            fn connection_timeout(&self) -> Option<std::time::Duration> {
                Some(self.$($context).+.client.connection_timeout())
            }

            async fn acquire_within(
                &self,
                timeout: Option<std::time::Duration>,
            ) -> zk_curator::Result<$crate::Guard> {
                self.acquire_with_deadline($crate::common::Deadline::from_timeout(timeout))
                    .await
            }

            // The default method would keep a second boxed future during the wait.
            async fn acquire(&self) -> zk_curator::Result<$crate::Guard> {
                self.acquire_with_deadline($crate::common::Deadline::Unbounded)
                    .await
            }
        }
    };
}

pub(super) use {impl_lock_methods, impl_lock_trait};
