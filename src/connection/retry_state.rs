//! Applies the retry policy to one call.
//!
//! The code that runs only in an outage is boxed, because it would otherwise enlarge every waiter's
//! future.

use std::time::Instant;

use super::ClientHandle;
use crate::clock::timeout;
use crate::driver::SessionAccess;
use crate::error::{Error, Result};
use crate::retry_policy::RetryPolicy;
use crate::session::Session;
use crate::threads::run_callback;

pub(crate) struct RetryState<'a> {
    client: &'a ClientHandle,
    started_at: Instant,
    retry_count: u32,
    /// The call's own policy from `Config::retry_policy`, or `None` before the first failure.
    policy: Option<Box<dyn RetryPolicy>>,
}

impl<'a> RetryState<'a> {
    pub fn new(client: &'a ClientHandle) -> Self {
        Self {
            client,
            started_at: Instant::now(),
            retry_count: 0,
            policy: None,
        }
    }

    pub fn retry_count(&self) -> u32 {
        self.retry_count
    }

    /// Waits for a session that allows `access`. Each elapsed `connection_timeout` counts as one
    /// retry.
    pub async fn wait_for_session(&mut self, access: SessionAccess) -> Result<Session> {
        if let Some(session) = self.client.find_usable_session(access) {
            return Ok(session);
        }
        Box::pin(async {
            loop {
                match self.client.wait_for_session(access).await {
                    Ok(session) => return Ok(session),
                    Err(error) => self.wait_before_retry(error).await?,
                }
            }
        })
        .await
    }

    /// Sleeps for the policy's retry delay if `error` may be retried, and otherwise returns
    /// `error`.
    pub async fn wait_before_retry(&mut self, error: Error) -> Result<()> {
        if !error.kind().is_transient() {
            return Err(error);
        }
        Box::pin(self.apply_policy(error)).await
    }

    async fn apply_policy(&mut self, error: Error) -> Result<()> {
        let mut policy = self
            .policy
            .take()
            .unwrap_or_else(|| (self.client.config().retry_policy)());
        let retry_count = self.retry_count;
        let elapsed_time = self.started_at.elapsed();
        let policy_error = error.clone();
        let (retry_delay, policy) = run_callback(move || {
            (
                policy.retry_after(retry_count, elapsed_time, &policy_error),
                policy,
            )
        })
        .await;
        self.policy = Some(policy);
        let Some(retry_delay) = retry_delay else {
            return Err(match retry_count {
                0 => error,
                _ => error.with_hint(format_args!(
                    "the retry policy stopped after {} attempts in {elapsed_time:.1?}",
                    u64::from(retry_count) + 1
                )),
            });
        };
        self.retry_count = retry_count.saturating_add(1);
        #[cfg(feature = "metrics")]
        metrics::counter!("zk_curator_retries_total", "error" => format!("{:?}", error.kind()))
            .increment(1);
        tracing::debug!(
            %error,
            retry = self.retry_count,
            delay = ?retry_delay,
            "retrying the call after a transient error"
        );
        let close_reason = timeout(retry_delay, self.client.connection().wait_until_closed()).await;
        close_reason.map_or(Ok(()), Err)
    }

    /// Resolves when `session` has ended, or its outages have exhausted the retry budget.
    #[expect(
        clippy::manual_async_fn,
        reason = "an `async fn` would store its arguments twice"
    )]
    pub fn wait_until_exhausted(&mut self, session: &Session) -> impl Future<Output = Error> {
        async move {
            loop {
                session.parts.status.wait_until_disconnected().await;
                let connection_timeout = self.client.config().connection_timeout;
                let result = match Box::pin(timeout(connection_timeout, session.connected())).await
                {
                    Ok(result) => result,
                    Err(_) => {
                        self.wait_before_retry(self.client.create_connection_timeout_error())
                            .await
                    }
                };
                if let Err(error) = result {
                    return error;
                }
            }
        }
    }
}
