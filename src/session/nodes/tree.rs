//! Deletes a node and all its descendants.

use std::sync::Arc;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};

use crate::driver::MultiOp;
use crate::error::{Error, ErrorKind, NO_NODE_CAUSE, Result, ignore_error_kind};
use crate::path::NodePath;
use crate::session::context::NodeIdentity;
use crate::session::requests::{
    RequestQueue, commit_transaction, delete_node, get_children, get_stat,
};

const MAX_NODES_PER_BATCH: usize = 128;
const MAX_BATCHES_IN_FLIGHT: usize = 4;
/// Bounds the passes over a tree in which another client continuously creates nodes.
const MAX_PASS_COUNT: usize = 10;

/// Deletes the tree at `path`, not atomically. `version` is checked before any descendant is
/// deleted.
///
/// `identity` is set to the node's identity before its children are deleted. A later pass or
/// attempt then neither deletes a tree that has replaced the original tree, nor reports its own
/// completed delete as a missing node.
pub(crate) async fn delete_tree(
    queue: &Arc<RequestQueue>,
    path: &NodePath,
    version: Option<i32>,
    identity: &mut Option<NodeIdentity>,
) -> Result<()> {
    let mut pass_count = 0;
    while identity.is_none() || has_same_identity(queue, path, identity).await? {
        match delete_node(queue, path, version).await {
            Err(error) if error.kind() == ErrorKind::NotEmpty && pass_count == MAX_PASS_COUNT => {
                return Err(error.with_hint(format_args!(
                    "the node had new children after each of {MAX_PASS_COUNT} passes that deleted \
                     its descendants"
                )));
            }
            Err(error) if error.kind() == ErrorKind::NotEmpty => pass_count += 1,
            // The server can delete an emptied container before this delete.
            Err(error) if error.kind() == ErrorKind::NoNode && identity.is_some() => break,
            result => return result,
        }
        if !has_same_identity(queue, path, identity).await? {
            break;
        }
        // Regardless of the outcome of a descendant's delete, the node at `path` has not been
        // deleted.
        delete_descendants(queue, path)
            .await
            .map_err(|error| error.clear_unacknowledged())?;
    }
    // For a caller that passes `version`, success means that no other client deleted the node.
    version.map_or(Ok(()), |_| {
        Err(Error::new(
            ErrorKind::NoNode,
            "delete",
            path.client_path(),
            NO_NODE_CAUSE,
        ))
    })
}

async fn has_same_identity(
    queue: &Arc<RequestQueue>,
    path: &NodePath,
    identity: &mut Option<NodeIdentity>,
) -> Result<bool> {
    let current_stat = get_stat(queue, path)
        .await
        .map_err(|error| error.clear_unacknowledged())?;
    Ok(current_stat.is_some_and(|stat| *identity.get_or_insert((&stat).into()) == (&stat).into()))
}

/// Deletes the descendants of `path`, level by level instead of recursing, so that a deep tree
/// cannot overflow the stack.
async fn delete_descendants(queue: &Arc<RequestQueue>, path: &NodePath) -> Result<()> {
    let mut levels = vec![vec![path.clone()]];
    while let Some(parent_paths) = levels.last().filter(|level| !level.is_empty()) {
        let mut children = Vec::new();
        for batch in parent_paths.chunks(MAX_NODES_PER_BATCH) {
            children.extend(
                try_join_all(batch.iter().map(|parent| list_child_paths(queue, parent)))
                    .await?
                    .concat(),
            );
        }
        levels.push(delete_leaves(queue, &children).await?);
    }
    for emptied_parents in levels.iter().skip(1).rev() {
        delete_leaves(queue, emptied_parents).await?;
    }
    Ok(())
}

async fn list_child_paths(queue: &Arc<RequestQueue>, parent: &NodePath) -> Result<Vec<NodePath>> {
    let names = ignore_error_kind(ErrorKind::NoNode, get_children(queue, parent).await)?
        .unwrap_or_default();
    Ok(names.iter().map(|name| parent.join_child(name)).collect())
}

/// Deletes the nodes in `paths` that have no children, and returns the paths of the nodes that have
/// children.
async fn delete_leaves(queue: &Arc<RequestQueue>, paths: &[NodePath]) -> Result<Vec<NodePath>> {
    let batches: Vec<_> = paths
        .chunks(MAX_NODES_PER_BATCH)
        .map(|batch| delete_batch(queue, batch))
        .collect();
    stream::iter(batches)
        .buffer_unordered(MAX_BATCHES_IN_FLIGHT)
        .try_concat()
        .await
}

async fn delete_batch(queue: &Arc<RequestQueue>, batch: &[NodePath]) -> Result<Vec<NodePath>> {
    let delete_ops = batch
        .iter()
        .map(|path| MultiOp::Delete(path.clone(), None))
        .collect();
    if commit_transaction(queue, &batch[0], delete_ops, None)
        .await
        .is_ok()
    {
        return Ok(Vec::new());
    }
    let responses: Vec<_> = batch
        .iter()
        .map(|path| delete_node(queue, path, None))
        .collect();
    let mut parent_paths = Vec::new();
    for (path, response) in batch.iter().zip(responses) {
        if ignore_error_kind(
            ErrorKind::NotEmpty,
            ignore_error_kind(ErrorKind::NoNode, response.await),
        )?
        .is_none()
        {
            parent_paths.push(path.clone());
        }
    }
    Ok(parent_paths)
}
