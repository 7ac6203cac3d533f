//! Implements a session's reads. Each read is queued immediately and has one attempt.

use std::sync::Arc;

use super::RequestKind::{ReadBarrier, SizedRead, UnsizedRead};
use super::size::LENGTH_PREFIX_SIZE;
use super::{Reply, RequestQueue, RequestSpec};
use crate::error::{ErrorKind, Result, ignore_error_kind};
use crate::lock_name::list_create_prefixes;
use crate::path::NodePath;
use crate::types::{Acl, NodeData, Stat};

pub(crate) fn measure_listing(names: &[String]) -> usize {
    names
        .iter()
        .map(|name| LENGTH_PREFIX_SIZE + name.len())
        .sum()
}

pub(crate) fn get_stat(queue: &Arc<RequestQueue>, path: &NodePath) -> Reply<Option<Stat>> {
    queue.queue_request(
        RequestSpec::new("check", path, SizedRead(0)),
        async |context| {
            let stat = context.client.get_stat(context.path.server_path()).await?;
            Ok(stat.inspect(|stat| context.record_stat(stat)))
        },
    )
}

pub(crate) fn get_data(queue: &Arc<RequestQueue>, path: &NodePath) -> Reply<NodeData> {
    let spec = RequestSpec::new("read", path, UnsizedRead(1));
    let measure_response = |(data, _): &NodeData| data.len();
    queue.queue_measured_request(spec, measure_response, async |context| {
        let (data, stat) = context.client.get_data(context.path.server_path()).await?;
        context.record_stat(&stat);
        Ok((data, stat))
    })
}

pub(crate) fn get_children(queue: &Arc<RequestQueue>, path: &NodePath) -> Reply<Vec<String>> {
    let spec = RequestSpec::new("list", path, UnsizedRead(1));
    let measure_response = |names: &Vec<_>| measure_listing(names);
    queue.queue_measured_request(spec, measure_response, async |context| {
        let (names, stat) = context
            .client
            .get_children(context.path.server_path())
            .await?;
        context.record_stat(&stat);
        Ok(names)
    })
}

pub(crate) fn get_acl(queue: &Arc<RequestQueue>, path: &NodePath) -> Reply<(Vec<Acl>, Stat)> {
    let spec = RequestSpec::new("read the ACL of", path, SizedRead(0));
    queue.queue_request(spec, async |context| {
        context.client.get_acl(context.path.server_path()).await
    })
}

pub(crate) fn sync_path(queue: &Arc<RequestQueue>, path: &NodePath) -> Reply<()> {
    let spec = RequestSpec::new("sync", path, ReadBarrier);
    queue.queue_request(spec, async |context| {
        context.client.sync_path(context.path.server_path()).await
    })
}

/// A parent's children, sorted by name.
struct SortedNames(Vec<String>);

/// Finds the node that a create of `prefix` produced, as of the write barrier that follows each
/// reconnect. Concurrent searches under one parent share a listing.
pub(crate) async fn find_node_by_prefix(
    queue: &Arc<RequestQueue>,
    prefix: &NodePath,
) -> Result<Option<NodePath>> {
    let parent = prefix.parent();
    let list_sorted_children = async |queue: Arc<RequestQueue>, parent: NodePath| -> Result<_> {
        let listing = ignore_error_kind(ErrorKind::NoNode, get_children(&queue, &parent).await)?;
        let mut names = listing.unwrap_or_default();
        names.sort_unstable();
        Ok(Arc::new(SortedNames(names)))
    };
    let listing = queue.share_read(&parent, list_sorted_children(queue.clone(), parent.clone()));
    let SortedNames(names) = &*listing.await?;
    let first_candidate = names.get(names.partition_point(|name| **name < *prefix.name()));
    let is_match = |name: &&String| {
        list_create_prefixes(name).any(|create_prefix| create_prefix == prefix.name())
    };
    Ok(first_candidate
        .filter(is_match)
        .map(|name| parent.join_child(name)))
}

/// Returns whether there may be several servers. A standalone server processes a session's requests
/// in order, across connections.
pub(crate) async fn is_ensemble(queue: &Arc<RequestQueue>) -> Result<bool> {
    match get_data(queue, &NodePath::new("", "/zookeeper/config")).await {
        Ok((members, _)) => Ok(!members.is_empty()),
        Err(error) if matches!(error.kind(), ErrorKind::NoAuth | ErrorKind::NoNode) => Ok(true),
        Err(error) => Err(error),
    }
}
