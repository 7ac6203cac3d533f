//! Read and watch helpers that several recipes share.

use futures::FutureExt;
use futures::future::join_all;
use zk_curator::session::Session;
use zk_curator::{Error, ErrorKind, LockName, Result, Stat, Watch, WatchEvent, path};

/// Converts an [`ErrorKind::NoNode`] error in `result` into `None`.
pub(crate) fn ignore_no_node<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NoNode => Ok(None),
        result => result.map(Some),
    }
}

/// Whether `stat` matches a node that was created only as a recipe's parent. The check is a
/// heuristic, because a stat does not show whether a node is a container.
pub(crate) fn is_parent_only(stat: &Stat) -> bool {
    matches!(
        stat,
        Stat {
            version: 0,
            data_length: 0,
            cversion: 1..,
            ..
        }
    )
}

/// Whether the `result` of `check_exists` is an ephemeral node. An unreadable node counts as
/// ephemeral, because it may belong to a holder.
pub(crate) fn is_ephemeral(result: Result<Option<Stat>>) -> Result<bool> {
    match result {
        Err(error) if error.kind() == ErrorKind::NoAuth => Ok(true),
        result => Ok(result?.is_some_and(|stat| stat.ephemeral_owner != 0)),
    }
}

/// Removes from `names` the children of `parent` that are neither protected lock nodes nor
/// ephemeral, such as the container of a nested lock. A request is sent only for a name that is not
/// protected.
pub(crate) async fn retain_contenders<T>(
    session: &Session,
    parent: &str,
    mut names: Vec<T>,
    as_str: fn(&T) -> &str,
) -> Result<Vec<T>> {
    let unprotected_names: Vec<_> = names
        .extract_if(.., |name| !LockName::is_protected(as_str(name)))
        .collect();
    if !unprotected_names.is_empty() {
        let exists_requests: Vec<_> = unprotected_names
            .iter()
            .map(|name| session.check_exists(&path::join(parent, as_str(name))))
            .collect();
        let results = Box::pin(join_all(exists_requests)).await;
        for (name, result) in unprotected_names.into_iter().zip(results) {
            names.extend(is_ephemeral(result)?.then_some(name));
        }
    }
    Ok(names)
}

/// Waits until the node at `path` is deleted.
pub(crate) fn wait_until_deleted(
    session: Session,
    path: String,
) -> impl Future<Output = Result<()>> {
    wait_until_node_deleted(session, path, String::clone).map(|(_, result)| result)
}

/// Waits until the node at `get_path(&node)` is deleted, and returns `node` with the result. The
/// path string is allocated only during a read, so that the future does not store it during a long
/// wait.
///
/// The watch is set with a data read, which leaves no watch on the server if the node is already
/// deleted.
#[expect(
    clippy::manual_async_fn,
    reason = "an `async fn` would store its arguments twice"
)]
pub(crate) fn wait_until_node_deleted<N>(
    session: Session,
    node: N,
    get_path: impl Fn(&N) -> String,
) -> impl Future<Output = (N, Result<()>)> {
    async move {
        loop {
            // `data_read` is boxed, because the wait is long and the read would be most of this
            // future's size.
            let data_read = Box::pin(async {
                let path = get_path(&node);
                ignore_no_node(session.persist(|| session.watch_data(&path)).await)
            });
            let watch = match data_read.await {
                Ok(Some((_, watch))) => watch,
                result => return (node, result.map(drop)),
            };
            if watch.await == WatchEvent::Deleted {
                return (node, Ok(()));
            }
        }
    }
}

/// Returns the children of `path`, and a watch for the next change. A missing node has no children,
/// and the watch then fires on its creation.
pub(crate) async fn list_and_watch_children(
    session: &Session,
    path: &str,
) -> Result<(Vec<String>, Watch)> {
    loop {
        if let Some(listing) =
            ignore_no_node(session.persist(|| session.watch_children(path)).await)?
        {
            return Ok(listing);
        }
        if let (None, creation_watch) = session.persist(|| session.watch_exists(path)).await? {
            return Ok((Vec::new(), creation_watch));
        }
    }
}

/// Returns the error that ended `session`, or `None` if `session` has not ended.
pub(super) fn get_end_reason(session: &Session) -> Option<Error> {
    tokio::task::coop::unconstrained(session.ended()).now_or_never()
}
