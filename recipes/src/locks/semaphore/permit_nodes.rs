//! Creates and lists a semaphore's permit nodes.

use std::sync::Arc;

use futures::{FutureExt, TryFutureExt};
use zk_curator::session::{OwnedNode, Session};
use zk_curator::{ErrorKind, LockKind, Result, Watch};

use crate::common::{self, RecipeContext};

const MAX_CREATE_ATTEMPTS: u8 = 3;

pub(super) async fn create_permit_node(
    session: Session,
    context: RecipeContext,
) -> Result<OwnedNode> {
    let create_node =
        || session.create_contender(&context.path, LockKind::Lease, context.data.clone());
    create_with_retries(&session, create_node).await
}

/// Creates the permit node and deletes `mutex_node` in one write. `mutex_node` remains until the
/// permit node exists, so that no Java waiter's permit node can precede the new node: the two
/// waiters would then block each other.
pub(super) async fn exchange_mutex_node(
    session: Session,
    context: RecipeContext,
    mutex_node: Arc<OwnedNode>,
) -> Result<OwnedNode> {
    let exchange_node = || {
        let data = context.data.clone();
        session.trade_for_contender(mutex_node.clone(), &context.path, LockKind::Lease, data)
    };
    match create_with_retries(&session, exchange_node).await {
        Err(error) if error.kind() != ErrorKind::LockLost => {}
        result => return result,
    }
    // A rejection may concern only the delete, and the exchange creates no parent, so a separate
    // create determines the result.
    let mutex_stat = session.persist(|| session.check_exists(mutex_node.path()));
    if let Ok(None) = mutex_stat.await {
        let cause = format!(
            "the node {} of the semaphore's inner mutex was deleted",
            mutex_node.path()
        );
        return Err(context.create_acquire_error(ErrorKind::LockLost, cause));
    }
    create_permit_node(session.clone(), context.clone()).await
}

/// Calls `create_node` up to `MAX_CREATE_ATTEMPTS` times on `session`, which keeps the attempt's
/// position. The retry policy handles the last failure, because the create itself may cause each
/// disconnect.
async fn create_with_retries<F: Future<Output = Result<OwnedNode>>>(
    session: &Session,
    create_node: impl Fn() -> F,
) -> Result<OwnedNode> {
    let mut attempt_count = 0;
    let run_attempt = || {
        attempt_count += 1;
        let may_retry = attempt_count < MAX_CREATE_ATTEMPTS;
        create_node().map(move |result| match result {
            Err(error) if may_retry => Err(error),
            result => Ok(result),
        })
    };
    session.persist(run_attempt).await?
}

/// Returns the names of the nodes under `context.path` that count against the semaphore's `limit`,
/// and a watch for the next change.
pub(super) async fn list_and_watch_permits(
    session: &Session,
    context: &RecipeContext,
) -> Result<(Vec<String>, Watch)> {
    let path = &*context.path;
    let (_, watch) = common::list_and_watch_children(session, path).await?;
    // The watch's listing includes this client's nodes whose deletes are pending.
    let list_permits = || {
        let names = session.get_live_children(path);
        names.and_then(|names| common::retain_contenders(session, path, names, String::as_str))
    };
    Ok((session.persist(list_permits).await?, watch))
}
