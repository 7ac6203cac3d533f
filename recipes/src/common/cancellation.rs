//! Cancels a task on another thread, and delays the process exit until that task has finished its
//! cleanup.

use std::future::poll_fn;
use std::sync::{Arc, OnceLock, Weak};
use std::task::Poll;

use futures::task::AtomicWaker;
use zk_curator::ExitDelay;

#[derive(Default)]
struct CancellationSignal {
    /// `CancelOnDrop::drop` sets this field. Its value is dropped with the task's `Cancellation`.
    exit_delay: OnceLock<ExitDelay>,
    waker: AtomicWaker,
}

/// The handle through which a task observes its cancellation. The task must drop this handle last,
/// after requesting its deletes.
#[derive(Clone, Default)]
pub(crate) struct Cancellation(Arc<CancellationSignal>);

impl Cancellation {
    pub fn cancel_on_drop(&self) -> CancelOnDrop {
        CancelOnDrop(Arc::downgrade(&self.0))
    }

    /// Resolves once the task is cancelled. Only one task may wait.
    pub fn wait_until_cancelled(&self) -> impl Future<Output = ()> {
        poll_fn(|cx| {
            self.0.waker.register(cx.waker());
            match self.0.exit_delay.get() {
                Some(_) => Poll::Ready(()),
                None => Poll::Pending,
            }
        })
    }
}

/// A guard that cancels its task when the guard, or any clone of it, is dropped.
#[derive(Clone)]
pub(crate) struct CancelOnDrop(Weak<CancellationSignal>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if let Some(signal) = self.0.upgrade() {
            signal.exit_delay.get_or_init(ExitDelay::start);
            signal.waker.wake();
        }
    }
}
