//! The process-wide thread pool for blocking calls.
//!
//! The pool of the `blocking` crate is not used, because its version 1.7 never ends an idle thread.
//! One burst of slow callbacks would leave up to 500 threads, which each wake twice a second.

use std::collections::VecDeque;
use std::time::Duration;

pub(crate) use async_task::Task;
use async_task::{Builder, Runnable};
use parking_lot::{Condvar, Mutex, MutexGuard};

const MAX_THREAD_COUNT: usize = 500;
/// The number of queued calls per idle thread above which a thread is started. Most calls are
/// short, so one thread per call would be wasteful.
const MAX_CALLS_PER_IDLE_THREAD: usize = 5;
/// A thread exits after `IDLE_TIMEOUT` without a call, unless the thread is the last one. The last
/// thread remains, so that calls still run if the process can start no further thread.
const IDLE_TIMEOUT: Duration = Duration::from_millis(500);

static POOL: Mutex<PoolState> = Mutex::new(PoolState {
    calls: VecDeque::new(),
    thread_count: 0,
    busy_thread_count: 0,
});
static CALL_QUEUED: Condvar = Condvar::new();

struct PoolState {
    calls: VecDeque<Runnable>,
    thread_count: usize,
    busy_thread_count: usize,
}

/// Runs `call` in the pool. Dropping the returned task cancels a `call` that has not started, and a
/// panic in `call` resumes where the task is awaited.
pub(crate) fn spawn_blocking<T: Send + 'static>(
    call: impl FnOnce() -> T + Send + 'static,
) -> Task<T> {
    let builder = Builder::new().propagate_panic(true);
    let (runnable, task) = builder.spawn(|()| async { call() }, queue_call);
    runnable.schedule();
    task
}

fn queue_call(runnable: Runnable) {
    let mut pool = POOL.lock();
    pool.calls.push_back(runnable);
    CALL_QUEUED.notify_one();
    pool.start_thread_if_needed();
}

impl PoolState {
    /// If the thread cannot be started, the calls stay queued for an existing thread, or until the
    /// next call starts a thread.
    fn start_thread_if_needed(&mut self) {
        let idle_thread_count = self.thread_count - self.busy_thread_count;
        if self.calls.len() > idle_thread_count * MAX_CALLS_PER_IDLE_THREAD
            && self.thread_count < MAX_THREAD_COUNT
        {
            let builder = std::thread::Builder::new().name("zk-pool".into());
            self.thread_count += usize::from(builder.spawn(run_calls).is_ok());
        }
    }
}

fn run_calls() {
    let mut pool = POOL.lock();
    loop {
        while let Some(runnable) = pool.calls.pop_front() {
            pool.busy_thread_count += 1;
            // `runnable` may block, so the remaining calls need another thread.
            pool.start_thread_if_needed();
            // `run` catches a panic of the call, but not a panic of a user's waker.
            let run_call = || std::panic::catch_unwind(|| runnable.run()).is_ok();
            MutexGuard::unlocked(&mut pool, run_call);
            pool.busy_thread_count -= 1;
        }
        if pool.thread_count == 1 {
            CALL_QUEUED.wait(&mut pool);
        } else if CALL_QUEUED.wait_for(&mut pool, IDLE_TIMEOUT).timed_out()
            && pool.calls.is_empty()
            && pool.thread_count > 1
        {
            pool.thread_count -= 1;
            return;
        }
    }
}
