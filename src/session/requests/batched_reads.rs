//! Reads the data of many nodes, several per request.

use std::sync::Arc;

use futures::TryFutureExt;
use futures::future::{join_all, try_join_all};

use super::read_window::compute_max_window_size;
use super::size::measure_request;
use super::{RequestKind, RequestQueue, RequestSpec, get_data};
use crate::error::{ErrorKind, Result};
use crate::path::NodePath;
use crate::types::NodeData;

/// Bounds the reads in one request. The server builds a complete response before sending it, and
/// the client disconnects if that delay exceeds the read timeout.
pub(super) const MAX_READS_PER_REQUEST: usize = 80;
/// The maximum bytes of data in one response, if the nodes' sizes are known.
const MAX_RESPONSE_SIZE: usize = 256 * 1024;

/// One result for each requested path, in order.
pub(crate) type ReadResults = Vec<Result<NodeData>>;

/// A node to read, with the size of its data if that size is known.
#[derive(Clone)]
pub(crate) struct SizedPath {
    pub path: NodePath,
    pub data_size: Option<usize>,
}

fn measure_read(path: &NodePath) -> usize {
    measure_request(path.server_path(), 0)
}

/// Separates a failure of the connection or the session from an error that concerns one node.
pub(crate) fn propagate_session_error<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(error) if error.kind().is_transient() || error.kind() == ErrorKind::Closed => {
            Err(error)
        }
        result => Ok(result),
    }
}

/// Queues the requests for all `nodes` immediately.
pub(crate) fn get_data_of_each(
    queue: &Arc<RequestQueue>,
    mut nodes: &[SizedPath],
) -> impl Future<Output = Result<ReadResults>> + Send + use<> {
    let mut responses = Vec::new();
    while !nodes.is_empty() {
        let (batch, remaining_nodes) = nodes.split_at(find_batch_length(queue, nodes));
        responses.push(read_batch(queue, batch));
        nodes = remaining_nodes;
    }
    try_join_all(responses).map_ok(|batches| batches.into_iter().flatten().collect())
}

fn find_batch_length(queue: &RequestQueue, nodes: &[SizedPath]) -> usize {
    let mut total_request_size = 0;
    let mut total_response_size = 0;
    let mut unsized_node_count = 0;
    let fits_in_batch = |SizedPath { path, data_size }: &&SizedPath| {
        total_request_size += measure_read(path);
        total_response_size += data_size.unwrap_or(0);
        unsized_node_count += usize::from(data_size.is_none());
        // A batch takes at most half of the largest read window, so two batches fit in that window.
        total_request_size <= queue.config().max_request_size
            && total_response_size <= MAX_RESPONSE_SIZE
            && unsized_node_count
                <= compute_max_window_size(
                    queue.parameters().timeout,
                    queue.config().max_request_size,
                ) / 2
    };
    nodes
        .iter()
        .take(MAX_READS_PER_REQUEST)
        .take_while(fits_in_batch)
        .count()
        .max(1)
}

fn read_batch(
    queue: &Arc<RequestQueue>,
    batch: &[SizedPath],
) -> impl Future<Output = Result<ReadResults>> + Send + use<> {
    let paths: Arc<[NodePath]> = batch.iter().map(|node| node.path.clone()).collect();
    let response_size: Option<usize> = batch.iter().map(|node| node.data_size).sum();
    let kind = response_size.map_or(
        RequestKind::UnsizedRead(batch.len()),
        RequestKind::SizedRead,
    );
    let spec = RequestSpec::new("read", &batch[0].path, kind)
        .with_payload_size(paths[1..].iter().map(measure_read).sum())
        .with_paths(paths.iter());
    let measure_response =
        |results: &ReadResults| results.iter().flatten().map(|(data, _)| data.len()).sum();
    let requested_paths = paths.clone();
    let response = queue.queue_measured_request(spec, measure_response, async move |context| {
        let server_paths: Vec<_> = paths.iter().map(NodePath::server_path).collect();
        let results = context.client.get_data_of_each(&server_paths).await?;
        let record_result = |(result, path): (Result<NodeData>, &NodePath)| {
            result
                .inspect(|(_, stat)| context.queue.zxids().record_stat(path, stat))
                .map_err(|error| error.during("read", path.client_path()))
        };
        Ok(results
            .into_iter()
            .zip(&*paths)
            .map(record_result)
            .collect())
    });
    let queue = queue.clone();
    async move {
        match response.await {
            // The server settings zookeeper.multiRead.maxOps and maxResponseBytes do not limit
            // single reads.
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                let results =
                    join_all(requested_paths.iter().map(|path| get_data(&queue, path))).await;
                results.into_iter().map(propagate_session_error).collect()
            }
            results => results,
        }
    }
}
