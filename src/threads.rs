//! Prevents user code from running on the client's threads and delaying heartbeats and timers.

use std::cell::Cell;

use tokio::runtime::Handle;

use crate::error::{Error, ErrorKind, Result};
use crate::thread_pool::spawn_blocking;

thread_local! {
    static IS_CLIENT_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Calls `callback`, which may block or compute for a long time, and returns its result.
///
/// On a client thread, `callback` runs in a thread pool, and a panic in `callback` resumes in the
/// caller. On any other thread, `callback` runs during the first poll.
pub async fn run_callback<T: Send + 'static>(callback: impl FnOnce() -> T + Send + 'static) -> T {
    if IS_CLIENT_THREAD.get() {
        spawn_blocking(callback).await
    } else {
        callback()
    }
}

/// Runs `task`, which calls a user's listener, on the current tokio runtime. If there is no
/// runtime, or the caller is on a client thread, `task` runs on a dedicated thread.
///
/// # Errors
/// [`ErrorKind::Other`] if the thread cannot be started.
pub fn spawn_listener(task: impl Future<Output = ()> + Send + 'static) -> Result<()> {
    match Handle::try_current() {
        Ok(runtime) if !IS_CLIENT_THREAD.get() => {
            runtime.spawn(task);
            Ok(())
        }
        _ => spawn_thread("zk-listener", || futures::executor::block_on(task)),
    }
}

/// Runs `thread_main` on a new client thread with the name `thread_name`.
pub(crate) fn spawn_client_thread(
    thread_name: &str,
    thread_main: impl FnOnce() + Send + 'static,
) -> Result<()> {
    spawn_thread(thread_name, || {
        IS_CLIENT_THREAD.set(true);
        thread_main();
    })
}

fn spawn_thread(thread_name: &str, thread_main: impl FnOnce() + Send + 'static) -> Result<()> {
    let builder = std::thread::Builder::new().name(thread_name.into());
    builder.spawn(thread_main).map(drop).map_err(|error| {
        let message = format!("cannot start the thread {thread_name:?}: {error}");
        Error::without_path(ErrorKind::Other, message)
    })
}
