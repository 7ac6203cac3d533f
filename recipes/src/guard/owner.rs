//! Owners, which identify the holder of a re-entrant lock as a thread does in Java Curator.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock, Weak};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared};
use parking_lot::Mutex;
use tokio::sync::RwLock;
use zk_curator::{Error, ErrorKind, LockKind, Result};

use super::Guard;
use super::acquire::wait_for_grant;
use super::grant::{Access, Grant, GrantRef};
use crate::common::{self, Deadline, RecipeContext, WaitMode};

/// The identity that a re-entrant lock is held for, as a thread is in Java Curator. Clones are the
/// same owner.
///
/// A task cannot serve as that identity, because two branches of a `join!` share one task. The
/// owner is therefore an explicit value. Guards of one owner do not exclude each other: share an
/// owner only among code that may run concurrently.
#[derive(Clone, Default)]
pub struct Owner(Arc<Mutex<HashMap<RecipeContext, Weak<OwnerLock>>>>);

/// One owner's state for one lock. The state exists while the owner has a guard, a scope or a
/// pending acquire on that lock.
pub(super) struct OwnerLock {
    owner: Owner,
    context: RecipeContext,
    state: Mutex<OwnerLockState>,
    /// The scope lock is created on first use, because an owner that only has guards does not need
    /// it.
    scope_lock: OnceLock<Arc<RwLock<()>>>,
}

#[derive(Default)]
struct OwnerLockState {
    grant: Weak<Grant>,
    pending_acquire: Option<PendingAcquire>,
}

type AcquireFuture = BoxFuture<'static, Result<Arc<GrantRef>>>;

/// The owner's single node in the queue. The node is deleted when the last caller that awaits
/// `future` is cancelled.
struct PendingAcquire {
    future: WeakShared<AcquireFuture>,
    access: Access,
    wait_mode: WaitMode,
}

impl Owner {
    /// Creates an owner that holds no locks.
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn find_lock(&self, context: &RecipeContext) -> Option<Arc<OwnerLock>> {
        self.0.lock().get(context).and_then(Weak::upgrade)
    }

    pub(super) fn get_or_create_lock(&self, context: &RecipeContext) -> Arc<OwnerLock> {
        let mut owner_locks = self.0.lock();
        owner_locks
            .get(context)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                let owner = self.clone();
                let context = context.clone();
                let owner_lock = Arc::new(OwnerLock {
                    owner,
                    context,
                    state: Mutex::default(),
                    scope_lock: OnceLock::new(),
                });
                owner_locks.insert(owner_lock.context.clone(), Arc::downgrade(&owner_lock));
                owner_lock
            })
    }

    pub(crate) fn grant_ref_count(&self, context: &RecipeContext) -> usize {
        self.find_lock(context)
            .and_then(|owner_lock| owner_lock.state.lock().grant.upgrade())
            .map_or(0, |grant| grant.ref_count())
    }

    /// Registers `grant_ref` as the first grant of a new owner, and returns its guard.
    pub(super) fn adopt_grant(&self, context: &RecipeContext, mut grant_ref: GrantRef) -> Guard {
        let owner_lock = self.get_or_create_lock(context);
        owner_lock.state.lock().grant = Arc::downgrade(&grant_ref.grant);
        grant_ref.attachment = Some(owner_lock);
        Guard::new(vec![grant_ref], Some(self))
    }

    /// Re-enters the lock at `context.path` if this owner holds it, and otherwise queues for the
    /// lock until `deadline`.
    #[expect(
        clippy::manual_async_fn,
        reason = "an `async fn` would store its arguments twice"
    )]
    pub(super) fn acquire_lock(
        &self,
        context: &RecipeContext,
        kind: LockKind,
        deadline: Deadline,
    ) -> impl Future<Output = Result<Guard>> {
        async move {
            let owner_lock = self.get_or_create_lock(context);
            let access = Access::from_kind(kind);
            let wait_mode = deadline.wait_mode();
            // `_new_grant_ref` retains a new grant until this call has its own reference to the
            // grant.
            let mut _new_grant_ref = None;
            loop {
                let (acquire_future, pending_wait_mode) = {
                    let mut state = owner_lock.state.lock();
                    if let Some(grant_ref) = state
                        .grant
                        .upgrade()
                        .and_then(|grant| grant.reenter_lock(context, access))
                    {
                        let mut grant_ref = grant_ref?;
                        grant_ref.attachment = Some(owner_lock.clone());
                        return Ok(Guard::new(vec![grant_ref], Some(self)));
                    }
                    match state.pending_acquire.as_ref().and_then(|pending_acquire| {
                        Some((pending_acquire.future.upgrade()?, pending_acquire))
                    }) {
                        Some((_, pending_acquire))
                            if access == Access::Exclusive
                                && pending_acquire.access == Access::Shared =>
                        {
                            return Err(create_upgrade_error(context));
                        }
                        Some((_, pending_acquire))
                            if wait_mode == WaitMode::NoWait
                                && pending_acquire.wait_mode == WaitMode::Wait =>
                        {
                            return Err(common::create_lock_unavailable_error(&context.path));
                        }
                        Some((acquire_future, pending_acquire)) => {
                            (acquire_future, pending_acquire.wait_mode)
                        }
                        None => {
                            let acquire_future =
                                owner_lock
                                    .clone()
                                    .start_acquire(context.clone(), kind, wait_mode);
                            state.pending_acquire =
                                acquire_future.downgrade().map(|future| PendingAcquire {
                                    future,
                                    access,
                                    wait_mode,
                                });
                            (acquire_future, wait_mode)
                        }
                    }
                };
                match deadline
                    .run_operation(context, "acquire", acquire_future)
                    .await
                {
                    Ok(grant_ref) => _new_grant_ref = Some(grant_ref),
                    Err(error)
                        if pending_wait_mode == WaitMode::NoWait
                            && wait_mode == WaitMode::Wait
                            && error.kind() == ErrorKind::TimedOut
                            && !deadline.has_expired() => {}
                    Err(error) => return Err(error),
                }
            }
        }
    }
}

impl OwnerLock {
    /// Returns the lock that serializes the owner's outermost scopes.
    pub fn get_or_create_scope_lock(&self) -> Arc<RwLock<()>> {
        self.scope_lock.get_or_init(Arc::default).clone()
    }

    /// Whether the owner holds the lock exclusively. For a caller that holds `scope_lock`, `true`
    /// implies a write guard, because a write scope would hold `scope_lock` exclusively.
    pub fn has_exclusive_grant(&self) -> bool {
        self.state
            .lock()
            .grant
            .upgrade()
            .is_some_and(|grant| grant.is_exclusive())
    }

    fn start_acquire(
        self: Arc<Self>,
        context: RecipeContext,
        kind: LockKind,
        wait_mode: WaitMode,
    ) -> Shared<AcquireFuture> {
        let acquire_future = async move {
            let grant_ref = wait_for_grant(&context, kind, wait_mode).await;
            let grant = grant_ref
                .as_ref()
                .map_or(Weak::new(), |grant_ref| Arc::downgrade(&grant_ref.grant));
            *self.state.lock() = OwnerLockState {
                grant,
                pending_acquire: None,
            };
            grant_ref.map(Arc::new)
        };
        acquire_future.boxed().shared()
    }
}

impl Drop for OwnerLock {
    fn drop(&mut self) {
        let mut owner_locks = self.owner.0.lock();
        // A new `OwnerLock` may already have replaced `self` in `owner_locks`.
        if owner_locks
            .get(&self.context)
            .is_some_and(|owner_lock| owner_lock.strong_count() == 0)
        {
            owner_locks.remove(&self.context);
        }
    }
}

pub(super) fn create_upgrade_error(context: &RecipeContext) -> Error {
    let cause = "a reader cannot upgrade, because it would wait for its own read lock; \
                 release the read lock first, or acquire the write lock and downgrade";
    context.create_acquire_error(ErrorKind::WouldDeadlock, cause)
}

impl PartialEq for Owner {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Owner {}

impl fmt::Debug for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Owner").field(&Arc::as_ptr(&self.0)).finish()
    }
}
