//! Scopes, which record the locks that a `with_lock` body holds for the code that the body calls.
//!
//! A scope belongs to the body's future, not to its task. Code that the body awaits is inside the
//! scope; a task that the body spawns is not.

use std::any::Any;
use std::iter::successors;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::OptionFuture;
use tokio::sync::RwLock;
use zk_curator::clock::timeout;
use zk_curator::{ErrorKind, LockKind, Result};

use super::grant::Access;
use super::held::Member;
use super::{Guard, Held, Owner, acquire_grant};
use crate::common::{self, Deadline, RecipeContext};
use crate::lock_queue::is_exclusive;

/// A wait for a scope lock depends only on this process's code, so a wait longer than
/// `DEADLOCK_WARNING_DELAY` is probably a deadlock.
const DEADLOCK_WARNING_DELAY: Duration = Duration::from_secs(10);

tokio::task_local! {
    static INNERMOST_SCOPE: Arc<Scope>;
}

struct Scope {
    outer_scope: Option<Arc<Scope>>,
    held_lock: Held,
    /// For each member of `held_lock`, the lock that serializes the scopes directly inside this
    /// scope.
    scope_locks: Vec<Arc<RwLock<()>>>,
}

/// Holds a scope lock, in shared or exclusive mode, until the guard is dropped.
pub(super) type ScopeLockGuard = Box<dyn Any + Send + Sync>;

pub(super) async fn run_in_scope<F: Future>(held_lock: &Held, body: F) -> F::Output {
    let scope_locks = held_lock.0.members.iter().map(|_| Arc::default()).collect();
    INNERMOST_SCOPE
        .scope(
            Arc::new(Scope {
                outer_scope: find_innermost_scope(),
                held_lock: held_lock.clone(),
                scope_locks,
            }),
            body,
        )
        .await
}

fn find_innermost_scope() -> Option<Arc<Scope>> {
    INNERMOST_SCOPE.try_with(Arc::clone).ok()
}

fn iterate_scopes() -> impl Iterator<Item = Arc<Scope>> {
    successors(find_innermost_scope(), |scope| scope.outer_scope.clone())
}

/// Returns the enclosing scopes' members for `context`, each with its scope lock, innermost first.
fn find_enclosing_members(
    context: &RecipeContext,
) -> impl Iterator<Item = (Member, Arc<RwLock<()>>)> {
    iterate_scopes().flat_map(move |scope| {
        let members = scope.held_lock.0.members.iter().zip(&scope.scope_locks);
        let matching_members =
            members.filter(|(member, _)| member.grant.context() == Some(context));
        matching_members
            .map(|(member, scope_lock)| (member.clone(), scope_lock.clone()))
            .collect::<Vec<_>>()
    })
}

/// Returns the number of permits of the semaphore at `context` that the enclosing scopes hold.
pub(crate) fn count_held_permits(context: &RecipeContext) -> usize {
    find_enclosing_members(context)
        .filter(|(member, _)| member.grant.kind == LockKind::Lease)
        .count()
}

/// Fails with `WouldDeadlock` if an acquire of `kind` by `owner` would be blocked by an enclosing
/// scope's grant at `context`, which cannot be released until the caller returns.
pub(crate) fn reject_self_deadlock(
    context: &RecipeContext,
    kind: LockKind,
    owner: Option<&Owner>,
) -> Result<()> {
    let is_conflicting = |member: &Member| {
        member.grant.kind != LockKind::Lease
            && (member.access == Access::Exclusive || is_exclusive(kind))
            && (owner.is_none() || member.owner.as_ref() != owner)
    };
    match find_enclosing_members(context).find(|(member, _)| is_conflicting(member)) {
        None => Ok(()),
        Some((member, _)) if !member.grant.is_exclusive() => {
            Err(super::owner::create_upgrade_error(context))
        }
        Some((member, _)) => Err(context.create_acquire_error(
            ErrorKind::WouldDeadlock,
            match member.owner {
                None => {
                    "an enclosing scope holds the lock; to re-enter it, \
                     use ReentrantMutex in both calls"
                }
                Some(_) => {
                    "an enclosing scope holds the lock; to re-enter it, \
                     use with_lock, or pass held_lock.owner()"
                }
            },
        )),
    }
}

/// Acquires a guard of the re-entrant lock at `context`. If `owner` is `None`, only a reader
/// inherits the enclosing scope's owner, because two write guards of one owner would not exclude
/// each other.
#[expect(
    clippy::manual_async_fn,
    reason = "an `async fn` would store its arguments twice"
)]
pub(crate) fn acquire_reentrant_guard(
    context: &RecipeContext,
    kind: LockKind,
    owner: Option<&Owner>,
    deadline: Deadline,
) -> impl Future<Output = Result<Guard>> {
    async move {
        let find_inherited_owner = || {
            find_enclosing_members(context)
                .find_map(|(member, _)| member.owner)
                .filter(|_| !is_exclusive(kind))
        };
        let owner = owner.cloned().or_else(find_inherited_owner);
        reject_self_deadlock(context, kind, owner.as_ref())?;
        match &owner {
            Some(owner) => Box::pin(owner.acquire_lock(context, kind, deadline)).await,
            None => acquire_grant(context, kind, deadline)
                .await
                .map(|grant_ref| Owner::new().adopt_grant(context, grant_ref)),
        }
    }
}

/// Acquires the guard for a new scope of the re-entrant lock at `context`, after waiting for
/// conflicting sibling scopes.
#[expect(
    clippy::manual_async_fn,
    reason = "an `async fn` would store its arguments twice"
)]
pub(crate) fn enter_scope(
    context: &RecipeContext,
    kind: LockKind,
    owner: Option<&Owner>,
    deadline: Deadline,
) -> impl Future<Output = Result<Guard>> {
    async move {
        let (owner, _first_guard) = match owner.cloned().or_else(|| find_ambient_owner(context)) {
            Some(owner) => (owner, None),
            // No other call can use a new owner before the body runs, so the owner's state is
            // allocated only after the wait. The scope then re-enters the grant of `first_guard`.
            None => {
                let grant_ref = acquire_grant(context, kind, deadline).await?;
                let owner = Owner::new();
                let first_guard = owner.adopt_grant(context, grant_ref);
                (owner, Some(first_guard))
            }
        };
        // The future of `enter_owner_scope` is boxed, because it would otherwise enlarge the future
        // of a waiter that has no owner yet.
        Box::pin(enter_owner_scope(context, kind, owner, deadline)).await
    }
}

/// Acquires the scope lock of `owner`, and then a guard for `owner`.
#[expect(
    clippy::manual_async_fn,
    reason = "an `async fn` would store its arguments twice"
)]
fn enter_owner_scope(
    context: &RecipeContext,
    kind: LockKind,
    owner: Owner,
    deadline: Deadline,
) -> impl Future<Output = Result<Guard>> {
    async move {
        reject_self_deadlock(context, kind, Some(&owner))?;
        let owner_lock = owner.get_or_create_lock(context);
        // Select the scope lock to acquire, and its `Access`. A scope inside a read scope needs no
        // scope lock.
        let scope_lock = match find_enclosing_members(context)
            .find(|(member, _)| member.owner.as_ref() == Some(&owner))
        {
            Some((member, scope_lock)) => member
                .grant
                .is_exclusive()
                .then_some((scope_lock, Access::Exclusive)),
            None => Some((
                owner_lock.get_or_create_scope_lock(),
                Access::from_kind(kind),
            )),
        };
        let is_scope_lock_shared = matches!(scope_lock, Some((_, Access::Shared)));
        // The future of `acquire_scope_lock` is boxed, because its timers would otherwise be half
        // of the size of every waiter's future.
        let acquire_boxed_scope_lock = |(scope_lock, access)| {
            Box::pin(acquire_scope_lock(scope_lock, access, context, deadline))
        };
        let mut scope_lock_guard = OptionFuture::from(scope_lock.map(acquire_boxed_scope_lock))
            .await
            .transpose()?;
        let mut guard = owner.acquire_lock(context, kind, deadline).await?;
        // Under a write grant, read scopes are serialized too, because any read scope may re-enter
        // as a writer.
        if is_scope_lock_shared && owner_lock.has_exclusive_grant() {
            // Release `guard` before waiting for the exclusive scope lock. A read reference that is
            // kept during this wait could cause a downgrade of the grant that earlier write scopes
            // require.
            drop((guard, scope_lock_guard));
            scope_lock_guard = Some(
                acquire_boxed_scope_lock((
                    owner_lock.get_or_create_scope_lock(),
                    Access::Exclusive,
                ))
                .await?,
            );
            guard = owner.acquire_lock(context, kind, deadline).await?;
        }
        guard.scope_lock_guard = Some(Box::new((scope_lock_guard, owner_lock)));
        Ok(guard)
    }
}

/// Returns the owner of the enclosing scope that holds or uses the lock at `context`, or else the
/// owner of the innermost scope. Returns `None` outside any scope.
fn find_ambient_owner(context: &RecipeContext) -> Option<Owner> {
    let mut owners = iterate_scopes().map(|scope| scope.held_lock.owner().clone());
    (find_enclosing_members(context).find_map(|(member, _)| member.owner))
        .or_else(|| owners.find(|owner| owner.find_lock(context).is_some()))
        .or_else(|| find_innermost_scope().map(|scope| scope.held_lock.owner().clone()))
}

async fn acquire_scope_lock(
    scope_lock: Arc<RwLock<()>>,
    access: Access,
    context: &RecipeContext,
    deadline: Deadline,
) -> Result<ScopeLockGuard> {
    let mut acquisition = pin!(tokio::task::coop::unconstrained(async {
        match access {
            Access::Exclusive => Box::new(scope_lock.write_owned().await) as ScopeLockGuard,
            Access::Shared => Box::new(scope_lock.read_owned().await),
        }
    }));
    if deadline == Deadline::NoWait {
        return acquisition
            .now_or_never()
            .ok_or_else(|| common::create_lock_unavailable_error(&context.path));
    }
    let acquisition_with_warning = async {
        if let Ok(scope_lock_guard) = timeout(DEADLOCK_WARNING_DELAY, &mut acquisition).await {
            return scope_lock_guard;
        }
        tracing::warn!(
            path = ?context.path,
            "possible deadlock: a scope has waited {DEADLOCK_WARNING_DELAY:?} for another \
             scope of the same owner to release the lock"
        );
        acquisition.await
    };
    let create_timeout_error = |_| {
        context.create_acquire_error(
            ErrorKind::TimedOut,
            format!(
                "timed out after {:?}, because another scope of the same owner holds the lock",
                deadline.timeout()
            ),
        )
    };
    timeout(
        deadline.remaining_timeout().unwrap_or(Duration::MAX),
        acquisition_with_warning,
    )
    .await
    .map_err(create_timeout_error)
}
