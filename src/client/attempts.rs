//! Tracks the retry budget of one call.

use std::fmt;

use super::Curator;
use crate::connection::RetryState;
use crate::driver::SessionAccess;
use crate::error::{Error, Result};
use crate::session::Session;

/// The retry budget of one call, for recipes that run their own loop.
///
/// All retries within the call share this budget, so nested operations do not multiply the policy's
/// retry count. For a simple retry loop, [`Curator::with_retries`] is shorter.
#[doc(alias = "RetryLoop")]
pub struct Attempts<'a>(RetryState<'a>);

impl<'a> Attempts<'a> {
    /// Creates an unused budget with `client`'s retry policy.
    pub fn new(client: &'a Curator) -> Self {
        Self(RetryState::new(&client.handle))
    }

    /// Waits for a connected session. Each elapsed [`Curator::connection_timeout`] counts as one
    /// retry.
    pub async fn session(&mut self) -> Result<Session> {
        self.0.wait_for_session(SessionAccess::Any).await
    }

    /// Like [`session`](Self::session), but keeps waiting while the session is read-only.
    pub async fn writable_session(&mut self) -> Result<Session> {
        self.0.wait_for_session(SessionAccess::Writable).await
    }

    /// Sleeps for the policy's retry delay if `error` may be retried, and otherwise returns
    /// `error`.
    pub async fn retry(&mut self, error: Error) -> Result<()> {
        self.0.wait_before_retry(error).await
    }

    /// Resolves when a long wait on `session` should end: the session has ended, or the retry
    /// budget is exhausted.
    ///
    /// An outage counts as one retry for each full [`Curator::connection_timeout`] that it lasts,
    /// so a shorter outage consumes no retry.
    pub fn exhausted_on(&mut self, session: &Session) -> impl Future<Output = Error> {
        // `exhausted_on` is not an `async fn`, whose state would enlarge every waiter's future.
        self.0.wait_until_exhausted(session)
    }
}

impl fmt::Debug for Attempts<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempts")
            .field("retries", &self.0.retry_count())
            .finish_non_exhaustive()
    }
}
