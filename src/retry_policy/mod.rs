//! Defines the retry policy trait and the built-in policies.

mod backoff;
mod policies;

use std::time::Duration;

pub use self::backoff::FromBackoff;
pub use self::policies::{
    BoundedExponentialBackoffRetry, ExponentialBackoffRetry, RetryForever, RetryNTimes,
    RetryOneTime, RetryUntilElapsed,
};
use crate::Error;

/// Decides whether a failed call is retried, and after what delay.
///
/// ```
/// use std::time::Duration;
/// use zk_curator::{Curator, Error, retry::RetryPolicy};
///
/// /// Adds 100 ms to the retry delay with each retry, and stops retrying after one minute.
/// #[derive(Clone)]
/// struct LinearBackoff;
///
/// impl RetryPolicy for LinearBackoff {
///     fn retry_after(
///         &mut self,
///         retry_count: u32,
///         elapsed: Duration,
///         _error: &Error,
///     ) -> Option<Duration> {
///         let delay = Duration::from_millis(100) * (retry_count + 1);
///         (elapsed < Duration::from_secs(60)).then_some(delay)
///     }
/// }
///
/// let builder = Curator::builder("zk1").retry_policy(LinearBackoff);
/// ```
///
/// A closure is a policy too, if it annotates the error's type:
/// `|retry_count, elapsed, error: &Error| ..`.
///
/// Each call uses its own clone of the policy, so a policy may keep state. The framework sleeps for
/// the delay that `retry_after` returns, and consults the policy only for
/// [transient](crate::ErrorKind::is_transient) errors. With any policy, no write is applied twice
/// unless its caller marks it as safe to resend, as with [`idempotent()`](crate::ops#retries).
/// A call's `timeout` bounds its retries, and reconnects and background deletes are retried
/// indefinitely.
pub trait RetryPolicy: Send + 'static {
    /// Returns the delay before the next attempt, or `None` to stop retrying.
    ///
    /// `retry_count` is 0 at the first failure, and `elapsed` is the time since the start of the
    /// call.
    #[doc(alias = "allowRetry")]
    fn retry_after(
        &mut self,
        retry_count: u32,
        elapsed: Duration,
        error: &Error,
    ) -> Option<Duration>;
}

impl<F: FnMut(u32, Duration, &Error) -> Option<Duration> + Send + 'static> RetryPolicy for F {
    fn retry_after(
        &mut self,
        retry_count: u32,
        elapsed: Duration,
        error: &Error,
    ) -> Option<Duration> {
        self(retry_count, elapsed, error)
    }
}
