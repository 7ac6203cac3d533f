//! Adapts the `backoff` crate's policies. No other file uses that crate, which is unmaintained
//! (RUSTSEC-2025-0012).

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use backoff::backoff::Backoff;

use super::RetryPolicy;
use crate::Error;

/// A [`RetryPolicy`] that wraps any policy of the `backoff` crate.
///
/// ```
/// use zk_curator::{Curator, retry::FromBackoff};
///
/// let policy = FromBackoff::new(backoff::ExponentialBackoff::default);
/// let builder = Curator::builder("zk1").retry_policy(policy);
/// ```
pub struct FromBackoff<B> {
    factory: Arc<dyn Fn() -> B + Send + Sync>,
    current_policy: Option<B>,
}

impl<B> FromBackoff<B> {
    /// Creates the adapter. Each failing call obtains a new policy from `factory`. The policy's
    /// clock starts at the call's first failure.
    pub fn new(factory: impl Fn() -> B + Send + Sync + 'static) -> Self {
        Self {
            factory: Arc::new(factory),
            current_policy: None,
        }
    }
}

impl<B: Backoff + Send + 'static> RetryPolicy for FromBackoff<B> {
    fn retry_after(
        &mut self,
        _retry_count: u32,
        _elapsed: Duration,
        _error: &Error,
    ) -> Option<Duration> {
        let create_policy = || {
            // `factory` may return clones, which keep the start time of the original policy.
            let mut policy = (self.factory)();
            policy.reset();
            policy
        };
        self.current_policy
            .get_or_insert_with(create_policy)
            .next_backoff()
    }
}

impl<B> Clone for FromBackoff<B> {
    fn clone(&self) -> Self {
        Self {
            factory: self.factory.clone(),
            current_policy: None,
        }
    }
}

impl<B> fmt::Debug for FromBackoff<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FromBackoff").finish_non_exhaustive()
    }
}
