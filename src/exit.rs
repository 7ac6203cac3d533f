//! Delays a normal process exit until the client's threads have sent the pending releases.
//!
//! Returning from `main` terminates all other threads. Without this delay, the delete of a guard
//! that was just dropped is often unsent, and the lock stays held until the session expires.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// `MAX_EXIT_DELAY` exceeds `FINAL_CLEANUP_TIMEOUT`, which bounds the cleanup before the close of a
/// session, so that the CloseSession request is sent too.
const MAX_EXIT_DELAY: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_micros(200);

static DELAY_COUNT: AtomicUsize = AtomicUsize::new(0);
/// The ID of the process that registered the exit handler. A forked child has none of the client's
/// threads.
static PROCESS_ID: OnceLock<u32> = OnceLock::new();

// SAFETY: the declaration matches the C standard's signature of `atexit`, and any function is a
// valid handler.
unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
}

/// A guard that delays the process exit: a return from `main` or a call of `std::process::exit`
/// waits until every `ExitDelay` is dropped, for at most 3 seconds.
///
/// The client holds an `ExitDelay` for each pending delete, and while it closes a session. A recipe
/// needs an `ExitDelay` only if dropping the recipe starts a cleanup on another thread.
#[derive(Debug)]
#[must_use = "the delay ends when this value is dropped"]
pub struct ExitDelay(());

impl ExitDelay {
    /// Starts delaying the exit.
    pub fn start() -> Self {
        PROCESS_ID.get_or_init(|| {
            atexit(wait_for_delays);
            std::process::id()
        });
        DELAY_COUNT.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for ExitDelay {
    fn drop(&mut self) {
        DELAY_COUNT.fetch_sub(1, SeqCst);
    }
}

/// Polls `DELAY_COUNT`, so that a release costs two atomic operations and no wake-up.
extern "C" fn wait_for_delays() {
    if PROCESS_ID.get() == Some(&std::process::id()) {
        let deadline = Instant::now() + MAX_EXIT_DELAY;
        while DELAY_COUNT.load(SeqCst) > 0 && Instant::now() < deadline {
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}
