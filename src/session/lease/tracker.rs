//! Derives session leases from a session's responses.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::SessionLease;
use super::lease_clock::{RequestOrigin, ResponseKind, compute_heartbeat_interval};
use super::verified_clock::VerifiedClock;
use crate::clock;
use crate::error::{Error, Result};
use crate::session::status::StatusTracker;

pub(crate) struct LeaseTracker {
    status: Arc<StatusTracker>,
    state: Mutex<TrackerState>,
    renewal_notifier: Notify,
    renewal_count: AtomicUsize,
}

struct TrackerState {
    clock: VerifiedClock,
    lease: SessionLease,
    /// Earlier leases whose margin has not elapsed.
    expired_leases: Vec<SessionLease>,
    /// The end of a margin that `delay_close` has set for a grant lost on another session.
    earliest_close_at: Duration,
    last_response_at: Duration,
    /// Whether the lease has been revoked, after which no new lease may start.
    is_revoked: bool,
}

impl LeaseTracker {
    pub fn new(status: Arc<StatusTracker>) -> Self {
        let session_timeout = status.parameters().timeout;
        let clock = VerifiedClock::new(session_timeout, status.parameters().connect_sent_at);
        let lease = SessionLease::new(clock.ends_at, session_timeout);
        let state = TrackerState {
            clock,
            lease,
            expired_leases: Vec::new(),
            earliest_close_at: Duration::ZERO,
            last_response_at: clock::now(),
            is_revoked: false,
        };
        Self {
            status,
            renewal_count: AtomicUsize::new(0),
            state: Mutex::new(state),
            renewal_notifier: Notify::new(),
        }
    }

    fn session_timeout(&self) -> Duration {
        self.status.parameters().timeout
    }

    /// The number of [`LeaseRenewal`]s, which approximates the number of the session's owned nodes.
    pub fn renewal_count(&self) -> usize {
        self.renewal_count.load(Relaxed)
    }

    /// Returns the current lease, unless the session is disconnected or read-only, or the remaining
    /// lease is below `compute_min_lease_for_grant`.
    pub fn current_lease(&self) -> Option<SessionLease> {
        let lease = {
            let state = self.state.lock();
            let remaining_lease = state.lease.extend_lease(Duration::ZERO)?;
            (remaining_lease >= state.clock.unverified_clock.compute_min_lease_for_grant())
                .then(|| state.lease.clone())
        };
        lease.filter(|_| self.status.is_connected() && !self.status.parameters().is_read_only())
    }

    pub async fn wait_for_lease(&self) -> Result<SessionLease> {
        loop {
            let renewal_notification = pin!(self.renewal_notifier.notified());
            self.status.wait_until_connected().await?;
            if let Some(lease) = self.current_lease() {
                return Ok(lease);
            }
            tokio::select! {
                () = renewal_notification => {}
                () = self.status.wait_until_disconnected() => {}
            }
        }
    }

    /// Whether there is a lease, or the next write can confirm a heartbeat. After a reconnect
    /// without a lease, obtaining a lease takes three heartbeats.
    pub fn is_lease_obtainable(&self) -> bool {
        self.current_lease().is_some()
            || self
                .state
                .lock()
                .clock
                .unverified_clock
                .can_confirm_sample(clock::now())
    }

    pub fn record_response(&self, sent_at: Duration, origin: RequestOrigin, kind: ResponseKind) {
        let state = &mut *self.state.lock();
        state.last_response_at = clock::now();
        let previous_ends_at = state.clock.ends_at;
        state
            .clock
            .record_response(sent_at, state.last_response_at, origin, kind);
        if state.clock.ends_at > previous_ends_at && !state.is_revoked {
            if state.lease.extend_lease(state.clock.ends_at).is_none() {
                let new_lease = SessionLease::new(state.clock.ends_at, self.session_timeout());
                state
                    .expired_leases
                    .push(std::mem::replace(&mut state.lease, new_lease));
                state
                    .expired_leases
                    .retain(|lease| !lease.remaining_margin().is_zero());
            }
            self.renewal_notifier.notify_waiters();
        }
    }

    pub fn compute_heartbeat_delay(&self) -> Option<Duration> {
        self.state
            .lock()
            .clock
            .unverified_clock
            .compute_heartbeat_delay(clock::now())
    }

    /// Whether the session needs its lease, and a heartbeat must verify a renewal immediately.
    pub fn needs_verification(&self, now: Duration) -> bool {
        self.renewal_count() > 0 && self.state.lock().clock.needs_verification(now)
    }

    pub fn has_pending_renewal(&self) -> bool {
        self.state.lock().clock.has_pending_renewal()
    }

    /// Whether the session needs its lease, and that lease ends within `duration`.
    pub fn needs_renewal_within(&self, duration: Duration) -> bool {
        self.renewal_count() > 0 && self.state.lock().clock.ends_at < clock::now() + duration
    }

    pub fn record_disconnect(&self) {
        self.state.lock().clock.record_disconnect();
    }

    /// Ends the lease with `reason`, and prevents any new lease from starting.
    pub fn revoke_lease(&self, reason: Error) {
        let mut state = self.state.lock();
        state.is_revoked = true;
        state.lease.terminate_lease(reason);
    }

    /// Ends the session. The lease ends first, so that no grant outlives the session. A second call
    /// does not replace `reason`.
    pub fn end_session(&self, reason: Error) {
        self.revoke_lease(reason.clone());
        self.status.set_status(Err(reason));
    }

    /// Returns the longest [`SessionLease::remaining_margin`] among the leases whose end a holder
    /// has observed, or the remaining delay from `delay_close` if that delay is longer.
    pub fn remaining_margin(&self) -> Duration {
        let state = self.state.lock();
        let leases = state.expired_leases.iter().chain([&state.lease]);
        let observed_leases = leases.filter(|lease| lease.is_end_observed());
        observed_leases.map(SessionLease::remaining_margin).fold(
            state.earliest_close_at.saturating_sub(clock::now()),
            Duration::max,
        )
    }

    pub fn delay_close(&self, delay: Duration) {
        let mut state = self.state.lock();
        state.earliest_close_at = state
            .earliest_close_at
            .max(clock::now().saturating_add(delay));
    }

    /// Returns the time after which the session is abandoned if no response arrives.
    pub fn time_until_session_timeout(&self) -> Duration {
        (self.state.lock().last_response_at + self.session_timeout()).saturating_sub(clock::now())
    }

    /// Ends the lease if it has expired. Returns the delay until the next check, or `None` if no
    /// response has arrived for the session timeout.
    pub fn check_deadlines(&self) -> Option<Duration> {
        let remaining_lease = self
            .state
            .lock()
            .lease
            .extend_lease(Duration::ZERO)
            .unwrap_or(Duration::MAX);
        let remaining_session_time = self.time_until_session_timeout();
        (!remaining_session_time.is_zero()).then(|| {
            compute_heartbeat_interval(self.session_timeout())
                .min(remaining_lease)
                .min(remaining_session_time)
        })
    }
}

/// While a `LeaseRenewal` exists, the session sends its heartbeats as writes, which renew its
/// lease.
pub(crate) struct LeaseRenewal(Arc<LeaseTracker>);

impl LeaseRenewal {
    pub fn new(tracker: &Arc<LeaseTracker>) -> Self {
        tracker.renewal_count.fetch_add(1, Relaxed);
        Self(tracker.clone())
    }
}

impl Drop for LeaseRenewal {
    fn drop(&mut self) {
        self.0.renewal_count.fetch_sub(1, Relaxed);
    }
}
