//! Re-entrant locks, which their owner can acquire again while it holds them.

use std::time::Duration;

use async_trait::async_trait;
use tracing::{Instrument, Span, debug_span};
use zk_curator::{Curator, Error, LockKind, Result};

use super::interface::{impl_lock_methods, impl_lock_trait};
use super::participants::{self, Participant};
use crate::common::{Deadline, RecipeContext};
use crate::guard::scope;
use crate::{Guard, Held, InterProcessLock, Owner};

/// A fair, re-entrant mutex, like Java Curator's `InterProcessMutex`. Both implementations use the
/// same nodes.
///
/// In Java Curator, the lock's owner is a thread. In this crate, the owner is either a scope or an
/// [`Owner`] value.
///
/// **A scope.** Code that is called from a [`with_lock`](Self::with_lock) body re-enters the lock.
/// Branches that are joined inside the body hold the lock one at a time, and a task that the body
/// spawns waits like any other contender.
///
/// ```no_run
/// use zk_curator_recipes::{Error, ReentrantMutex};
///
/// async fn debit_account(account: &ReentrantMutex) -> Result<(), Error> {
///     account.with_lock(async |_| Ok(())).await
/// }
///
/// async fn close_account(account: &ReentrantMutex) -> Result<(), Error> {
///     account.with_lock(async |_| debit_account(account).await).await
/// }
/// ```
///
/// **An [`Owner`] value.** The owner's guards are counted, and releasing the last guard releases
/// the lock.
///
/// ```no_run
/// # use zk_curator_recipes::{Owner, ReentrantMutex, Result};
/// # async fn run_example(account: ReentrantMutex) -> Result<()> {
/// let owner = Owner::new();
/// let outer_guard = account.acquire(&owner).await?;
/// let inner_guard = account.acquire(&owner).await?;
/// assert_eq!(account.hold_count(&owner), 2);
/// # Ok(())
/// # }
/// ```
///
/// Holding a [`Guard`] does not open a scope, so a nested `with_lock` on the same path deadlocks;
/// [`Guard::run`] does open a scope. [`Held::owner`] returns a scope's owner,
/// and `with_lock` on the result of [`for_owner`](Self::for_owner) opens a scope for a given owner.
/// Re-entry is keyed by client and path, not by object, and needs no request. Re-entering a lock
/// that has been lost fails with [`LockLost`](crate::ErrorKind::LockLost).
#[derive(Clone, Debug)]
pub struct ReentrantMutex(ReentrantLock);

impl ReentrantMutex {
    /// Creates a mutex at `path`. The call performs no I/O.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `path` is invalid.
    pub fn new(client: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Ok(Self(ReentrantLock::new(
            RecipeContext::new(client, path.as_ref())?,
            LockKind::Lock,
        )))
    }

    /// Sets `data` as the data of this lock's nodes, which [`participants`](Self::participants)
    /// returns.
    #[must_use]
    pub fn with_data(self, data: impl AsRef<[u8]>) -> Self {
        Self(ReentrantLock {
            context: self.0.context.with_data(data),
            ..self.0
        })
    }

    /// Returns a handle to this mutex whose guards and scopes all belong to `owner`.
    pub fn for_owner(&self, owner: &Owner) -> ReentrantLock {
        self.0.for_owner(owner)
    }

    /// Re-enters the lock if `owner` holds the lock, and otherwise waits as
    /// [`ReentrantLock::acquire`] does. Concurrent acquires of one owner share one queue position.
    pub async fn acquire(&self, owner: &Owner) -> Result<Guard> {
        self.for_owner(owner).acquire().await
    }

    /// Like [`acquire`](Self::acquire), but waits for at most `timeout`; see
    /// [`ReentrantLock::acquire_timeout`].
    pub async fn acquire_timeout(&self, owner: &Owner, timeout: Duration) -> Result<Guard> {
        self.for_owner(owner).acquire_timeout(timeout).await
    }

    /// Like [`acquire`](Self::acquire), but does not wait for other contenders; see
    /// [`ReentrantLock::try_acquire`].
    pub async fn try_acquire(&self, owner: &Owner) -> Result<Guard> {
        self.for_owner(owner).try_acquire().await
    }

    /// Runs `body` under the lock. Inside a scope of the same path, the call re-enters the lock;
    /// see [`ReentrantLock::with_lock`].
    pub async fn with_lock<T, E, F>(&self, body: impl FnOnce(Held) -> F) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        self.0
            .enter_scope(Deadline::Unbounded)
            .await?
            .run(body)
            .await
    }

    /// Like [`with_lock`](Self::with_lock). `timeout` bounds the wait for the lock, not the
    /// execution of `body`.
    pub async fn with_lock_timeout<T, E, F>(
        &self,
        timeout: Duration,
        body: impl FnOnce(Held) -> F,
    ) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        self.0
            .enter_scope(Deadline::from_timeout(Some(timeout)))
            .await?
            .run(body)
            .await
    }

    /// The number of guards and scopes that `owner` has on this lock, including guards and scopes
    /// whose lock is lost.
    #[doc(alias = "isOwnedByCurrentThread")]
    pub fn hold_count(&self, owner: &Owner) -> usize {
        owner.grant_ref_count(&self.0.context)
    }

    /// Lists the holder and then the waiters, in queue order.
    #[doc(alias = "getParticipantNodes")]
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        participants::list_lock_participants(&self.0.context).await
    }
}

/// Each acquire through the trait uses a new owner. Use [`ReentrantMutex::for_owner`] to specify
/// the owner.
#[async_trait]
impl InterProcessLock for ReentrantMutex {
    fn key(&self) -> &str {
        self.0.key()
    }

    fn connection_timeout(&self) -> Option<Duration> {
        self.0.connection_timeout()
    }

    async fn acquire_within(&self, timeout: Option<Duration>) -> Result<Guard> {
        self.0.acquire_within(timeout).await
    }
}

/// The read lock or the write lock of an
/// [`InterProcessReadWriteLock`](crate::InterProcessReadWriteLock), or a [`ReentrantMutex`] that is
/// bound to an owner.
///
/// `with_lock` re-enters the lock inside a scope of the same path. `acquire` re-enters the lock for
/// the owner passed to [`for_owner`](Self::for_owner). Without such an owner, each guard has a new
/// owner, except that a read guard acquired inside a scope of the same path shares that scope's
/// grant.
#[derive(Clone, Debug)]
#[doc(alias = "ReadLock", alias = "WriteLock")]
pub struct ReentrantLock {
    context: RecipeContext,
    kind: LockKind,
    owner: Option<Owner>,
}

impl ReentrantLock {
    pub(super) fn new(context: RecipeContext, kind: LockKind) -> Self {
        Self {
            context,
            kind,
            owner: None,
        }
    }

    /// Returns a handle to this lock whose guards and scopes all belong to `owner`. Scopes of one
    /// owner run one at a time, unless all of the scopes are read scopes.
    ///
    /// That serialization applies only to this lock's own `with_lock`. A multi-lock's `with_lock`
    /// and [`Guard::run`] only hold a guard, and guards of one owner do not exclude each other. A
    /// read that is requested while the owner's write is waiting shares the write's queue position,
    /// and waits as a writer even if the write is cancelled.
    #[must_use]
    pub fn for_owner(&self, owner: &Owner) -> Self {
        Self {
            owner: Some(owner.clone()),
            ..self.clone()
        }
    }

    /// Lists the holders and waiters, in queue order: the readers for a read lock, and otherwise
    /// the exclusive contenders.
    #[doc(alias = "getParticipantNodes")]
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        let mut participants = participants::list_lock_participants(&self.context).await?;
        participants.retain(|participant| {
            (participant.name.kind() == LockKind::Read) == (self.kind == LockKind::Read)
        });
        Ok(participants)
    }

    fn acquire_with_deadline(&self, deadline: Deadline) -> impl Future<Output = Result<Guard>> {
        scope::acquire_reentrant_guard(&self.context, self.kind, self.owner.as_ref(), deadline)
            .instrument(self.create_span())
    }

    fn enter_scope(&self, deadline: Deadline) -> impl Future<Output = Result<Guard>> {
        scope::enter_scope(&self.context, self.kind, self.owner.as_ref(), deadline)
            .instrument(self.create_span())
    }

    fn create_span(&self) -> Span {
        debug_span!("acquire", path = ?self.context, kind = ?self.kind)
    }

    impl_lock_methods!(enter_scope);
}

impl_lock_trait!(ReentrantLock, context);
