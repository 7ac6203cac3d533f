//! Guards, and the owners and scopes that implement re-entry.

mod acquire;
mod grant;
mod held;
mod margin;
mod metrics;
mod owner;
pub(crate) mod scope;
mod summary;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use zk_curator::{Error, ErrorKind, LockKind, Result};

pub(crate) use self::acquire::acquire_grant;
use self::grant::Access;
pub(crate) use self::grant::GrantRef;
pub use self::held::Held;
use self::held::Member;
pub use self::owner::Owner;
use crate::lock_queue::{ContenderNode, FencingToken, Loss};

/// Holds a lock, a semaphore lease or a leadership until the guard is released or dropped. The
/// guard derefs to [`Held`].
///
/// Dropping the guard sends the delete immediately. The drop neither blocks nor needs a runtime,
/// and if the servers are unreachable, the client completes the delete later. A guard whose lock is
/// lost still keeps its node, which blocks other contenders for as long as the session survives:
/// drop the guard once the work has stopped. After a loss caused by an outage, the node remains for
/// a quarter of the session timeout even if the guard is dropped earlier.
#[must_use = "the lock is released as soon as the guard is dropped"]
#[doc(alias = "Locker", alias = "Lease")]
pub struct Guard {
    held_lock: Held,
    /// One reference for each member of `held_lock`, in the order of acquisition.
    grant_refs: Vec<GrantRef>,
    scope_lock_guard: Option<scope::ScopeLockGuard>,
}

impl Guard {
    pub(crate) fn new(grant_refs: Vec<GrantRef>, owner: Option<&Owner>) -> Self {
        let to_member = |grant_ref: &GrantRef| Member {
            grant: grant_ref.grant.clone(),
            access: grant_ref.access,
            owner: owner.cloned(),
        };
        Self::from_parts(
            grant_refs.iter().map(to_member).collect(),
            grant_refs,
            owner.cloned().unwrap_or_default(),
        )
    }

    fn from_parts(members: Vec<Member>, grant_refs: Vec<GrantRef>, owner: Owner) -> Self {
        Self {
            held_lock: Held::new(members, owner),
            grant_refs,
            scope_lock_guard: None,
        }
    }

    /// Combines `guards`, which must not be empty, into one guard.
    pub(crate) fn from_guards(guards: Vec<Self>) -> Self {
        let (members, grant_refs) = guards.into_iter().flat_map(Self::into_members).unzip();
        Self::from_parts(members, grant_refs, Owner::new())
    }

    /// Reads only the last grant, because the successor of an earlier permit is the next permit of
    /// the same call.
    pub(crate) fn blocks_local_waiter(&self) -> bool {
        self.grant_refs
            .last()
            .is_some_and(|grant_ref| grant_ref.blocks_local_waiter)
    }

    fn into_members(mut self) -> Vec<(Member, GrantRef)> {
        self.held_lock
            .0
            .members
            .iter()
            .cloned()
            .zip(std::mem::take(&mut self.grant_refs))
            .collect()
    }

    /// Creates a guard that is not backed by a recipe of this crate, for a custom
    /// [`InterProcessLock`](crate::InterProcessLock) such as a test double. `resource` is dropped
    /// when the guard is released.
    pub fn custom(
        token: impl Into<FencingToken>,
        resource: impl Send + Sync + 'static,
    ) -> (Self, GuardControl) {
        let contender_node = ContenderNode::without_node();
        let mut grant_ref = GrantRef::new_custom(contender_node.clone(), token.into());
        grant_ref.attachment = Some(Arc::new(resource));
        (
            Self::new(vec![grant_ref], None),
            GuardControl(contender_node),
        )
    }

    /// Releases the lock immediately, and returns a future that waits until its node is deleted.
    ///
    /// A lost lock is released like a held lock. To check that the lock was held until now, call
    /// [`ensure_held`](Held::ensure_held) first.
    ///
    /// # Errors
    /// [`ErrorKind::ConnectionLoss`] after the client's `connection_timeout`. The client then
    /// completes the release in the background, so the caller need not retry.
    ///
    /// # Cancel safety
    /// The lock is released whether or not the future is polled.
    pub fn release(mut self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.mark_released();
        let margin = self.remaining_margin();
        let deletions: Vec<_> = self
            .grant_refs
            .drain(..)
            .rev()
            .filter_map(|grant_ref| grant_ref.release_reference(margin))
            .collect();
        async { join_all(deletions).await.into_iter().collect() }
    }

    /// Runs `body` under this lock, and then releases the lock by dropping the guard.
    ///
    /// # Errors
    /// The error of `body`, or [`ErrorKind::LockLost`] if the lock was lost before `body` returned.
    /// `body` is dropped as soon as the lock is lost.
    pub async fn run<T, E, F>(self, body: impl FnOnce(Held) -> F) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        let held_lock = &self.held_lock;
        // `scoped_body` is boxed, because every waiter's future would otherwise contain `body`, and
        // a few nested scopes would exceed the compiler's recursion limit.
        let scoped_body = Box::pin(async {
            tokio::select! {
                biased;
                loss = held_lock.lost() => Err(held_lock.create_lost_error(loss).into()),
                result = scope::run_in_scope(held_lock, async { body(held_lock.clone()).await }) => result,
            }
        });
        let value = scoped_body.await?;
        // A body that blocked or was paused may have continued after the loss without yielding.
        held_lock.ensure_held()?;
        Ok(value)
    }

    /// Converts a write guard into a read guard with the same fencing token. No other writer can
    /// acquire the lock in between.
    ///
    /// The call returns immediately. Other readers are granted the lock once the read node has
    /// replaced the write node in the background. If the owner has other write guards, the node is
    /// replaced when the last write guard is released.
    ///
    /// # Errors
    /// [`ErrorKind::LockLost`], or [`ErrorKind::InvalidInput`] if the guard does not belong to a
    /// read-write lock. In both cases the guard is released.
    pub fn downgrade(mut self) -> Result<Self> {
        self.ensure_held()?;
        let read_grant_ref = match &self.grant_refs[..] {
            [GrantRef { grant, .. }] if matches!(grant.kind, LockKind::Write | LockKind::Read) => {
                grant
                    .context()
                    .and_then(|context| grant.reenter_lock(context, Access::Shared))
            }
            _ => None,
        };
        let create_invalid_guard_error = || {
            let cause = format!(
                "only the guard of a read-write lock can be downgraded, but this guard has {} \
                 member(s), and the first is of kind {:?}",
                self.grant_refs.len(),
                self.grant_refs[0].grant.kind
            );
            Error::new(ErrorKind::InvalidInput, "downgrade", self.path(), cause)
        };
        let mut grant_ref = read_grant_ref.ok_or_else(create_invalid_guard_error)??;
        grant_ref.attachment = self.grant_refs[0].attachment.take();
        Ok(Self::new(vec![grant_ref], Some(self.owner())))
    }

    /// Splits this guard into one guard per lease or multi-lock member, so that each guard can be
    /// released separately.
    pub fn split(self) -> Vec<Self> {
        let into_guard = |(member, grant_ref): (Member, GrantRef)| {
            Self::new(vec![grant_ref], member.owner.as_ref())
        };
        self.into_members().into_iter().map(into_guard).collect()
    }

    /// Returns the longest remaining margin of the members. The loss of one member stops the work
    /// under all members, so the longest margin applies to each member.
    fn remaining_margin(&self) -> Duration {
        self.grant_refs
            .iter()
            .map(|grant_ref| grant_ref.grant.remaining_margin())
            .max()
            .unwrap_or_default()
    }

    /// Makes every `Held` of this guard report a loss, without deleting the node.
    pub(crate) fn mark_released(&self) {
        let _ = self
            .held_lock
            .0
            .final_loss
            .set(self.loss().unwrap_or(Loss::Released));
    }
}

impl Deref for Guard {
    type Target = Held;

    fn deref(&self) -> &Held {
        &self.held_lock
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.mark_released();
        let margin = self.remaining_margin();
        self.grant_refs
            .drain(..)
            .rev()
            .for_each(|grant_ref| drop(grant_ref.release_reference(margin)));
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.held_lock).finish()
    }
}

/// Simulates server events for a [custom guard](Guard::custom).
#[derive(Clone)]
pub struct GuardControl(Arc<ContenderNode>);

impl GuardControl {
    /// Marks the guard's lock as lost, with `loss` as the reason.
    pub fn lose(&self, loss: Loss) {
        self.0.record_loss(loss);
    }

    /// Requests that the holder release the lock.
    pub fn request_revocation(&self) {
        self.0.request_revocation();
    }
}

impl fmt::Debug for GuardControl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GuardControl")
            .field(&self.0.loss.get())
            .finish()
    }
}
