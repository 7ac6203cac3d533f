//! Leader election. The leader is the holder of a mutex for which the candidates queue repeatedly.

mod candidate;
mod latch;
mod observer;
mod selector;

use std::sync::Arc;
use std::time::Instant;

use zk_curator::{LockKind, Result};

pub use self::latch::{LeaderLatch, LeaderLatchListener, Leadership, Rejoin};
pub use self::observer::LeaderObserver;
pub use self::selector::LeaderSelector;
use crate::Guard;
use crate::common::{self, Backoff, RecipeContext, RetryLimit, SessionAccess, WaitMode};
use crate::guard::GrantRef;
use crate::lock_queue::{self, ContenderNode};

/// Waits until the candidate is first in the queue at `context.path`, retrying through any outage.
#[tracing::instrument(
    name = "wait_for_leadership",
    level = "debug",
    skip_all,
    fields(path = ?context)
)]
async fn wait_for_leadership(
    context: &RecipeContext,
    kind: LockKind,
    create_contender_node: impl Fn() -> Result<Arc<ContenderNode>>,
) -> Result<Guard> {
    let requested_at = Instant::now();
    let enqueue_candidate = |session| {
        let grant_future = create_contender_node().map(|contender_node| {
            lock_queue::enqueue_contender(session, context, kind, WaitMode::Wait, contender_node)
        });
        async { grant_future?.await }
    };
    let backoff = Backoff::new(SessionAccess::Write);
    let result =
        common::retry_across_sessions(context, RetryLimit::Unlimited(&backoff), enqueue_candidate)
            .await;
    let queue_grant =
        result.map_err(|error| error.during("join the election at", &context.path))?;

    let grant_ref = GrantRef::from_queue_grant(context, kind, requested_at, queue_grant);
    Ok(Guard::new(vec![grant_ref], None))
}
