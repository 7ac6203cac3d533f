//! Creates the missing ancestors of a node.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};

use crate::driver::{MultiOp, NewNode};
use crate::error::{Error, ErrorKind, Result};
use crate::path::{NodePath, Root};
use crate::session::requests::{
    RequestQueue, commit_transaction, create_node, describe_node, get_stat,
};
use crate::types::{CreateMode, Stat};

/// The server may delete a container between its create and its child's create.
/// `MAX_CREATE_ATTEMPTS` consecutive failures indicate a different cause.
const MAX_CREATE_ATTEMPTS: usize = 5;

/// Specifies how a create handles missing ancestors. The chroot and the namespace are always
/// created, as persistent nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ParentMode {
    None,
    Persistent,
    /// Containers that are created in one transaction with the node. The server never deletes a
    /// container that has had no child, so a separate create could leak a container permanently.
    Containers,
    /// Containers whose transaction also creates and deletes a child. This mode saves the round
    /// trip that finds the missing ancestors, but watchers observe the extra child.
    ContainersWithTemporaryChild,
}

/// Creates the missing ancestors and retries the create of `node`, after a first create has
/// failed with `last_error`, a `NoNode`.
pub(crate) async fn create_with_parents(
    queue: &Arc<RequestQueue>,
    node: &NewNode,
    parent_mode: ParentMode,
    last_error: Error,
) -> Result<(NodePath, Stat)> {
    match parent_mode {
        ParentMode::None if !node.path.parent().is_in_root() => Err(last_error),
        ParentMode::None | ParentMode::Persistent => {
            create_after_parents(queue, node, parent_mode, last_error).await
        }
        ParentMode::Containers => {
            match create_with_containers(queue, node, last_error.clone()).await {
                // The transaction may have exceeded `max_request_size`, and `node` may fit in a
                // separate request.
                Err(error) if error.kind() == ErrorKind::LimitExceeded => {
                    create_after_parents(
                        queue,
                        node,
                        ParentMode::ContainersWithTemporaryChild,
                        last_error,
                    )
                    .await
                }
                result => result,
            }
        }
        ParentMode::ContainersWithTemporaryChild => {
            match create_after_parents(queue, node, parent_mode, last_error.clone()).await {
                // An ACL may allow creating children but not deleting them.
                Err(error) if error.kind() == ErrorKind::NoAuth => {
                    create_with_containers(queue, node, last_error).await
                }
                result => result,
            }
        }
    }
}

async fn create_after_parents(
    queue: &Arc<RequestQueue>,
    node: &NewNode,
    parent_mode: ParentMode,
    mut last_error: Error,
) -> Result<(NodePath, Stat)> {
    for _ in 0..MAX_CREATE_ATTEMPTS {
        let ancestors = describe_ancestors(queue, &node.path.parent(), parent_mode).await;
        let ancestor_error = create_ancestors(queue, ancestors);
        match create_node(queue, node).await {
            Err(error) if error.kind() == ErrorKind::NoNode => {
                last_error = ancestor_error.await.unwrap_or(error)
            }
            result => return result,
        }
    }
    Err(last_error.clear_unacknowledged())
}

async fn create_with_containers(
    queue: &Arc<RequestQueue>,
    node: &NewNode,
    mut last_error: Error,
) -> Result<(NodePath, Stat)> {
    let ancestors: Vec<_> = node.path.parent().ancestors_and_self().collect();
    // A concurrent create can precede this create at each ancestor in turn, which costs one attempt
    // per ancestor.
    for _ in 0..MAX_CREATE_ATTEMPTS + ancestors.len() {
        // A failed read counts as an existing ancestor. If the ancestor is missing, the transaction
        // fails.
        let stats = join_all(ancestors.iter().map(|path| get_stat(queue, path))).await;
        let existing_count = stats
            .iter()
            .take_while(|stat| !matches!(stat, Ok(None)))
            .count();
        let mut ops = Vec::new();
        for path in &ancestors[existing_count..] {
            let ancestor = describe_parent(queue, path.clone(), ParentMode::Containers).await;
            ops.push(MultiOp::Create(ancestor));
        }
        ops.push(MultiOp::Create(node.clone()));
        last_error = match commit_transaction(queue, &node.path, ops, None)
            .await
            .map(|mut results| results.pop())
        {
            Ok(Some((path, Some(stat)))) => return Ok((path, stat)),
            Ok(last_result) => {
                return read_created_node(
                    queue,
                    last_result.map_or(node.path.clone(), |(path, _)| path),
                )
                .await;
            }
            Err(error) => error,
        };
        let is_ancestor_error = last_error.path() != Some(node.path.client_path());
        match last_error.kind() {
            ErrorKind::NoNode => {}
            ErrorKind::NodeExists if is_ancestor_error => {}
            _ => break,
        }
    }
    Err(last_error)
}

/// Reads the stat of the created node at `path`, because servers before 3.7.2, 3.8.2 and 3.9.0 send
/// no stat for a create in a transaction.
async fn read_created_node(queue: &Arc<RequestQueue>, path: NodePath) -> Result<(NodePath, Stat)> {
    let stat = get_stat(queue, &path).await.ok().flatten();
    let cause = "the node was created, but its stat could not be read";
    let stat = stat.ok_or_else(|| {
        Error::new(
            ErrorKind::ConnectionLoss,
            "create",
            path.client_path(),
            cause,
        )
    });
    Ok((path, stat.map_err(|error| error.mark_unacknowledged())?))
}

pub(super) async fn describe_parent(
    queue: &RequestQueue,
    path: NodePath,
    parent_mode: ParentMode,
) -> NewNode {
    let is_parent_container = !path.is_in_root() && parent_mode != ParentMode::Persistent;
    let mode = if is_parent_container {
        CreateMode::Container
    } else {
        CreateMode::Persistent
    };
    NewNode {
        is_parent_container,
        ..describe_node(queue, path, Arc::default(), mode).await
    }
}

/// Describes `parent` and each of its ancestors, outermost first.
async fn describe_ancestors(
    queue: &RequestQueue,
    parent: &NodePath,
    parent_mode: ParentMode,
) -> Vec<NewNode> {
    let mut ancestors = Vec::new();
    for path in parent.ancestors_and_self() {
        ancestors.push(describe_parent(queue, path, parent_mode).await);
    }
    ancestors
}

/// Creates the chroot and the namespace if they are missing, so that `/` exists in every view.
///
/// The root's existence is never cached: the server deletes an empty namespace that Java Curator
/// created, and data can be erased.
pub(crate) async fn create_root(queue: &Arc<RequestQueue>, root: &Root) -> Result<()> {
    let create_if_missing = async {
        if let Some(path) = root.path()
            && get_stat(queue, &path).await?.is_none()
        {
            let ancestors = describe_ancestors(queue, &path, ParentMode::None).await;
            return create_ancestors(queue, ancestors).await.map_or(Ok(()), Err);
        }
        Ok(())
    };
    create_if_missing.await.map_err(Error::clear_unacknowledged)
}

/// Like `create_root`, but ignores `NoAuth` and `ReadOnly`, so that a client that cannot create the
/// root receives the result of its own request.
pub(crate) async fn try_create_root(queue: &Arc<RequestQueue>, root: &Root) -> Result<()> {
    match create_root(queue, root).await {
        Err(error) if matches!(error.kind(), ErrorKind::NoAuth | ErrorKind::ReadOnly) => Ok(()),
        result => result,
    }
}

/// Sends pipelined creates for `ancestors`. Returns the deepest error other than `NodeExists` and
/// `NoNode`, because the create of an existing ancestor may be rejected too.
fn create_ancestors(
    queue: &Arc<RequestQueue>,
    ancestors: Vec<NewNode>,
) -> impl Future<Output = Option<Error>> + use<> {
    let responses: Vec<_> = ancestors
        .into_iter()
        .map(|node| create_parent(queue, node))
        .collect();
    join_all(responses).map(|results| {
        let mut errors = results.into_iter().filter_map(Result::err);
        errors.rfind(|error| !matches!(error.kind(), ErrorKind::NodeExists | ErrorKind::NoNode))
    })
}

/// Creates `parent`. For a container, the same transaction creates and deletes a child, because the
/// server never deletes a container that has had no child.
pub(super) fn create_parent(
    queue: &Arc<RequestQueue>,
    parent: NewNode,
) -> BoxFuture<'static, Result<()>> {
    if !parent.is_parent_container {
        return create_node(queue, &parent)
            .map(|result| result.map(drop))
            .boxed();
    }
    let child = NewNode {
        path: parent.path.join_child("_"),
        mode: CreateMode::Persistent,
        is_parent_container: false,
        ..parent.clone()
    };
    let error_path = parent.path.clone();
    let delete_child = MultiOp::Delete(child.path.clone(), None);
    let ops = vec![
        MultiOp::Create(parent),
        MultiOp::Create(child),
        delete_child,
    ];
    commit_transaction(queue, &error_path, ops, None)
        .map(|result| result.map(drop))
        .boxed()
}
