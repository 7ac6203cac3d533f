//! Deletes an owned node, in one transaction with the next create under its parent if that create
//! is requested before the delete is sent.
//!
//! A loop that drops a guard and acquires again thus costs one committed write for each grant, not
//! two.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::driver::{MultiOp, NewNode, OpOutput};
use crate::error::Result;
use crate::path::{self, NodePath};
use crate::session::context::PendingDelete;
use crate::session::requests::{
    self, RequestContext, RequestKind, RequestQueue, RequestSpec, Responder,
};

/// A create with more than `MAX_BATCHED_DATA_SIZE` bytes of data could exceed `max_request_size`,
/// which would delay the delete too.
const MAX_BATCHED_DATA_SIZE: usize = 4096;

/// A delete that has not been sent yet.
struct UnsentRelease {
    path: NodePath,
    batched_create: Mutex<Option<BatchedCreate>>,
}

/// A create that is sent with a release. `nodes` holds the node, preceded by its parent if the
/// parent is new. A release carries at most one such create, because two nodes from one transaction
/// would have the same fencing token.
struct BatchedCreate {
    nodes: Vec<NewNode>,
    responder: Responder<Option<OpOutput>>,
}

impl BatchedCreate {
    fn is_cancelled(&self) -> bool {
        let mut trackers = self.nodes.iter().flat_map(|node| &node.tracker);
        trackers.any(|tracker| tracker.is_cancelled())
    }
}

#[derive(Default)]
pub(super) struct ReleaseBatcher {
    latest_release: Mutex<Weak<UnsentRelease>>,
}

impl ReleaseBatcher {
    /// Sends the delete of `path`. If the delete fails, `pending_delete` is dropped and so added to
    /// the cleanup queue.
    pub fn release_node(
        self: &Arc<Self>,
        queue: &Arc<RequestQueue>,
        path: &NodePath,
        pending_delete: PendingDelete,
    ) {
        let unsent_release = Arc::new(UnsentRelease {
            path: path.clone(),
            batched_create: Mutex::new(None),
        });
        let latest_release = Arc::downgrade(&unsent_release);
        let batcher = self.clone();
        let spec = RequestSpec::new("delete", path, RequestKind::Release);
        let response = queue.queue_request(spec, async move |context| {
            let batched_create = {
                // Hold the `latest_release` lock, so that no create is added to a delete that has
                // been sent.
                let _latest_release = batcher.latest_release.lock();
                Arc::into_inner(unsent_release)
                    .and_then(|unsent_release| unsent_release.batched_create.into_inner())
            };
            let Some(batched_create) = batched_create.filter(|create| !create.is_cancelled())
            else {
                let result = requests::send_delete(&context, None).await;
                if requests::is_deleted(&result) {
                    pending_delete.cancel_delete();
                }
                return result;
            };
            send_release_with_create(&context, batched_create).await?;
            pending_delete.cancel_delete();
            Ok(())
        });
        drop(response.detach_request());
        *self.latest_release.lock() = latest_release;
    }

    /// Adds the create of `node` to the latest release, if that release is unsent and the create is
    /// expected to succeed: either `new_parent` is created with `node`, or the parent of `node` is
    /// the released node's parent, which therefore exists.
    ///
    /// The future returns `None` if the server rejected the transaction. The release has then been
    /// repeated as a separate request, and the caller repeats the create, so that each operation
    /// has the same result as without batching.
    pub fn create_with_release(
        &self,
        queue: &Arc<RequestQueue>,
        new_parent: Option<&NewNode>,
        node: &NewNode,
    ) -> Option<impl Future<Output = Result<Option<OpOutput>>> + Send + use<>> {
        let latest_release = self.latest_release.lock();
        let unsent_release = latest_release.upgrade()?;
        let (node_parent, _) = path::split(node.path.server_path());
        let (released_parent, _) = path::split(unsent_release.path.server_path());
        let mut batched_create = unsent_release.batched_create.lock();
        if batched_create.is_some()
            || node.data.len() > MAX_BATCHED_DATA_SIZE
            || (node_parent == released_parent) != new_parent.is_none()
        {
            return None;
        }
        let (responder, response) = Responder::new(queue.status(), "create", &node.path);
        *batched_create = Some(BatchedCreate {
            nodes: new_parent.into_iter().chain([node]).cloned().collect(),
            responder,
        });
        let queue = queue.clone();
        let released_path = unsent_release.path.clone();
        Some(async move {
            let output = response.await?;
            if output.is_none() {
                // The create may need the quota that this delete frees. The release's own delete
                // reports any failure.
                let _ = requests::delete_owned_node(&queue, &released_path).await;
            }
            Ok(output)
        })
    }
}

async fn send_release_with_create(
    context: &RequestContext,
    BatchedCreate {
        nodes,
        mut responder,
    }: BatchedCreate,
) -> Result<()> {
    responder.is_sent = true;
    let delete_op = MultiOp::Delete(context.path.clone(), None);
    let ops: Vec<_> = [delete_op]
        .into_iter()
        .chain(nodes.into_iter().map(MultiOp::Create))
        .collect();
    match requests::send_multi(context, &ops, 0).await {
        Ok(mut outputs) => {
            responder.send_result(Ok(outputs.pop()));
            Ok(())
        }
        Err(error) => {
            // If `error` is unacknowledged, dropping `responder` reports the create as
            // unacknowledged.
            if !error.is_unacknowledged() {
                responder.send_result(Ok(None));
            }
            Err(error)
        }
    }
}
