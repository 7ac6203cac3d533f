//! Defines [`SessionLease`], an interval in which a session is proven alive.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::SetOnce;

use crate::clock;
use crate::error::{Error, ErrorKind};

/// A continuous interval in which a session is proven alive, from [`Session::lease`].
///
/// The lease is extended for as long as the session has an [`OwnedNode`] and the servers respond.
/// If the servers stop responding, the lease ends about a quarter of the session timeout before the
/// servers can expire the session. The end of a lease is permanent, even if the session stays
/// alive.
///
/// [`Session::lease`]: crate::session::Session::lease
/// [`OwnedNode`]: crate::session::OwnedNode
#[derive(Clone, Debug)]
pub struct SessionLease(Arc<LeaseState>);

#[derive(Debug)]
struct LeaseState {
    /// The end of the lease. After the lease has expired, `ends_at` is the time at which the expiry
    /// was detected.
    ends_at: Mutex<Duration>,
    end_reason: SetOnce<Error>,
    session_timeout: Duration,
    /// Whether a holder has observed the end of the lease. An idle session's lease expires without
    /// a holder.
    is_end_observed: AtomicBool,
}

/// Two leases are equal if they are the same interval of the same session.
impl PartialEq for SessionLease {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for SessionLease {}

impl SessionLease {
    pub(super) fn new(ends_at: Duration, session_timeout: Duration) -> Self {
        let is_end_observed = AtomicBool::new(false);
        Self(Arc::new(LeaseState {
            ends_at: Mutex::new(ends_at),
            end_reason: SetOnce::new(),
            session_timeout,
            is_end_observed,
        }))
    }

    /// Returns the reason why the lease has ended, if it has. This method reads the clock, so the
    /// result is correct immediately after a process pause.
    ///
    /// The error's kind is [`ErrorKind::ConnectionLoss`] if the lease expired, and otherwise
    /// describes how the session ended.
    pub fn end(&self) -> Option<&Error> {
        self.extend_lease(Duration::ZERO);
        self.0
            .end_reason
            .get()
            .inspect(|_| self.0.is_end_observed.store(true, Relaxed))
    }

    /// Resolves when the lease ends.
    pub async fn ended(&self) -> &Error {
        self.extend_lease(Duration::ZERO);
        let reason = self.0.end_reason.wait().await;
        self.0.is_end_observed.store(true, Relaxed);
        reason
    }

    /// Returns how much longer a grant's node must exist after this lease has expired. The result
    /// is zero if the lease has not ended, or has ended for another reason.
    ///
    /// A holder has a quarter of the session timeout to stop its work. If the client reconnects in
    /// that time, deleting the node would start the next holder early, which would break early loss
    /// notification.
    pub fn remaining_margin(&self) -> Duration {
        match self.0.end_reason.get() {
            Some(reason) if reason.kind() == ErrorKind::ConnectionLoss => {
                (*self.0.ends_at.lock() + self.0.session_timeout / 4).saturating_sub(clock::now())
            }
            _ => Duration::ZERO,
        }
    }

    pub(super) fn is_end_observed(&self) -> bool {
        self.0.is_end_observed.load(Relaxed)
    }

    /// Ends the lease with `reason`, unless the lease has already ended. A `reason` of kind
    /// `ConnectionLoss` starts the lease's margin.
    pub(super) fn terminate_lease(&self, reason: Error) {
        let mut ends_at = self.0.ends_at.lock();
        if !self.0.end_reason.initialized() {
            *ends_at = clock::now();
            let _ = self.0.end_reason.set(reason);
        }
    }

    /// Extends the lease to at least `new_ends_at` and returns the remaining lease, or returns
    /// `None` if the lease has ended. The clock is read under the lock, so that no reader observes
    /// an ended lease become valid again.
    pub(super) fn extend_lease(&self, new_ends_at: Duration) -> Option<Duration> {
        let mut ends_at = self.0.ends_at.lock();
        let now = clock::now();
        if self.0.end_reason.initialized() {
            return None;
        }
        if now >= *ends_at {
            *ends_at = now;
            let message = format!(
                "the session lease expired: the servers did not confirm the session within 3/4 of \
                 the session timeout ({:?})",
                self.0.session_timeout
            );
            let _ = self
                .0
                .end_reason
                .set(Error::without_path(ErrorKind::ConnectionLoss, message));
            return None;
        }
        *ends_at = new_ends_at.max(*ends_at);
        Some(*ends_at - now)
    }
}
