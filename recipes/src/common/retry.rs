//! Retries a recipe's attempts across sessions, and runs attempts on the session thread.

use std::future::ready;

use futures::future::{Either, select};
use futures::{FutureExt, StreamExt};
use tokio::sync::oneshot;
use tokio::task::coop::unconstrained;
use zk_curator::retry::Attempts;
use zk_curator::session::Session;
use zk_curator::{ConnectionState, Error, ErrorKind, Result};

use super::reads::get_end_reason;
use super::{Backoff, Cancellation, RecipeContext, catch_panic};

pub(crate) type AttemptResult<T> = Result<T, AttemptError>;

/// The reason that an attempt has no result.
pub(crate) enum AttemptError {
    /// No request failed, but the attempt must restart, for example because its node was deleted.
    Restart,
    Failed(Error),
}

impl AttemptError {
    /// Converts an `error` from creating an `OwnedNode`. `LockLost` becomes `Restart`, because that
    /// kind means that the node was deleted immediately.
    pub fn from_create_error(error: Error) -> Self {
        match error.kind() {
            ErrorKind::LockLost => Self::Restart,
            _ => Self::Failed(error),
        }
    }
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// The condition that ends the retries of failed attempts.
#[derive(Clone, Copy)]
pub(crate) enum RetryLimit<'a> {
    /// Retries end when the client's retry policy is exhausted. Attempts run on writable sessions
    /// only.
    Policy,
    /// Retries end when a failure has a permanent cause.
    Unlimited(&'a Backoff),
}

/// Calls `run_attempt` on successive sessions until an attempt succeeds or `retry_limit` is
/// reached. An attempt is dropped when its session ends.
///
/// Neither a restart nor the end of a session consumes a retry: both can happen many times during a
/// long wait.
#[expect(
    clippy::manual_async_fn,
    reason = "an `async fn` would store its arguments twice"
)]
pub(crate) fn retry_across_sessions<T, F>(
    context: &RecipeContext,
    retry_limit: RetryLimit<'_>,
    mut run_attempt: impl FnMut(Session) -> F,
) -> impl Future<Output = Result<T>>
where
    F: Future<Output = AttemptResult<T>>,
{
    // The futures of rare branches are boxed, because they would otherwise enlarge every waiter's
    // future.
    async move {
        let mut attempts = Attempts::new(&context.client);
        loop {
            let session = match retry_limit {
                RetryLimit::Policy => attempts.writable_session().await?,
                RetryLimit::Unlimited(backoff) => {
                    Box::pin(backoff.wait_for_session(&context.client)).await?
                }
            };
            let error = tokio::select! {
                biased;
                result = run_attempt(session.clone()) => match result {
                    Ok(value) => return Ok(value),
                    Err(AttemptError::Restart) => continue,
                    Err(AttemptError::Failed(error)) => error,
                },
                error = match retry_limit {
                    RetryLimit::Policy => Either::Left(attempts.exhausted_on(&session)),
                    RetryLimit::Unlimited(_) => Either::Right(session.ended()),
                } => match (retry_limit, error.kind()) {
                    (RetryLimit::Unlimited(_), _) | (_, ErrorKind::SessionExpired) => error,
                    (RetryLimit::Policy, _) => return Err(error),
                },
            };
            if let RetryLimit::Unlimited(backoff) = retry_limit {
                Box::pin(backoff.wait_before_retry(context, &session, error)).await?;
            // A server can also report `SessionExpired` for a single request. Restarting on that
            // error without consuming a retry would be a busy loop.
            } else if error.kind() != ErrorKind::SessionExpired
                || get_end_reason(&session).is_none()
            {
                Box::pin(attempts.retry(error)).await?;
            }
        }
    }
}

/// Awaits `operation`, a `Curator` node operation inside an attempt, and cancels it at the second
/// disconnect. The client's retry policy would otherwise resend a request that closes each
/// connection, without the attempt's backoff and possibly forever.
pub(crate) async fn limit_resends<T>(
    context: &RecipeContext,
    operation: impl IntoFuture<Output = Result<T>>,
) -> Result<T> {
    let states = context.client.connection_states();
    let mut repeated_disconnects = states
        .filter(|state| ready(*state == ConnectionState::Suspended))
        .skip(1);
    tokio::select! {
        biased;
        Some(_) = repeated_disconnects.next() => {
            let cause = "the connection was lost twice during the request; one cause is a request \
                         larger than the server setting jute.maxbuffer";
            Err(Error::new(ErrorKind::ConnectionLoss, "write", &context.path, cause))
        }
        result = operation => result,
    }
}

/// Runs a multi-step `future` on the session thread, where it receives responses without a thread
/// switch. Dropping the returned future cancels `future`.
pub(crate) fn run_on_session_thread<T: Send + 'static>(
    session: Session,
    context: &RecipeContext,
    future: impl Future<Output = AttemptResult<T>> + Send + 'static,
) -> impl Future<Output = AttemptResult<T>> {
    // `future` is boxed, because the task would otherwise store it twice.
    let future = Box::pin(catch_panic(context.path.clone(), future));
    let (result_sender, result_receiver) = oneshot::channel();
    let cancellation = Cancellation::default();
    let cancel_on_drop = cancellation.cancel_on_drop();
    session.spawn(async move {
        // `select` polls `cancellation` first, and its future is smaller than that of `select!`.
        if let Either::Right((result, _)) =
            select(cancellation.wait_until_cancelled(), future).await
        {
            drop(result_sender.send(result));
        }
    });
    // Without `unconstrained`, an exhausted task budget could let the caller's timeout expire
    // although the result is available.
    unconstrained(result_receiver).map(move |result| {
        drop(cancel_on_drop);
        result.unwrap_or_else(|_| Err(create_task_ended_error(&session, &context.path).into()))
    })
}

/// Creates the error for a task on the session thread that ended without a result: either `session`
/// ended or the task panicked.
pub(crate) fn create_task_ended_error(session: &Session, path: &str) -> Error {
    let cause = "a task on the session thread panicked";
    get_end_reason(session)
        .unwrap_or_else(|| Error::new(ErrorKind::Other, "run the recipe at", path, cause))
}
