//! Excludes nodes whose delete is pending from the listings in which recipes count participants.

use std::sync::Arc;

use futures::future::join_all;

use super::{RequestKind, RequestQueue, RequestSpec, delete_owned_node, measure_listing};
use crate::error::{ErrorKind, Result, ignore_error_kind};
use crate::path::NodePath;

struct Listing {
    live_names: Vec<String>,
    pending_delete_paths: Vec<NodePath>,
}

/// Lists the children of `parent` that have no pending delete. Sends the request immediately.
pub(crate) fn list_live_children(
    queue: &Arc<RequestQueue>,
    parent: &NodePath,
) -> impl Future<Output = Result<Vec<String>>> + Send + use<> {
    let measure_response = |listing: &Listing| measure_listing(&listing.live_names);
    let listing = queue.queue_measured_request(
        RequestSpec::new("list", parent, RequestKind::UnsizedRead(1)),
        measure_response,
        async |context| {
            let (mut live_names, stat) = context
                .client
                .get_children(context.path.server_path())
                .await?;
            context.record_stat(&stat);
            // The extraction must run in response order: a delete that was sent after the listing
            // could otherwise have removed its path from `cleanup_queue` already.
            let pending_delete_paths = context
                .queue
                .client_context()
                .cleanup_queue
                .extract_queued_children(&context.path, &mut live_names);
            Ok(Listing {
                live_names,
                pending_delete_paths,
            })
        },
    );
    let queue = queue.clone();
    async move {
        let Some(listing) = ignore_error_kind(ErrorKind::NoNode, listing.await)? else {
            return Ok(Vec::new());
        };
        // Omitting `pending_delete_paths` from the listing is insufficient: a delayed fenced write
        // can commit for as long as its node exists.
        if !listing.pending_delete_paths.is_empty() {
            let deletes = listing
                .pending_delete_paths
                .iter()
                .map(|path| delete_owned_node(&queue, path));
            for result in Box::pin(join_all(deletes)).await {
                ignore_error_kind(ErrorKind::NoNode, result)?;
            }
        }
        Ok(listing.live_names)
    }
}
