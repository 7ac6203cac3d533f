//! Converts a panic in a user's callback into an error.

use std::any::Any;
use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use zk_curator::{Error, ErrorKind};

/// Runs `future` for the recipe at `path`, and converts a panic in `future` into an error.
pub(crate) fn catch_panic<T, E: From<Error>>(
    path: impl AsRef<str>,
    future: impl Future<Output = Result<T, E>>,
) -> impl Future<Output = Result<T, E>> {
    AssertUnwindSafe(future).catch_unwind().map(move |result| {
        result.unwrap_or_else(|payload| Err(create_panic_error(path.as_ref(), &*payload).into()))
    })
}

fn create_panic_error(path: &str, payload: &dyn Any) -> Error {
    let message = payload
        .downcast_ref::<&str>()
        .copied()
        .or_else(|| payload.downcast_ref::<String>().map(String::as_str))
        .unwrap_or("no message");
    let cause = format!("a callback panicked ({message})");
    Error::new(ErrorKind::Other, "run the recipe at", path, cause)
}
