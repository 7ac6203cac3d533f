//! Bounds all attempts of a call with one deadline.

use std::time::{Duration, Instant};

use zk_curator::clock::{timeout, timeout_at};
use zk_curator::{Error, ErrorKind, Result};

use super::RecipeContext;

/// A deadline is nearly expired in the last tenth of its timeout, or in this duration if that is
/// shorter. The duration covers a few round trips.
const MAX_NEAR_EXPIRY_DURATION: Duration = Duration::from_millis(50);

/// How long a call waits for other contenders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Deadline {
    Unbounded,
    At {
        expires_at: Instant,
        /// The timeout, for error messages, rounded up to whole milliseconds. A `Duration`
        /// would add 8 more bytes to each copy in a waiter's future.
        timeout_millis: u64,
    },
    /// The call does not wait for other contenders. It waits for the servers' responses for at most
    /// the connection timeout.
    NoWait,
}

/// Whether an acquire waits for other contenders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitMode {
    Wait,
    /// The acquire fails as soon as a predecessor is known to exist.
    NoWait,
}

impl Deadline {
    /// A `timeout` of `None` is unbounded. As in Curator, a zero `timeout` makes one attempt
    /// without waiting.
    pub fn from_timeout(timeout: Option<Duration>) -> Self {
        match timeout {
            Some(Duration::ZERO) => Self::NoWait,
            Some(timeout) => Self::after(timeout),
            None => Self::Unbounded,
        }
    }

    pub fn after(timeout: Duration) -> Self {
        // Twice `timeout` is checked, so that the timer's own arithmetic cannot overflow.
        match Instant::now().checked_add(timeout.saturating_mul(2)) {
            Some(_) => Self::At {
                expires_at: Instant::now() + timeout,
                timeout_millis: timeout
                    .as_nanos()
                    .div_ceil(1_000_000)
                    .try_into()
                    .unwrap_or(u64::MAX),
            },
            None => Self::Unbounded,
        }
    }

    /// The timeout for the next step of a multi-step call. An expired deadline returns 1 ns,
    /// because zero would mean `NoWait`.
    pub fn remaining_timeout(self) -> Option<Duration> {
        match self {
            Self::Unbounded => None,
            Self::At { expires_at, .. } => Some(
                expires_at
                    .duration_since(Instant::now())
                    .max(Duration::from_nanos(1)),
            ),
            Self::NoWait => Some(Duration::ZERO),
        }
    }

    /// The timeout that this deadline was created with, for error messages.
    pub fn timeout(self) -> Duration {
        match self {
            Self::Unbounded => Duration::MAX,
            Self::At { timeout_millis, .. } => Duration::from_millis(timeout_millis),
            Self::NoWait => Duration::ZERO,
        }
    }

    pub fn wait_mode(self) -> WaitMode {
        match self {
            Self::NoWait => WaitMode::NoWait,
            _ => WaitMode::Wait,
        }
    }

    pub fn has_expired(self) -> bool {
        matches!(self, Self::At { expires_at, .. } if expires_at <= Instant::now())
    }

    /// Whether the remaining time is at most `MAX_NEAR_EXPIRY_DURATION` and at most a tenth of the
    /// timeout, which is too short for more round trips. A call in that state must release an
    /// intermediate grant that blocks a local waiter, and time out. Under overload, every call
    /// reaches the front of its queue just before its deadline, so each call would otherwise be
    /// cancelled during its next round trip, and no call would succeed.
    pub fn is_nearly_expired(self) -> bool {
        let near_expiry_duration = MAX_NEAR_EXPIRY_DURATION.min(self.timeout() / 10);
        matches!(self, Self::At { expires_at, .. } if expires_at <= Instant::now() + near_expiry_duration)
    }

    /// Runs `future`, and drops it when the deadline expires. The error is then `TimedOut` if the
    /// servers are responsive, and `ConnectionLoss` if they are not or the deadline is `NoWait`.
    #[expect(
        clippy::manual_async_fn,
        reason = "an `async fn` would store its arguments twice"
    )]
    pub fn run_operation<T>(
        self,
        context: &RecipeContext,
        operation: &str,
        future: impl Future<Output = Result<T>>,
    ) -> impl Future<Output = Result<T>> {
        async move {
            let bounded_result = match self {
                Self::Unbounded => Ok(future.await),
                Self::At { expires_at, .. } => Box::pin(timeout_at(expires_at, future)).await,
                Self::NoWait => {
                    Box::pin(timeout(context.client.connection_timeout(), future)).await
                }
            };
            match bounded_result {
                Ok(result) => result.map_err(|error| error.during(operation, &context.path)),
                Err(_) => Err(self.create_timeout_error(context, operation)),
            }
        }
    }

    fn create_timeout_error(self, context: &RecipeContext, operation: &str) -> Error {
        let client = &context.client;
        if self == Self::NoWait {
            return create_connection_timeout_error(
                operation,
                &context.path,
                client.connection_timeout(),
            );
        }
        let timeout = self.timeout();
        let (kind, cause) = if client.is_responsive() {
            (ErrorKind::TimedOut, format!("timed out after {timeout:?}"))
        } else {
            (
                ErrorKind::ConnectionLoss,
                format!("timed out after {timeout:?}, and no server is responding"),
            )
        };
        Error::new(kind, operation, &context.path, cause)
    }
}

/// The error of a `NoWait` acquire that finds the lock at `path` unavailable.
pub(crate) fn create_lock_unavailable_error(path: &str) -> Error {
    let cause = "the lock is not available, and the call does not wait (timeout 0s)";
    Error::new(ErrorKind::TimedOut, "acquire", path, cause)
}

/// The error of a call that only waits for the servers, and has reached `connection_timeout`.
pub(crate) fn create_connection_timeout_error(
    operation: &str,
    path: &str,
    connection_timeout: Duration,
) -> Error {
    let cause =
        format!("no server responded within the connection timeout ({connection_timeout:?})");
    Error::new(ErrorKind::ConnectionLoss, operation, path, cause)
}
