//! A grant of a lock, and the reference count of the guards that share it.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::Either;
use parking_lot::Mutex;
use zk_curator::session::{OwnedNode, Session, SessionLease};
use zk_curator::{ErrorKind, LockKind, Result};

use super::margin::release_after_margin;
use super::{FencingToken, Loss, metrics};
use crate::common::RecipeContext;
use crate::lock_queue::{ContenderNode, QueueGrant, QueueHandle, is_exclusive};

pub(crate) struct Grant {
    queue_handle: QueueHandle,
    pub token: FencingToken,
    pub kind: LockKind,
    /// The grant's recipe context and session, or `None` for a custom guard.
    pub origin: Option<GrantOrigin>,
    granted_at: Instant,
    ref_counts: Mutex<RefCounts>,
}

pub(crate) struct GrantOrigin {
    pub context: RecipeContext,
    pub session: Session,
    lease: SessionLease,
}

/// Whether a reference to a grant allows writing, or only reading.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Exclusive,
    Shared,
}

impl Access {
    pub fn from_kind(kind: LockKind) -> Self {
        if is_exclusive(kind) {
            Self::Exclusive
        } else {
            Self::Shared
        }
    }
}

#[derive(Default)]
struct RefCounts {
    exclusive_count: usize,
    shared_count: usize,
}

impl RefCounts {
    fn count_mut(&mut self, access: Access) -> &mut usize {
        match access {
            Access::Exclusive => &mut self.exclusive_count,
            Access::Shared => &mut self.shared_count,
        }
    }
}

impl Grant {
    pub fn context(&self) -> Option<&RecipeContext> {
        self.origin.as_ref().map(|origin| &origin.context)
    }

    pub fn lease(&self) -> Option<&SessionLease> {
        self.origin.as_ref().map(|origin| &origin.lease)
    }

    pub fn contender_node(&self) -> &Arc<ContenderNode> {
        self.queue_handle.contender_node()
    }

    /// The holder's node, or `None` after the release and for a custom guard.
    pub fn node(&self) -> Option<Arc<OwnedNode>> {
        self.contender_node().node()
    }

    pub fn record_loss(&self, loss: Loss) {
        self.contender_node().record_loss(loss);
    }

    /// Sends the delete of the holder's node, and returns a future for its result.
    pub fn delete_node(&self) -> Option<impl Future<Output = Result<()>> + Send + use<>> {
        self.queue_handle.release_node()
    }

    pub fn loss(&self) -> Option<Loss> {
        if !self.contender_node().loss.initialized()
            && let Some(reason) = self.lease().and_then(SessionLease::end)
        {
            self.record_loss(Loss::from_lease_end(reason));
        }
        self.contender_node().loss.get().copied()
    }

    /// How much longer the node must remain after a loss, so that the holder's work can stop.
    pub fn remaining_margin(&self) -> Duration {
        match &self.origin {
            Some(origin) if self.loss() == Some(Loss::Unconfirmed) => {
                origin.lease.remaining_margin()
            }
            _ => Duration::ZERO,
        }
    }

    pub fn ref_count(&self) -> usize {
        let ref_counts = self.ref_counts.lock();
        ref_counts.exclusive_count + ref_counts.shared_count
    }

    pub fn is_exclusive(&self) -> bool {
        self.ref_counts.lock().exclusive_count > 0
    }

    /// Returns another reference to this grant, or `None` if the last reference has been released.
    pub fn reenter_lock(
        self: &Arc<Self>,
        context: &RecipeContext,
        access: Access,
    ) -> Option<Result<GrantRef>> {
        let mut ref_counts = self.ref_counts.lock();
        if ref_counts.exclusive_count + ref_counts.shared_count == 0 {
            None
        } else if let Some(loss) = self.loss() {
            Some(Err(context.create_acquire_error(
                ErrorKind::LockLost,
                format!("the owner has lost the lock: {loss}"),
            )))
        } else if access == Access::Exclusive && ref_counts.exclusive_count == 0 {
            Some(Err(super::owner::create_upgrade_error(context)))
        } else {
            *ref_counts.count_mut(access) += 1;
            Some(Ok(GrantRef {
                grant: self.clone(),
                access,
                is_counted: true,
                blocks_local_waiter: false,
                attachment: None,
            }))
        }
    }
}

/// One guard's counted reference to a grant. Releasing the last reference deletes the node, and
/// releasing the last exclusive reference downgrades the grant.
pub(crate) struct GrantRef {
    pub grant: Arc<Grant>,
    pub access: Access,
    is_counted: bool,
    /// Whether this grant blocked another contender of its session when it was granted.
    pub blocks_local_waiter: bool,
    /// A value that is retained until this reference is dropped.
    pub attachment: Option<Arc<dyn Any + Send + Sync>>,
}

impl GrantRef {
    pub fn from_queue_grant(
        context: &RecipeContext,
        kind: LockKind,
        requested_at: Instant,
        QueueGrant {
            queue_handle,
            session,
            lease,
            czxid,
            has_local_successor,
            ..
        }: QueueGrant,
    ) -> Self {
        metrics::record_grant(kind, requested_at);
        tracing::debug!(path = ?context.path, token = czxid, "lock granted");
        let origin = GrantOrigin {
            context: context.clone(),
            session,
            lease,
        };
        let mut grant_ref = Self::with_new_grant(queue_handle, czxid.into(), kind, Some(origin));
        // A reader's successor is usually another reader, which is granted with it.
        grant_ref.blocks_local_waiter = has_local_successor && kind != LockKind::Read;
        grant_ref
    }

    pub fn new_custom(contender_node: Arc<ContenderNode>, token: FencingToken) -> Self {
        Self::with_new_grant(
            QueueHandle::without_queue(contender_node),
            token,
            LockKind::Lock,
            None,
        )
    }

    fn with_new_grant(
        queue_handle: QueueHandle,
        token: FencingToken,
        kind: LockKind,
        origin: Option<GrantOrigin>,
    ) -> Self {
        let access = Access::from_kind(kind);
        let mut ref_counts = RefCounts::default();
        *ref_counts.count_mut(access) = 1;
        let grant = Arc::new(Grant {
            queue_handle,
            token,
            kind,
            origin,
            granted_at: Instant::now(),
            ref_counts: Mutex::new(ref_counts),
        });
        Self {
            grant,
            access,
            is_counted: true,
            blocks_local_waiter: false,
            attachment: None,
        }
    }

    /// Releases this reference. If no other reference remains, deletes the node after `margin` and
    /// returns a future for the result.
    pub fn release_reference(
        mut self,
        margin: Duration,
    ) -> Option<impl Future<Output = Result<()>> + Send + use<>> {
        self.decrement_ref_count(margin)
    }

    fn decrement_ref_count(
        &mut self,
        margin: Duration,
    ) -> Option<impl Future<Output = Result<()>> + Send + use<>> {
        if !std::mem::take(&mut self.is_counted) {
            return None;
        }
        let grant = &self.grant;
        let mut ref_counts = grant.ref_counts.lock();
        *ref_counts.count_mut(self.access) -= 1;
        match (ref_counts.exclusive_count, grant.context()) {
            (0, context) if ref_counts.shared_count == 0 => {
                let loss = grant.loss();
                tracing::debug!(path = ?context, token = %grant.token, ?loss, "lock released");
                metrics::record_release(grant.kind, grant.granted_at, loss);
                return match &grant.origin {
                    Some(origin) if !margin.is_zero() => {
                        Some(Either::Left(release_after_margin(margin, grant, origin)))
                    }
                    _ => grant.delete_node().map(Either::Right),
                };
            }
            // Waiters expect only a write node to be replaced by a read node, so a mutex node is
            // not downgraded. A lost writer's node is not downgraded while `margin` is nonzero.
            (0, Some(context))
                if self.access == Access::Exclusive
                    && grant.kind == LockKind::Write
                    && margin.is_zero() =>
            {
                grant.queue_handle.request_downgrade(context.data.clone());
            }
            _ => {}
        }
        None
    }
}

impl Drop for GrantRef {
    fn drop(&mut self) {
        if self.is_counted {
            drop(self.decrement_ref_count(self.grant.remaining_margin()));
        }
    }
}
