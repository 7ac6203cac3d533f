//! Decides whether and when a background recipe retries, and reports a failure that repeats.

use std::future::ready;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use zk_curator::clock::timeout;
use zk_curator::retry::Attempts;
use zk_curator::session::Session;
use zk_curator::threads::run_callback;
use zk_curator::{ConnectionState, Curator, Error, ErrorKind, Result};

use super::RecipeContext;
use super::reads::get_end_reason;

/// The first retry delay. A request that closes the connection prevents the renewal of the session
/// lease. The retry delay must exceed the time for a renewal before the lease expires, or the
/// client loses its other locks.
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(100);
const RETRY_DELAY_FACTOR: u32 = 3;
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);
/// The maximum retry delay after `LimitExceeded` or `ReadOnly`. A rejected request affects no other
/// request, and the recipe should resume promptly.
const MAX_DELAY_AFTER_REJECTION: Duration = Duration::from_secs(1);

/// The `failure_count` at which a disconnect is reported, if disconnects occur only during
/// attempts.
const MIN_REPORTED_DISCONNECT_COUNT: u32 = 5;
/// The `failure_count` at which any retryable error except `ReadOnly` is reported.
const MIN_REPORTED_FAILURE_COUNT: u32 = 10;

/// The access that a recipe requires from a session.
#[derive(Clone, Copy)]
pub(crate) enum SessionAccess {
    /// A read-only session is sufficient.
    Read,
    Write,
}

/// Tracks a recipe's consecutive failures. Clones share one `FailureState`.
#[derive(Clone)]
pub(crate) struct Backoff {
    access: SessionAccess,
    failures: Arc<Mutex<FailureState>>,
}

#[derive(Default)]
struct FailureState {
    failure_count: u32,
    ended_session_count: u32,
    is_reported: bool,
    /// Whether the connection had no disconnect while the recipe sent no request, before the latest
    /// attempt.
    was_idle_connection_stable: bool,
    attempt_started_at: Option<Instant>,
}

impl Backoff {
    pub fn new(access: SessionAccess) -> Self {
        Self {
            access,
            failures: Arc::default(),
        }
    }

    /// Resets the `FailureState`. An attempt that never returns calls this method once its
    /// requests succeed.
    pub fn reset_failures(&self) {
        *self.failures.lock() = FailureState::default();
    }

    /// Waits for a session that allows `self.access`, regardless of the duration of an outage.
    pub(super) async fn wait_for_session(&self, client: &Curator) -> Result<Session> {
        loop {
            let mut attempts = Attempts::new(client);
            let session_wait = async {
                match self.access {
                    SessionAccess::Read => attempts.session().await,
                    SessionAccess::Write => attempts.writable_session().await,
                }
            };
            // After `connection_timeout`, `Attempts` would sleep for the retry policy's delay, even
            // if the outage ends meanwhile.
            match timeout(client.connection_timeout() / 2, session_wait).await {
                Ok(Err(error)) if error.kind().is_transient() => {}
                Ok(result) => {
                    self.failures.lock().attempt_started_at = Some(Instant::now());
                    return result;
                }
                Err(_) => {}
            }
        }
    }

    /// Waits before the next attempt, or returns `error` if its cause is permanent.
    pub(super) async fn wait_before_retry(
        &self,
        context: &RecipeContext,
        session: &Session,
        error: Error,
    ) -> Result<()> {
        let max_delay = match error.kind() {
            ErrorKind::LimitExceeded if is_request_too_large(context).await? => return Err(error),
            ErrorKind::LimitExceeded | ErrorKind::ReadOnly => MAX_DELAY_AFTER_REJECTION,
            kind if kind.is_transient() || kind == ErrorKind::OutcomeUnknown => MAX_RETRY_DELAY,
            _ => return Err(error),
        };
        // No request stays pending for a whole `session.timeout()`, so an attempt that has lasted
        // longer has had successful requests.
        let started_at = self.failures.lock().attempt_started_at;
        if started_at.is_some_and(|started_at| started_at.elapsed() > session.timeout()) {
            self.reset_failures();
        }
        if get_end_reason(session).is_none() {
            let failure_count = self.record_failure(context, &error);
            let delay = compute_retry_delay(failure_count, max_delay);
            tracing::debug!(%error, failure_count, ?delay, "retrying in the background");
            self.wait_on_session(&context.client, session, delay).await;
        }
        if get_end_reason(session).is_some() {
            let _ = timeout(self.record_session_end(), context.client.closed()).await;
        }
        Ok(())
    }

    /// Waits for `delay`, unless `session` ends first, and records whether `session` had a
    /// disconnect.
    async fn wait_on_session(&self, client: &Curator, session: &Session, delay: Duration) {
        // Only the second half of `delay` is observed, because the disconnect that failed the
        // attempt may be published during the first half.
        let _ = timeout(delay / 2, session.ended()).await;
        let states = client.connection_states();
        let _ = timeout(delay / 2, session.ended()).await;
        let has_disconnect = states.any(|state| ready(state == ConnectionState::Suspended));
        self.failures.lock().was_idle_connection_stable = has_disconnect.now_or_never().is_none();
    }

    /// Clears the ended session's failures, and returns the delay before the next session is used.
    /// The delay is zero unless sessions end repeatedly: a request that closes the connection ends
    /// each read-only session.
    fn record_session_end(&self) -> Duration {
        let mut failures = self.failures.lock();
        let previous_session_count = failures.ended_session_count;
        *failures = FailureState {
            ended_session_count: previous_session_count.saturating_add(1),
            ..FailureState::default()
        };
        match previous_session_count {
            0 => Duration::ZERO,
            _ => compute_retry_delay(previous_session_count, MAX_DELAY_AFTER_REJECTION),
        }
    }

    /// Increments and returns `failure_count`. Reports `error` once, when `failure_count` reaches
    /// `MIN_REPORTED_DISCONNECT_COUNT` or `MIN_REPORTED_FAILURE_COUNT`, depending on the cause.
    fn record_failure(&self, context: &RecipeContext, error: &Error) -> u32 {
        let mut failures = self.failures.lock();
        failures.failure_count = failures.failure_count.saturating_add(1);
        let failure_count = failures.failure_count;
        let is_reportable = match error.kind() {
            // The ensemble has no quorum, which is an outage.
            ErrorKind::ReadOnly => false,
            ErrorKind::ConnectionLoss | ErrorKind::OutcomeUnknown
                if failures.was_idle_connection_stable =>
            {
                failure_count >= MIN_REPORTED_DISCONNECT_COUNT
            }
            _ => failure_count >= MIN_REPORTED_FAILURE_COUNT,
        };
        if is_reportable && !std::mem::replace(&mut failures.is_reported, true) {
            let cause = format!(
                "{failure_count} consecutive attempts have failed although the servers are \
                 reachable, and retries continue; the last error is: {error}"
            );
            context.report_error(&Error::new(
                error.kind(),
                "run the recipe at",
                &context.path,
                cause,
            ));
        }
        failure_count
    }
}

/// Returns the retry delay after `failure_count` failures, at most `max_delay`. The jitter prevents
/// many clients from retrying simultaneously.
fn compute_retry_delay(failure_count: u32, max_delay: Duration) -> Duration {
    let delay =
        FIRST_RETRY_DELAY.saturating_mul(RETRY_DELAY_FACTOR.saturating_pow(failure_count - 1));
    delay.min(max_delay).mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// Whether `context.path` and `context.data` exceed `max_request_size`. Unlike a quota or the limit
/// on ephemeral paths, this condition is permanent.
async fn is_request_too_large(context: &RecipeContext) -> Result<bool> {
    let context = context.clone();
    // `max_data_size` calls the ACL provider.
    run_callback(move || {
        let max_data_size = context.client.max_data_size(&context.path)?;
        Ok(max_data_size == 0 || context.data.len() > max_data_size)
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::{FIRST_RETRY_DELAY, MAX_RETRY_DELAY, compute_retry_delay};

    #[test]
    fn retry_delay_grows_to_maximum_without_overflow() {
        for (failure_count, expected_delay) in [
            (1, FIRST_RETRY_DELAY),
            (3, FIRST_RETRY_DELAY * 9),
            (u32::MAX, MAX_RETRY_DELAY),
        ] {
            let delay = compute_retry_delay(failure_count, MAX_RETRY_DELAY);
            assert!(
                (expected_delay / 2..=expected_delay).contains(&delay),
                "retry delay after {failure_count} failures is {delay:?}, \
                 expected 50% to 100% of {expected_delay:?}"
            );
        }
    }
}
