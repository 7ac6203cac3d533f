//! Implements a session's writes. Each write is queued immediately and has one attempt.

use std::sync::Arc;

use futures::TryFutureExt;

use super::ephemerals::Reservation;
use super::size::{measure_acl, measure_node_payload, measure_op, measure_transaction};
use super::{Reply, RequestContext, RequestKind, RequestQueue, RequestSpec};
use crate::driver::{CreateAttempt, MultiError, MultiOp, NewNode, OpOutput};
use crate::error::{Error, ErrorKind, Result};
use crate::path::NodePath;
use crate::types::{Acl, CreateMode, Stat};

pub(crate) const COMMIT_OPERATION: &str = "commit a transaction on";

/// Returns the nodes that must exist for a transaction to commit, or an error that prevents the
/// transaction from being sent.
pub(crate) type Fence = Arc<dyn Fn(&RequestQueue) -> Result<Vec<NodePath>> + Send + Sync>;

/// Describes the node at `path`, with the ACL provider's ACL.
pub(crate) async fn describe_node(
    queue: &RequestQueue,
    path: NodePath,
    data: Arc<[u8]>,
    mode: CreateMode,
) -> NewNode {
    let acl = queue.config().resolve_acl(&path).await;
    NewNode {
        path,
        data,
        mode,
        acl,
        ttl: None,
        is_parent_container: false,
        tracker: None,
    }
}

pub(crate) fn create_node(queue: &Arc<RequestQueue>, node: &NewNode) -> Reply<(NodePath, Stat)> {
    let spec = RequestSpec::new("create", &node.path, RequestKind::Write).with_payload_size(
        measure_node_payload(node, queue.parameters().auth_entry_size),
    );
    let node = node.clone();
    queue.queue_request(spec, async move |context| {
        let reservation = reserve_ephemeral_capacity(&context.queue, &node)?;
        let attempt = start_tracked_attempt(&node)?;
        let result = context.client.create_node(&node).await;
        if let Some(attempt) = attempt {
            attempt.record_outcome(result.as_ref().map(|(path, _)| path));
        }
        let (path, stat) = result?;
        context.queue.zxids().record_stat(&path, &stat);
        if let Some(reservation) = reservation {
            reservation.confirm_create(&path, Some(&stat));
        }
        Ok((path, stat))
    })
}

/// Sends `first_op` and the create of `node` as one transaction.
pub(crate) fn create_in_multi(
    queue: &Arc<RequestQueue>,
    first_op: MultiOp,
    node: NewNode,
) -> impl Future<Output = Result<OpOutput>> + use<> {
    let path = node.path.clone();
    commit_transaction(queue, &path, vec![first_op, MultiOp::Create(node)], None)
        .map_ok(|mut results| results.pop().unwrap_or((path, None)))
}

pub(crate) fn set_data(
    queue: &Arc<RequestQueue>,
    path: &NodePath,
    data: Arc<[u8]>,
    version: Option<i32>,
) -> Reply<Stat> {
    let spec = RequestSpec::new("write", path, RequestKind::Write).with_payload_size(data.len());
    queue.queue_request(spec, async move |context| {
        let path = context.path.server_path();
        let stat = context.client.set_data(path, &data, version).await?;
        context.record_stat(&stat);
        Ok(stat)
    })
}

pub(crate) fn set_acl(
    queue: &Arc<RequestQueue>,
    path: &NodePath,
    acl: Arc<[Acl]>,
    version: Option<i32>,
) -> Reply<Stat> {
    let spec = RequestSpec::new("set the ACL of", path, RequestKind::Write)
        .with_payload_size(measure_acl(&acl, queue.parameters().auth_entry_size));
    queue.queue_request(spec, async move |context| {
        context
            .client
            .set_acl(context.path.server_path(), &acl, version)
            .await
    })
}

pub(crate) fn delete_node(
    queue: &Arc<RequestQueue>,
    path: &NodePath,
    version: Option<i32>,
) -> Reply<()> {
    let spec = RequestSpec::new("delete", path, RequestKind::Delete);
    queue.queue_request(spec, async move |context| {
        send_delete(&context, version).await
    })
}

/// Deletes the node at `path`, which this client has owned, with priority over a backlog of reads.
pub(crate) fn delete_owned_node(queue: &Arc<RequestQueue>, path: &NodePath) -> Reply<()> {
    let spec = RequestSpec::new("delete", path, RequestKind::Release);
    queue.queue_request(spec, async |context| send_delete(&context, None).await)
}

/// Commits `ops` as one transaction. An error names `error_path` unless a specific operation caused
/// the error.
pub(crate) fn commit_transaction(
    queue: &Arc<RequestQueue>,
    error_path: &NodePath,
    ops: Vec<MultiOp>,
    fence: Option<Fence>,
) -> Reply<Vec<OpOutput>> {
    let spec = RequestSpec::new(COMMIT_OPERATION, error_path, RequestKind::Write)
        .with_payload_size(measure_ops(queue, &ops))
        .with_paths(ops.iter().map(MultiOp::path));
    queue.queue_request(spec, async move |context| {
        // `fence` is evaluated immediately before the send, so that the transaction is sent before
        // any release or not at all.
        let fence_paths = fence.map_or(Ok(Vec::new()), |fence| fence(&context.queue))?;
        let fence_check_count = fence_paths.len();
        let fence_checks = fence_paths
            .into_iter()
            .map(|path| MultiOp::Check(path, None));
        let ops: Vec<_> = fence_checks.chain(ops).collect();
        send_multi(&context, &ops, fence_check_count).await
    })
}

pub(crate) async fn send_delete(context: &RequestContext, version: Option<i32>) -> Result<()> {
    let result = context
        .client
        .delete_node(context.path.server_path(), version)
        .await;
    if is_deleted(&result) {
        context.queue.ephemerals().remove_node(&context.path);
    }
    result
}

/// Returns whether the `result` of a delete shows that the node no longer exists.
pub(crate) fn is_deleted(result: &Result<()>) -> bool {
    result
        .as_ref()
        .err()
        .is_none_or(|error| error.kind() == ErrorKind::NoNode)
}

/// Sends `ops` as one transaction. The first `fence_check_count` operations are a fence, and are
/// omitted from the results. Only the last operation may be a tracked create.
pub(crate) async fn send_multi(
    context: &RequestContext,
    ops: &[MultiOp],
    fence_check_count: usize,
) -> Result<Vec<OpOutput>> {
    let RequestContext {
        client,
        queue,
        path,
    } = context;
    let size = measure_transaction(measure_ops(queue, ops));
    queue.config().check_size(size, COMMIT_OPERATION, path)?;
    let reserve_op_capacity = |op: &MultiOp| match op {
        MultiOp::Create(node) => reserve_ephemeral_capacity(queue, node),
        _ => Ok(None),
    };
    let reservations = ops
        .iter()
        .map(reserve_op_capacity)
        .collect::<Result<Vec<_>>>()?;
    let attempt = match ops.last() {
        Some(MultiOp::Create(node)) => start_tracked_attempt(node)?,
        _ => None,
    };
    let result = client.commit_multi(ops).await.map_err(|error| match error {
        MultiError::Operation(index, error) => {
            let op_path = ops[index].path().client_path();
            if index < fence_check_count && error.kind() == ErrorKind::NoNode {
                let cause = format!("the lock node {op_path:?} no longer exists");
                Error::new(
                    ErrorKind::LockLost,
                    COMMIT_OPERATION,
                    path.client_path(),
                    cause,
                )
            } else {
                error
                    .during(ops[index].operation_name(), op_path)
                    .clear_unacknowledged()
            }
        }
        MultiError::Request(error) => error,
    });
    if let Some(attempt) = attempt
        && let Some(output) = result.as_ref().map(|outputs| outputs.last()).transpose()
    {
        attempt.record_outcome(output.map(|(path, _)| path));
    }
    let mut outputs = result?;
    for ((op, output), reservation) in ops.iter().zip(&outputs).zip(reservations) {
        record_op_output(queue, op, output, reservation);
    }
    outputs.drain(..fence_check_count.min(outputs.len()));
    Ok(outputs)
}

fn measure_ops(queue: &RequestQueue, ops: &[MultiOp]) -> usize {
    let auth_entry_size = queue.parameters().auth_entry_size;
    ops.iter().map(|op| measure_op(op, auth_entry_size)).sum()
}

fn start_tracked_attempt(node: &NewNode) -> Result<Option<CreateAttempt>> {
    node.tracker
        .as_ref()
        .map(|tracker| tracker.start_attempt())
        .transpose()
}

fn reserve_ephemeral_capacity<'a>(
    queue: &'a RequestQueue,
    node: &NewNode,
) -> Result<Option<Reservation<'a>>> {
    node.is_ephemeral()
        .then(|| queue.ephemerals().reserve_capacity(&node.path))
        .transpose()
}

fn record_op_output(
    queue: &RequestQueue,
    op: &MultiOp,
    (path, stat): &OpOutput,
    reservation: Option<Reservation<'_>>,
) {
    if let Some(stat) = stat {
        queue.zxids().record_stat(path, stat);
    }
    if let Some(reservation) = reservation {
        reservation.confirm_create(path, stat.as_ref());
    }
    match (op, stat) {
        (MultiOp::Create(node), Some(stat)) if node.is_parent_container => {
            queue.client_context().containers.insert(path, stat);
        }
        (MultiOp::Delete(..), _) => queue.ephemerals().remove_node(path),
        _ => {}
    }
}
