//! Runs a recipe on the client's background thread, and shares its state with the recipe's handle.

use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use zk_curator::{Error, ErrorKind, Result};

use super::cancellation::CancelOnDrop;
use super::{Cancellation, RecipeContext, catch_panic};

/// A recipe's task, and its state `S`. Dropping a `BackgroundTask` ends the recipe and cancels the
/// task.
///
/// An error or a panic in the task also ends the recipe. The error is published once as a
/// background error, and is then returned by [`TaskState::ensure_running`] and
/// [`TaskState::wait_until`].
pub(crate) struct BackgroundTask<S> {
    pub context: RecipeContext,
    pub state: Arc<TaskState<S>>,
    cancel_on_drop: CancelOnDrop,
}

/// The state of a [`BackgroundTask`]. The state does not keep the client open, so a stream can own
/// it.
pub(crate) struct TaskState<S> {
    value: Mutex<S>,
    change_notifier: Notify,
    end_reason: OnceLock<Error>,
    /// The hook that is called once, synchronously, when the recipe ends.
    on_end: fn(&mut S, &Error),
}

impl<S> BackgroundTask<S> {
    /// Starts the future that `create_future` returns. The future is dropped when the task is
    /// cancelled.
    pub fn spawn<F>(
        context: &RecipeContext,
        state: TaskState<S>,
        create_future: impl FnOnce(Arc<TaskState<S>>) -> F,
    ) -> Result<Self>
    where
        S: Send + 'static,
        F: Future<Output = Result<()>> + Send + 'static,
    {
        Self::spawn_with_cleanup(context, state, |state, cancellation| {
            // The future is boxed, because the task would otherwise store it several times.
            let future = Box::pin(create_future(state));
            async move {
                tokio::select! {
                    biased;
                    () = cancellation.wait_until_cancelled() => Ok(()),
                    result = future => result,
                }
            }
        })
    }

    /// Like [`spawn`](Self::spawn), but the future runs to completion, so it can clean up after the
    /// cancellation. The process exit is delayed until the future completes.
    pub fn spawn_with_cleanup<F>(
        context: &RecipeContext,
        state: TaskState<S>,
        create_future: impl FnOnce(Arc<TaskState<S>>, Cancellation) -> F,
    ) -> Result<Self>
    where
        S: Send + 'static,
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let cancellation = Cancellation::default();
        let task = Self {
            context: context.clone(),
            state: Arc::new(state),
            cancel_on_drop: cancellation.cancel_on_drop(),
        };
        let future = Box::pin(create_future(task.state.clone(), cancellation.clone()));
        let context = context.clone();
        let state = task.state.clone();
        task.context.client.spawn(async move {
            if let Err(error) = catch_panic(&context.path, future).await {
                state.fail_recipe(&context, error);
            }
            // `context` may own the last clone of the client, whose close must precede the exit.
            drop((state, context, cancellation));
        })?;
        Ok(task)
    }

    /// Returns a guard that cancels the task on drop.
    pub fn cancel_on_drop(&self) -> impl Send + use<S> {
        self.cancel_on_drop.clone()
    }

    /// Like [`TaskState::ensure_running`], but also fails if the client is closed and the task has
    /// not observed the close yet.
    pub fn ensure_running(&self) -> Result<()> {
        let close_future = tokio::task::coop::unconstrained(self.context.client.closed());
        if let Some(reason) = close_future.now_or_never() {
            self.state
                .end_recipe(reason.during("run the recipe at", &self.context.path));
        }
        self.state.ensure_running()
    }
}

impl<S> Drop for BackgroundTask<S> {
    fn drop(&mut self) {
        let cause = "the recipe was dropped";
        self.state.end_recipe(Error::new(
            ErrorKind::Closed,
            "run the recipe at",
            &self.context.path,
            cause,
        ));
    }
}

impl<S> TaskState<S> {
    pub fn new(value: S) -> Self {
        Self::with_end_hook(value, |_, _| {})
    }

    pub fn with_end_hook(value: S, on_end: fn(&mut S, &Error)) -> Self {
        Self {
            value: Mutex::new(value),
            change_notifier: Notify::new(),
            end_reason: OnceLock::new(),
            on_end,
        }
    }

    /// Locks the state. A change that a waiter's condition depends on needs `update_and_notify`
    /// instead.
    pub fn lock(&self) -> MutexGuard<'_, S> {
        self.value.lock()
    }

    pub fn update_and_notify<R>(&self, modify_value: impl FnOnce(&mut S) -> R) -> R {
        let result = modify_value(&mut self.lock());
        self.change_notifier.notify_waiters();
        result
    }

    /// Fails with `end_reason` if the recipe has ended.
    pub fn ensure_running(&self) -> Result<()> {
        self.end_reason.get().cloned().map_or(Ok(()), Err)
    }

    /// Waits until `condition` returns a value. Fails once the recipe has ended.
    pub async fn wait_until<R>(&self, mut condition: impl FnMut(&S) -> Option<R>) -> Result<R> {
        self.wait_ignoring_end(|value| self.ensure_running().map(|()| condition(value)).transpose())
            .await
    }

    /// Waits until `condition` returns a value. `condition` is also evaluated when the recipe ends.
    pub async fn wait_ignoring_end<R>(&self, mut condition: impl FnMut(&S) -> Option<R>) -> R {
        loop {
            let change_notification = self.change_notifier.notified();
            if let Some(result) = condition(&self.lock()) {
                return result;
            }
            change_notification.await;
        }
    }

    /// Ends the recipe with `reason`, unless `end_reason` is already set.
    pub fn end_recipe(&self, reason: Error) {
        self.update_and_notify(|value| {
            if self.end_reason.set(reason.clone()).is_ok() {
                (self.on_end)(value, &reason);
            }
        });
    }

    /// Like [`end_recipe`](Self::end_recipe), but first publishes `error` as a background error.
    pub fn fail_recipe(&self, context: &RecipeContext, error: Error) {
        let error = error.during("run the recipe at", &context.path);
        if self.ensure_running().is_ok() {
            context.report_error(&error);
        }
        self.end_recipe(error);
    }
}
