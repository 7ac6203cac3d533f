//! Reads any number of nodes of any size, without delaying the heartbeat.
//!
//! Reading a node's size takes a separate request, which costs ten times as much as reading a small
//! node in a batch. Sizes are therefore checked first only until the reads have measured the
//! connection's bandwidth. After that measurement, as many nodes are read unchecked as the
//! connection could deliver in a quarter of the session timeout if each node had the maximum size.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::batched_reads::{
    MAX_READS_PER_REQUEST, ReadResults, SizedPath, propagate_session_error,
};
use super::read_window::count_deliverable_nodes;
use super::{RequestQueue, get_data, get_data_of_each, get_stat};
use crate::clock;
use crate::error::Result;
use crate::path::NodePath;

/// The number of nodes whose sizes are read before their data. The data of those nodes must reach
/// `MIN_SAMPLE_SIZE` to yield a bandwidth sample.
const CHECKED_CHUNK_SIZE: usize = 4096;
const STATS_IN_FLIGHT: usize = 256;
/// A transfer of fewer than `MIN_SAMPLE_SIZE` bytes can pass a rate limiter in one burst, and would
/// overstate the bandwidth.
const MIN_SAMPLE_SIZE: usize = 320 * 1024;
const MAX_SAMPLE_AGE: Duration = Duration::from_secs(10);
/// The size in bytes of a node in a response, excluding its data.
const RESPONSE_OVERHEAD: usize = 81;
/// Above an average node size of `MAX_SMALL_NODE_SIZE`, the size check is a small part of a node's
/// cost.
const MAX_SMALL_NODE_SIZE: usize = 4096;
/// With fewer than `MIN_UNCHECKED_READ_COUNT` unchecked reads per round trip, checking the sizes is
/// equally fast.
const MIN_UNCHECKED_READ_COUNT: usize = 16;
const UNCHECKED_BATCHES_IN_FLIGHT: usize = 3;

pub(super) struct BulkReadState {
    /// Only one caller reads unchecked, because the maximum response sizes of concurrent callers
    /// would accumulate.
    unchecked_permit: Semaphore,
    bandwidth_sample: Mutex<Option<BandwidthSample>>,
}

/// A lower bound on the connection's bandwidth, measured on small nodes.
#[derive(Clone, Copy)]
struct BandwidthSample {
    bytes_per_second: f64,
    started_at: Duration,
}

impl Default for BulkReadState {
    fn default() -> Self {
        Self {
            unchecked_permit: Semaphore::new(1),
            bandwidth_sample: Mutex::default(),
        }
    }
}

fn measure_response(results: &ReadResults) -> usize {
    results
        .iter()
        .flatten()
        .map(|(data, _)| RESPONSE_OVERHEAD + data.len())
        .sum()
}

fn has_small_nodes(results: &ReadResults) -> bool {
    measure_response(results) <= results.len() * MAX_SMALL_NODE_SIZE
}

pub(crate) async fn read_nodes_in_bulk(
    queue: &Arc<RequestQueue>,
    paths: Vec<NodePath>,
) -> Result<ReadResults> {
    let mut results = Vec::with_capacity(paths.len());
    while let remaining_paths @ [first_path, ..] = &paths[results.len()..] {
        let unchecked_count = compute_max_unchecked_count(queue);
        match queue.bulk_reads().unchecked_permit.try_acquire() {
            // A single node is the usual case for a cache update.
            Ok(_permit) if remaining_paths.len() == 1 => {
                results.push(propagate_session_error(get_data(queue, first_path).await)?)
            }
            Ok(_permit) if unchecked_count >= MIN_UNCHECKED_READ_COUNT => {
                results
                    .extend(read_unchecked_nodes(queue, remaining_paths, unchecked_count).await?);
            }
            permit => {
                drop(permit);
                results.extend(
                    read_checked_nodes(
                        queue,
                        &remaining_paths[..remaining_paths.len().min(CHECKED_CHUNK_SIZE)],
                    )
                    .await?,
                );
            }
        }
    }
    Ok(results)
}

fn compute_max_unchecked_count(queue: &RequestQueue) -> usize {
    let is_current = |sample: &BandwidthSample| {
        sample.started_at > queue.status().last_disconnect_at()
            && clock::now() < sample.started_at + MAX_SAMPLE_AGE
    };
    let sample = *queue.bulk_reads().bandwidth_sample.lock();
    let max_request_size = queue.config().max_request_size;
    let count_nodes = |sample: BandwidthSample| {
        count_deliverable_nodes(
            sample.bytes_per_second,
            queue.parameters().timeout,
            max_request_size,
        )
    };
    sample.filter(is_current).map_or(0, count_nodes)
}

async fn read_checked_nodes(queue: &Arc<RequestQueue>, paths: &[NodePath]) -> Result<ReadResults> {
    let read_size = async |path: NodePath| {
        // Ignore an error for `path`: the data read reports a node that is missing or not readable.
        let stat = propagate_session_error(get_stat(queue, &path).await)?
            .ok()
            .flatten();
        Ok::<_, crate::Error>(SizedPath {
            path,
            data_size: Some(stat.map_or(0, |stat| stat.data_length.unsigned_abs() as usize)),
        })
    };
    let nodes: Vec<_> = stream::iter(paths.to_vec())
        .map(read_size)
        .buffered(STATS_IN_FLIGHT)
        .try_collect()
        .await?;
    let started_at = clock::now();
    let results = get_data_of_each(queue, &nodes).await?;
    let response_size = measure_response(&results);
    if response_size >= MIN_SAMPLE_SIZE && has_small_nodes(&results) {
        let bytes_per_second = response_size as f64 / (clock::now() - started_at).as_secs_f64();
        *queue.bulk_reads().bandwidth_sample.lock() = Some(BandwidthSample {
            bytes_per_second,
            started_at,
        });
    }
    Ok(results)
}

/// Reads a prefix of `paths`, with at most `max_node_count` nodes in flight. Reading stops at the
/// first response whose average node size exceeds `MAX_SMALL_NODE_SIZE`.
async fn read_unchecked_nodes(
    queue: &Arc<RequestQueue>,
    paths: &[NodePath],
    max_node_count: usize,
) -> Result<ReadResults> {
    let mut batches =
        paths.chunks((max_node_count / UNCHECKED_BATCHES_IN_FLIGHT).min(MAX_READS_PER_REQUEST));
    let mut in_flight_batches = VecDeque::new();
    let mut results = Vec::new();
    loop {
        // At least one batch is read, so that the caller makes progress.
        while in_flight_batches.len() < UNCHECKED_BATCHES_IN_FLIGHT
            && (compute_max_unchecked_count(queue) > 0
                || (results.is_empty() && in_flight_batches.is_empty()))
            && let Some(batch) = batches.next()
        {
            let nodes: Vec<_> = batch
                .iter()
                .map(|path| SizedPath {
                    path: path.clone(),
                    data_size: Some(0),
                })
                .collect();
            in_flight_batches.push_back(get_data_of_each(queue, &nodes));
        }
        let Some(response) = in_flight_batches.pop_front() else {
            return Ok(results);
        };
        let batch_results = response.await?;
        if !has_small_nodes(&batch_results) {
            queue.bulk_reads().bandwidth_sample.lock().take();
        }
        results.extend(batch_results);
    }
}
