//! Deletes the empty, unused containers that this client created as parents.
//!
//! A server deletes at most `znode.container.maxPerMinute` containers per minute, 10,000 by
//! default, and a lock per key creates them faster. The requests of `ContainerCleaner` bypass the
//! session's request queue, because the last pass runs after `close` has closed that queue. A pass
//! uses one connection, so that no delete relies on a check from before an outage. At most one
//! batch is in flight.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;

use crate::clock;
use crate::driver::{Client, MultiOp};
use crate::error::{ErrorKind, Result, ignore_error_kind};
use crate::lock_name::LockName;
use crate::path::{self, NodePath};
use crate::session::context::{Container, CreatedContainers};
use crate::session::nodes::NodeFactory;
use crate::session::requests::size::{measure_request, measure_transaction};
use crate::types::Stat;

const PASS_INTERVAL: Duration = Duration::from_secs(1);
const BATCH_SIZE: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ContainerSelection {
    Idle,
    /// Also selects recently used containers, because the client is closing.
    Unused,
}

pub(crate) struct ContainerCleaner<'a> {
    pub factory: &'a NodeFactory,
    pub client: Client,
}

impl ContainerCleaner<'_> {
    pub async fn delete_idle_containers(self) -> Infallible {
        loop {
            clock::sleep(PASS_INTERVAL).await;
            self.run_pass(ContainerSelection::Idle).await;
        }
    }

    /// Deletes the containers of a session that is about to be closed. The session's lock nodes are
    /// deleted first, because their releases may not have been sent.
    pub async fn delete_unused_containers(self) {
        let mut lock_nodes = Vec::new();
        // No other client creates a node with the same protected name.
        self.factory.queue().ephemerals().for_each_path(|path| {
            lock_nodes.extend(LockName::is_protected(path::split(path).1).then(|| path.clone()))
        });
        lock_nodes.retain(|path| self.containers().contains(path::split(path).0));
        for batch in lock_nodes.chunks(BATCH_SIZE) {
            self.delete_batch(batch.iter().map(|path| &**path).collect())
                .await;
        }
        while self.run_pass(ContainerSelection::Unused).await > 0 {}
    }

    fn containers(&self) -> &CreatedContainers {
        &self.factory.queue().client_context().containers
    }

    /// Returns the containers in `selection` that may be empty, according to this client's records.
    fn select_paths(&self, selection: ContainerSelection) -> BTreeSet<Arc<str>> {
        let now = clock::now();
        let is_due = |path: &str, container: &Container| match selection {
            ContainerSelection::Idle => {
                container.next_check_at <= now
                    && !self.factory.recent_parents().is_recently_used(path)
            }
            ContainerSelection::Unused => {
                container.next_check_at <= now || container.check_count == 0
            }
        };
        let mut paths = self.containers().select_leaves(is_due);
        if selection == ContainerSelection::Idle && !paths.is_empty() {
            let ephemerals = self.factory.queue().ephemerals();
            ephemerals.for_each_path(|child| _ = paths.remove(path::split(child).0));
        }
        paths
    }

    /// Deletes the deepest level of containers, and returns the number of deleted containers.
    async fn run_pass(&self, selection: ContainerSelection) -> usize {
        if self.factory.queue().parameters().is_read_only() {
            return 0;
        }
        let mut deleted_count = 0;
        for batch in Vec::from_iter(self.select_paths(selection)).chunks(BATCH_SIZE) {
            let paths: Vec<_> = batch.iter().map(|path| &**path).collect();
            let mut empty_paths = Vec::new();
            for (&path, result) in paths.iter().zip(self.read_stats(&paths).await) {
                empty_paths.extend(self.containers().record_check(path, result).then_some(path));
            }
            for path in self.delete_batch(empty_paths).await {
                self.containers().remove(path);
                self.factory.recent_parents().mark_parent_deleted(path);
                deleted_count += 1;
            }
        }
        deleted_count
    }

    fn is_batchable(&self, paths: &[&str]) -> bool {
        let payload_size: usize = paths.iter().map(|path| measure_request(path, 0)).sum();
        let max_request_size = self.factory.queue().config().max_request_size;
        paths.len() > 1 && measure_transaction(payload_size) <= max_request_size
    }

    /// Returns the stat of each of `paths`. Only data reads can be batched. A data read costs no
    /// more than a stat read here, because the containers were created empty.
    async fn read_stats(&self, paths: &[&str]) -> Vec<Result<Option<Stat>>> {
        if self.is_batchable(paths)
            && let Ok(results) = self.client.get_data_of_each(paths).await
        {
            let stat_results = results
                .into_iter()
                .map(|result| result.map(|(_, stat)| stat));
            return stat_results
                .map(|result| ignore_error_kind(ErrorKind::NoNode, result))
                .collect();
        }
        join_all(paths.iter().map(|path| self.client.get_stat(path))).await
    }

    /// Returns the subset of `paths` that was deleted. The server rejects the delete of a node that
    /// now has a child or data.
    async fn delete_batch<'p>(&self, paths: Vec<&'p str>) -> Vec<&'p str> {
        if self.is_batchable(&paths) {
            let to_delete_op = |path: &&str| MultiOp::Delete(NodePath::new("", path), Some(0));
            let ops: Vec<_> = paths.iter().map(to_delete_op).collect();
            if self.client.commit_multi(&ops).await.is_ok() {
                return paths;
            }
        }
        let results = join_all(
            paths
                .iter()
                .map(|path| self.client.delete_node(path, Some(0))),
        )
        .await;
        let path_results = paths.into_iter().zip(results);
        path_results
            .filter_map(|(path, result)| result.is_ok().then_some(path))
            .collect()
    }
}
