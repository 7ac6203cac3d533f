//! Implements Curator's retry policies, with the same names, argument order and delays.

use std::time::Duration;

use super::RetryPolicy;
use crate::{Error, ErrorKind, Result};

/// Retries at most `max_retries` times, with a random delay from a range that doubles with each
/// retry.
///
/// Retry `n`, counted from 0, waits `base_delay` times a random integer from 1 up to but excluding
/// 2ⁿ⁺¹.
#[derive(Clone, Copy, Debug)]
pub struct ExponentialBackoffRetry {
    base_delay: Duration,
    max_retries: u32,
    max_delay: Duration,
}

impl ExponentialBackoffRetry {
    /// Creates the policy. As in Curator, `max_retries` is capped at 29.
    pub fn new(base_delay: Duration, max_retries: u32) -> Self {
        let max_delay = Duration::from_millis(i32::MAX.unsigned_abs().into());
        Self {
            base_delay,
            max_retries: max_retries.min(29),
            max_delay,
        }
    }

    /// Caps each retry delay at `max_delay`.
    #[must_use]
    pub fn max_pause(self, max_delay: Duration) -> Self {
        Self { max_delay, ..self }
    }
}

impl RetryPolicy for ExponentialBackoffRetry {
    fn retry_after(
        &mut self,
        retry_count: u32,
        _elapsed: Duration,
        _error: &Error,
    ) -> Option<Duration> {
        (retry_count < self.max_retries).then(|| {
            self.base_delay
                .saturating_mul(fastrand::u32(..2 << retry_count).max(1))
                .min(self.max_delay)
        })
    }
}

/// [`ExponentialBackoffRetry`] with a maximum retry delay.
#[derive(Clone, Copy, Debug)]
pub struct BoundedExponentialBackoffRetry(ExponentialBackoffRetry);

impl BoundedExponentialBackoffRetry {
    /// Creates the policy. As in Curator, `max_delay` precedes `max_retries`.
    pub fn new(base_delay: Duration, max_delay: Duration, max_retries: u32) -> Self {
        Self(ExponentialBackoffRetry::new(base_delay, max_retries).max_pause(max_delay))
    }
}

impl RetryPolicy for BoundedExponentialBackoffRetry {
    fn retry_after(
        &mut self,
        retry_count: u32,
        elapsed: Duration,
        error: &Error,
    ) -> Option<Duration> {
        self.0.retry_after(retry_count, elapsed, error)
    }
}

/// Retries at most `max_retries` times, with a fixed `delay`.
#[derive(Clone, Copy, Debug)]
pub struct RetryNTimes {
    max_retries: u32,
    delay: Duration,
}

impl RetryNTimes {
    /// Creates the policy. If `max_retries` is 0, a call has one attempt.
    pub fn new(max_retries: u32, delay: Duration) -> Self {
        Self { max_retries, delay }
    }
}

impl RetryPolicy for RetryNTimes {
    fn retry_after(
        &mut self,
        retry_count: u32,
        _elapsed: Duration,
        _error: &Error,
    ) -> Option<Duration> {
        (retry_count < self.max_retries).then_some(self.delay)
    }
}

/// Retries once.
#[derive(Clone, Copy, Debug)]
pub struct RetryOneTime(Duration);

impl RetryOneTime {
    /// Creates a policy that waits for `delay` before the retry.
    pub fn new(delay: Duration) -> Self {
        Self(delay)
    }
}

impl RetryPolicy for RetryOneTime {
    fn retry_after(
        &mut self,
        retry_count: u32,
        _elapsed: Duration,
        _error: &Error,
    ) -> Option<Duration> {
        (retry_count == 0).then_some(self.0)
    }
}

/// Retries indefinitely, with a fixed retry delay.
#[derive(Clone, Copy, Debug)]
pub struct RetryForever(Duration);

impl RetryForever {
    /// Creates a policy that waits for `delay` before each retry.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if `delay` is zero, because the retries could then busy-loop.
    pub fn new(delay: Duration) -> Result<Self> {
        if delay.is_zero() {
            return Err(Error::without_path(
                ErrorKind::InvalidInput,
                "cannot create RetryForever: delay is zero, but must be greater than zero",
            ));
        }
        Ok(Self(delay))
    }
}

impl RetryPolicy for RetryForever {
    fn retry_after(
        &mut self,
        _retry_count: u32,
        _elapsed: Duration,
        _error: &Error,
    ) -> Option<Duration> {
        Some(self.0)
    }
}

/// Retries with a fixed `delay` until the call has lasted `max_elapsed`.
#[derive(Clone, Copy, Debug)]
pub struct RetryUntilElapsed {
    max_elapsed: Duration,
    delay: Duration,
}

impl RetryUntilElapsed {
    /// Creates the policy. A failure before `max_elapsed` is retried, even if `delay` ends after
    /// `max_elapsed`.
    pub fn new(max_elapsed: Duration, delay: Duration) -> Self {
        Self { max_elapsed, delay }
    }
}

impl RetryPolicy for RetryUntilElapsed {
    fn retry_after(
        &mut self,
        _retry_count: u32,
        elapsed: Duration,
        _error: &Error,
    ) -> Option<Duration> {
        (elapsed < self.max_elapsed).then_some(self.delay)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::time::Duration;

    use super::{
        BoundedExponentialBackoffRetry, ExponentialBackoffRetry, RetryForever, RetryNTimes,
        RetryOneTime, RetryUntilElapsed,
    };
    use crate::retry::{FromBackoff, RetryPolicy};
    use crate::{Error, ErrorKind};

    const SECOND: Duration = Duration::from_secs(1);

    /// Returns up to 100 delays of `policy`, assuming that the attempts take no time.
    fn collect_delays(mut policy: impl RetryPolicy) -> Vec<Duration> {
        let error = Error::without_path(ErrorKind::ConnectionLoss, "connection lost");
        let mut elapsed = Duration::ZERO;
        let get_next_delay = |retry_count| {
            policy
                .retry_after(retry_count, elapsed, &error)
                .inspect(|&delay| elapsed = elapsed.saturating_add(delay))
        };
        (0..100).map_while(get_next_delay).collect()
    }

    #[test]
    fn fixed_delay_policies_match_curator_retry_counts() {
        assert_eq!(collect_delays(RetryOneTime::new(SECOND)), [SECOND]);
        assert_eq!(collect_delays(RetryNTimes::new(3, SECOND)), [SECOND; 3]);
        assert_eq!(collect_delays(RetryNTimes::new(0, SECOND)), []);
        assert_eq!(
            collect_delays(RetryUntilElapsed::new(SECOND * 5, SECOND * 2)),
            [SECOND * 2; 3]
        );
        assert_eq!(
            collect_delays(RetryForever::new(SECOND).unwrap()),
            [SECOND; 100]
        );
        assert_eq!(
            RetryForever::new(Duration::ZERO).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }

    #[test]
    fn exponential_delays_cover_curator_ranges() {
        fastrand::seed(1);
        let delay_sequences: Vec<_> = (0..300)
            .map(|_| collect_delays(ExponentialBackoffRetry::new(SECOND, 3)))
            .collect();
        assert!(delay_sequences.iter().all(|delays| delays.len() == 3));
        for (retry_index, max_seconds) in [1, 3, 7].into_iter().enumerate() {
            let observed_seconds: BTreeSet<_> = delay_sequences
                .iter()
                .map(|delays| delays[retry_index].as_secs())
                .collect();
            assert_eq!(observed_seconds, (1..=max_seconds).collect());
        }
    }

    #[test]
    fn exponential_policies_saturate_at_extreme_settings() {
        assert_eq!(
            collect_delays(ExponentialBackoffRetry::new(Duration::MAX, u32::MAX)).len(),
            29
        );
        assert_eq!(
            collect_delays(BoundedExponentialBackoffRetry::new(
                Duration::MAX,
                SECOND,
                40
            )),
            [SECOND; 29]
        );
    }

    #[test]
    fn backoff_policy_resets_on_clone() {
        let create_doubling_backoff = || {
            let mut builder = backoff::ExponentialBackoffBuilder::new();
            builder
                .with_initial_interval(SECOND)
                .with_multiplier(2.0)
                .with_randomization_factor(0.0)
                .build()
        };
        let mut used_policy = FromBackoff::new(create_doubling_backoff);
        used_policy.retry_after(
            0,
            SECOND,
            &Error::without_path(ErrorKind::ConnectionLoss, "connection lost"),
        );
        let delay_seconds: Vec<_> = collect_delays(used_policy.clone())
            .iter()
            .take(3)
            .map(Duration::as_secs)
            .collect();
        assert_eq!(delay_seconds, [1, 2, 4]);
    }
}
