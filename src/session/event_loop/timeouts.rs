//! Derives a session's network timeouts from its session timeout and its round-trip time.

use std::time::Duration;

/// A handshake with TLS and SASL takes up to `HANDSHAKE_ROUND_TRIP_COUNT` round trips.
const HANDSHAKE_ROUND_TRIP_COUNT: u32 = 8;
/// Bounds how long an unresponsive server delays a reconnect, if the session timeout is long.
const MAX_SHORT_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const MIN_LONG_CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_LOOKUP_TIMEOUT: Duration = Duration::from_millis(100);
const INITIAL_RECONNECT_DELAY: Duration = Duration::from_millis(50);
/// Bounds the delay between a server's restart and the reconnect. A lower value would add load on a
/// server that is starting.
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(1);

pub(super) struct Timeouts {
    session_timeout: Duration,
    /// The lower of the last two samples, because a single slow response does not indicate a slow
    /// connection.
    round_trip_time: Duration,
    last_sample: Duration,
}

impl Timeouts {
    pub fn new(session_timeout: Duration) -> Self {
        Self {
            session_timeout,
            round_trip_time: Duration::ZERO,
            last_sample: Duration::ZERO,
        }
    }

    /// Caps `round_trip_time` at `session_timeout / 5`, because every lease expires at that
    /// latency.
    pub fn record_round_trip(&mut self, round_trip_time: Duration) {
        let sample = round_trip_time.min(self.session_timeout / 5);
        self.round_trip_time = sample.min(std::mem::replace(&mut self.last_sample, sample));
    }

    /// Records half of `handshake_duration` as the round-trip time, because a handshake takes at
    /// least two round trips.
    pub fn record_handshake(&mut self, handshake_duration: Duration) {
        self.last_sample = Duration::MAX;
        self.record_round_trip(handshake_duration / 2);
    }

    /// The maximum time that a pass over the servers waits for the results of name lookups.
    pub fn lookup_timeout(&self) -> Duration {
        MAX_LOOKUP_TIMEOUT.min(self.session_timeout / 64)
    }

    /// The maximum time to wait for a response. A longer timeout would let the lease expire before
    /// the session has moved to another server.
    pub fn read_timeout(&self) -> Duration {
        self.session_timeout / 8 + self.round_trip_time
    }

    /// Like `read_timeout`, for a request or response that can be large. The progress of its
    /// transfer is not observable.
    pub fn bulk_read_timeout(&self) -> Duration {
        self.session_timeout / 4 + self.round_trip_time
    }

    /// The timeout for a handshake at the last measured round-trip time.
    pub fn short_connect_timeout(&self) -> Duration {
        let base_timeout = MAX_SHORT_CONNECT_TIMEOUT.min(self.session_timeout / 8);
        base_timeout + self.round_trip_time * HANDSHAKE_ROUND_TRIP_COUNT
    }

    /// The timeout for a handshake at an unknown round-trip time.
    pub fn long_connect_timeout(&self) -> Duration {
        MIN_LONG_CONNECT_TIMEOUT
            .max(self.session_timeout / 8)
            .max(self.short_connect_timeout())
    }

    /// Returns the delay after `failed_pass_count` passes over all servers have failed. The jitter
    /// prevents the clients of a restarted server from connecting simultaneously.
    pub fn select_reconnect_delay(&self, failed_pass_count: u32) -> Duration {
        // Five doublings exceed `MAX_RECONNECT_DELAY`, and an unbounded exponent would overflow.
        let delay = INITIAL_RECONNECT_DELAY * 2u32.pow(failed_pass_count.saturating_sub(1).min(5));
        let delay = delay
            .min(MAX_RECONNECT_DELAY)
            .min(self.session_timeout / 16);
        delay.mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}
