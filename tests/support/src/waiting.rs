//! Waits for futures and conditions, with a timeout that fails the test if it hangs.

use std::time::Duration;

/// The timeout of `await_with_timeout` and `wait_until`. The value far exceeds the duration of any
/// correct wait, so that high machine load does not fail a test.
const HANG_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The timeout for a call that the test expects to time out.
pub const SHORT_TIMEOUT: Duration = Duration::from_millis(100);

/// Awaits `future`, and panics with the caller's location after `HANG_TIMEOUT`.
#[track_caller]
pub fn await_with_timeout<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    let caller_location = std::panic::Location::caller();
    async move {
        tokio::time::timeout(HANG_TIMEOUT, future)
            .await
            .unwrap_or_else(|_| {
                panic!(
                    "the wait at {caller_location} timed out after HANG_TIMEOUT ({HANG_TIMEOUT:?})"
                )
            })
    }
}

/// Polls `condition` every `POLL_INTERVAL` until it returns `true`, and panics after
/// `HANG_TIMEOUT`.
#[track_caller]
pub fn wait_until<F: Future<Output = bool>>(
    mut condition: impl FnMut() -> F,
) -> impl Future<Output = ()> {
    await_with_timeout(async move {
        while !condition().await {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    })
}
