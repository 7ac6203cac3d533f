//! Lets concurrent callers share a read, so that no caller receives a result from before its call.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture, Shared, WeakShared};
use parking_lot::Mutex;

/// Runs at most one read at a time. All calls during a running read share the next read.
///
/// Any caller's poll advances both reads, so a future that is not polled blocks no other future. A
/// read is dropped with the last future that waits for it.
pub(super) struct SharedRead<T>(Mutex<LatestRead<T>>);

struct LatestRead<T> {
    read: Option<WeakShared<BoxFuture<'static, T>>>,
    has_started: bool,
}

impl<T> Default for SharedRead<T> {
    fn default() -> Self {
        Self(Mutex::new(LatestRead {
            read: None,
            has_started: false,
        }))
    }
}

impl<T: Clone + Send + Sync + 'static> SharedRead<T> {
    /// Joins the read that has not started yet, or else adds `read`. If no read is running, `read`
    /// is polled once before this method returns.
    pub fn join_or_start_read(
        self: Arc<Self>,
        read: impl Future<Output = T> + Send + 'static,
    ) -> Shared<BoxFuture<'static, T>> {
        let mut latest_read = self.0.lock();
        let previous_read = match latest_read.read.as_ref().and_then(WeakShared::upgrade) {
            Some(next_read) if !latest_read.has_started => return next_read,
            previous_read => previous_read,
        };
        let shared_read = self.clone();
        let next_read = async move {
            OptionFuture::from(previous_read).await;
            shared_read.0.lock().has_started = true;
            read.await
        };
        let next_read = next_read.boxed().shared();
        *latest_read = LatestRead {
            read: next_read.downgrade(),
            has_started: false,
        };
        drop(latest_read);
        next_read.clone().now_or_never();
        next_read
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures::FutureExt;
    use futures::channel::oneshot;

    use super::SharedRead;

    #[test]
    fn callers_share_next_read_while_read_runs() {
        let shared_read = Arc::new(SharedRead::default());
        let (sender, response) = oneshot::channel();
        let _unpolled_first_read = shared_read.clone().join_or_start_read(response);
        let second_read = shared_read
            .clone()
            .join_or_start_read(async { Ok("second") });
        let third_read = shared_read
            .clone()
            .join_or_start_read(async { Ok("third") });
        assert_eq!(third_read.clone().now_or_never(), None);

        sender.send("first").unwrap();
        assert_eq!(third_read.now_or_never(), Some(Ok("second")));
        let fourth_read = shared_read.join_or_start_read(async { Ok("fourth") });
        assert_eq!(fourth_read.now_or_never(), Some(Ok("fourth")));
        assert_eq!(second_read.now_or_never(), Some(Ok("second")));
    }
}
