//! Tests that the work for many concurrent or cancelled calls is proportional to the call count.

mod counters;
mod growth;
mod recovery;
mod request_queue;

use std::pin::Pin;

use futures::FutureExt;

const CALL_COUNT: usize = 2000;
/// The maximum number of requests that a client has in flight (`MAX_REQUESTS_IN_FLIGHT`).
const MAX_IN_FLIGHT_COUNT: usize = 256;

/// Creates `CALL_COUNT` calls with `create_call` and polls each call once, which queues its first
/// request. The caller must withhold the responses, so that no call completes.
fn start_calls<F: IntoFuture>(create_call: impl Fn() -> F) -> Vec<Pin<Box<F::IntoFuture>>> {
    let start_call = |_| {
        let mut call = Box::pin(create_call().into_future());
        assert!((&mut call).now_or_never().is_none());
        call
    };
    (0..CALL_COUNT).map(start_call).collect()
}
