//! Applies a renewal of a `LeaseClock` after the leader has received the follower's report.
//!
//! The write that confirms a heartbeat proves only that the follower has sent its report. If the
//! leader's ping was delayed, the report was sent after the confirming write, and can still be
//! lost. A follower's packets arrive in order, so the commit of one more write verifies the
//! delivery.

use std::time::Duration;

use super::lease_clock::{LeaseClock, RequestOrigin, ResponseKind, compute_heartbeat_interval};

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct VerifiedClock {
    heartbeat_interval: Duration,
    /// `unverified_clock.ends_at` includes the renewals that no write has verified yet.
    pub unverified_clock: LeaseClock,
    pending_renewal: Option<PendingRenewal>,
    pub ends_at: Duration,
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct PendingRenewal {
    ends_at: Duration,
    /// A committed write that was sent after `confirmed_at` verifies the renewal. An equal send
    /// time does not prove that the write was sent after the confirming response.
    confirmed_at: Duration,
}

impl VerifiedClock {
    pub fn new(session_timeout: Duration, connect_sent_at: Duration) -> Self {
        let unverified_clock = LeaseClock::new(session_timeout, connect_sent_at);
        Self {
            heartbeat_interval: compute_heartbeat_interval(session_timeout),
            ends_at: unverified_clock.ends_at,
            unverified_clock,
            pending_renewal: None,
        }
    }

    /// Records a successful response, received at `now`, to a request sent at `sent_at`, as
    /// [`LeaseClock::record_response`] does.
    pub fn record_response(
        &mut self,
        sent_at: Duration,
        now: Duration,
        origin: RequestOrigin,
        kind: ResponseKind,
    ) {
        if let Some(renewal) = self
            .pending_renewal
            .take_if(|renewal| kind == ResponseKind::Committed && renewal.confirmed_at < sent_at)
        {
            self.ends_at = renewal.ends_at;
        }
        self.unverified_clock
            .record_response(sent_at, now, origin, kind);
        // A newer renewal does not replace a pending renewal, because a stream of pipelined writes
        // would then verify no renewal.
        if self.pending_renewal.is_none() && self.unverified_clock.ends_at > self.ends_at {
            self.pending_renewal = Some(PendingRenewal {
                ends_at: self.unverified_clock.ends_at,
                confirmed_at: now,
            });
        }
    }

    /// Whether a write should be sent at `now` to verify a renewal, because the remaining lease at
    /// `now + heartbeat_interval` would be below `compute_min_lease_for_grant()`.
    pub fn needs_verification(&self, now: Duration) -> bool {
        self.has_pending_renewal()
            && self.ends_at
                < now
                    + self.heartbeat_interval
                    + self.unverified_clock.compute_min_lease_for_grant()
    }

    pub fn has_pending_renewal(&self) -> bool {
        self.pending_renewal.is_some()
    }

    /// Discards the unverified renewals, because a write on another connection cannot verify a
    /// renewal.
    pub fn record_disconnect(&mut self) {
        self.unverified_clock.record_disconnect();
        self.unverified_clock.ends_at = self.ends_at;
        self.pending_renewal = None;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::RequestOrigin::{Caller, Heartbeat};
    use super::ResponseKind::{Committed, Read};
    use super::VerifiedClock;

    const SESSION_TIMEOUT: Duration = from_millis(16_000);

    const fn from_millis(duration_ms: u64) -> Duration {
        Duration::from_millis(duration_ms)
    }

    #[test]
    fn idle_client_needs_verification_after_first_write() {
        let mut clock = VerifiedClock::new(SESSION_TIMEOUT, from_millis(0));
        clock.record_response(from_millis(20_000), from_millis(20_010), Heartbeat, Read);
        assert!(!clock.needs_verification(from_millis(20_010)));
        clock.record_response(from_millis(21_010), from_millis(21_020), Caller, Committed);
        assert!(clock.needs_verification(from_millis(21_020)));
        // The next write may have been sent before the response to the confirming write.
        clock.record_response(from_millis(21_020), from_millis(21_029), Caller, Committed);
        assert_eq!(clock.ends_at, from_millis(12_000));
        clock.record_response(
            from_millis(21_021),
            from_millis(21_030),
            Heartbeat,
            Committed,
        );
        assert_eq!(clock.ends_at, from_millis(32_000));
        assert!(!clock.needs_verification(from_millis(21_030)));
    }

    #[test]
    fn lease_retains_half_of_session_timeout_with_regular_heartbeats() {
        let round_trip_time = SESSION_TIMEOUT / 80;
        let mut clock = VerifiedClock::new(SESSION_TIMEOUT, from_millis(0));
        let mut now = from_millis(0);
        for _ in 0..20 {
            let sent_at = now + clock.heartbeat_interval;
            now = sent_at + round_trip_time;
            assert!(clock.ends_at >= now + SESSION_TIMEOUT / 2);
            clock.record_response(sent_at, now, Heartbeat, Committed);
            assert!(!clock.needs_verification(now));
        }
    }

    fn create_clock_with_pending_renewal() -> VerifiedClock {
        let mut clock = VerifiedClock::new(SESSION_TIMEOUT, from_millis(0));
        clock.record_response(from_millis(1_000), from_millis(1_010), Heartbeat, Read);
        clock.record_response(from_millis(2_010), from_millis(2_020), Caller, Committed);
        assert!(clock.has_pending_renewal());
        clock
    }

    #[test]
    fn verification_is_due_one_interval_before_lease_falls_below_half() {
        let clock = create_clock_with_pending_renewal();
        let due_at = clock.ends_at - SESSION_TIMEOUT / 2 - clock.heartbeat_interval;
        assert!(!clock.needs_verification(due_at));
        assert!(clock.needs_verification(due_at + from_millis(1)));
    }

    #[test]
    fn renewal_is_not_verified_on_another_connection() {
        let mut clock = create_clock_with_pending_renewal();
        let previous_end = clock.ends_at;
        clock.record_disconnect();
        clock.record_response(from_millis(2_100), from_millis(2_110), Caller, Committed);
        clock.record_response(from_millis(2_200), from_millis(2_210), Caller, Committed);
        assert_eq!(clock.ends_at, previous_end);
    }
}
