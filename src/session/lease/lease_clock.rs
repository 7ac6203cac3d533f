//! Computes the time until which a session is proven alive. `docs/sessions.md` has the proof.
//!
//! A response alone does not prove that the session is alive, because a follower reports its
//! sessions to the leader only with the next quorum ping. A write that is sent at least one
//! heartbeat interval later and commits proves that the follower sent that report.
//! `VerifiedClock` then proves that the leader received the report.

use std::collections::VecDeque;
use std::time::Duration;

/// The maximum number of a busy session's writes that are kept as samples per heartbeat interval.
const SAMPLES_PER_INTERVAL: u32 = 8;

/// Returns the time between heartbeats, which is also the time allowed for a follower to report a
/// request to the leader.
pub(crate) fn compute_heartbeat_interval(session_timeout: Duration) -> Duration {
    session_timeout / 16
}

fn compute_lease_duration(session_timeout: Duration) -> Duration {
    session_timeout * 3 / 4
}

/// Returns the minimum remaining lease with heartbeats alone, on a connection without latency.
fn compute_steady_state_lease(session_timeout: Duration) -> Duration {
    compute_lease_duration(session_timeout) - 2 * compute_heartbeat_interval(session_timeout)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RequestOrigin {
    Heartbeat,
    Caller,
}

/// The kind of request that a successful response acknowledges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ResponseKind {
    Committed,
    Read,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct LeaseClock {
    session_timeout: Duration,
    /// The current connection's samples, newest first, ending with the newest sample that can be
    /// confirmed.
    samples: VecDeque<HeartbeatSample>,
    pub ends_at: Duration,
}

/// A heartbeat or a committed write that a server has acknowledged.
#[derive(Clone, Debug, PartialEq, Hash)]
struct HeartbeatSample {
    sent_at: Duration,
    /// A committed write that was sent at or after `confirmable_at` confirms the sample.
    confirmable_at: Duration,
}

impl LeaseClock {
    /// The lease starts at `connect_sent_at`, because opening a session is itself a write that the
    /// leader processes.
    pub fn new(session_timeout: Duration, connect_sent_at: Duration) -> Self {
        Self {
            session_timeout,
            samples: VecDeque::new(),
            ends_at: connect_sent_at + compute_lease_duration(session_timeout),
        }
    }

    /// Records a successful response, received at `now`, to a request sent at `sent_at`. The
    /// responses of one connection must be recorded in order.
    pub fn record_response(
        &mut self,
        sent_at: Duration,
        now: Duration,
        origin: RequestOrigin,
        kind: ResponseKind,
    ) {
        let is_heartbeat = origin == RequestOrigin::Heartbeat;
        let is_committed = kind == ResponseKind::Committed;
        if let Some(confirmable_index) = self
            .samples
            .iter()
            .position(|sample| sample.confirmable_at <= sent_at)
        {
            self.samples.truncate(confirmable_index + 1);
            if is_committed {
                self.ends_at = self.ends_at.max(
                    self.samples[confirmable_index].sent_at
                        + compute_lease_duration(self.session_timeout),
                );
            }
        }
        let interval = compute_heartbeat_interval(self.session_timeout);
        let sample = HeartbeatSample {
            sent_at,
            confirmable_at: now + interval,
        };
        let has_min_sample_spacing = |previous_sample: &HeartbeatSample| {
            previous_sample.confirmable_at + interval / SAMPLES_PER_INTERVAL
                <= sample.confirmable_at
        };
        if is_heartbeat || (is_committed && self.samples.front().is_none_or(has_min_sample_spacing))
        {
            self.samples.push_front(sample);
        }
    }

    /// Whether a write sent at `now` would confirm a sample.
    pub fn can_confirm_sample(&self, now: Duration) -> bool {
        self.samples
            .iter()
            .any(|sample| sample.confirmable_at <= now)
    }

    /// Returns how long the next heartbeat can be delayed, because the session's own writes have
    /// replaced that heartbeat.
    ///
    /// The delay lasts until one of those writes is confirmable, and never leaves less of the lease
    /// than heartbeats alone would.
    pub fn compute_heartbeat_delay(&self, now: Duration) -> Option<Duration> {
        let sample = self.samples.iter().find(|sample| {
            sample.confirmable_at + compute_steady_state_lease(self.session_timeout) <= self.ends_at
        })?;
        (now < sample.confirmable_at).then(|| sample.confirmable_at - now)
    }

    /// Returns the remaining lease that a grant requires.
    ///
    /// With session timeout T, T/2 covers an outage of T/6, another T/6 for the reconnect's
    /// timeouts, and a heartbeat interval before and after: 2 T/6 + 2 T/16 < T/2.
    ///
    /// A renewal spans three round trips, which shorten the steady-state lease. On a slow
    /// connection no grant retains T/2, so requiring T/2 would block the queue forever. The minimum
    /// of two heartbeat intervals prevents a lease that is in use from expiring undetected between
    /// two deadline checks.
    pub fn compute_min_lease_for_grant(&self) -> Duration {
        let interval = compute_heartbeat_interval(self.session_timeout);
        let round_trip_times = self
            .samples
            .iter()
            .map(|sample| (sample.confirmable_at - interval).saturating_sub(sample.sent_at));
        // A single slow response is not evidence of a slow connection.
        let round_trip_time = round_trip_times
            .min()
            .filter(|_| self.samples.len() > 1)
            .unwrap_or_default();
        compute_steady_state_lease(self.session_timeout)
            .saturating_sub(3 * round_trip_time)
            .clamp(2 * interval, self.session_timeout / 2)
    }

    /// Discards the samples, because the previous server may have failed before it reported them.
    pub fn record_disconnect(&mut self) {
        self.samples.clear();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::arbitrary::any;
    use proptest::strategy::Strategy;
    use proptest::test_runner::{Config as ProptestConfig, RngSeed};
    use proptest::{collection, prop_assert, prop_assert_eq, prop_oneof, proptest};

    use super::RequestOrigin::{Caller, Heartbeat};
    use super::ResponseKind::{Committed, Read};
    use super::{LeaseClock, RequestOrigin, ResponseKind, SAMPLES_PER_INTERVAL};

    const SESSION_TIMEOUT: Duration = from_millis(16_000);
    const HEARTBEAT_INTERVAL: Duration = from_millis(1_000);

    const fn from_millis(duration_ms: u64) -> Duration {
        Duration::from_millis(duration_ms)
    }

    #[test]
    fn heartbeat_is_confirmed_only_by_later_write_on_same_connection() {
        let mut clock = LeaseClock::new(SESSION_TIMEOUT, from_millis(0));
        clock.record_response(from_millis(1_000), from_millis(1_010), Heartbeat, Read);
        clock.record_response(from_millis(2_009), from_millis(2_010), Caller, Committed);
        assert_eq!(clock.ends_at, from_millis(12_000));
        clock.record_response(from_millis(2_010), from_millis(2_020), Heartbeat, Committed);
        assert_eq!(clock.ends_at, from_millis(13_000));
        clock.record_disconnect();
        clock.record_response(from_millis(5_000), from_millis(5_010), Caller, Committed);
        assert_eq!(clock.ends_at, from_millis(13_000));
    }

    #[test]
    fn sample_is_confirmable_one_interval_after_its_response() {
        let mut clock = LeaseClock::new(SESSION_TIMEOUT, from_millis(0));
        clock.record_response(from_millis(1_000), from_millis(1_010), Heartbeat, Read);
        assert!(!clock.can_confirm_sample(from_millis(2_009)));
        assert!(clock.can_confirm_sample(from_millis(2_010)));
    }

    #[test]
    fn heartbeat_delay_ends_when_own_write_is_confirmable() {
        let mut clock = LeaseClock::new(SESSION_TIMEOUT, from_millis(0));
        clock.record_response(from_millis(500), from_millis(510), Caller, Committed);
        assert_eq!(
            clock.compute_heartbeat_delay(from_millis(1_509)),
            Some(from_millis(1))
        );
        assert_eq!(clock.compute_heartbeat_delay(from_millis(1_510)), None);
    }

    #[test]
    fn min_lease_for_grant_ignores_single_slow_response() {
        let mut clock = LeaseClock::new(SESSION_TIMEOUT, from_millis(0));
        for (sent_at, received_at) in [(1_000, 3_000), (4_000, 4_010), (5_010, 7_000)] {
            clock.record_response(
                from_millis(sent_at),
                from_millis(received_at),
                Heartbeat,
                Committed,
            );
            assert_eq!(clock.compute_min_lease_for_grant(), SESSION_TIMEOUT / 2);
        }
    }

    #[test]
    fn min_lease_for_grant_falls_to_two_intervals_on_slow_connection() {
        for (round_trip_ms, expected_lease_ms) in [(600, 8_000), (1_000, 7_000), (3_000, 2_000)] {
            let mut clock = LeaseClock::new(SESSION_TIMEOUT, from_millis(0));
            for sent_at in [0, 5_000] {
                clock.record_response(
                    from_millis(sent_at),
                    from_millis(sent_at + round_trip_ms),
                    Heartbeat,
                    Committed,
                );
            }
            assert_eq!(
                clock.compute_min_lease_for_grant(),
                from_millis(expected_lease_ms)
            );
        }
    }

    /// Simulates a holder whose writes are `write_intervals_ms` milliseconds apart, and that sends
    /// a heartbeat whenever one is due.
    fn simulate_holder(write_intervals_ms: &[u64], latency: Duration) -> HolderRun {
        let mut clock = LeaseClock::new(SESSION_TIMEOUT, from_millis(0));
        let mut heartbeat_times = Vec::new();
        let mut min_remaining_lease = SESSION_TIMEOUT;
        let mut send_write = |clock: &mut LeaseClock, sent_at, origin| {
            min_remaining_lease =
                min_remaining_lease.min(clock.ends_at.saturating_sub(sent_at + latency));
            clock.record_response(sent_at, sent_at + latency, origin, Committed);
            assert!(clock.samples.len() <= 2 * SAMPLES_PER_INTERVAL as usize);
        };
        let mut next_heartbeat_at = HEARTBEAT_INTERVAL;
        let mut write_at = from_millis(0);
        for &interval_ms in write_intervals_ms {
            write_at += from_millis(interval_ms);
            while next_heartbeat_at <= write_at {
                send_write(&mut clock, next_heartbeat_at, Heartbeat);
                heartbeat_times.push(next_heartbeat_at);
                next_heartbeat_at += latency + HEARTBEAT_INTERVAL;
            }
            send_write(&mut clock, write_at, Caller);
            let now = write_at + latency;
            if let Some(delay) = clock
                .compute_heartbeat_delay(now)
                .filter(|_| now < next_heartbeat_at)
            {
                next_heartbeat_at = next_heartbeat_at.max(now + delay);
            }
        }
        HolderRun {
            heartbeat_times,
            min_remaining_lease,
        }
    }

    struct HolderRun {
        heartbeat_times: Vec<Duration>,
        /// The shortest remaining lease at any response.
        min_remaining_lease: Duration,
    }

    /// One simulated request and its response.
    #[derive(Debug)]
    struct Exchange {
        follows_disconnect: bool,
        origin: RequestOrigin,
        kind: ResponseKind,
        idle_time: Duration,
        latency: Duration,
    }

    fn generate_exchange() -> impl Strategy<Value = Exchange> {
        (0..8u8, any::<(bool, bool)>(), 0..1_500u64, 0..500u64).prop_map(
            |(disconnect_selector, (is_heartbeat, is_committed), idle_time, latency)| Exchange {
                follows_disconnect: disconnect_selector == 0,
                origin: if is_heartbeat { Heartbeat } else { Caller },
                kind: if is_committed { Committed } else { Read },
                idle_time: from_millis(idle_time),
                latency: from_millis(latency),
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// Models a leader that is notified of a request only if the follower stays connected for
        /// one heartbeat interval after it.
        #[test]
        fn lease_ends_quarter_timeout_before_session_can_expire(
            exchanges in collection::vec(generate_exchange(), 0..60),
        ) {
            let mut clock = LeaseClock::new(SESSION_TIMEOUT, from_millis(0));
            let mut now = from_millis(0);
            let mut leader_updated_at = from_millis(0);
            let mut unreported_samples = Vec::new();
            for Exchange { follows_disconnect, origin, kind, idle_time, latency } in exchanges {
                let sent_at = now + idle_time;
                now = sent_at + latency;
                if follows_disconnect {
                    clock.record_disconnect();
                    unreported_samples.clear();
                }
                clock.record_response(sent_at, now, origin, kind);
                let reported_samples = unreported_samples.iter().filter(|(_, received_at)| {
                    kind == Committed && *received_at + HEARTBEAT_INTERVAL <= sent_at
                });
                leader_updated_at = reported_samples
                    .map(|(sent_at, _)| *sent_at)
                    .fold(leader_updated_at, Duration::max);
                let is_sample = origin == Heartbeat || kind == Committed;
                unreported_samples.extend(is_sample.then_some((sent_at, now)));
                prop_assert!(
                    clock.ends_at + SESSION_TIMEOUT / 4 <= leader_updated_at + SESSION_TIMEOUT
                );
            }
        }

        #[test]
        fn own_writes_neither_shorten_lease_nor_add_heartbeats(
            write_intervals_ms in collection::vec(
                prop_oneof![8 => 0..200u64, 4 => 0..1_000u64, 1 => 0..5_000u64],
                0..200,
            ),
            latency in (0..200u64).prop_map(from_millis),
        ) {
            let HolderRun { heartbeat_times, min_remaining_lease } =
                simulate_holder(&write_intervals_ms, latency);
            let idle_holder = simulate_holder(&[60_000], latency);
            prop_assert!(min_remaining_lease >= idle_holder.min_remaining_lease);
            prop_assert!(
                heartbeat_times.windows(2).all(|pair| pair[0] + HEARTBEAT_INTERVAL <= pair[1])
            );
        }

        #[test]
        fn lease_meets_min_lease_for_grant_at_constant_latency(
            latency in (0..2_600u64).prop_map(from_millis),
        ) {
            let mut clock = LeaseClock::new(SESSION_TIMEOUT, from_millis(0));
            let mut sent_at = from_millis(0);
            for heartbeat_index in 0..5 {
                let received_at = sent_at + latency;
                prop_assert!(
                    heartbeat_index < 2
                        || clock.ends_at >= received_at + clock.compute_min_lease_for_grant()
                );
                clock.record_response(sent_at, received_at, Heartbeat, Committed);
                sent_at = received_at + HEARTBEAT_INTERVAL;
            }
        }

        #[test]
        fn holder_sends_no_heartbeat_during_frequent_writes(
            write_intervals_ms in collection::vec(1..200u64, 200),
        ) {
            prop_assert_eq!(simulate_holder(&write_intervals_ms, from_millis(2)).heartbeat_times, []);
        }
    }
}
