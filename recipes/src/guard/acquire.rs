//! Converts a grant from the lock queue into a [`GrantRef`], with retries and a deadline.

use std::time::Instant;

use futures::TryFutureExt;
use zk_curator::{LockKind, Result};

use super::GrantRef;
use crate::common::{Deadline, RecipeContext, RetryLimit, WaitMode, retry_across_sessions};
use crate::lock_queue::{ContenderNode, enqueue_contender};

/// Queues for a lock of `kind`, and retries across sessions until the retry policy is exhausted.
pub(crate) fn wait_for_grant(
    context: &RecipeContext,
    kind: LockKind,
    wait_mode: WaitMode,
) -> impl Future<Output = Result<GrantRef>> {
    let requested_at = Instant::now();
    let grant_future = retry_across_sessions(context, RetryLimit::Policy, move |session| {
        enqueue_contender(session, context, kind, wait_mode, ContenderNode::new())
    });
    grant_future.map_ok(move |queue_grant| {
        GrantRef::from_queue_grant(context, kind, requested_at, queue_grant)
    })
}

/// Runs [`wait_for_grant`] under `deadline`.
pub(crate) fn acquire_grant(
    context: &RecipeContext,
    kind: LockKind,
    deadline: Deadline,
) -> impl Future<Output = Result<GrantRef>> {
    deadline.run_operation(
        context,
        "acquire",
        Box::pin(wait_for_grant(context, kind, deadline.wait_mode())),
    )
}
